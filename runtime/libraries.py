"""What differs between array libraries: the current stream, allocation, joining a recording.

None of them is imported here. A library takes part only if the program has loaded it.
"""

import sys
from contextlib import ExitStack
from typing import Any

import numpy as np

from stepgraph.runtime.device import Device
from stepgraph.runtime.dtypes import DType


class Library:
    """Our own arrays, which have no stream of their own and follow the program's."""

    def current_stream(self, device: Device) -> int:
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_initialized():
            return TORCH.current_stream(device)
        return CUPY.current_stream(device) if "cupy" in sys.modules else 0

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int) -> Any:
        """A new array of this library for use on `stream`, or None if it cannot make one."""
        return None


class _NumPy(Library):
    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int) -> Any:
        return np.empty(shape, dtype)


class _Torch(Library):
    def current_stream(self, device: Device) -> int:
        # The public call builds a Stream object, which takes a fifth of a step's host time.
        handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(device.ordinal)
        return handle

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int) -> Any:
        torch = sys.modules["torch"]
        with ExitStack() as stack:
            if device.is_gpu and stream != self.current_stream(device):
                stack.enter_context(self.using(device, stream))
            return torch.empty(shape, dtype=getattr(torch, dtype.name), device=device.name)

    def using(self, device: Device, stream: int) -> Any:
        cuda = sys.modules["torch"].cuda
        if stream == 0:
            return cuda.stream(cuda.default_stream(device.ordinal))
        return cuda.stream(cuda.ExternalStream(stream, device=device.ordinal))

    def join(self, device: Device, stream: int, stack: ExitStack) -> object:
        torch = sys.modules["torch"]
        stack.enter_context(self.using(device, stream))
        # As torch.cuda.graph does. torch.cuda.MemPool aborts if it is collected during a capture.
        pool = _Holder()
        key = device.ordinal, torch.cuda.graph_pool_handle()
        torch._C._cuda_beginAllocateCurrentThreadToPool(*key)
        stack.callback(torch._C._cuda_endAllocateToPool, *key)
        device.release_with(pool, lambda key: torch._C._cuda_releasePool(*key), key)
        return pool


class _CuPy(Library):
    def current_stream(self, device: Device) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device.ordinal).ptr)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: Device, stream: int) -> Any:
        cupy = sys.modules["cupy"]
        with ExitStack() as stack:
            stack.enter_context(cupy.cuda.Device(device.ordinal))
            if stream != self.current_stream(device):
                stack.enter_context(self.using(stream))
            return cupy.empty(shape, dtype)

    def using(self, stream: int) -> Any:
        cuda = sys.modules["cupy"].cuda
        if hasattr(cuda.Stream, "from_external"):
            return cuda.Stream.from_external(_Handle(stream))
        return cuda.ExternalStream(stream)

    def join(self, device: Device, stream: int, stack: ExitStack) -> object:
        cuda = sys.modules["cupy"].cuda
        stack.enter_context(cuda.Device(device.ordinal))
        stack.enter_context(self.using(stream))
        pool, holder = cuda.MemoryPool(), _Holder()
        stack.enter_context(cuda.using_allocator(pool.malloc))
        device.release_with(holder, cuda.MemoryPool.free_all_blocks, pool)
        return holder


class _Holder:
    """Stands for a private memory pool, which is released when this is collected."""


class _Handle:
    def __init__(self, stream: int) -> None:
        self._stream = stream

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self._stream


NATIVE = Library()
FOREIGN = Library()  # known only through DLPack or __cuda_array_interface__
NUMPY = _NumPy()
TORCH = _Torch()
CUPY = _CuPy()


def join_recording(device: Device, stream: int, stack: ExitStack) -> list[object]:
    """Until `stack` closes, PyTorch and CuPy work on `stream` and allocate from private pools.

    Returns the pools. Memory of temporaries is not reused elsewhere for as long as they are held.
    """
    pools = []
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_available():
        pools.append(TORCH.join(device, stream, stack))
    if "cupy" in sys.modules:
        pools.append(CUPY.join(device, stream, stack))
    return pools
