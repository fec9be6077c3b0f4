"""A ring of pinned host memory, from which kernels read a step's host arguments in place.

Positions count bytes from the first message on and never wrap. The kernel that ends a message
writes that message's position to `progress`, which frees all before it with no driver call.
"""

import time

from stepgraph.runtime.device import Device
from stepgraph.runtime.driver import check, cu
from stepgraph.runtime.dtypes import INT32, INT64
from stepgraph.runtime.memory import Buffer, round_up
from stepgraph.runtime.strided import numpy_at

STEPS_AHEAD = 64
BYTES_AHEAD = 32 << 20
_HEADER_BYTES = 128
# Beside the messages in flight there can be one that is not yet known to be read, a gap where the
# ring wraps, and the new one.
_SPARE_MESSAGES = 3


class Ring:
    def __init__(self, device: Device, largest_message: int) -> None:
        largest = round_up(largest_message, 8)
        roomy = min((STEPS_AHEAD + _SPARE_MESSAGES) * largest, BYTES_AHEAD + 2 * largest)
        self.capacity = max(roomy, _SPARE_MESSAGES * largest)
        self.buffer = Buffer(device, _HEADER_BYTES + self.capacity, pinned=True)
        self.progress = self.buffer.pointer
        self.pointer = self.buffer.pointer + _HEADER_BYTES
        self.words = numpy_at(self.pointer, (self.capacity // 4,), INT32, owner=self.buffer)
        self._progress = numpy_at(self.progress, (1,), INT64, owner=self.buffer)
        self._progress[0] = self._freed = self._head = 0

    def reserve(self, size: int, stream: int) -> int:
        """The position of `size` adjacent free bytes. Waits if the device is too far behind."""
        position = self._head
        if position % self.capacity + size > self.capacity:
            position = round_up(position, self.capacity)
        if position + size - self._freed > self.capacity:
            while position + size - int(self._progress[0]) > self.capacity:
                status = cu.cuStreamQuery(stream)
                if status[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
                    check(status)  # a GPU that has failed would never catch up
                time.sleep(20e-6)
            self._freed = int(self._progress[0])
        return position

    def commit(self, position: int, size: int) -> None:
        """Call once the kernels that read the message are enqueued."""
        self._head = position + size + -size % 8
