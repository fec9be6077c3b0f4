"""CPU kernels of a model's forward pass."""

import math
from typing import Any

import numpy as np

from stepgraph.kernels.model.epilogue import SQUARE_PARTS, EpilogueKind
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32, UINT8, DType, HostArray
from stepgraph.runtime.arrays.strided import numpy_at

_WIDENED_ELEMENTS = 1 << 18  # of weights at a time, so that the copy stays in the CPU's cache
_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)


def multiply(inputs: HostArray, weights: HostArray, *, invariant: bool = False) -> HostArray:
    """`inputs @ weights.T` in float32. BLAS orders its sums by the shape, so if `invariant` each
    row is a product of its own.
    """
    wide = inputs.astype(FLOAT32)[:, None] if invariant else inputs.astype(FLOAT32)
    step = len(weights) if weights.dtype == FLOAT32 else max(_WIDENED_ELEMENTS // wide.shape[-1], 1)
    pieces = (weights[at : at + step] for at in range(0, len(weights), step))
    sums = [wide @ each.astype(FLOAT32, copy=False).T for each in pieces]
    return np.concatenate(sums, axis=-1).reshape(len(inputs), len(weights))


def _inverse_root(mean_square: HostArray, epilogue: Any) -> HostArray:
    return np.reciprocal(np.sqrt(mean_square + np.float32(epilogue.epsilon)))


def row_scales(epilogue: Any, rows: int) -> HostArray:
    """Of RMSNorm, as a column."""
    squares = numpy_at(epilogue.squares, (rows, SQUARE_PARTS), FLOAT32)
    return _inverse_root(squares.sum(1, keepdims=True) / epilogue.hidden, epilogue)


def _rotated(epilogue: Any, values: HostArray) -> HostArray:
    rows, dim = len(values), epilogue.head_dim
    if epilogue.vector:
        values = values + numpy_at(epilogue.vector, (epilogue.features,), FLOAT32)
    heads = values[:, : epilogue.rotated].reshape(rows, -1, dim)
    if epilogue.head_norm_weights:
        heads = heads * _inverse_root(np.square(heads).mean(-1, keepdims=True), epilogue)
        heads *= numpy_at(epilogue.head_norm_weights, heads.shape[1:], FLOAT32)
    cos_sin = numpy_at(epilogue.cos_sin, (rows, 1, dim // 2), np.dtype(np.complex64))
    rotated = (np.ascontiguousarray(heads).view(np.complex64) * cos_sin).view(FLOAT32)
    return np.hstack([rotated.reshape(rows, -1), values[:, epilogue.rotated :]])


def apply_epilogue(dtype: DType, kind: EpilogueKind, epilogue: Any, sums: HostArray) -> None:
    rows, features = sums.shape
    stored = FLOAT32 if kind is EpilogueKind.STORE else dtype
    out = numpy_at(epilogue.out, (rows, epilogue.pitch), stored)
    squares = numpy_at(epilogue.squares, (rows, SQUARE_PARTS), FLOAT32)
    if kind is EpilogueKind.ADD:
        residual = numpy_at(epilogue.residual, sums.shape, FLOAT32)
        residual += sums + numpy_at(epilogue.bias, (features,), FLOAT32) if epilogue.bias else sums
        out[:] = residual * numpy_at(epilogue.vector, (features,), FLOAT32)
        squares[:, 0], squares[:, 1:] = np.square(residual).sum(1), 0
        return
    if epilogue.squares:
        sums = sums * row_scales(epilogue, rows)
    if kind is EpilogueKind.STORE:
        out[:, :features] = sums
    elif kind is EpilogueKind.ROTATE:
        out[:] = _rotated(epilogue, sums)
    else:
        gate, up = sums[:, ::2], sums[:, 1::2]
        gelu = kind is EpilogueKind.GELU
        argument = _GELU_SLOPE * gate * (1 + 0.044715 * gate * gate) if gelu else gate
        out[:] = gate / (1 + np.exp(-argument)) * up


def product(dtype: DType, kind: EpilogueKind, rows: int, args: Any) -> None:
    depth, features = args.depth_bytes // dtype.itemsize, args.epilogue.features
    live = numpy_at(args.lengths, (rows,), INT32) > 0
    inputs = numpy_at(args.inputs, (rows, depth), dtype)[live]
    sums = np.zeros((rows, features), FLOAT32)
    sums[live] = multiply(inputs, numpy_at(args.weights, (features, depth), dtype))
    apply_epilogue(dtype, kind, args.epilogue, sums)


def finish(dtype: DType, sum_dtype: DType, kind: EpilogueKind, args: Any) -> None:
    sums = numpy_at(args.sums, (args.rows, args.epilogue.features), sum_dtype)
    apply_epilogue(dtype, kind, args.epilogue, sums.astype(FLOAT32, copy=False))


def embed(dtype: DType, args: Any) -> None:
    rows, epilogue, pairs = args.rows, args.epilogue, args.epilogue.head_dim // 2
    positions = (numpy_at(args.lengths, (rows, 1), INT32) - 1).astype(FLOAT32)
    angles = (positions * numpy_at(args.frequencies, (pairs,), FLOAT32)).astype(np.float64)
    numpy_at(args.cos_sin, (rows, pairs), np.dtype(np.complex64))[:] = np.exp(1j * angles)
    table = numpy_at(args.table, (args.vocabulary, epilogue.features), dtype)
    chosen = table.take(numpy_at(args.tokens, (rows,), INT32), axis=0, mode="clip")
    numpy_at(epilogue.residual, chosen.shape, FLOAT32)[:] = 0
    apply_epilogue(dtype, EpilogueKind.ADD, epilogue, chosen.astype(FLOAT32) * args.scale)


def residual(dtype: DType, args: Any) -> None:
    epilogue, shape, features = args.epilogue, (args.rows, args.terms), args.epilogue.features
    terms = numpy_at(args.sums, (*shape, features), FLOAT32)
    if args.shares:
        shares = numpy_at(args.shares, (*shape, 1), FLOAT32)
        terms = np.where(shares == 0, 0, shares * terms)
    sums = terms.sum(1)
    if args.norm_weight:
        sums *= _inverse_root(np.square(sums).mean(1, keepdims=True), epilogue)
        sums *= numpy_at(args.norm_weight, (features,), FLOAT32)
    apply_epilogue(dtype, EpilogueKind.ADD, epilogue, sums)


def gather(args: Any) -> None:
    tokens = numpy_at(args.chosen, (args.rows,), INT32)
    for target, source, size in (
        (args.attended, args.all_attended, args.attended_bytes),
        (args.residual, args.all_residual, args.residual_bytes),
    ):
        chosen = numpy_at(source, (args.tokens, size), UINT8).take(tokens, axis=0, mode="clip")
        numpy_at(target, chosen.shape, UINT8)[:] = chosen
    numpy_at(args.squares, (args.rows, SQUARE_PARTS), FLOAT32)[:] = 0
