"""Element types. They are NumPy dtypes throughout, with ml_dtypes for bfloat16 and FP8."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]
HostArray = NDArray[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
LARGEST_FLOAT8 = 448
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
BY_NAME: dict[str, DType] = {
    dtype.name: dtype for dtype in (BFLOAT16, FLOAT8, *map(np.dtype, _PLAIN.split()))
}
KNOWN = frozenset(BY_NAME.values())


def get_dtype(dtype: Any, name: str = "dtype") -> DType:
    """A dtype from its name, or from NumPy's or PyTorch's object for it."""
    found = BY_NAME.get(str(dtype).removeprefix("torch."))
    if found is None and isinstance(dtype, type):
        found = BY_NAME.get(np.dtype(dtype).name)
    if found is None:
        raise ValueError(f"{name} must be one of {', '.join(BY_NAME)}, got {dtype!r}")
    return found
