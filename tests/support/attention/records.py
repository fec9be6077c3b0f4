"""The 656-byte records of "fp8_ds_mla", written from their definition."""

import ml_dtypes
import numpy as np

from support.attention.reference import FP8, FP8_MAX

NAN = 0xFF  # a byte that makes every part of a record NaN


def pack(values):
    """`[..., 576]` as 512 E4M3 numbers, a float32 scale for each 128, and 64 in bfloat16."""
    blocks = values[..., :512].astype(np.float32).reshape(*values.shape[:-1], 4, 128)
    scales = np.abs(blocks).max(axis=-1) / np.float32(FP8_MAX)
    narrow = (blocks / scales[..., None]).astype(FP8).reshape(*values.shape[:-1], 512)
    parts = narrow, scales, values[..., 512:].astype(ml_dtypes.bfloat16)
    return np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in parts], axis=-1)


def unpack(records):
    narrow, scales, tail = (x.copy() for x in np.split(records, [512, 528], axis=-1))
    scaled = narrow.view(FP8).astype(np.float64) * scales.view(np.float32).repeat(128, axis=-1)
    return np.concatenate([scaled, tail.view(ml_dtypes.bfloat16).astype(np.float64)], axis=-1)
