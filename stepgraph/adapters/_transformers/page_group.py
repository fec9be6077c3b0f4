"""The pages of all the layers that look equally far back, which therefore share a block table."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._transformers.layer_pages import LayerPages
from stepgraph.runtime.arrays.dtypes import DType, HostArray
from stepgraph.runtime.cuda.memory import ceil_div

_MOST_MARGIN = 512  # tokens


class Reach(NamedTuple):
    """How far back a layer looks: over a sliding window, to its chunk's start, or all the way."""

    window: int | None = None
    chunk: int | None = None

    def first(self, queries: HostArray) -> HostArray:
        """The first key that a query at each of these places in its row sees."""
        if self.chunk is not None:
            starts: HostArray = queries - queries % self.chunk
            return starts
        return queries * 0 if self.window is None else np.maximum(queries - self.window + 1, 0)


class Limits(NamedTuple):
    max_batch: int
    max_length: int
    page_size: int
    pages: int | None
    kv_dtype: DType | None


class Step(NamedTuple):
    """As `prefill` takes them. A step of one token a row has one entry for each row."""

    block_table: HostArray
    lengths: HostArray
    query_starts: HostArray


@dataclass
class _Memory:
    pool: sg.PagePool
    layers: dict[int, LayerPages] = field(default_factory=dict)


class PageGroup:
    """Passed pages are freed when their room is needed, and a margin of them is kept for `crop`.

    By default, layers with a window or chunks have room only for that much of each row. A longer
    pass, such as a prompt's, moves the rows to memory of its own. The first step that fits moves
    them back and frees that memory, so the addresses in a recording stay right.
    """

    def __init__(self, reach: Reach, limits: Limits) -> None:
        span = reach.window or reach.chunk
        self.reach, self._margin = reach, min(span or 0, _MOST_MARGIN)
        self.page_size = size = math.gcd(limits.page_size, reach.chunk or 0)  # chunks begin pages
        self._kv_dtype = limits.kv_dtype
        self._most_pages = limits.max_batch * ceil_div(limits.max_length, size)
        if limits.pages is not None:
            pages = self._most_pages = limits.pages * (limits.page_size // size)
        elif span is None:
            pages = self._most_pages
        else:  # a window may begin anywhere in a page
            row = ceil_div(span + self._margin + size - 1, size)
            pages = min(self._most_pages, limits.max_batch * row)
        self._memory = self._home = _Memory(sg.PagePool(pages, size))
        self._rows: list[object] = []  # the pool's sequences
        self._held: HostArray = np.empty(0, int)  # each row's first token that has a page
        self._skipped: HostArray = np.empty(0, int)  # its tokens before its sequence's first

    @property
    def layers(self) -> dict[int, LayerPages]:
        """Each layer's pages of keys and of values."""
        return self._memory.layers

    def allocate(self, layer: int, k: Tensor, v: Tensor) -> None:
        """Gives a layer new pages for tokens like these, which are [batch, tokens, heads, dim]."""
        self._home.layers.pop(layer, None)
        size = self._memory.pool.pages, self.page_size
        self.layers[layer] = LayerPages.for_tokens(size, k, v, self._kv_dtype)

    def restart(self, batch: int) -> None:
        """Replaces the rows by `batch` empty ones."""
        self.select([])
        self._memory = self._home
        self._rows = [object() for _ in range(batch)]
        self._held, self._skipped = np.zeros((2, batch), int)
        for row in self._rows:
            self._memory.pool.add(row)

    def select(self, indices: list[int]) -> None:
        pool, rows = self._memory.pool, [object() for _ in indices]
        for index, row in zip(indices, rows, strict=True):
            pool.fork(self._rows[index], row)
        for row in self._rows:
            pool.free(row)
        self._rows, self._held, self._skipped = rows, self._held[indices], self._skipped[indices]

    def can_truncate(self, lengths: HostArray) -> bool:
        """Whether rows of these lengths would still have every key that their next token sees."""
        return bool(((lengths == 0) | (self.reach.first(lengths) >= self._held)).all())

    def truncate(self, lengths: HostArray) -> None:
        self._held, self._skipped = self._held * (lengths > 0), self._skipped * (lengths > 0)
        for row, length in zip(self._rows, (lengths - self._skipped).tolist(), strict=True):
            self._memory.pool.truncate(row, length)

    def grow(self, lengths: HostArray, counts: HostArray, shortest: HostArray) -> None:
        """Adds `counts` tokens to rows of `lengths`, which may yet be cropped to `shortest`."""
        if self._memory is self._home and self._try_growing(lengths, counts):
            return
        first = self._first_held(np.clip(lengths - self._margin, 0, shortest))
        pages = int((-((first - lengths - counts) // self.page_size)).sum())  # if none is shared
        home = self._home.pool
        if self._memory is not self._home and pages <= home.pages:
            self._move(home.pages, first, lengths)
        self._release(first)
        if self._try_growing(lengths, counts):
            return
        if home.pages < self._most_pages:
            # Doubled for single tokens, which would otherwise move the rows at every page.
            pages = min(2 * pages, self._most_pages) if counts.max() == 1 else pages
            self._move(pages, first, lengths)
        else:
            self._release(self._first_held(shortest))
        self._grow(lengths, counts)

    def step(self, counts: HostArray) -> Step:
        """For the rows' last `counts` tokens. Each chunk that those fall in is a row of its own."""
        lengths, table = self._memory.pool.tables(self._rows)
        if (chunk := self.reach.chunk) is not None:
            ends = lengths + self._skipped
            begins = ends - counts
            pieces = np.maximum((ends - 1) // chunk - begins // chunk + 1, 1)
            rows = np.repeat(np.arange(len(counts)), pieces)
            nth = np.arange(len(rows)) - (pieces.cumsum() - pieces)[rows]
            starts = (begins[rows] // chunk + nth) * chunk
            lengths = np.minimum(ends[rows] - starts, chunk)
            counts = np.minimum(starts + lengths - begins[rows], lengths)
            columns = np.arange(min(chunk // self.page_size, table.shape[1]))
            columns = columns + ((starts - self._skipped[rows]) // self.page_size)[:, None]
            table = table[rows[:, None], np.minimum(columns, table.shape[1] - 1)]
        return Step(table, lengths * (counts > 0), np.concatenate(([0], counts.cumsum())))

    def _first_held(self, lengths: HostArray) -> HostArray:
        """The start of the first page that rows of these lengths need, and still have."""
        first = self.reach.first(lengths) // self.page_size * self.page_size
        found: HostArray = np.maximum(first, self._held)
        return found

    def _release(self, first: HostArray) -> None:
        before, self._held = self._held, first
        for index in np.flatnonzero(first > before):
            self._memory.pool.release_before(self._rows[index], first[index] - self._skipped[index])

    def _try_growing(self, lengths: HostArray, counts: HostArray) -> bool:
        try:
            self._grow(lengths, counts)
        except sg.OutOfPages:
            return False
        return True

    def _grow(self, lengths: HostArray, counts: HostArray) -> None:
        copies = []
        try:
            for row, count in zip(self._rows, counts.tolist(), strict=True):
                copies.append(self._memory.pool.grow(row, count))
        except sg.OutOfPages:
            self.truncate(lengths)
            raise
        finally:
            if any(source.size for source, _ in copies):
                slots = [np.concatenate(each) for each in zip(*copies, strict=True)]
                for pages in self.layers.values():
                    pages.copy_slots(*slots)

    def _move(self, size: int, first: HostArray, lengths: HostArray) -> None:
        """Copies each row's tokens from `first` on to the memory of `size` pages."""
        old, home_size = self._memory, self._home.pool.pages
        home = _Memory(sg.PagePool(home_size, self.page_size), self._home.layers)
        new = home if size == home_size else _Memory(sg.PagePool(size, self.page_size))
        sources, destinations = [], []
        for row, start, stop, skipped in zip(
            self._rows, first, lengths, self._skipped, strict=True
        ):
            new.pool.add(row, stop - start)
            sources.append(old.pool.slots(row, start - skipped, stop - skipped))
            destinations.append(new.pool.slots(row, 0, stop - start))
        source, destination = np.concatenate(sources), np.concatenate(destinations)
        for layer, pages in old.layers.items():
            if layer not in new.layers:
                new.layers[layer] = pages.resized(new.pool.pages)
            if source.size:
                new.layers[layer].copy_from(pages, source, destination)
        self._memory, self._home, self._held, self._skipped = new, home, first, first
