"""One layer's pages of keys and values, with their scales if the cache is quantised."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

import stepgraph as sg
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


@dataclass(frozen=True)
class LayerPages:
    kind: list[Any]  # of the tokens that it takes
    pairs: list[tuple[Tensor, Tensor]]  # pages, then any scales, each [pages, page_size, heads, n]

    @classmethod
    def for_tokens(
        cls, size: tuple[int, int], k: Tensor, v: Tensor, kv_dtype: DType | None
    ) -> Self:
        """There is no calibration, so E4M3 has a scale for each token. Others have a scale of 1."""
        if kv_dtype is None:
            return cls(
                kind_of(k, v), [(k.new_empty(size + k.shape[2:]), v.new_empty(size + v.shape[2:]))]
            )
        check_head_sizes(get_kv_dtype(kv_dtype, k.dtype), k.shape[3], v.shape[3])
        stored, pairs = SCALED_FLOAT8 if kv_dtype == FLOAT8 else kv_dtype, []
        for count in element_bytes, scale_bytes:
            keys, values = (
                x.new_empty((*size, x.shape[2], count(stored, x.shape[3])), dtype=torch.uint8)
                for x in (k, v)
            )
            if keys.shape[3]:
                pairs.append((keys, values))
        return cls(kind_of(k, v), pairs)

    def resized(self, pages: int) -> Self:
        """Empty, with this many pages."""
        pairs = [
            (k.new_empty(pages, *k.shape[1:]), v.new_empty(pages, *v.shape[1:]))
            for k, v in self.pairs
        ]
        return replace(self, pairs=pairs)

    def scales(self, kv_dtype: DType | None) -> dict[str, Tensor]:
        """As attention's keywords."""
        if len(self.pairs) == 1:
            return {}
        if kv_dtype == NVFP4:
            return {"k_block_scales": self.pairs[1][0], "v_block_scales": self.pairs[1][1]}
        keys, values = (x.view(torch.float32)[..., 0] for x in self.pairs[1])
        return {"k_scale": keys, "v_scale": values}

    def copy_slots(self, source: HostArray, destination: HostArray) -> None:
        for pair in self.pairs:
            sg.copy_slots(*pair, source, destination)

    def copy_from(self, other: Self, source: HostArray, destination: HostArray) -> None:
        for own, given in zip(self.pairs, other.pairs, strict=True):
            for target, origin in zip(own, given, strict=True):
                target.flatten(0, 1)[destination] = origin.flatten(0, 1)[source]
