"""Results, and the JSON files that hold them. docs/benchmarks.md describes the format."""

import json
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from stepgraph.tools.json_files import load_stored
from stepgraph.tools.measure.cases import PROMPTS, Case, is_whole_prompt
from stepgraph.tools.measure.timing import Timing

DECODE_COLUMNS = "ours", "chained", "append", "wide", "plan"
ATTENTION_COLUMNS = "attention", "attention-append"  # `Attention` on a decode case
SERVE_COLUMNS = "ours", "unshared", "invariant", "plan"
OUR_COLUMNS = *DECODE_COLUMNS, *ATTENTION_COLUMNS, "unshared", "invariant"
PAGED_PEERS = "vllm-fa3", "fi-fa2", "fi-balanced", "fi-xqa"
SERVE_PEERS = "vllm-fa3", "fi-fa2", "fi-fa3", "fi-balanced", "fi-cascade", "flashmla", "fi-mla"
CONTIGUOUS_PEERS = "fa3", "cudnn"  # given a contiguous copy of the KV cache, which favours them

FORMAT, VERSION = "stepgraph-bench", 1
_FAILURE_CHARACTERS = 300


@dataclass(frozen=True)
class Pass:
    """Prefill or its backward pass."""

    name: str
    cases: tuple[Case, ...]
    flops: float  # as a multiple of the forward pass's
    baselines: tuple[str, ...]  # a case's speed-up is over the best of these peers
    fastest_peer: str
    min_speedup: float = 0  # the JSON file's summary lists the cases under it


PREFILL = Pass("prefill", PROMPTS, 1, ("vllm-fa3", "fi-fa2", "fi-fa3"), "fa3", min_speedup=0.9)
BACKWARD = Pass("backward", tuple(filter(is_whole_prompt, PROMPTS)), 2.5, ("fa2",), "cudnn")
PASSES = {each.name: each for each in (PREFILL, BACKWARD)}


class WrongResult(Exception):
    """Ends a run with the status 1."""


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
    bar: float | None = None  # its budget on an H100, which only the JSON file shows
    peer: bool = False  # or a floor. Neither can regress

    @classmethod
    def timed(
        cls, name: str, timing: Timing, bar: float | None = None, *, peer: bool = False
    ) -> "Measurement":
        return cls(name, round(timing.median, 3), "us", round(timing.noise, 3), bar, peer)


def _saved_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Only some cases have these."""
    return {
        key: x
        for key, x in fields
        if x or key not in ("queries", "shared", "latent", "top", "token_scales", "peer")
    }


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
        content = asdict(self, dict_factory=_saved_fields)
        text = json.dumps({"format": FORMAT, "version": VERSION, **content}, indent=1) + "\n"
        if path.exists() and not path.is_file():  # a pipe or a device, which takes one document
            if self.complete:
                path.write_text(text)
            return
        target = path.resolve()
        partial = target.with_name(f".{target.name}.partial")
        try:
            partial.write_text(text)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def _is_possible(result: CaseResult) -> bool:
    runs, cells = result.case.runs, result.cells.values()
    rows = all(count > 0 and tokens >= 0 for count, tokens in runs)
    times = all((cell.us is None or cell.us > 0) and cell.noise_us >= 0 for cell in cells)
    return bool(runs) and rows and times and result.bytes > 0


def load_report(path: Path) -> Report:
    report = load_stored(path, Report, FORMAT, VERSION)
    for result in report.cases:
        if not _is_possible(result):
            raise ValueError(
                f"{path} is damaged: the case {result.case.name!r:.40} has a size or a time that "
                "is not positive"
            )
    return report
