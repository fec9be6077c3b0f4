"""DLPack capsules, read and written here because cuda.core's views refuse bfloat16 or FP8."""

import ctypes
from contextlib import suppress
from typing import Any

from stepgraph.runtime.arrays.dtypes import BY_NAME, DType
from stepgraph.runtime.arrays.libraries import FOREIGN
from stepgraph.runtime.arrays.strided import Strided, dense_strides, numpy_view
from stepgraph.runtime.cuda.device import CPU, gpu

HOST, CUDA, PINNED, MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPIED = 1, 2
_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "bool": 6,
    "float8_e4m3fn": 10,
    "float8_e5m2": 12,
}


def _type_code(dtype: DType) -> int:
    return _CODES.get(dtype.name) or _CODES[dtype.name.rstrip("0123456789")]


_DTYPES = {(_type_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in BY_NAME.values()}


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _open(capsule: object) -> tuple[Any, int]:
    """The capsule's tensor and flags. It stays unconsumed, so it frees the tensor itself."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor_versioned":
        versioned = _Versioned.from_address(address)
        return versioned.tensor, versioned.flags
    return _Tensor.from_address(address), 0


class Imported:
    """Keeps a foreign array alive, and remembers it so that a stream can wait for it."""

    def __init__(self, producer: Any, capsule: object, copy_of: str | None) -> None:
        self.producer = producer
        self.capsule = capsule
        self.copy_of = copy_of  # the argument's name, if the capsule holds a copy


def _export(producer: Any) -> tuple[object, bool]:
    """A capsule, in place if the producer can, and whether the producer said that it must copy."""
    try:
        return producer.__dlpack__(max_version=(1, 1), copy=False), False
    except (TypeError, BufferError) as error:
        must_copy = isinstance(error, BufferError)
    with suppress(TypeError, BufferError):
        return producer.__dlpack__(max_version=(1, 1)), must_copy
    return producer.__dlpack__(), False


def import_array(producer: Any, name: str) -> Strided:
    # A producer need neither heed `copy` nor flag a copy, but two copies cannot share an address.
    (capsule, must_copy), (again, _) = _export(producer), _export(producer)
    (tensor, flags), (other, _) = _open(capsule), _open(again)
    moved = tensor.data != other.data and all(tensor.shape[axis] for axis in range(tensor.ndim))
    copied = must_copy or moved or flags & _IS_COPIED
    dtype = _DTYPES.get((tensor.code, tensor.bits, tensor.lanes))
    if dtype is None:
        raise TypeError(f"{name} has an unsupported dtype (DLPack code {tensor.code})")
    if tensor.device_type not in (HOST, CUDA, PINNED, MANAGED):
        raise ValueError(f"{name} is on neither the CPU nor a CUDA GPU")
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = dense_strides(shape, dtype.itemsize)
    if tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    place = gpu(tensor.device_id) if tensor.device_type in (CUDA, MANAGED) else CPU
    pointer = (tensor.data or 0) + tensor.byte_offset
    owner = Imported(producer, capsule, name if copied else None)
    writable = not (copied or flags & _READ_ONLY)
    return Strided(place, pointer, shape, strides, dtype, owner, FOREIGN, writable)


def device_of(array: Strided) -> tuple[int, int]:
    return (CUDA, array.place.ordinal) if array.place.is_gpu else (HOST, 0)


def export_array(array: Strided, max_version: tuple[int, int] | None) -> Any:
    """NumPy makes a capsule, with its deleter in C, for integers at the same addresses.

    We then correct the device and the type.
    """
    integers = numpy_view(array).view(f"u{array.dtype.itemsize}")
    integers.flags.writeable = array.writable
    capsule = integers.__dlpack__(max_version=max_version)
    tensor, _ = _open(capsule)
    tensor.device_type, tensor.device_id = device_of(array)
    tensor.code = _type_code(array.dtype)
    return capsule
