"""`Array`: a minimal device array, for programs that have only NumPy."""

import numbers
import operator
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any

import numpy as np

from stepgraph.runtime.arrays import dlpack
from stepgraph.runtime.arrays.copy import copy_launch, fill_launch
from stepgraph.runtime.arrays.dtypes import (
    BFLOAT16,
    FLOAT8,
    FLOAT8_E5M2,
    DType,
    HostArray,
    get_dtype,
)
from stepgraph.runtime.arrays.libraries import FOREIGN, NATIVE, current_streams
from stepgraph.runtime.arrays.strided import Strided, check_writable, is_dense, numpy_view
from stepgraph.runtime.arrays.views import view, wait_for_producer
from stepgraph.runtime.bindings import named_of
from stepgraph.runtime.cuda.device import CPU, get_device
from stepgraph.runtime.cuda.driver import CudaError, check, cu
from stepgraph.runtime.cuda.streams import immediately, is_capturing
from stepgraph.runtime.lifetime import usage_of, wait_for
from stepgraph.runtime.queue import Queue, active, library_of


class Array(Strided):
    """An array on the CPU or a GPU. Make one with `empty`, `zeros` or `asarray`."""

    __slots__ = ("__weakref__",)

    @property
    def device(self) -> str:
        return self.place.name

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device!r})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("an array with no axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Array"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("an Array has no truth value: read it with numpy()")

    def __reduce__(self) -> tuple[Any, ...]:
        """For `copy` and `pickle`, which would otherwise keep the address and not the memory."""
        return asarray, (self.numpy(), self.device)

    def _viewing(self, window: HostArray) -> "Array":
        array = Array.of(self)
        array.pointer, array.dtype = window.ctypes.data, window.dtype
        array.shape, array.strides = window.shape, window.strides
        return array

    def __getitem__(self, index: Any) -> "Array":
        """A view, by integers, slices, None and `...`."""
        parts = index if isinstance(index, tuple) else (index,)
        for part in parts:
            basic = part is None or isinstance(part, numbers.Integral | slice | EllipsisType)
            if not basic or isinstance(part, bool):
                raise TypeError(f"an index must be an integer, a slice, None or ..., got {part!r}")
        if Ellipsis not in parts:
            parts = (*parts, ...)  # so that NumPy never reads an element
        return self._viewing(numpy_view(self)[parts])

    def reshape(self, *shape: Any) -> "Array":
        """A view; raises ValueError if the strides would need a copy."""
        whole = shape[0] if len(shape) == 1 else shape
        return self._viewing(numpy_view(self).reshape(whole, copy=False))

    def transpose(self, *axes: Any) -> "Array":
        return self._viewing(numpy_view(self).transpose(*axes))

    def view(self, dtype: Any) -> "Array":
        """The same bytes as another type."""
        other = self._viewing(numpy_view(self).view(get_dtype(dtype)))
        view(other, "the view")  # checks its alignment
        return other

    def fill(self, value: float, *, stream: object = None) -> "Array":
        """Sets every element, in stream order. Recordable."""
        check_writable(self, "the array")
        with Queue(self.place, stream, library_of([self])) as queue:
            queue.submit(fill_launch(self, value))
        return self

    def copy_from(self, source: Any, *, stream: object = None) -> "Array":
        """Copies an array of the same shape and dtype, in stream order.

        A host array is read before this returns. One on the same device is recordable.
        """
        check_writable(self, "the array")
        if isinstance(source, list | tuple):
            source = _from_python(source, "source", self.dtype)
        origin = view(source, "source")
        if origin.dtype != self.dtype:
            raise TypeError(f"source has dtype {origin.dtype}, but the array has {self.dtype}")
        if origin.shape != self.shape:
            raise ValueError(f"source has shape {origin.shape}, but the array has {self.shape}")
        if origin.place not in (CPU, self.place):
            raise ValueError(f"source is on {origin.place}, but must be on cpu or {self.place}")
        with Queue(self.place, stream, library_of([origin, self])) as queue:
            if origin.place is not self.place:
                origin = queue.upload(numpy_view(origin), "source")
            elif np.shares_memory(numpy_view(self), numpy_view(origin)):
                snapshot = queue.scratch(self.shape, self.dtype)
                queue.submit(copy_launch(snapshot, origin))
                origin = snapshot
            queue.submit(copy_launch(self, origin))
        return self

    def numpy(self) -> HostArray:
        """A copy on the host. Waits for the streams on which the array has been used."""
        _wait_for(self)
        if not self.place.is_gpu:
            return numpy_view(self).copy()
        host = np.empty(self.shape, self.dtype)
        dense = self if is_dense(self) else Strided.allocate(self.place, self.shape, self.dtype)
        with immediately(self.place) as stream:
            if dense is not self:
                copy_launch(dense, self).run(stream)
            if host.size:
                check(cu.cuMemcpyDtoHAsync(host.ctypes.data, dense.pointer, host.nbytes, stream))
        return host

    def _export(self) -> None:
        if active.recorder is not None and (named := named_of(self)):
            raise TypeError(
                f"{named.name!r} is named, but a replay cannot change another library's work: "
                "copy_from() it into an array that stays"
            )
        usage_of(self.owner, self.place).exported = True

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> HostArray:
        self._export()
        if self.place.is_gpu:
            raise TypeError(f"the array is on {self.device}: numpy() copies it to the host")
        shared = numpy_view(self)
        shared.flags.writeable = self.writable
        return np.array(shared, dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Waits for the work on the array, unless capturing or told not to."""
        self._export()
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("an Array is exported only in place")
        if self.place.is_gpu and stream != -1 and active.recorder is None:
            with Queue(self.place, stream, NATIVE) as queue:
                if not queue.capturing:
                    wait_for(self.place, usage_of(self.owner, self.place))
                    queue.use([self])  # the consumer's stream
        return dlpack.export_array(self, max_version)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        if not self.place.is_gpu or self.dtype in (BFLOAT16, FLOAT8, FLOAT8_E5M2):
            raise AttributeError("__cuda_array_interface__ cannot describe this array: use DLPack")
        self._export()
        return {
            "version": 3,
            "shape": self.shape,
            "strides": self.strides,
            "typestr": self.dtype.str,
            "data": (self.pointer if self.size else 0, not self.writable),
            "stream": None if active.recorder else self.library.current_stream(self.place) or 1,
        }


def _from_python(values: Any, name: str, dtype: DType | None = None) -> HostArray:
    try:
        made = np.array(values, dtype)
        if made.dtype.kind in "iu" and (made != np.array(values)).any():
            raise ValueError(f"{made.dtype} holds no fractions")
        return made
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} cannot be made an array: {error}") from None


def _wait_for(array: Strided) -> None:
    device = array.place
    if active.recorder is not None and (device.is_gpu or active.recorder.device is device):
        raise RuntimeError("an array cannot be read while recording: nothing has run yet")
    if not device.is_gpu:
        return
    with device.outside_capture():
        fence = wait_for(device, usage_of(array.owner, device))
        used = {timeline.handle for timeline in fence.timelines}
        if any(map(is_capturing, used & current_streams(device))):
            raise CudaError("an array cannot be read while a stream that has used it is capturing")
        if array.library is FOREIGN:  # only its producer knows which stream writes it
            wait_for_producer(array, stream := NATIVE.current_stream(device))
            check(cu.cuStreamSynchronize(stream))


def empty(shape: int | Sequence[int], dtype: Any = "float32", device: object = "cuda") -> Array:
    """A new dense array that holds anything."""
    try:
        extents = tuple(map(operator.index, shape if isinstance(shape, Sequence) else [shape]))
    except TypeError:
        raise TypeError(f"shape must be made of integers, got {shape!r}") from None
    if any(extent < 0 for extent in extents):
        raise ValueError(f"shape must not be negative, got {extents}")
    return Array.allocate(get_device(device), extents, get_dtype(dtype))


def clear_now(array: Strided) -> None:
    """Zeroes new, dense memory, outside any recording, so that any stream may use it next."""
    if not array.place.is_gpu:
        numpy_view(array)[...] = 0
        return
    with immediately(array.place) as stream:
        check(cu.cuMemsetD8Async(array.pointer, 0, array.nbytes, stream))


def zeros(shape: int | Sequence[int], dtype: Any = "float32", device: object = "cuda") -> Array:
    """A new dense array of zeros. One made in a recording is zeroed again by each replay."""
    array = empty(shape, dtype, device)
    clear_now(array)
    if active.recorder is not None and active.recorder.device is array.place:
        array.fill(0)
    return array


def asarray(x: Any, device: object = None) -> Array:
    """A view of any library's array if it is on `device` (or none is given), else a dense copy."""
    if isinstance(x, list | tuple | numbers.Number | np.generic):
        x = _from_python(x, "x")
    array = x if isinstance(x, Array) else Array.of(view(x, "x"))
    place = array.place if device is None else get_device(device)
    if place is array.place:
        return array
    host = array.numpy() if array.place.is_gpu else np.asarray(numpy_view(array), order="C")
    if not place.is_gpu:
        return asarray(host)
    target = Array.allocate(place, array.shape, array.dtype)
    if host.size:
        with immediately(place) as stream:
            check(cu.cuMemcpyHtoDAsync(target.pointer, host.ctypes.data, host.nbytes, stream))
    return target


def result_like(like: Strided, shape: tuple[int, ...], dtype: DType, queue: Queue) -> Any:
    """A new array of the kind that `like` is the view of, or ours for an unknown kind."""
    if not isinstance(like, Array):
        with queue.device.outside_capture():
            made = like.library.empty(shape, dtype, queue.device, queue.stream)
        if made is not None:
            return made
    return Array.allocate(queue.device, shape, dtype)
