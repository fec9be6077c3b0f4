"""The comparison of a report with an older one, which finds regressions beyond noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from stepgraph.tools.bench.results import OUR_COLUMNS, PASSES, Report
from stepgraph.tools.measure.environment import describe
from stepgraph.tools.text import columns, printable

TOLERANCE = 0.03  # between runs, a GPU's figures repeat within about 2%


@dataclass(frozen=True)
class Change:
    name: str
    old: float
    new: float | None  # None if it now fails
    allowance: float

    @property
    def worse(self) -> bool:
        return self.new is None or self.new > self.old + self.allowance

    @property
    def better(self) -> bool:
        return self.new is not None and self.new < self.old - self.allowance


def _figures(report: Report) -> Iterator[tuple[object, str, float | None, float]]:
    """Our figures as (identity, name, value, noise). Peers and the floor cannot regress."""
    for result in report.cases:
        work = replace(result.case, name="", base=None, bar=None), PASSES.get(report.kind)
        for column, cell in result.cells.items():
            if column in OUR_COLUMNS:
                yield (work, column), f"{result.case.name}, {column}", cell.us, cell.noise_us
    for each in report.measurements:
        if not each.peer:
            yield (each.name, each.unit), f"{each.name} ({each.unit})", each.value, each.noise


def check_comparable(old: Report, environment: dict[str, object]) -> None:
    before, now = old.environment.get("device"), environment.get("device")
    if before != now:
        raise ValueError(printable(f"the old result is from {before}, but the new one from {now}"))


def changes(old: Report, new: Report, tolerance: float = TOLERANCE) -> list[Change]:
    """One for each figure that both have. Cases pair up by what they do, not by name."""
    check_comparable(old, new.environment)
    before = {key: (value, noise) for key, _, value, noise in _figures(old) if value is not None}
    found = []
    for key, name, value, noise in _figures(new):
        if key in before:
            old_value, old_noise = before[key]
            found.append(Change(name, old_value, value, tolerance * old_value + old_noise + noise))
    if not found:
        raise ValueError("the old and the new result have no case or measurement in common")
    return found


def render_changes(old: Report, new: Report, found: list[Change]) -> str:
    def row(change: Change) -> list[str]:
        now = "failed" if change.new is None else f"{change.new:.2f}"
        share = f"{change.new / change.old - 1:+.1%}" if change.new and change.old else ""
        verdict = "WORSE" if change.worse else "better"
        return [printable(change.name), f"{change.old:.2f}", now, share, verdict]

    worse, better = [x for x in found if x.worse], [x for x in found if x.better]
    lines = [
        f"Against {printable(describe(old.environment))}: {len(worse)} worse, "
        f"{len(better)} better, {len(found) - len(worse) - len(better)} within noise."
    ]
    if worse or better:
        headings = "figure", "old", "new", "change", ""
        lines.append(columns(headings, map(row, worse + better), "<>>><"))
    if unpaired := len(list(_figures(new))) - len(found):
        lines.append(f"Not in the old result, so not compared: {unpaired} figures.")
    return "\n".join(lines)
