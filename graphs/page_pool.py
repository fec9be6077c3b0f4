"""The books of a paged cache: which sequence holds which page. No key or value is touched here."""

import operator
from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Slots = NDArray[np.int64]

_NO_PAGE = -1
_NO_SLOTS: Slots = np.empty(0, np.int64)


class OutOfPages(RuntimeError):
    """The pool has too few free pages for a request, which therefore changed nothing."""


@dataclass(slots=True)
class _Sequence:
    length: int
    pages: "array[int]"  # its row of the table, as int32, so that `tables` only joins bytes
    released: int = 0  # how many leading entries of `pages` were given back and are _NO_PAGE


def _integer(name: str, value: int, least: int | None = 0, most: int | None = None) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and value > most:
        raise ValueError(f"{name} must be at most {most}, got {value}")
    return value


class PagePool:
    """Deals the `pages` pages of a cache, of `page_size` tokens each, to sequences.

    A sequence is named by any hashable key but None. Forks share pages, and a shared page is
    replaced by a copy when one of its holders grows into it. A call that raises changes nothing;
    an unknown sequence raises KeyError. One pool serves all layers that use the same table.

        pool.add("a", length=prompt_tokens)
        source, destination = pool.grow("a")
        if source.size:
            stepgraph.copy_slots(k_pages, v_pages, source, destination)
        attention.update(*pool.tables(["a"]))
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = _integer("pages", pages, most=2**31)
        self.page_size = _integer("page_size", page_size, least=1)
        self._free = list(reversed(range(self.pages)))  # a stack; a new pool deals 0, 1, 2, ...
        self._holders = [0] * self.pages
        self._sequences: dict[Hashable, _Sequence] = {}

    @property
    def free_pages(self) -> int:
        """How many pages no sequence holds."""
        return len(self._free)

    def __contains__(self, sequence: Hashable) -> bool:
        return sequence in self._sequences

    def length(self, sequence: Hashable) -> int:
        """The tokens in a sequence, released ones included."""
        return self._find(sequence).length

    def add(self, sequence: Hashable, length: int = 0) -> None:
        """Start a sequence with room for `length` tokens; `slots` says where they go."""
        self._require_new("sequence", sequence)
        length = _integer("length", length)
        self._sequences[sequence] = _Sequence(length, self._take(self._pages_for(length)))

    def grow(self, sequence: Hashable, tokens: int = 1) -> tuple[Slots, Slots]:
        """Lengthen a sequence, and return `(source, destination)` for `copy_slots`.

        Both are empty unless the first new token falls in a page that another sequence holds too.
        Then the sequence gets a page of its own, and the caller must copy these slots in every
        layer before the next step.
        """
        entry = self._find(sequence)
        tokens = _integer("tokens", tokens)
        filled = entry.length % self.page_size
        unshare = tokens > 0 and filled > 0 and self._holders[entry.pages[-1]] > 1
        needed = self._pages_for(entry.length + tokens) - len(entry.pages) + unshare
        source = destination = _NO_SLOTS
        if needed:
            taken = self._take(needed)
            if unshare:
                shared = entry.pages.pop()
                self._holders[shared] -= 1
                offsets = np.arange(filled, dtype=np.int64)
                source = shared * self.page_size + offsets
                destination = taken[0] * self.page_size + offsets
            entry.pages.extend(taken)
        entry.length += tokens
        return source, destination

    def truncate(self, sequence: Hashable, length: int) -> None:
        """Keep only the first `length` tokens, as after a rejected draft.

        Released tokens cannot come back, so the new end may not lie among them, except at 0.
        """
        entry = self._find(sequence)
        length = _integer("length", length, most=entry.length)
        if 0 < length < entry.released * self.page_size:
            raise ValueError(
                f"length must be 0 or at least {entry.released * self.page_size}, "
                f"since the tokens before that were released; got {length}"
            )
        kept = self._pages_for(length)
        self._give_back(entry.pages[max(kept, entry.released) :])
        del entry.pages[kept:]
        entry.length = length
        entry.released = min(entry.released, kept)

    def fork(self, parent: Hashable, child: Hashable) -> None:
        """Start `child` with the tokens of `parent`, in the same pages."""
        entry = self._find(parent)
        self._require_new("child", child)
        for page in entry.pages[entry.released :]:
            self._holders[page] += 1
        self._sequences[child] = _Sequence(entry.length, entry.pages[:], entry.released)

    def free(self, sequence: Hashable) -> None:
        """Forget a sequence. The pages that it alone held become free."""
        self.truncate(sequence, 0)
        del self._sequences[sequence]

    def release_before(self, sequence: Hashable, token: int) -> None:
        """Give back the pages that lie wholly before `token`, the first that a window still sees.

        Their table entries become -1 and later pages keep their columns. `token` may be negative,
        so `length - window` needs no clamping.
        """
        entry = self._find(sequence)
        passed = _integer("token", token, least=None, most=entry.length) // self.page_size
        if passed > entry.released:
            self._give_back(entry.pages[entry.released : passed])
            entry.pages[entry.released : passed] = _blank(passed - entry.released)
            entry.released = passed

    def tables(
        self, sequences: Iterable[Hashable | None]
    ) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """New `(lengths, block_table)` arrays with a row for each sequence; None is an empty row.

        The table is as wide as its longest row, and at least 1. Unused entries are -1.
        """
        empty = _Sequence(0, _blank(0))
        rows = [empty if key is None else self._find(key) for key in sequences]
        width = max([1, *[len(row.pages) for row in rows]])
        blank, table = _blank(width), _blank(0)
        for row in rows:
            table += row.pages
            table += blank[len(row.pages) :]
        lengths = np.array([row.length for row in rows], np.int32)
        return lengths, np.frombuffer(table, np.int32).reshape(len(rows), width)

    def slots(self, sequence: Hashable, start: int, stop: int) -> Slots:
        """The slots of tokens `start` to `stop - 1`, for `append`. A released token gets -1."""
        entry = self._find(sequence)
        stop = _integer("stop", stop, most=entry.length)
        start = _integer("start", start, most=stop)
        columns, offsets = np.divmod(np.arange(start, stop, dtype=np.int64), self.page_size)
        pages = np.frombuffer(entry.pages, np.int32)[columns].astype(np.int64)
        return np.where(pages == _NO_PAGE, -1, pages * self.page_size + offsets)

    def _find(self, sequence: Hashable) -> _Sequence:
        try:
            return self._sequences[sequence]
        except KeyError:
            raise KeyError(f"sequence {sequence!r} is not in the pool") from None

    def _require_new(self, name: str, sequence: Hashable) -> None:
        if sequence is None:
            raise ValueError(f"{name} cannot be None, which stands for an empty row in tables()")
        if sequence in self._sequences:
            raise ValueError(f"{name} {sequence!r} is already in the pool")

    def _pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _take(self, count: int) -> "array[int]":
        if count > len(self._free):
            raise OutOfPages(f"pages needed: {count}; free: {len(self._free)} of {self.pages}")
        taken = array("i", [self._free.pop() for _ in range(count)])
        for page in taken:
            self._holders[page] = 1
        return taken

    def _give_back(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._free.append(page)


def _blank(entries: int) -> "array[int]":
    return array("i", [_NO_PAGE]) * entries
