"""FlashAttention-3's `flash_attn_varlen_func`: keys laid end to end, padded, or in pages."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgraph.adapters import _ops
from stepgraph.adapters._flash_attn import attention
from stepgraph.adapters._flash_attn.heads import check_head_size
from stepgraph.adapters._flash_attn.kv_cache import Cache, attend_cache
from stepgraph.adapters._flash_attn.rows import Ragged, Result, batch_of, check_rows
from stepgraph.adapters._flash_attn.scores import Scores


class Keys(NamedTuple):
    k: Tensor
    v: Tensor
    lengths: Any  # None if padded rows are full
    longest: Any  # the most that a row may have
    starts: Tensor | None = None
    table: Tensor | None = None


def checked_keys(
    k: Tensor,
    v: Tensor,
    batch: int,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    max_seqlen_k: Any,
    table_name: str,
    table: Tensor | None,
) -> Keys:
    check_rows(batch, seqused_k=seqused_k)
    check_rows(batch + 1, cu_seqlens_k=cu_seqlens_k)
    lengths = cu_seqlens_k.diff() if seqused_k is None and cu_seqlens_k is not None else seqused_k
    if table is not None:
        _ops.check_axes("pages, page_size, heads, dim", k=k, v=v)
        _ops.check_axes("batch, columns", **{table_name: table})
        if lengths is None:
            raise ValueError(f"{table_name} needs seqused_k")
        return Keys(k, v, lengths, k.shape[1] * table.shape[1], table=table)
    if cu_seqlens_k is not None:
        _ops.check_axes("tokens, heads, dim", k=k, v=v)
        longest = k.shape[0] if max_seqlen_k is None else max_seqlen_k
        return Keys(k, v, lengths, longest, cu_seqlens_k)
    if k.ndim != 4:
        raise ValueError(f"k of shape {tuple(k.shape)} needs cu_seqlens_k")
    _ops.check_axes("batch, tokens, heads, dim", v=v)
    return Keys(k, v, lengths, k.shape[1])


def _used_rows(q: Tensor, ragged: Ragged | None, seqused_q: Tensor | None) -> Ragged:
    """The rows of `q` with its leading axes flattened."""
    if ragged is None:
        ragged = Ragged(torch.arange(q.shape[0] + 1, device=q.device) * q.shape[1], q.shape[1])
    if seqused_q is None:
        return ragged
    check_rows(batch_of(q, ragged), seqused_q=seqused_q)
    firsts, ends = ragged.bounds()
    if _ops.is_on_host(seqused_q) and ((seqused_q < 0) | (seqused_q > ends - firsts)).any():
        raise ValueError("seqused_q must be from 0 to the number of queries that its row has")
    return ragged.using(firsts, firsts + seqused_q)


def _attend(
    q: Tensor, rows: Ragged, keys: Keys, scores: Scores, num_splits: int, deterministic: bool
) -> Result:
    k, v, lengths, longest, starts, table = keys
    if starts is not None:
        return attention.unpaged(q, k, v, rows, starts, lengths, longest, scores)
    if table is None:
        return attention.own_pages(q, k, v, rows, lengths, scores)
    if _ops.needs_grad(q, k, v, scores.sinks):
        return attention.paged(q, k, v, rows, table, lengths, scores, deterministic)
    check_head_size(q, "k", k)
    return attend_cache(q, rows, Cache(k, v, table, lengths), scores, num_splits)


def varlen(
    q: Tensor,
    ragged: Ragged | None,
    seqused_q: Tensor | None,
    keys: Keys,
    scores: Scores,
    num_splits: int,
    deterministic: bool,
) -> Result:
    rows = _used_rows(q, ragged, seqused_q)
    if ragged is not None:
        return _attend(q, rows, keys, scores, num_splits, deterministic)
    out, lse = _attend(q.flatten(0, 1), rows, keys, scores, num_splits, deterministic)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2])
