"""Launches of gemv.cu, and its block shapes. The constants were tuned on an H100."""

import functools
from dataclasses import dataclass

from stepgraph.kernels.common.operands import KERNELS, TYPE_NAMES
from stepgraph.kernels.model import cpu
from stepgraph.kernels.model.epilogue import SQUARE_PARTS, Epilogue, EpilogueKind
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.cuda.memory import ceil_div, round_up
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

GemvArguments = read_struct(KERNELS / "model/gemv.cu", "GemvArguments")
MAX_ROWS = 32
_WARPS = 8
_SLICE_BYTES = 128  # of each feature, for one warp in one stage
_MAX_BLOCKS = SQUARE_PARTS  # which also divides the usual sizes evenly
_LEAD_STAGES = 2  # how long before a block's last load the next kernel may start
_FEW_ROWS = 8  # with more, the inputs take much of the ring
_MAX_RING_BYTES = 200 << 10
_SPAN_BYTES, _MAX_SPANS, _PREFETCH_LEAD = 16 << 10, 1024, 4  # see prefetch_following
_PREFETCH_BYTES = 4 << 10  # of each span


@dataclass(frozen=True)
class Tiling:
    rows: int
    tiles: int  # of 16 features
    stages: int


def _stage_bytes(rows: int, tiles: int) -> int:
    return (16 * tiles + rows) * _WARPS // tiles * _SLICE_BYTES


def _stages(rows: int, tiles: int, properties: Properties) -> int:
    """The ring takes over half of an SM. If two blocks fitted, those that start early
    would crowd onto the first free ones and end late, which costs more than the overlap gains.
    """
    size = _stage_bytes(rows, tiles)
    if rows <= _FEW_ROWS:
        return properties.shared_bytes // 2 // size + 1
    return min(_MAX_RING_BYTES, properties.shared_bytes - 4 * rows) // size


def choose_tiling(rows: int, features: int, kind: EpilogueKind, properties: Properties) -> Tiling:
    """Each pass reads the inputs again, so more rows take wider passes."""
    share = ceil_div(features, min(properties.multiprocessors, _MAX_BLOCKS))
    tiles, limit = 1, 4 if kind is EpilogueKind.ADD else _WARPS  # store_squares sums within a warp
    while tiles < limit and 16 * tiles < min(share, max(32, 4 * rows)):
        tiles *= 2
    return Tiling(rows, tiles, _stages(rows, tiles, properties))


@functools.cache
def gemv_template(dtype: DType, kind: EpilogueKind, tiling: Tiling) -> Template:
    config: Config = {
        "Element": TYPE_NAMES[dtype],
        "kEpilogue": kind,
        "kRows": tiling.rows,
        "kTiles": tiling.tiles,
        "kStages": tiling.stages,
        "kWarps": _WARPS,
        "kSliceBytes": _SLICE_BYTES,
        "kSpanBytes": _SPAN_BYTES,
        "kPrefetchBytes": _PREFETCH_BYTES,
        "kPrefetchLead": _PREFETCH_LEAD,
    }
    cpu_kernel = functools.partial(cpu.product, dtype, kind, tiling.rows)
    shared = tiling.stages * _stage_bytes(tiling.rows, tiling.tiles)
    return Template(KERNELS / "model/gemv.cu", "product", GemvArguments, cpu_kernel, config, shared)


def gemv_launch(
    weights: Strided,
    inputs: Strided,
    lengths: Strided,
    epilogue: Epilogue,
    following: Strided | None = None,
) -> Launch:
    """Part of `following`, the next GEMV's weights, is fetched ahead."""
    device, (features, depth) = weights.place, weights.shape
    tiling = choose_tiling(inputs.shape[0], features, epilogue.kind, device.properties)
    blocks = min(device.properties.multiprocessors, _MAX_BLOCKS)
    passes = ceil_div(features, blocks * 16 * tiling.tiles)  # of each block
    pass_features = round_up(ceil_div(features, blocks * passes), 2)
    args = bind(
        GemvArguments,
        following=following,
        weights=weights,
        inputs=inputs,
        lengths=lengths,
        epilogue=epilogue.struct(features),
        depth_bytes=depth * weights.dtype.itemsize,
        pass_features=pass_features,
        lead=tiling.stages + _LEAD_STAGES,
    )
    if following is not None:
        args.following_spans = min(following.nbytes // _SPAN_BYTES, _MAX_SPANS)
    grid = min(blocks, ceil_div(features, pass_features)), 1
    cost = Cost(weights.nbytes, 2 * inputs.shape[0] * weights.size, streams=True)
    template = gemv_template(weights.dtype, epilogue.kind, tiling)
    launch = Launch(template, device, grid, 32 * _WARPS, args, cost=lambda: cost, programmatic=True)
    launch.chainable = True
    return launch
