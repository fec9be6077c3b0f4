"""Attention to a latent model's compressed keys, whose up-projection the queries absorb."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stepgraph.kernels.attention.geometry import MAX_HEAD_DIM, MAX_VALUE_DIM, NARROW_DIM


def is_latent(k: Tensor, v: Tensor) -> bool:
    """Whether the values are the first columns of the keys, and so need no pages of their own."""
    return v.shape[-1] < k.shape[-1] and (v.data_ptr(), v.stride()) == (k.data_ptr(), k.stride())


def _is_plain(linear: Any) -> bool:
    """Quantisation, LoRA, offloading and hooks all make it more than its weight."""
    return (
        type(linear) is torch.nn.Linear
        and type(linear.weight) is torch.nn.Parameter
        and linear.bias is None
        and not (linear._forward_hooks or linear._forward_pre_hooks or "forward" in vars(linear))
    )


def can_absorb(module: Any, q: Tensor, latent: Tensor, rotary: Tensor) -> bool:
    """The library's own families all expand their latents alike. Remote code may not."""
    width, extra = latent.shape[-1], rotary.shape[-1]
    fits = extra and width <= MAX_VALUE_DIM and width + extra <= MAX_HEAD_DIM
    if q.is_cuda and q.dtype == torch.float32:  # most GPUs lack the shared memory for more
        fits = fits and width + extra <= NARROW_DIM
    builtin = type(module).__module__.startswith("transformers.models.")
    expands = builtin and hasattr(module, "expand_kv") and _is_plain(module.kv_b_proj)
    return bool(fits and not width % 8 and not extra % 8 and expands)


def absorbed(
    module: Any, q: Tensor, latent: Tensor, rotary: Tensor, attend: Callable[..., Tensor]
) -> Tensor:
    """`q` is [batch, tokens, heads, dim], and the keys' two parts [batch, 1, tokens, dim]."""
    plain = q.shape[-1] - rotary.shape[-1]
    weight = module.kv_b_proj.weight.to(q.dtype).unflatten(0, (q.shape[2], -1))
    queries = torch.einsum("bthn,hnl->bthl", q[..., :plain], weight[:, :plain])
    keys = torch.cat((latent, rotary), -1).to(q.dtype).transpose(1, 2)
    out = attend(torch.cat((queries, q[..., plain:]), -1), keys, keys[..., : latent.shape[-1]])
    return torch.einsum("bthl,hvl->bthv", out, weight[:, plain:])
