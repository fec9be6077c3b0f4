"""The profiler's accuracy, against an unprofiled step and a kernel of known duration,
and how much following slows a loop.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import stepgraph as sg
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.results import Measurement
from stepgraph.tools.measure.spin import SPIN, spin_launch
from stepgraph.tools.measure.synthetic_step import SyntheticStep
from stepgraph.tools.measure.timing import enqueue, time_replays
from stepgraph.tools.profiling.follow.follower import follow
from stepgraph.tools.profiling.profiler import profile
from stepgraph.tools.shape import Shape

_SPIN_US, _CPU_SPIN_US = 50, 20_000
_LAYERS, _STEPS, _CPU_STEPS, _ROUNDS = 32, 100, 4, 5  # of a followed loop


def _lengths(device: Device) -> list[int]:
    return [2048] * 8 if device.is_gpu else [24]


def _step(device: Device, layers: int) -> SyntheticStep:
    return SyntheticStep(Shape(windows=(None,) * layers), _lengths(device), device)


def _error(name: str, found: float, wanted: float, bar: float) -> Measurement:
    return Measurement(name, round(100 * abs(found / wanted - 1), 2), "%", bar=bar)


def timeline_error(folder: Path | None, device: Device) -> Iterator[Measurement]:
    step = _step(device, 32 if device.is_gpu else 2)
    with step.record() as graph:
        plain = time_replays(graph.replay, device)
        found = profile(graph, before=step.update)
    yield Measurement("unprofiled replay", round(plain.median, 2), "us", round(plain.noise, 2))
    yield Measurement(f"profiled timeline, by {found.method}", found.timeline_us, "us")
    yield _error("timeline error", found.timeline_us, plain.median, 10)
    if folder is not None:
        found = dataclasses.replace(found, title=step.title)
        found.save_json(folder / "profile.json")
        found.save_html(folder / "profile.html")
        found.save_trace(folder / "profile.trace.json")


def spin_error(device: Device) -> Iterator[Measurement]:
    """Between two layers a kernel spins, and one that does nothing follows it."""
    step, spin_us = _step(device, 2), _SPIN_US if device.is_gpu else _CPU_SPIN_US
    for edge in ("ordinary", "programmatic")[: 1 + device.properties.programmatic_edges]:
        with sg.record(device) as graph:
            step.attend(0)
            for microseconds in (spin_us, 0):
                enqueue(spin_launch(device, microseconds, programmatic=edge == "programmatic"))
            step.attend(1)
        with graph:
            found = profile(graph)
        spin, follower = (node for node in found.nodes if node.kernel == SPIN.name)
        yield Measurement(f"{edge} edge: spin, by {found.method}", spin.time_us, "us")
        yield _error(f"{edge} edge: spin error", spin.time_us, spin_us, 5)
        yield Measurement(f"{edge} edge: spin rank", 1 + found.ranked().index(spin), "", bar=1)
        yield Measurement(f"{edge} edge: empty node after it", follower.time_us, "us")


def follow_slowdown(device: Device) -> Iterator[Measurement]:
    """Of a loop that runs ahead of the device, of one that waits for each step, and of a `Loop`.

    Each time is the best of some rounds, since other processes only add to it.
    """
    step = _step(device, _LAYERS)
    steps = _STEPS if device.is_gpu else _CPU_STEPS
    with step.record() as graph:
        lengths = sg.asarray(_lengths(device), device)

        def replays(count: int, waits: bool) -> None:
            for _ in range(count):
                step.update()
                graph.replay()
                if waits:
                    device.synchronize()

        # A loop makes its graph's replays wait for an event, so it has a recording of its own.
        with step.record() as looped:
            loop = looped.loop(lengths, advance=0)
            programs: dict[str, Callable[[int], object]] = {
                "running ahead": lambda count: replays(count, waits=False),
                "waiting each step": lambda count: replays(count, waits=True),
                "on the device": loop.run,
            }

            def step_us(program: Callable[[int], object], node_times: bool | None) -> float:
                following = follow(steps + 2, node_times=bool(node_times))
                with contextlib.nullcontext() if node_times is None else following:
                    program(1)  # the first step sets the profiler up
                    device.synchronize()
                    start = time.perf_counter()
                    program(steps)
                    device.synchronize()
                    return 1e6 * (time.perf_counter() - start) / steps

            # CUPTI comes last, since it may change an executable graph for good.
            ways = {"not followed": None, "followed without node times": False, "followed": True}
            plain: dict[str, float] = {}
            for way, node_times in ways.items():
                for name, program in programs.items():
                    found = min(step_us(program, node_times) for _ in range(_ROUNDS))
                    if node_times is None:
                        plain[name] = found
                        yield Measurement(f"loop {name}: {way}", round(found, 2), "us")
                    else:
                        slower = round(100 * (found / plain[name] - 1), 2)
                        yield Measurement(f"loop {name}: {way}, slower by", slower, "%", bar=5)
