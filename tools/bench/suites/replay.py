"""The replay benchmark: the cost of named arguments and of the loop on the GPU."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import numpy as np

import stepgraph as sg
from stepgraph.graphs.capture.cuda_recording import CudaRecording
from stepgraph.runtime.arrays.dtypes import UINT8, HostArray
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import check, cu
from stepgraph.tools.bench.results import Measurement, WrongResult
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.memory import growth_megabytes, used_bytes
from stepgraph.tools.measure.problem import Problem
from stepgraph.tools.measure.timing import Timing, time_host, time_replays

_NODES = 20, 200, 2000
_HOST_BAR_US, _LOOP_BAR_US = 8, 2
_MEMORY_BAR_MB = 1  # ten bytes for each of 100,000 replays: less than any object
_WARM_UP_REPLAYS = 8192  # enough to fill the driver's queue and the list of retired arrays
_FIRST_LENGTHS = 1, 100, 700, 1500  # rows with and without split-KV
_SCALE = sg.Kernel(
    Path(__file__).with_suffix(".cu"),
    "scale",
    {"out": "float32[1]", "x": "const float32[1]", "factor": "float32"},
    cpu=lambda out, x, factor: np.multiply(x, factor, out=out),
)


def _time_bare_launch(graph: sg.Graph, device: Device) -> Timing:
    """What no replay can go below: `cuGraphLaunch` of the same executable, on the same stream."""
    launch = functools.partial(
        cu.cuGraphLaunch, cast(CudaRecording, graph._recording).executable.handle
    )
    stream = NATIVE.current_stream(device)
    with device.current():
        check(launch(stream))
        return time_host(launch, itertools.repeat(stream), device)


def host_time(device: Device) -> Iterator[Measurement]:
    """A chain of small kernels. The one in the middle has a named array and a named number."""
    target, *sources = (sg.zeros(1, device=device) for _ in range(3))
    plain, marked = (sources[0], 1.0), (sg.named("array", sources[1]), sg.named("number", 0.0))
    for nodes in _NODES if device.is_gpu else _NODES[:2]:
        with sg.record(device) as graph:
            for index in range(nodes):
                _SCALE(target, *(marked if index == nodes // 2 else plain), grid=1, block=1)
        changes: dict[str, Iterator[Any]] = {
            "nothing": itertools.repeat(None),
            "one number": ({"number": float(n)} for n in itertools.count(1)),
            "one array": ({"array": each} for each in itertools.cycle(sources)),
        }
        with graph:
            for what, values in changes.items():
                timing = time_host(graph.replay, values, device)
                name = f"host: replay of {nodes} nodes, {what} changed"
                yield Measurement.timed(name, timing, _HOST_BAR_US)
            if device.is_gpu:
                name = f"host: the driver's own launch of those {nodes} nodes"
                yield Measurement.timed(name, _time_bare_launch(graph, device), peer=True)


def memory(replays: int | None, device: Device) -> Iterator[Measurement]:
    """Every replay gives attention another `q`, `out` and `scale`."""
    replays = replays or (100_000 if device.is_gpu else 100)
    problem = Problem(Case("memory", ((1, 16),)), device, layers=1)
    attention = problem.attention()
    arrays = [sg.zeros(problem.q.shape, problem.q.dtype, device) for _ in range(7)]
    with sg.record(device) as graph:
        q, out = sg.named("q", problem.q), sg.named("out", problem.out[0])
        attention(q, problem.k_pages[0], problem.v_pages[0], out=out, scale=sg.named("scale", 1))

    def used_after(count: int) -> dict[str, int]:
        for n in range(count):
            # New objects, so that holding on to what was given would show.
            q, out = sg.Array.of(arrays[n % len(arrays)]), sg.Array.of(arrays[n % len(arrays) - 3])
            graph.replay({"q": q, "out": out, "scale": 1 / (1 + n)})
        return used_bytes(device)

    before = used_after(min(replays, _WARM_UP_REPLAYS))
    for where, growth in growth_megabytes(before, used_after(replays)).items():
        name = f"memory: {where} growth over {replays:,} replays with rebinding"
        yield Measurement(name, growth, "MB", _MEMORY_BAR_MB / 2, _MEMORY_BAR_MB)
    attention.check()


class _Decoder:
    """Layers that each take their query, key and value from the output before, across steps too."""

    def __init__(self, device: Device, steps: int) -> None:
        first = np.array(_FIRST_LENGTHS if device.is_gpu else _FIRST_LENGTHS[:2], np.int32)
        case = Case("loop", tuple((1, int(length) + steps) for length in first))
        self.problem = problem = Problem(case, device, layers=8 if device.is_gpu else 2)
        self.attention, self.first = problem.attention(), first
        self.lengths = sg.asarray(first.copy(), device)
        problem.out[-1].copy_from(problem.q)

    def record(self, *, update: bool = False) -> sg.Graph:
        problem, heads = self.problem, self.problem.case.kv_heads
        with sg.record(problem.device) as graph:
            if update:
                self.attention.update(self.lengths)
            for i in range(problem.layers):
                x, pages = problem.out[i - 1], (problem.k_pages[i], problem.v_pages[i])
                k, v = x[:, :heads], x[:, -heads:]
                # Sharp, or averaging would soon make every step's values the same.
                self.attention(x, *pages, out=problem.out[i], new_k=k, new_v=v, scale=1.0)
        return graph

    def state(self) -> HostArray:
        self.attention.check()
        arrays = self.problem.out, self.problem.memory
        return np.concatenate([each.numpy().ravel().view(UINT8) for each in arrays])


def loop_bits(steps: int | None, device: Device) -> Iterator[Measurement]:
    steps = steps or (256 if device.is_gpu else 4)
    looped, replayed = _Decoder(device, steps), _Decoder(device, steps)
    looped.record().loop(looped.lengths).run(steps).wait()
    with replayed.record() as graph:
        for step in range(steps):
            replayed.attention.update(replayed.first + step)
            graph.replay()
    differing = int(np.count_nonzero(looped.state() != replayed.state()))
    name = f"loop: outputs and cache after {steps} steps, unlike those of replays"
    yield Measurement(name, differing, "bytes", bar=0)
    if differing:
        raise WrongResult("Wrong result: the loop and the replays differ.")


def loop_time(steps: int | None, device: Device) -> Iterator[Measurement]:
    """The lengths advance by 0, so that every timed step does the same attention."""
    steps = steps or (256 if device.is_gpu else 1)
    decoder = _Decoder(device, steps)
    decoder.attention.update(decoder.lengths)

    def time_graph(graph: sg.Graph) -> Timing:
        return time_replays(lambda: [graph.replay() for _ in range(steps)], device, steps)

    baselines = {
        "the graph alone": time_graph(decoder.record()),
        "the graph with its plan": time_graph(decoder.record(update=True)),
    }
    loop = decoder.record().loop(decoder.lengths, advance=0)
    looped = time_replays(lambda: loop.run(steps), device, steps)
    if loop.wait() != steps:
        raise RuntimeError(f"the loop ended after {loop.steps} of {steps} steps: {loop.reason}")
    yield Measurement.timed(f"loop: a step of {decoder.problem.layers} layers, looped", looped)
    for name, timing in baselines.items():
        yield Measurement.timed(f"loop: a replay of {name}", timing)
        extra = Timing(max(looped.median - timing.median, 0), looped.noise + timing.noise)
        yield Measurement.timed(f"loop: a step's time over {name}", extra, _LOOP_BAR_US)
