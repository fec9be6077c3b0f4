"""split.cu and merge.cu, in float32. A segment is attended to for all heads at once."""

from typing import Any

import numpy as np

from stepgraph.kernels.structs import MergeTask
from stepgraph.kernels.twins import softmax
from stepgraph.kernels.twins.operands import PagesAt, read_values, rows_at, to_stored
from stepgraph.kernels.twins.plan import errors_of, items_at, pages_needed_of, segments_of, table_of
from stepgraph.kernels.twins.softmax import State
from stepgraph.kernels.variant import Variant
from stepgraph.runtime.dtypes import BOOL, FLOAT32, INT32, DType, HostArray
from stepgraph.runtime.strided import numpy_at


def _bad_rows(args: Any) -> HostArray:
    needed = pages_needed_of(args.plan)
    beyond_q = np.arange(len(needed)) >= args.batch
    bad: HostArray = (needed > args.page_count) | ((needed > 0) & beyond_q)
    return bad


def _partial(args: Any, slot: int, shape: tuple[int, ...]) -> State:
    values = numpy_at(args.partials.values, (slot + 1, *shape), FLOAT32)[slot]
    stats = numpy_at(args.partials.stats, (slot + 1, *shape[:2], 2), FLOAT32)[slot]
    return State(stats[..., :1], stats[..., 1:], values)


def _finish(state: State, args: Any, row: int, dtype: DType) -> None:
    results, (tokens, heads, dim) = args.results, state.value.shape
    out, lse = softmax.finished(state, results.sinks)
    rows_at(results.out, (args.batch, tokens, heads, dim), dtype)[row] = out
    if results.lse.data:
        rows_at(results.lse, (args.batch, tokens, heads, 1), FLOAT32)[row] = lse


def _visibility(variant: Variant, args: Any, segment: Any) -> tuple[HostArray, HostArray]:
    """scoring.cuh's masks: whether each query token sees each key, and how far back it is."""
    first_new, queries = segment.length - segment.count, np.arange(variant.query_tokens)
    keys = np.arange(segment.begin, segment.end)
    in_use = (queries < segment.count) & (first_new + queries >= 0)
    distance = first_new + queries[:, None] - keys
    seen = distance >= 0
    if variant.tree:
        shape = args.batch, variant.query_tokens, 1, variant.query_tokens
        sees = rows_at(args.tree_mask, shape, BOOL)[segment.row, :, 0] & in_use
        positions = max(first_new, 0) + sees.sum(1) - sees.diagonal()
        new = np.maximum(keys - first_new, 0)
        distance = positions[:, None] - np.where(keys < first_new, keys, positions[new])
        seen = (keys < first_new) | sees[:, new]
    return seen & in_use[:, None] & (distance < args.window), distance


def _load(variant: Variant, args: Any, segment: Any, which: str, dim: int) -> HostArray:
    """The segment's real keys or values, [KV head, token, dim], after storing the new ones."""
    heads = args.query_heads // variant.group
    shape = args.page_count, variant.page_size, heads, dim
    cache = PagesAt(getattr(args, f"{which}_pages"), shape, variant.kv_dtype)
    scales = read_values(getattr(args, f"{which}_scale"), heads, FLOAT32)
    tokens = np.arange(segment.begin, segment.end)
    columns, offsets = np.divmod(tokens, variant.page_size)
    pages = table_of(args.plan)[segment.row, columns]
    if (rows := getattr(args, f"new_{which}")).data:
        given = rows_at(rows, (args.batch, variant.query_tokens, heads, dim), variant.dtype)
        index = tokens - (segment.length - segment.count)
        new = index >= 0
        stored = to_stored(given[segment.row, index[new]], variant.kv_dtype, scales)
        cache[pages[new], offsets[new]] = stored
    real: HostArray = cache[pages, offsets].astype(FLOAT32) * scales[:, None]
    return real.transpose(1, 0, 2)


def _attend(variant: Variant, args: Any, segment: Any) -> State:
    tokens, heads = variant.query_tokens, args.query_heads
    keys = _load(variant, args, segment, "k", variant.head_dim)
    values = _load(variant, args, segment, "v", variant.value_dim)
    q = rows_at(args.q, (args.batch, tokens, heads, variant.head_dim), variant.dtype)[segment.row]
    seen, distance = _visibility(variant, args, segment)
    scores, _ = softmax.scores_of(args, softmax.by_head(q, keys.swapaxes(1, 2)), distance)
    return softmax.weighed(scores, seen, values)


def split(variant: Variant, args: Any) -> None:
    bad = _bad_rows(args)
    for group in range(args.groups):
        for segment in segments_of(args.plan, group):
            if bad[segment.row]:
                continue
            state = _attend(variant, args, segment)
            if segment.slot < 0:
                _finish(state, args, segment.row, variant.dtype)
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
        _finish(softmax.idle(shape, bad[row]), args, row, dtype)
    count = int(numpy_at(args.plan.task_count, (), INT32))
    for task in items_at(args.plan.tasks, MergeTask)[:count]:
        if task.slice == 0 and not bad[task.row]:  # all slices at once
            parts = [_partial(args, task.slot + part, shape) for part in range(task.parts)]
            _finish(softmax.merged(parts), args, task.row, dtype)
