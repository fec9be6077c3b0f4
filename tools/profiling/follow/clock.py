"""When work ran on a device: events on the host's time scale, and each kernel's start and end."""

import functools
import itertools
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from stepgraph.graphs.capture.nodes import short_name
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import (
    as_argument,
    bare,
    check,
    check_status,
    cu,
    stream_argument,
)
from stepgraph.runtime.cuda.graph import demangled
from stepgraph.runtime.cuda.streams import setup_stream
from stepgraph.runtime.launch import Launch
from stepgraph.tools.profiling.activity import Tracer, Unavailable, subscribed
from stepgraph.tools.profiling.follow.snapshots import SNAPSHOT, marker_launch

_MAX_EVENTS_AHEAD = 4096
_EVENTS_A_STEP = 4  # around an update and a replay


def now() -> float:
    """In microseconds, as are all times here."""
    return time.perf_counter_ns() / 1e3


class Activity(NamedTuple):
    start: float
    end: float
    kernel: str


class Clock:
    """The CPU device's. A mark is a number that `times` turns into a time of the host's clock."""

    method = "cpu"
    unavailable: str | None = None  # why there are no activities

    def __init__(self) -> None:
        self.ran: list[tuple[int, int, str]] = []  # start and end in nanoseconds, and the kernel
        self._marks: list[float] = []
        self._firsts: list[int] = []  # in `ran`, of each step

    def mark(self, stream: int) -> int:
        self._marks.append(now())
        return len(self._marks) - 1

    def mark_step(self, stream: int) -> int:
        """Returns the step's place in `activities`."""
        self._firsts.append(len(self.ran))
        return len(self._firsts) - 1

    def run(self, launch: Launch, stream: int) -> None:
        """Enqueues a snapshot, which is no part of any step."""
        launch.run(stream)

    def stop(self) -> None:
        """Waits for all that was marked."""

    def times(self) -> Sequence[float]:
        return self._marks

    def activities(self) -> list[list[Activity]] | None:
        """Of each step, by start. A GPU's are counted from the step's start."""
        bounds = zip(self._firsts, [*self._firsts[1:], None], strict=False)
        ran = [Activity(start / 1e3, end / 1e3, short_name(name)) for start, end, name in self.ran]
        return [ran[first:stop] for first, stop in bounds]


class _Activities(Tracer):
    # A full buffer's records become Python objects, on a thread that takes the GIL from the loop.
    buffer_bytes = 64 << 20

    def __init__(self, cupti: Any, ordinal: int) -> None:
        super().__init__(cupti)
        self._ordinal = ordinal
        self.found: list[tuple[int, int, str]] = []
        # `_kinds` has the kernel's first, and the memset's last.
        self._names = dict.fromkeys(self._kinds[1:], "memcpy") | {self._kinds[-1]: "memset"}

    def _collect(self, records: Sequence[Any]) -> None:
        for record in records:
            kind = int(record.kind)
            if kind in self._kinds and record.device_id == self._ordinal and record.start:
                name = self._names.get(kind) or record.name
                self.found.append((int(record.start), int(record.end), name))


@functools.lru_cache(maxsize=4096)
def _kernel_name(symbol: str) -> str:
    return short_name(demangled(symbol.encode()))


class GpuClock(Clock):
    """Use it with the device's context current.

    CUPTI's records are divided among the steps by a kernel that marks each step's start. Their
    correlation ids would do, but before CUDA 13.1 those are wrong in a process's second trace.
    """

    method = "events"

    def __init__(self, device: Device, steps: int, node_times: bool) -> None:
        self._device, self._marker = device, marker_launch(device)
        self._events: list[Any] = []
        self._arguments: list[Any] = []
        self._used = 0
        self._anchors: list[tuple[int, float]] = []  # marks whose time the host knows
        self._own: list[bool] = []  # of each of our launches, whether it marks a step
        self._steps = 0
        device.release_with(self, _destroy, self._events)
        self._create(min(_EVENTS_A_STEP * steps + 16, _MAX_EVENTS_AHEAD))
        self._tracing, self._tracer = ExitStack(), None
        self._found: list[tuple[int, int, str]] = []
        if node_times:
            try:
                make = functools.partial(_Activities, ordinal=device.ordinal)
                self._tracer = self._tracing.enter_context(subscribed(make))
            except Unavailable as error:
                self.unavailable = str(error)
        self._anchor()

    def _create(self, count: int) -> None:
        new = [check(cu.cuEventCreate(0)) for _ in range(count)]
        self._events += new
        self._arguments += map(as_argument, new)

    def _anchor(self) -> None:
        with self._device.outside_capture():
            for _ in range(2):  # the first may have to wake the stream
                mark = self.mark(setup_stream(self._device))
                check(cu.cuEventSynchronize(self._events[mark]))
                seen = now()
        self._anchors.append((mark, seen))

    def mark(self, stream: int) -> int:
        mark = self._used
        if mark == len(self._events):
            self._create(1)
        if status := bare.record_event(self._arguments[mark], stream_argument(stream)):
            check_status(status)
        self._used += 1
        return mark

    def mark_step(self, stream: int) -> int:
        if self._tracer is not None:
            self._marker.run(stream)
            self._own.append(True)
        self._steps += 1
        return self._steps - 1

    def run(self, launch: Launch, stream: int) -> None:
        launch.run(stream)
        self._own.append(False)

    def stop(self) -> None:
        with self._tracing, self._device.outside_capture():
            self._anchor()
            self._device.synchronize()
        if self._tracer is not None:  # CUPTI holds on to it
            self._found, self._tracer.found = self._tracer.found, []

    def times(self) -> Sequence[float]:
        """Added up from one event to the next, since the driver's float32 is coarse over long."""
        events = self._events[: self._used]
        with self._device.outside_capture():
            pairs = itertools.pairwise(events)
            steps = [1e3 * check(cu.cuEventElapsedTime(*pair)) for pair in pairs]
        times = np.cumsum([0.0, *steps])
        (first, began), (last, ended) = self._anchors
        # The two clocks drift apart by some parts in a million. Work may end after the last anchor.
        span = times[last] - times[first]
        rate = (ended - began) / span if span > 1e6 else 1.0
        return list((began + (times - times[first]) * rate).tolist())

    def activities(self) -> list[list[Activity]] | None:
        if self._tracer is None:
            return None
        found = sorted((start, end, _kernel_name(name)) for start, end, name in self._found)
        if sum(kernel == SNAPSHOT.name for _, _, kernel in found) != len(self._own):
            self.unavailable = "CUPTI lost some of its records"
            return None
        steps: list[list[Activity]] = []
        marks_step, origin = iter(self._own), 0
        for start, end, kernel in found:
            if kernel != SNAPSHOT.name:
                if steps:
                    steps[-1].append(Activity((start - origin) / 1e3, (end - origin) / 1e3, kernel))
            elif next(marks_step):
                steps.append([])
                origin = start
        self.method = "cupti"
        return steps


def _destroy(events: list[Any]) -> None:
    for event in events:
        cu.cuEventDestroy(event)
