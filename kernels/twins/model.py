"""model/embed.cu, model/product.cu and model/finish.cu."""

from typing import Any

import numpy as np

from stepgraph.kernels.model.ending import SQUARE_PARTS, Then
from stepgraph.runtime.dtypes import FLOAT32, INT32, DType, HostArray
from stepgraph.runtime.strided import numpy_at

_WIDENED_ELEMENTS = 1 << 18  # of weights at a time, so that the copy stays in the CPU's cache


def multiply(inputs: HostArray, weights: HostArray) -> HostArray:
    """`inputs @ weights.T` in float32."""
    wide = inputs.astype(FLOAT32)
    step = len(weights) if weights.dtype == FLOAT32 else max(_WIDENED_ELEMENTS // wide.shape[1], 1)
    pieces = (weights[at : at + step] for at in range(0, len(weights), step))
    return np.hstack([wide @ each.astype(FLOAT32, copy=False).T for each in pieces])


def _inverse_root(mean_square: HostArray, ending: Any) -> HostArray:
    return np.reciprocal(np.sqrt(mean_square + np.float32(ending.epsilon)))


def _rotated(ending: Any, values: HostArray) -> HostArray:
    rows, dim = len(values), ending.head_dim
    if ending.vector:
        values = values + numpy_at(ending.vector, (ending.features,), FLOAT32)
    heads = values[:, : ending.rotated].reshape(rows, -1, dim)
    if ending.head_gains:
        heads = heads * _inverse_root(np.square(heads).mean(-1, keepdims=True), ending)
        heads *= numpy_at(ending.head_gains, heads.shape[1:], FLOAT32)
    turns = numpy_at(ending.turns, (rows, 1, dim // 2), np.dtype(np.complex64))
    turned = (np.ascontiguousarray(heads).view(np.complex64) * turns).view(FLOAT32)
    return np.hstack([turned.reshape(rows, -1), values[:, ending.rotated :]])


def _end(dtype: DType, then: Then, ending: Any, sums: HostArray) -> None:
    rows, features = sums.shape
    out = numpy_at(ending.out, (rows, ending.pitch), FLOAT32 if then is Then.STORE else dtype)
    squares = numpy_at(ending.squares, (rows, SQUARE_PARTS), FLOAT32)
    if then is Then.ADD:
        residual = numpy_at(ending.residual, sums.shape, FLOAT32)
        residual += sums
        out[:] = residual * numpy_at(ending.vector, (features,), FLOAT32)
        squares[:, 0], squares[:, 1:] = np.square(residual).sum(1), 0
        return
    if ending.squares:
        sums = sums * _inverse_root(squares.sum(1, keepdims=True) / ending.hidden, ending)
    if then is Then.STORE:
        out[:, :features] = sums
    elif then is Then.ROTATE:
        out[:] = _rotated(ending, sums)
    else:
        gate, up = sums[:, ::2], sums[:, 1::2]
        out[:] = gate / (1 + np.exp(-gate)) * up


def product(dtype: DType, then: Then, rows: int, args: Any) -> None:
    depth, features = args.depth_bytes // dtype.itemsize, args.ending.features
    live = numpy_at(args.lengths, (rows,), INT32) > 0
    inputs = numpy_at(args.inputs, (rows, depth), dtype)[live]
    sums = np.zeros((rows, features), FLOAT32)
    sums[live] = multiply(inputs, numpy_at(args.weights, (features, depth), dtype))
    _end(dtype, then, args.ending, sums)


def finish(dtype: DType, then: Then, args: Any) -> None:
    _end(dtype, then, args.ending, numpy_at(args.sums, (args.rows, args.ending.features), FLOAT32))


def embed(dtype: DType, args: Any) -> None:
    rows, ending, pairs = args.rows, args.ending, args.ending.head_dim // 2
    positions = (numpy_at(args.lengths, (rows, 1), INT32) - 1).astype(FLOAT32)
    angles = (positions * numpy_at(args.frequencies, (pairs,), FLOAT32)).astype(np.float64)
    numpy_at(args.turns, (rows, pairs), np.dtype(np.complex64))[:] = np.exp(1j * angles)
    table = numpy_at(args.table, (args.vocabulary, ending.features), dtype)
    chosen = table.take(numpy_at(args.tokens, (rows,), INT32), axis=0, mode="clip")
    numpy_at(ending.residual, chosen.shape, FLOAT32)[:] = 0
    _end(dtype, Then.ADD, ending, chosen.astype(FLOAT32))
