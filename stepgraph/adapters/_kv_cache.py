"""Attention over a KV cache that may have no pages: [rows, slots, kv_heads, dim], used in place.

A row could be one page, but decode compiles for each page size, and such a cache may have another
length at every step. So it is viewed as pages of a few fixed sizes. Those views overlap unless the
cache is dense, which tracing cannot follow, so they are made inside an operator.
"""

import math
from typing import Any

import torch
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters import _ops
from stepgraph.kernels.attention.geometry import MAX_QUERY_TOKENS
from stepgraph.runtime.cuda.memory import ceil_div

_PAGE_SIZES = 256, 16, 1


def _page_steps(cache: Tensor, size: int) -> tuple[int, int, int]:
    """A stride that reaches the start of every page, and how many of it span a row and a page."""
    row = cache.stride(0) if cache.shape[0] > 1 else 0
    page = cache.stride(1) * size if cache.shape[1] > size else 0
    stride = math.gcd(row, page) or cache.stride(1) * size or 1
    return stride, row // stride, page // stride


def _as_pages(cache: Tensor, size: int) -> Tensor:
    stride, row, page = _page_steps(cache, size)
    count = (cache.shape[0] - 1) * row + (cache.shape[1] // size - 1) * page + 1
    return cache.as_strided((count, size, *cache.shape[2:]), (stride, *cache.stride()[1:]))


def _paged(
    k: Tensor, v: Tensor, batch: int, rows: Tensor | None, slots: Tensor | None, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the cache as pages of `size` tokens, and their table.

    With `slots`, `rows` may also give each token a row of its own.
    """
    steps = _page_steps(k, size)[1:]
    if steps != _page_steps(v, size)[1:] or not k.numel():
        if slots is not None:
            raise ValueError(
                "to skip padding, the caches of keys and values must have proportional strides, "
                f"got {k.stride()} and {v.stride()}"
            )
        return k, v, (torch.arange(batch, device=k.device) if rows is None else rows)[:, None]
    (row, page), columns = steps, k.shape[1] // size
    in_order = (page == 1 or columns == 1) and (row == columns or batch == 1)
    if rows is None and slots is None and in_order:
        table = torch.arange(batch * columns, device=k.device).view(batch, columns)
    else:
        rows = torch.arange(batch, device=k.device) if rows is None else rows.long()
        rows = rows[:, None] if rows.ndim == 1 else rows
        slots = torch.arange(columns, device=k.device) if slots is None else slots
        # With one row the step is 0, but any other row must still lie outside the pages.
        row = row if k.shape[0] > 1 else columns * max(page, 1)
        table = torch.add(slots if page == 1 else slots * page, rows, alpha=row)
        if row <= (columns - 1) * page:  # rows interleave, so one out of range would be another
            table = torch.where((rows >= 0) & (rows < k.shape[0]), table, -1)
    return _as_pages(k, size), _as_pages(v, size), table


def is_decode(tokens: int, causal: bool, capacity: int) -> bool:
    """Whether rows of up to `tokens` queries go to the split-KV kernel."""
    return tokens == 1 or (causal and 1 < tokens <= MAX_QUERY_TOKENS and tokens < capacity)


def _decode_ragged(q: Tensor, starts: Tensor, longest: int, *step: Tensor, **options: Any) -> Any:
    """Pads the rows to `longest` queries. One more row, which is empty, serves the spare tokens."""
    tokens, counts = q.shape[0], starts.diff()
    if starts.is_cpu and (
        starts[0] or starts[-1] > tokens or ((counts < 0) | (counts > longest)).any()
    ):
        raise ValueError(
            f"cu_seqlens_q must begin with 0, rise by 0 to {longest} (max_seqlen_q) a row, and "
            f"stay within the {tokens} tokens of q"
        )
    if (slopes := options.get("alibi_slopes")) is not None and slopes.ndim == 2:
        options["alibi_slopes"] = torch.nn.functional.pad(slopes, (0, 0, 0, 1))
    picked = starts[:, None]
    if longest > 1:
        picked = picked + torch.arange(longest, device=q.device)
    out, lse = _ops.decode(q[picked.clamp(0, tokens - 1)], *step, query_counts=counts, **options)
    indices = torch.arange(tokens, dtype=starts.dtype, device=q.device)
    rows = torch.searchsorted(starts[1:].contiguous(), indices, right=True)
    places = (indices - starts[rows]).clamp(0, longest - 1) if longest > 1 else 0
    return out[rows, places], lse[rows, places]


def _attend(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None,
    rows: Tensor | None,
    slots: Tensor | None,
    causal: bool,
    num_splits: int,
    query_starts: Tensor | None,
    max_queries: int | None,
    key_ranges: Tensor | None,
    **options: Any,
) -> Any:
    """Token t of row b is at `[rows[b], slots[b, t]]`, by default `[b, t]`.

    With `block_table`, which takes the place of `rows`, the slots count through the row's pages.
    `num_splits` bounds a row's split-KV parts. 0 leaves that to the plan. Ragged rows are split
    only if `max_queries` bounds them.
    """
    size = k_cache.shape[1]
    capacity = size * (1 if block_table is None else block_table.shape[1])
    if block_table is not None and slots is not None:
        rows = block_table.gather(1, (slots // size).clamp(0, block_table.shape[1] - 1))
        block_table, slots = None, slots % size
    if block_table is None:
        size = next(n for n in _PAGE_SIZES if capacity % n == 0) if slots is None else 1
        k_cache, v_cache, block_table = _paged(k_cache, v_cache, len(lengths), rows, slots, size)
    step = k_cache, v_cache, block_table, lengths
    tokens = q.shape[1] if query_starts is None else min(max_queries or 0, q.shape[0])
    if key_ranges is not None or not is_decode(tokens, causal, capacity):
        options |= {"key_ranges": key_ranges, "return_lse": True}
        return sg.prefill(q, *step, query_starts, causal, **options)
    options["partition_tokens"] = ceil_div(capacity, num_splits) if num_splits else None
    if query_starts is None:
        return _ops.decode(q, *step, **options)
    return _decode_ragged(q, query_starts, tokens, *step, **options)


KV_CACHE = _ops.define_pair(
    "kv_cache",
    "Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? block_table, Tensor? rows, "
    f"Tensor? slots, bool causal, int num_splits, {_ops.SCORES}, Tensor? k_scale, Tensor? v_scale, "
    f"Tensor? query_starts, SymInt? max_queries, {_ops.RANGES}",
    _attend,
)
