"""A report as text."""

from collections.abc import Iterator, Sequence
from typing import Any

from stepgraph.tools.bench.report import summary
from stepgraph.tools.bench.results import (
    CONTIGUOUS_PEERS,
    OUR_COLUMNS,
    PAGED_PEERS,
    PASSES,
    SERVE_COLUMNS,
    SERVE_PEERS,
    CaseResult,
    Measurement,
    Pass,
    Report,
)
from stepgraph.tools.measure.environment import describe
from stepgraph.tools.text import columns, formatted, printable

_MEANS = {
    "speedup": "best paged peer / ours",
    "speedup_bf16_no_window": "the same, bf16 without a window",
    "speedup_chained": "best paged peer / chained",
    "ours_over_read": "ours / read",
}
_SERVE_MEANS = {
    "speedup": "best peer / ours",
    "speedup_bf16": "for 16-bit heads",
    "speedup_shared": "for shared prefixes",
    "speedup_latent": "for latent heads",
    "invariant_over_default": "invariant / ours",
}


def _time(result: CaseResult, column: str) -> str:
    cell = result.cells.get(column)
    if cell is not None and cell.failure:
        return "wrong" if str(cell.failure).startswith("wrong") else "failed"
    return formatted(result.us(column), ".1f")


def _table(rows: Sequence[dict[str, str]]) -> str:
    """Leaves out the columns that are empty."""
    shown = [heading for heading in rows[0] if any(row[heading] for row in rows)]
    cells = [[printable(row[heading]) for heading in shown] for row in rows]
    return columns(shown, cells, "<" + ">" * (len(shown) - 1))


def _our_cells(result: CaseResult) -> dict[str, str]:
    times = {column: _time(result, column) for column in ("read", *OUR_COLUMNS)}
    return times | {"error": formatted(summary.our_error(result), ".2%")}


def _main_row(result: CaseResult) -> dict[str, str]:
    return {
        "case": result.case.name,
        "MB": f"{result.bytes / 1e6:.1f}",
        **_our_cells(result),
        **{name: _time(result, name) for name in PAGED_PEERS + CONTIGUOUS_PEERS},
        "peer/ours": formatted(summary.speedup(result), ".2f"),
    }


def _option_row(result: CaseResult, over_base: float | None) -> dict[str, str]:
    return {
        "option": result.case.name,
        **_our_cells(result),
        "ours/base": formatted(over_base, ".3f"),
    }


def _measurement_row(each: Measurement) -> dict[str, str]:
    return {
        "measurement": str(each.name),
        "value": f"{each.value:,.2f}",
        "noise": formatted(each.noise or None, ",.2f"),
        "unit": str(each.unit),
    }


def _mean_lines(totals: dict[str, Any], labels: dict[str, str]) -> Iterator[str]:
    line = "{}: {geometric_mean:.3f} (geometric mean, {cases} of {of} cases)"
    for key, label in labels.items():
        if (mean := totals[key])["cases"]:
            least = "; least {least:.3f}, in {least_case}" if "least" in mean else ""
            yield printable((line + least).format(label, **mean))


def _case_lines(results: Sequence[CaseResult], on_gpu: bool) -> Iterator[str]:
    totals = summary.summarise_cases(results)
    yield "Microseconds a call. `error` is the worst of any row and head."
    if main := [each for each in results if not each.case.base]:
        yield from ("", _table([_main_row(each) for each in main]), "")
    yield from _mean_lines(totals, _MEANS)
    if totals["speedup"]["cases"]:
        yield f"Slower than a paged peer: {', '.join(totals['slower_than_a_paged_peer']) or 'none'}"
    if on_gpu and (warm := [each.case.name for each in results if each.layers and not each.cold]):
        yield f"Too small to be sure of a cold L2 cache: {', '.join(warm)}"
    if options := [each for each in results if each.case.base]:
        yield from ("", _table([_option_row(x, totals["over_base"][x.case.name]) for x in options]))


def _pass_lines(which: Pass, results: Sequence[CaseResult], on_gpu: bool) -> Iterator[str]:
    names = dict.fromkeys(column for each in results for column in each.cells)

    def rate(result: CaseResult, column: str) -> str:
        teraflops = summary.teraflops(which, result, column)
        return formatted(teraflops, ".0f" if on_gpu else ".2g") or _time(result, column)

    def row(result: CaseResult) -> dict[str, str]:
        return {
            "case": result.case.name,
            "us": _time(result, "ours"),
            "error": formatted(summary.our_error(result), ".2%"),
            **{name: rate(result, name) for name in names},
            "speed-up": formatted(summary.speedup(result, which.baselines), ".2f"),
        }

    yield "TFLOP/s. `us` is our time a call, and `error` that of our worst sampled head."
    yield from ("", _table([row(each) for each in results]), "")
    peers = [name for name in which.baselines if name in names]
    baseline = {1: "", 2: "the better of "}.get(len(peers), "the best of ") + " and ".join(peers)
    labels = {
        "speedup": f"speed-up over {baseline}",
        "speedup_over_aim": f"our speed / {which.fastest_peer}'s",
    }
    yield from _mean_lines(summary.summarise_pass(which, results), labels)


def _serve_lines(results: Sequence[CaseResult]) -> Iterator[str]:
    def row(result: CaseResult) -> dict[str, str]:
        return {
            "case": result.case.name,
            **{name: _time(result, name) for name in ("floor", *SERVE_COLUMNS)},
            "error": formatted(summary.our_error(result), ".2%"),
            **{name: _time(result, name) for name in SERVE_PEERS},
            "peer/ours": formatted(summary.speedup(result, SERVE_PEERS), ".2f"),
            "invariant/ours": formatted(summary.invariant_cost(result), ".2f"),
        }

    yield "Microseconds a call. `error` is that of our worst sampled head."
    yield from ("", _table([row(each) for each in results]), "")
    yield from _mean_lines(summary.summarise_serve(results), _SERVE_MEANS)


def _failure_lines(results: Sequence[CaseResult]) -> Iterator[str]:
    for result in results:
        for column, cell in result.cells.items():
            if cell.failure:
                yield printable(f"{result.case.name}, {column} {cell.failure}")


def _sweep_table(results: Sequence[CaseResult]) -> str:
    """Where a cliff stands out: what a call takes beyond the read hardly depends on its size."""
    batches, lengths, at = summary.sweep_grid(results)

    def excess(result: CaseResult | None) -> str:
        if result is None:
            return ""
        ours, read = result.us("ours"), result.us("read")
        return f"{ours - read:.1f}" if ours and read else "failed"

    rows = [[batch, *(excess(at.get((batch, length))) for length in lengths)] for batch in batches]
    return columns(["rows", *map(str, lengths)], rows, ">" * (1 + len(lengths)))


def render(report: Report) -> str:
    on_gpu = report.environment.get("architecture") is not None
    lines = [printable(describe(report.environment))]
    if report.cases and report.kind in PASSES:
        lines += _pass_lines(PASSES[report.kind], report.cases, on_gpu)
    elif report.cases and report.kind == "serve":
        lines += _serve_lines(report.cases)
    elif report.cases:
        lines += _case_lines(report.cases, on_gpu)
    lines += _failure_lines(report.cases)
    if report.cases and report.kind == "sweep":
        lines += [
            "",
            "Microseconds beyond the read, by rows and length:",
            _sweep_table(report.cases),
        ]
    if report.measurements:
        lines += ["", _table([_measurement_row(each) for each in report.measurements])]
    if not report.complete:
        lines.append("This run was cut off.")
    return "\n".join(lines)
