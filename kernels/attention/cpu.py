"""CPU kernels: merge_states.cu, and the parts that decode, prefill and backward share."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from stepgraph.kernels.attention import softmax
from stepgraph.kernels.attention.block_table import (
    Slots,
    errors_of,
    pages_needed_of,
    slots_of,
    store_table,
    table_of,
)
from stepgraph.kernels.attention.call import Variant
from stepgraph.kernels.attention.kv_format import PagesAt
from stepgraph.kernels.attention.mask import key_range, make_mask
from stepgraph.kernels.common.cpu import read_vector, tensor_at
from stepgraph.kernels.common.operands import KERNELS, KINDS, VectorView
from stepgraph.kernels.formats.cpu import pages_at
from stepgraph.runtime.arrays.dtypes import DS_MLA, FLOAT32, INT32, INT64, DType, HostArray
from stepgraph.runtime.arrays.strided import numpy_at
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_constant

BAD_ROW = read_constant(KERNELS / "attention/step.cuh", "kBadRow")


def merge_states(args: Any) -> None:
    if not args.queries:
        return

    def view(rows: Any, kind: int, dim: int) -> HostArray:
        batch = args.queries // (args.tokens * args.heads)
        return tensor_at(rows, (batch, args.tokens, args.heads, dim), KINDS[kind])

    inputs, result = args.inputs[: args.count], args.result
    lses = np.stack([view(each.lse, each.lse_kind, 1).astype(FLOAT32) for each in inputs])
    highest = np.fmax.reduce(lses, initial=np.finfo(np.float32).min)
    is_sink = np.reshape([not each.out.data for each in inputs], (-1, 1, 1, 1, 1))
    weights = np.where(is_sink & (lses == highest), 1, np.exp(lses - highest))
    total = weights.sum(0)
    merged = np.zeros((*total.shape[:-1], args.dim), FLOAT32)
    for each, share in zip(inputs, weights / np.where(total == 0, 1, total), strict=True):
        if each.out.data:
            out = view(each.out, each.out_kind, args.dim).astype(FLOAT32)
            merged += np.where(share == 0, 0, share * out)
    view(result.out, result.out_kind, args.dim)[...] = merged
    view(result.lse, result.lse_kind, 1)[...] = highest + np.log(total)


class KeySpan(NamedTuple):
    number: int
    begin: int
    length: int
    queries: int


def read_lengths(args: Any) -> list[int]:
    """Stores the table first. A length is -1 if it is negative, or more than the table holds."""
    if args.progress:
        numpy_at(args.progress, (1,), INT64)[0] = args.position
    if args.table.given:
        store_table(args.plan, args.table)
    given = VectorView.from_buffer_copy(args.lengths)
    given.data = given.data or ctypes.addressof(args.few_lengths)
    lengths = read_vector(given, args.rows, INT64)
    rows, width = numpy_at(args.plan.table_shape, (2,), INT32).tolist()
    room = np.where(np.arange(args.rows) < rows, min(width * args.page_size, args.max_length), 0)
    return [*map(int, np.where((lengths < 0) | (lengths > room), -1, lengths))]


def prepare_rows(
    args: Any, lengths: list[int], counts: list[int], begins: list[int] | None = None
) -> list[KeySpan]:
    """Fills in `pages_needed`, flags the bad rows, and returns those that see a key.

    The rows' keys start at `begins`, or else where the window does.
    """
    table, needed = table_of(args.plan), pages_needed_of(args.plan)
    needed[:] = 0
    rows, mask = [], make_mask(args.window)
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if length < 0:
            needed[row], errors_of(args.plan)[row] = BAD_ROW, 1
        elif length and count:
            begin = begins[row] if begins else int(key_range(mask, length - count, length)[0])
            columns = slice(begin // args.page_size, ceil_div(length, args.page_size))
            needed[row] = table[row, columns].max() + 1
            rows.append(KeySpan(row, begin, length, count))
    return rows


class Tokens(NamedTuple):
    """Adjacent tokens of one row."""

    row: int
    start: int  # among all tokens
    size: int

    def of(self, rows: Any, heads: int, dim: int, dtype: DType) -> HostArray:
        first = (rows.data or 0) + self.row * rows.batch + self.start * rows.token
        strides = rows.token, rows.head, rows.element
        return numpy_at(first, (self.size, heads, dim), dtype, strides)


def caches(variant: Variant, args: Any) -> list[PagesAt]:
    """The keys, and the values unless they are part of the same record."""
    shape, dtype = (args.page_count, args.page_size, args.kv_heads), variant.kv_dtype
    keys = pages_at(
        args.k_pages, (*shape, variant.head_dim), dtype, args.k_scale, args.k_slot_scales
    )
    if dtype == DS_MLA:
        return [keys]
    shape_of_values = *shape, variant.value_dim
    return [keys, pages_at(args.v_pages, shape_of_values, dtype, args.v_scale, args.v_slot_scales)]


def store_new(variant: Variant, args: Any, tokens: Tokens, first: int) -> None:
    """Stores `tokens` of new_k and new_v from position `first` of their row on."""
    slots = slots_of(args.plan, tokens.row, first, first + tokens.size, args.page_size)
    given = [(args.new_k, variant.head_dim), (args.new_v, variant.value_dim)][: 2 - variant.latent]
    for cache, (new, dim) in zip(caches(variant, args), given, strict=False):
        cache.store(slots, tokens.of(new, args.kv_heads, dim, variant.dtype))


def load_slots(variant: Variant, args: Any, slots: Slots) -> list[HostArray]:
    """The real keys and values, each [KV head, token, dim]."""
    loaded = [cache.load(slots).swapaxes(0, 1) for cache in caches(variant, args)]
    return [loaded[0], loaded[-1][..., : variant.value_dim]]


def load_row(variant: Variant, args: Any, row: int, begin: int, end: int) -> list[HostArray]:
    """Those at positions [begin, end)."""
    return load_slots(variant, args, slots_of(args.plan, row, begin, end, args.page_size))


def write_result(results: Any, tokens: Tokens, state: softmax.SoftmaxState, dtype: DType) -> None:
    (out, lse), (_, heads, dim) = softmax.finalized(state, results.sinks), state.value.shape
    tokens.of(results.out, heads, dim, dtype)[...] = out
    if results.lse.data:
        tokens.of(results.lse, heads, 1, FLOAT32)[...] = lse
