"""Block shapes of forward.cu and gradients.cu: the largest that fit registers and shared memory."""

import functools
import itertools
from dataclasses import dataclass, replace

from stepgraph.kernels.attention.call import Variant
from stepgraph.kernels.attention.geometry import NARROW_DIM
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT8, SCALED_FLOAT8
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.cuda.memory import round_up

_SMALL_BYTES = 1024  # for barriers, work and padding
_STATS_BYTES = 16


@dataclass(frozen=True)
class Tiling:
    consumers: int
    held: int  # rows between them
    streamed: int  # rows in a stage
    stages: int
    held_stages: int = 0
    shared_bytes: int = 0


def _sums(*dims: int) -> int:
    return sum(round_up(dim, 64) // 2 for dim in dims)


def _row_bytes(heads: Variant, backward: bool) -> tuple[int, int]:
    """Of a held row and of a streamed one. In shared memory they are whole blocks of 128 bytes."""
    key, value = (
        round_up(x * heads.dtype.itemsize, 128) for x in (heads.head_dim, heads.value_dim)
    )
    if backward:
        return key + value, key + value + _STATS_BYTES
    mantissa = 4 * (heads.kv_dtype in (SCALED_FLOAT8, INT8))  # see dequantize.cuh
    return key, mantissa + (key if heads.latent else key + value)


def _sized(tiling: Tiling, heads: Variant, properties: Properties, backward: bool) -> Tiling | None:
    """With its `shared_bytes` and as many held stages as fit, if any does."""
    held_row, streamed_row = _row_bytes(heads, backward)
    others = tiling.stages * tiling.streamed * streamed_row + _SMALL_BYTES
    if tiling.held < 64 * tiling.consumers:  # Handover in forward.cuh
        others += 128 * (tiling.streamed // 2 * heads.dtype.itemsize + 16)
    for stages in 2, 1:
        shared = round_up(stages * tiling.held * held_row + others, 1024)
        if shared <= properties.shared_bytes:
            return replace(tiling, held_stages=stages, shared_bytes=shared)
    return None


def _fit(
    heads: Variant,
    properties: Properties,
    sums: int,
    *,
    backward: bool,
    limit: int = 128,
    blocks: tuple[tuple[int, int], ...] = ((2, 128), (1, 64)),
) -> Tiling | None:
    """`blocks` are the choices of consumers and held rows."""
    hopper, single = properties.capability == 90, heads.dtype == FLOAT32
    wgmma = hopper and not single
    sizes = (128, 64, 32) if wgmma else (16,) if single else (64, 32, 16)
    for stages, (consumers, held), streamed in itertools.product((2, 1), blocks, sizes):
        # A thread's registers for fragments, of 255, 232 (see specialize_warps) or 168 in all.
        budget = 192 if wgmma else 176 if consumers == 1 else 144 if hopper or held == 64 else 96
        if sums + (streamed if backward else streamed * 3 // 4) > budget or streamed > limit:
            continue
        if found := _sized(Tiling(consumers, held, streamed, stages), heads, properties, backward):
            return found
    return None


def _needed(tiling: Tiling | None, heads: Variant, properties: Properties) -> Tiling:
    if tiling is None:
        raise ValueError(
            f"{heads.dtype} heads of {heads.head_dim} and {heads.value_dim} do not fit in the "
            f"shared memory of {properties.name}: use smaller heads, or a 16-bit dtype"
        )
    return tiling


def _fit_forward(heads: Variant, properties: Properties) -> Tiling | None:
    if heads.value_dim > NARROW_DIM:
        sums = _sums(round_up(heads.value_dim, 128) // 2)
        return _fit(heads, properties, sums, backward=False, blocks=((2, 64),))
    sums = _sums(heads.value_dim)
    own = _fit(heads._replace(latent=False), properties, sums, backward=False)
    if not heads.latent:
        return own
    # One plan serves calls with latent values and with their own, so both hold as many queries.
    blocks = (own.consumers, own.held) if own else (1, 64)
    return _fit(heads, properties, sums, backward=False, blocks=(blocks,))


@functools.cache
def forward_tiling(heads: Variant, properties: Properties) -> Tiling:
    """A tile is held for longer if it is widened or latent, so those get a third stage."""
    tiling = _needed(_fit_forward(heads, properties), heads, properties)
    if tiling.stages == 2 and (heads.latent or heads.kv_dtype != heads.dtype):
        return _sized(replace(tiling, stages=3), heads, properties, False) or tiling
    return tiling


def held_queries(heads: Variant, properties: Properties) -> int:
    """In a tile of any forward call on such heads."""
    may_be_latent = heads.head_dim >= heads.value_dim
    return forward_tiling(heads._replace(latent=may_be_latent), properties).held


@functools.cache
def backward_tilings(heads: Variant, properties: Properties) -> tuple[Tiling, Tiling, bool]:
    """For dQ; for dK and dV; and whether those two share a pass."""
    dims = heads.head_dim, heads.value_dim
    queries = _fit(heads, properties, _sums(dims[0]), backward=True)
    # Streamed queries also take registers for their stats.
    joint = _fit(heads, properties, _sums(*dims), backward=True, limit=64)
    keys = joint or _fit(heads, properties, _sums(max(dims)), backward=True, limit=64)
    return _needed(queries, heads, properties), _needed(keys, heads, properties), bool(joint)
