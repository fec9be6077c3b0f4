"""Carries a step's arguments to the device and plans. This is the per-step host path.

It is one launch, and one more with `key_ranges`. The usual step, a few hundred lengths and a few
new pages, travels by value in the kernel's arguments. Whatever is larger goes through the ring.
"""

from typing import Any

import numpy as np

from stepgraph.graphs.attention.mirror import Mirror
from stepgraph.graphs.attention.page_lists import ListedTable
from stepgraph.graphs.attention.ring import Ring
from stepgraph.graphs.attention.step import Step, check_limits, length_limit
from stepgraph.graphs.checks import Indices, on_device
from stepgraph.kernels.attention.block_table import whole_table
from stepgraph.kernels.attention.step import PlanState
from stepgraph.kernels.common.operands import INDEX_DTYPES, KINDS, VectorView
from stepgraph.kernels.ranges.launch import with_key_ranges
from stepgraph.runtime.arrays.dtypes import INT32, INT64, HostArray
from stepgraph.runtime.arrays.libraries import FOREIGN, TORCH
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.arrays.views import is_tensor
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.lifetime import Footprint, usage_of
from stepgraph.runtime.queue import Queue

_NO_TABLE = 0, 0
_UNSIGNED = {dtype: np.dtype(f"u{dtype.itemsize}") for dtype in INDEX_DTYPES}
_ITEM_BYTES = [dtype.itemsize for dtype in KINDS]
_KINDS = {dtype: KINDS.index(dtype) for dtype in INDEX_DTYPES}


def _signature(array: Any) -> tuple[Any, ...] | None:
    """All that the checks see of an array on the device, and its address. None for other things."""
    if isinstance(array, Strided):
        if array.library is FOREIGN:  # its producer must be waited for
            return None
        return (array.place, array.dtype, array.shape, array.strides), array.pointer, array.owner
    if not (is_tensor(array) and array.is_cuda) or array.is_nested or array.is_neg():
        return None
    try:
        return (array.device, array.dtype, array.shape, array.stride()), array.data_ptr(), None
    except RuntimeError:  # it has no plain memory
        return None


class Updater:
    def __init__(self, state: PlanState) -> None:
        self._state = state
        self._geometry = geometry = state.geometry
        self._columns = geometry.table_columns
        # A table or its listed changes with their row starts; lengths, and query counts or starts.
        row_bytes = 8 * (geometry.max_batch + 1)
        self._ring = Ring(
            state.memory, 8 * geometry.max_batch * self._columns + row_bytes, 2 * row_bytes
        )
        self._footprint = Footprint(state.memory.place, [None, state.memory])
        self._mirror = Mirror()
        self._table_shape: tuple[int, ...] = _NO_TABLE
        # Once a graph can write the table, the host never knows again what it holds.
        self._table_in_graph = False
        # No graph ever holds this launch, so each step changes it in place.
        self._plan = state.launch(state.errors, None, None)
        self._arguments = args = self._plan.arguments
        self._change, self._whole = args.table, args.table.whole
        self._few_lengths = np.frombuffer(args.few_lengths, INT32)
        self._few_changes = np.frombuffer(args.table.few, INT64)
        self._by_value = VectorView(stride=4, kind=_KINDS[INT32])
        self._no_queries = VectorView.from_buffer_copy(args.queries)
        # What `args` holds: storing a struct costs far more than seeing that it is there.
        self._lengths: Any = None
        self._queries: Any = None
        self._checked_shapes: object = None  # of the last plain step, and the length they allow
        self._longest = 0
        # If the last step was all on the device: its arrays' signatures, and their fields.
        self._last_signatures: list[Any] | None = None
        self._views = args.lengths, args.table.whole, args.queries

    def update_if_plain(
        self, stream: int, lengths: HostArray, table: Any, starts: HostArray | None = None
    ) -> bool:
        """Takes the usual step, good NumPy arrays, with the fewest checks. Else does nothing.

        The caller has checked `starts`.
        """
        shape = self._table_shape
        if table is not None:
            dense = type(table) is np.ndarray and table.ndim == 2 and table.dtype in _KINDS
            # A tensor's lifetime is left to PyTorch, as in `update_if_like_last`.
            if not dense and (type(table) is not ListedTable or table.library is not TORCH):
                return False
            shape = table.shape
        unsigned = _UNSIGNED.get(lengths.dtype)
        if unsigned is None or lengths.ndim != 1 or not 0 < (rows := len(lengths)) <= shape[0]:
            return False
        if (shapes := (rows, shape)) != self._checked_shapes:
            self._longest, self._checked_shapes = length_limit(self._geometry, *shapes)[0], shapes
        magnitudes = lengths.view(unsigned)  # a negative length reads as a huge one
        if magnitudes.item(magnitudes.argmax()) > self._longest:
            return False
        timeline, self._last_signatures = self._footprint.on(stream), None
        self._send(stream, lengths, table, starts)
        if timeline.eager:
            timeline.mark()
        return True

    def update_if_like_last(self, stream: int, arrays: tuple[Any, Any, Any]) -> bool:
        """Takes arrays on the device that differ from the last step's only in their addresses."""
        if (last := self._last_signatures) is None:
            return False
        changes = []
        for array, expected, field in zip(arrays, last, self._views, strict=True):
            if array is None and expected is None:
                continue
            found = _signature(array)
            if found is None or found[0] != expected or found[1] % _ITEM_BYTES[field.kind]:
                return False
            changes.append((field, *found[1:]))
        timeline = self._footprint.on(stream)
        for field, pointer, owner in changes:
            field.data = pointer
            if owner is not None:
                usage_of(owner, self._plan.device).timelines.add(timeline)
        self._plan.run(stream)
        if timeline.eager:
            timeline.mark()
        return True

    def remember(self, step: Step, given: tuple[Any, Any, Any]) -> None:
        """After an eager `update` of the `step` that these arguments were found to be."""
        signatures = [each and each[0] for each in map(_signature, given)]
        pairs = zip(step, signatures, strict=True)
        if step.lengths.size and all(
            x is None or (isinstance(x, Strided) and found) for x, found in pairs
        ):
            self._last_signatures = signatures

    def update(self, queue: Queue, step: Step, key_ranges: Indices | None = None) -> None:
        lengths, table, queries = step
        self._last_signatures = None
        known = None if self._table_in_graph or queue.capturing else self._table_shape
        check_limits(step, self._geometry, known if table is None else table.shape)
        ranges = None if key_ranges is None else on_device(queue.upload, key_ranges, "key_ranges")
        if not queue.capturing:
            queue.use((*step, ranges, self._state.memory))
            self._send(queue.stream, lengths, table, queries, ranges)
            return
        launch = self._state.launch(*step.on_device(queue.upload, self._state))
        if table is not None:
            self._table_in_graph, self._table_shape = True, table.shape
        queue.submit(*with_key_ranges(launch, ranges))

    def _send(
        self,
        stream: int,
        lengths: Indices,
        table: Indices | None,
        queries: Indices | None,
        ranges: Strided | None = None,
    ) -> None:
        args, ring = self._arguments, self._ring
        if ring.end != (start := ring.start):
            ring.drop(stream)
        args.rows = rows = lengths.shape[0]
        if type(lengths) is np.ndarray and rows <= len(self._few_lengths):
            self._few_lengths[:rows] = lengths
            if self._lengths is not self._by_value:
                args.lengths = self._lengths = self._by_value
        else:
            args.lengths = self._lengths = self._values(lengths, stream)
        if queries is not None:
            args.queries = self._queries = self._values(queries, stream)
        elif self._queries is not self._no_queries:
            args.queries = self._queries = self._no_queries
        if table is None:
            self._change.given = 0
        else:
            self._table_shape = _NO_TABLE  # an interrupt leaves it unknown which the device holds
            if type(table) is ListedTable:
                self._stage_lists(table, stream)
            elif isinstance(table, Strided):
                self._mirror.forget()
                args.table = whole_table(table, self._columns)
            else:
                self._stage_table(table, stream)
        if ring.end == start:
            args.progress = None
        else:
            args.progress, args.position = ring.progress, start
        if ranges is None:
            self._plan.run(stream)
        else:
            self._plan_with_ranges(stream, ranges)
        ring.start = ring.end
        if table is not None:
            self._table_shape = table.shape
            if type(table) is np.ndarray:
                self._mirror.remember()

    def _plan_with_ranges(self, stream: int, ranges: Strided) -> None:
        """On a copy of the arguments, so that the usual step has nothing to undo."""
        plan, args = self._plan, type(self._arguments).from_buffer_copy(self._arguments)
        copy = Launch(plan.template, plan.device, plan.grid, plan.block, args, cost=plan.cost)
        copy.name, copy.writes_plan = plan.name, plan.writes_plan
        for launch in with_key_ranges(copy, ranges):
            launch.run(stream)

    def _values(self, given: Indices, stream: int) -> Any:
        if isinstance(given, Strided):
            return VectorView(given.pointer, given.strides[0], _KINDS[given.dtype])
        return VectorView(self._ring.write(given, stream), given.itemsize, _KINDS[given.dtype])

    def _stage_lists(self, table: ListedTable, stream: int) -> None:
        change, whole, (rows, width) = self._change, self._whole, table.shape
        self._mirror.forget()
        change.given, change.rows, change.width = 1, rows, min(width, self._columns)
        change.row_stride, change.row_starts = 0, self._ring.write(table.starts, stream)
        whole.data = table.pointer or change.row_starts  # an empty list may have no address
        whole.stride, whole.kind = table.strides[1], _KINDS[table.dtype]

    def _stage_table(self, table: HostArray, stream: int) -> None:
        change, whole = self._change, self._whole
        rows, width = table.shape
        width = min(width, self._columns)
        change.given, change.rows, change.width = 1, rows, width
        change.row_starts = None
        changes = None if self._table_in_graph else self._mirror.changes(table, width)
        if changes is None:
            whole.data = self._ring.write(table[:, :width], stream)
            whole.stride, whole.kind = table.itemsize, _KINDS[table.dtype]
            change.row_stride = width * table.itemsize
            return
        whole.data = change.listed = None
        changed, pages = changes
        change.count = count = len(changed)
        if 2 * count > len(self._few_changes):
            starts = np.searchsorted(changed, np.arange(rows + 1) * width)
            listed = np.concatenate((changed, pages, starts), dtype=INT64)
            change.listed = self._ring.write(listed, stream)
        elif count:
            self._few_changes[:count] = changed
            self._few_changes[count : 2 * count] = pages
