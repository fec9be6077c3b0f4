"""The block shapes of product.cu. They follow from its traffic, and have not been tuned."""

from dataclasses import dataclass

from stepgraph.kernels.grouped.formats import STEP, Encoding, WeightFormat
from stepgraph.runtime.arrays.dtypes import FLOAT32, DType
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.cuda.memory import ceil_div

FEW_ROWS = 32  # up to here, a product's time is that of reading its weights
_SLICE_BITS = 1024  # of each feature, for one warp in one stage
_MAX_RUN = 128  # whose weights a warp holds widened
_RING_BYTES = 74 << 10  # so that up to three blocks share an H100's SM
_STATIC_BYTES = 1 << 10


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    warps: int
    warp_tiles: int  # of 16 features
    max_slice: int  # in depth


_ONE, _EIGHT = Shape(1, 32, 8, 1, 256), Shape(8, 32, 8, 1, 256)
_MIDDLE, _WIDE = Shape(FEW_ROWS, 64, 8, 1, 128), Shape(64, 128, 4, 2, 64)
_EXACT = Shape(8, 32, 8, 1, 32)


@dataclass(frozen=True)
class Tiling:
    shape: Shape
    slice_depth: int
    run: int  # of the depth, with one scale
    stages: int
    stage_bytes: int
    invariant: bool


def choose_shape(rows: int, share: float, dtype: DType, *, invariant: bool) -> Shape:
    """An expert expects `share` of the rows. Up to FEW_ROWS, one tile holds all that it can get.

    A shape fixes the order of a row's sums, so batch invariance keeps to one.
    """
    if dtype == FLOAT32:
        return _EXACT
    if invariant:
        return _MIDDLE
    if rows <= _EIGHT.rows:
        return _ONE if rows == 1 else _EIGHT
    return _MIDDLE if rows * share <= FEW_ROWS else _WIDE


def choose_tiling(
    shape: Shape,
    encoding: Encoding,
    dtype: DType,
    blocks: int,
    properties: Properties,
    *,
    invariant: bool,
) -> Tiling:
    """If there is an SM for each block, the ring takes over half of one, as in a GEMV."""
    bits, plain = encoding.bits(dtype), encoding.format is WeightFormat.PLAIN
    slice_depth = min(_SLICE_BITS // bits, shape.max_slice)
    run = STEP if plain else min(encoding.group, slice_depth, _MAX_RUN)
    depth = slice_depth * shape.warps * 16 * shape.warp_tiles // shape.features
    scales = 0 if plain else depth // run * encoding.scale_dtype.itemsize
    size = shape.features * (depth * bits // 8 + scales) + shape.rows * depth * dtype.itemsize
    stages = max(_RING_BYTES // size, 2)
    if blocks <= properties.multiprocessors and shape in (_ONE, _EIGHT):
        room = properties.shared_bytes - _STATIC_BYTES
        stages = min(ceil_div(properties.shared_bytes // 2, size), room // size)
    return Tiling(shape, slice_depth, run, stages, size, invariant)
