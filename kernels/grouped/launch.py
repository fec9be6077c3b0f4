"""Launches of product.cu."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from stepgraph.kernels.common.operands import KERNELS, TYPE_NAMES
from stepgraph.kernels.grouped import cpu
from stepgraph.kernels.grouped.formats import Matrix, WeightFormat
from stepgraph.kernels.grouped.routing import MAX_EXPERTS, ROW_TILE, Routing, most_tiles
from stepgraph.kernels.grouped.tiling import (
    FEW_ROWS,
    Shape,
    Tiling,
    choose_shape,
    choose_tiling,
    feature_blocks,
)
from stepgraph.kernels.model.epilogue import SQUARE_PARTS, Epilogue
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

_FILE = KERNELS / "grouped/product.cu"
GroupedArguments = read_struct(_FILE, "GroupedArguments")


class Clamp(NamedTuple):
    """Of gpt-oss's SwiGLU: (clamp(up) + 1) * g * sigmoid(slope * g), with g = min(gate, limit)."""

    limit: float
    slope: float


@functools.cache
def grouped_template(dtype: DType, stored: WeightFormat, tiling: Tiling) -> Template:
    shape = tiling.shape
    config: Config = {
        "Element": TYPE_NAMES[dtype],
        "kFormat": stored,
        "kRows": shape.rows,
        "kFeatures": shape.features,
        "kWarps": shape.warps,
        "kWarpTiles": shape.warp_tiles,
        "kSliceDepth": tiling.slice_depth,
        "kRun": tiling.run,
        "kStages": tiling.stages,
        "kReservedBytes": tiling.stage_bytes,
        "kReadOnce": shape.rows <= FEW_ROWS,
    }
    cpu_kernel = functools.partial(cpu.grouped, ROW_TILE, dtype, stored, tiling.invariant)
    shared = tiling.stages * tiling.stage_bytes
    return Template(_FILE, "grouped", GroupedArguments, cpu_kernel, config, shared)


@dataclass(frozen=True)
class Product:
    """Of `weights` with `tokens` rows of `dtype`, each of which takes `top_k` of the experts."""

    weights: Matrix
    dtype: DType
    tokens: int
    top_k: int = 1
    invariant: bool = False

    @property
    def shape(self) -> Shape:
        weights = self.weights
        plain = weights.experts == 1 and weights.encoding.format is WeightFormat.PLAIN
        narrow, share = plain and weights.features <= MAX_EXPERTS, self.top_k / weights.experts
        return choose_shape(self.tokens, share, self.dtype, invariant=self.invariant, narrow=narrow)

    @property
    def grid(self) -> tuple[int, int]:
        tiles = most_tiles(self.tokens * self.top_k, self.weights.experts, self.shape.rows)
        properties = self.weights.values.place.properties
        return tiles, feature_blocks(self.shape, tiles, self.weights.features, properties)

    @property
    def can_add(self) -> bool:
        """Whether it takes the epilogue that adds to the residual."""
        parts = ceil_div(self.weights.features, self.shape.features)
        return self.shape.rows <= FEW_ROWS and parts <= SQUARE_PARTS

    @property
    def template(self) -> Template:
        encoding, properties = self.weights.encoding, self.weights.values.place.properties
        blocks = self.grid[0] * self.grid[1]
        tiling = choose_tiling(
            self.shape, encoding, self.dtype, blocks, properties, invariant=self.invariant
        )
        return grouped_template(self.dtype, encoding.format, tiling)

    def launch(
        self,
        inputs: Array,
        epilogue: Epilogue,
        *,
        bias: Array | None = None,
        clamp: Clamp | None = None,
        routing: Routing | None = None,
        follows_routing: bool = False,
    ) -> Launch:
        """With `routing`, the output has a row for each slot, and the input one for each slot or
        token. `follows_routing` unless a kernel that waits has run since the routing's last.
        """
        weights, slots, depth = self.weights, self.tokens * self.top_k, inputs.shape[1]
        args = bind(
            GroupedArguments,
            weights=weights.values,
            scales=weights.scales,
            bias=bias,
            inputs=inputs,
            tiles=routing and routing.tiles,
            order=routing and routing.order,
            epilogue=epilogue.struct(weights.features),
        )
        args.kind, args.rows, args.row_tiles, args.depth = epilogue.kind, slots, self.grid[0], depth
        args.fan_out, args.follows_routing = slots // len(inputs), follows_routing
        args.group_shift = weights.encoding.group_shift
        if weights.scales is not None:
            args.groups, args.scale_pitch = weights.scales.shape[-2:]
        if clamp is not None:
            args.limit, args.slope = clamp

        def cost() -> Cost:
            experts, rows = routing.present_totals() if routing else (1, slots)
            read = weights.nbytes // weights.experts * experts
            return Cost(
                read, 2 * rows * weights.features * depth, streams=self.shape.rows <= FEW_ROWS
            )

        threads = 32 * self.shape.warps
        launch = Launch(
            self.template, inputs.place, self.grid, threads, args, cost=cost, programmatic=True
        )
        launch.chainable = True
        return launch
