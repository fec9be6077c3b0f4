"""From FlashInfer's CSR page lists to lengths and block tables. This is `plan`'s host path.

On a GPU each PyTorch call here is a launch or a wait, so the rows' arithmetic is NumPy's.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._numbers import check_readable
from stepgraph.adapters._ragged import length_buckets
from stepgraph.graphs.attention.page_lists import largest, widest_row
from stepgraph.graphs.checks import check_range
from stepgraph.kernels.common.operands import MAX_INT
from stepgraph.runtime.arrays.dtypes import INT64, HostArray
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.scalars import checked_integer

_MAX_ENTRIES_PER_KEY = 16  # in one block table


class Names(NamedTuple):
    """What a wrapper calls its page lists."""

    indptr: str
    indices: str
    last_page_len: str
    lengths: str = "seq_lens"


class Rows(NamedTuple):
    """A step's checked lists. The NumPy arrays are copies."""

    indices: Tensor
    starts: HostArray  # the values of `indptr`
    lengths: HostArray
    longest: int
    page_size: int
    block_table: Tensor | None = None  # the caller's, in place of the lists
    query_starts: HostArray | None = None  # None in decode

    @property
    def queries(self) -> int:
        """Of the whole step. 0 in decode."""
        return 0 if self.query_starts is None else int(self.query_starts.item(-1))


class Bucket(NamedTuple):
    """Rows that share a block table."""

    lengths: HostArray
    table: Any
    query_starts: HostArray | None
    places: Tensor | None = None  # of its rows in a decode's q, else of its tokens; None for all

    @property
    def longest(self) -> int:
        return largest(self.lengths)

    def plan_on(self, attention: Any) -> None:
        attention.update(self.lengths, self.table, self.query_starts)

    def as_planned_on(self, attention: Any, page_size: int) -> "Bucket":
        columns = max(ceil_div(self.longest, page_size), 1)
        return self._replace(table=attention.block_table[: len(self.lengths), :columns])


def check_vector(tensor: Tensor, name: str, size: int | None = None) -> None:
    if not isinstance(tensor, Tensor) or tensor.is_floating_point():
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{name} must be a tensor of integers, got {found}")
    if len(shape := tensor.shape) != 1 or size not in (None, shape[0]):
        wanted = "one axis" if size is None else f"shape ({size},) to match the other lists"
        raise ValueError(f"{name} must have {wanted}, got shape {tuple(shape)}")


def as_index(tensor: Tensor) -> Tensor:
    """In a type with which PyTorch indexes and computes, as it does not with uint32."""
    return tensor if tensor.dtype in (torch.int32, torch.int64) else tensor.long()


def count_rows(indptr: Tensor, name: str) -> int:
    check_vector(indptr, name)
    if not (entries := indptr.numel()):
        raise ValueError(f"{name} must have one more entry than there are rows, but is empty")
    return int(entries) - 1


def _on_host(tensor: Tensor, name: str) -> HostArray:
    if not tensor.is_cpu:
        check_readable(tensor, name)
        tensor = tensor.cpu()
    values: HostArray = tensor.numpy().astype(INT64)
    return values


def read_vector(tensor: Tensor, name: str, size: int) -> HostArray:
    check_vector(tensor, name, size)
    return _on_host(tensor, name)


def checked_rows(
    names: Names,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor | None,
    page_size: int,
    lengths: Tensor | None = None,
    block_table: Tensor | None = None,
) -> Rows:
    """Without `last_page_len` or `lengths`, the last pages are full."""
    batch, size = count_rows(indptr, names.indptr), checked_integer(page_size, "page_size")
    check_vector(indices, names.indices)
    starts = _on_host(indptr, names.indptr)
    pages = starts[1:] - starts[:-1]
    widest_row(starts, pages, names.indptr, indices.numel(), f"the length of {names.indices}")
    tokens = pages * size
    if last_page_len is not None:
        last = read_vector(last_page_len, names.last_page_len, batch)
        if largest(last) > size:
            check_range(last, names.last_page_len, size, "page_size")
    if lengths is not None:
        room, tokens = tokens, read_vector(lengths, names.lengths, batch)
        wrong = (tokens < 0) | (tokens > room) if block_table is None else tokens < 0
        if np.count_nonzero(wrong):
            row = wrong.argmax()
            raise ValueError(
                f"{names.lengths}[{row}] must be from 0 to the {room[row]} tokens that the row's "
                f"pages hold, got {tokens[row]}"
            )
    elif last_page_len is not None:
        tokens = np.maximum(tokens + (last - size), 0)  # a row of no pages has no tokens
    if block_table is not None and block_table.ndim != 2:
        raise ValueError(f"block_tables must have two axes, got shape {tuple(block_table.shape)}")
    return Rows(indices, starts, tokens, largest(tokens), size, block_table)


def with_queries(rows: Rows, qo_indptr: Tensor) -> Rows:
    starts = read_vector(qo_indptr, "qo_indptr", len(rows.starts))
    if starts[0]:
        raise ValueError(f"qo_indptr must begin with 0, got {starts[0]}")
    widest_row(starts, starts[1:] - starts[:-1], "qo_indptr", MAX_INT, "the largest int32")
    return rows._replace(query_starts=starts)


def _upload(values: HostArray, device: torch.device) -> Tensor:
    """From pageable memory, PyTorch's copy would wait for the stream."""
    tensor = torch.from_numpy(values)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _gathered(rows: Rows, longest: int, chosen: HostArray) -> Any:
    """A block table of some rows, made where the pages are listed. Unused entries hold anything."""
    if not longest:
        return np.zeros((len(chosen), 1), np.int32)
    indices, columns = as_index(rows.indices), ceil_div(longest, rows.page_size)
    if rows.starts.item(-2) + columns > indices.numel():
        indices = torch.cat((indices, indices[:columns]))  # for the last row's window
    # A row is the window of the list that begins at its first page, so one gather makes the table.
    firsts = _upload(rows.starts[chosen], indices.device)
    return indices.unfold(0, columns, 1).index_select(0, firsts)


def whole_batch(rows: Rows) -> Bucket:
    table: Any = sg.PageLists(rows.starts, rows.indices)
    if rows.block_table is not None:
        table = rows.block_table[:, : max(ceil_div(rows.longest, rows.page_size), 1)]
    return Bucket(rows.lengths, table, rows.query_starts)


def plain_batch(indptr: Any, indices: Any, last_page_len: Any, page_size: int) -> Bucket | None:
    """The usual step, with int32 offsets on the host. What this does not check, `update` does."""
    if not type(indptr) is type(indices) is type(last_page_len) is Tensor:
        return None
    if not (
        indptr.is_cpu
        and last_page_len.is_cpu
        and indptr.dtype is last_page_len.dtype is torch.int32
    ):
        return None
    starts, last = indptr.numpy().astype(INT64), last_page_len.numpy().astype(INT64)
    if last.ndim != 1 or starts.shape != (len(last) + 1,) or largest(last) > page_size:
        return None
    lengths = np.maximum((starts[1:] - starts[:-1]) * page_size + (last - page_size), 0)
    return Bucket(lengths, sg.PageLists(starts, indices), None)


def _bucket_of(rows: Rows, chosen: HostArray, device: torch.device) -> Bucket:
    lengths, places, starts = rows.lengths[chosen], chosen, None
    if rows.query_starts is not None:
        counts = np.diff(rows.query_starts)[chosen]
        starts = np.concatenate(([0], counts.cumsum()))
        places = np.arange(starts[-1]) + (rows.query_starts[chosen] - starts[:-1]).repeat(counts)
    return Bucket(
        lengths, _gathered(rows, largest(lengths), chosen), starts, _upload(places, device)
    )


def split_batch(rows: Rows, device: torch.device) -> list[Bucket]:
    """A few long rows among many short ones get a block table of their own."""
    size, pages = rows.page_size, rows.starts.item(-1) - rows.starts.item(0)
    budget = _MAX_ENTRIES_PER_KEY * pages * size
    ranks = length_buckets(len(rows.lengths), ceil_div(rows.longest, size), pages, budget)
    if len(ranks) == 1 or rows.block_table is not None:
        return [whole_batch(rows)]
    order = np.argsort(-rows.lengths, kind="stable")
    return [_bucket_of(rows, order[each], device) for each, _ in ranks]
