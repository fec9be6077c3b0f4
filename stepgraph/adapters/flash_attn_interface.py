"""FlashAttention-3's functions, which also take the keywords of vLLM's and SGLang's forks.

Positions are FlashAttention-3's. `pack_gqa` and `scheduler_metadata` only tune its kernels: ours
always pack a KV head's queries, and plan on the device in each call.
"""

from typing import Any

import torch
from torch import Tensor

from stepgraph.adapters import _ops, pytorch
from stepgraph.adapters._flash_attn import forks, version3
from stepgraph.adapters._flash_attn.attention import dense, own_pages, unpacked
from stepgraph.adapters._flash_attn.descales import is_fp8
from stepgraph.adapters._flash_attn.kv_cache import Cache, NewTokens, checked_splits, with_kvcache
from stepgraph.adapters._flash_attn.rotary import Rotary
from stepgraph.adapters._flash_attn.rows import Result, batch_of
from stepgraph.adapters._flash_attn.scores import Scores, check_dropout, make_scores
from stepgraph.adapters._flash_attn.varlen import checked_keys, varlen
from stepgraph.adapters._latent import absorbed
from stepgraph.adapters._numbers import number

__all__ = [
    "fa_version_unsupported_reason",
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
    "is_fa3_supported",
    "is_fa_version_supported",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Any:
    """Attention over [batch, tokens, heads, dim], with gradients. It is always deterministic."""
    forks.check_positions(softmax_scale, causal, sm_margin)
    forks.check_keywords(sm_margin=sm_margin)
    _ops.check_axes("batch, tokens, heads, dim", q=q, k=k, v=v)
    check_dropout(dropout_p)
    checked_splits(num_splits)
    sinks = version3.checked_sinks(q, sinks, s_aux)
    qv, softmax_scale = version3.checked_qv(q, v, qv, None, softmax_scale)
    scores = make_scores(q, q.shape[1], softmax_scale, causal, window_size, softcap, None, sinks)
    q, k, v = absorbed(qv, q, k, v)
    forks.check_chunk(attention_chunk, scores.causal, k.shape[1])

    def attend(q: Tensor, scores: Scores) -> Result:
        return own_pages(q, k, v, None, None, scores) if is_fp8(k) else dense(q, k, v, scores)

    descales = q_descale, k_descale, v_descale
    return version3.run(attend, q, k, v, None, scores, descales, out, return_attn_probs)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on [batch, tokens, 3, heads, dim], or on the heads of all three in turn."""
    if qkv.ndim != 4:
        q, k, v = unpacked(qkv, "qkv", "batch, tokens", 3)
    else:
        heads, total = number(num_heads_q, "num_heads_q"), qkv.shape[2]
        if heads is None or not 0 < heads < total or (total - heads) % 2:
            raise ValueError(
                f"num_heads_q must leave equal numbers of the {total} heads of qkv for keys and "
                f"values, got {heads}"
            )
        q, k, v = qkv.split([heads, (total - heads) // 2, (total - heads) // 2], 2)
    scores = softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size
    others = attention_chunk, softcap, 1, None, deterministic, sm_margin, return_attn_probs
    return flash_attn_func(q, k, v, *scores, *others)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
    *,
    block_table: Tensor | None = None,
    page_table: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    out: Tensor | None = None,
    return_softmax_lse: bool = False,
    scheduler_metadata: Tensor | None = None,
    dropout_p: float = 0.0,
    q_v: Tensor | None = None,
    **others: Any,
) -> Any:
    """Attention over rows laid end to end, with gradients. With a table, `k` and `v` are pages."""
    forks.check_offsets(cu_seqlens_q)
    forks.check_positions(softmax_scale, causal, sm_margin)
    forks.check_keywords(sm_margin=sm_margin, **others)
    check_dropout(dropout_p)
    ragged, queries = version3.checked_rows(q, cu_seqlens_q, max_seqlen_q)
    sinks = version3.checked_sinks(q, sinks, s_aux)
    qv, softmax_scale = version3.checked_qv(q, v, qv, q_v, softmax_scale)
    scores = make_scores(
        q, queries, softmax_scale, causal, window_size, softcap, alibi_slopes, sinks
    )
    q, k, v = absorbed(qv, q, k, v)
    table = forks.either(page_table=page_table, block_table=block_table)
    keys = checked_keys(k, v, batch_of(q, ragged), cu_seqlens_k, seqused_k, max_seqlen_k, *table)
    forks.check_chunk(attention_chunk, scores.causal, keys.longest)
    splits = checked_splits(num_splits)

    def attend(q: Tensor, scores: Scores) -> Result:
        return varlen(q, ragged, seqused_q, keys, scores, splits, deterministic)

    descales, with_lse = (q_descale, k_descale, v_descale), return_attn_probs or return_softmax_lse
    return version3.run(attend, q, k, v, ragged, scores, descales, out, with_lse)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] | None = (-1, -1),
    attention_chunk: int | None = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
    *,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    out: Tensor | None = None,
    **others: Any,
) -> Any:
    """Stores `k` and `v` after the first `cache_seqlens` tokens of each row, and attends."""
    forks.check_positions(softmax_scale, causal, sm_margin)
    forks.check_keywords(sm_margin=sm_margin, **others)
    _ops.check_axes("rows or pages, tokens, heads, dim", k_cache=k_cache, v_cache=v_cache)
    if page_table is not None:
        _ops.check_axes("batch, columns", page_table=page_table)
    if k is not None and k.dtype != k_cache.dtype:
        raise TypeError(f"k must have the dtype of k_cache, {k_cache.dtype}, got {k.dtype}")
    ragged, queries = version3.checked_rows(q, cu_seqlens_q, max_seqlen_q)
    sinks = version3.checked_sinks(q, sinks, s_aux)
    qv, softmax_scale = version3.checked_qv(q, v_cache, qv, None, softmax_scale)
    scores = make_scores(q, queries, softmax_scale, causal, window_size, softcap, None, sinks)
    cache = Cache(k_cache, v_cache, page_table, cache_seqlens, cache_batch_idx, cache_leftpad)
    forks.check_chunk(attention_chunk, scores.causal, cache.capacity())
    new, splits = NewTokens(k, v, cu_seqlens_k_new), checked_splits(num_splits)
    rotary = Rotary(rotary_cos, rotary_sin, rotary_interleaved, rotary_seqlens)

    def attend(q: Tensor, scores: Scores) -> Result:
        return with_kvcache(q, ragged, cache, new, rotary, scores, splits, qv)

    call = ragged, scores, (q_descale, k_descale, v_descale), out, return_softmax_lse
    found = version3.run(attend, q, k_cache, v_cache, *call)
    # The last two are FlashAttention-3's partial results, which it leaves empty with no split.
    return (*found, found[1].new_empty(0), found[1].new_empty(0)) if return_softmax_lse else found


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: Any = None
) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` over all keys, from those of each split along the first axis."""
    _ops.check_axes("splits, batch, tokens, heads, dim", out_partial=out_partial)
    if lse_partial.shape != out_partial.shape[:-1] or not lse_partial.shape[0]:
        raise ValueError(
            f"lse_partial must have shape {tuple(out_partial.shape[:-1])} with at least one "
            f"split, got {tuple(lse_partial.shape)}"
        )
    dtype = out_dtype or (out_partial if out is None else out).dtype
    if dtype not in (torch.float32, torch.float16, torch.bfloat16):
        raise TypeError(f"out_dtype must be float32, float16 or bfloat16, got {dtype}")
    version3.check_out(out, tuple(out_partial.shape[1:]), dtype, out_partial.device)
    merged, lse = pytorch.merge_states(out_partial.unbind(), lse_partial.unbind())
    return merged.to(dtype) if out is None else out.copy_(merged), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int | None = None,
    num_heads_kv: int | None = None,
    headdim: int | None = None,
    cache_seqlens: Tensor | None = None,
    *description: Any,
    **keywords: Any,
) -> Tensor:
    """An empty schedule, since each call makes its own from its own arguments.

    So it takes the rest of any of the libraries' descriptions of a step, in any order.
    """
    if not isinstance(cache_seqlens, Tensor):
        raise TypeError(f"cache_seqlens must be a tensor, got {cache_seqlens!r:.60}")
    return cache_seqlens.new_empty(0, dtype=torch.int32)


def is_fa_version_supported(fa_version: int, device: Any = None) -> bool:
    """Whether the functions take that `fa_version`, which is the same on every device."""
    return fa_version in forks.VERSIONS


def fa_version_unsupported_reason(fa_version: int, device: Any = None) -> str | None:
    """None for a version that is supported."""
    if is_fa_version_supported(fa_version):
        return None
    return f"stepgraph serves the interfaces of FlashAttention-2 and 3, not {fa_version}"


def is_fa3_supported(device: Any = None) -> bool:
    """SGLang's name for `is_fa_version_supported(3)`."""
    return is_fa_version_supported(3, device)
