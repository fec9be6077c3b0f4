"""The checks that every attention call shares: its queries, its KV cache and its overlaps."""

from typing import Any

from stepgraph.graphs.attention.step import Step
from stepgraph.graphs.checks import checked_cache, latent_values
from stepgraph.kernels.attention.call import LayerCall
from stepgraph.kernels.attention.geometry import MAX_LENGTH, Geometry, make_geometry
from stepgraph.kernels.attention.kv_cache import KvCache
from stepgraph.kernels.attention.options import Options, checked_options
from stepgraph.kernels.common.operands import FLOAT_DTYPES
from stepgraph.kernels.formats.checks import with_slot_scales
from stepgraph.runtime.arrays.checks import check_apart, checked
from stepgraph.runtime.arrays.dtypes import UINT8, DType
from stepgraph.runtime.arrays.strided import Strided, is_dense, is_same
from stepgraph.runtime.arrays.views import view
from stepgraph.runtime.cuda.device import Device


def checked_queries(q: Any, wanted: str, axes: tuple[int, ...] = (3, 4)) -> Strided:
    """For the functions that take their geometry from their arrays."""
    queries = checked(q, "q", view(q, "q").place, FLOAT_DTYPES)
    if queries.ndim not in axes:
        raise ValueError(f"q must have shape {wanted}, got {queries.shape}")
    return queries


def geometry_of(q: Strided, cache: KvCache, step: Step, batch: int, **options: Any) -> Geometry:
    if step.table is None:
        raise TypeError("block_table must be an array or a list, got None")
    geometry = make_geometry(
        query_heads=q.shape[-2],
        kv_heads=cache.heads,
        head_dim=q.shape[-1],
        value_dim=cache.value_dim,
        page_size=cache.page_size,
        dtype=q.dtype,
        kv_dtype=cache.dtype,
        max_batch=max(1, batch, step.lengths.shape[0], step.table.shape[0]),
        max_length=min(MAX_LENGTH, max(1, step.table.shape[1] * cache.page_size)),
        **options,
    )
    check_fits(cache, geometry)
    return geometry


def check_fits(cache: KvCache, geometry: Geometry) -> None:
    for size, found, wanted in (
        ("page_size", cache.page_size, geometry.page_size),
        ("kv_heads", cache.heads, geometry.kv_heads),
        ("head_dim", cache.head_dim, geometry.head_dim),
    ):
        if found != wanted:
            raise ValueError(
                f"k_pages {cache.keys.shape} has {size} {found}, but must have {wanted}"
            )


def checked_paged(
    q: Strided,
    k_pages: Any,
    v_pages: Any,
    kv_dtype: DType | None,
    options: Options[Any],
    value_dim: Any = None,
    *,
    backward: bool = False,
) -> KvCache:
    """A view of the keys is latent values, unless it has new tokens or gradients of its own."""
    cache = checked_cache(
        k_pages,
        view(v_pages, "v_pages") if backward else v_pages,
        q.place,
        kv_dtype,
        written=options.new_k is not None,
        value_dim=_value_dim(value_dim, options.out) if v_pages is None else None,
        finds_latent=not backward and options.new_v is None,
    )
    _check_value_dim(value_dim, cache, "v_pages")
    return cache


def _value_dim(given: Any, out: Any) -> Any:
    """Of latent values; None for the keys' own."""
    return given if given is not None or out is None else (None, *view(out, "out").shape)[-1]


def _check_value_dim(given: Any, cache: KvCache, name: str) -> None:
    if given is not None and given != cache.value_dim:
        raise ValueError(
            f"{name} {cache.values.shape} has value_dim {cache.value_dim}, but must have {given}"
        )


def checked_dense(
    q: Any, k: Any, v: Any, window: int | None, value_dim: Any, out: Any
) -> tuple[Geometry, Strided, KvCache]:
    """Unpaged keys and values, as a cache in which each row is one page."""
    device, latent = view(q, "q").place, v is None
    q = checked(q, "q", device, FLOAT_DTYPES)
    k = checked(k, "k", device, [q.dtype])
    if latent:
        v = latent_values(k, _value_dim(value_dim, out), "k")
    else:
        v = checked(v, "v", device, [q.dtype])
    for name, array in ("q", q), ("k", k), ("v", v):
        if array.ndim != 4:
            raise ValueError(f"{name} must be [batch, tokens, heads, dim], got {array.shape}")
    if k.shape[::3] != q.shape[::3]:
        raise ValueError(f"k must have the batch and the head size of q {q.shape}, got {k.shape}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"v must have the batch, tokens and heads of k {k.shape}, got {v.shape}")
    geometry = make_geometry(
        query_heads=q.shape[2],
        kv_heads=k.shape[2],
        head_dim=q.shape[3],
        value_dim=v.shape[3],
        page_size=max(1, k.shape[1]),
        dtype=q.dtype,
        max_batch=max(1, q.shape[0]),
        max_length=max(1, k.shape[1]),
        window=window,
    )
    _check_value_dim(value_dim, cache := KvCache(k, v, q.dtype, latent), "v")
    return geometry, q, cache


def checked_call(
    q: Strided,
    cache: KvCache,
    options: Options[Any],
    *,
    backward: bool = False,
    padded: bool = False,
) -> LayerCall:
    scales = options.k_scale, options.v_scale
    blocks = options.k_block_scales, options.v_block_scales
    cache = with_slot_scales(cache, scales, blocks, written=options.new_k is not None)
    call = LayerCall(q, cache, checked_options(options, q, cache, backward=backward, padded=padded))
    out, lse = call.options.out, call.options.lse
    if not backward and (out is not None or lse is not None):
        # A query is read before its own result is written, so `out` may be `q` itself.
        apart = {"out": None, "lse": None, "q": None if out is not None and is_same(out, q) else q}
        check_apart({"out": out, "lse": lse}, call.by_name | apart)
    return call


def checked_workspace(workspace: Any, size: int, device: Device) -> Strided:
    found = checked(workspace, "workspace", device, [UINT8], written=True)
    if found.nbytes < size:
        raise ValueError(f"workspace must have at least {size} bytes, got {found.nbytes}")
    if found.pointer % 16 or not is_dense(found):
        raise ValueError("workspace must be contiguous and aligned to 16 bytes")
    return found


def own_workspace(given: Any, size: int, device: Device) -> Strided:
    """An attention object's: the caller's, or else a new one."""
    if given is None:
        return Strided.allocate(device, (size,), UINT8)
    return checked_workspace(given, size, device)
