"""FlashMLA's decoding functions, with their arguments and layouts."""

import math
from typing import Any

import torch
from torch import Tensor

from stepgraph.adapters import _ops, pytorch
from stepgraph.adapters._flash_attn.version3 import check_out
from stepgraph.adapters._kv_cache import is_decode
from stepgraph.adapters._numbers import number
from stepgraph.kernels.attention.kv_cache import DS_MLA_BYTES

__all__ = ["FlashMLASchedMeta", "flash_mla_with_kvcache", "get_mla_metadata"]


class FlashMLASchedMeta:
    """It holds nothing, since each call plans its own split-KV on the device."""


def get_mla_metadata(*args: Any, **kwargs: Any) -> tuple[FlashMLASchedMeta, None]:
    """Takes the arguments of FlashMLA's older releases and reads none, as its newer ones do."""
    return FlashMLASchedMeta(), None


def _check_absent(reason: str, **given: Any) -> None:
    for name, value in given.items():
        if value is not None:
            raise ValueError(f"{name} must be None {reason}")


def _pages(cache: Tensor, name: str, is_fp8: bool) -> Tensor:
    _ops.check_axes("blocks, block_size, kv_heads, dim", **{name: cache})
    if is_fp8 != (cache.element_size() == 1):
        raise ValueError(f"is_fp8_kvcache is {is_fp8}, but {name} is {cache.dtype}")
    if is_fp8 and cache.shape[3] != DS_MLA_BYTES:
        raise ValueError(
            f"with is_fp8_kvcache, {name} must have DeepSeek V3.2's {DS_MLA_BYTES} bytes a token, "
            f"got {cache.shape[3]}"
        )
    return cache.view(torch.uint8) if is_fp8 else cache


def _slots(q: Tensor, indices: Tensor, counts: Tensor | None, names: tuple[str, str]) -> Tensor:
    """[batch * tokens, top], with -1 after each row's `counts`."""
    batch, tokens = q.shape[:2]
    if indices.shape[:-1] != (batch, tokens):
        raise ValueError(
            f"{names[0]} must have shape ({batch}, {tokens}, topk), got {tuple(indices.shape)}"
        )
    if counts is not None:
        if counts.shape != (batch,):
            raise ValueError(f"{names[1]} must have shape ({batch},), got {tuple(counts.shape)}")
        ranks = torch.arange(indices.shape[2], device=indices.device)
        indices = torch.where(ranks < counts[:, None, None], indices, -1)
    return indices.flatten(0, 1)


def _dense(q: Tensor, pages: Tensor, table: Any, lengths: Any, causal: bool, **options: Any) -> Any:
    if table is None or lengths is None:
        raise ValueError("without indices, block_table and cache_seqlens must be given")
    _ops.check_axes("batch, blocks", block_table=table)
    if is_decode(q.shape[1], causal, table.shape[1] * pages.shape[1]):
        return pytorch.decode(q, pages, None, table, lengths, **options)
    return pytorch.prefill(q, pages, None, table, lengths, None, causal, **options)


def _sparse(q: Tensor, scopes: list[tuple[Tensor, Tensor]], **options: Any) -> list[Tensor]:
    """Over the union of `scopes`, which are pages and their slots."""
    queries = q.flatten(0, 1)
    found = [pytorch.sparse_attention(queries, x, None, slots, **options) for x, slots in scopes]
    merged = pytorch.merge_states(*zip(*found, strict=True)) if found[1:] else found[0]
    return [each.unflatten(0, q.shape[:2]) for each in merged]


def _with_sink(out: Tensor, lse: Tensor, sink: Tensor) -> Tensor:
    """Unlike stepgraph's own sinks, FlashMLA's are left out of `lse`, and may be +inf."""
    if sink.shape != out.shape[2:3]:
        raise ValueError(f"attn_sink must have shape ({out.shape[2]},), got {tuple(sink.shape)}")
    kept = torch.sigmoid(lse - sink).masked_fill(lse == -math.inf, 0)
    return (out * kept[..., None]).to(out.dtype)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Latent attention over each row's pages, or over the slots of `indices`.

    Returns `out`, [batch, tokens, heads, head_dim_v], and `lse`, [batch, heads, tokens], which is
    +inf for a query that sees no key.
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta) or num_splits is not None:
        raise TypeError(
            "tile_scheduler_metadata and num_splits must be what this module's get_mla_metadata "
            f"returns, got {type(tile_scheduler_metadata).__name__} and {type(num_splits).__name__}"
        )
    _ops.check_axes("batch, tokens, heads, dim", q=q)
    width, causal = number(head_dim_v, "head_dim_v"), bool(number(causal, "causal"))
    is_fp8 = bool(number(is_fp8_kvcache, "is_fp8_kvcache"))
    check_out(out, (*q.shape[:3], width), q.dtype, q.device)
    pages = _pages(k_cache, "k_cache", is_fp8)
    options = {"value_dim": width, "scale": softmax_scale, "return_lse": True}
    options["kv_dtype"] = _ops.DS_MLA if is_fp8 else None
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None):
        raise ValueError("extra_k_cache and extra_indices_in_kvcache must be given together")
    if extra_k_cache is None:
        _check_absent("without extra_k_cache", extra_topk_length=extra_topk_length)
    if indices is None:
        _check_absent("without indices", extra_k_cache=extra_k_cache, topk_length=topk_length)
        found, lse = _dense(q, pages, block_table, cache_seqlens, causal, **options)
    elif causal:
        raise ValueError("causal must be False with indices, which alone say what a query sees")
    else:
        scopes = [(pages, _slots(q, indices, topk_length, ("indices", "topk_length")))]
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            names = "extra_indices_in_kvcache", "extra_topk_length"
            slots = _slots(q, extra_indices_in_kvcache, extra_topk_length, names)
            scopes.append((_pages(extra_k_cache, "extra_k_cache", is_fp8), slots))
        found, lse = _sparse(q, scopes, **options)
    if attn_sink is not None:
        found = _with_sink(found, lse, attn_sink)
    lse = lse.masked_fill(lse == -math.inf, math.inf).mT.contiguous()
    return found if out is None else out.copy_(found), lse
