"""Who holds each page of a `PagePool`. Its callers have checked their arguments."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from stepgraph.graphs.cache.journal import Journal
from stepgraph.graphs.cache.prefix_index import PrefixIndex
from stepgraph.runtime.arrays.dtypes import INT32

Slots = NDArray[np.int64]

NO_PAGE = -1
NO_SLOTS: Slots = np.empty(0, np.int64)


class OutOfPages(RuntimeError):
    """The pool has too few free pages for a request, which therefore changed nothing."""


@dataclass(slots=True)
class Entry:
    """A sequence's tokens."""

    length: int
    pages: "array[int]"  # its row of the table, as int32; never changed in place, so forks share it
    released: int = 0  # how many leading entries of `pages` were given back and are NO_PAGE


EMPTY_ROW = Entry(0, array("i"))


class Allocator:
    """The counts can be made again from `sequences`, wherever an interrupt lands."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size = pages, page_size
        self.sequences: dict[Hashable, Entry] = {}
        self.index = PrefixIndex()
        self.touched = Journal(4096)  # the `id` of each Entry that is changed, replaced or forked
        self._idle: OrderedDict[int, None] = OrderedDict()  # published and not held, oldest first
        self.count()

    @property
    def free_pages(self) -> int:
        return len(self._free) + len(self._idle)

    def find(self, sequence: Hashable) -> Entry:
        try:
            return self.sequences[sequence]
        except KeyError:
            raise KeyError(f"sequence {sequence!r} is not in the pool") from None

    def room(self, entry: Entry) -> int:
        """The length to which it can grow with no new page."""
        if entry.length % self.page_size and self._is_shared(entry.pages[-1]):
            return entry.length
        return len(entry.pages) * self.page_size

    def next_free(self, count: int) -> "array[int]":
        if count > self.free_pages:
            raise OutOfPages(f"pages needed: {count}; free: {self.free_pages} of {self.pages}")
        pages = self._free[: -count - 1 : -1]
        if len(pages) < count:
            pages.extend(itertools.islice(self._idle, count - len(pages)))
        return pages

    def commit(
        self,
        sequence: Hashable,
        entry: Entry | None,
        taken: Sequence[int] = (),
        shared: Sequence[int] = (),
        lost: Sequence[int] = (),
    ) -> None:
        """Replaces a sequence's entry, last and in one step. `taken` are from `next_free`."""
        if sequence in self.sequences:
            self.touched.recent().append(id(self.sequences[sequence]))
        try:
            self._move(taken, shared, lost)
            if entry is None:
                del self.sequences[sequence]
            else:
                self.sequences[sequence] = entry
        except BaseException:
            self.count()
            raise

    def grow(
        self,
        entries: Sequence[Entry],
        before: Iterable[int],
        after: Sequence[int],
        rows: Sequence[int],
    ) -> tuple[tuple[Slots, Slots], list[int]]:
        """Takes all entries from their lengths `before` to those `after`, or else none.

        Those of `rows` go past their `room`. Returns the slots to copy out of shared pages, and
        how many of its old pages each of those rows kept.
        """
        size, growing = self.page_size, [entries[row] for row in rows]
        kept, lost = [len(entry.pages) for entry in growing], dict[int, int]()  # by index in `rows`
        leaving: dict[int, int] = {}  # of each shared page, how many holders
        for index, entry in enumerate(growing):
            if entry.length % size and self._is_shared(
                page := entry.pages[-1], leaving.get(page, 0)
            ):
                leaving[page] = leaving.get(page, 0) + 1
                kept[index], lost[index] = kept[index] - 1, page
        needed = [-(after[row] // -size) - count for row, count in zip(rows, kept, strict=True)]
        taken, ends = self.next_free(sum(needed)), itertools.accumulate(needed)
        tables = [
            entry.pages[:count] + taken[end - more : end]
            for entry, count, more, end in zip(growing, kept, needed, ends, strict=True)
        ]
        copies = [(page, tables[i][kept[i]], growing[i].length) for i, page in lost.items()]
        slots = self._slots_to_copy(copies) if copies else (NO_SLOTS, NO_SLOTS)
        self._lengthen(entries, before, after, growing, tables, taken, [*lost.values()])
        return slots, kept

    def grow_by_one(
        self, entries: Sequence[Entry], before: Iterable[int], growing: Sequence[Entry]
    ) -> "array[int]":
        """A quicker `grow` by a token. Those `growing` go from a full page into one returned."""
        taken = self.next_free(len(growing))
        tables = [entry.pages + taken[i : i + 1] for i, entry in enumerate(growing)]
        self._lengthen(entries, before, None, growing, tables, taken, ())
        return taken

    def _lengthen(
        self,
        entries: Sequence[Entry],
        before: Iterable[int],
        after: Sequence[int] | None,
        growing: Sequence[Entry],
        tables: Sequence["array[int]"],
        taken: Sequence[int],
        lost: Sequence[int],
    ) -> None:
        old = [entry.pages for entry in growing]
        try:
            for entry, pages in zip(growing, tables, strict=True):
                entry.pages = pages
            self._move(taken, (), lost)
            if after is None:
                for entry in entries:
                    entry.length += 1
            else:
                for entry, length in zip(entries, after, strict=True):
                    entry.length = length
        except BaseException:
            for entry, pages in zip(growing, old, strict=True):
                entry.pages = pages
            for entry, length in zip(entries, before, strict=True):
                entry.length = int(length)
            self.count()
            raise

    def count(self) -> None:
        """Each page's holders, the idle pages, and the stack of free ones, lowest on top."""
        holders, published = array("i", [0]) * self.pages, self.index.keys
        for entry in self.sequences.values():
            for page in entry.pages[entry.released :]:
                holders[page] += 1
        oldest_first = itertools.chain(self._idle, reversed(published))
        idle = OrderedDict.fromkeys(x for x in oldest_first if x in published and not holders[x])
        unused = np.frombuffer(holders, INT32) == 0
        unused[list(idle)] = False
        free = np.arange(self.pages, dtype=INT32)[unused]
        self._holders, self._free, self._idle = holders, array("i", free[::-1].tobytes()), idle

    def _slots_to_copy(self, copies: Iterable[tuple[int, int, int]]) -> tuple[Slots, Slots]:
        """Each is a shared last page, the one that replaces it, and its sequence's length."""
        size = self.page_size
        parts = [size * np.c_[[old, new]] + np.arange(n % size) for old, new, n in copies]
        source, destination = np.concatenate(parts, axis=1, dtype=np.int64)
        return source, destination

    def _is_shared(self, page: int, leaving: int = 0) -> bool:
        return self._holders[page] - leaving > 1 or page in self.index.keys

    def _move(self, taken: Sequence[int], shared: Sequence[int], lost: Sequence[int]) -> None:
        holders, free, idle, published = self._holders, self._free, self._idle, self.index.keys
        for page in taken:
            if page in idle:
                self.index.drop(page)
                del idle[page]
            else:
                free.pop()
            holders[page] = 1
        for page in shared:
            idle.pop(page, None)
            holders[page] += 1
        for page in lost:
            holders[page] -= 1
            if not holders[page] and page not in published:
                free.append(page)
        # A prefix is evicted from its end, since no page can be found without those before it.
        for page in reversed(lost) if published else ():
            if not holders[page] and page in published:
                idle[page] = None
