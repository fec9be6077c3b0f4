"""Tensor maps, which describe an array to the tensor memory accelerator (TMA)."""

import ctypes

from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import check, cu

_MAP_WORDS = 16


def tiled_bytes(
    device: Device,
    address: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
) -> tuple[int, ...]:
    """The words of a map of bytes, copied in swizzled rows of 128. Axis 0 has no stride."""
    if not device.is_gpu:
        return ()
    with device.current():
        encoded = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
            len(sizes),
            address,
            [*map(cu.cuuint64_t, sizes)],
            [*map(cu.cuuint64_t, strides)],
            [*map(cu.cuuint32_t, box)],
            [cu.cuuint32_t(1)] * len(sizes),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    tensor_map = check(encoded)
    return tuple((ctypes.c_int64 * _MAP_WORDS).from_address(tensor_map.getPtr()))
