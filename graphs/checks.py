"""Checks of a user's KV cache and indices. An error names the argument."""

from collections.abc import Callable
from typing import Any

import numpy as np

from stepgraph.kernels.attention.kv_cache import (
    CHUNK_BYTES,
    DS_MLA_BYTES,
    DS_MLA_NARROW,
    KvCache,
    KvLayout,
)
from stepgraph.kernels.attention.kv_format import KV_FORMATS, check_head_sizes, name_of
from stepgraph.kernels.common.operands import INDEX_DTYPES, MAX_INT
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.arrays.checks import checked, either
from stepgraph.runtime.arrays.dtypes import DS_MLA, INT64, NVFP4, DType, HostArray
from stepgraph.runtime.arrays.strided import Strided, check_writable, is_same, numpy_view
from stepgraph.runtime.arrays.views import view
from stepgraph.runtime.bindings import named_of
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.queue import active
from stepgraph.runtime.scalars import checked_integer

Indices = Strided | HostArray  # on the device, or on the host, where they can be checked at once
Upload = Callable[[HostArray, str], Strided]


def first_columns(array: Strided, count: int) -> Strided:
    (columns := Strided.of(array)).shape = *array.shape[:-1], count
    return columns


def _are_first_columns(values: Strided, keys: Strided) -> bool:
    """Now, and in any replay: arrays under two names may be moved apart."""
    if not keys.ndim == values.ndim == 4 or values.shape[3] > keys.shape[3]:
        return False
    one, other = (getattr(named_of(each), "name", "") for each in (keys, values))
    return one == other and is_same(values, first_columns(keys, values.shape[3]))


def latent_values(keys: Strided, value_dim: Any, name: str) -> Strided:
    """By default they are all the columns."""
    if keys.ndim != 4:
        raise ValueError(f"without values, {name} must have four axes, got shape {keys.shape}")
    if value_dim is None:
        return keys
    return first_columns(keys, checked_integer(value_dim, "value_dim", most=keys.shape[3]))


def _check_records(cache: KvCache) -> None:
    keys, name = cache.keys, name_of(cache.dtype)
    if not cache.latent:
        raise ValueError(f'with kv_dtype="{name}", v_pages must be None')
    if keys.shape[3] != DS_MLA_BYTES or cache.layout is not KvLayout.CONTIGUOUS:
        raise ValueError(
            f'with kv_dtype="{name}", k_pages must end in an axis of {DS_MLA_BYTES} adjacent '
            f"bytes, aligned to {CHUNK_BYTES}, got shape {keys.shape} and strides {keys.strides}"
        )


def checked_cache(
    k_pages: Any,
    v_pages: Any,
    device: Device | None,
    kv_dtype: DType | None,
    *,
    written: bool,
    value_dim: Any = None,
    finds_latent: bool = False,
) -> KvCache:
    """Without a device or a dtype, those of `k_pages`.

    With no `v_pages` the values are latent, `value_dim` wide. If it `finds_latent`, so are values
    that are a view of the keys' first columns.
    """
    keys = view(k_pages, "k_pages", device)
    dtype = keys.dtype if kv_dtype is None else kv_dtype
    dtypes = KV_FORMATS[dtype].pages if dtype in KV_FORMATS else (dtype,)
    keys = checked(keys, "k_pages", keys.place, dtypes)
    if v_pages is None:
        if value_dim is None and dtype == DS_MLA and keys.shape[3:] == (DS_MLA_BYTES,):
            value_dim = DS_MLA_NARROW
        values, latent = latent_values(keys, value_dim, "k_pages"), True
    else:
        values = checked(v_pages, "v_pages", keys.place, dtypes)
        latent = finds_latent and _are_first_columns(values, keys)
    per_chunk = CHUNK_BYTES // dtype.itemsize
    if keys.ndim == 4:
        matching, form = values.shape[:3] == keys.shape[:3], "[pages, page_size, kv_heads, dim]"
    elif keys.ndim == 5 and keys.shape[4] == per_chunk:
        matching = values.shape[:2] + values.shape[3:] == keys.shape[:2] + keys.shape[3:4]
        form = "[pages, kv_heads, dim, page_size]"
    else:
        raise ValueError(
            "k_pages must have shape [pages, page_size, kv_heads, dim], or vLLM's classic "
            f"[pages, kv_heads, dim / {per_chunk}, page_size, {per_chunk}], got {keys.shape}"
        )
    if values.ndim != 4 or not matching:
        raise ValueError(
            f"v_pages must have shape {form} to match k_pages {keys.shape}, got {values.shape}"
        )
    if written:
        check_writable(keys, "k_pages", paged=True)
        check_writable(values, "v_pages", paged=True)
    cache = KvCache(keys, values, dtype, latent)
    if dtype == DS_MLA:
        _check_records(cache)
    elif dtype == NVFP4:
        if latent or cache.classic:
            raise ValueError(
                'with kv_dtype="nvfp4", k_pages and v_pages must be two arrays of shape '
                "[pages, page_size, kv_heads, dim / 2]"
            )
        check_head_sizes(dtype, cache.head_dim, cache.value_dim)
    if not (cache.page_size and cache.heads and cache.head_dim and cache.value_dim):
        raise ValueError(f"k_pages {keys.shape} or v_pages {values.shape} has empty pages")
    if cache.page_count > MAX_INT:
        raise ValueError(f"k_pages must have at most {MAX_INT:,} pages, got {keys.shape[0]:,}")
    return cache


def _from_list(values: Any, name: str, axes: int | None) -> HostArray:
    if axes == 2 and all(
        isinstance(row, list | tuple) or getattr(row, "ndim", 0) for row in values
    ):
        rows = [_from_list(row, name, 1) for row in values]
        if any(row.ndim != 1 for row in rows):
            raise ValueError(f"{name} must be a list of lists of integers, but is nested deeper")
        table = np.full((len(rows), max(map(len, rows), default=0)), -1, INT64)
        for padded, row in zip(table, rows, strict=True):
            padded[: len(row)] = row
        return table
    try:
        host = np.array(values, None if len(values) else INT64)
    except ValueError:
        raise ValueError(f"{name} must be a list of integers, or of lists of them") from None
    if host.dtype.kind not in "iu" or host.dtype == np.uint64:
        raise TypeError(f"{name} must hold integers of up to 64 bits, got {host.dtype}")
    return host.astype(INT64, copy=False)


def checked_indices(indices: Any, name: str, device: Device, axes: int | None = 1) -> Indices:
    """Lists and host arrays come back as NumPy arrays. Rows of a list of lists may be ragged.

    The CPU device treats its own Arrays, and any array in a recording, as a GPU treats its own.
    """
    found: Indices
    if type(indices) is np.ndarray and active.recorder is None:
        found = indices
    elif isinstance(indices, list | tuple | range):
        found = _from_list(indices, name, axes)
    else:
        found = view(indices, name)
        if found.place.is_gpu:
            view(found, name, device)
        elif device.is_gpu or not (isinstance(indices, Array) or active.recorder):
            found = numpy_view(found)
    if found.dtype not in INDEX_DTYPES:
        raise TypeError(f"{name} must have dtype {either(INDEX_DTYPES)}, got {found.dtype}")
    if axes is not None and found.ndim != axes:
        form = "[rows]" if axes == 1 else "[rows, columns]"
        raise ValueError(f"{name} must have shape {form}, got {found.shape}")
    return found


def on_device(upload: Upload, indices: Indices, name: str) -> Strided:
    return indices if isinstance(indices, Strided) else upload(indices, name)


def check_range(values: HostArray, name: str, most: int, limit: str) -> None:
    """Every value must be from 0 to `most`, which `limit` explains."""
    # On the per-step path: for a batch's worth, Python's min and max beat NumPy's.
    listed = values.tolist()
    if listed and (max(listed) > most or min(listed) < 0):
        row = next(row for row, value in enumerate(listed) if not 0 <= value <= most)
        raise ValueError(f"{name}[{row}] must be from 0 to {most} ({limit}), got {listed[row]}")
