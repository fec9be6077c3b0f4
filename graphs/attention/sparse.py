"""`sparse_attention`: each query attends to the cache slots that are listed for it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stepgraph.graphs.attention.arguments import (
    check_fits,
    checked_call,
    checked_paged,
    checked_queries,
)
from stepgraph.graphs.checks import Indices, checked_indices, on_device
from stepgraph.kernels.attention.call import LayerCall
from stepgraph.kernels.attention.geometry import MAX_BATCH, MAX_LENGTH, Geometry, make_geometry
from stepgraph.kernels.attention.kv_cache import KvCache
from stepgraph.kernels.attention.kv_format import get_kv_dtype
from stepgraph.kernels.attention.options import Options
from stepgraph.kernels.sparse.launch import sparse_launches, sparse_limits
from stepgraph.runtime.arrays.checks import check_apart
from stepgraph.runtime.arrays.dtypes import UINT8
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.eager import run_function
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.operation import Context, with_made

_MAX_SLOTS = 1 << 32


class Sparse(NamedTuple):
    """The operation."""

    geometry: Geometry
    call: LayerCall
    slots: Indices
    return_lse: bool

    @property
    def arrays(self) -> Sequence[Any]:
        return *self.call.arrays, self.slots

    @property
    def results(self) -> Sequence[Strided | None]:
        return self.call.options.out, self.call.options.lse

    def prepare(self, context: Context) -> list[Launch]:
        q, slots = self.call.q, on_device(context.upload, self.slots, "slots")
        call = self.call.with_results(context, self.return_lse)
        if not q.shape[0]:
            return []
        limits = sparse_limits(self.geometry, q.shape[0], q.place.properties)
        sizes = limits.size, limits.slots * self.geometry.partial_bytes
        return sparse_launches(limits, call, slots, *(context.scratch((n,), UINT8) for n in sizes))


def _checked_slots(slots: Any, q: Strided, cache: KvCache) -> Indices:
    found = checked_indices(slots, "slots", q.place, axes=None)
    tokens, count = q.shape[0], cache.page_count * cache.page_size
    if found.shape[:-1] not in [(tokens,), (tokens, 1), (tokens, cache.heads)]:
        raise ValueError(
            f"slots must have shape ({tokens}, top) or ({tokens}, {cache.heads}, top), "
            f"got {found.shape}"
        )
    if math.prod(found.shape[:-1]) > MAX_BATCH or found.size > MAX_LENGTH:
        raise ValueError(
            f"slots must have at most {MAX_BATCH:,} lists and {MAX_LENGTH:,} entries, got shape "
            f"{found.shape}: attend to fewer tokens in a call"
        )
    if count > _MAX_SLOTS:
        raise ValueError(f"k_pages must have at most {_MAX_SLOTS:,} slots, got {count:,}")
    return found


def checked_sparse(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    slots: Any,
    value_dim: Any,
    kv_dtype: Any,
    return_lse: bool,
    *given: Any,
) -> Sparse:
    options = Options(*given)
    queries = checked_queries(q, "[tokens, query_heads, head_dim]", axes=(3,))
    stored = None if kv_dtype is None else get_kv_dtype(kv_dtype, queries.dtype)
    cache = checked_paged(queries, k_pages, v_pages, stored, options, value_dim)
    listed = _checked_slots(slots, queries, cache)
    geometry = make_geometry(
        query_heads=queries.shape[1],
        kv_heads=cache.heads,
        head_dim=queries.shape[2],
        value_dim=cache.value_dim,
        page_size=1,
        dtype=queries.dtype,
        kv_dtype=cache.dtype,
        max_batch=max(1, math.prod(listed.shape[:-1])),
        max_length=max(1, listed.shape[-1]),
    )
    check_fits(cache, replace(geometry, page_size=cache.page_size))
    call = checked_call(queries, cache, options)
    check_apart({"out": call.options.out, "lse": call.options.lse}, {"slots": listed})
    return Sparse(geometry, call, listed, bool(return_lse))


def sparse_attention(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    slots: Any,
    *,
    value_dim: int | None = None,
    scale: float | None = None,
    sinks: Any = None,
    soft_cap: float | None = None,
    kv_dtype: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    k_block_scales: Any = None,
    v_block_scales: Any = None,
    out: Any = None,
    lse: Any = None,
    return_lse: bool = False,
    stream: object = None,
) -> Any:
    """Attention of `q`, [tokens, heads, dim], to `slots`, [tokens, (kv_heads,) top], in any order.

    Negative slots are skipped, and one past the cache gives its query NaN. Returns `out`, or
    `(out, lse)`.
    """
    options = Options(
        out,
        lse,
        scale,
        sinks,
        soft_cap,
        k_scale=k_scale,
        v_scale=v_scale,
        k_block_scales=k_block_scales,
        v_block_scales=v_block_scales,
    )
    values = q, k_pages, v_pages, slots, value_dim, kv_dtype, return_lse, *options
    made = run_function(checked_sparse, values, stream)
    return with_made((out, lse), made) if return_lse else with_made([out], made)[0]
