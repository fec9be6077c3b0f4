"""The running requests' pages, with the prefix cache: a `PagePool` for each sliding window."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from stepgraph.engine.layers.decoder import Tables
from stepgraph.engine.layers.kv_cache import PAGE_SIZE, Window, window_pages
from stepgraph.engine.reply import Reply
from stepgraph.graphs.cache.page_pool import PagePool
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.cuda.memory import ceil_div, round_up

_AHEAD_PAGES = 8  # taken at once while the pools are roomy, so that most runs need none


@dataclass(eq=False, slots=True)
class Row:
    """A running request, and its key in the pools."""

    reply: Reply
    stored: int = 0  # tokens that are in the KV cache, or enqueued for it
    reserved: int = 0  # tokens that have pages, a multiple of PAGE_SIZE
    published: int = 0  # tokens that the prefix cache has had, also a multiple
    publishable: bool = True  # all its KV cache is from the present weights
    counts: Array | None = None  # for penalties


class Pages:
    """A row grows alike in every pool. Only whole pages are shared, so none is ever copied."""

    def __init__(self, sizes: Mapping[Window, int], max_batch: int) -> None:
        self.pools = {window: PagePool(pages, PAGE_SIZE) for window, pages in sizes.items()}
        self._windowed = {window: pool for window, pool in self.pools.items() if window}
        self._roomy = 2 * max_batch * _AHEAD_PAGES

    @property
    def free(self) -> int:
        """Pages of the fullest pool."""
        return min(pool.free_pages for pool in self.pools.values())

    def start(self, row: Row, tokens: Sequence[int]) -> None:
        """On as many of `tokens` as the prefix cache has."""
        found = min([pool.match(row, tokens) for pool in self.pools.values()])
        for pool in self.pools.values():
            if pool.length(row) > found:
                pool.truncate(row, found)
        row.stored = row.reserved = row.published = found
        self.slide(row)

    def missing(self, row: Row, length: int) -> int:
        """The new pages that a row needs to reach `length`."""
        return max(ceil_div(length - row.reserved, PAGE_SIZE), 0)

    def can_take(self, row: Row, length: int, spare: int) -> bool:
        """Whether `spare` pages would be left if it grew to `length`, a window at a time."""
        needed = self.missing(row, length)
        return all(
            min(needed, window_pages(window or length)) + spare <= pool.free_pages
            for window, pool in self.pools.items()
        )

    def room(self, row: Row) -> int:
        """How many more tokens it can store."""
        return row.reserved + self.free * PAGE_SIZE - row.stored

    def reserve(self, wanted: Sequence[tuple[Row, int]]) -> None:
        """Gives each row pages up to its length. The caller has seen that they suffice."""
        needed = sum(self.missing(row, length) for row, length in wanted)
        ahead = _AHEAD_PAGES * PAGE_SIZE if self.free - needed >= self._roomy else 0
        for row, length in wanted:
            if length > row.reserved:
                reach = round_up(min(length + ahead, row.reply.last_length), PAGE_SIZE)
                for pool in self.pools.values():
                    pool.grow(row, reach - row.reserved)
                row.reserved = reach

    def slide(self, row: Row) -> None:
        """Frees the pages that the row's next query no longer sees."""
        for window, pool in self._windowed.items():
            pool.release_before(row, row.stored + 1 - window)

    def publish(self, row: Row) -> None:
        if row.publishable and row.stored >= row.published + PAGE_SIZE:
            tokens = row.reply.sequence(0, row.stored)
            for pool in self.pools.values():
                pool.publish(row, tokens)
            row.published = row.stored - row.stored % PAGE_SIZE

    def release(self, row: Row) -> None:
        for pool in self.pools.values():
            pool.free(row)

    def forget(self) -> None:
        for pool in self.pools.values():
            pool.forget()

    def tables(self, rows: Sequence[Row]) -> Tables:
        return {window: pool.tables(rows)[1] for window, pool in self.pools.items()}
