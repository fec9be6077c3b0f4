"""`append` and `copy_slots`: writes to the cache by slot, which is page * page_size + offset."""

import functools
from typing import Any

import numpy as np

from stepgraph.graphs.checks import Indices, checked_cache, checked_indices, on_device
from stepgraph.kernels.attention.kv_cache import KvCache
from stepgraph.kernels.attention.kv_format import KV_FORMATS, find_kv_dtype
from stepgraph.kernels.attention.options import check_new_tokens, checked_scales
from stepgraph.kernels.formats.checks import BLOCK_NAMES, TOKEN_NAMES, with_slot_scales
from stepgraph.kernels.ops.launch import slots_launch
from stepgraph.runtime.arrays.checks import checked
from stepgraph.runtime.arrays.dtypes import FLOAT8, FLOAT32, NVFP4, UINT8, DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.arrays.views import view
from stepgraph.runtime.queue import Queue, library_of


def _checked_cache(k_pages: Any, v_pages: Any, kv_dtype: Any, finds_latent: bool) -> KvCache:
    dtype = None if kv_dtype is None else find_kv_dtype(kv_dtype, "kv_dtype")
    cache = checked_cache(k_pages, v_pages, None, dtype, written=True, finds_latent=finds_latent)
    if cache.dtype not in KV_FORMATS:
        raise TypeError(
            f"k_pages must be bfloat16, float16, float32, FP8, int8, or uint8 with "
            f'kv_dtype="{FLOAT8}", got {cache.dtype}'
        )
    return cache


def _checked_slots(slots: Any, name: str, cache: KvCache) -> Indices:
    found = checked_indices(slots, name, cache.keys.place)
    count = cache.page_count * cache.page_size
    if isinstance(found, np.ndarray) and found.size and int(found.max()) >= count:
        raise ValueError(f"{name} holds {found.max()}, but the cache has {count} slots")
    return found


def _check_distinct(slots: Indices, name: str, partners: Indices | None = None) -> None:
    """Two tokens for one slot could leave it one's key and the other's value."""
    if not isinstance(slots, np.ndarray) or isinstance(partners, Strided):
        return
    written = np.sort(slots[(slots >= 0) & (partners is None or partners >= 0)])
    if len(twice := written[1:][written[1:] == written[:-1]]):
        raise ValueError(f"{name} holds {twice[0]} more than once")


def append(
    k_pages: Any,
    v_pages: Any,
    new_k: Any,
    new_v: Any,
    slots: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    k_block_scales: Any = None,
    v_block_scales: Any = None,
    kv_dtype: Any = None,
    stream: object = None,
) -> None:
    """Stores tokens, [tokens, kv_heads, dim], in distinct `slots`. A negative slot is skipped.

    A slot past the cache raises if it is on the host, and is skipped if it is on the device. For
    latent values, `v_pages` and `new_v` are None.
    """
    cache = _checked_cache(k_pages, v_pages, kv_dtype, new_v is None)
    check_new_tokens(new_k, new_v, cache)
    dtypes = KV_FORMATS[cache.dtype].queries
    blocks = k_block_scales, v_block_scales
    cache = with_slot_scales(cache, (k_scale, v_scale), blocks, written=True)
    device = cache.keys.place
    where = _checked_slots(slots, "slots", cache)
    _check_distinct(where, "slots")
    tokens = where.shape[0], cache.heads
    keys = checked(new_k, "new_k", device, dtypes, (*tokens, cache.head_dim))
    rows = [keys]
    if not cache.latent:
        rows.append(checked(new_v, "new_v", device, [keys.dtype], (*tokens, cache.value_dim)))
    scales = checked_scales(k_scale, v_scale, cache)
    with Queue(device, stream, library_of((keys, cache.keys, where))) as queue:
        writes = on_device(queue.upload, where, "slots")
        queue.submit(slots_launch(cache, rows, writes, scales=scales))


def _checked_layers(k_pages: Any, v_pages: Any, scales: dict[str, Any]) -> list[KvCache]:
    """The distinct caches among one layer's pages, lists of them, or arrays of stacked layers.

    A layer's `scales`, by name, are a further cache.
    """
    listed = isinstance(k_pages, list | tuple)
    if v_pages is not None and listed != isinstance(v_pages, list | tuple):
        raise TypeError("k_pages and v_pages must both be arrays, or both be lists of layers")
    last = ("k_pages", k_pages) if v_pages is None else ("v_pages", v_pages)
    if not listed and view(last[1], last[0]).ndim != 5:
        return _checked_layer(k_pages, v_pages, scales)
    if v_pages is None:
        v_pages = [None] * len(k_pages)
    if len(k_pages) != len(v_pages) or not len(v_pages):
        raise ValueError(
            "k_pages and v_pages must have the same number of layers, at least 1, "
            f"got {len(k_pages)} and {len(v_pages)}"
        )
    for name, layers in scales.items():
        count = (
            len(layers)
            if isinstance(layers, list | tuple)
            else (0, *view(layers, name).shape)[:2][-1]
        )
        if count != len(v_pages):
            raise ValueError(f"{name} must have {len(v_pages)} layers, as k_pages has, got {count}")
    caches: list[KvCache] = []
    for layer in range(len(v_pages)):
        try:
            own = {name: layers[layer] for name, layers in scales.items()}
            caches += _checked_layer(k_pages[layer], v_pages[layer], own)
        except (TypeError, ValueError) as error:
            raise type(error)(f"layer {layer}: {error}") from None
        first, cache = caches[0], caches[-1]
        if (cache.keys.place, cache.page_size) != (first.keys.place, first.page_size):
            raise ValueError(
                f"k_pages[{layer}] has pages of {cache.page_size} on {cache.keys.place}, but "
                f"k_pages[0] has pages of {first.page_size} on {first.keys.place}"
            )
    # Layers may share a cache, in which a second copy would read what the first one wrote.
    return list({(x.keys.pointer, x.values.pointer): x for x in caches}.values())


def _checked_layer(k_pages: Any, v_pages: Any, scales: dict[str, Any]) -> list[KvCache]:
    """Its pages, and any scales as pages of their own. All bytes are moved as E4M3."""
    tokens, blocks = ((scales.get(k), scales.get(v)) for k, v in (TOKEN_NAMES, BLOCK_NAMES))
    kv_dtype = None
    if view(k_pages, "k_pages").dtype == UINT8:
        kv_dtype = NVFP4 if scales.keys() & BLOCK_NAMES else FLOAT8
    cache = _checked_cache(k_pages, v_pages, kv_dtype, True)
    cache = with_slot_scales(cache, tokens, blocks, written=True)
    if scales.keys() & TOKEN_NAMES and (cache.dtype == NVFP4 or not cache.scales):
        raise ValueError("copy_slots takes k_scale and v_scale only if they are for each token")
    moved = FLOAT8 if cache.dtype.itemsize == 1 else cache.dtype
    caches = [KvCache(cache.keys, cache.values, moved, cache.latent)]
    if cache.scales:
        keys, values = map(_with_four_axes, cache.scales)
        caches.append(
            KvCache(keys, values, FLOAT8 if cache.dtype == NVFP4 else FLOAT32, cache.latent)
        )
    return caches


def _with_four_axes(scales: Strided) -> Strided:
    shaped = Strided.of(scales)
    shaped.shape = (*scales.shape, 1)[:4]
    shaped.strides = (*scales.strides[:3], scales.dtype.itemsize)
    return shaped


def copy_slots(
    k_pages: Any,
    v_pages: Any,
    source: Any,
    destination: Any,
    *,
    k_scale: Any = None,
    v_scale: Any = None,
    k_block_scales: Any = None,
    v_block_scales: Any = None,
    stream: object = None,
) -> None:
    """Copies slots of `source` to the distinct ones of `destination`, reading all first.

    The pages are one layer's, or all layers' in lists or along a first axis. A pair with a negative
    slot is skipped. Slots past the cache are treated as in `append`. Scales for each token
    or block, given like the pages, move with them.
    """
    given = zip(
        TOKEN_NAMES + BLOCK_NAMES, (k_scale, v_scale, k_block_scales, v_block_scales), strict=True
    )
    caches = _checked_layers(k_pages, v_pages, {name: x for name, x in given if x is not None})
    smallest = min(caches, key=lambda cache: cache.page_count)
    origins = _checked_slots(source, "source", smallest)
    targets = _checked_slots(destination, "destination", smallest)
    if origins.shape != targets.shape:
        raise ValueError(
            f"destination must have the shape of source, {origins.shape}, got {targets.shape}"
        )
    _check_distinct(targets, "destination", origins)
    if not origins.size:
        return
    with Queue(smallest.keys.place, stream, library_of((caches[0].keys, origins))) as queue:
        reads = on_device(queue.upload, origins, "source")
        writes = on_device(queue.upload, targets, "destination")

        @functools.cache  # layers take their turns on one stream, so those alike share it
        def staging(heads: int, dims: tuple[int, ...], dtype: DType) -> list[Strided]:
            return [queue.scratch((reads.size, heads, dim), dtype) for dim in dims]

        for cache in caches:
            rows = staging(
                cache.heads, (cache.head_dim, cache.value_dim)[: 2 - cache.latent], cache.dtype
            )
            queue.submit(
                slots_launch(cache, rows, reads, partners=writes, gather=True),
                slots_launch(cache, rows, writes, partners=reads),
            )
