"""Where a token is, on the host and the CPU device: block_table.cuh."""

import ctypes
from collections.abc import Iterable
from typing import Any

import numpy as np

from stepgraph.kernels.common.operands import KERNELS, KINDS, MAX_INT, VectorView
from stepgraph.runtime.arrays.dtypes import INT32, INT64, UINT32, HostArray
from stepgraph.runtime.arrays.strided import Strided, numpy_at
from stepgraph.runtime.bindings import bind, bind_first
from stepgraph.runtime.jit.structs import read_struct

Slots = tuple[HostArray, HostArray]  # pages, and offsets in them
KeyRange = tuple[int, int, int]  # a row, and its tokens [begin, end)
TableChange = read_struct(KERNELS / "attention/block_table.cuh", "TableChange")


def whole_table(table: Strided | None, columns: int) -> Any:
    """The TableChange that copies `table`, as far as the state's `columns`."""
    if table is None:
        return TableChange()
    return bind(
        TableChange,
        given=1,
        rows=table.shape[0],
        width=min(table.shape[1], columns),
        whole=bind_first(VectorView, table, table.strides[1], KINDS.index(table.dtype)),
        row_stride=table.strides[0],
    )


def slots_of(plan: Any, row: int, begin: int, end: int, page_size: int) -> Slots:
    """Of the tokens at positions [begin, end) of a row."""
    columns, offsets = np.divmod(np.arange(begin, end), max(page_size, 1))
    return table_of(plan)[row, columns], offsets


def distinct_slots(table: HostArray, ranges: Iterable[KeyRange], page_size: int) -> int:
    """How many slots those tokens have between them, so that a shared page counts once."""
    begins, ends = [np.empty(0, INT64)], [np.empty(0, INT64)]
    for row, begin, end in ranges:
        columns = np.arange(begin // page_size, -(-end // page_size))
        firsts, slots = columns * page_size, table[row, columns].astype(INT64) * page_size
        begins.append(slots + np.maximum(begin - firsts, 0))
        ends.append(slots + np.minimum(end - firsts, page_size))
    # Sorted apart, the n-th begin and end still cover the same union.
    first, last = np.sort(np.concatenate(begins)), np.sort(np.concatenate(ends))
    return int(np.sum(last - np.maximum(first, np.r_[0, last][:-1])))


def table_of(plan: Any) -> HostArray:
    return numpy_at(plan.table, (plan.max_batch, plan.columns), UINT32)


def pages_needed_of(plan: Any) -> HostArray:
    return numpy_at(plan.pages_needed, (plan.max_batch,), UINT32)


def errors_of(plan: Any) -> HostArray:
    return numpy_at(plan.errors, (plan.max_batch,), INT32)


def _expanded(change: Any) -> HostArray:
    starts, whole = numpy_at(change.row_starts, (change.rows + 1,), INT64), change.whole
    listed = numpy_at(whole.data, (starts[-1],), KINDS[whole.kind], (whole.stride,))
    places = starts[:-1, None] + np.arange(change.width)
    pages, own = np.full(places.shape, -1, INT64), places < starts[1:, None]
    pages[own] = listed[places[own]]
    return pages


def store_table(plan: Any, change: Any) -> None:
    shape = numpy_at(plan.table_shape, (2,), INT32)[:] = change.rows, change.width
    whole, count = change.whole, change.count
    if whole.data:
        where: Any = np.s_[: change.rows, : change.width]
        strides = change.row_stride, whole.stride
        if change.row_starts:
            pages = _expanded(change)
        else:
            pages = numpy_at(whole.data, shape, KINDS[whole.kind], strides).astype(INT64)
    else:
        listed = change.listed or ctypes.addressof(change.few)
        positions, pages = numpy_at(listed, (2, count), INT64)
        where = np.divmod(positions, change.width)
    table_of(plan)[where] = np.where((pages < 0) | (pages > MAX_INT), MAX_INT, pages)
