"""`profile`: the timing of a graph's whole step, then of each of its nodes."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from stepgraph.graphs.capture.cuda_recording import CudaRecording
from stepgraph.graphs.capture.graph import Graph
from stepgraph.graphs.capture.nodes import Node
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import CudaError
from stepgraph.runtime.cuda.streams import Event
from stepgraph.runtime.launch import Cost
from stepgraph.runtime.scalars import checked_integer
from stepgraph.tools.measure.environment import environment
from stepgraph.tools.profiling import clocks
from stepgraph.tools.profiling.activity import Unavailable
from stepgraph.tools.profiling.data import NodeTime, Spread
from stepgraph.tools.profiling.limits import Limits, compute_limit, read_limit
from stepgraph.tools.profiling.plans import plans_of
from stepgraph.tools.profiling.result import Profile
from stepgraph.tools.profiling.stage import Stage, checked_preserve
from stepgraph.tools.profiling.timeline import Timeline, spread

_GPU_REPLAYS, _CPU_REPLAYS = 100, 5
_ABOVE_LIMIT = 1.05  # of the read limit: more than its measurement varies by


def _time_steps(graph: Graph, stage: Stage, replays: int) -> tuple[Spread, Spread]:
    """The host's and the device's time for the user's own executable, with no profiler."""
    device = stage.device
    events = [Event(device, timing=True) for _ in range(2 * device.is_gpu)]
    host, work = [], []
    for _ in range(stage.warm_ups + replays):
        before_us = stage.prepare()
        if events:
            events[0].record(stage.stream)
        start = time.perf_counter()
        graph.replay()
        replay_us = 1e6 * (time.perf_counter() - start)
        if events:
            events[1].record(stage.stream)
            device.synchronize()
        host.append(before_us + replay_us)
        work.append(events[1].microseconds_since(events[0]) if events else replay_us)
    return spread(host[stage.warm_ups :]), spread(work[stage.warm_ups :])


def _time_nodes(
    graph: Graph, nodes: Sequence[Node], stage: Stage, replays: int, notes: list[str]
) -> tuple[str, Timeline]:
    if not isinstance(recording := graph._recording, CudaRecording):
        return "cpu", clocks.by_host(nodes, stage, replays)
    try:
        return "cupti", clocks.by_cupti(recording, nodes, stage, replays)
    except Unavailable as error:
        reason = str(error)
    try:
        timeline = clocks.by_events(recording, nodes, stage, replays)
    except CudaError as error:
        raise CudaError(f"{reason}, and events cannot time this graph ({error})") from None
    notes.append(
        f"Nodes were timed with events, because {reason}. Events stop nodes from overlapping and "
        "add some microseconds to each, so the timeline is longer than a real step."
    )
    return "events", timeline


def _node_times(
    nodes: Sequence[Node], timeline: Timeline, traffic: Sequence[Cost | None], limits: Limits
) -> Iterator[NodeTime]:
    typical, (limit, peak) = timeline.typical, limits
    reading = timeline.reading([bool(moved and moved.streams) for moved in traffic])
    for index, (node, moved) in enumerate(zip(nodes, traffic, strict=True)):
        starts, ends = timeline.starts[:, index], timeline.ends[:, index]
        if np.isnan(ends).any():
            continue
        times, gaps = spread(timeline.times[:, index]), timeline.gaps[:, index]
        reading_us = spread(reading[:, index]).median
        rate = moved.bytes / reading_us / 1e3 if moved and reading_us else None
        arithmetic = moved.flops / reading_us / 1e3 if moved and reading_us else None
        yield NodeTime(
            name=node.name,
            kind=node.kind,
            kernel=node.kernel,
            start_us=round(float(starts[typical]), 3),
            end_us=round(float(ends[typical]), 3),
            time_us=times.median,
            p99_us=times.p99,
            gap_us=None if np.isnan(gaps).any() else spread(gaps).median,
            bytes=None if moved is None else int(moved.bytes),
            gb_per_s=rate,
            bandwidth_share=rate / limit if rate is not None and limit else None,
            flops=None if moved is None else int(moved.flops),
            compute_share=arithmetic / peak if arithmetic is not None and peak else None,
        )


def _remarks(
    nodes: Sequence[Node], timed: Sequence[NodeTime], device: Device, step: tuple[Spread, Spread]
) -> Iterator[str]:
    host, work = step
    if device.is_gpu and host.median > work.median:
        yield "The host takes longer over a step than the GPU does, so a loop waits for the host."
    if any((node.bandwidth_share or 0) > _ABOVE_LIMIT for node in timed):
        yield "A node above the read limit found some of its bytes in a cache."
    seen = {node.name for node in timed}
    if untimed := [node for node in nodes if clocks.does_work(node) and node.name not in seen]:
        kinds = ", ".join(sorted({node.kind for node in untimed}))
        yield f"{len(untimed)} nodes ({kinds}) could not be timed. Their time shows as gaps."
    if off := sum(not node.enabled for node in nodes):
        yield f"{off} nodes are switched off, and are left out."


def profile(
    graph: Graph,
    *,
    replays: int | None = None,
    cold: bool = True,
    preserve: Iterable[Any] = (),
    before: Callable[[], object] | None = None,
) -> Profile:
    """Measures where a graph's time goes, with its present lengths and named values.

    This replays the graph, a little over twice `replays` times (by default 100, or 5 on the CPU),
    and it writes what any replay writes. The arrays in `preserve` are put back afterwards, and
    those of up to 1 MiB also before each replay, so that a step which advances stays one step.

    With `cold`, a GPU's L2 cache is flushed before each replay. `before` is the rest of a step's
    host work, such as `attention.update`: it is called before each replay and counts as host time.
    """
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a Graph from record(), got {type(graph).__name__}")
    recording = graph._recording
    device = recording.device
    if replays is None:
        replays = _GPU_REPLAYS if device.is_gpu else _CPU_REPLAYS
    replays = checked_integer(replays, "replays")
    if before is not None and not callable(before):
        raise TypeError(f"before must be callable, got {type(before).__name__}")
    cold = bool(cold) and device.is_gpu
    arrays = checked_preserve(preserve, device)
    recording.check_ready("profiled")

    notes: list[str] = []
    with recording.lock, recording.queue(None) as stream:
        nodes = graph.nodes
        if not any(map(clocks.does_work, nodes)):
            raise ValueError("graph has no node that runs, so there is nothing to profile")
        device.synchronize()
        limit = read_limit(device, notes)
        stage = Stage(device, stream, len(nodes), cold=cold, before=before)
        with stage.preserving(arrays):
            step = _time_steps(graph, stage, replays)
            launches = [node._recorded.launch if node.enabled else None for node in nodes]
            earlier_plans = plans_of(launches)
            method, timeline = _time_nodes(graph, nodes, stage, replays, notes)
            traffic = [each.cost() if each and each.cost else None for each in launches]
            plans = plans_of(launches)
        limits = Limits(limit, compute_limit(device, traffic, notes))
    if plans != earlier_plans:
        notes.append(
            "The rows' lengths changed between replays, so these figures mix different steps. "
            "List the arrays that a step advances in preserve, an argument of sg.profile."
        )
    timed = tuple(_node_times(nodes, timeline, traffic, limits))
    notes += _remarks(nodes, timed, device, step)
    restored = f"the {len(arrays)} arrays in preserve were" if arrays else "no array was"
    notes.append(f"Profiling replayed the graph {stage.count:,} times, and {restored} put back.")
    return Profile(
        title=f"A graph of {len(nodes):,} nodes",
        device=device.name,
        method=method,
        cold=cold,
        replays=replays,
        host_us=step[0],
        device_us=step[1],
        timeline_us=round(float(timeline.lengths[timeline.typical]), 3),
        read_gb_per_s=limit,
        nodes=timed,
        plans=plans,
        notes=tuple(notes),
        environment=environment(device),
        peak_gflop_per_s=limits.peak_gflop_per_s,
    )
