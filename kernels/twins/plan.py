"""plan.cu, deal.cuh, step.cuh and table.cuh."""

import ctypes
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from stepgraph.kernels.operands import KINDS, LARGEST_INT, Values
from stepgraph.kernels.schedule import TILE_TOKENS
from stepgraph.kernels.structs import MergeTask, Segment, Share
from stepgraph.kernels.twins.operands import read_values
from stepgraph.runtime.dtypes import INT32, INT64, UINT32, HostArray
from stepgraph.runtime.memory import ceil_div, round_up
from stepgraph.runtime.strided import numpy_at

BAD_ROW = 0xFFFFFFFF
_PARTS_PER_LANE = 4


def items_at(pointer: int, struct: Any) -> Any:
    return ctypes.cast(pointer, ctypes.POINTER(struct))


def table_of(plan: Any) -> HostArray:
    return numpy_at(plan.table, (plan.max_batch, plan.columns), UINT32)


def pages_needed_of(plan: Any) -> HostArray:
    return numpy_at(plan.pages_needed, (plan.max_batch,), UINT32)


def errors_of(plan: Any) -> HostArray:
    return numpy_at(plan.errors, (plan.max_batch,), INT32)


def segments_of(plan: Any, group: int) -> Iterator[Any]:
    share = items_at(plan.shares, Share)[group]
    if share.first.end:
        yield share.first
        yield from items_at(plan.segments, Segment)[share.next : share.stop]


def _store_table(plan: Any, change: Any) -> None:
    shape = numpy_at(plan.table_shape, (2,), INT32)[:] = change.rows, change.width
    whole, count = change.whole, change.count
    if whole.data:
        where: Any = np.s_[: change.rows, : change.width]
        strides = change.row_stride, whole.stride
        pages = numpy_at(whole.data, shape, KINDS[whole.kind], strides).astype(INT64)
    else:
        listed = change.listed or ctypes.addressof(change.few)
        positions, pages = numpy_at(listed, (2, count), INT64)
        where = np.divmod(positions, change.width)
    table_of(plan)[where] = np.where((pages < 0) | (pages > LARGEST_INT), LARGEST_INT, pages)


class _Row(NamedTuple):
    number: int
    begin: int
    length: int
    queries: int

    @property
    def first_tile(self) -> int:
        return self.begin // TILE_TOKENS

    @property
    def tiles(self) -> int:
        return ceil_div(self.length, TILE_TOKENS) - self.first_tile


def read_lengths(args: Any) -> list[int]:
    """Stores the table first. A length is -1 if it is negative, or more than the table holds."""
    if args.progress:
        numpy_at(args.progress, (1,), INT64)[0] = args.position
    if args.table.given:
        _store_table(args.plan, args.table)
    given = Values.from_buffer_copy(args.lengths)
    given.data = given.data or ctypes.addressof(args.few_lengths)
    lengths = read_values(given, args.rows, INT64)
    rows, width = numpy_at(args.plan.table_shape, (2,), INT32).tolist()
    room = np.where(np.arange(args.rows) < rows, min(width * args.page_size, args.max_length), 0)
    return [*map(int, np.where((lengths < 0) | (lengths > room), -1, lengths))]


def prepare_rows(args: Any, lengths: list[int], counts: list[int]) -> list[_Row]:
    """Fills in `pages_needed`, flags the bad rows, and returns those that see a key."""
    table, needed = table_of(args.plan), pages_needed_of(args.plan)
    needed[:] = 0
    rows = []
    for row, (length, count) in enumerate(zip(lengths, counts, strict=True)):
        if length < 0:
            needed[row], errors_of(args.plan)[row] = BAD_ROW, 1
        elif length and count:
            begin = max(0, length - count + 1 - args.window)
            columns = slice(begin // args.page_size, ceil_div(length, args.page_size))
            needed[row] = table[row, columns].max() + 1
            rows.append(_Row(row, begin, length, count))
    return rows


def _fixed_cuts(rules: Any, row: _Row) -> range:
    least = ceil_div(row.length - row.begin, rules.most_parts)
    tokens = round_up(least, TILE_TOKENS) if least > rules.partition else rules.partition
    return range(row.begin, row.length, tokens)


def _cost(rules: Any, row: _Row) -> int:
    return row.tiles + int(rules.row_cost) * (
        len(_fixed_cuts(rules, row)) if rules.partition else 1
    )


def _cut(rules: Any, row: _Row, start: int, share: int) -> Iterator[tuple[int, int, int]]:
    """The group, first token and end of each part of a row at `start` on the line."""
    if rules.partition:
        cuts = _fixed_cuts(rules, row)
        for part, begin in enumerate(cuts):
            middle = (2 * part + 1) * _cost(rules, row) // (2 * len(cuts))
            group = min((start + middle) // share, rules.groups - 1)
            yield group, begin, min(row.length, begin + cuts.step)
        return
    for group in range(start // share, (start + row.tiles - 1) // share + 1):
        tile = row.first_tile + group * share - start
        end = min((tile + share) * TILE_TOKENS, row.length)
        yield group, max(tile * TILE_TOKENS, row.begin), end


def deal(plan: Any, rules: Any, rows: list[_Row]) -> None:
    total = sum(_cost(rules, row) for row in rows)
    share = max(ceil_div(total - rules.row_cost, rules.groups), rules.least_share)
    shares, segments = items_at(plan.shares, Share), items_at(plan.segments, Segment)
    for group in range(rules.groups):
        shares[group] = Share()
    start = index = slot = tasks = 0
    for row in rows:
        parts = list(_cut(rules, row, start, share))
        start += _cost(rules, row)
        for part, (group, begin, end) in enumerate(parts):
            own_slot = slot + part if len(parts) > 1 else -1
            segments[index] = Segment(row.number, begin, end, row.length, row.queries, own_slot)
            if not shares[group].stop:
                shares[group] = Share(segments[index], index + 1)
            index += 1
            shares[group].stop = index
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
    counts = read_values(args.queries, args.rows, INT64)
    lengths = np.where((counts < 0) | (counts > args.query_tokens), -1, read_lengths(args))
    deal(args.plan, args.dealing, prepare_rows(args, lengths.tolist(), counts.tolist()))
