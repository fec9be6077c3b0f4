"""Sparse attention as launches: plan.cu, the prefill kernel, and the merge if lists are split."""

import ctypes
import functools
from dataclasses import dataclass

from stepgraph.kernels.attention.call import LayerCall
from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.kernels.attention.step import PLAN_THREADS, section_bytes
from stepgraph.kernels.common.operands import KERNELS, KINDS, VectorView
from stepgraph.kernels.decode.launch import merge_launch, partials_in, tile_merge_template
from stepgraph.kernels.decode.plan import Plan, merge_sections
from stepgraph.kernels.mixed.costs import MAX_PARTS, costs_of
from stepgraph.kernels.mixed.plan import Split
from stepgraph.kernels.prefill.cpu import Span
from stepgraph.kernels.prefill.launch import attend_launch, call_template, forward_limits
from stepgraph.kernels.prefill.plan import Limits, PrefillPlan, PrefillState
from stepgraph.kernels.prefill.problem import PrefillCall
from stepgraph.kernels.sparse import cpu
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind, bind_first
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template, load
from stepgraph.runtime.launch import Cost, Launch

_FILE = KERNELS / "sparse/plan.cu"
_Arguments = read_struct(_FILE, "SparsePlanArguments")
SPARSE_PLAN = Template(_FILE, "plan_sparse", _Arguments, cpu.plan, {"kThreads": PLAN_THREADS})
_MIN_PART_KEYS = 128


@dataclass(frozen=True)
class SparseLimits(Limits):
    """The geometry has a row for each list, whose pages are single slots."""

    parts: int = 1  # of each list

    @property
    def tiles(self) -> int:
        return ceil_div(self.geometry.group, self.tile_queries)

    @property
    def slots(self) -> int:
        return self.max_tokens * self.parts if self.parts > 1 else 0

    @property
    def sections(self) -> dict[str, int]:
        own = merge_sections(self.slots) | {"splits": self.max_tokens * ctypes.sizeof(Split)}
        return section_bytes(self.geometry, **own) | super().sections


@functools.lru_cache(maxsize=1024)
def sparse_limits(geometry: Geometry, tokens: int, properties: Properties) -> SparseLimits:
    """With the number of parts that would take least time if every list were full."""
    whole = SparseLimits(
        geometry, tokens, forward_limits(geometry, tokens, properties).tile_queries
    )
    costs, top = costs_of(whole, properties), geometry.max_length

    def time(parts: int) -> float:
        rounds = ceil_div(tokens * geometry.kv_heads * whole.tiles * parts, costs.sms)
        merge = tokens * parts * costs.partial if parts > 1 else 0
        return float(rounds * (top / parts * costs.tile_key + costs.item) + merge)

    most = min(top // _MIN_PART_KEYS, MAX_PARTS) if properties.capability else 1
    parts = min((1 << n for n in range(max(most, 1).bit_length())), key=time)
    return SparseLimits(geometry, tokens, whole.tile_queries, parts=parts)


def _plan_launch(
    state: PrefillState, limits: SparseLimits, layer: LayerCall, slots: Strided
) -> Launch:
    args = bind(
        _Arguments,
        plan=state.plan,
        tasks=state.sections["tasks"],
        task_count=state.sections["task_count"],
        slots=bind_first(VectorView, slots, slots.strides[-1], KINDS.index(slots.dtype)),
        token_stride=slots.strides[0],
        list_stride=slots.strides[-2],
        slot_count=layer.cache.page_count * layer.cache.page_size,
        top=slots.shape[-1],
        lists=limits.geometry.max_batch // limits.max_tokens,
        tiles=limits.tiles,
        parts=limits.parts,
    )
    cost = Cost(slots.nbytes + 4 * slots.size)
    return Launch(
        SPARSE_PLAN, slots.place, (limits.max_tokens, 1), PLAN_THREADS, args, cost=lambda: cost
    )


def _cost(call: PrefillCall) -> Cost:
    q, cache, _ = call.layer
    rows, columns = call.state.geometry.max_batch, cache.head_dim + cache.value_dim
    keys = (
        sum(each.length for each in call.state.download("spans", Span)[:rows]) * call.tokens // rows
    )
    moved = keys * cache.token_bytes + q.nbytes // cache.head_dim * columns
    return Cost(moved, 2 * keys * q.shape[1] * columns)


def sparse_launches(
    limits: SparseLimits, layer: LayerCall, slots: Strided, memory: Strided, workspace: Strided
) -> list[Launch]:
    """`memory` is for the plan. `slots` is [tokens, top], or [tokens, KV heads, top]."""
    geometry, state = limits.geometry, PrefillState(limits, memory)
    if geometry.max_batch > limits.max_tokens:
        state.plan = state.bound_plan(PrefillPlan, head_rows=limits.max_tokens)
    call = PrefillCall(state, layer, causal=True, paged=False)
    partials = partials_in(workspace, limits.slots, geometry)
    attend, merge = call_template(call, listed=True), tile_merge_template(geometry.dtype)
    load([SPARSE_PLAN, attend, *[merge] * (limits.parts > 1)], memory.place)
    launches = [
        _plan_launch(state, limits, layer, slots),
        attend_launch(call, attend, partials, lambda: _cost(call), early=True),
    ]
    if limits.parts == 1:
        return launches
    # With no rows of its own, the merge fills none.
    own = {"plan": state.bound_plan(Plan, max_batch=0), "partials": partials, "batch": call.tokens}
    cost = Cost(limits.slots * geometry.partial_bytes)
    return [
        *launches,
        merge_launch(merge, layer, call.problem() | own, lambda: cost, tasks=limits.slots),
    ]
