"""The host's copy of the table on the device, so that a step sends only what changed."""

import numpy as np

from stepgraph.graphs.cache.journal import Mark, TrackedTable
from stepgraph.runtime.arrays.dtypes import INT32, HostArray

Entries = HostArray | list[int]

# Past one changed entry in this many, listing them takes longer than sending the whole table.
_SPARSE_SHARE = 16
_NOTHING = np.empty(0, INT32)


class Mirror:
    def __init__(self) -> None:
        self._entries: HostArray = _NOTHING  # dense, in the shape and dtype last given
        self._known = False  # whether they equal the device's
        self._first_column: HostArray | None = None  # of the last table, if most of that was new
        self._copied = False  # whether the step under way has brought `_entries` up to date
        # In place of the copy, for a table that lists its own changes: how far the device has
        # followed its journal, and how far it will have after the step under way.
        self._followed: Mark | None = None
        self._following: Mark | None = None

    def forget(self) -> None:
        self._known, self._followed = False, None

    def changes(self, table: HostArray, width: int) -> tuple[Entries, Entries] | None:
        """The flat positions and pages that differ from the device's, or None to send it whole.

        The device takes the first `width` columns. Nothing is known from here until `remember`,
        in case the step is interrupted.
        """
        known, followed = self._known, self._followed
        self._known, self._followed, self._copied, self._following = False, None, False, None
        if table.base is not None and (tracked := TrackedTable.behind(table)):
            self._following = tracked.journal.mark()
            return tracked.changes(followed, width, table.shape[0] * width // _SPARSE_SHARE)
        if width < table.shape[1]:
            table = table[:, :width]
        if self._is_new_again(table):
            return None
        old, self._copied = self._entries, True
        if not known or table.dtype != old.dtype:
            self._entries = table.copy()
            return None
        if table.shape == old.shape:
            differs = table != old
        else:
            self._entries = table.copy()
            shared = tuple(map(slice, map(min, table.shape, old.shape)))
            differs = np.ones(table.shape, bool)
            differs[shared] = table[shared] != old[shared]
        count = np.count_nonzero(differs)
        if not count:
            return _NOTHING, _NOTHING
        if count * _SPARSE_SHARE > table.size:
            self._entries[...], self._first_column = table, table[:, 0].copy()
            return None
        positions = differs.ravel().nonzero()[0]
        self._entries.ravel()[positions] = pages = table.flat[positions]
        return positions, pages

    def remember(self) -> None:
        """Call once the kernel that stores the changes is enqueued."""
        self._known, self._followed = self._copied, self._following

    def _is_new_again(self, table: HostArray) -> bool:
        """While table after table is new, one column tells so for less than a copy would cost."""
        last, self._first_column = self._first_column, None
        if last is None or len(last) != len(table) or not table.size:
            return False
        column = table[:, 0].copy()
        if np.count_nonzero(column != last) * _SPARSE_SHARE <= len(last):
            return False
        self._first_column = column
        return True
