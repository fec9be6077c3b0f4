"""The decode benchmark: a plain read, stepgraph, then each peer. Every timed output is checked."""

import contextlib
import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import stepgraph as sg
from stepgraph.graphs.attention.decode import step_templates
from stepgraph.kernels.attention.geometry import MAX_TABLE_ENTRIES, make_geometry
from stepgraph.kernels.attention.kv_cache import KvLayout
from stepgraph.kernels.attention.kv_format import KV_FORMATS
from stepgraph.kernels.attention.score import ScoreVariant
from stepgraph.kernels.decode.launch import split_template
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.runtime.arrays.dtypes import HostArray
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.template import Template, load
from stepgraph.tools.bench.peers.decode import Peer
from stepgraph.tools.bench.peers.runner import PeerRunner
from stepgraph.tools.bench.progress import progress_bar
from stepgraph.tools.bench.results import ATTENTION_COLUMNS, CaseResult, Cell
from stepgraph.tools.measure.bandwidth import READ, time_read
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.problem import AnyAttention, Arena, Problem
from stepgraph.tools.measure.random_fill import RANDOM_FILL
from stepgraph.tools.measure.reference import TOLERANCES, reference_template, worst_error
from stepgraph.tools.measure.timing import Timing, settle, time_replays

BRIEF_COLUMNS = "ours", "chained"
WIDE_LIMITS = {"max_batch": 256, "max_length": 131072}
_PLANS_PER_REPLAY = 16


def _can_widen(case: Case) -> bool:
    """Thousands of short rows may fit a table that the wide limits would make too large."""
    shape = case.shape(**WIDE_LIMITS)
    entries: int = shape["max_batch"] * ceil_div(shape["max_length"], case.page_size)
    return entries <= MAX_TABLE_ENTRIES


def _templates(case: Case, device: Device) -> Iterator[Template]:
    layouts = {"classic": KvLayout.CLASSIC, "record": KvLayout.WORDS}
    layout = layouts.get(case.layout, KvLayout.CONTIGUOUS)
    for limits in {}, WIDE_LIMITS if _can_widen(case) and not case.base else {}:
        geometry = make_geometry(**case.shape(**limits))
        schedule = make_schedule(replace(geometry, kv_dtype=case.stored), device.properties)
        yield from step_templates(geometry, device.properties)
        score = ScoreVariant(bool(case.soft_cap), case.alibi)
        yield split_template(schedule, layout=layout, score=score)
        yield reference_template(geometry.dtype, KV_FORMATS[geometry.kv_dtype].pages[0])


def compile_ahead(cases: Iterable[Case], device: Device) -> None:
    """Compiles all that the cases need, side by side."""
    templates = [RANDOM_FILL, READ, *(each for case in cases for each in _templates(case, device))]
    with contextlib.suppress(sg.CompileError):  # it comes again, in the cell of the case at fault
        load(dict.fromkeys(templates), device)


def compile_attention(cases: Sequence[Case], device: Device) -> None:
    """Makes each case's `Attention`, side by side. A failure comes again, in that case's cell."""

    def make(case: Case) -> None:
        shape = case.prefill_shape()
        sg.Attention(device=device, batch_invariant=case.batch_invariant, **shape).close()

    # First one case of each kind, so that threads seldom compile the same kernel.
    kinds = {replace(case, name="", runs=(), queries=None): case for case in cases}
    for wave in kinds.values(), [case for case in cases if case not in kinds.values()]:
        with ThreadPoolExecutor() as pool:
            for case in wave:
                pool.submit(make, case)


def time_graph(
    problem: Problem, graph: sg.Graph, expected: HostArray, *, appends: bool = False
) -> Cell:
    """Times a graph of one call a layer, and checks every row that it left in `problem.out`."""
    settle(graph.replay, problem.device, rest=bool(problem.case.queries))
    problem.out.fill(math.nan)
    timing = time_replays(graph.replay, problem.device, problem.layers)
    out = problem.result()
    error = worst_error(out, expected)
    if appends:  # the cache alone must now give the same result
        error = max(error, worst_error(out, problem.expected()))
    return Cell.checked(timing, error, TOLERANCES[out.dtype])


def time_plan(attention: AnyAttention, lengths: sg.Array, **rest: Any) -> Timing:
    """The plan kernel as a node of a graph, without PDL."""
    with sg.record(lengths.place) as graph:
        for _ in range(_PLANS_PER_REPLAY):
            attention.update(lengths, **rest)
    with graph:
        settle(graph.replay, lengths.place)
        return time_replays(graph.replay, lengths.place, _PLANS_PER_REPLAY)


def _measure_column(problem: Problem, column: str, expected: HostArray) -> Cell:
    make = problem.serving_attention if column in ATTENTION_COLUMNS else problem.attention
    with make(**WIDE_LIMITS if column == "wide" else {}) as attention:
        if column == "plan":
            return Cell.timed(time_plan(attention, sg.asarray(problem.lengths, problem.device)))
        append = column.endswith("append")
        if append:
            problem.refill()  # or another column's stores would pass for its own
            expected = problem.expected(append=True)
        with problem.record(attention, chained=column == "chained", append=append) as graph:
            return time_graph(problem, graph, expected, appends=append)


def measure_ours(problem: Problem, columns: Iterable[str], expected: HostArray) -> dict[str, Cell]:
    """A column that appends leaves the problem's new tokens in its cache."""
    cells = {}
    for column in sorted(columns, key=lambda column: column.endswith("append")):
        if column == "wide" and not _can_widen(problem.case):
            continue
        try:
            cells[column] = _measure_column(problem, column, expected)
        except (sg.CompileError, sg.CudaError, MemoryError) as error:
            cells[column] = Cell.failed(error)
    return cells


def _measure_case(
    case: Case, device: Device, arena: Arena, columns: Sequence[str], peers: PeerRunner
) -> CaseResult:
    try:
        problem = Problem(case, device, arena=arena)
        expected = problem.expected()
        cells = {"read": Cell.timed(time_read(problem.memory, case.bytes, problem.layers))}
        cells |= measure_ours(problem, BRIEF_COLUMNS if case.base else columns, expected)
    except MemoryError as error:  # a smaller case may still fit
        return CaseResult(case, case.bytes, 0, False, {"ours": Cell.failed(error)})
    cells |= peers.measure(problem)
    return CaseResult(case, case.bytes, problem.layers, problem.cold, cells)


def run_cases(
    cases: Sequence[Case],
    device: Device,
    columns: Sequence[str],
    peers: Sequence[Peer],
    peer_timeout: float,
) -> Generator[CaseResult, None, None]:
    for case in cases:
        make_geometry(**case.shape())  # refuses what is past a limit, before any work
    with progress_bar(len(cases)) as progress:
        progress.announce("compiling")
        runner, arena = PeerRunner(peers, device), Arena(device)
        arena.reserve(cases)
        compile_ahead(cases, device)
        if "attention" in columns:
            compile_attention([case for case in cases if not case.base], device)
        if peers:
            progress.announce(f"compiling {', '.join(peer.name for peer in peers)}")
            runner.compile_ahead(cases, peer_timeout)
        for case in cases:
            progress.announce(case.name)
            yield _measure_case(case, device, arena, columns, runner)
            progress.advance()
