"""Decode: `DecodeAttention`, which is planned once a step, and the `decode` function."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from stepgraph.graphs.attention.arguments import (
    check_fits,
    checked_call,
    checked_paged,
    checked_queries,
    checked_workspace,
    geometry_of,
    own_workspace,
)
from stepgraph.graphs.attention.planned import PlannedAttention
from stepgraph.graphs.attention.step import (
    Step,
    check_counts,
    check_limits,
    check_rows,
    checked_step,
)
from stepgraph.kernels.attention.call import LayerCall
from stepgraph.kernels.attention.geometry import Geometry, make_geometry
from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES, KvLayout
from stepgraph.kernels.attention.kv_format import get_kv_dtype
from stepgraph.kernels.attention.options import Options
from stepgraph.kernels.common.user_score import Score
from stepgraph.kernels.decode.launch import decode_launches, merge_template, split_template
from stepgraph.kernels.decode.plan import PLAN, DecodeState
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.kernels.mixed.launch import mixed_templates
from stepgraph.kernels.mixed.padded import padded_launches, padded_limits, second_decode_plan
from stepgraph.kernels.mixed.plan import MixedLimits, PaddedState, streamed_queries
from stepgraph.runtime.arrays.checks import check_apart, checked
from stepgraph.runtime.arrays.copy import copy_template, fill_launch
from stepgraph.runtime.arrays.dtypes import UINT8
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Properties, get_device
from stepgraph.runtime.cuda.nvtx import ranged
from stepgraph.runtime.eager import run_function
from stepgraph.runtime.jit.template import Template, load
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.operation import Context, with_made


class Decode(NamedTuple):
    """The operation. Its `plan` is an object's state, or a step to plan in scratch memory."""

    geometry: Geometry
    call: LayerCall
    plan: DecodeState | PaddedState | Step
    workspace: Strided | None
    return_lse: bool = False

    @property
    def arrays(self) -> Sequence[Any]:
        return (*self.call.arrays, *self.plan) if isinstance(self.plan, Step) else self.call.arrays

    @property
    def results(self) -> Sequence[Strided | None]:
        given = self.workspace if isinstance(self.plan, Step) else None
        return self.call.options.out, self.call.options.lse, given

    def prepare(self, context: Context) -> list[Launch]:
        state, workspace, planning = self.plan, self.workspace, list[Launch]()
        if isinstance(state, Step):
            state, planning = self._plan_in_scratch(context, state)
        elif isinstance(state, PaddedState) and not self._suits_tiles():
            state, *planning = second_decode_plan(state)
        call = self.call.with_results(context, self.return_lse)
        if workspace is None:
            size = _workspace_bytes(self.geometry, call.q.place.properties)
            workspace = context.scratch((size,), UINT8)
        if isinstance(state, PaddedState):
            return [*planning, *padded_launches(state, workspace, call)]
        previous = planning[0] if planning else context.predecessor()
        return [*planning, *decode_launches(state, workspace, call, previous)]

    def _suits_tiles(self) -> bool:
        """The prefill kernel reads other layouts slowly, but it alone reads some formats."""
        aligned = self.call.layout(CHUNK_BYTES) is KvLayout.CONTIGUOUS
        return aligned or not streamed_queries(self.geometry)

    def _plan_in_scratch(
        self, context: Context, step: Step
    ) -> tuple[DecodeState | PaddedState, list[Launch]]:
        """A plan writes all of the state that it reads, but for the posts of shared prefixes."""
        properties = self.call.q.place.properties
        limits = padded_limits(self.geometry, properties) if self._suits_tiles() else None
        state = _new_state(
            self.geometry, limits, properties, lambda n: context.scratch((n,), UINT8)
        )
        posts = state.sections.get("posts")
        cleared = [] if posts is None else [fill_launch(posts, 0)]
        return state, [*cleared, state.launch(*step.on_device(context.upload, state))]


def _new_state(
    geometry: Geometry,
    limits: MixedLimits | None,
    properties: Properties,
    allocate: Callable[[int], Strided],
) -> DecodeState | PaddedState:
    if limits is not None:
        return PaddedState(limits, allocate(limits.size), causal=True)
    schedule = make_schedule(geometry, properties)
    return DecodeState(schedule, allocate(DecodeState.size(schedule)))


def _workspace_bytes(geometry: Geometry, properties: Properties) -> int:
    return (
        padded_limits(geometry, properties) or make_schedule(geometry, properties)
    ).workspace_bytes


def workspace_size(*, device: object = "cuda", **shape: Any) -> int:
    """The `workspace_bytes` of a `DecodeAttention` made with the same keywords."""
    return _workspace_bytes(make_geometry(**shape), get_device(device).properties)


def step_templates(geometry: Geometry, properties: Properties) -> list[Template]:
    """The kernels that a `DecodeAttention` loads when it is made."""
    if limits := padded_limits(geometry, properties):
        return [*mixed_templates(limits, properties), copy_template(16)]
    schedule = make_schedule(geometry, properties)
    attend = [split_template(schedule), merge_template(geometry.dtype, schedule.max_parts)]
    return [*attend, PLAN, copy_template(16)]


class DecodeAttention(PlannedAttention):
    """Paged decode attention for one kind of layer, on one stream at a time.

    It holds one window, table and plan, which all of a step's layers share. One recording of it
    serves every batch up to `max_batch` and every length up to `max_length`.
    """

    _state: DecodeState | PaddedState
    workspace_size = staticmethod(workspace_size)

    def __init__(
        self,
        *,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        page_size: int,
        max_batch: int,
        max_length: int,
        dtype: Any = "bfloat16",
        device: object = "cuda",
        value_dim: int | None = None,
        kv_dtype: Any = None,
        window: int | None = None,
        query_tokens: int = 1,
        partition_tokens: int | None = None,
        batch_invariant: bool = False,
        share_prefixes: bool = False,
        workspace: Any = None,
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
            query_tokens=query_tokens,
            partition_tokens=partition_tokens,
            batch_invariant=batch_invariant,
            share_prefixes=share_prefixes,
        )
        place = get_device(device)
        properties = place.properties
        self.workspace_bytes = _workspace_bytes(geometry, properties)
        self._workspace = own_workspace(workspace, self.workspace_bytes, place)
        load(step_templates(geometry, properties), place)
        limits = padded_limits(geometry, properties)
        state = _new_state(
            geometry, limits, properties, lambda n: Strided.allocate(place, (n,), UINT8)
        )
        super().__init__(state, self._workspace)

    @ranged("update")
    def update(
        self,
        lengths: Any,
        block_table: Any = None,
        query_counts: Any = None,
        *,
        stream: object = None,
    ) -> None:
        """Takes a snapshot of the step's arguments, in stream order, and plans it.

        `lengths` count the new tokens. Rows not given are empty. With no table the last one stays.
        Host arrays may be reused as soon as this returns.
        """
        self._check_open()
        arrays = lengths, block_table, query_counts
        plain = query_counts is None or type(lengths) is not np.ndarray
        if plain and self._update_if_plain(*arrays, stream):
            return
        step = checked_step(self._device, *arrays)
        check_counts(step, self._geometry)
        self._update(step, arrays, stream)

    @ranged("attention")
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
        tree_mask: Any = None,
        score: Score | None = None,
        score_data: Any = None,
        stream: object = None,
    ) -> Any:
        """Attends for one layer, storing `new_k` and `new_v` in the pages. Returns `out`."""
        # In the order of `Options`, which a cached call has no need to build.
        values = (q, k_pages, v_pages, out, lse, scale, sinks, soft_cap, alibi_slopes,
                  new_k, new_v, k_scale, v_scale, k_block_scales, v_block_scales,
                  tree_mask, score, score_data)  # fmt: skip
        return self._attend(values, out, stream)

    def _checked(self, q: Any, k_pages: Any, v_pages: Any, *given: Any) -> Decode:
        options = Options(*given)
        geometry, state = self._geometry, self._state
        queries = checked(q, "q", self._device, [geometry.dtype])
        tokens, head = geometry.query_tokens, (geometry.query_heads, geometry.head_dim)
        shapes = [(tokens, *head)] if tokens > 1 else [head, (1, *head)]
        if queries.shape[1:] not in shapes:
            wanted = ", ".join(map(str, shapes[0]))
            raise ValueError(f"q must have shape (batch, {wanted}), got {queries.shape}")
        if (rows := queries.shape[0]) > geometry.max_batch:
            raise ValueError(f"q has {rows} rows, but max_batch is {geometry.max_batch}")
        cache = checked_paged(
            queries, k_pages, v_pages, geometry.kv_dtype, options, geometry.value_dim
        )
        check_fits(cache, geometry)
        call = checked_call(queries, cache, options, padded=True)
        return Decode(geometry, call, state, self._workspace)


def checked_decode(
    q: Any,
    k_pages: Any,
    v_pages: Any,
    block_table: Any,
    lengths: Any,
    query_counts: Any,
    window: int | None,
    kv_dtype: Any,
    partition_tokens: int | None,
    batch_invariant: bool,
    share_prefixes: bool,
    value_dim: int | None,
    workspace: Any,
    return_lse: bool,
    *given: Any,
) -> Decode:
    options = Options(*given)
    queries = checked_queries(q, "[batch, (query_tokens,) query_heads, head_dim]")
    device, rows = queries.place, queries.shape[0]
    stored = None if kv_dtype is None else get_kv_dtype(kv_dtype, queries.dtype)
    cache = checked_paged(queries, k_pages, v_pages, stored, options, value_dim)
    step = checked_step(device, lengths, block_table, query_counts)
    geometry = geometry_of(
        queries,
        cache,
        step,
        rows,
        window=window,
        query_tokens=queries.shape[1] if queries.ndim == 4 else 1,
        partition_tokens=partition_tokens,
        batch_invariant=batch_invariant,
        share_prefixes=share_prefixes,
    )
    call = checked_call(queries, cache, options, padded=True)
    assert step.table is not None
    check_counts(step, geometry)
    check_limits(step, geometry, step.table.shape)
    if not isinstance(step.queries, Strided):
        counts = geometry.query_tokens if step.queries is None else step.queries
        check_rows(step, geometry, counts, rows, cache.page_count)
    size = _workspace_bytes(geometry, device.properties)
    if workspace is not None:
        workspace = checked_workspace(workspace, size, device)
        check_apart({"workspace": workspace}, call.by_name)
    return Decode(geometry, call, step, workspace, bool(return_lse))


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
    k_block_scales: Any = None,
    v_block_scales: Any = None,
    tree_mask: Any = None,
    score: Score | None = None,
    score_data: Any = None,
    window: int | None = None,
    kv_dtype: Any = None,
    partition_tokens: int | None = None,
    batch_invariant: bool = False,
    share_prefixes: bool = False,
    value_dim: int | None = None,
    workspace: Any = None,
    stream: object = None,
) -> Any:
    """`DecodeAttention`'s `update` and call in one. Returns `out`, or `(out, lse)`.

    Bad lengths and page ids raise if they are on the host. On the device they give NaN rows.
    """
    options = Options(out, lse, scale, sinks, soft_cap, alibi_slopes, new_k, new_v,
                      k_scale, v_scale, k_block_scales, v_block_scales, tree_mask,
                      score, score_data)  # fmt: skip
    step = q, k_pages, v_pages, block_table, lengths, query_counts
    modes = partition_tokens, batch_invariant, share_prefixes
    others = window, kv_dtype, *modes, value_dim, workspace, return_lse
    made = run_function(checked_decode, (*step, *others, *options), stream)
    return with_made((out, lse), made) if return_lse else with_made([out], made)[0]
