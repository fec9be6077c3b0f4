"""One layer's decode attention as two launches: split.cu, then merge.cu."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from stepgraph.kernels.cache import Cache, Layout
from stepgraph.kernels.operands import (
    FOLDER,
    TYPE_NAMES,
    Pages,
    PerHead,
    Rows,
    Values,
    in_units,
    rows_of,
    values_of,
)
from stepgraph.kernels.plan import StepState
from stepgraph.kernels.schedule import Schedule, Tiling
from stepgraph.kernels.structs import Partials, Plan, Results
from stepgraph.kernels.twins import attend as twin
from stepgraph.kernels.variant import Variant, common_config
from stepgraph.runtime.dtypes import DType
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.structs import read_struct

_MEMBERS = Plan, Rows, Pages, Values, Results, Partials
SplitArguments = read_struct(FOLDER / "split.cuh", "SplitArguments", *_MEMBERS)
MergeArguments = read_struct(FOLDER / "merge.cu", "MergeArguments", *_MEMBERS)

# Small enough to wait on a multiprocessor beside a split block.
MERGE_THREADS = 256


@dataclass(slots=True)
class Layer:
    """One call's arguments, already checked."""

    q: Strided
    cache: Cache
    out: Strided | None  # None until it is allocated
    lse: Strided | None
    scale: float
    new_k: Strided | None
    new_v: Strided | None
    sinks: Strided | None
    soft_cap: float | None
    alibi_slopes: Strided | None
    k_scale: PerHead
    v_scale: PerHead
    tree_mask: Strided | None

    @property
    def arrays(self) -> tuple[Strided, ...]:
        main = (
            self.q,
            self.cache.keys,
            self.cache.values,
            self.out,
            self.lse,
            self.new_k,
            self.new_v,
        )
        options = self.sinks, self.alibi_slopes, self.k_scale, self.v_scale, self.tree_mask
        return tuple([each for each in main + options if isinstance(each, Strided)])

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.q.shape[:-1], self.cache.value_dim)

    @property
    def layout(self) -> Layout:
        in_words = all(x is None or in_units(x, 4) for x in (self.q, self.new_k, self.new_v))
        return self.cache.layout if in_words else Layout.ANY


@functools.cache
def _split_template(variant: Variant, tiling: Tiling) -> Template:
    config = common_config(variant) | {
        "kQueryTokens": variant.query_tokens,
        "kPageSize": variant.page_size,
        "kLayout": variant.layout,
        "kTree": variant.tree,
        "kWarps": tiling.warps,
        "kTeamWarps": tiling.team_warps,
        "kQueryTiles": tiling.query_tiles,
        "kStages": tiling.stages,
        "kSharedBytes": tiling.shared_bytes,
    }
    on_host = functools.partial(twin.split, variant)
    file = FOLDER / "split.cu"
    return Template(file, "split", SplitArguments, on_host, config, tiling.shared_bytes)


def split_template(
    schedule: Schedule,
    layout: Layout = Layout.ROWS,
    *,
    soft_cap: bool = False,
    alibi: bool = False,
    tree: bool = False,
) -> Template:
    geometry = schedule.geometry
    variant = Variant(
        dtype=geometry.dtype,
        kv_dtype=geometry.kv_dtype,
        head_dim=geometry.head_dim,
        value_dim=geometry.value_dim,
        group=geometry.group,
        query_tokens=geometry.query_tokens,
        page_size=geometry.page_size,
        layout=layout,
        soft_cap=soft_cap,
        alibi=alibi,
        tree=tree,
    )
    return _split_template(variant, schedule.tiling)


@functools.cache
def merge_template(dtype: DType) -> Template:
    config: dict[str, int | str] = {"Out": TYPE_NAMES[dtype], "kThreads": MERGE_THREADS}
    on_host = functools.partial(twin.merge, dtype)
    return Template(FOLDER / "merge.cu", "merge", MergeArguments, on_host, config)


class _MergeLaunch(Launch):
    stored_tokens = False  # by its split


class InputLaunch(Launch):
    """Its kernel writes no plan and no pages, and releases the next only after its own wait."""


def can_chain(previous: Launch | None, state: StepState, layer: Layer) -> bool:
    """Whether a split may read its plan and pages while the call ending in `previous` still runs.

    That call writes no plan, and in the pages only its new tokens. A call with the same plan and
    new tokens of its own takes nothing from those slots, even of the same cache.
    """
    if not isinstance(previous, _MergeLaunch):
        return isinstance(previous, InputLaunch)
    same_plan = previous.arguments.plan.shares == state.plan.shares
    return not previous.stored_tokens or (same_plan and layer.new_k is not None)


def _tree_mask(mask: Strided | None) -> Any:
    if mask is None:
        return Rows()
    batch, query, new_token = mask.strides
    return Rows(mask.pointer, batch, query, 0, new_token)


def _results(layer: Layer) -> Any:
    out = layer.out
    return Results(
        out=rows_of(out),
        lse=rows_of(layer.lse, elements=False),
        sinks=values_of(-math.inf if layer.sinks is None else layer.sinks),
        packed=out is not None and in_units(out, 4 * out.dtype.itemsize),
    )


def attend_launches(
    state: StepState, workspace: Strided, layer: Layer, *, chained: bool
) -> tuple[Launch, Launch]:
    schedule, geometry, device = state.schedule, state.geometry, state.memory.place
    values_bytes = 4 * schedule.partial_states * geometry.value_dim
    shared = {
        "plan": state.plan,
        "results": _results(layer),
        "partials": Partials(workspace.pointer, workspace.pointer + values_bytes),
        "batch": layer.q.shape[0],
        "page_count": layer.cache.page_count,
        "query_heads": geometry.query_heads,
    }
    k_pages, v_pages = layer.cache.pages()
    split = SplitArguments(
        q=rows_of(layer.q),
        k_pages=k_pages,
        v_pages=v_pages,
        new_k=rows_of(layer.new_k),
        new_v=rows_of(layer.new_v),
        tree_mask=_tree_mask(layer.tree_mask),
        k_scale=values_of(layer.k_scale),
        v_scale=values_of(layer.v_scale),
        alibi_slopes=values_of(layer.alibi_slopes),
        scale=layer.scale,
        soft_cap=layer.soft_cap or 0,
        window=geometry.window,
        groups=schedule.groups,
        chained=chained,
        **shared,
    )
    merge = MergeArguments(
        query_tokens=geometry.query_tokens,
        columns=geometry.value_dim // 4,
        last_task=schedule.slots,
        **shared,
    )
    template = split_template(
        schedule,
        layer.layout,
        soft_cap=layer.soft_cap is not None,
        alibi=layer.alibi_slopes is not None,
        tree=layer.tree_mask is not None,
    )
    keep = (state.memory, workspace, *layer.arrays)
    split_grid = schedule.group_blocks, schedule.groups
    merge_grid = device.properties.multiprocessors, 1
    threads = 32 * schedule.tiling.warps
    first = Launch(template, device, split_grid, threads, split, keep, programmatic=chained)
    template = merge_template(geometry.dtype)
    second = _MergeLaunch(
        template, device, merge_grid, MERGE_THREADS, merge, keep, programmatic=True
    )
    second.stored_tokens = layer.new_k is not None
    return first, second
