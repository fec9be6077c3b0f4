"""Results, and the JSON files that hold them. docs/benchmarks.md describes the format."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stepgraph.tools.bench.cases import Case
from stepgraph.tools.bench.timing import Timing

FORMAT, VERSION = "stepgraph-bench", 1
_FAILURE_CHARACTERS = 300


@dataclass(frozen=True)
class Cell:
    """One column's time for one call, in microseconds, or why there is none."""

    us: float | None = None
    noise_us: float = 0.0
    error: float | None = None  # the worst of any row and head
    failure: str | None = None

    @classmethod
    def timed(cls, timing: Timing, error: float | None = None) -> "Cell":
        return cls(round(timing.median, 3), round(timing.noise, 3), error)

    @classmethod
    def checked(cls, timing: Timing, error: float, tolerance: float) -> "Cell":
        """A wrong result gets no time."""
        if error <= tolerance:
            return cls.timed(timing, error)
        if math.isinf(error):
            return cls(failure="wrong: the output holds NaN, or was not written")
        return cls(error=error, failure=f"wrong: error {error:.2%}, over {tolerance:.2%}")

    @classmethod
    def failed(cls, reason: object) -> "Cell":
        text = " ".join(str(reason).split()) or type(reason).__name__
        return cls(failure=f"failed: {text[:_FAILURE_CHARACTERS]}")


@dataclass
class CaseResult:
    case: Case
    bytes: int
    layers: int
    cold: bool
    cells: dict[str, Cell] = field(default_factory=dict)

    def us(self, column: str) -> float | None:
        return self.cells.get(column, Cell()).us


@dataclass(frozen=True)
class Measurement:
    """A figure that is not a case's. Less is better."""

    name: str
    value: float
    unit: str
    noise: float = 0.0
    bar: float | None = None  # the most that it should be on an H100


@dataclass
class Report:
    kind: str  # the command that made it
    environment: dict[str, Any]
    complete: bool = False
    cases: list[CaseResult] = field(default_factory=list)
    measurements: list[Measurement] = field(default_factory=list)
    summary: dict[str, Any] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Replaces a file in one step, so that a run cut off at any moment leaves a whole one."""
        text = json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1) + "\n"
        if path.exists() and not path.is_file():  # a pipe or a device, which takes one document
            if self.complete:
                path.write_text(text)
            return
        target = path.resolve()
        partial = target.with_name(f".{target.name}.partial")
        partial.write_text(text)
        partial.replace(target)


def _check_numbers(*values: object, least: float = 0) -> None:
    for value in values:
        if not isinstance(value, int | float) or not least <= value < math.inf:
            raise ValueError(f"{value!r:.40} is not a number of at least {least}")


def _case_result(stored: dict[str, Any]) -> CaseResult:
    runs = tuple((rows, tokens) for rows, tokens in stored["case"]["runs"])
    case = Case(**stored["case"] | {"runs": runs, "name": str(stored["case"]["name"])})
    cells = {column: Cell(**cell) for column, cell in stored["cells"].items()}
    _check_numbers(stored["bytes"], case.batch, case.longest, least=1)
    for cell in cells.values():
        _check_numbers(cell.noise_us, cell.error or 0)
        _check_numbers(1 if cell.us is None else cell.us, least=1e-3)
    return CaseResult(case, stored["bytes"], stored["layers"], stored["cold"], cells)


def load_report(path: Path) -> Report:
    try:
        stored = json.loads(path.read_bytes())
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: not valid JSON ({error.msg})") from None
    except (UnicodeDecodeError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise ValueError(f"{path} is not a file that `stepgraph bench ... --json` wrote")
    if stored.get("version") != VERSION:
        found = f"{stored.get('version')!r:.20}"
        raise ValueError(f"{path} has format version {found}, but this stepgraph reads {VERSION}")
    try:
        cases = [_case_result(each) for each in stored["cases"]]
        measurements = [Measurement(**each) for each in stored["measurements"]]
        for each in measurements:
            _check_numbers(each.value, each.noise, each.bar or 0)
        kind, environment = str(stored["kind"]), dict(stored["environment"])
        return Report(kind, environment, stored["complete"], cases, measurements, stored["summary"])
    except KeyError as error:
        raise ValueError(f"{path} is damaged: the field {error} is missing") from None
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from None
