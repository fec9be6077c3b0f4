"""The block shapes of product.cu. The constants were tuned on an H100."""

from dataclasses import dataclass, replace

from stepgraph.kernels.grouped.formats import STEP, Encoding, WeightFormat
from stepgraph.runtime.arrays.dtypes import FLOAT32, DType
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.cuda.memory import ceil_div

FEW_ROWS = 32  # up to here, a product's time is that of reading its weights
_SLICE_BITS = 1024  # of each feature, for one warp in one stage
_MAX_RUN = 128  # whose weights a warp holds widened
_RING_BYTES = 74 << 10  # so that up to three blocks share an H100's SM
_STATIC_BYTES = 1 << 10
_BLOCKS = 2  # for each SM, of those that make several passes
_NARROW_ROWS = 512  # past these, small tiles would read the inputs too often


@dataclass(frozen=True)
class Shape:
    rows: int
    features: int
    warps: int
    warp_tiles: int  # of 16 features
    max_slice: int  # in depth

    @property
    def few_pairs(self) -> bool:
        """See stage.cuh."""
        return self.rows * self.features <= 64 * self.warps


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


def choose_shape(
    rows: int, share: float, dtype: DType, *, invariant: bool, narrow: bool = False
) -> Shape:
    """An expert expects `share` of the rows. Up to FEW_ROWS, one tile holds all that it can get.

    A shape fixes the order of a row's sums, so batch invariance keeps to one. A `narrow` matrix,
    as a router is, takes smaller tiles, so that more blocks read it.
    """
    if dtype == FLOAT32:
        return _EXACT
    if invariant:
        return _MIDDLE
    few = _ONE if rows == 1 else _EIGHT
    if narrow and rows <= _NARROW_ROWS:
        return replace(few, features=16)
    if rows <= few.rows:
        return few
    return _MIDDLE if rows * share <= FEW_ROWS else _WIDE


def feature_blocks(shape: Shape, row_tiles: int, features: int, properties: Properties) -> int:
    """The blocks of a tile of rows. With few rows, one wave of them makes all the passes."""
    tiles = ceil_div(features, shape.features)
    if not shape.few_pairs or (shape.rows > 1 and row_tiles > 1):  # many of those may be empty
        return tiles
    passes = ceil_div(tiles, max(_BLOCKS * properties.multiprocessors // row_tiles, 1))
    return ceil_div(tiles, passes)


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
    if blocks <= properties.multiprocessors and shape.few_pairs and dtype != FLOAT32:
        room = properties.shared_bytes - _STATIC_BYTES
        stages = min(ceil_div(properties.shared_bytes // 2, size), room // size)
    return Tiling(shape, slice_depth, run, stages, size, invariant)
