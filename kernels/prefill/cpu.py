"""CPU kernels of plan.cu, store.cu and forward.cu, in float32. A tile has all the heads."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from stepgraph.kernels.attention import softmax
from stepgraph.kernels.attention.block_table import errors_of, pages_needed_of, table_of
from stepgraph.kernels.attention.call import Variant
from stepgraph.kernels.attention.cpu import (
    Tokens,
    load_row,
    load_slots,
    prepare_rows,
    read_lengths,
    store_new,
    write_result,
)
from stepgraph.kernels.attention.geometry import MAX_LENGTH
from stepgraph.kernels.attention.mask import key_range, tree_positions, tree_visibility
from stepgraph.kernels.attention.score import Pairs, scores_of
from stepgraph.kernels.common.cpu import items_at, read_vector
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.dtypes import BOOL, INT32, INT64, HostArray
from stepgraph.runtime.arrays.strided import numpy_at
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct

Span, Totals = (read_struct(KERNELS / "prefill/plan.cuh", name) for name in ("Span", "Totals"))
RowRanges = read_struct(KERNELS / "prefill/plan.cuh", "RowRanges")
_TILE_TOKENS = 64


class Tile(NamedTuple):
    tokens: Tokens
    keys: slice | HostArray  # among its row's from `begin` on: those that any of its queries sees
    pairs: Pairs


def ranges_of(plan: Any, start: int, count: int) -> HostArray:
    """The snapshot of `key_ranges` for these tokens."""
    return numpy_at(plan.ranges + 8 * start, (count, 2), INT32)


def totals_of(problem: Any) -> Any:
    return items_at(problem.plan.totals, Totals)[0]


def query_rows(problem: Any) -> Iterator[tuple[Tokens, Any, bool]]:
    """For each row with queries: those within q, its span, and whether it is bad."""
    if totals_of(problem).broken:
        return
    needed = pages_needed_of(problem.plan)
    for row, span in enumerate(items_at(problem.plan.spans, Span)[: problem.plan.max_batch]):
        if span.count:
            size = max(0, min(span.count, problem.tokens - span.start))
            bad = needed[row] > problem.page_count or size < span.count
            errors_of(problem.plan)[row] |= bad
            yield Tokens(row, span.start, size), span, bad


def spare_tokens(problem: Any) -> tuple[Tokens, bool]:
    """The tokens that no row has, and whether the step is broken."""
    totals = totals_of(problem)
    errors_of(problem.plan)[: totals.rows] |= totals.broken
    return Tokens(0, totals.tokens, max(0, problem.tokens - totals.tokens)), bool(totals.broken)


def _row_ranges(problem: Any, span: Any) -> tuple[HostArray, HostArray]:
    """The first key that each of a row's queries sees, and the end of them."""
    if totals_of(problem).ranged and span.length > 0:
        begins, ends = ranges_of(problem.plan, span.start, span.count).T
        return begins, ends
    return key_range(problem.mask, np.arange(span.length - span.count, span.length), span.length)


def tiles_of(problem: Any, row: int, span: Any, tokens: int = _TILE_TOKENS) -> Iterator[Tile]:
    begins, ends = _row_ranges(problem, span)
    ranged, tree = totals_of(problem).ranged, None
    if span.count <= problem.tree_tokens:
        tree = Tokens(row, span.start, span.count).of(problem.tree_mask, 1, span.count, BOOL)[:, 0]
    for first in range(0, span.count, tokens):
        own = slice(first, first + tokens)
        low, high = (begins[own].min(), ends[own].max()) if tree is None else (0, span.length)
        keys = np.arange(max(low, span.begin), high)
        seen = (begins[own, None] <= keys) & (keys < ends[own, None])
        q_pos, k_pos = np.arange(span.length - span.count, span.length), keys
        if tree is not None:
            window = MAX_LENGTH if ranged else problem.mask.window
            in_tree = tree_visibility(tree, span.length, window, keys)[0][own]
            seen = seen & in_tree if ranged else in_tree
            q_pos, k_pos = tree_positions(tree, span.length, keys)
        used = np.flatnonzero(seen.any(0))
        some: slice | HostArray = keys[used] - span.begin
        if len(used) and used[-1] - used[0] < len(used):  # without gaps, nothing need be copied
            some = slice(keys[used[0]] - span.begin, keys[used[-1]] + 1 - span.begin)
        distance = q_pos[own, None] - k_pos[used]
        distance = np.abs(distance) if tree is None else distance
        pairs = Pairs(row, seen[:, used], distance, q_pos[own], k_pos[used])
        yield Tile(Tokens(row, span.start + first, len(seen)), some, pairs)


def store(variant: Variant, problem: Any) -> None:
    for tokens, span, bad in query_rows(problem):
        if not bad:
            count = min(span.count, span.length)
            last = Tokens(tokens.row, span.start + span.count - count, count)
            store_new(variant, problem, last, span.length - count)


def _attend_list(
    variant: Variant, problem: Any, q: HostArray, row: int, heads: slice
) -> softmax.SoftmaxState:
    """The queries of some KV heads, to one list."""
    length = items_at(problem.plan.spans, Span)[row].length
    slots = np.divmod(table_of(problem.plan)[row, :length], problem.page_size)
    keys, values = (each[heads] for each in load_slots(variant, problem, slots))
    seen = np.ones((1, length), bool)
    unplaced = Pairs(row, seen, seen, np.zeros(1), seen[0])  # no score of a list has positions
    scores, _ = scores_of(
        variant.score, problem.score, softmax.by_head(q, keys.swapaxes(1, 2)), unplaced
    )
    return softmax.partial_state(scores, seen, values)


def _forward_listed(variant: Variant, problem: Any) -> None:
    lists = problem.kv_heads if problem.plan.head_rows else 1
    heads = problem.kv_heads // lists
    for token in range(problem.tokens):
        own = Tokens(0, token, 1)
        state = softmax.idle((1, problem.query_heads, variant.value_dim), True)
        if not pages_needed_of(problem.plan)[token]:
            q = own.of(problem.q, problem.query_heads, variant.head_dim, variant.dtype)
            states = [
                _attend_list(
                    variant,
                    problem,
                    queries,
                    token + i * problem.tokens,
                    slice(i * heads, (i + 1) * heads),
                )
                for i, queries in enumerate(np.split(q, lists, axis=1))
            ]
            state = softmax.SoftmaxState(
                *(np.concatenate(x, axis=1) for x in zip(*states, strict=True))
            )
        write_result(problem.results, own, state, variant.dtype)


def forward(variant: Variant, invariant: bool, problem: Any) -> None:
    """If `invariant` it takes a token at a time, so that each product has that token's shapes."""
    if variant.listed:
        return _forward_listed(variant, problem)
    results, head = problem.results, (problem.query_heads, variant.value_dim)
    spare, broken = spare_tokens(problem)
    write_result(results, spare, softmax.idle((spare.size, *head), broken), variant.dtype)
    for tokens, span, bad in query_rows(problem):
        if bad:
            write_result(results, tokens, softmax.idle((tokens.size, *head), True), variant.dtype)
            continue
        keys, values = load_row(variant, problem, tokens.row, span.begin, span.length)
        for tile in tiles_of(problem, tokens.row, span, 1 if invariant else _TILE_TOKENS):
            q = tile.tokens.of(problem.q, problem.query_heads, variant.head_dim, variant.dtype)
            products = softmax.by_head(q, keys[:, tile.keys].swapaxes(1, 2))
            scores, _ = scores_of(variant.score, problem.score, products, tile.pairs)
            state = softmax.partial_state(scores, tile.pairs.seen, values[:, tile.keys])
            write_result(results, tile.tokens, state, variant.dtype)


def _starts(args: Any) -> list[int]:
    """For every row and the end; -1 if one is missing or out of range."""
    rows = np.arange(args.plan.max_batch + 1)
    if args.even_rows >= 0:
        starts = np.minimum(rows, args.even_rows) * args.even_tokens
    elif not args.queries.data and args.one_query:
        starts = np.minimum(rows, args.rows)
    elif not args.queries.data:
        starts = np.full_like(rows, -1 if args.rows else 0)
    else:
        starts = read_vector(args.queries, args.rows + 1, INT64)[np.minimum(rows, args.rows)]
        starts[(starts < 0) | (starts > args.max_tokens) | ((rows == 0) & (starts != 0))] = -1
    return [*map(int, starts)]


def given_spans(args: Any) -> tuple[list[int], list[int], list[int]]:
    """The starts, with the end; the counts; and the lengths. Any may be -1, as in spans.cuh."""
    batch, starts = args.plan.max_batch, _starts(args)
    lengths = read_lengths(args)
    lengths += [0] * (batch - len(lengths))
    if args.even_rows >= 0:
        lengths[args.even_rows :] = [-1 if each else 0 for each in lengths[args.even_rows :]]
    return starts, [-1 if a < 0 or b < a else b - a for a, b in pairwise(starts)], lengths


def plan(args: Any) -> None:
    batch, (starts, counts, lengths), begins = args.plan.max_batch, given_spans(args), None
    if ranged := items_at(args.owner, Totals)[0].ranged if args.owner else args.ranged:
        rows = items_at(args.plan.row_ranges, RowRanges)[:batch]
        begins = [each.begin for each in rows]
        for number, own in enumerate(rows):
            fits = (own.start, own.count) == (starts[number], counts[number])
            if lengths[number] > 0 and counts[number] > 0 and not fits:
                lengths[number] = -1
    if args.snapshot:
        snapshot = numpy_at(args.snapshot, (batch,), INT32)
        snapshot[:] = lengths
        if args.queries.data:
            snapshot[: args.rows] = -1
    if args.own_pages:
        table_of(args.plan)[:, 0] = np.arange(batch)
    found = prepare_rows(args, lengths, [max(x, 0) for x in counts], begins)
    live = {row.number: row for row in found}
    spans, tiles, key_tiles = items_at(args.plan.spans, Span), 0, 0
    for number, count in enumerate(counts):
        row = live.get(number)
        begin = row.begin if row else 0
        spans[number] = Span(starts[number], count, lengths[number], begin, tiles, key_tiles)
        tiles += ceil_div(max(count, 0) * args.group, args.tile_queries)
        if row and args.tile_keys:
            key_tiles += ceil_div(row.length - begin, args.tile_keys)
    totals = Totals(args.rows, starts[-1], tiles, key_tiles, first_spare=starts[-1])
    totals = Totals(args.rows, broken=1) if -1 in counts else totals
    totals.ranged = ranged
    items_at(args.plan.totals, Totals)[0] = totals
