"""Strided arrays as kernel operands: the structs of operands.cuh."""

from pathlib import Path
from typing import Any

from stepgraph.runtime.arrays import dtypes
from stepgraph.runtime.arrays.strided import Strided, is_aligned
from stepgraph.runtime.bindings import Named, Number, bind, bind_first
from stepgraph.runtime.jit.structs import read_enum, read_struct

KERNELS = Path(__file__).parents[1]
_FILE = KERNELS / "common/operands.cuh"
VectorView = read_struct(_FILE, "VectorView")
TensorView = read_struct(_FILE, "TensorView")
PagedView = read_struct(_FILE, "PagedView")
ScaleView = read_struct(_FILE, "ScaleView")

INDEX_DTYPES = (dtypes.INT32, dtypes.UINT32, dtypes.INT64)
FLOAT_DTYPES = (dtypes.FLOAT32, dtypes.BFLOAT16, dtypes.FLOAT16)
KINDS = tuple(dtypes.BY_NAME[kind.name.lower()] for kind in read_enum(_FILE, "Kind"))
TYPE_NAMES = {
    dtypes.FLOAT32: "float",
    dtypes.BFLOAT16: "stepgraph::Bfloat16",
    dtypes.FLOAT16: "stepgraph::Float16",
    dtypes.FLOAT8: "stepgraph::Float8",
    dtypes.FLOAT8_E5M2: "stepgraph::Float8E5M2",
    dtypes.SCALED_FLOAT8: "stepgraph::ScaledFloat8",
    dtypes.INT8: "stepgraph::ScaledInt8",
    dtypes.NVFP4: "stepgraph::Nvfp4Pair",
    dtypes.DS_MLA: "stepgraph::DsMlaByte",
}
MAX_INT = 2**31 - 1

PerHead = Strided | Number


def in_units(array: Strided, size: int) -> bool:
    """Whether the last axis is adjacent elements, in whole and aligned units of `size` bytes."""
    itemsize = array.dtype.itemsize
    whole = array.strides[-1] == itemsize and array.shape[-1] * itemsize % size == 0
    return whole and is_aligned(array, size, -1)


def vector_view(values: PerHead | None) -> Any:
    """A number, a vector, or an array of one element that serves every index."""
    if isinstance(values, Named):
        return bind(VectorView, constant=values)
    if not isinstance(values, Strided):
        return VectorView(None, 0, 0, values or 0)
    stride = values.strides[-1] if values.size > 1 else 0
    return bind_first(VectorView, values, stride, KINDS.index(values.dtype))


def tensor_view(array: Strided | None, *, elements: bool = True) -> Any:
    """[batch, (token,) head, element], or the same without `elements`."""
    if array is None:
        return TensorView()
    strides = array.strides if elements else (*array.strides, 0)
    if len(strides) == 3:
        strides = (strides[0], 0, *strides[1:])
    return bind_first(TensorView, array, *strides)
