"""What `DecodeAttention` and `PrefillAttention` share: a step's state, its errors and its end."""

import weakref
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from stepgraph.graphs.attention.page_lists import PageLists, listed_table
from stepgraph.graphs.attention.step import Step
from stepgraph.graphs.attention.update import Updater
from stepgraph.graphs.checks import Indices
from stepgraph.kernels.attention.step import PlanState
from stepgraph.runtime.arrays.array import Array, clear_now
from stepgraph.runtime.arrays.dtypes import INT32
from stepgraph.runtime.arrays.libraries import CUPY, TORCH, Library
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.arrays.views import is_tensor
from stepgraph.runtime.cuda.streams import Event
from stepgraph.runtime.eager import LaunchCache
from stepgraph.runtime.operation import Operation, enqueue
from stepgraph.runtime.queue import Queue, Recorder, active, direct_stream, library_of


class StepError(RuntimeError):
    """The device found rows that it could not serve. They were given NaN and stored nothing."""

    def __init__(self, rows: list[int]) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        shown = ", ".join(map(str, self.rows[:16])) + (", ..." if len(self.rows) > 16 else "")
        return (
            f"rows {shown} had a length, query count or query start out of range, a page id "
            "outside the cache, or no place in q"
        )


class PlannedAttention:
    _state: Any
    _workspace: Strided
    _checked: Callable[..., Operation]  # of `_attend`'s values

    def __init__(self, state: PlanState, *owns: Strided) -> None:
        self._state = state
        self._geometry = state.geometry
        self._device = place = state.memory.place
        clear_now(state.memory)
        self._updater = Updater(state)
        self._cache = LaunchCache(place, [state.memory, *owns])
        self._had_tensors = False  # in the last call, which made `update` follow PyTorch's stream
        self._graphs: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self._closed = False
        # Until the first call we do not know whose current stream the caller works on.
        self._library: Library | None = None
        self._first_update = Event(place) if place.is_gpu else None

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def block_table(self) -> Array:
        """A read-only view of the device's own table, int32 [max_batch, columns].

        It changes with each `update`. Entries outside the table that was given hold anything.
        """
        self._check_open()
        shape = self._geometry.max_batch, self._geometry.table_columns
        table = self._state.sections["table"].part(0, shape, INT32)
        table.writable = False
        return Array.of(table)

    def check(self) -> None:
        """Waits for its work, and raises `StepError` if a row was bad since the last check."""
        self._check_open()
        if active.recorder is not None:
            raise RuntimeError("check() cannot be called while recording: nothing has run yet")
        rows = np.flatnonzero(Array.of(self._state.errors).numpy()).tolist()
        if rows:
            clear_now(self._state.errors)
            raise StepError(rows)

    def close(self) -> None:
        """Frees the memory, once no graph holds it. Our graphs that use it refuse to replay."""
        if not self._closed:
            self._closed = True
            for graph in self._graphs:
                graph.invalidate(f"a {type(self).__name__} that it recorded was closed")
            self._release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _release(self) -> None:
        del self._state, self._updater, self._cache, self._workspace

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError(f"this {type(self).__name__} is closed")

    def _update_if_plain(self, lengths: Any, table: Any, starts: Any, stream: object) -> bool:
        if self._library is None:
            return False
        if (handle := direct_stream(self._device, stream, self._library)) is None:
            return False
        if type(lengths) is np.ndarray:
            if type(table) is PageLists:
                table = listed_table(table, self._device)
            return self._updater.update_if_plain(handle, lengths, table, starts)
        return self._updater.update_if_like_last(handle, (lengths, table, starts))

    def _update(
        self, step: Step, given: tuple[Any, Any, Any], stream: object, ranges: Indices | None = None
    ) -> None:
        with Queue(self._device, stream, self._library or library_of((*step, ranges))) as queue:
            self._updater.update(queue, step, ranges)
            if queue.recorder is not None:
                self._graphs.add(queue.recorder)
            elif not queue.capturing:
                self._updater.remember(step, given)
                if self._library is None and self._first_update:
                    self._first_update.record(queue.stream)

    def _attend(self, values: tuple[Any, ...], out: Any, stream: object) -> Any:
        """Enqueues a layer's call on q, K, V and the `Options`, and returns its `out`."""
        if self._closed:
            self._check_open()
        # A result for another stream than PyTorch's current one must be allocated under that.
        if self._had_tensors and (stream is None or out is not None):
            handle = direct_stream(self._device, stream, TORCH)
            if handle is not None:
                made = self._cache.run(self._checked, values, handle)
                if made is not None:
                    return made[0] if out is None else out
        operation = self._checked(*values)
        library = library_of(operation.arrays)
        if self._library is None and self._first_update and library is CUPY:
            self._first_update.synchronize()  # it may have followed PyTorch's stream
        self._library, self._had_tensors = library, is_tensor(values[0])
        with Queue(self._device, stream, library) as queue:
            if not queue.capturing:
                self._check_follows_update(operation)
            made = enqueue(operation, queue)
            if queue.recorder is not None:
                self._graphs.add(queue.recorder)
        return made[0] if out is None else out

    def _check_follows_update(self, operation: Operation) -> None:
        """Whether an eager call fits the last update. A captured one will follow others."""
