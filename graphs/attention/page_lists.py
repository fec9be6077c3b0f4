"""A block table in compressed sparse rows (CSR), which the plan kernel expands."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.graphs.checks import Indices, check_range, checked_indices
from stepgraph.runtime.arrays.dtypes import INT64, HostArray
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Device


@dataclass(slots=True)
class PageLists:
    """A `block_table` for `update`, whose row r is `indices[indptr[r] : indptr[r + 1]]`.

    `indptr` is on the host. `indices` may be on the host or the device.
    """

    indptr: Any
    indices: Any


class ListedTable(Strided):
    """It has the dense table's shape. Row r begins `starts[r]` entries past `pointer`."""

    __slots__ = ("starts",)
    starts: HostArray


def largest(values: HostArray) -> int:
    """Of int64 values, or 0 if there are none. A negative one reads as a huge one."""
    magnitudes = values.view(np.uint64)
    return int(magnitudes.item(magnitudes.argmax())) if len(values) else 0  # faster than max()


def widest_row(starts: HostArray, sizes: HostArray, name: str, most: int, limit: str) -> int:
    """Checks int64 offsets into `most` entries. `sizes` are their differences."""
    widest = largest(sizes)
    if widest > most or not 0 <= starts.item(0) <= starts.item(-1) <= most:
        check_range(starts, name, most, limit)
        raise ValueError(f"{name} must not decrease, but does after entry {(sizes < 0).argmax()}")
    return widest


def listed_table(lists: PageLists, device: Device) -> Indices:
    """Indices on the host become a dense table, in which -1 follows each row's pages."""
    starts = checked_indices(lists.indptr, "indptr", device)
    pages = checked_indices(lists.indices, "indices", device)
    if isinstance(starts, Strided) or not len(starts):
        raise ValueError("indptr must be on the host, with one more entry than there are rows")
    starts = starts.astype(INT64, copy=False)
    sizes = starts[1:] - starts[:-1]
    width = widest_row(starts, sizes, "indptr", pages.shape[0], "the length of indices") or 1
    if isinstance(pages, np.ndarray):
        dense = np.full((len(sizes), width), -1, INT64)
        dense[np.arange(width) < sizes[:, None]] = pages[starts[0] : starts[-1]]
        return dense
    layout = (len(sizes), width), (0, pages.strides[0])
    table = ListedTable(device, pages.pointer, *layout, pages.dtype, pages.owner, pages.library)
    table.starts = starts
    return table
