"""CPU kernels of plan.cu, split_kv.cu and combine.cu, in float32, for all heads at once."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from stepgraph.kernels.attention import softmax
from stepgraph.kernels.attention.block_table import errors_of, pages_needed_of
from stepgraph.kernels.attention.call import Variant
from stepgraph.kernels.attention.cpu import (
    KeySpan,
    Tokens,
    load_row,
    prepare_rows,
    read_lengths,
    store_new,
    write_result,
)
from stepgraph.kernels.attention.mask import sees, tree_positions, tree_visibility
from stepgraph.kernels.attention.score import Pairs, scores_of
from stepgraph.kernels.attention.softmax import SoftmaxState
from stepgraph.kernels.common.cpu import items_at, read_vector
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.kernels.decode.tiling import TILE_TOKENS
from stepgraph.runtime.arrays.dtypes import BOOL, FLOAT32, INT32, INT64, DType, HostArray
from stepgraph.runtime.arrays.strided import numpy_at
from stepgraph.runtime.cuda.memory import ceil_div, round_up
from stepgraph.runtime.jit.structs import read_constant, read_struct

_PLAN_FILE = KERNELS / "decode/plan.cuh"
Segment, Share, MergeTask = (read_struct(_PLAN_FILE, x) for x in ("Segment", "Share", "MergeTask"))
_PARTS_PER_LANE = read_constant(_PLAN_FILE, "kPartsPerLane")


def _bad_rows(args: Any) -> HostArray:
    needed = pages_needed_of(args.plan)
    beyond_q = np.arange(len(needed)) >= args.batch
    bad: HostArray = (needed > args.page_count) | ((needed > 0) & beyond_q)
    return bad


def _partial(args: Any, slot: int, shape: tuple[int, ...]) -> SoftmaxState:
    values = numpy_at(args.partials.values, (slot + 1, *shape), FLOAT32)[slot]
    stats = numpy_at(args.partials.stats, (slot + 1, *shape[:2], 2), FLOAT32)[slot]
    return SoftmaxState(stats[..., :1], stats[..., 1:], values)


def _visibility(variant: Variant, args: Any, segment: Any) -> Pairs:
    """scores.cuh's masks: whether each query token sees each key, and how far back it is."""
    first_new, queries = segment.length - segment.count, np.arange(variant.query_tokens)
    keys = np.arange(segment.begin, segment.end)
    in_use = (queries < segment.count) & (first_new + queries >= 0)
    q_pos, k_pos = first_new + queries, keys
    distance = q_pos[:, None] - keys
    seen = sees(args.mask, distance)
    if variant.tree:
        count = segment.count
        tree = Tokens(segment.row, 0, count).of(args.tree_mask, 1, count, BOOL)[:, 0]
        seen[:count], distance[:count] = tree_visibility(
            tree, segment.length, args.mask.window, keys
        )
        q_pos[:count], k_pos = tree_positions(tree, segment.length, keys)
    return Pairs(segment.row, seen & in_use[:, None], distance, q_pos, k_pos)


def _attend(variant: Variant, args: Any, segment: Any, tokens: Tokens) -> SoftmaxState:
    first_new = segment.length - segment.count
    if args.new_k.data and (first := max(first_new, segment.begin)) < segment.end:
        store_new(variant, args, Tokens(segment.row, first - first_new, segment.end - first), first)
    keys, values = load_row(variant, args, segment.row, segment.begin, segment.end)
    q = tokens.of(args.q, args.query_heads, variant.head_dim, variant.dtype)
    pairs = _visibility(variant, args, segment)
    scores, _ = scores_of(variant.score, args.score, softmax.by_head(q, keys.swapaxes(1, 2)), pairs)
    return softmax.partial_state(scores, pairs.seen, values)


def split(variant: Variant, args: Any) -> None:
    bad = _bad_rows(args)
    for worker in range(args.workers):
        for segment in segments_of(args.plan, worker):
            if bad[segment.row]:
                continue
            tokens = Tokens(segment.row, 0, variant.query_tokens)
            state = _attend(variant, args, segment, tokens)
            if segment.slot < 0:
                write_result(args.results, tokens, state, variant.dtype)
                continue
            partial = _partial(args, segment.slot, state.value.shape)
            for target, source in zip(partial, state, strict=True):
                target[...] = source


def merge(dtype: DType, args: Any) -> None:
    shape = args.query_tokens, args.query_heads, 4 * args.columns
    bad = _bad_rows(args)
    errors_of(args.plan)[bad] = 1
    idle = bad | (pages_needed_of(args.plan) == 0)
    for row in np.flatnonzero(idle[: args.batch]).tolist():
        write_result(args.results, Tokens(row, 0, shape[0]), softmax.idle(shape, bad[row]), dtype)
    count = int(numpy_at(args.plan.task_count, (), INT32))
    for task in items_at(args.plan.tasks, MergeTask)[:count]:
        if task.slice == 0 and not bad[task.row]:  # all slices at once
            parts = [_partial(args, task.slot + part, shape) for part in range(task.parts)]
            write_result(args.results, Tokens(task.row, 0, shape[0]), softmax.merged(parts), dtype)


def _tiles(row: KeySpan) -> int:
    return ceil_div(row.length, TILE_TOKENS) - row.begin // TILE_TOKENS


def segments_of(plan: Any, worker: int) -> Iterator[Any]:
    share = items_at(plan.shares, Share)[worker]
    if share.first.end:
        yield share.first
        yield from items_at(plan.segments, Segment)[share.next : share.stop]


def _partition_starts(params: Any, row: KeySpan) -> range:
    least = ceil_div(row.length - row.begin, params.max_parts)
    tokens = round_up(least, TILE_TOKENS) if least > params.partition else params.partition
    return range(row.begin, row.length, tokens)


def _cost(params: Any, row: KeySpan) -> int:
    parts = len(_partition_starts(params, row)) if params.partition else 1
    return _tiles(row) + int(params.row_cost) * parts


def _split_row(params: Any, row: KeySpan, start: int, share: int) -> Iterator[tuple[int, int, int]]:
    """The worker, first token and end of each part of a row at `start` on the line."""
    if params.partition:
        starts = _partition_starts(params, row)
        for part, begin in enumerate(starts):
            middle = (2 * part + 1) * _cost(params, row) // (2 * len(starts))
            worker = min((start + middle) // share, params.workers - 1)
            yield worker, begin, min(row.length, begin + starts.step)
        return
    for worker in range(start // share, (start + _tiles(row) - 1) // share + 1):
        tile = row.begin // TILE_TOKENS + worker * share - start
        end = min((tile + share) * TILE_TOKENS, row.length)
        yield worker, max(tile * TILE_TOKENS, row.begin), end


def schedule_stream_k(plan: Any, params: Any, rows: list[KeySpan]) -> None:
    total = sum(_cost(params, row) for row in rows)
    share = max(ceil_div(total - params.row_cost, params.workers), params.min_share)
    shares, segments = items_at(plan.shares, Share), items_at(plan.segments, Segment)
    for worker in range(params.workers):
        shares[worker] = Share()
    start = index = slot = tasks = 0
    for row in rows:
        parts = list(_split_row(params, row, start, share))
        start += _cost(params, row)
        for part, (worker, begin, end) in enumerate(parts):
            own_slot = slot + part if len(parts) > 1 else -1
            segments[index] = Segment(row.number, begin, end, row.length, row.queries, own_slot)
            if not shares[worker].stop:
                shares[worker] = Share(first=segments[index], next=index + 1)
            index += 1
            shares[worker].stop = index
        if len(parts) > 1:
            lanes = min(32, 1 << (ceil_div(len(parts), _PARTS_PER_LANE) - 1).bit_length())
            for lane in range(lanes):
                task = MergeTask(row.number, slot, len(parts), lane)
                items_at(plan.tasks, MergeTask)[tasks + lane] = task
            slot, tasks = slot + len(parts), tasks + lanes
    numpy_at(plan.task_count, (1,), INT32)[0] = tasks


def plan(args: Any) -> None:
    if args.skip and numpy_at(args.skip, (), INT32):
        return
    counts = read_vector(args.queries, args.rows, INT64)
    lengths = np.where((counts < 0) | (counts > args.query_tokens), -1, read_lengths(args))
    rows = prepare_rows(args, lengths.tolist(), counts.tolist())
    schedule_stream_k(args.plan, args.scheduler, rows)
