"""Latent heads as FlashAttention-3 and FlashInfer take them: latent and rotary columns apart."""

import torch
from torch import Tensor

from stepgraph.adapters import _ops


def _are_adjacent(latent: Tensor, rotary: Tensor) -> bool:
    strides = zip(latent.shape[:-1], latent.stride(), rotary.stride(), strict=False)
    return bool(
        latent.dtype == rotary.dtype
        and latent.stride(-1) == rotary.stride(-1) == 1
        and all(size == 1 or one == other for size, one, other in strides)
        and latent.untyped_storage().data_ptr() == rotary.untyped_storage().data_ptr()
        and rotary.storage_offset() == latent.storage_offset() + latent.shape[-1]
    )


def joined(latent: Tensor, rotary: Tensor, names: str) -> Tensor:
    """Side by side. Slices of one array, as engines have, give a view, and any others a copy."""
    if latent.shape[:-1] != rotary.shape[:-1] or latent.dtype != rotary.dtype:
        raise ValueError(
            f"{names} may differ only in their last axis, got {latent.dtype} of shape "
            f"{tuple(latent.shape)} and {rotary.dtype} of shape {tuple(rotary.shape)}"
        )
    if not rotary.shape[-1]:
        return latent
    # Neither tracing nor autograd can follow a view that is wider than what it is taken from.
    learns = _ops.needs_grad(latent, rotary)
    if torch.compiler.is_compiling() or learns or not _are_adjacent(latent, rotary):
        return torch.cat((latent, rotary), -1)
    shape = *latent.shape[:-1], latent.shape[-1] + rotary.shape[-1]
    return latent.as_strided(shape, latent.stride())


def absorbed(qv: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The `(q, k, v)` whose scores are FlashAttention-3's `q k + qv v`."""
    if qv is None:
        return q, k, v
    keys = joined(v, k, "with qv, the values and the keys")
    return joined(qv, q, "qv and q"), keys, keys[..., : v.shape[-1]]
