"""How each attention object of a graph divided its step, read from the plans on the device."""

from collections import Counter
from collections.abc import Iterator, Sequence

from stepgraph.kernels.decode.plan import DecodeState, download_segments
from stepgraph.kernels.decode.tiling import Schedule
from stepgraph.kernels.mixed.padded import second_decode_plan
from stepgraph.kernels.mixed.plan import Member, MixedState, PaddedState, Split
from stepgraph.kernels.prefill.cpu import Span, Totals
from stepgraph.runtime.launch import Launch
from stepgraph.tools.profiling.data import Part, PlanShares, TiledKeys

_State = DecodeState | MixedState


def _followed(launch: Launch) -> _State | None:
    """A launch names its object's plan, even if it reads a second one."""
    state = launch.reads_plan
    if isinstance(state, PaddedState) and launch.template.name != "prefill":
        return second_decode_plan(state)[0]
    if isinstance(state, MixedState):
        return state.even_plan() if len(launch.queries) == 2 else state
    return state if isinstance(state, DecodeState) else None


def _groups(state: _State, schedule: Schedule) -> tuple[tuple[Part, ...], ...]:
    workers = download_segments(state, schedule)
    return tuple(tuple(Part(x.row, x.begin, x.end) for x in each) for each in workers)


def _tiled(state: MixedState, streamed: set[int]) -> Iterator[TiledKeys]:
    """The shared prefixes, and then the rows in order."""
    totals = state.download("totals", Totals)[0]
    if totals.broken:
        return
    splits = state.download("splits", Split)[: totals.splits] if totals.splits else []
    prefixes = [each for each in splits if each.first_member >= 0]
    members = state.download("members", Member) if prefixes else []
    for x in prefixes:
        rows = {member.row for member in members[x.first_member : x.first_member + x.tokens]}
        yield TiledKeys(x.row, len(rows), x.tokens, x.begin, x.end, x.parts)
    own = {each.row: each for each in splits if each.first_member < 0}
    for row, span in enumerate(state.download("spans", Span)[: state.geometry.max_batch]):
        if span.count > 0 and span.length > span.begin and row not in streamed:
            begin, parts = (own[row].begin, own[row].parts) if row in own else (span.begin, 1)
            yield TiledKeys(row, 1, span.count, begin, span.length, parts)


def _shares(state: _State, layers: int) -> PlanShares:
    schedule = state.schedule if isinstance(state, DecodeState) else state.limits.schedule
    blocks, groups = (schedule.worker_blocks, _groups(state, schedule)) if schedule else (0, ())
    if isinstance(state, DecodeState):
        return PlanShares(layers, blocks, groups)
    streamed = {part.row for group in groups for part in group}
    return PlanShares(layers, blocks, groups, tuple(_tiled(state, streamed)))


def plans_of(launches: Sequence[Launch | None]) -> tuple[PlanShares, ...]:
    """As they are now. It waits for the device."""
    states: dict[tuple[object, bool], _State] = {}  # a second plan is a new object each time
    layers: Counter[tuple[object, bool]] = Counter()
    for launch in filter(None, launches):
        if (state := _followed(launch)) is not None:
            key = launch.reads_plan, state is launch.reads_plan
            states[key] = state
            layers[key] += 1
    return tuple(_shares(state, layers[key]) for key, state in states.items())
