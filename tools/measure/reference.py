"""The float64 reference for decode (reference.cu), and the error measure of every check."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import (
    BFLOAT16,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    INT8,
    INT32,
    UINT8,
    DType,
    HostArray,
)
from stepgraph.runtime.arrays.strided import numpy_at
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Launch
from stepgraph.tools.measure.timing import enqueue

_FILE = Path(__file__).with_name("reference.cu")
Operand = read_struct(_FILE, "Operand")
ReferenceArguments = read_struct(_FILE, "ReferenceArguments")
_THREADS = 512
_NO_WINDOW = 1 << 30
_IN_INTEGERS = {INT8: (8, 0), UINT8: (4, 1)}  # a number's bits, and its mantissa's

# Of `worst_error`, by the dtype of the output.
TOLERANCES = {BFLOAT16: 1e-2, FLOAT16: 2e-3, FLOAT32: 1e-5}


def _reference_on_host(given: DType, stored: DType, args: Any) -> None:
    def array(operand: Any, dtype: DType, *shape: int, dim: int = args.dim) -> HostArray:
        whole = args.layers, *shape, dim // operand.chunk, operand.chunk
        return numpy_at(operand.data, whole, dtype, tuple(operand.strides))

    def gathered(pages: Any, dtype: DType, layer: int, row: int, dim: int) -> HostArray:
        cache = array(pages, dtype, args.pages, args.page_size, args.kv_heads, dim=dim)[layer]
        columns, offsets = np.divmod(np.arange(lengths[row]), args.page_size)
        found: HostArray = cache[table[row, columns], offsets].reshape(-1, args.kv_heads, dim)
        return found

    def row_of(pages: Any, scales: Any, fresh: Any, layer: int, row: int, dim: int) -> HostArray:
        if stored == UINT8:
            pairs = gathered(pages, stored, layer, row, dim // 2)
            codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(-1, args.kv_heads, dim)
            dense: HostArray = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float64)
            dense *= gathered(scales, FLOAT8, layer, row, dim // 16).astype(FLOAT32).repeat(16, -1)
        else:
            dense = gathered(pages, stored, layer, row, dim).astype(np.float64)
            dense *= gathered(scales, FLOAT32, layer, row, 1) if scales.data else 1
        if fresh.data:
            new = array(fresh, given, args.rows, args.tokens, args.kv_heads)[layer, row, :, :, 0]
            dense[-args.tokens :] = new[max(args.tokens - len(dense), 0) :]
        return dense.transpose(1, 0, 2)

    table = numpy_at(args.table, (args.rows, args.columns), INT32)
    lengths = numpy_at(args.lengths, (args.rows,), INT32).tolist()
    q = array(args.q, given, args.rows, args.tokens, args.heads)
    out = numpy_at(args.out, (*q.shape[:4], args.value_dim), FLOAT32)
    grouped = args.tokens, args.kv_heads, args.heads // args.kv_heads
    per_head = *grouped[1:], 1
    for layer, row in np.ndindex(args.layers, args.rows):
        keys = row_of(args.keys, args.key_scales, args.new_k, layer, row, args.dim)
        queries = q[layer, row].astype(np.float64).reshape(*grouped, args.dim)
        scores = queries @ keys.transpose(0, 2, 1) / np.sqrt(args.dim)
        positions = np.arange(lengths[row] - args.tokens, lengths[row])
        distance = positions[:, None, None, None] - np.arange(lengths[row])
        if args.soft_cap:
            scores = args.soft_cap * np.tanh(scores / args.soft_cap)
        if args.slopes:
            scores -= numpy_at(args.slopes, per_head, FLOAT32) * distance
        weights = np.where((distance >= 0) & (distance < args.window), np.exp(scores), 0)
        total = weights.sum(-1, keepdims=True)
        if args.sinks:
            total += np.exp(numpy_at(args.sinks, per_head, FLOAT32).astype(np.float64))
        sums = weights @ row_of(
            args.values, args.value_scales, args.new_v, layer, row, args.value_dim
        )
        out[layer, row] = np.where(total > 0, sums / total, 0).reshape(out.shape[2:])


@functools.cache
def reference_template(given: DType, stored: DType) -> Template:
    """A `stored` uint8 is two E2M1 numbers."""
    config: dict[str, int | str] = {"kThreads": _THREADS}
    for role, dtype in ("Given", given), ("Stored", stored):
        sizes = _IN_INTEGERS.get(dtype) or (8 * dtype.itemsize, int(ml_dtypes.finfo(dtype).nmant))
        config[f"k{role}Bits"], config[f"k{role}MantissaBits"] = sizes
    cpu_kernel = functools.partial(_reference_on_host, given, stored)
    return Template(_FILE, "reference", ReferenceArguments, cpu_kernel, config)


def _operand(array: sg.Array | None) -> Any:
    if array is None:
        return Operand()
    if array.ndim == 5:
        array = array[..., None, :]
    layer_stride = array.strides[0] if len(array) > 1 else 0
    return bind(
        Operand, data=array, strides=(layer_stride, *array.strides[1:]), chunk=array.shape[-1]
    )


def expected_output(
    q: sg.Array,
    keys: sg.Array,
    values: sg.Array,
    table: HostArray,
    lengths: HostArray,
    *,
    scales: Sequence[sg.Array | None] = (None, None),
    new_k: sg.Array | None = None,
    new_v: sg.Array | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: sg.Array | None = None,
    alibi_slopes: sg.Array | None = None,
) -> HostArray:
    """Every layer's output, computed in float64, as float32 [layer, row, token, head, dim].

    `q`, `new_k` and `new_v` are [layer, row, token, head, dim]; one layer of them serves all.
    `keys` and `values` are [layer, page, token, head, dim], where dim may be cut into two axes.
    Their `scales` have those axes too.
    """
    device, layers = q.place, len(keys)
    indices = [sg.asarray(np.ascontiguousarray(each, INT32), device) for each in (table, lengths)]
    value_dim = math.prod(values.shape[4:]) * (2 if values.dtype == UINT8 else 1)
    out = sg.empty((layers, *q.shape[1:-1], value_dim), FLOAT32, device)
    operands = {"q": q, "keys": keys, "values": values, "new_k": new_k, "new_v": new_v}
    operands |= {"key_scales": scales[0], "value_scales": scales[1]}
    args = bind(
        ReferenceArguments,
        **{name: _operand(array) for name, array in operands.items()},
        table=indices[0],
        lengths=indices[1],
        sinks=sinks,
        slopes=alibi_slopes,
        out=out,
        soft_cap=soft_cap or 0,
        window=min(window or _NO_WINDOW, _NO_WINDOW),
        columns=table.shape[1],
        value_dim=value_dim,
    )
    args.rows, args.tokens, args.heads, args.dim = q.shape[1:]
    args.layers, args.pages, args.page_size, args.kv_heads = keys.shape[:4]
    template, grid = reference_template(q.dtype, keys.dtype), (math.prod(q.shape[1:4]), layers)
    enqueue(Launch(template, device, grid, _THREADS, args))
    return out.numpy()


def as_rows(
    table: HostArray, lengths: HostArray, query_starts: HostArray, tokens: HostArray
) -> tuple[HostArray, HostArray]:
    """A table and lengths in which each of a ragged step's `tokens` ends a row of its own."""
    rows = np.searchsorted(query_starts, tokens, side="right") - 1
    return table[rows], lengths[rows] - (query_starts[rows + 1] - 1 - tokens)


def worst_error(out: HostArray, expected: HostArray) -> float:
    """The largest relative error of any head of any row. It is infinite if `out` holds NaN."""
    if not expected.any():  # data that was never made must not agree with an idle kernel
        return float("inf")
    with np.errstate(all="ignore"):
        difference = out.astype(FLOAT32).reshape(expected.shape) - expected
        wrong, right = (np.einsum("...i,...i", each, each) for each in (difference, expected))
        worst = float(np.sqrt(np.where(wrong == 0, 0, wrong / right).max()))
    return float("inf") if np.isnan(worst) else worst
