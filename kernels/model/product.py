"""Launches of product.cu, and its block shapes. The constants were tuned on an H100."""

import functools
from dataclasses import dataclass

from stepgraph.kernels.attend import InputLaunch
from stepgraph.kernels.model.ending import (
    FOLDER,
    SQUARE_PARTS,
    Ending,
    EndingStruct,
    Then,
)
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
TUNE: dict[str, int] = {}


@dataclass(frozen=True)
class Tiling:
    rows: int
    tiles: int  # of 16 features
    stages: int
    warps: int = 8
    slice_bytes: int = 128

    @property
    def stage_bytes(self) -> int:
        return (16 * self.tiles + self.rows) * self.warps // self.tiles * self.slice_bytes


def tuned(name: str, role: str, default: int) -> int:
    return TUNE.get(f"{role}.{name}", TUNE.get(name, default))


def choose_tiling(
    rows: int, features: int, then: Then, properties: Properties, role: str = ""
) -> Tiling:
    share = ceil_div(features, min(properties.multiprocessors, SQUARE_PARTS))
    slice_bytes = tuned("slice", role, 128)
    tiles = 1
    most = 4 if then is Then.ADD else 8
    while tiles < most and 16 * tiles < min(share, tuned("wide", role, max(32, 4 * rows))):
        tiles *= 2
    stage_bytes = Tiling(rows, tiles, 1, 8, slice_bytes).stage_bytes
    ring = 200 if rows > 8 else 120 if then is Then.STORE else 72
    stages = max(
        2, min(tuned("ring", role, ring) << 10, properties.shared_bytes - 1024) // stage_bytes
    )
    return Tiling(rows, tiles, stages, 8, slice_bytes)


@functools.cache
def product_template(dtype: DType, then: Then, tiling: Tiling) -> Template:
    config: dict[str, int | str] = {
        "Element": TYPE_NAMES[dtype],
        "kThen": then,
        "kRows": tiling.rows,
        "kTiles": tiling.tiles,
        "kStages": tiling.stages,
        "kWarps": tiling.warps,
        "kSliceBytes": tiling.slice_bytes,
    }
    on_host = functools.partial(twin.product, dtype, then, tiling.rows)
    shared = tiling.stages * tiling.stage_bytes
    return Template(FOLDER / "product.cu", "product", ProductArguments, on_host, config, shared)


def product_launch(
    weights: Strided,
    inputs: Strided,
    lengths: Strided,
    ending: Ending,
    role: str = "",
    following: Strided | None = None,
) -> Launch:
    device, (features, depth) = weights.place, weights.shape
    tiling = choose_tiling(inputs.shape[0], features, ending.then, device.properties, role)
    blocks = device.properties.multiprocessors
    if ending.then is Then.ADD or tuned("even", role, 1):
        blocks = min(blocks, SQUARE_PARTS)
    passes = ceil_div(features, blocks * 16 * tiling.tiles)  # of each block
    pass_features = round_up(ceil_div(features, blocks * passes), 2)
    args = ProductArguments(
        weights=weights.pointer,
        inputs=inputs.pointer,
        lengths=lengths.pointer,
        ending=ending.struct(features),
        depth_bytes=depth * weights.dtype.itemsize,
        pass_features=pass_features,
        lead=max(1, tiling.stages + tuned("lead", role, 2)),
        trace=TUNE.get(f"trace{weights.pointer}", 0),
        next_lead=tuned("next_lead", role, tiling.stages),
    )
    if following is not None:
        args.next = following.pointer
        args.next_stride = min(4096 * tuned("spread", role, 1), following.nbytes)
        args.next_pieces = min(following.nbytes // args.next_stride, tuned("next", role, 0) << 8)
    grid = min(blocks, ceil_div(features, pass_features)), 1
    keep = weights, inputs, lengths, following, *ending.arrays.values()
    template = product_template(weights.dtype, ending.then, tiling)
    return InputLaunch(
        template,
        device,
        grid,
        32 * tiling.warps,
        args,
        keep,
        programmatic=bool(tuned("pdl", role, True)),
    )
