"""Checks of the scales that a KV cache stores by slot."""

import numbers
from typing import Any

from stepgraph.kernels.attention.kv_cache import NVFP4_BLOCK, KvCache
from stepgraph.kernels.attention.kv_format import name_of
from stepgraph.runtime.arrays.checks import check_apart, checked
from stepgraph.runtime.arrays.dtypes import (
    FLOAT8,
    FLOAT32,
    INT8,
    NVFP4,
    SCALED_FLOAT8,
    UINT8,
    DType,
)
from stepgraph.runtime.arrays.strided import Strided, check_writable
from stepgraph.runtime.arrays.views import view
from stepgraph.runtime.bindings import Named

TOKEN_NAMES, BLOCK_NAMES = ("k_scale", "v_scale"), ("k_block_scales", "v_block_scales")
Pair = tuple[Any, Any]  # of the keys and the values


def _is_array(scale: Any) -> bool:
    return scale is not None and not isinstance(scale, numbers.Number | Named)


def _token_scales(scale: Any, name: str, cache: KvCache) -> Strided:
    shape = cache.page_count, cache.page_size, cache.heads
    if not _is_array(scale):
        cause = "an int8 cache" if cache.dtype == INT8 else "a cache with scales for each token"
        raise TypeError(f"for {cause}, {name} must be float32 of shape {shape}, got {scale!r}")
    return checked(scale, name, cache.keys.place, [FLOAT32], shape)


def _block_scales(scales: Any, name: str, cache: KvCache, dim: int) -> Strided:
    shape = cache.page_count, cache.page_size, cache.heads, dim // NVFP4_BLOCK
    if scales is None:
        raise TypeError(f"for an nvfp4 cache, {name} must be {FLOAT8} of shape {shape}, got None")
    found = checked(scales, name, cache.keys.place, [FLOAT8, UINT8], shape)
    if found.strides[3] != 1 and shape[3] > 1:
        raise ValueError(f"{name} must have an adjacent last axis, got strides {found.strides}")
    return found


def _with(
    cache: KvCache, dtype: DType, names: tuple[str, str], scales: Pair, written: bool
) -> KvCache:
    if cache.classic:
        raise ValueError(f"with a {names[0]} for each token, k_pages must have four axes, not five")
    if written:
        arrays = dict(zip(names[: 2 - cache.latent], scales, strict=False))
        for name, array in arrays.items():
            check_writable(array, name, paged=True)
        check_apart(arrays, {"k_pages": cache.keys, "v_pages": cache.values})
    return KvCache(cache.keys, cache.values, dtype, cache.latent, scales)


def with_slot_scales(cache: KvCache, scales: Pair, blocks: Pair, *, written: bool) -> KvCache:
    """The cache with those among a call's `scales` and block scales that are stored by slot."""
    if cache.dtype == NVFP4:
        keys = _block_scales(blocks[0], BLOCK_NAMES[0], cache, cache.head_dim)
        values = _block_scales(blocks[1], BLOCK_NAMES[1], cache, cache.value_dim)
        return _with(cache, NVFP4, BLOCK_NAMES, (keys, values), written)
    if blocks[0] is not None or blocks[1] is not None:
        raise ValueError(
            f'{BLOCK_NAMES[blocks[0] is None]} is for kv_dtype="nvfp4", but this cache is '
            f"{name_of(cache.dtype)}"
        )
    by_token = cache.dtype == INT8 or (
        cache.dtype == FLOAT8
        and any(
            _is_array(x) and view(x, n).ndim > 1 for x, n in zip(scales, TOKEN_NAMES, strict=True)
        )
    )
    if not by_token:
        return cache
    keys = _token_scales(scales[0], "k_scale", cache)
    if cache.latent and scales[1] is not None:
        raise ValueError("with v_pages=None the values have the keys' scales: give no v_scale")
    values = keys if cache.latent else _token_scales(scales[1], "v_scale", cache)
    dtype = INT8 if cache.dtype == INT8 else SCALED_FLOAT8
    return _with(cache, dtype, TOKEN_NAMES, (keys, values), written)
