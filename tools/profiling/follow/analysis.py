"""Makes the profile from a journal, once the device has finished the steps."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from stepgraph.kernels.loop.cpu import read_status
from stepgraph.runtime.arrays.dtypes import INT64
from stepgraph.runtime.arrays.strided import numpy_view
from stepgraph.tools.measure.environment import environment
from stepgraph.tools.profiling.follow.clock import Activity, Clock
from stepgraph.tools.profiling.follow.contents import Ran, contents_of
from stepgraph.tools.profiling.follow.data import StepNode, StepTime
from stepgraph.tools.profiling.follow.journal import Journal, Kind, Piece, Step
from stepgraph.tools.profiling.follow.losses import Measured, find_losses
from stepgraph.tools.profiling.follow.result import LoopProfile
from stepgraph.tools.profiling.follow.times import step_times
from stepgraph.tools.profiling.limits import Limits, compute_limit, read_limit

_SHOWN_WAITS = 3


def _true_count(step: Step) -> int:
    if (run := step.run) is None or run.mailbox is None:
        return step.count()
    if (copy := run.mailbox.at(run.snapshot)) is None:
        return step.count()
    return read_status(numpy_view(copy).view(INT64).item(0), run.number)[0]


def _is_work(piece: Piece) -> bool:
    """One whose call raised has no end."""
    return piece.kind not in (Kind.UPDATE, Kind.OTHER) and piece.end >= 0


def _finished(journal: Journal) -> Iterator[tuple[Step, int]]:
    """The steps that ran, each with how many it stands for."""
    total = 0
    for step in journal.steps:
        work = [place for place, piece in enumerate(step.pieces) if _is_work(piece)]
        if not work or not (count := _true_count(step)):
            continue
        # What follows the last step may be no part of any.
        pieces = step.pieces if step.closed else step.pieces[: work[-1] + 1]
        step.pieces = [piece for piece in pieces if piece.returned]
        yield step, count
        if (total := total + count) >= journal.wanted:
            return


def _own_activities(step: Step, found: list[Activity], marks: Sequence[float]) -> list[Activity]:
    """Those of the last step, without what the program went on to do."""
    if step.closed or not found:
        return found
    timed = [piece for piece in step.pieces if piece.end >= 0]
    length = marks[timed[-1].end] - marks[timed[0].start]
    return [each for each in found if each.start - found[0].start <= length]


def _measure(journal: Journal, clock: Clock, is_gpu: bool) -> list[Measured]:
    steps, marks, activities = list(_finished(journal)), clock.times(), clock.activities()
    timed = [[piece for piece in step.pieces if piece.end >= 0] for step, _ in steps]
    all_times = step_times(timed, journal.pauses, marks, is_gpu)
    measured = []
    for (step, count), times in zip(steps, all_times, strict=True):
        copies = {
            state: snapshots.at(number)
            for state, number in step.snapshots.items()
            if (snapshots := journal.plans[state])
        }
        own = None if activities is None else _own_activities(step, activities[step.place], marks)
        measured.append(Measured(count, times, contents_of(step, copies, own)))
    return measured


def _node(node: Ran, limits: Limits) -> StepNode:
    time_us = None if node.time_us is None else round(node.time_us, 3)
    if node.cost is None:
        return StepNode(node.name, node.kernel, time_us, None, None, None, None)
    work = int(node.cost.bytes), int(node.cost.flops)
    floor = limits.floor_us(*work)
    share = floor / node.busy_us if floor is not None and node.busy_us else None
    return StepNode(node.name, node.kernel, time_us, *work, limits.bound(*work), share)


def _typical_nodes(measured: Sequence[Measured], limits: Limits) -> tuple[StepNode, ...]:
    by_name = defaultdict(list)
    for step in measured:
        for node in step.contents.nodes:
            by_name[node.name].append(node)

    def size(node: Ran) -> tuple[float, int]:
        return node.time_us or 0, node.cost.bytes if node.cost else 0

    return tuple(_node(sorted(x, key=size)[len(x) // 2], limits) for x in by_name.values())


def _step_times(step: Measured, limits: Limits, most: int) -> Iterator[StepTime]:
    """The host's part of a run, and the idling before it, go to its first step."""
    count, times, contents = step
    costs = [node.cost for node in contents.nodes if node.cost] if contents.complete else []
    floor = sum(limits.floor_us(*cost[:2]) or 0 for cost in costs)
    before = times.idle, times.host, times.waited, times.built
    idle, host, waited, built = (round(each, 3) for each in before)
    live_rows, recorded_rows, live_tokens, recorded_tokens = contents.rows or (None,) * 4
    first = StepTime(
        device_us=round(times.device / count, 3),
        idle_us=idle,
        host_us=host,
        wait_us=waited,
        build_us=built,
        run=count,
        live_rows=live_rows,
        recorded_rows=recorded_rows,
        live_tokens=live_tokens,
        recorded_tokens=recorded_tokens,
        bytes=sum(int(cost.bytes) for cost in costs) if costs else None,
        flops=sum(int(cost.flops) for cost in costs) if costs else None,
        floor_us=round(floor, 3) if costs and limits.read_gb_per_s else None,
    )
    later = dataclasses.replace(first, idle_us=0, host_us=0, wait_us=0, build_us=0)
    yield from [first, *[later] * (min(count, most) - 1)]


def _remarks(journal: Journal, clock: Clock, measured: Sequence[Measured]) -> Iterator[str]:
    if (count := sum(step.repeats for step in measured)) < journal.wanted:
        yield f"There were only {count:,} of the {journal.wanted:,} steps asked for."
    if journal.warm_ups:
        yield f"Eager steps before the first recording were left out: {journal.warm_ups:,}."
    if any(step.repeats > 1 for step in measured):
        yield (
            "The steps of a Loop's run have their mean time, and the rows and costs of its last "
            "step. The host's time and the idling go to its first."
        )
    if clock.unavailable:
        yield f"Nodes have no times, because {clock.unavailable}."
    if lost := sum(step.repeats for step in measured if not step.contents.complete):
        yield f"{lost:,} steps have no rows or costs: there was no room to copy their plans."
    if journal.other_devices:
        others = ", ".join(sorted(device.name for device in journal.other_devices))
        yield f"Work on {others} was not followed."
    pauses = (pause for step in measured for pause in step.times.pauses)
    waits = Counter(pause.place for pause in pauses if pause.kind == "wait" and pause.place)
    for place, times in waits.most_common(_SHOWN_WAITS):
        yield f"The host waited for the device {times:,} times at {place}."


def analyse(journal: Journal, notes: list[str]) -> LoopProfile | None:
    """None if there was no step. The journal is closed, and its clock has stopped."""
    device, clock = journal.device, journal.clock
    if device is None or clock is None:
        return None
    if not (measured := _measure(journal, clock, device.is_gpu)):
        return None
    costs = (node.cost for step in measured for node in step.contents.nodes)
    notes = [*notes, *_remarks(journal, clock, measured)]
    limits = Limits(read_limit(device, notes), compute_limit(device, costs, notes))
    losses = find_losses(measured, limits, device.is_gpu, notes)
    steps: list[StepTime] = []
    firsts = []
    for step in measured:
        firsts.append(len(steps))
        steps += _step_times(step, limits, journal.wanted - len(steps))
    slowest = max(range(len(measured)), key=lambda place: steps[firsts[place]].device_us)
    return LoopProfile(
        title="A followed loop",
        device=device.name,
        method=clock.method,
        steps=tuple(steps),
        losses=losses,
        slowest=firsts[slowest],
        slowest_nodes=tuple(_node(node, limits) for node in measured[slowest].contents.nodes),
        nodes=_typical_nodes(measured, limits),
        read_gb_per_s=limits.read_gb_per_s,
        peak_gflop_per_s=limits.peak_gflop_per_s,
        notes=tuple(notes),
        environment=environment(device),
    )
