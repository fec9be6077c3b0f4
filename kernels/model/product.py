"""Launches of product.cu, and its block shapes. The constants were tuned on an H100."""

import functools
from dataclasses import dataclass

from stepgraph.kernels.attend import InputLaunch
from stepgraph.kernels.model.ending import FOLDER, SQUARE_PARTS, Ending, EndingStruct, Then
from stepgraph.kernels.operands import TYPE_NAMES
from stepgraph.kernels.twins import model as twin
from stepgraph.runtime.device import Properties
from stepgraph.runtime.dtypes import DType
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.memory import ceil_div, round_up
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.structs import read_struct

ProductArguments = read_struct(FOLDER / "product.cu", "ProductArguments", EndingStruct)
MOST_ROWS = 32
_WARPS = 8
_SLICE_BYTES = 128  # of each feature, for one warp in one stage
_MOST_BLOCKS = SQUARE_PARTS  # which also divides the usual sizes evenly
_LEAD_STAGES = 2  # how long before a block's last load the next kernel may start
_FEW_ROWS = 8  # with more, the inputs take much of the ring
_MOST_RING_BYTES = 200 << 10
_SPAN_BYTES, _MOST_SPANS, _PREFETCH_LEAD = 16 << 10, 1024, 4  # see prefetch_following


@dataclass(frozen=True)
class Tiling:
    rows: int
    tiles: int  # of 16 features
    stages: int


def _stage_bytes(rows: int, tiles: int) -> int:
    return (16 * tiles + rows) * _WARPS // tiles * _SLICE_BYTES


def _stages(rows: int, tiles: int, properties: Properties) -> int:
    """The ring takes over half of a multiprocessor. If two blocks fitted, those that start early
    would crowd onto the first free ones and end late, which costs more than the overlap gains.
    """
    size = _stage_bytes(rows, tiles)
    if rows <= _FEW_ROWS:
        return properties.shared_bytes // 2 // size + 1
    return min(_MOST_RING_BYTES, properties.shared_bytes - 4 * rows) // size


def choose_tiling(rows: int, features: int, then: Then, properties: Properties) -> Tiling:
    """Each pass reads the inputs again, so more rows take wider passes."""
    share = ceil_div(features, min(properties.multiprocessors, _MOST_BLOCKS))
    tiles, most = 1, 4 if then is Then.ADD else _WARPS  # store_squares sums within a warp
    while tiles < most and 16 * tiles < min(share, max(32, 4 * rows)):
        tiles *= 2
    return Tiling(rows, tiles, _stages(rows, tiles, properties))


@functools.cache
def product_template(dtype: DType, then: Then, tiling: Tiling) -> Template:
    config: dict[str, int | str] = {
        "Element": TYPE_NAMES[dtype],
        "kThen": then,
        "kRows": tiling.rows,
        "kTiles": tiling.tiles,
        "kStages": tiling.stages,
        "kWarps": _WARPS,
        "kSliceBytes": _SLICE_BYTES,
        "kSpanBytes": _SPAN_BYTES,
        "kPrefetchLead": _PREFETCH_LEAD,
    }
    on_host = functools.partial(twin.product, dtype, then, tiling.rows)
    shared = tiling.stages * _stage_bytes(tiling.rows, tiling.tiles)
    return Template(FOLDER / "product.cu", "product", ProductArguments, on_host, config, shared)


def product_launch(
    weights: Strided,
    inputs: Strided,
    lengths: Strided,
    ending: Ending,
    following: Strided | None = None,
) -> Launch:
    """Part of `following`, the next product's weights, is fetched ahead."""
    device, (features, depth) = weights.place, weights.shape
    tiling = choose_tiling(inputs.shape[0], features, ending.then, device.properties)
    blocks = min(device.properties.multiprocessors, _MOST_BLOCKS)
    passes = ceil_div(features, blocks * 16 * tiling.tiles)  # of each block
    pass_features = round_up(ceil_div(features, blocks * passes), 2)
    args = ProductArguments(
        weights=weights.pointer,
        inputs=inputs.pointer,
        lengths=lengths.pointer,
        ending=ending.struct(features),
        depth_bytes=depth * weights.dtype.itemsize,
        pass_features=pass_features,
        lead=tiling.stages + _LEAD_STAGES,
    )
    if following is not None:
        args.following = following.pointer
        args.following_spans = min(following.nbytes // _SPAN_BYTES, _MOST_SPANS)
    grid = min(blocks, ceil_div(features, pass_features)), 1
    keep = weights, inputs, lengths, following, *ending.arrays.values()
    template = product_template(weights.dtype, ending.then, tiling)
    return InputLaunch(template, device, grid, 32 * _WARPS, args, keep, programmatic=True)
