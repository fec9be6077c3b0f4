"""The product of many rows: cuBLASLt's on a GPU, and NumPy's on the CPU."""

import functools
from contextlib import suppress
from typing import Any

import numpy as np

from stepgraph.kernels.model.cpu import multiply
from stepgraph.runtime.arrays.dtypes import UINT8, HostArray
from stepgraph.runtime.arrays.strided import Strided, numpy_view
from stepgraph.runtime.cuda.cublas import WORKSPACE_BYTES, Matmul, handle_of
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import CudaError, check, cu
from stepgraph.runtime.cuda.streams import immediately
from stepgraph.runtime.queue import Queue

_REFERENCE_ROWS = 256
_CANDIDATES = 8
# With these, an H100 loses more to split-K's reduction than cuBLASLt's heuristic expects.
_UNSPLIT_ROWS = range(128, 513)
_PROBE_ROWS, _PROBE_FEATURES = 64, 256


def _with_rows(array: Strided, rows: int) -> Strided:
    """Only to describe a problem: it may reach past the array."""
    return Strided(
        array.place, array.pointer, (rows, array.shape[1]), array.strides, array.dtype, None
    )


class _Probe:
    """A small product of a given depth whose exact result is 0, so that what comes out is rounding
    error alone, and tells one order of summation from another.
    """

    def __init__(self, like: Matmul) -> None:
        device, (features, depth) = like.out.place, like.weights.shape
        features, rng = min(features, _PROBE_FEATURES), np.random.default_rng(0)
        x, w = (rng.standard_normal((n, depth // 2), np.float32) for n in (_PROBE_ROWS, features))
        out = np.zeros((_PROBE_ROWS, _PROBE_FEATURES), like.out.dtype)
        inputs, weights = (np.hstack(each).astype(like.inputs.dtype) for each in ([x, -x], [w, w]))
        self._matmul = Matmul(*(self._upload(each, device) for each in (inputs, weights, out)))
        self._matmul.out.shape, self._host = (_PROBE_ROWS, features), out

    @staticmethod
    def _upload(host: HostArray, device: Device) -> Strided:
        array = Strided.allocate(device, host.shape, host.dtype)
        with immediately(device) as stream:
            check(cu.cuMemcpyHtoDAsync(array.pointer, host.ctypes.data, host.nbytes, stream))
        return array

    def bits(self, algorithm: Any) -> bytes | None:
        """None if the algorithm does not take this problem."""
        host, out = self._host, self._matmul.out
        with suppress(CudaError):
            with immediately(out.place) as stream:
                self._matmul.run(algorithm, None, stream)
                check(cu.cuMemcpyDtoHAsync(host.ctypes.data, out.pointer, host.nbytes, stream))
            return host.tobytes()
        return None


class Gemm:
    """For one stream at a time. If `invariant`, a row's bits depend on no other, nor on how many.

    Without split-K, one algorithm sums every row in the same order. So each shape of weights has a
    reference algorithm, and one that suits the rows better replaces it only if it sums alike.
    """

    def __init__(self, device: Device, *, invariant: bool) -> None:
        if device.is_gpu:
            handle_of(device)
        self._invariant = invariant
        splits = device.is_gpu and not invariant
        self._workspace = Strided.allocate(device, (WORKSPACE_BYTES,), UINT8) if splits else None
        self._algorithms: dict[object, Any] = {}
        self._references: dict[object, tuple[Any, _Probe, bytes | None]] = {}

    def enqueue(self, queue: Queue, inputs: Strided, weights: Strided, out: Strided) -> None:
        matmul, workspace = Matmul(inputs, weights, out), self._workspace
        if not queue.device.is_gpu:
            queue.call(functools.partial(_on_cpu, matmul, self._invariant), matmul)
            return
        if (key := (inputs.shape, weights.shape, out.dtype)) not in self._algorithms:
            self._algorithms[key] = self._choose(matmul)
        run = functools.partial(matmul.run, self._algorithms[key], workspace)
        queue.call(run, matmul if workspace is None else (*matmul, workspace))

    def _choose(self, matmul: Matmul) -> Any:
        if not self._invariant:
            return matmul.algorithms(1, split_k=matmul.inputs.shape[0] not in _UNSPLIT_ROWS)[0]
        inputs, weights, out = matmul
        if (key := (weights.shape, out.dtype)) not in self._references:
            fixed = Matmul(
                _with_rows(inputs, _REFERENCE_ROWS), weights, _with_rows(out, _REFERENCE_ROWS)
            )
            reference, probe = fixed.algorithms(1, split_k=False)[0], _Probe(matmul)
            self._references[key] = reference, probe, probe.bits(reference)
        reference, probe, expected = self._references[key]
        candidates = [] if expected is None else matmul.algorithms(_CANDIDATES, split_k=False)
        return next((each for each in candidates if probe.bits(each) == expected), reference)


def _on_cpu(matmul: Matmul, invariant: bool, stream: int) -> None:
    inputs, weights, out = map(numpy_view, matmul)
    with np.errstate(all="ignore"):
        out[:] = multiply(inputs, weights, invariant=invariant)
