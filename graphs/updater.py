"""Carries a step's arguments to the device and plans. This is the per-step host path."""

from typing import Any

import numpy as np

from stepgraph.graphs.checks import Indices
from stepgraph.graphs.ring import Ring
from stepgraph.graphs.step import Step, check_limits
from stepgraph.kernels.operands import INDEX_DTYPES, KINDS, Values, values_of
from stepgraph.kernels.plan import StepState, plan_launch, table_grid, table_launch
from stepgraph.runtime.copy import fill_launch
from stepgraph.runtime.dtypes import INT32, HostArray
from stepgraph.runtime.queue import Queue
from stepgraph.runtime.strided import Strided

# Past one changed entry in this many, listing them takes longer than sending the whole table.
_SPARSE_SHARE = 8
_UNSIGNED = {dtype: np.dtype(f"u{dtype.itemsize}") for dtype in INDEX_DTYPES}
_KINDS = {dtype: KINDS.index(dtype) for dtype in INDEX_DTYPES}


class Updater:
    def __init__(self, state: StepState) -> None:
        self._state = state
        self._geometry = geometry = state.schedule.geometry
        self._columns = geometry.table_columns
        largest_message = 8 * (geometry.max_batch + state.table.size)
        self._ring = ring = Ring(state.memory.place, largest_message)
        self._table_shape: tuple[int, ...] = (0, 0)
        # What the device's table holds, in the dtype last given; None if we do not know.
        self._mirror: HostArray | None = np.zeros(state.table.shape, INT32)
        # Once a graph can write the table, the host never knows again what it holds.
        self._table_in_graph = False
        # Launches for host arguments. No graph ever holds them, so each step changes them in place.
        self._plan = plan_launch(state, state.errors, None)
        self._plan.arguments.progress = ring.progress
        self._lengths = Values(stride=4, kind=_KINDS[INT32])
        self._counts = Values(stride=4, kind=_KINDS[INT32])
        self._no_counts = values_of(geometry.query_tokens)
        self._store = table_launch(state, state.table)
        self._entries = self._store.arguments.entries
        self._clear = fill_launch(state.table, 0)

    def update_if_plain(self, stream: int, lengths: HostArray, table: Any) -> bool:
        """Takes the usual step, good NumPy arrays, with the fewest checks. Else does nothing."""
        geometry, shape = self._geometry, self._table_shape
        if table is not None:
            if type(table) is not np.ndarray or table.ndim != 2 or table.dtype not in _KINDS:
                return False
            shape = table.shape
        unsigned = _UNSIGNED.get(lengths.dtype)
        if unsigned is None or lengths.ndim != 1:
            return False
        if not 0 < len(lengths) <= shape[0] <= geometry.max_batch:
            return False
        magnitudes = lengths.view(unsigned)  # a negative length reads as a huge one
        longest = magnitudes.item(magnitudes.argmax())
        if longest > geometry.max_length or longest > shape[1] * geometry.page_size:
            return False
        self._send(stream, lengths, table, None)
        return True

    def update(self, queue: Queue, step: Step) -> None:
        lengths, table, counts = step
        known = None if self._table_in_graph or queue.capturing else self._table_shape
        check_limits(step, self._geometry, known if table is None else table.shape)
        if queue.capturing:
            for name in step.on_host():
                queue.refuse_host_array(name)
        if isinstance(table, Strided):
            self._mirror = None
            self._table_in_graph |= queue.capturing
            queue.submit(table_launch(self._state, table))
            self._table_shape, table = table.shape, None
        if isinstance(lengths, Strided) and table is None and not isinstance(counts, np.ndarray):
            queue.submit(plan_launch(self._state, lengths, counts))
        else:
            queue.wait_for_producers((lengths, counts))
            self._send(queue.stream, lengths, table, counts)

    def _send(
        self, stream: int, lengths: Indices, table: HostArray | None, counts: Indices | None
    ) -> None:
        """One message: lengths, query counts, then the table or its changes."""
        ring, rows = self._ring, lengths.shape[0]
        size = 8 * rows
        if table is not None:
            if table.shape[1] > self._columns:
                table = table[:, : self._columns]
            changed = self._changes(table)
            size += table.nbytes if changed is None else 12 * len(changed)
        position = ring.reserve(size, stream)
        word = position % ring.capacity // 4
        if table is not None:
            self._send_table(stream, table, changed, word + 2 * rows)
        args = self._plan.arguments
        args.rows = rows
        args.position = position
        args.lengths = self._staged(lengths, word, self._lengths)
        args.counts = (
            self._no_counts if counts is None else self._staged(counts, word + rows, self._counts)
        )
        self._plan.run(stream)
        ring.commit(position, size)

    def _staged(self, given: Indices, word: int, values: Any) -> Any:
        if isinstance(given, Strided):
            return values_of(given)
        self._ring.words[word : word + len(given)] = given
        values.data = self._ring.pointer + 4 * word
        return values

    def _changes(self, table: HostArray) -> HostArray | None:
        """Flat positions at which `table` differs from the device's, or None to send it whole."""
        mirror = self._mirror
        if mirror is None or mirror.dtype != table.dtype:
            return None
        differs = table != mirror[: table.shape[0], : table.shape[1]]
        if np.count_nonzero(differs) * _SPARSE_SHARE > table.size:
            return None
        changed: HostArray = differs.ravel().nonzero()[0]
        return changed

    def _send_table(
        self, stream: int, table: HostArray, changed: HostArray | None, word: int
    ) -> None:
        if changed is not None and not len(changed) and table.shape == self._table_shape:
            return
        # Unknown until the launch is made, in case of an interrupt.
        mirror, self._mirror = self._mirror, None
        if (
            changed is None
            and not self._table_in_graph
            and (mirror is None or mirror.dtype != table.dtype)
        ):
            mirror = np.zeros(self._state.table.shape, table.dtype)
            self._clear.run(stream)
        ring, args, entries, itemsize = (
            self._ring,
            self._store.arguments,
            self._entries,
            table.itemsize,
        )
        args.rows, args.width = rows, width = table.shape
        args.count = count = table.size if changed is None else len(changed)
        args.row_stride = width * itemsize
        entries.data, entries.stride = ring.pointer + 4 * word, itemsize
        entries.kind = _KINDS[table.dtype]
        end = word + count * itemsize // 4
        if changed is None:
            args.positions = None
            np.ndarray(table.shape, table.dtype, ring.words, 4 * word)[...] = table
            if mirror is not None:
                mirror[:rows, :width] = table
        elif mirror is not None:
            args.positions = ring.pointer + 4 * end
            ring.words[word:end] = (pages := table.take(changed)).view(INT32)
            ring.words[end : end + count] = changed
            mirror[:rows, :width].flat[changed] = pages
        self._store.resize(table_grid(count))
        self._store.run(stream)
        self._table_shape, self._mirror = table.shape, mirror
