"""Timers for replays, eager calls and host code: CUDA events on a GPU, else the host's clock."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from stepgraph.runtime.arrays.array import Array, empty
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.streams import Event
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.queue import Queue
from stepgraph.tools.measure.spin import spin_launch

Arguments = TypeVar("Arguments")

WARM_UPS, REPEATS = 4, 15
CPU_WARM_UPS, CPU_REPEATS = 1, 5
# The host's clock also sees other processes, which differ more between runs than within one.
HOST_NOISE = 0.15
REST_SECONDS, SETTLE_SECONDS = 0.1, 0.04
# Far fewer steps than the driver's queue or our ring holds, so the host never waits in a burst.
_BURST_STEPS, _BURSTS = 8, 40
_FLUSH_BYTES, _FLUSHES = 256 << 20, 8
_FREED_BYTES_PER_SECOND = 4e9
_MAX_PAUSE_SECONDS = 1.0

_EAGER_CALLS = 32  # fewer than the steps that `update` may run ahead
_MIN_HOLD_NANOSECONDS, _MAX_HOLD_NANOSECONDS = 2_000_000, 1_000_000_000


class Timing(NamedTuple):
    """In microseconds."""

    median: float
    noise: float  # the interquartile range, or more


def summarise(samples: Sequence[float], min_noise: float = 0.0) -> Timing:
    """`min_noise` is a share of the median."""
    low, median, high = np.percentile(samples, [25, 50, 75]).tolist()
    return Timing(median, max(high - low, min_noise * median))


def enqueue(launch: Launch) -> None:
    """On the recording's stream if there is one, else on the stream that `time_replays` times."""
    with Queue(launch.device, None, NATIVE) as queue:
        queue.submit(launch)


def time_replays(replay: Callable[[], object], device: Device, calls: int = 1) -> Timing:
    """The time of one of the `calls` that `replay` puts on the current stream."""
    if not device.is_gpu:
        samples = []
        for _ in range(CPU_WARM_UPS + CPU_REPEATS):
            start = time.perf_counter()
            replay()
            samples.append(1e6 * (time.perf_counter() - start) / calls)
        return summarise(samples[CPU_WARM_UPS:], HOST_NOISE)
    stream = NATIVE.current_stream(device)
    ends = [Event(device, timing=True) for _ in range(WARM_UPS + REPEATS)]
    for end in ends:
        replay()
        end.record(stream)
    device.synchronize()
    pairs = itertools.pairwise(ends[WARM_UPS - 1 :])
    return summarise([end.microseconds_since(start) / calls for start, end in pairs])


def time_host(
    step: Callable[[Arguments], object], arguments: Iterator[Arguments], device: Device
) -> Timing:
    """The host's time in `step`, in short bursts on an idle device. Making arguments is untimed."""
    bursts, steps = (_BURSTS, _BURST_STEPS) if device.is_gpu else (3, 2)
    samples = []
    for _ in range(1 + bursts):
        device.synchronize()
        for each in itertools.islice(arguments, steps):
            start = time.perf_counter_ns()
            step(each)
            samples.append((time.perf_counter_ns() - start) / 1e3)
    device.synchronize()
    return summarise(samples[steps:], HOST_NOISE)


@functools.cache
def _flush_memory(device: Device) -> Array:
    return empty(_FLUSH_BYTES // 4, "int32", device)


def time_flushed(call: Callable[[], object], device: Device) -> Timing:
    """The time of one eager call, with the L2 cache overwritten before it."""
    if not device.is_gpu:
        return time_replays(call, device)
    stream, memory = NATIVE.current_stream(device), _flush_memory(device)
    call()  # it may load or tune something
    settle(call, device)
    pairs = [[Event(device, timing=True) for _ in range(2)] for _ in range(WARM_UPS + REPEATS)]
    for start, end in pairs:
        # Long enough for the host to get ahead, so that its time in `call` does not count.
        for _ in range(_FLUSHES):
            memory.fill(0)
        start.record(stream)
        call()
        end.record(stream)
    device.synchronize()
    return summarise([end.microseconds_since(start) for start, end in pairs[WARM_UPS:]])


def settle(replay: Callable[[], object], device: Device, *, rest: bool = False) -> None:
    """Runs a contender untimed, so that its time does not depend on what the GPU did before it.

    Four warm-up replays can be over in a millisecond, sooner than the effects of an allocation,
    a free or the float64 reference. Work that reaches the power limit needs a `rest` first:
    the GPU lowers its clock, and takes a while to raise it again.
    """
    if device.is_gpu:
        device.synchronize()
        time.sleep(REST_SECONDS * rest)
        end = time.perf_counter() + SETTLE_SECONDS
        while time.perf_counter() < end:
            replay()
            device.synchronize()


def pause_after_free(device: Device, size: int) -> None:
    """For a while after a large free, a GPU's kernels run slow."""
    if device.is_gpu:
        time.sleep(min(size / _FREED_BYTES_PER_SECOND, _MAX_PAUSE_SECONDS))


def time_eager(call: Callable[[], object], device: Device) -> Timing:
    """The GPU time of eager calls, with the stream held back until the host has enqueued all."""
    if not device.is_gpu:
        return time_replays(call, device)
    stream, samples = NATIVE.current_stream(device), list[float]()
    start, end = Event(device, timing=True), Event(device, timing=True)
    hold = spin_launch(device, _MIN_HOLD_NANOSECONDS / 1e3)
    while len(samples) < REPEATS:
        began = time.perf_counter_ns()
        enqueue(hold)
        start.record(stream)
        for _ in range(_EAGER_CALLS):
            call()
        end.record(stream)
        in_time = time.perf_counter_ns() - began < hold.arguments.nanoseconds
        device.synchronize()
        if in_time:
            samples.append(end.microseconds_since(start) / _EAGER_CALLS)
        elif hold.arguments.nanoseconds < _MAX_HOLD_NANOSECONDS:
            hold.arguments.nanoseconds *= 2
        else:
            raise TimeoutError("the calls wait for the GPU, so their own time cannot be taken")
    return summarise(samples)
