"""The serving benchmark: `Attention` on steps that mix decodes, drafts and prompts, then peers."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import get_dtype
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.jit.template import load
from stepgraph.tools.bench.peers.decode import Peer
from stepgraph.tools.bench.peers.runner import PeerRunner
from stepgraph.tools.bench.progress import progress_bar
from stepgraph.tools.bench.results import SERVE_COLUMNS, CaseResult, Cell
from stepgraph.tools.bench.suites.decode import compile_attention, time_graph, time_plan
from stepgraph.tools.measure.bandwidth import READ
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.problem import Arena
from stepgraph.tools.measure.random_fill import RANDOM_FILL
from stepgraph.tools.measure.reference import reference_template
from stepgraph.tools.measure.serving import ServingProblem, SparseProblem, floor_us, serving_problem


def compile_ahead(cases: Sequence[Case], device: Device) -> None:
    dtypes = {(get_dtype(case.dtype), get_dtype(case.kv_dtype or case.dtype)) for case in cases}
    load([RANDOM_FILL, READ, *(reference_template(*pair) for pair in dtypes)], device)
    paged = [case for case in cases if not case.top]
    compile_attention([*paged, *(replace(case, batch_invariant=True) for case in paged)], device)


def columns_of(case: Case) -> list[str]:
    if case.top:
        return ["ours"]
    return [column for column in SERVE_COLUMNS if case.shared or column != "unshared"]


def measure(problem: ServingProblem, column: str = "ours") -> Cell:
    """One checked time, of a new `Attention` in a new recording."""
    try:
        if isinstance(problem, SparseProblem):
            with problem.record_sparse() as graph:
                return time_graph(problem, graph, problem.expected())
        modes = {"batch_invariant": column == "invariant", "share_prefixes": column != "unshared"}
        with problem.serving_attention(**modes) as made:
            if column == "plan":
                lengths = sg.asarray(problem.lengths, problem.device)
                starts = sg.asarray(problem.query_starts, problem.device)
                return Cell.timed(time_plan(made, lengths, query_starts=starts))
            with problem.record(made) as graph:
                return time_graph(problem, graph, problem.expected())
    except Exception as error:  # the other cells may still work
        return Cell.failed(error)


def run_cases(
    cases: Sequence[Case], device: Device, peers: Sequence[Peer], peer_timeout: float
) -> Generator[CaseResult, None, None]:
    with progress_bar(len(cases)) as progress:
        progress.announce("compiling")
        runner, arena = PeerRunner(peers, device), Arena(device)
        arena.reserve(cases)
        compile_ahead(cases, device)
        if peers:
            progress.announce(f"compiling {', '.join(peer.name for peer in peers)}")
            runner.compile_ahead(cases, peer_timeout)
        finished = []  # freed together at the end, because kernels run slow after a large free
        for case in cases:
            progress.announce(case.name)
            result = CaseResult(case, case.bytes, 0, False)
            try:
                result.cells["floor"] = Cell(round(floor_us(case, device), 3))
                finished.append(problem := serving_problem(case, device, arena))
                result.layers, result.cold = problem.layers, problem.cold
                result.cells |= {column: measure(problem, column) for column in columns_of(case)}
                result.cells |= runner.measure(problem)
            except (MemoryError, RuntimeError, sg.CudaError) as error:  # a later case may work
                result.cells.setdefault("ours", Cell.failed(error))
            yield result
            progress.advance()
