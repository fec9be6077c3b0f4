"""stepgraph's functions as PyTorch operators, for `torch.compile` and autograd.

Each means what the function of the same name in `stepgraph` does. All arrays are tensors on one
device, and results are always allocated. `lse` has no gradient.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from stepgraph.adapters import _ops

__all__ = ["append", "decode", "dense_attention", "merge_states", "prefill", "sparse_attention"]


def decode(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    block_table: Tensor,
    lengths: Tensor,
    *,
    query_counts: Tensor | None = None,
    return_lse: bool = False,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    kv_dtype: Any = None,
    tree_mask: Tensor | None = None,
    partition_tokens: int | None = None,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
    value_dim: int | None = None,
) -> Any:
    """Decode attention over pages. It has no gradient."""
    step = block_table, lengths, query_counts, tree_mask
    modes = partition_tokens, batch_invariant, share_prefixes
    scores = scale, window, soft_cap, sinks, alibi_slopes
    fp8 = _ops.fp8_arguments(k_pages, k_scale, v_scale, kv_dtype)
    arguments = q, k_pages, v_pages, *step, *modes, *scores, *fp8, value_dim
    found = _ops.call_pair(_ops.DECODE, arguments, new_k, new_v)
    return found if return_lse else found[0]


def prefill(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    block_table: Tensor,
    lengths: Tensor,
    query_starts: Tensor | None = None,
    causal: bool = True,
    *,
    return_lse: bool = False,
    new_k: Tensor | None = None,
    new_v: Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    kv_dtype: Any = None,
    value_dim: int | None = None,
    key_ranges: Tensor | None = None,
) -> Any:
    """Prefill over pages. Without `new_k` or FP8, `q`, the pages and `sinks` get gradients."""
    step = block_table, lengths, query_starts, causal
    scores = scale, window, soft_cap, sinks, alibi_slopes, key_ranges
    fp8 = _ops.fp8_arguments(k_pages, k_scale, v_scale, kv_dtype)
    arguments = q, k_pages, v_pages, *step, *scores, *fp8, value_dim
    found = _ops.call_pair(_ops.PREFILL, arguments, new_k, new_v)
    return found if return_lse else found[0]


def dense_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None,
    causal: bool = True,
    *,
    return_lse: bool = False,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    value_dim: int | None = None,
    key_ranges: Tensor | None = None,
) -> Any:
    """Attention over [batch, tokens, heads, dim]. `q`, `k`, `v` and `sinks` get gradients."""
    scores = scale, window, soft_cap, sinks, alibi_slopes, key_ranges
    found = _ops.DENSE(q, k, v, causal, *scores, value_dim)
    return found if return_lse else found[0]


def sparse_attention(
    q: Tensor,
    k_pages: Tensor,
    v_pages: Tensor | None,
    slots: Tensor,
    *,
    value_dim: int | None = None,
    scale: float | None = None,
    sinks: Tensor | None = None,
    soft_cap: float | None = None,
    kv_dtype: Any = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    return_lse: bool = False,
) -> Any:
    """Attention of each query to the cache slots that are listed for it. It has no gradient."""
    fp8 = _ops.fp8_arguments(k_pages, k_scale, v_scale, kv_dtype)
    found = _ops.SPARSE(q, k_pages, v_pages, slots, scale, soft_cap, sinks, *fp8, value_dim)
    return found if return_lse else found[0]


def append(
    k_pages: Tensor,
    v_pages: Tensor | None,
    new_k: Tensor,
    new_v: Tensor | None,
    slots: Tensor,
    *,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    kv_dtype: Any = None,
) -> None:
    """Stores tokens in slots of the pages."""
    fp8 = _ops.fp8_arguments(k_pages, k_scale, v_scale, kv_dtype)
    _ops.APPEND(k_pages, v_pages, new_k, new_v, slots, *fp8)


def merge_states(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` over the union of disjoint sets of keys. It has no gradient."""
    out, lse = _ops.MERGE_STATES(list(outs), list(lses))
    return out, lse
