"""GEMMs from cuBLASLt, which is loaded on first use."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT32
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import CudaError
from stepgraph.runtime.cuda.release import install_command, load_library

# From library_types.h, cublas_api.h and cublasLt.h.
_DATA_TYPES = {FLOAT32: 0, BFLOAT16: 14}
_COMPUTE_FLOAT32 = 68
_DESC_TRANSA, _TRANSPOSED = 3, 1
_PREF_MAX_WORKSPACE_BYTES, _PREF_REDUCTION_SCHEME_MASK = 1, 3
_NO_REDUCTION, _REDUCTION_IN_COMPUTE_TYPE = 0, 2
WORKSPACE_BYTES = 32 << 20  # which NVIDIA recommends for Hopper

Algorithm = c_uint64 * 8


class _HeuristicResult(ctypes.Structure):
    _fields_ = (
        ("algorithm", Algorithm),
        ("workspace_bytes", c_size_t),
        ("status", c_int),
        ("waves", c_float),
        ("reserved", c_int * 4),
    )


@functools.cache
def _library() -> ctypes.CDLL:
    """cuBLAS links to cuBLASLt, so its handle finds the names of the matching release."""
    if (path := load_library("cublas")) is None:
        raise ImportError(f"cannot find cuBLAS: {install_command('cublas')}")
    library = ctypes.CDLL(path)
    library.cublasLtGetStatusName.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        reason = _library().cublasLtGetStatusName(status).decode()
        raise CudaError(f"cublasLt{name} failed: {reason}")


@functools.cache
def handle_of(device: Device) -> c_void_p:
    """Make it before any capture. It is never destroyed, since that waits for the whole context."""
    with device.outside_capture():
        _call("Create", byref(handle := c_void_p()))
    return handle


def _create(stack: ExitStack, kind: str, *arguments: Any) -> c_void_p:
    _call(f"{kind}Create", byref(made := c_void_p()), *arguments)
    stack.callback(_call, f"{kind}Destroy", made)
    return made


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


class Matmul(NamedTuple):
    """`out = inputs @ weights.T`, summed in float32. Rows are dense, from 256-byte alignment."""

    inputs: Strided
    weights: Strided
    out: Strided

    def algorithms(self, count: int, *, split_k: bool) -> list[Any]:
        """Up to `count`, the likely fastest first. Only `split_k` ones need a workspace."""
        results, found = (_HeuristicResult * count)(), c_int()
        with self._described() as (stack, handle, operation, (weights, inputs, out)):
            wishes = _create(stack, "MatmulPreference")
            size = WORKSPACE_BYTES if split_k else 0
            schemes = _REDUCTION_IN_COMPUTE_TYPE if split_k else _NO_REDUCTION
            _set("MatmulPreference", wishes, _PREF_MAX_WORKSPACE_BYTES, c_uint64(size))
            _set("MatmulPreference", wishes, _PREF_REDUCTION_SCHEME_MASK, c_uint32(schemes))
            problem = handle, operation, weights, inputs, out, out
            _call("MatmulAlgoGetHeuristic", *problem, wishes, count, results, byref(found))
        if not (usable := [each.algorithm for each in results[: found.value] if not each.status]):
            raise CudaError(f"cuBLASLt has no GEMM for {self.inputs.shape} by {self.weights.shape}")
        return usable

    def run(self, algorithm: Any, workspace: Strided | None, stream: int) -> None:
        """Enqueues it, for `Queue.call`."""
        scratch = (0, 0) if workspace is None else (workspace.pointer, workspace.nbytes)
        with self._described() as (_, handle, operation, layouts):
            arrays = self.weights, self.inputs, self.out
            a, b, d = ((c_void_p(x.pointer), y) for x, y in zip(arrays, layouts, strict=True))
            operands = byref(c_float(1)), *a, *b, byref(c_float(0)), *d, *d
            others = byref(algorithm), c_void_p(scratch[0]), c_size_t(scratch[1]), c_void_p(stream)
            _call("Matmul", handle, operation, *operands, *others)

    @contextmanager
    def _described(self) -> Iterator[tuple[ExitStack, c_void_p, c_void_p, list[c_void_p]]]:
        """cuBLAS is column-major, so it sees `out.T = weights @ inputs.T`."""
        device = self.out.place
        with device.outside_capture(), ExitStack() as stack:  # it may load a kernel
            operation = _create(stack, "MatmulDesc", _COMPUTE_FLOAT32, _DATA_TYPES[FLOAT32])
            _set("MatmulDesc", operation, _DESC_TRANSA, c_int(_TRANSPOSED))
            layouts = []
            for array in self.weights, self.inputs, self.out:
                (rows, columns), pitch = array.shape, array.strides[0] // array.dtype.itemsize
                sizes = c_uint64(columns), c_uint64(rows), c_int64(pitch)
                layouts.append(_create(stack, "MatrixLayout", _DATA_TYPES[array.dtype], *sizes))
            yield stack, handle_of(device), operation, layouts
