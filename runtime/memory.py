"""Owned memory, freed when its object is collected."""

import sys

import numpy as np

from stepgraph.runtime.device import Device
from stepgraph.runtime.driver import check, cu
from stepgraph.runtime.retention import release_finished

ALIGNMENT = 256


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Buffer:
    """Uninitialised bytes on a device or, if `pinned`, host bytes that it can address."""

    pointer: int

    def __init__(self, device: Device, size: int, *, pinned: bool = False) -> None:
        self.size = size
        try:
            self._allocate(device, max(size, 1), pinned)
        except MemoryError:
            kind = "pinned host memory" if pinned else f"memory on {device}"
            raise MemoryError(f"could not allocate {size:,} bytes of {kind}") from None

    def _allocate(self, device: Device, size: int, pinned: bool) -> None:
        if size + ALIGNMENT > sys.maxsize:
            raise MemoryError
        if not device.is_gpu:
            self._host = np.empty(size + ALIGNMENT, np.uint8)
            self.pointer = round_up(self._host.ctypes.data, ALIGNMENT)
            return
        release_finished()
        with device.outside_capture():
            if pinned:
                self.pointer = int(check(cu.cuMemHostAlloc(size, cu.CU_MEMHOSTALLOC_DEVICEMAP)))
            else:
                self.pointer = int(check(cu.cuMemAlloc(size)))
        # Both wait for the GPU, so no kernel in flight loses its memory.
        device.release_with(self, cu.cuMemFreeHost if pinned else cu.cuMemFree, self.pointer)
