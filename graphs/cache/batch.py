"""`Batch`: the rows of a running step, whose upkeep costs what changed since the last step."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepgraph.graphs.cache.allocator import EMPTY_ROW, NO_PAGE, NO_SLOTS, Allocator, Entry, Slots
from stepgraph.graphs.cache.journal import Mark, TrackedTable
from stepgraph.kernels.attention.geometry import MAX_LENGTH
from stepgraph.runtime.arrays.dtypes import INT32, INT64, HostArray
from stepgraph.runtime.scalars import checked_integer


class Batch:
    """Rows of a `PagePool`'s sequences, which grow together and keep their table between steps.

    The pool's own calls may change those sequences at any time.

        batch = pool.batch(max_batch=256)
        batch.assign(["a", None, "b"])
        source, destination = batch.grow()
        attention.update(*batch.tables())
    """

    _lengths: HostArray  # of all `max_batch` rows
    _room: HostArray  # the lengths to which they can grow with no new page
    _seen: Mark  # how far the allocator's journal has been followed

    def __init__(self, allocator: Allocator, max_batch: int) -> None:
        self.max_batch = max_batch
        self._allocator = allocator
        self._sequences: list[Hashable | None] = []
        self._start_over()

    def assign(self, sequences: Iterable[Hashable | None]) -> None:
        """Sets the rows, where None is an empty one. Only those that differ cost time."""
        new, old = list(sequences), self._sequences
        if new == old:
            return
        if len(new) > self.max_batch:
            raise ValueError(f"sequences has {len(new)} rows, but max_batch is {self.max_batch}")
        distinct = set(new) - {None}
        if len(distinct) + new.count(None) < len(new):
            twice = next(
                key for key, count in Counter(new).items() if count > 1 and key in distinct
            )
            raise ValueError(f"sequences holds {twice!r} more than once")
        differing = [row for row, (a, b) in enumerate(zip(new, old, strict=False)) if a != b]
        differing += range(min(len(new), len(old)), max(len(new), len(old)))
        for row in differing:
            if row < len(new) and new[row] is not None:
                self._allocator.find(new[row])
        self._stale.update(differing)
        self._sequences = new

    def grow(self, tokens: Any = 1) -> tuple[Slots, Slots]:
        """As `PagePool.grow` for every row that is not empty. `tokens` may give a count a row.

        If the pages do not suffice for all of them, it raises `OutOfPages` and none has grown.
        """
        self._catch_up()
        allocator, before = self._allocator, self._lengths
        after = before + (counts := self._counts(tokens))
        rows = (after > self._room).nonzero()[0].tolist()
        self._intact = False
        allocator.touched.recent().extend(self._ids)
        entries = self._entries
        if counts is self._live and not self._shared_tails:
            copies = NO_SLOTS, NO_SLOTS
            lengths = (length for length, live in zip(before, counts, strict=True) if live)
            growing = [entries[row] for row in rows]
            self._write_pages(rows, allocator.grow_by_one(self._live_entries, lengths, growing))
        else:
            copies, kept = allocator.grow(entries, before, after.tolist(), rows)
            self._write_tails(rows, kept)
            self._shared_tails.difference_update(rows)
        self._lengths = after
        self._seen, self._intact = allocator.touched.mark(), True
        return copies

    def tables(self) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
        """`(lengths, block_table)` for `update`, which then sends only the entries that changed.

        The table has `max_batch` rows and is read-only. It changes with the batch's next call.
        """
        self._catch_up()
        return self._lengths[: len(self._sequences)].copy(), self._view

    def _counts(self, tokens: Any) -> HostArray:
        if type(tokens) is int and tokens == 1:
            return self._live
        counts, rows = np.asarray(tokens), len(self._sequences)
        if not counts.ndim:
            return self._live * checked_integer(counts.item(), "tokens", 0, MAX_LENGTH)
        if counts.shape != (rows,):
            raise ValueError(
                f"tokens must have one count for each of {rows} rows, got {counts.shape}"
            )
        if rows and counts.dtype.kind not in "iu":
            raise TypeError(f"tokens must hold integers, got {counts.dtype}")
        most = self._live[:rows] * MAX_LENGTH
        if len(wrong := np.flatnonzero((counts < 0) | (counts > most))):
            row = wrong[0]
            allowed = f"from 0 to {MAX_LENGTH:,}" if most[row] else "0 for an empty row"
            raise ValueError(f"tokens[{row}] must be {allowed}, got {counts[row]}")
        padded = np.zeros(self.max_batch, INT64)
        padded[:rows] = counts
        return padded

    def _start_over(self) -> None:
        """Forgets all but the sequences, as after a change that was interrupted."""
        rows = self.max_batch
        self._entries: list[Entry] = [EMPTY_ROW] * rows
        self._live_entries: list[Entry] = []
        self._ids = [0] * rows  # of the entries, as the allocator's journal names them
        self._lengths, self._room, self._live = np.zeros((3, rows), INT64)
        self._stale = set(range(len(self._sequences)))
        self._shared_tails: set[int] = set()  # rows whose `room` ends inside a page
        self._seen = self._allocator.touched.mark()
        self._use(TrackedTable(rows, 1))
        self._intact = True

    def _use(self, table: TrackedTable) -> None:
        self._table, self._view = table, np.asarray(table)

    def _catch_up(self) -> None:
        if not self._intact:
            self._start_over()
        allocator, sequences, stale = self._allocator, self._sequences, self._stale
        if not stale and allocator.touched.is_at(self._seen):
            return
        touched = allocator.touched.since(self._seen)
        if touched is None:
            stale.update(range(len(sequences)))
        elif touched:
            changed = set(touched)
            stale.update([row for row, each in enumerate(self._ids) if each in changed])
        if stale:
            keys = {row: sequences[row] if row < len(sequences) else None for row in stale}
            found = {row: EMPTY_ROW if x is None else allocator.find(x) for row, x in keys.items()}
            self._intact = False
            for row, entry in found.items():
                self._write_row(row, entry)
            self._live_entries = [entry for entry in self._entries if entry is not EMPTY_ROW]
            stale.clear()
        self._seen, self._intact = allocator.touched.mark(), True

    def _write_row(self, row: int, entry: Entry) -> None:
        live = entry is not EMPTY_ROW
        self._entries[row], self._ids[row] = entry, id(entry) if live else 0
        self._lengths[row], self._live[row] = entry.length, live
        self._room[row] = room = self._allocator.room(entry)
        if room % self._allocator.page_size:
            self._shared_tails.add(row)
        else:
            self._shared_tails.discard(row)
        self._widen(len(entry.pages))
        held = self._table.entries[row]
        pages = np.full(len(held), NO_PAGE, INT32)
        pages[: len(entry.pages)] = np.frombuffer(entry.pages, INT32)
        changed = (pages != held).nonzero()[0] + row * len(held)
        self._table.journal.recent().extend(changed.tolist())
        held[:] = pages

    def _write_tails(self, rows: list[int], kept: list[int]) -> None:
        """Of rows that have grown into pages of their own, after the `kept` ones."""
        grown = [self._entries[row].pages for row in rows]
        width = self._widen(max(map(len, grown), default=0))
        # Python stores a few numbers faster through a memoryview than through NumPy.
        table, room, size = self._table.flat.data, self._room.data, self._allocator.page_size
        changed = self._table.journal.recent()
        for row, pages, column in zip(rows, grown, kept, strict=True):
            room[row], start = len(pages) * size, row * width
            for position, page in enumerate(pages[column:], start + column):
                changed.append(position)
                table[position] = page

    def _write_pages(self, rows: list[int], pages: Iterable[int]) -> None:
        """Of rows that have grown by one page each."""
        room, size = self._room.data, self._allocator.page_size
        columns = [room[row] // size for row in rows]
        width = self._widen(max(columns, default=0) + 1)
        table, changed = self._table.flat.data, self._table.journal.recent()
        for row, column, page in zip(rows, columns, pages, strict=True):
            changed.append(position := row * width + column)
            table[position] = page
            room[row] += size

    def _widen(self, columns: int) -> int:
        """Returns the table's width, which doubles when it must grow, so that it seldom does."""
        width: int = self._view.shape[1]
        if columns <= width:
            return width
        wider = TrackedTable(self.max_batch, 1 << (columns - 1).bit_length())
        wider.entries[:, :width] = self._table.entries
        self._use(wider)
        return int(wider.entries.shape[1])
