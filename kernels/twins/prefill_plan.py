"""prefill/plan.cu."""

from itertools import pairwise
from typing import Any

import numpy as np

from stepgraph.kernels.prefill.structs import Span, Totals
from stepgraph.kernels.twins.operands import read_values
from stepgraph.kernels.twins.plan import items_at, prepare_rows, read_lengths, table_of
from stepgraph.runtime.dtypes import INT32, INT64
from stepgraph.runtime.memory import ceil_div
from stepgraph.runtime.strided import numpy_at


def _starts(args: Any) -> list[int]:
    """For every row and the end; -1 if one is missing or out of range."""
    rows = np.arange(args.plan.max_batch + 1)
    if args.even_rows >= 0:
        starts = np.minimum(rows, args.even_rows) * args.even_tokens
    elif not args.queries.data:
        starts = np.full_like(rows, -1 if args.rows else 0)
    else:
        starts = read_values(args.queries, args.rows + 1, INT64)[np.minimum(rows, args.rows)]
        starts[(starts < 0) | (starts > args.max_tokens) | ((rows == 0) & (starts != 0))] = -1
    return [*map(int, starts)]


def plan(args: Any) -> None:
    batch, starts = args.plan.max_batch, _starts(args)
    lengths = read_lengths(args)
    lengths += [0] * (batch - len(lengths))
    if args.snapshot:
        snapshot = numpy_at(args.snapshot, (batch,), INT32)
        snapshot[:] = lengths
        if args.queries.data:
            snapshot[: args.rows] = -1
    if args.own_pages:
        table_of(args.plan)[:, 0] = np.arange(batch)
    if args.even_rows >= 0:
        lengths[args.even_rows :] = [-1 if each else 0 for each in lengths[args.even_rows :]]
    counts = [-1 if a < 0 or b < a else b - a for a, b in pairwise(starts)]
    live = {row.number: row for row in prepare_rows(args, lengths, [max(x, 0) for x in counts])}
    spans, tiles, key_tiles = items_at(args.plan.spans, Span), 0, 0
    for number, count in enumerate(counts):
        row = live.get(number)
        begin = row.begin if row else 0
        spans[number] = Span(starts[number], count, lengths[number], begin, tiles, key_tiles)
        tiles += ceil_div(max(count, 0) * args.group, args.tile_queries)
        if row and args.tile_keys:
            key_tiles += ceil_div(row.length - begin, args.tile_keys)
    totals = Totals(args.rows, starts[-1], tiles, key_tiles)
    items_at(args.plan.totals, Totals)[0] = Totals(args.rows, broken=1) if -1 in counts else totals
