"""`attn_implementation="stepgraph"` for Hugging Face models, and a paged cache for them."""

from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from stepgraph.adapters import _ops, pytorch
from stepgraph.adapters._kv_cache import KV_CACHE
from stepgraph.adapters._numbers import number
from stepgraph.adapters._transformers import continuous, latents, packed
from stepgraph.adapters._transformers.cache import NewTokens, PagedCache
from stepgraph.adapters._transformers.masks import Mask, make_mask

__all__ = ["PagedCache", "register"]

# A model hands on all of its own keywords. These are the ones that would change attention.
_REFUSED = "position_bias", "head_mask", "indices", "block_indices"


def register() -> None:
    """Makes "stepgraph" a choice of `attn_implementation`."""
    AttentionInterface.register("stepgraph", _attention)
    AttentionMaskInterface.register("stepgraph", make_mask)
    continuous.allow()


def _checked_mask(module: Any, mask: Any, causal: bool | None, window: int | None) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if mask is not None:
        raise ValueError(
            'attn_implementation="stepgraph" cannot apply a mask that is already a matrix: '
            "attention_mask must have shape [batch, tokens]"
        )
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if window is not None and not causal:
        raise ValueError('attn_implementation="stepgraph" has no two-sided sliding_window')
    return Mask(bool(causal), window)


def _padded(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scores: dict[str, Any]) -> Tensor:
    """Each key is a page, and the table leaves the padding out."""
    assert mask.lengths is not None and mask.key_order is not None
    rows = torch.arange(k.shape[0], device=q.device)[:, None]
    table = mask.key_order.to(q.device) + k.shape[1] * rows
    pages = k.flatten(0, 1)[:, None], v.flatten(0, 1)[:, None]
    step = table, mask.lengths.to(q.device), None, mask.causal
    if mask.query_order is None:
        return pytorch.prefill(q, *pages, *step, **scores)
    order = mask.query_order.to(q.device)  # real queries must be the last of their row
    out = pytorch.prefill(q[rows, order], *pages, *step, **scores)
    return torch.empty_like(out).index_put_((rows, order), out)


def _one_token(q: Tensor, k: Tensor, v: Tensor, mask: Mask, scores: dict[str, Any]) -> Tensor:
    slots = None
    if mask.lengths is None or mask.key_order is None:
        lengths = torch.full((q.shape[0],), k.shape[1], device=q.device)
    else:
        lengths, slots = mask.lengths.to(q.device), mask.key_order.to(q.device)
        if k.stride() != v.stride():  # one table must serve both
            k, v = k.contiguous(), v.contiguous()
    return KV_CACHE[0](q, k, v, lengths, None, None, slots, True, 0, *scores.values(), None)[0]


def _on_pages(
    module: Any, new: NewTokens, qkv: tuple[Tensor, ...], mask: Mask, scores: dict[str, Any]
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return new.paged_cache._attend(new, q, k, v, mask, scores)

    q = qkv[0]
    if new.latents is None or not latents.can_absorb(module, q, *new.latents):
        return attend(*qkv)
    if scores["scale"] is None:
        scores["scale"] = q.shape[-1] ** -0.5
    return latents.absorbed(module, q, *new.latents, attend)


def _given_bounds(q: Tensor, k: Tensor, mask: Mask, others: dict[str, Any]) -> packed.Bounds:
    """From FlashAttention's keywords, which count through the flattened batch."""
    queries, keys = others.get("cu_seq_lens_q"), others.get("cu_seq_lens_k")
    shapes = [None if x is None else tuple(x.shape) for x in (queries, keys)]
    if queries is None or keys is None or queries.ndim != 1 or queries.shape != keys.shape:
        raise ValueError(
            "cu_seq_lens_q and cu_seq_lens_k must both have shape [sequences + 1], got "
            f"{shapes[0]} and {shapes[1]}"
        )
    if mask.real is not None:
        raise ValueError(
            "cu_seq_lens_q cannot go with padding in attention_mask, or a static cache"
        )
    longest = number(others.get("max_length_k"), "max_length_k") or k.shape[0] * k.shape[1]
    if mask.chunk is not None and longest > mask.chunk:
        raise ValueError(
            f"with cu_seq_lens_q, max_length_k must be within the model's chunks of {mask.chunk}, "
            f"got {longest}: pack by position_ids alone"
        )
    return packed.Bounds(queries.to(q.device), keys.to(q.device), longest)


def _attention(
    module: Any,
    query: Tensor,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, tokens, dim], and returns [batch, tokens, heads, dim]."""
    refused = [name for name in _REFUSED if others.get(name) is not None]
    refused += ["dropout"] * bool(dropout)
    refused += ["output_attentions"] * bool(others.get("output_attentions"))
    if refused:
        raise ValueError(f'attn_implementation="stepgraph" does not support {refused[0]}')
    mask = _checked_mask(module, attention_mask, is_causal, sliding_window)
    has_bounds = any(others.get(f"cu_seq_lens_{x}") is not None for x in "qk")
    if batching := "write_index" in others:
        key, value, mask = continuous.step(module, key, value, others)
    elif mask.expanded is not None:
        key = value = mask.expanded(key, value)
    sinks = s_aux if sinks is None else sinks
    scores: dict[str, Any] = {
        "scale": number(scaling, "scaling"),
        "window": mask.window,
        "soft_cap": number(softcap, "softcap"),
        "sinks": sinks,
    }
    q = query.transpose(1, 2)
    paged = isinstance(key, NewTokens)
    if value is not key and (paged or isinstance(value, NewTokens)):
        raise ValueError("with a PagedCache, a layer's keys and values must be stored together")
    k, v = (x.transpose(1, 2) for x in (key.tokens if paged else (key, value)))
    if mask.keys is not None and mask.keys < k.shape[1] <= mask.keys + mask.older and not paged:
        k, v = k[:, -mask.keys :], v[:, -mask.keys :]
    if mask.keys is not None and mask.keys != k.shape[1]:
        raise ValueError(
            f"attention_mask covers {mask.keys} keys, but the layer has {k.shape[1]}: a model that "
            "adds keys of its own needs another attn_implementation"
        )
    if mask.real is not None and len(mask.real) != len(k):
        raise ValueError(f"attention_mask has {len(mask.real)} rows, but the batch has {len(k)}")
    if torch.is_autocast_enabled(q.device.type):  # RoPE has promoted some to float32
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    needs_grad = _ops.needs_grad(q, k, v, sinks)
    if paged and needs_grad:
        raise RuntimeError("a PagedCache gives no gradients: use it under torch.no_grad()")
    if has_bounds and not batching and (paged or (mask.causal and k.shape[1] != q.shape[1])):
        raise ValueError("cu_seq_lens_q cannot go with a PagedCache, or a cache that holds tokens")
    if paged:
        return _on_pages(module, key, (q, k, v), mask, scores), None
    if has_bounds:
        flat, bounds = [x.flatten(0, 1) for x in (q, k, v)], _given_bounds(q, k, mask, others)
        out = packed.attend(flat[0], flat[1], flat[2], bounds, scores | {"causal": mask.causal})
        return out.unflatten(0, q.shape[:2]), None
    if mask.segments is not None:
        return mask.segments.attend(q, k, v, scores | {"causal": mask.causal}), None
    if q.shape[1] == 1 and not needs_grad:
        return _one_token(q, k, v, mask, scores), None
    if mask.lengths is None:
        return pytorch.dense_attention(q, k, v, mask.causal, **scores), None
    return _padded(q, k, v, mask, scores), None
