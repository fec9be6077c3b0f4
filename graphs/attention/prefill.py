"""Prefill: `PrefillAttention`, which is planned once a step, `prefill` and `dense_attention`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from stepgraph.graphs.attention.arguments import (
    check_fits,
    checked_call,
    checked_dense,
    checked_paged,
    checked_queries,
    geometry_of,
    own_workspace,
)
from stepgraph.graphs.attention.planned import PlannedAttention
from stepgraph.graphs.attention.step import (
    Step,
    are_plain_starts,
    check_limits,
    check_rows,
    checked_key_ranges,
    checked_ragged_step,
)
from stepgraph.graphs.checks import Indices, on_device
from stepgraph.kernels.attention.call import LayerCall
from stepgraph.kernels.attention.geometry import Geometry, make_geometry
from stepgraph.kernels.attention.kv_format import get_kv_dtype
from stepgraph.kernels.attention.options import Options
from stepgraph.kernels.common.user_score import Score
from stepgraph.kernels.mixed.launch import mixed_launches, mixed_templates
from stepgraph.kernels.mixed.plan import MixedLimits, MixedState, mixed_limits, whole_limits
from stepgraph.kernels.prefill.plan import PrefillState
from stepgraph.kernels.prefill.problem import PrefillCall, token_count
from stepgraph.kernels.ranges.launch import with_key_ranges
from stepgraph.runtime.arrays.checks import check_apart, checked
from stepgraph.runtime.arrays.copy import copy_template
from stepgraph.runtime.arrays.dtypes import INT64, UINT8
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.arrays.views import is_tensor, view
from stepgraph.runtime.cuda.device import Device, get_device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.cuda.nvtx import ranged
from stepgraph.runtime.eager import run_function
from stepgraph.runtime.jit.template import load
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.operation import Context, Operation, with_made
from stepgraph.runtime.scalars import checked_flag, checked_integer

_SHORT_ROWS = 1024  # under this many keys, no row is worth a merge and a kernel more to compile


class Prefill(NamedTuple):
    """The operation. Its `plan` is an object's state, a step, or None if each row is one page."""

    geometry: Geometry
    call: LayerCall
    causal: bool
    plan: MixedState | Step | None
    return_lse: bool = False
    workspace: Strided | None = None
    key_ranges: Indices | None = None

    @property
    def arrays(self) -> Sequence[Any]:
        step = self.plan if isinstance(self.plan, Step) else ()
        return (*self.call.arrays, *step, self.key_ranges)

    @property
    def results(self) -> Sequence[Strided | None]:
        return self.call.options.out, self.call.options.lse

    def prepare(self, context: Context) -> list[Launch]:
        q, state, workspace, planning = self.call.q, self.plan, self.workspace, []
        if not isinstance(state, MixedState):
            limits = replace(self._limits(), ranges=self.key_ranges is not None)
            # The plan writes all of the state that is read, so it need not start as zeros.
            state = MixedState(limits, context.scratch((limits.size,), UINT8), self.causal)
            planning = self.plan_launches(context, state)
            if limits.merges:
                workspace = context.scratch((limits.workspace_bytes,), UINT8)
        elif q.ndim == 4:
            state = state.even_plan()
            planning = [state.even_launch(q)]
        call = self.call.with_results(context, self.return_lse)
        paged = self.plan is not None
        return [*planning, *mixed_launches(PrefillCall(state, call, self.causal, paged), workspace)]

    def plan_launches(self, context: Context, state: PrefillState) -> list[Launch]:
        if isinstance(self.plan, Step):
            plan = state.launch(*self.plan.on_device(context.upload, state), self.call.q)
        else:
            plan = state.unpaged_launch(self.call.q, self.call.cache.page_size)
        if self.key_ranges is None:
            return [plan]
        return with_key_ranges(plan, on_device(context.upload, self.key_ranges, "key_ranges"))

    def _limits(self) -> MixedLimits:
        """A recording keeps each call's scratch memory, so a function splits for one wave only."""
        q, geometry, paged = self.call.q, self.geometry, self.plan is not None
        tokens, properties = token_count(q), q.place.properties
        whole = whole_limits(geometry, tokens, properties)
        tiles = ceil_div(tokens * geometry.query_heads, whole.tile_queries)
        if geometry.max_length < _SHORT_ROWS or (
            not paged and 2 * tiles > properties.multiprocessors
        ):
            return whole
        streams = paged and q.shape[1:-2] in [(), (1,)]
        return mixed_limits(geometry, tokens, properties, waves=1, streams=streams)


def _check_ragged_or_even(shape: tuple[int, ...], has_starts: bool) -> None:
    if has_starts and len(shape) == 4:
        raise ValueError(f"with query_starts, q must be [tokens, heads, dim], got {shape}")
    if not has_starts and len(shape) == 3:
        raise ValueError(
            f"without query_starts, q must be [batch, tokens, heads, dim], got {shape}"
        )


class PrefillAttention(PlannedAttention):
    """Paged attention for any number of new tokens a row, on one stream at a time.

    One recording serves every mix of up to `max_batch` rows, with up to `max_length` keys each
    and `max_tokens` queries between them.
    """

    _state: MixedState
    _needs_starts = 3  # a q of this many axes

    def __init__(
        self,
        *,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        page_size: int,
        max_batch: int,
        max_length: int,
        max_tokens: int,
        causal: bool = True,
        dtype: Any = "bfloat16",
        device: object = "cuda",
        value_dim: int | None = None,
        kv_dtype: Any = None,
        window: int | None = None,
    ) -> None:
        geometry = make_geometry(
            query_heads=query_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            max_batch=max_batch,
            max_length=max_length,
            dtype=dtype,
            value_dim=value_dim,
            kv_dtype=kv_dtype,
            window=window,
        )
        max_tokens = checked_integer(max_tokens, "max_tokens")
        causal = checked_flag(causal, "causal")
        place = get_device(device)
        make_limits = whole_limits if geometry.max_length < _SHORT_ROWS else mixed_limits
        self._open(MixedState, make_limits(geometry, max_tokens, place.properties), causal, place)

    def _open(
        self,
        kind: type[MixedState],
        limits: MixedLimits,
        causal: bool,
        place: Device,
        workspace: Any = None,
    ) -> None:
        self._workspace = own_workspace(workspace, limits.workspace_bytes, place)
        load([*mixed_templates(limits, place.properties), copy_template(16)], place)
        limits = limits.with_second(limits.sections)  # for an even q
        state = kind(limits, Strided.allocate(place, (limits.size,), UINT8), causal)
        super().__init__(state, self._workspace)
        self._max_tokens, self._causal = limits.max_tokens, causal
        self._refused_axes = 0  # of a q that does not fit the last update

    @ranged("update")
    def update(
        self,
        lengths: Any,
        block_table: Any = None,
        query_starts: Any = None,
        *,
        stream: object = None,
    ) -> None:
        """Takes a snapshot of the step's arguments, in stream order, and plans it.

        `lengths` count the new tokens. A ragged `q` needs `query_starts` in every update.
        """
        self._update_rows(lengths, block_table, query_starts, stream)

    def _update_rows(
        self, lengths: Any, block_table: Any, query_starts: Any, stream: object
    ) -> None:
        self._check_open()
        arrays = lengths, block_table, query_starts
        plain = (
            type(lengths) is not np.ndarray
            or query_starts is None
            or are_plain_starts(query_starts, lengths, self._max_tokens)
        )
        has_rows = plain and self._update_if_plain(*arrays, stream)
        if not has_rows:
            step = checked_ragged_step(self._device, *arrays, self._max_tokens, "max_tokens")
            self._update(step, arrays, stream)
            has_rows = step.lengths.size > 0
        self._state.has_starts = has_starts = query_starts is not None
        self._state.has_ranges = False
        self._refused_axes = (4 if has_starts else self._needs_starts) if has_rows else 0

    @ranged("prefill")
    def __call__(
        self,
        q: Any,
        k_pages: Any,
        v_pages: Any,
        *,
        out: Any = None,
        lse: Any = None,
        new_k: Any = None,
        new_v: Any = None,
        scale: float | None = None,
        sinks: Any = None,
        soft_cap: float | None = None,
        alibi_slopes: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        k_block_scales: Any = None,
        v_block_scales: Any = None,
        score: Score | None = None,
        score_data: Any = None,
        stream: object = None,
    ) -> Any:
        """Stores `new_k` and `new_v` in the pages, then attends for one layer. Returns `out`."""
        # In the order of `Options`, which a cached call has no need to build.
        values = (q, k_pages, v_pages, out, lse, scale, sinks, soft_cap, alibi_slopes,
                  new_k, new_v, k_scale, v_scale, k_block_scales, v_block_scales,
                  None, score, score_data)  # fmt: skip
        return self._call(values, out, stream)

    def _call(self, values: tuple[Any, ...], out: Any, stream: object) -> Any:
        if self._had_tensors and is_tensor(q := values[0]) and q.ndim == self._refused_axes:
            self._had_tensors = False  # so that the general path judges it
        return self._attend(values, out, stream)

    def _check_follows_update(self, operation: Operation) -> None:
        if len(shape := operation.arrays[0].shape) == self._refused_axes:
            _check_ragged_or_even(shape, has_starts=len(shape) == 4)

    def _checked(self, q: Any, k_pages: Any, v_pages: Any, *given: Any) -> Operation:
        options = Options(*given)
        geometry = self._geometry
        queries = checked(q, "q", self._device, [geometry.dtype])
        shape, head = queries.shape, (geometry.query_heads, geometry.head_dim)
        if len(shape) not in (3, 4) or shape[-2:] != head:
            raise ValueError(
                f"q must have shape ((batch,) tokens, {head[0]}, {head[1]}), got {shape}"
            )
        if len(shape) == 4 and shape[0] > geometry.max_batch:
            raise ValueError(f"q has {shape[0]} rows, but max_batch is {geometry.max_batch}")
        if (tokens := token_count(queries)) > self._max_tokens:
            raise ValueError(f"q has {tokens} tokens, but max_tokens is {self._max_tokens}")
        cache = checked_paged(
            queries, k_pages, v_pages, geometry.kv_dtype, options, geometry.value_dim
        )
        check_fits(cache, geometry)
        call = checked_call(queries, cache, options)
        return Prefill(geometry, call, self._causal, self._state, workspace=self._workspace)


def _checked_ranges(given: Any, call: LayerCall, backward: bool) -> Indices | None:
    ranges = checked_key_ranges(given, call.q.place, (*call.q.shape[:-2], 2))
    if isinstance(ranges, Strided) and not backward:
        check_apart({"out": call.options.out, "lse": call.options.lse}, {"key_ranges": ranges})
    return ranges


def checked_prefill(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    block_table: Any,
    lengths: Any,
    starts: Any,
    causal: bool,
    window: int | None,
    key_ranges: Any,
    kv_dtype: Any,
    value_dim: int | None,
    return_lse: bool,
    *given: Any,
    backward: bool = False,
) -> Prefill:
    options = Options(*given)
    causal = checked_flag(causal, "causal")
    queries = checked_queries(q, "[(batch,) tokens, query_heads, head_dim]")
    _check_ragged_or_even(queries.shape, starts is not None)
    device, even, tokens = queries.place, starts is None, token_count(queries)
    stored = None if kv_dtype is None else get_kv_dtype(kv_dtype, queries.dtype)
    cache = checked_paged(queries, k_pages, v_pages, stored, options, value_dim, backward=backward)
    step = checked_ragged_step(device, lengths, block_table, starts, tokens, "the tokens of q")
    batch = queries.shape[0] if even else step.lengths.size
    geometry = geometry_of(queries, cache, step, batch, window=window)
    call = checked_call(queries, cache, options, backward=backward)
    assert step.table is not None
    check_limits(step, geometry, step.table.shape)
    ranges = _checked_ranges(key_ranges, call, backward)
    slopes = call.options.alibi_slopes
    if slopes is not None and slopes.ndim == 2 and slopes.shape[0] != batch:
        raise ValueError(f"alibi_slopes must have the {batch} rows of lengths, got {slopes.shape}")
    if even:
        check_rows(step, geometry, queries.shape[1], batch, cache.page_count, ranges)
    elif isinstance(step.queries, np.ndarray):
        counts = np.diff(step.queries.astype(INT64))
        check_rows(step, geometry, counts, batch, cache.page_count, ranges)
    return Prefill(geometry, call, causal, step, bool(return_lse), key_ranges=ranges)


def checked_dense_attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    window: int | None,
    key_ranges: Any,
    value_dim: int | None,
    return_lse: bool,
    *given: Any,
    backward: bool = False,
) -> Prefill:
    options = Options(*given)
    causal = checked_flag(causal, "causal")
    geometry, queries, cache = checked_dense(
        q, k, view(v, "v") if backward else v, window, value_dim, options.out
    )
    call = checked_call(queries, cache, options, backward=backward)
    ranges = _checked_ranges(key_ranges, call, backward)
    return Prefill(geometry, call, causal, None, bool(return_lse), key_ranges=ranges)


def prefill(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    block_table: Any,
    lengths: Any,
    query_starts: Any = None,
    causal: bool = True,
    *,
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
    k_block_scales: Any = None,
    v_block_scales: Any = None,
    score: Score | None = None,
    score_data: Any = None,
    key_ranges: Any = None,
    window: int | None = None,
    kv_dtype: Any = None,
    value_dim: int | None = None,
    stream: object = None,
) -> Any:
    """`PrefillAttention`'s `update` and call in one. Returns `out`, or `(out, lse)`.

    Bad lengths, starts and page ids raise if they are on the host. On the device they give NaN.
    """
    options = Options(out, lse, scale, sinks, soft_cap, alibi_slopes, new_k, new_v,
                      k_scale, v_scale, k_block_scales, v_block_scales,
                      None, score, score_data)  # fmt: skip
    step = q, k_pages, v_pages, block_table, lengths, query_starts
    made = run_function(
        checked_prefill,
        (*step, causal, window, key_ranges, kv_dtype, value_dim, return_lse, *options),
        stream,
    )
    return with_made((out, lse), made) if return_lse else with_made([out], made)[0]


def dense_attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = True,
    *,
    out: Any = None,
    lse: Any = None,
    return_lse: bool = False,
    scale: float | None = None,
    sinks: Any = None,
    soft_cap: float | None = None,
    alibi_slopes: Any = None,
    score: Score | None = None,
    score_data: Any = None,
    key_ranges: Any = None,
    window: int | None = None,
    value_dim: int | None = None,
    stream: object = None,
) -> Any:
    """Attention over `[batch, tokens, heads, dim]` arrays with any strides.

    The queries are the last tokens of their row. Returns `out`, or `(out, lse)`.
    """
    options = Options(
        out, lse, scale, sinks, soft_cap, alibi_slopes, score=score, score_data=score_data
    )
    made = run_function(
        checked_dense_attention,
        (q, k, v, causal, window, key_ranges, value_dim, return_lse, *options),
        stream,
    )
    return with_made((out, lse), made) if return_lse else with_made([out], made)[0]
