"""`decode`: plan, split and merge in one call, with state of its own."""

from typing import Any

import numpy as np

from stepgraph.graphs.attention import checked_workspace
from stepgraph.graphs.checks import checked, checked_cache
from stepgraph.graphs.layer import checked_layer, enqueue_layer
from stepgraph.graphs.step import Step, check_limits, checked_step
from stepgraph.kernels.geometry import MAX_LENGTH, Geometry, make_geometry
from stepgraph.kernels.operands import FLOAT_DTYPES
from stepgraph.kernels.plan import StepState
from stepgraph.kernels.schedule import make_schedule
from stepgraph.runtime.array import result_like
from stepgraph.runtime.dtypes import FLOAT32, INT64, UINT8, get_dtype
from stepgraph.runtime.queue import Queue, library_of
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.views import view


def _check_rows(step: Step, geometry: Geometry, batch: int, page_count: int) -> None:
    """What the device would answer with NaN, where the host can see it."""
    lengths, table, counts = step
    if not isinstance(lengths, np.ndarray) or isinstance(counts, Strided):
        return
    queries = geometry.query_tokens if counts is None else counts.astype(INT64)
    ends = np.where(np.greater(queries, 0), lengths.astype(INT64), 0)
    if ends[batch:].any():
        raise ValueError(f"lengths has live rows past the {batch} rows of q")
    if not isinstance(table, np.ndarray):
        return
    rows = min(len(table), len(ends))
    begins = ends - queries + 1 - geometry.window
    firsts = geometry.page_size * np.arange(table.shape[1])
    read = (firsts < ends[:rows, None]) & (firsts + geometry.page_size > begins[:rows, None])
    outside = np.argwhere(read & ((table[:rows] < 0) | (table[:rows] >= page_count)))
    if len(outside):
        row, column = outside[0]
        raise ValueError(
            f"block_table[{row}, {column}] is {table[row, column]}, but the cache has "
            f"{page_count} pages"
        )


def decode(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    block_table: Any,
    lengths: Any,
    *,
    query_counts: Any = None,
    out: Any = None,
    lse: Any = None,
    return_lse: bool = False,
    new_k: Any = None,
    new_v: Any = None,
    scale: float | None = None,
    sinks: Any = None,
    soft_cap: float | None = None,
    alibi_slopes: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    tree_mask: Any = None,
    window: int | None = None,
    kv_dtype: Any = None,
    partition_tokens: int | None = None,
    batch_invariant: bool = False,
    workspace: Any = None,
    stream: object = None,
) -> Any:
    """`DecodeAttention`'s `update` and call in one. Returns `out`, or `(out, lse)`.

    Bad lengths and page ids raise if they are on the host. On the device they give NaN rows.
    """
    device = view(q, "q").place
    queries = checked(q, "q", device, FLOAT_DTYPES)
    if queries.ndim not in (3, 4):
        raise ValueError(
            f"q must have shape [batch, (query_tokens,) query_heads, head_dim], got {queries.shape}"
        )
    stored = None if kv_dtype is None else get_dtype(kv_dtype, "kv_dtype")
    cache = checked_cache(k_pages, v_pages, device, stored, written=False)
    step = checked_step(device, lengths, block_table, query_counts)
    if step.table is None:
        raise TypeError("block_table must be an array or a list, got None")
    geometry = make_geometry(
        query_heads=queries.shape[-2],
        kv_heads=cache.heads,
        head_dim=queries.shape[-1],
        value_dim=cache.value_dim,
        page_size=cache.page_size,
        dtype=queries.dtype,
        kv_dtype=cache.dtype,
        max_batch=max(1, queries.shape[0], step.lengths.shape[0], step.table.shape[0]),
        max_length=min(MAX_LENGTH, max(1, step.table.shape[1] * cache.page_size)),
        window=window,
        query_tokens=queries.shape[1] if queries.ndim == 4 else 1,
        partition_tokens=partition_tokens,
        batch_invariant=batch_invariant,
    )
    layer = checked_layer(
        geometry,
        device,
        queries,
        cache.keys,
        cache.values,
        out=out,
        lse=lse,
        new_k=new_k,
        new_v=new_v,
        scale=scale,
        sinks=sinks,
        soft_cap=soft_cap,
        alibi_slopes=alibi_slopes,
        k_scale=k_scale,
        v_scale=v_scale,
        tree_mask=tree_mask,
    )
    check_limits(step, geometry, step.table.shape)
    _check_rows(step, geometry, queries.shape[0], cache.page_count)
    schedule = make_schedule(geometry, device.properties)
    if workspace is not None:
        workspace = checked_workspace(workspace, schedule.workspace_bytes, device)

    with Queue(device, stream, library_of((*layer.arrays, *step))) as queue:
        # The plan writes all of the state that is read, so it need not start as zeros.
        state = StepState(schedule, queue.scratch((StepState.size(schedule),), UINT8))
        plan = step.launch(queue, state)
        if out is None:
            out = result_like(q, queries, layer.out_shape, queries.dtype, queue)
            layer.out = view(out, "out")
        if return_lse and lse is None:
            lse = result_like(q, queries, queries.shape[:-1], FLOAT32, queue)
            layer.lse = view(lse, "lse")
        if workspace is None:
            workspace = queue.scratch((schedule.workspace_bytes,), UINT8)
        queue.submit(plan)
        enqueue_layer(queue, state, workspace, layer)
    return (out, lse) if return_lse else out
