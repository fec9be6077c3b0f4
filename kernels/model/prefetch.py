"""What prefetch.cuh fetches of a projection's weights. The sizes were tuned on an H100."""

from typing import Any, NamedTuple

from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct

_Prefetch = read_struct(KERNELS / "model/prefetch.cuh", "Prefetch")
_SPAN_BYTES, _MAX_SPANS = 16 << 10, 1024
_LINE_BYTES = 128
_MAX_ROWS = 1 << 14


class Prefetch(NamedTuple):
    weights: Strided
    spans: int
    pitch: int
    bytes: int

    @classmethod
    def of_spans(cls, weights: Strided, size: int) -> "Prefetch":
        """Up to `size` bytes, for our own kernels, whose blocks begin with the first features."""
        spans = min(weights.nbytes // _SPAN_BYTES, _MAX_SPANS)
        return cls(weights, spans, _SPAN_BYTES, size // _MAX_SPANS)

    @classmethod
    def of_rows(cls, weights: Strided, size: int) -> "Prefetch":
        """The same for a GEMM, whose blocks all begin at the start of their features' rows."""
        rows, pitch = min(weights.shape[0], _MAX_ROWS), weights.strides[0]
        return cls(weights, rows, pitch, min(size // rows // _LINE_BYTES * _LINE_BYTES, pitch))

    def struct(self) -> Any:
        return bind(_Prefetch, **self._asdict())
