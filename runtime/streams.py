"""Streams and events of our own, and the handles of other libraries' streams."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stepgraph.runtime.device import Device, get_device
from stepgraph.runtime.driver import check, cu


class Stream:
    """A CUDA stream that does not synchronise with the default one. The CPU's does nothing."""

    def __init__(self, device: object = "cuda") -> None:
        self._device = get_device(device)
        self.handle = 0
        if self._device.is_gpu:
            with self._device.outside_capture():
                self.handle = int(
                    check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
                )
            self._device.release_with(self, cu.cuStreamDestroy, self.handle)

    @property
    def device(self) -> str:
        return self._device.name

    def synchronize(self) -> None:
        """Waits for the work enqueued so far."""
        if self._device.is_gpu:
            with self._device.current():
                check(cu.cuStreamSynchronize(self.handle))

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Event:
    """A point in a GPU stream."""

    def __init__(self, device: Device, *, timing: bool = False) -> None:
        self._device = device
        flags = 0 if timing else cu.CUevent_flags.CU_EVENT_DISABLE_TIMING
        with device.outside_capture():
            self.handle = check(cu.cuEventCreate(flags))
        device.release_with(self, cu.cuEventDestroy, self.handle)

    def record(self, stream: int) -> None:
        with self._device.current():
            check(cu.cuEventRecord(self.handle, stream))

    def hold(self, stream: int) -> None:
        """Makes later work on `stream` wait for this point."""
        with self._device.current():
            check(cu.cuStreamWaitEvent(stream, self.handle, 0))

    def has_passed(self) -> bool:
        """Call it outside capture."""
        result = cu.cuEventQuery(self.handle)
        if result[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
            return False
        check(result)
        return True

    def synchronize(self) -> None:
        with self._device.outside_capture():
            check(cu.cuEventSynchronize(self.handle))

    def microseconds_since(self, earlier: "Event") -> float:
        with self._device.current():
            return 1e3 * float(check(cu.cuEventElapsedTime(earlier.handle, self.handle)))


def stream_handle(stream: Any) -> int:
    """The driver's handle for an integer, or for any library's stream."""
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    if isinstance(stream, cu.CUstream):
        return int(stream)
    if protocol := getattr(stream, "__cuda_stream__", None):
        return int((protocol() if callable(protocol) else protocol)[1])
    for attribute in ("cuda_stream", "ptr"):  # PyTorch and CuPy before they had the protocol
        if isinstance(handle := getattr(stream, attribute, None), int):
            return handle
    raise TypeError(f"stream must be a CUDA stream or its handle, got {stream!r}")


@functools.cache
def _setup_stream(device: Device) -> Stream:
    return Stream(device)


@contextmanager
def immediately(device: Device) -> Iterator[int]:
    """A GPU stream for filling new memory: done when the block ends, and behind no one's work."""
    stream = _setup_stream(device)
    with device.outside_capture():
        yield stream.handle
        stream.synchronize()
