"""What one step did: its live rows, and each node's time and cost, from the copies of its plans."""

import functools
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from stepgraph.kernels.attention.geometry import MAX_QUERY_TOKENS
from stepgraph.kernels.attention.step import PlanState
from stepgraph.kernels.decode.plan import DecodeState
from stepgraph.kernels.mixed.plan import MixedState
from stepgraph.kernels.prefill.cpu import Span
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.launch import Cost
from stepgraph.tools.profiling.follow.clock import Activity
from stepgraph.tools.profiling.follow.journal import Step
from stepgraph.tools.profiling.follow.work import NoSnapshot, WorkNode, reading

_LOOPS_OWN = "steer", "plan"  # how the names begin of the kernels that a loop adds


class Rows(NamedTuple):
    live_rows: int
    recorded_rows: int | None
    live_tokens: int
    recorded_tokens: int | None


class Ran(NamedTuple):
    """A node in one step."""

    name: str
    kernel: str
    planned: bool
    cost: Cost | None
    time_us: float | None = None
    busy_us: float | None = None  # in which it moved its bytes


@dataclass
class Contents:
    rows: Rows | None = None
    nodes: list[Ran] = field(default_factory=list)
    complete: bool = True  # whether every plan that it followed was copied
    partial: bool = False  # as in `Work`
    keys: int = 0  # that its layers read
    repeated_keys: int = 0  # those that were read for another row too
    repeated_bytes: float = 0


def _live_rows(state: PlanState, queries: tuple[int, ...] | None) -> dict[int, tuple[int, int]]:
    """The length and the number of queries of each."""
    if isinstance(state, DecodeState):
        return {x.row: (x.length, x.count) for x in itertools.chain(*state.segments())}
    if isinstance(state, MixedState) and len(queries or ()) == 2:
        state = state.even_plan()
    rows = enumerate(state.download("spans", Span)[: state.geometry.max_batch])
    return {row: (x.length, x.count) for row, x in rows if x.count > 0 and x.length > 0}


def _recorded(state: PlanState, queries: tuple[int, ...] | None) -> tuple[int | None, int | None]:
    if not queries:
        return None, None
    if len(queries) == 2:
        return queries[0], queries[0] * queries[1]
    return min(queries[0], state.geometry.max_batch), queries[0]


def _reads_once(state: PlanState) -> bool:
    """The CPU device shares nothing, and is judged as a GPU would run the same object."""
    if state.shares_prefixes or state.memory.place.is_gpu:
        return state.shares_prefixes
    return state.geometry.share_prefixes and not state.geometry.fixed_splits


def _count_keys(
    found: Contents, state: PlanState, rows: dict[int, tuple[int, int]], layers: int
) -> None:
    """A row of many queries is bound by its arithmetic, so it can afford to read again."""
    geometry = state.geometry
    begins = {row: max(n - count + 1 - geometry.window, 0) for row, (n, count) in rows.items()}
    found.keys += layers * sum(length - begins[row] for row, (length, _) in rows.items())
    if _reads_once(state):
        return
    ranges = [
        (row, begins[row], n) for row, (n, count) in rows.items() if count <= MAX_QUERY_TOKENS
    ]
    repeated = sum(end - begin for _, begin, end in ranges)
    repeated -= state.distinct_keys(ranges, geometry.page_size)
    found.repeated_keys += layers * repeated
    found.repeated_bytes += layers * repeated * geometry.kv_heads * geometry.key_bytes


def _total(counts: Sequence[int | None]) -> int | None:
    return None if None in counts else sum(filter(None, counts))


def _charged(activities: Sequence[Activity]) -> Iterator[tuple[Activity, float]]:
    """By PDL a kernel starts early and waits, so it is charged from the end of those before it."""
    reached = float("-inf")
    for each in activities:
        yield each, max(each.end - max(each.start, reached), 0)
        reached = max(reached, each.end)


def _timed(nodes: list[Ran], activities: Sequence[Activity], repeats: bool) -> list[Ran]:
    """The nth activity of a kernel is its nth node. If the step `repeats`, times are means."""
    nodes, places = list(nodes), defaultdict(list)
    for place, node in enumerate(nodes):
        places[node.kernel].append(place)
    seen: Counter[str] = Counter()
    samples: dict[int, list[tuple[float, float]]] = {}
    streamed = float("-inf")  # the end of the last node that read at the full rate
    for (start, end, kernel), time_us in _charged(activities):
        own = places[kernel]
        if not own or (seen[kernel] >= len(own) and not repeats):
            own.append(len(nodes))
            nodes.append(Ran(kernel, kernel, repeats and kernel.startswith(_LOOPS_OWN), None))
        place, busy_us = own[seen[kernel] % len(own)], time_us
        seen[kernel] += 1
        if (cost := nodes[place].cost) is not None and cost.streams:
            busy_us, streamed = max(end - max(start, streamed), time_us), max(streamed, end)
        samples.setdefault(place, []).append((time_us, busy_us))
    means = {place: map(statistics.fmean, zip(*x, strict=True)) for place, x in samples.items()}
    timed = [Ran(*nodes[place][:4], *mean) for place, mean in means.items()]
    return timed + [node for place, node in enumerate(nodes) if place not in samples]


def _numbered(nodes: list[Ran]) -> Iterator[Ran]:
    """As a graph's nodes are."""
    taken: set[str] = set()
    counts: Counter[str] = Counter()
    for node in nodes:
        name = node.name
        while name in taken:
            counts[node.name] += 1
            name = f"{node.name}#{counts[node.name] + 1}"
        taken.add(name)
        yield node._replace(name=name)


def contents_of(
    step: Step, copies: Mapping[PlanState, Strided | None], activities: Sequence[Activity] | None
) -> Contents:
    found = Contents(partial=any(piece.work.partial for piece in step.pieces))
    queries: dict[PlanState, tuple[int, ...] | None] = dict.fromkeys(step.snapshots)
    layers: Counter[PlanState] = Counter()
    for piece in step.pieces:
        queries |= piece.work.reads
        layers += piece.work.layers

    @functools.cache
    def evaluated(cost: Callable[[], Cost]) -> Cost | None:
        try:
            return cost()
        except NoSnapshot:
            return None

    def ran(node: WorkNode) -> Ran:
        cost = evaluated(node.cost) if callable(node.cost) else node.cost
        return Ran(node.name, node.kernel, node.planned, cost)

    batches = set()  # layers of several kinds serve the same rows
    with reading(copies.get):
        for state, shape in queries.items():
            if copies.get(state) is None:
                found.complete = False
                continue
            rows = _live_rows(state, shape)
            recorded_rows, recorded_tokens = _recorded(state, shape)
            tokens = sum(count for _, count in rows.values())
            batches.add(Rows(len(rows), recorded_rows, tokens, recorded_tokens))
            _count_keys(found, state, rows, layers[state])
        nodes = [ran(node) for piece in step.pieces for node in piece.work.nodes]
    if batches and found.complete:
        live, recorded, tokens_live, tokens_recorded = zip(*batches, strict=True)
        found.rows = Rows(sum(live), _total(recorded), sum(tokens_live), _total(tokens_recorded))
    found.nodes = list(_numbered(_timed(nodes, activities or (), step.run is not None)))
    return found
