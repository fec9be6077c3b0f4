"""Element types. They are NumPy dtypes throughout, with ml_dtypes for bfloat16 and FP8."""

from collections.abc import Collection
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType = np.dtype[Any]
HostArray = NDArray[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
LARGEST_FLOAT8 = 448
FLOAT8_E5M2: DType = np.dtype(ml_dtypes.float8_e5m2)
LARGEST_E5M2 = 57344
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
UINT32: DType = np.dtype(np.uint32)
INT64: DType = np.dtype(np.int64)
UINT8: DType = np.dtype(np.uint8)
BOOL: DType = np.dtype(np.bool_)

# No array has these: each is a byte of such a KV cache.
DS_MLA: DType = np.dtype([("fp8_ds_mla", np.uint8)])
NVFP4: DType = np.dtype([("nvfp4", np.uint8)])
SCALED_FLOAT8: DType = np.dtype([("float8_e4m3fn", np.uint8)])  # with a scale for each token

_PLAIN = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
BY_NAME: dict[str, DType] = {
    dtype.name: dtype for dtype in (BFLOAT16, *map(np.dtype, _PLAIN.split()), FLOAT8, FLOAT8_E5M2)
}
KNOWN = frozenset(BY_NAME.values())


def get_dtype(
    dtype: Any, name: str = "dtype", among: Collection[DType] = KNOWN, others: Collection[str] = ()
) -> DType:
    """One of `among`, from its name, or from NumPy's or PyTorch's object for it.

    The error also offers `others`, which the caller has looked for.
    """
    found = BY_NAME.get(str(dtype).removeprefix("torch."))
    if found is None and isinstance(dtype, type):
        found = BY_NAME.get(np.dtype(dtype).name)
    if found is None or found not in among:
        *first, last = *(key for key, each in BY_NAME.items() if each in among), *others
        choices = f"{', '.join(first)} or {last}" if first else last
        raise ValueError(f"{name} must be {choices}, got {dtype!r}")
    return found
