"""One layer's decode attention as two launches: split_kv.cu, then combine.cu."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from stepgraph.kernels.attention.call import LayerCall, Variant, variant_of
from stepgraph.kernels.attention.geometry import NARROW_DIM, Geometry
from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES, SCALED_BY_SLOT, KvCache
from stepgraph.kernels.attention.mask import make_mask
from stepgraph.kernels.attention.step import PlanState
from stepgraph.kernels.common.operands import (
    KERNELS,
    TYPE_NAMES,
    tensor_view,
)
from stepgraph.kernels.decode import cpu
from stepgraph.kernels.decode.plan import DecodeState, download_segments
from stepgraph.kernels.decode.tiling import (
    MAX_WORKERS,
    Schedule,
    Tiling,
    blocks_per_worker,
    split_tiling,
)
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

SplitArguments = read_struct(KERNELS / "decode/split_kv.cuh", "SplitArguments")
MergeArguments = read_struct(KERNELS / "decode/combine.cu", "MergeArguments")
_Partials = read_struct(KERNELS / "decode/combine.cu", "Partials")

Fields = dict[str, Any]

# Small enough to wait on an SM beside a split block.
MERGE_THREADS = 256
TILE_MERGE_BLOCKS = 4  # for each SM: split tiles make many more merge tasks than decode does


@functools.cache
def _split_template(variant: Variant, tiling: Tiling) -> Template:
    config = variant.config() | {
        "kQueryTokens": variant.query_tokens,
        "kPageSize": variant.page_size,
        "kLayout": variant.layout,
        "kRagged": variant.ragged,
        "kWarps": tiling.warps,
        "kTeamWarps": tiling.team_warps,
        "kQueryTiles": tiling.query_tiles,
        "kStages": tiling.stages,
        "kFlushKeys": tiling.flush_keys,
        "kSharedBytes": tiling.shared_bytes,
    }
    cpu_kernel = functools.partial(cpu.split, variant)
    file = KERNELS / "decode/split_kv.cu"
    # If a further block fitted on an SM, those that start early would crowd onto the first ones.
    # A kernel that flushes or has scales by slot can need that few registers, and a ragged one
    # finds only some SMs free.
    crowds = tiling.flush_keys or variant.ragged or variant.kv_dtype in SCALED_BY_SLOT
    shared = tiling.reserved_bytes if crowds else tiling.shared_bytes
    return Template(file, "split", SplitArguments, cpu_kernel, config, shared)


def split_template(schedule: Schedule, **flags: Any) -> Template:
    """`flags` are fields of Variant."""
    geometry = schedule.geometry
    own = {"query_tokens": geometry.query_tokens, "page_size": geometry.page_size}
    variant = variant_of(geometry, **{"latent": schedule.latent} | own | flags)
    return _split_template(variant, split_tiling(geometry, schedule.properties, variant.latent))


@functools.cache
def _merge_template(dtype: DType, flush_parts: int, ordered: bool, queries: int) -> Template:
    config: Config = {
        "Out": TYPE_NAMES[dtype],
        "kThreads": MERGE_THREADS
        if queries == 1
        else MERGE_THREADS // 2,  # for twice the registers
        "kFlushParts": flush_parts,
        "kOrdered": ordered,
        "kQueries": queries,
    }
    cpu_kernel = functools.partial(cpu.merge, dtype)
    return Template(KERNELS / "decode/combine.cu", "merge", MergeArguments, cpu_kernel, config)


def merge_template(dtype: DType, max_parts: int = 0) -> Template:
    """Only `partition_tokens` can make so many parts that their sum needs flushing."""
    return _merge_template(dtype, MAX_WORKERS if max_parts > MAX_WORKERS else 0, False, 1)


def tile_merge_template(dtype: DType, *, ordered: bool = False) -> Template:
    """For the many tasks of split tiles. A lane has 16 parts in flight, of one query or several."""
    return _merge_template(dtype, 0, ordered, 2 if ordered else 4)


def _can_chain(previous: Launch | None, state: DecodeState, layer: LayerCall) -> bool:
    """Whether a split may read its plan and pages while the call ending in `previous` still runs.

    That call writes no plan, and in the pages only its new tokens. A call with the same plan and
    new tokens of its own takes nothing from those slots, even of the same cache.
    """
    if previous is None or not previous.chainable:
        return False
    stored_by = previous.stored_by
    return stored_by is None or (stored_by is state and layer.options.new_k is not None)


def _result_bytes(geometry: Geometry, segments: list[Any], *, split: bool) -> int:
    """For each column of the queries or results of the rows that are `split`, or are not."""
    counts = {each.row: each.count for each in segments if (each.slot >= 0) == split}
    return sum(counts.values()) * geometry.query_heads * geometry.dtype.itemsize


def _partial_bytes(geometry: Geometry, segments: list[Any]) -> int:
    return sum(each.count for each in segments if each.slot >= 0) * geometry.partial_bytes


def split_cost(state: PlanState, schedule: Schedule, cache: KvCache) -> Cost:
    geometry, segments = state.geometry, list(itertools.chain(*download_segments(state, schedule)))
    whole, split = (_result_bytes(geometry, segments, split=each) for each in (False, True))
    keys = state.distinct_keys([(x.row, x.begin, x.end) for x in segments], cache.page_size)
    moved = keys * cache.token_bytes + _partial_bytes(geometry, segments)
    moved += (whole + split) * geometry.head_dim + whole * geometry.value_dim
    pairs = sum((each.end - each.begin) * each.count for each in segments)
    flops = 2 * pairs * geometry.query_heads * (geometry.head_dim + geometry.value_dim)
    return Cost(moved, flops, streams=True)


def merge_bytes(state: PlanState, schedule: Schedule) -> int:
    geometry, segments = state.geometry, list(itertools.chain(*download_segments(state, schedule)))
    results = _result_bytes(geometry, segments, split=True) * geometry.value_dim
    return _partial_bytes(geometry, segments) + results


def partials_in(workspace: Strided, tokens: int, geometry: Geometry) -> Any:
    """With room for the partial results of this many tokens."""
    states = tokens * geometry.query_heads
    return bind(_Partials, values=workspace, stats=workspace.part(4 * states * geometry.value_dim))


def split_launch(
    schedule: Schedule, layer: LayerCall, fields: Fields, cost: Callable[[], Cost], early: bool
) -> Launch:
    """`fields` are those of CallParams, `plan`, `partials` and `batch`. It may start `early`."""
    geometry, ragged = schedule.geometry, bool(fields["plan"].token_ends)
    tiling = split_tiling(layer.as_stored(geometry), schedule.properties, layer.cache.latent)
    sizes = {"query_tokens": geometry.query_tokens, "page_size": geometry.page_size}
    unit = CHUNK_BYTES if geometry.head_dim > NARROW_DIM else 4  # in which it reads q
    variant = layer.variant(geometry, layer.layout(unit), ragged=ragged, **sizes)
    own = {"workers": schedule.workers, "chained": early and not ragged}
    return Launch(
        _split_template(variant, tiling),
        layer.q.place,
        (blocks_per_worker(geometry, tiling), schedule.workers),
        32 * tiling.warps,
        bind(SplitArguments, **own, **fields),
        cost=cost,
        programmatic=early,
    )


def merge_launch(
    template: Template,
    layer: LayerCall,
    fields: Fields,
    cost: Callable[[], Cost],
    *,
    tasks: int,
    query_tokens: int = 1,
    blocks: int = TILE_MERGE_BLOCKS,
) -> Launch:
    """The plan has room for this many `tasks`, and there are `blocks` for each SM."""
    device = layer.q.place
    shared = "plan", "results", "partials", "batch", "page_count", "query_heads"
    own = {"query_tokens": query_tokens, "columns": layer.cache.value_dim // 4}
    merge = Launch(
        template,
        device,
        (blocks * device.properties.multiprocessors, 1),
        int(template.config["kThreads"]),
        bind(MergeArguments, last_task=tasks, **own, **{name: fields[name] for name in shared}),
        cost=cost,
        programmatic=True,
    )
    merge.chainable = True
    return merge


def decode_launches(
    state: DecodeState, workspace: Strided, layer: LayerCall, previous: Launch | None
) -> tuple[Launch, Launch]:
    """`previous` is the launch that they will follow in a recording."""
    schedule, geometry = state.schedule, state.geometry
    fields = layer.params(tensor_view, make_mask(geometry.window)) | {
        "plan": state.plan,
        "partials": partials_in(workspace, schedule.slots * geometry.query_tokens, geometry),
        "batch": layer.q.shape[0],
    }
    chained = _can_chain(previous, state, layer)
    split = split_launch(
        schedule, layer, fields, lambda: split_cost(state, schedule, layer.cache), chained
    )
    merge = merge_launch(
        merge_template(geometry.dtype, schedule.max_parts),
        layer,
        fields,
        lambda: Cost(merge_bytes(state, schedule)),
        tasks=schedule.slots,
        query_tokens=geometry.query_tokens,
        blocks=1,
    )
    split.reads_plan, split.queries = state.owner or state, layer.q.shape[:-2]
    merge.stored_by = None if layer.options.new_k is None else state
    return split, merge
