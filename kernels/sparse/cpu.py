"""The CPU kernel of plan.cu. It splits no list."""

from typing import Any

import numpy as np

from stepgraph.kernels.attention.block_table import pages_needed_of, table_of
from stepgraph.kernels.attention.cpu import BAD_ROW
from stepgraph.kernels.common.cpu import items_at
from stepgraph.kernels.common.operands import KINDS
from stepgraph.kernels.prefill.cpu import Span
from stepgraph.runtime.arrays.dtypes import INT64
from stepgraph.runtime.arrays.strided import numpy_at


def plan(args: Any) -> None:
    shape = args.lists, args.plan.max_batch // args.lists, args.top
    strides = args.list_stride, args.token_stride, args.slots.stride
    slots = numpy_at(args.slots.data, shape, KINDS[args.slots.kind], strides).astype(INT64)
    bad = (slots >= args.slot_count).any(axis=(0, 2))
    pages_needed_of(args.plan)[:] = np.tile(np.where(bad, BAD_ROW, 0), args.lists)
    table, spans = table_of(args.plan), items_at(args.plan.spans, Span)
    for row, listed in enumerate(slots.reshape(args.plan.max_batch, args.top)):
        kept = listed[listed >= 0]
        table[row, : len(kept)], spans[row] = kept, Span(row % shape[1], 1, len(kept))
