"""Figures derived from the cases' times: speed-ups, TFLOP/s, and a JSON file's `summary`."""

import statistics
from collections.abc import Sequence
from typing import Any

from stepgraph.kernels.attention.geometry import NARROW_DIM
from stepgraph.tools.bench.results import (
    OUR_COLUMNS,
    PAGED_PEERS,
    PASSES,
    SERVE_PEERS,
    CaseResult,
    Pass,
    Report,
)

_READ_FACTOR, _READ_SLACK_US = 1.03, 5.0  # the summary lists the cases this far over the read


def ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def best_peer(result: CaseResult, peers: Sequence[str] = PAGED_PEERS) -> float | None:
    return min(filter(None, map(result.us, peers)), default=None)


def speedup(
    result: CaseResult, peers: Sequence[str] = PAGED_PEERS, column: str = "ours"
) -> float | None:
    return ratio(best_peer(result, peers), result.us(column))


def teraflops(which: Pass, result: CaseResult, column: str) -> float | None:
    """TFLOP/s. Under the causal mask, the new tokens' own square counts half."""
    case, new = result.case, result.case.query_tokens
    pairs = case.batch * (new * case.longest - new * new / 2)
    return ratio(which.flops * 4e-6 * case.query_heads * case.head_dim * pairs, result.us(column))


def _far_from_read(result: CaseResult) -> bool:
    ours, read = result.us("ours"), result.us("read")
    return bool(ours and read and ours > _READ_FACTOR * read + _READ_SLACK_US)


def our_error(result: CaseResult) -> float | None:
    errors = (cell.error for column, cell in result.cells.items() if column in OUR_COLUMNS)
    return max((error for error in errors if error is not None), default=None)


def our_failures(results: Sequence[CaseResult]) -> list[str]:
    def failed(result: CaseResult) -> bool:
        return any(cell.failure for column, cell in result.cells.items() if column in OUR_COLUMNS)

    return [result.case.name for result in results if failed(result)]


def geometric_mean(ratios: Sequence[float | None]) -> dict[str, Any]:
    """Says over how many cases it is, so that one without a figure cannot drop out unseen."""
    known = [each for each in ratios if each]
    mean = round(statistics.geometric_mean(known), 4) if known else None
    return {"geometric_mean": mean, "cases": len(known), "of": len(ratios)}


def summarise_cases(results: Sequence[CaseResult]) -> dict[str, Any]:
    """Cases that change an option of another stay out of the means."""
    main = [each for each in results if not each.case.base]
    plain = [
        each
        for each in main
        if (each.case.kv_dtype or each.case.dtype) == "bfloat16" and not each.case.window
    ]
    times = {each.case.name: each.us("ours") for each in main}
    return {
        "speedup": geometric_mean([speedup(each) for each in main]),
        "speedup_bf16_no_window": geometric_mean([speedup(each) for each in plain]),
        "speedup_chained": geometric_mean([speedup(each, column="chained") for each in main]),
        "ours_over_read": geometric_mean(
            [ratio(each.us("ours"), each.us("read")) for each in main]
        ),
        "slower_than_a_paged_peer": [each.case.name for each in main if (speedup(each) or 1) < 1],
        "over_read_bar": [each.case.name for each in main if _far_from_read(each)],
        "failed": our_failures(results),
        "over_base": {
            each.case.name: ratio(each.us("ours"), times.get(each.case.base))
            for each in results
            if each.case.base
        },
    }


def summarise_pass(which: Pass, results: Sequence[CaseResult]) -> dict[str, Any]:
    speedups = [speedup(each, which.baselines) for each in results]
    return {
        "speedup": geometric_mean(speedups),
        "speedup_over_aim": geometric_mean([speedup(x, [which.fastest_peer]) for x in results]),
        "under_case_bar": [
            each.case.name
            for each, factor in zip(results, speedups, strict=True)
            if (factor or 1) < which.min_speedup
        ],
        "failed": our_failures(results),
    }


def invariant_cost(result: CaseResult) -> float | None:
    return ratio(result.us("invariant"), result.us("ours"))


def summarise_serve(results: Sequence[CaseResult]) -> dict[str, Any]:
    def speedups(chosen: Sequence[CaseResult]) -> dict[str, Any]:
        found = [speedup(each, SERVE_PEERS) for each in chosen]
        named = [(x, each.case.name) for x, each in zip(found, chosen, strict=True) if x]
        least, name = min(named, default=(None, None))
        return geometric_mean(found) | {"least": least, "least_case": name}

    shared = [each for each in results if each.case.shared]
    latent = [each for each in results if each.case.latent and not each.case.top]
    plain = [x for x in results if x.case.head_dim <= NARROW_DIM and not x.case.shared]
    return {
        "speedup": speedups(results),
        "speedup_bf16": speedups([each for each in plain if not each.case.kv_dtype]),
        "speedup_shared": speedups(shared),
        "speedup_latent": speedups(latent),
        "invariant_over_default": geometric_mean([invariant_cost(each) for each in plain]),
        "failed": our_failures(results),
    }


def summarise_report(report: Report) -> dict[str, Any]:
    if report.kind == "serve":
        return summarise_serve(report.cases)
    which = PASSES.get(report.kind)
    return summarise_pass(which, report.cases) if which else summarise_cases(report.cases)


def sweep_grid(
    results: Sequence[CaseResult],
) -> tuple[list[int], list[int], dict[tuple[int, int], CaseResult]]:
    """A sweep's batches, its lengths, and its results by (batch, length)."""
    at = {(each.case.batch, each.case.longest): each for each in results}
    return sorted({batch for batch, _ in at}), sorted({length for _, length in at}), at
