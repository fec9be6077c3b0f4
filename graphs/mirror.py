"""The host's copy of the table on the device, so that a step sends only what changed."""

import numpy as np

from stepgraph.runtime.dtypes import INT32, HostArray

# Past one changed entry in this many, listing them takes longer than sending the whole table.
_SPARSE_SHARE = 16


class Mirror:
    def __init__(self, largest_shape: tuple[int, ...]) -> None:
        self._entries: HostArray = np.empty(largest_shape, INT32)  # in the dtype last given
        self._view = self._entries[:0, :0]
        self._known: tuple[int, ...] = (0, 0)  # the rows and columns that equal the device's

    def forget(self) -> None:
        self._known = (0, 0)

    def changes(self, table: HostArray) -> HostArray | None:
        """Flat positions at which `table` differs from the device's, or None to send it whole.

        Nothing is known from here until `remember`, in case the step is interrupted.
        """
        known, self._known = self._known, (0, 0)
        shape, view = table.shape, self._view
        if shape != view.shape or table.dtype != view.dtype:
            if table.dtype != view.dtype:
                self._entries, known = np.empty(self._entries.shape, table.dtype), (0, 0)
            self._view = view = self._entries[: shape[0], : shape[1]]
        differs = table != view
        if shape != known:
            differs[known[0] :] = differs[:, known[1] :] = True
        if np.count_nonzero(differs) * _SPARSE_SHARE > table.size:
            view[...] = table
            return None
        changed: HostArray = differs.ravel().nonzero()[0]
        if len(changed):
            view.flat[changed] = table.flat[changed]
        return changed

    def remember(self) -> None:
        """Call once the kernel that stores the changes is enqueued."""
        self._known = self._view.shape
