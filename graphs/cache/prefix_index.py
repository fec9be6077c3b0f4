"""The index of a prefix cache: which page holds these tokens after that prefix."""

import itertools
import struct
from array import array
from collections.abc import Hashable, Iterable, Iterator, Sequence

# The number of the entry before, or for a first page its salt in a tuple; and the page's tokens.
_Key = tuple[int | tuple[Hashable], bytes]


def whole_pages(tokens: Iterable[int], page_size: int) -> Iterator[bytes]:
    try:
        listed = tuple(tokens)
        data = struct.pack(f"{len(listed)}q", *listed)
    except (TypeError, struct.error) as error:
        raise TypeError(f"tokens must be a sequence of 64-bit integers: {error}") from None
    step = 8 * page_size
    return (data[end - step : end] for end in range(step, len(data) + 1, step))


def _root(salt: Hashable) -> tuple[Hashable]:
    if not isinstance(salt, Hashable):
        raise TypeError(f"salt must be hashable, got {salt!r}")
    return (salt,)


class PrefixIndex:
    """A trie with a page at each node. It compares the tokens themselves, so nothing collides.

    A page is in `keys` for at least as long as it can be found, wherever an interrupt lands.
    Numbers are never used again, so the pages after a dropped one can no longer be found.
    """

    def __init__(self) -> None:
        self.keys: dict[int, _Key] = {}  # by page
        self._entries: dict[_Key, tuple[int, int]] = {}  # its number, and its page
        self._numbers = itertools.count()

    def find(self, contents: Iterable[bytes], salt: Hashable) -> "array[int]":
        before: int | tuple[Hashable] = _root(salt)
        pages = array("i")
        for tokens in contents:
            if (entry := self._entries.get((before, tokens))) is None:
                break
            before = entry[0]
            pages.append(entry[1])
        return pages

    def add(self, contents: Iterable[bytes], salt: Hashable, pages: Sequence[int]) -> None:
        """Tokens that can be found already keep their page. It stops at others that have none."""
        before: int | tuple[Hashable] = _root(salt)
        for tokens, page in zip(contents, pages, strict=False):
            if (key := (before, tokens)) not in self._entries:
                if page < 0:
                    return
                self.drop(page)
                self.keys[page] = key
                self._entries[key] = next(self._numbers), page
            before = self._entries[key][0]

    def drop(self, page: int) -> None:
        if (key := self.keys.get(page)) is None:
            return
        if key in self._entries and self._entries[key][1] == page:
            del self._entries[key]
        del self.keys[page]
