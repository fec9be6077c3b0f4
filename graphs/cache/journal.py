"""Lists of what changed, so that a reader's work follows the changes and not the whole."""

from typing import Any

import numpy as np

from stepgraph.runtime.arrays.dtypes import INT32, HostArray

Mark = tuple[list[int], int]  # a place in a journal


class Journal:
    """Remembers at least its last `size` entries. Add an entry before making its change."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._parts: tuple[list[int], list[int]] = [], []

    def recent(self) -> list[int]:
        """The list to which new entries go."""
        if len(self._parts[1]) > self._size:
            self._parts = self._parts[1], []
        return self._parts[1]

    def mark(self) -> Mark:
        return self._parts[1], len(self._parts[1])

    def is_at(self, mark: Mark) -> bool:
        return mark[0] is self._parts[1] and mark[1] == len(mark[0])

    def since(self, mark: Mark | None) -> list[int] | None:
        """None if the mark is too old, or another journal's."""
        older, newer = self._parts
        if mark is None or (mark[0] is not newer and mark[0] is not older):
            return None
        return newer[mark[1] :] if mark[0] is newer else older[mark[1] :] + newer


class TrackedTable:
    """A block table whose writer lists the flat positions that it changes in `journal`.

    Readers get `np.asarray` of it, which is read-only and has it as its `base`.
    """

    def __init__(self, rows: int, columns: int) -> None:
        self.entries = np.full((rows, columns), -1, INT32)
        self.flat = self.entries.reshape(-1)
        self.journal = Journal(max(4096, columns))

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return self.entries.__array_interface__ | {"data": (self.entries.ctypes.data, True)}

    @staticmethod
    def behind(table: HostArray) -> "TrackedTable | None":
        """Of which `table` is the whole."""
        base: object = table.base
        if type(base) is not TrackedTable:
            return None
        whole = table.shape == base.entries.shape and table.strides == base.entries.strides
        return base if whole else None

    def changes(
        self, mark: Mark | None, width: int, most: int
    ) -> tuple[list[int], list[int]] | None:
        """Ascending flat positions in its first `width` columns, and their pages.

        None if it does not know them, or has listed more than `most`.
        """
        if (listed := self.journal.since(mark)) is None or len(listed) > most:
            return None
        # For a step's few, Python is quicker than NumPy.
        positions, table, columns = sorted(set(listed)), self.flat.data, self.entries.shape[1]
        if width == columns:
            return positions, [table[at] for at in positions]
        inside = [at for at in positions if at % columns < width]
        return [at // columns * width + at % columns for at in inside], [table[at] for at in inside]
