"""A ring of pinned host memory, from which the plan kernel reads large host arguments in place.

Positions count bytes from the first message on and never wrap. The kernel that reads a message
writes that message's position to `progress`, which frees all before it with no driver call.
"""

import time

import numpy as np

from stepgraph.runtime.device import Device
from stepgraph.runtime.driver import check, cu
from stepgraph.runtime.dtypes import INT64, UINT8, HostArray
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
        buffer = Buffer(device, _HEADER_BYTES + self.capacity, pinned=True)
        self._is_gpu = device.is_gpu
        self.progress = buffer.pointer
        self._pointer = buffer.pointer + _HEADER_BYTES
        self._bytes = numpy_at(self._pointer, (self.capacity,), UINT8, owner=buffer)
        self._progress = numpy_at(self.progress, (1,), INT64, owner=buffer)
        self._progress[0] = self._freed = 0
        # The message being written. Set `start` to `end` once its kernel is enqueued.
        self.start = self.end = 0

    def drop(self, stream: int) -> None:
        """Takes back the message of an interrupted step, whose kernel may have been enqueued."""
        if self._is_gpu:
            check(cu.cuStreamSynchronize(stream))
        self.end = self.start

    def write(self, array: HostArray, stream: int) -> int:
        """Adds a dense copy to the message and returns its address. Waits if the ring is full."""
        position, size, capacity = self.end, array.nbytes, self.capacity
        if position % capacity + size > capacity:
            position = round_up(position, capacity)
        if position + size - self._freed > capacity:
            self._wait(position + size - capacity, stream)
        self.end = position + size + -size % 8
        offset = position % capacity
        np.ndarray(array.shape, array.dtype, self._bytes, offset)[...] = array
        return self._pointer + offset

    def _wait(self, position: int, stream: int) -> None:
        while self._progress.item() < position:
            status = cu.cuStreamQuery(stream)
            if status[0] != cu.CUresult.CUDA_ERROR_NOT_READY:
                check(status)  # a GPU that has failed would never catch up
            time.sleep(20e-6)
        self._freed = self._progress.item()
