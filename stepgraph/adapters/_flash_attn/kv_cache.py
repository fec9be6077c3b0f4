"""`flash_attn_with_kvcache` of either version: rotates, stores the new tokens, and attends."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgraph.adapters import _ops, pytorch
from stepgraph.adapters._flash_attn.descales import is_fp8
from stepgraph.adapters._flash_attn.heads import check_head_size, is_odd, padded, unpadded
from stepgraph.adapters._flash_attn.rotary import Rotary
from stepgraph.adapters._flash_attn.rows import (
    Ragged,
    Result,
    batch_of,
    check_rows,
    places,
    window_ranges,
)
from stepgraph.adapters._flash_attn.scores import Scores
from stepgraph.adapters._kv_cache import KV_CACHE
from stepgraph.adapters._latent import absorbed
from stepgraph.adapters._numbers import number


class Cache(NamedTuple):
    """A row has its slots from `leftpad` up to `ends`, in its row of the table or of the arrays."""

    k: Tensor
    v: Tensor
    table: Tensor | None
    ends: Any
    rows: Tensor | None = None
    leftpad: Tensor | None = None

    def capacity(self) -> Any:
        return self.k.shape[1] * (1 if self.table is None else self.table.shape[1])


class NewTokens(NamedTuple):
    k: Any = None
    v: Any = None
    starts: Tensor | None = None


def checked_splits(num_splits: Any) -> Any:
    if (num_splits := number(num_splits, "num_splits")) < 0:
        raise ValueError(f"num_splits must not be negative, got {num_splits}")
    return num_splits


def _check_new(new: NewTokens, cache: Cache, batch: int) -> None:
    if (new.k is None) != (new.v is None) or (new.k is not None and cache.ends is None):
        raise ValueError("k and v must be given together, and with cache_seqlens")
    if new.k is None:
        return
    _ops.check_axes(f"{'batch, ' if new.starts is None else ''}tokens, heads, dim", k=new.k)
    check_rows(batch + 1, cu_seqlens_k_new=new.starts)
    tokens = (batch, new.k.shape[1]) if new.starts is None else new.k.shape[:1]
    for name, given, held in ("k", new.k, cache.k), ("v", new.v, cache.v):
        if given.shape != (shape := (*tokens, *held.shape[2:])):
            raise ValueError(f"{name} must have shape {shape}, got {tuple(given.shape)}")
    if new.v.dtype != new.k.dtype:
        raise TypeError(f"v must have the dtype of k, {new.k.dtype}, got {new.v.dtype}")


def _checked(cache: Cache, q: Tensor, batch: int) -> Cache:
    """With a tensor for `ends`, and a table that has the batch's own rows."""
    k, v, table, ends, rows, leftpad = cache
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v_cache {tuple(v.shape)} differs from {tuple(k.shape)}")
    if table is None and rows is None and k.shape[0] < batch:
        raise ValueError(f"k_cache has {k.shape[0]} rows, but q has {batch}")
    ends = cache.capacity() if ends is None else ends
    if not isinstance(ends, Tensor) or (not ends.ndim and ends.device != q.device):
        ends = q.new_full((batch,), number(ends, "cache_seqlens"), dtype=torch.int32)
    elif not ends.ndim:
        ends = ends.expand(batch)
    check_rows(batch, cache_seqlens=ends, cache_batch_idx=rows, cache_leftpad=leftpad)
    if table is not None and rows is not None:
        # A row that the table lacks gets page ids that the step reports.
        found = rows.clamp(0, table.shape[0] - 1)
        table, rows = torch.where((found == rows)[:, None], table[found], -1), None
    return Cache(k, v, table, ends, rows, leftpad)


def _counts(x: Tensor, starts: Tensor | None, name: str) -> Any:
    """Of each row's tokens. Where the host cannot look, all are -1 if the starts will not do."""
    if starts is None:
        return x.shape[1]
    counts = starts.diff()
    sound = (counts >= 0).all() & (starts[0] >= 0) & (starts[-1] <= x.shape[0])
    if _ops.is_on_host(starts) and not sound:
        raise ValueError(f"{name} must never fall, and must stay within the {x.shape[0]} tokens")
    return torch.where(sound, counts, -1)


def _rotated(
    rotary: Rotary, firsts: Tensor, x: Tensor, starts: Tensor | None, advance: bool
) -> Tensor:
    rows, indices = places(x, starts)
    return rotary.rotated(x, firsts[rows] + indices if advance else firsts[rows])


def _store(cache: Cache, new: NewTokens, counts: Any) -> Tensor:
    """Returns the rows' new ends. A row whose end is out of range stores nothing."""
    ends = torch.where((cache.ends >= 0) & (counts >= 0), cache.ends + counts, -1)
    rows, indices = places(new.k, new.starts)
    size, positions = cache.k.shape[1], cache.ends[rows] + indices
    if cache.table is not None:
        if cache.table.shape[0] < ends.shape[0]:
            raise ValueError(
                f"the table of pages has {cache.table.shape[0]} rows, but q has {ends.shape[0]}"
            )
        pages = cache.table[rows, (positions // size).clamp(0, cache.table.shape[1] - 1)]
    else:
        pages = rows if cache.rows is None else cache.rows[rows]
    live = (indices >= 0) & (positions < ends[rows]) & (ends[rows] <= cache.capacity())
    slots = torch.where(live & (ends[rows] >= 0), pages.long() * size + positions % size, -1)
    pytorch.append(cache.k, cache.v, new.k.flatten(0, -3), new.v.flatten(0, -3), slots.flatten())
    return ends


def attend_cache(
    q: Tensor,
    ragged: Ragged | None,
    cache: Cache,
    scores: Scores,
    num_splits: int,
    new: NewTokens | None = None,
) -> Result:
    """`cache.ends` count the `new` tokens, which are the queries' own."""
    lengths, slots, capacity = cache.ends, None, cache.capacity()
    if cache.leftpad is not None:
        slots = cache.leftpad[:, None] + torch.arange(capacity, device=q.device)
        # A row that would reach into its neighbour gets a length that the step reports.
        inside = (lengths <= capacity) & (cache.leftpad >= 0)
        lengths = torch.where(inside, lengths - cache.leftpad, -1)
    queries, *pages = padded(q, cache.k, cache.v)
    ranges = window_ranges(q, ragged, lengths, scores)
    rows, starts, longest = cache.rows, None, None
    if ragged is not None and ragged.used is not None and rows is None and cache.table is None:
        rows = torch.arange(lengths.shape[0], device=q.device)
    step: Any = lengths, cache.table, rows, slots
    if ragged is not None:
        (starts, *step), scores = ragged.step(*step), ragged.scores(scores)
        # With one split, a row's kernel must not depend on the other rows.
        if ragged.used is None and num_splits != 1:
            longest = number(ragged.longest, "max_seqlen_q")
    options = scores.causal, num_splits, *scores.paged_keywords().values(), starts, longest, ranges
    tokens = (None, None) if new is None else (new.k, new.v)
    out, lse = _ops.call_pair(KV_CACHE, (queries, *pages, *step, *options), *tokens)
    return unpadded(out, cache.v), lse


def with_kvcache(
    q: Tensor,
    ragged: Ragged | None,
    cache: Cache,
    new: NewTokens,
    rotary: Rotary,
    scores: Scores,
    num_splits: int,
    qv: Tensor | None = None,
) -> Result:
    def attend_stored(q: Tensor, cache: Cache) -> Result:
        q, k, v = absorbed(qv, q, cache.k, cache.v)
        return attend_cache(q, ragged, cache._replace(k=k, v=v), scores, num_splits)

    batch = batch_of(q, ragged)
    check_head_size(q, "k_cache", cache.k)
    _check_new(new, cache, batch)
    cache = _checked(cache, q, batch)
    if rotary.is_given():
        rotary.check(new.k, cache.capacity())
        check_rows(batch, rotary_seqlens=rotary.firsts)
    if new.k is None or not batch:
        return attend_stored(q, cache)
    k, v, counts = new.k, new.v, _counts(new.k, new.starts, "cu_seqlens_k_new")
    if quantised := is_fp8(k):  # in 16 bits, each number is the same
        k, v = k.to(q.dtype), v.to(q.dtype)
    if rotary.is_given():
        starts = None if ragged is None else ragged.starts
        firsts = cache.ends if rotary.firsts is None else rotary.firsts
        # With no mask of any kind, all of a row's queries stand at its first new position.
        q = _rotated(rotary, firsts, q, starts, scores.masked)
        k = _rotated(rotary, firsts, k, new.starts, True)
        if rotary.firsts is not None:
            queries = _counts(q, starts, "cu_seqlens_q") if scores.masked else 1
            counts = torch.where(rotary.reaches(counts) & rotary.reaches(queries), counts, -1)
    new = NewTokens(k, v, new.starts)
    # The attention kernel stores the queries' own tokens, under the cache's scales and unpadded.
    own = ragged is None and not isinstance(counts, Tensor) and counts == q.shape[1]
    if own and qv is None and not (quantised or is_odd(k) or is_odd(v)):
        cache = cache._replace(ends=cache.ends + counts)
        return attend_cache(q, None, cache, scores, num_splits, new)
    return attend_stored(q, cache._replace(ends=_store(cache, new, counts)))
