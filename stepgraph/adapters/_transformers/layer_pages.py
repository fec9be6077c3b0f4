"""One layer's pages of keys and values, with their scales if the cache is quantised."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._transformers.latents import is_latent
from stepgraph.kernels.attention.kv_cache import element_bytes, scale_bytes
from stepgraph.kernels.attention.kv_format import check_head_sizes, find_kv_dtype, get_kv_dtype
from stepgraph.runtime.arrays.dtypes import (
    FLOAT8,
    FLOAT8_E5M2,
    INT8,
    NVFP4,
    SCALED_FLOAT8,
    DType,
    HostArray,
)


def checked_kv_dtype(kv_dtype: Any) -> DType | None:
    among = FLOAT8, FLOAT8_E5M2, INT8, NVFP4
    return None if kv_dtype is None else find_kv_dtype(kv_dtype, "kv_dtype", among)


def kind_of(k: Tensor, v: Tensor) -> list[Any]:
    """Of tokens, [batch, tokens, heads, dim]."""
    return [(x.dtype, x.device, tuple(x.shape[2:])) for x in (k, v)]


def _new_pair(
    like: Tensor, heads: tuple[int, ...], widths: tuple[int, int], dtype: torch.dtype, latent: bool
) -> tuple[Tensor, Tensor]:
    keys = like.new_empty((*heads, widths[0]), dtype=dtype)
    return keys, keys[..., : widths[1]] if latent else keys.new_empty((*heads, widths[1]))


@dataclass(frozen=True)
class LayerPages:
    kind: list[Any]  # of the tokens that it takes
    pairs: list[tuple[Tensor, Tensor]]  # pages, then any scales, each [pages, page_size, heads, n]

    @classmethod
    def for_tokens(
        cls, size: tuple[int, int], k: Tensor, v: Tensor, kv_dtype: DType | None
    ) -> Self:
        """There is no calibration, so E4M3 has a scale for each token. Others have a scale of 1."""
        dims, dtype, latent = (k.shape[3], v.shape[3]), k.dtype, is_latent(k, v)
        widths = [dims]
        if kv_dtype is not None:
            if latent and kv_dtype == NVFP4:
                raise ValueError('kv_dtype="nvfp4" cannot hold latent values: use an 8-bit format')
            check_head_sizes(get_kv_dtype(kv_dtype, dtype), *dims)
            stored, dtype = SCALED_FLOAT8 if kv_dtype == FLOAT8 else kv_dtype, torch.uint8
            widths = [
                (f(stored, dims[0]), f(stored, dims[1])) for f in (element_bytes, scale_bytes)
            ]
        heads = *size, k.shape[2]
        pairs = [_new_pair(k, heads, each, dtype, latent) for each in widths if each[0]]
        return cls(kind_of(k, v), pairs)

    def resized(self, pages: int) -> Self:
        """Empty, with this many pages."""
        keys, latent = self.pairs[0][0], is_latent(*self.pairs[0])
        heads, widths = (pages, *keys.shape[1:3]), [(k.shape[3], v.shape[3]) for k, v in self.pairs]
        return replace(self, pairs=[_new_pair(keys, heads, x, keys.dtype, latent) for x in widths])

    def scales(self, kv_dtype: DType | None) -> dict[str, Tensor]:
        """As attention's keywords."""
        if len(self.pairs) == 1:
            return {}
        if kv_dtype == NVFP4:
            return {"k_block_scales": self.pairs[1][0], "v_block_scales": self.pairs[1][1]}
        keys, values = (x.view(torch.float32)[..., 0] for x in self.pairs[1])
        return {"k_scale": keys} | ({} if is_latent(*self.pairs[0]) else {"v_scale": values})

    def copy_slots(self, source: HostArray, destination: HostArray) -> None:
        for pair in self.pairs:
            sg.copy_slots(*pair, source, destination)

    def copy_from(self, other: Self, source: HostArray, destination: HostArray) -> None:
        for own, given in zip(self.pairs, other.pairs, strict=True):
            for target, origin in zip(own, given, strict=True):
                target.flatten(0, 1)[destination] = origin.flatten(0, 1)[source]
