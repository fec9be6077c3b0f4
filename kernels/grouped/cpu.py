"""CPU kernels of routing and of the grouped GEMM."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stepgraph.kernels.grouped.formats import Encoding, WeightFormat
from stepgraph.kernels.model.cpu import apply_epilogue, multiply, row_scales
from stepgraph.kernels.model.epilogue import EpilogueKind
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32, UINT8, DType, HostArray
from stepgraph.runtime.arrays.strided import numpy_at


def _choose(args: Any) -> None:
    shape = args.tokens, args.top_k
    live = numpy_at(args.lengths, (args.tokens, 1), INT32) > 0
    logits = numpy_at(args.logits, (args.tokens, args.pitch), FLOAT32)[:, : args.experts]
    chosen = np.argsort(-logits, axis=1, kind="stable")[:, : args.top_k]
    every = np.exp(logits - logits.max(1, keepdims=True))
    own = np.take_along_axis(every, chosen, axis=1)
    shares = own / (own if args.normalised else every).sum(1, keepdims=True)
    numpy_at(args.choices, shape, INT32)[:] = np.where(live, chosen, -1)
    numpy_at(args.shares, shape, FLOAT32)[:] = np.where(live, shares, 0)


def _sort(row_tile: DType, args: Any) -> None:
    choices = numpy_at(args.choices, (args.tokens * args.top_k,), INT32)
    order = np.argsort(choices, kind="stable")[np.count_nonzero(choices < 0) :]
    numpy_at(args.order, order.shape, INT32)[:] = order
    tiles, used = numpy_at(args.tiles, (args.max_tiles,), row_tile), 0
    tiles["rows"] = 0
    runs = np.unique(choices[order], return_index=True, return_counts=True)
    for expert, first, count in zip(*runs, strict=True):
        for done in range(0, count, args.tile_rows):
            tile, used = tiles[used], used + 1
            tile["expert"], tile["first"] = expert, first + done
            tile["rows"] = min(args.tile_rows, count - done)
    numpy_at(args.totals, (2,), INT32)[:] = len(runs[0]), len(order)


def route(row_tile: DType, args: Any) -> None:
    if args.chooses:
        _choose(args)
    if args.sorts:
        _sort(row_tile, args)


def _groups(row_tile: DType, args: Any) -> Iterator[tuple[int, HostArray]]:
    """Each chosen expert, with its slots."""
    if not args.tiles:
        yield 0, np.arange(args.rows)
        return
    tiles = numpy_at(args.tiles, (args.row_tiles,), row_tile)
    tiles, order = tiles[tiles["rows"] > 0], numpy_at(args.order, (args.rows,), INT32)
    for expert in np.unique(tiles["expert"]).tolist():
        own = tiles[tiles["expert"] == expert]
        yield expert, order[own["first"][0] :][: own["rows"].sum()]


def _weights(
    dtype: DType, stored: WeightFormat, args: Any, features: int, expert: int
) -> HostArray:
    shape = expert + 1, features, args.depth
    if stored is WeightFormat.PLAIN:
        plain: HostArray = numpy_at(args.weights, shape, dtype)[expert]
        return plain
    encoding = Encoding(stored, 1 << args.group_shift)
    values, scales = encoding.shapes(shape)
    return encoding.widened(
        numpy_at(args.weights, values, UINT8)[expert],
        numpy_at(args.scales, scales, encoding.scale_dtype)[expert],
    )


def widen(dtype: DType, stored: WeightFormat, args: Any) -> None:
    out = numpy_at(args.out, (args.features, args.depth), dtype)
    out[:] = _weights(dtype, stored, args, args.features, 0)


def grouped(
    row_tile: DType, dtype: DType, stored: WeightFormat, invariant: bool, args: Any
) -> None:
    epilogue, kind = type(args.epilogue).from_buffer_copy(args.epilogue), EpilogueKind(args.kind)
    inputs = numpy_at(args.inputs, (args.rows // args.fan_out, args.depth), dtype)
    scales = np.ones((len(inputs), 1), FLOAT32)
    if kind is not EpilogueKind.ADD and epilogue.squares:
        scales, epilogue.squares = row_scales(epilogue, len(inputs)), None
    sums = np.zeros((args.rows, epilogue.features), FLOAT32)
    for expert, slots in _groups(row_tile, args):
        rows, weights = (
            slots // args.fan_out,
            _weights(dtype, stored, args, epilogue.features, expert),
        )
        sums[slots] = multiply(inputs[rows], weights, invariant=invariant) * scales[rows]
        if args.bias:
            sums[slots] += numpy_at(args.bias, (expert + 1, epilogue.features), FLOAT32)[expert]
    if args.limit:
        sums[:, ::2] = np.minimum(sums[:, ::2], args.limit) * args.slope
        sums[:, 1::2] = (np.clip(sums[:, 1::2], -args.limit, args.limit) + 1) / args.slope
    apply_epilogue(dtype, kind, epilogue, sums)
