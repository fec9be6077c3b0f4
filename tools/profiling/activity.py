"""Starts and ends of a graph's nodes from CUPTI, which leaves the graph's edges as they are."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from cuda import pathfinder

from stepgraph.runtime.arrays.dtypes import HostArray
from stepgraph.runtime.cuda.device import Device

_KINDS = "CONCURRENT_KERNEL", "MEMCPY", "MEMCPY2", "MEMSET"
_FORCED_FLUSH = 1
# A node's id has its graph's or its instantiation's above this, and its place in the graph below.
_PLACES = 1 << 32

_one_at_a_time = threading.Lock()


class Unavailable(Exception):
    """CUPTI cannot time the graph. The message says why, as the end of a sentence."""


def _import() -> Any:
    try:
        from cupti import cupti
    except ImportError:
        raise Unavailable("CUPTI is not installed (pip install 'stepgraph[profile]')") from None
    # The bindings look only beside themselves, and PyTorch may have brought the library.
    with contextlib.suppress(RuntimeError, ValueError):
        pathfinder.load_nvidia_dynamic_lib("cupti")
    return cupti


def _ignore(*_: object) -> None:
    """A subscriber's callback. No domain is enabled, so it is never called."""


class Tracer:
    buffer_bytes = 8 << 20

    def __init__(self, cupti: Any) -> None:
        self._cupti = cupti
        self._kinds = [int(getattr(cupti.ActivityKind, name)) for name in _KINDS]
        self._spans: defaultdict[int, list[tuple[int, int]]] = defaultdict(list)

    def start(self) -> None:
        self._cupti.activity_register_callbacks(self._buffer_wanted, self._collect)
        for kind in self._kinds:
            self._cupti.activity_enable(kind)

    def stop(self) -> None:
        with contextlib.suppress(self._cupti.cuptiError):  # `start` may have failed midway
            for kind in self._kinds:
                self._cupti.activity_disable(kind)
            self._cupti.activity_flush_all(_FORCED_FLUSH)
        self._spans.clear()  # CUPTI holds on to our callback

    def _buffer_wanted(self) -> tuple[int, int]:
        return self.buffer_bytes, 0  # no limit on the number of records

    def _collect(self, records: Sequence[Any]) -> None:
        for record in records:
            if int(record.kind) in self._kinds and record.graph_node_id:
                self._spans[int(record.graph_node_id)].append((int(record.start), int(record.end)))

    def spans(
        self, executable: Any, nodes: Sequence[int], replays: int
    ) -> tuple[HostArray, HostArray]:
        """Starts and ends as [replay, node]. `executable` ran that often, one at a time."""
        self._cupti.activity_flush_all(_FORCED_FLUSH)
        owners = {each // _PLACES for each in self._spans}
        if len(owners) != 1:  # `before` or another thread ran a graph too
            owners = {int(self._cupti.get_graph_exec_id(int(executable)))}
        (owner,) = owners
        ids = [int(self._cupti.get_graph_node_id(node)) for node in nodes]
        found = [
            self._spans.get(owner * _PLACES + each % _PLACES) or self._spans.get(each, [])
            for each in ids
        ]
        if not any(found):
            raise Unavailable("CUPTI reported none of the graph's nodes")
        if any(len(each) % replays or not all(0 < a <= b for a, b in each) for each in found):
            raise Unavailable("CUPTI lost some of its records")
        origin = min(start for each in found for start, _ in each)  # a float64 could not hold it
        starts, ends = np.full((2, replays, len(nodes)), np.nan)
        for node, each in enumerate(found):
            if each:  # the driver may carry out one copy in several pieces
                pieces = (np.array(sorted(each)) - origin).reshape(replays, -1, 2) / 1e3
                starts[:, node], ends[:, node] = pieces[:, 0, 0], pieces[:, :, 1].max(axis=1)
        return starts, ends


AnyTracer = TypeVar("AnyTracer", bound=Tracer)


@contextlib.contextmanager
def subscribed(make: Callable[[Any], AnyTracer]) -> Iterator[AnyTracer]:
    """Tracing stops afterwards, but CUPTI stays loaded: detaching it can crash the process."""
    cupti = _import()
    with contextlib.ExitStack() as stack:
        try:
            # Fails if Nsight or torch.profiler has CUPTI, whose buffers we must not take over.
            subscriber = cupti.subscribe(_ignore, None)
        except (cupti.cuptiError, RuntimeError) as error:
            raise Unavailable(f"CUPTI is in use or cannot start ({error})") from None
        stack.callback(cupti.unsubscribe, subscriber)
        tracer = make(cupti)
        try:
            stack.callback(tracer.stop)
            tracer.start()
            yield tracer
        except cupti.cuptiError as error:
            raise Unavailable(f"CUPTI failed ({error})") from None


@contextlib.contextmanager
def tracing(device: Device) -> Iterator[Tracer]:
    with _one_at_a_time, subscribed(Tracer) as tracer:
        try:
            yield tracer
        finally:
            device.synchronize()
