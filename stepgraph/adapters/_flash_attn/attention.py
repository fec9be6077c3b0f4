"""Attention that stores nothing and has gradients: over a dense batch, or rows laid end to end."""

from typing import Any

import torch
from torch import Tensor

from stepgraph.adapters import _ops, pytorch
from stepgraph.adapters._flash_attn.heads import check_head_size, padded, unpadded
from stepgraph.adapters._flash_attn.rows import Ragged, Result, batch_of, joined, window_ranges
from stepgraph.adapters._flash_attn.scores import Scores
from stepgraph.adapters._numbers import number
from stepgraph.adapters._ragged import length_buckets

_KEY_BYTES_PER_ENTRY = 32  # a table's entry takes 8 bytes: here, and again in the plan
_MIN_ENTRIES_PER_KEY = 8


def unpacked(packed: Tensor, name: str, leading: str, count: int) -> tuple[Tensor, ...]:
    """Views of the `count` arrays that are stacked before the heads."""
    _ops.check_axes(axes := f"{leading}, {count}, heads, dim", **{name: packed})
    if packed.shape[-3] != count:
        raise ValueError(f"{name} must have shape [{axes}], got {tuple(packed.shape)}")
    return tuple(packed.unbind(-3))


def _served(attend: Any, q: Tensor, k: Tensor, v: Tensor) -> Result:
    """`attend` takes heads that the kernels do."""
    check_head_size(q, "k", k)
    out, lse = attend(*padded(q, k, v))
    return unpadded(out, v), lse


def _prefill(*arrays: Any, scores: Scores, ranges: Tensor | None) -> Any:
    keywords = {"causal": scores.causal, "return_lse": True, **scores.paged_keywords()}
    return pytorch.prefill(*arrays, key_ranges=ranges, **keywords)


def dense(q: Tensor, k: Tensor, v: Tensor, scores: Scores) -> Result:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        keywords = {"key_ranges": window_ranges(q, None, k.shape[1], scores), **scores.keywords()}
        return pytorch.dense_attention(q, k, v, scores.causal, return_lse=True, **keywords)

    return _served(attend, q, k, v)


def paged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ragged: Ragged | None,
    table: Tensor,
    lengths: Tensor,
    scores: Scores,
    deterministic: bool = False,
) -> Result:
    if deterministic and _ops.needs_grad(k, v):
        raise ValueError(
            "deterministic=True cannot go with gradients for the pages of a table: those "
            "of a page that rows share are summed in no fixed order"
        )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        starts, *step = (None, table, lengths) if ragged is None else ragged.step(table, lengths)
        own = scores if ragged is None else ragged.scores(scores)
        ranges = window_ranges(q, ragged, lengths, scores)
        return _prefill(q, k, v, *step, starts, scores=own, ranges=ranges)

    return _served(attend, q, k, v)


def own_pages(
    q: Tensor, k: Tensor, v: Tensor, ragged: Ragged | None, lengths: Tensor | None, scores: Scores
) -> Result:
    """Each row of [batch, tokens, heads, dim] is a page, which is full by default."""
    if k.shape[0] != (batch := batch_of(q, ragged)):
        raise ValueError(f"k must have the {batch} rows of q, got {k.shape[0]}")
    table = torch.arange(batch, device=k.device)[:, None]
    lengths = table.new_full((batch,), k.shape[1]) if lengths is None else lengths
    return paged(q, k, v, ragged, table, lengths, scores)


def unpaged(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    ragged: Ragged,
    key_starts: Tensor,
    lengths: Tensor,
    max_seqlen_k: Any,
    scores: Scores,
) -> Result:
    """Each key is a page. A few long rows among many short ones get calls of their own."""
    key_bytes = (k.shape[2] + v.shape[2]) * k.shape[1] * k.element_size()
    budget = k.shape[0] * max(_MIN_ENTRIES_PER_KEY, key_bytes // _KEY_BYTES_PER_ENTRY)
    if (slopes := scores.alibi_slopes) is not None and slopes.shape[:-1] not in ((), lengths.shape):
        raise ValueError(f"alibi_slopes must have {len(lengths)} rows, got {tuple(slopes.shape)}")
    sizes = lengths.shape[0], number(max_seqlen_k, "max_seqlen_k"), k.shape[0]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Any:
        ranges = window_ranges(q, ragged, lengths, scores)

        def call(columns: int, part: Ragged, scores: Scores, *by_row: Tensor) -> Any:
            (starts, firsts, counts), scores = part.step(*by_row), part.scores(scores)
            table = firsts[:, None] + torch.arange(columns, dtype=torch.int32, device=firsts.device)
            return _prefill(
                q, k[:, None], v[:, None], table, counts, starts, scores=scores, ranges=ranges
            )

        def call_bucket(chosen: Tensor, columns: int) -> Any:
            firsts, ends = ragged.bounds()
            bucket = ragged.using(firsts[chosen], ends[chosen])
            own = scores.with_rows(lambda slopes: slopes[chosen])
            return call(columns, bucket, own, key_starts[chosen], lengths[chosen])

        with_gaps = length_buckets(*sizes, budget // 2)  # they double the table's rows
        whole = length_buckets(*sizes, budget) if ragged.used is None else with_gaps
        if len(whole) == 1:
            return call(whole[0][1], ragged, scores, key_starts[:-1], lengths)
        order = lengths.argsort(descending=True, stable=True)
        return joined(call_bucket(order[ranks].sort().values, n) for ranks, n in with_gaps)

    return _served(attend, q, k, v)
