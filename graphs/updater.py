"""Carries a step's arguments to the device and plans. This is the per-step host path."""

from typing import Any

import numpy as np

from stepgraph.graphs.checks import Indices
from stepgraph.graphs.ring import Ring
from stepgraph.graphs.step import Step, check_limits
from stepgraph.kernels.operands import KINDS, Values, values_of
from stepgraph.kernels.plan import StepState, plan_launch, table_grid, table_launch
from stepgraph.runtime.copy import fill_launch
from stepgraph.runtime.dtypes import INT32, HostArray
from stepgraph.runtime.queue import Queue
from stepgraph.runtime.strided import Strided

# Past this share of changed entries, listing them takes longer than sending the whole table.
_SPARSE_SHARE = 8


class Updater:
    def __init__(self, state: StepState) -> None:
        self._state = state
        self._geometry = geometry = state.schedule.geometry
        self._ring = ring = Ring(
            state.memory.place, 8 * (geometry.max_batch + state.table.size) + 8
        )
        self._table_shape: tuple[int, ...] = (0, 0)
        # What the device's table holds, in the dtype last given; None if we do not know.
        self._mirror: HostArray | None = np.zeros(state.table.shape, INT32)
        # Once a graph can write the table, the host never knows again what it holds.
        self._table_in_graph = False
        # Launches for host arguments. No graph ever holds them, so each step changes them in place.
        self._plan = plan_launch(state, state.errors, None)
        self._plan.arguments.progress = ring.progress
        self._lengths = Values(stride=4, kind=KINDS.index(INT32))
        self._counts = Values(stride=4, kind=KINDS.index(INT32), constant=geometry.query_tokens)
        self._store = table_launch(state, state.table)

    def update(self, queue: Queue, step: Step) -> None:
        lengths, table, counts = step
        known = None if self._table_in_graph or queue.capturing else self._table_shape
        check_limits(step, self._geometry, known if table is None else table.shape)
        if queue.capturing:
            for name in step.on_host():
                queue.refuse_host_array(name)
        if isinstance(table, Strided):
            queue.submit(table_launch(self._state, table))
            self._table_shape, self._mirror = table.shape, None
            self._table_in_graph |= queue.capturing
            table = None
        if isinstance(lengths, Strided) and table is None and not isinstance(counts, np.ndarray):
            queue.submit(plan_launch(self._state, lengths, counts))
        else:
            self._send(queue, lengths, table, counts)

    def _send(
        self, queue: Queue, lengths: Indices, table: HostArray | None, counts: Indices | None
    ) -> None:
        """One message: lengths, query counts, then the table or its changes."""
        ring, rows = self._ring, lengths.shape[0]
        size = 8 * rows
        if table is not None:
            table = table[:, : self._geometry.table_columns]
            changed = self._changes(table)
            size += table.nbytes if changed is None else len(changed) * 12
        position = ring.reserve(size, queue.stream)
        word = position % ring.capacity // 4
        if table is not None:
            self._send_table(queue, table, changed, word + 2 * rows)
        args = self._plan.arguments
        args.rows, args.position = rows, position
        args.lengths = self._values(queue, lengths, word, self._lengths)
        args.counts = self._values(queue, counts, word + rows, self._counts)
        self._plan.run(queue.stream)
        ring.commit(position, size)

    def _values(self, queue: Queue, given: Indices | None, word: int, staged: Any) -> Any:
        if given is None:
            staged.data = None
        elif isinstance(given, Strided):
            queue.wait_for_producers([given])
            return values_of(given)
        else:
            self._ring.words[word : word + len(given)] = given
            staged.data = self._ring.pointer + 4 * word
        return staged

    def _changes(self, table: HostArray) -> HostArray | None:
        """Flat positions at which `table` differs from the device's, or None to send it whole."""
        mirror = self._mirror
        if mirror is None or mirror.dtype != table.dtype:
            return None
        differs = table != mirror[: table.shape[0], : table.shape[1]]
        if np.count_nonzero(differs) * _SPARSE_SHARE > table.size:
            return None
        return np.flatnonzero(differs)

    def _send_table(
        self, queue: Queue, table: HostArray, changed: HostArray | None, word: int
    ) -> None:
        if changed is not None and not len(changed) and table.shape == self._table_shape:
            return
        # Unknown until the launch is made, in case of an interrupt.
        mirror, self._mirror = self._mirror, None
        if not self._table_in_graph and (mirror is None or mirror.dtype != table.dtype):
            mirror = np.zeros(self._state.table.shape, table.dtype)
            queue.submit(fill_launch(self._state.table, 0))
        ring, args, itemsize = self._ring, self._store.arguments, table.itemsize
        args.rows, args.width = rows, width = table.shape
        args.count = count = table.size if changed is None else len(changed)
        args.entries = Values(ring.pointer + 4 * word, itemsize, KINDS.index(table.dtype))
        args.row_stride = width * itemsize
        end = word + count * itemsize // 4
        entries = ring.words[word:end].view(table.dtype)
        if changed is None:
            args.positions = None
            entries.reshape(table.shape)[...] = table
        else:
            args.positions = ring.pointer + 4 * end
            entries[:] = table.flat[changed]
            ring.words[end : end + count] = changed
        if mirror is not None:
            if changed is None:
                mirror[:rows, :width] = table
            else:
                mirror[:rows, :width].flat[changed] = entries
        self._store.resize(table_grid(count))
        self._store.run(queue.stream)
        self._table_shape, self._mirror = table.shape, mirror
