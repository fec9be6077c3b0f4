"""Block shapes, grids and workspace sizes, by rule from the geometry and the GPU's properties.

The constants were tuned on an H100, on the cases of `stepgraph bench decode`.
"""

import functools
from dataclasses import dataclass

from stepgraph.kernels.attention.geometry import NARROW_DIM, Geometry
from stepgraph.kernels.attention.kv_cache import SCALED_BY_SLOT, element_bytes, scale_bytes
from stepgraph.kernels.attention.softmax import flush_keys
from stepgraph.kernels.common.operands import KERNELS, MAX_INT
from stepgraph.runtime.arrays.dtypes import FLOAT32, NVFP4, DType
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.cuda.memory import ceil_div, round_up
from stepgraph.runtime.jit.structs import read_constant

TILE_TOKENS = read_constant(KERNELS / "decode/plan.cuh", "kTileTokens")
MAX_WORKERS = 512
MAX_WARPS = 8  # per SM
RING_BYTES = 64 << 10  # in flight per SM, at least. More only adds latency
FRAGMENT_REGISTERS = 100  # per thread, for queries and sums
ROW_COST_BYTES = 64 << 10  # a block could have read this much in the time that a short row takes
WIDE_ROW_COST_BYTES = 256 << 10  # with values wider than NARROW_DIM
MIN_SHARE_TILES = 4
_RESERVED_BYTES = 1024  # of shared memory per block, by the driver
INVARIANT_PART_TOKENS = 512  # the least, so that short rows are not split at all


@dataclass(frozen=True)
class Tiling:
    """One block of the split kernel; see split_kv.cu."""

    blocks: int  # per SM
    warps: int
    team_warps: int
    query_tiles: int  # of eight queries, per warp
    stages: int
    block_queries: int
    stage_bytes: int
    shared_bytes: int
    flush_keys: int  # of a team
    reserved_bytes: int  # at least as much, so that an SM holds no more than `blocks`


@dataclass(frozen=True)
class Schedule:
    geometry: Geometry
    properties: Properties
    latent: bool  # whether it was made for latent values. It serves calls of either kind
    tiling: Tiling
    worker_blocks: int  # the grid is this many blocks for each worker
    workers: int
    row_cost: int  # these four are explained in scheduler.cuh
    min_share: int
    partition: int
    max_parts: int
    segments: int  # the most that any step can have
    slots: int

    @property
    def partial_states(self) -> int:
        return self.slots * self.geometry.query_tokens * self.geometry.query_heads

    @property
    def workspace_bytes(self) -> int:
        return self.slots * self.geometry.query_tokens * self.geometry.partial_bytes


def _power_of_two_above(value: int) -> int:
    return 1 << (value - 1).bit_length()


def _tile_bytes(dim: int, dtype: DType) -> int:
    """TileShape::kBytes and ScaleTile::kBytes. The kernel asserts that the totals agree."""
    chunks = round_up(ceil_div(element_bytes(dtype, dim), 16), 2)
    elements = 16 * round_up(chunks, min(8, _power_of_two_above(chunks)))
    return TILE_TOKENS * (elements + round_up(scale_bytes(dtype, dim), 4))


def _other_shared_bytes(geometry: Geometry, teams: int, queries: int) -> int:
    """SplitShape::Shared (split_kv.cuh) without its rings."""
    step = 64 if geometry.kv_dtype == NVFP4 else 32
    key_dim, value_dim = round_up(geometry.head_dim, step), round_up(geometry.value_dim, step)
    new = geometry.dtype if geometry.kv_dtype in SCALED_BY_SLOT else geometry.kv_dtype
    tokens = geometry.query_tokens
    states = teams * queries * 4 * (value_dim + 4)
    staged = queries * (key_dim * geometry.dtype.itemsize + 16)
    staged += tokens * (key_dim + value_dim) * new.itemsize + 4 * round_up(tokens, 4)
    return states + staged + 4 * round_up(queries, 4)


def _fit_tiling(
    geometry: Geometry, properties: Properties, blocks: int, latent: bool
) -> Tiling | None:
    shared_limit = (properties.shared_bytes + _RESERVED_BYTES) // blocks - _RESERVED_BYTES
    dims = geometry.head_dim, geometry.value_dim
    stage_bytes = round_up(
        sum(_tile_bytes(dim, geometry.kv_dtype) for dim in dims[: 2 - latent]), 128
    )
    wanted_stages = 2 if max(dims) <= NARROW_DIM else 3  # a wide tile is long in the MMAs
    if geometry.kv_dtype == NVFP4 and max(dims) <= 128:
        wanted_stages = 4  # as many bytes as two of FP8
    queries = geometry.group * geometry.query_tokens
    tile_registers = round_up(dims[0], 32) // 8 + round_up(dims[1], 32) // 4
    max_tiles = (
        1 if geometry.dtype == FLOAT32 else min(4, FRAGMENT_REGISTERS // tile_registers) or 1
    )
    tiles = ceil_div(queries, 8)
    warps = MAX_WARPS // blocks
    while warps:
        team_warps = min(warps, _power_of_two_above(ceil_div(tiles, max_tiles)))
        query_tiles = min(max_tiles, ceil_div(tiles, team_warps))
        block_queries = min(queries, 8 * query_tiles * team_warps)
        teams = warps // team_warps
        others = _other_shared_bytes(geometry, teams, block_queries)
        room = (shared_limit - others) // (teams * stage_bytes)
        stages = min(room, 16, max(wanted_stages, RING_BYTES // (blocks * teams * stage_bytes)))
        if stages >= 2:
            shared = others + teams * stages * stage_bytes
            flush = flush_keys(geometry.dtype, ceil_div(geometry.max_visible, teams))
            reserved = max(shared, properties.shared_bytes // (blocks + 1))
            shape = blocks, warps, team_warps, query_tiles, stages, block_queries
            return Tiling(*shape, stage_bytes, shared, flush, reserved)
        warps //= 2
    return None


def _choose_tiling(geometry: Geometry, properties: Properties, latent: bool) -> Tiling | None:
    """Two blocks an SM where they fit whole: one streams while the other ends a row."""
    single, pair = (_fit_tiling(geometry, properties, blocks, latent) for blocks in (1, 2))
    # With one KV head, two would split a long row into twice the parts, which slows the merge more.
    if single is None or pair is None or geometry.kv_heads == 1:
        return single
    whole = 2 * pair.warps == MAX_WARPS and pair.block_queries == single.block_queries
    return pair if whole else single


@functools.lru_cache(maxsize=1024)
def split_tiling(geometry: Geometry, properties: Properties, latent: bool) -> Tiling:
    if (tiling := _choose_tiling(geometry, properties, latent)) is None:
        raise ValueError(
            f"{geometry.dtype} heads of {geometry.head_dim} and {geometry.value_dim}, with "
            f"{geometry.query_tokens} query_tokens, do not fit in the shared memory of "
            f"{properties.name}: use fewer query_tokens, smaller heads or a 16-bit dtype"
        )
    return tiling


def blocks_per_worker(geometry: Geometry, tiling: Tiling) -> int:
    queries = geometry.group * geometry.query_tokens
    return geometry.kv_heads * ceil_div(queries, tiling.block_queries)


def _choose_workers(resident_blocks: int, worker_blocks: int) -> int:
    """One wave of blocks. A power of two, if it is nearly as many, splits no even batch."""
    workers = max(1, min(MAX_WORKERS, resident_blocks // worker_blocks))
    power = 1 << (workers.bit_length() - 1)
    return power if power >= 0.95 * workers else workers


@functools.lru_cache(maxsize=1024)
def make_schedule(geometry: Geometry, properties: Properties) -> Schedule:
    latent = geometry.expects_latent
    if geometry.head_dim > NARROW_DIM and not _choose_tiling(geometry, properties, latent):
        latent = geometry.kv_dtype != NVFP4
    tiling = split_tiling(geometry, properties, latent)
    worker_blocks = blocks_per_worker(geometry, tiling)
    workers = _choose_workers(tiling.blocks * properties.multiprocessors, worker_blocks)

    partition = geometry.partition_tokens or geometry.batch_invariant * INVARIANT_PART_TOKENS
    if partition:
        max_parts = ceil_div(geometry.max_visible, partition)
        if not geometry.partition_tokens:
            max_parts = min(max_parts, workers)
        segments = geometry.max_batch * max_parts
        slots = segments if max_parts > 1 else 0
    else:
        # Each boundary between workers splits at most one row.
        max_parts, segments = workers, geometry.max_batch + workers - 1
        slots = min(segments, 2 * (workers - 1))
    row_bytes = WIDE_ROW_COST_BYTES if geometry.value_dim > NARROW_DIM else ROW_COST_BYTES
    schedule = Schedule(
        geometry=geometry,
        properties=properties,
        latent=latent,
        tiling=tiling,
        worker_blocks=worker_blocks,
        workers=workers,
        row_cost=ceil_div(row_bytes, tiling.stage_bytes),
        min_share=MIN_SHARE_TILES,
        partition=partition,
        max_parts=max_parts,
        segments=segments,
        slots=slots,
    )
    if schedule.partial_states > MAX_INT // 2:
        raise ValueError(
            f"the workspace would take {schedule.workspace_bytes:,} bytes: raise "
            "partition_tokens, or lower max_batch or max_length"
        )
    return schedule
