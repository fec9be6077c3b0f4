"""Matrices in the formats of formats.cuh, and their values in NumPy."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.arrays.dtypes import FLOAT8, FLOAT32, UINT8, UINT32, DType, HostArray
from stepgraph.runtime.cuda.memory import ceil_div, round_up
from stepgraph.runtime.jit.structs import read_enum

WeightFormat: Any = read_enum(KERNELS / "grouped/formats.cuh", "WeightFormat")
STEP = 32  # of the depth: the least group, and what a small matrix's depth is a multiple of
WHOLE = 1 << 30  # a group that holds any depth
_SCALE_ALIGNMENT = 16  # features

_BYTES = np.arange(256, dtype=UINT8)
_NIBBLES = np.stack([_BYTES & 15, _BYTES >> 4], axis=-1)
_NUMBERS = {  # that each byte holds
    WeightFormat.FP8: _BYTES.view(FLOAT8).astype(FLOAT32)[:, None],
    WeightFormat.MXFP4: _NIBBLES.view(ml_dtypes.float4_e2m1fn).astype(FLOAT32),
    WeightFormat.INT4: _NIBBLES.astype(FLOAT32),
}


@dataclass(frozen=True)
class Encoding:
    format: WeightFormat = WeightFormat.PLAIN
    group: int = WHOLE  # of the depth, with one scale: a power of two

    def bits(self, dtype: DType) -> int:
        """Of a weight, beside activations of `dtype`."""
        plain = self.format is WeightFormat.PLAIN
        return 8 * dtype.itemsize if plain else 8 // _NUMBERS[self.format].shape[1]

    @property
    def group_shift(self) -> int:
        return self.group.bit_length() - 1

    @property
    def scale_dtype(self) -> DType:
        return UINT8 if self.format is WeightFormat.MXFP4 else FLOAT32

    def shapes(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the bytes and the scales of small weights [..., features, depth]."""
        *experts, features, depth = shape
        scales = *experts, ceil_div(depth, self.group), round_up(features, _SCALE_ALIGNMENT)
        return (*experts, features, depth * self.bits(FLOAT32) // 8), scales

    @staticmethod
    def arranged(scales: HostArray) -> HostArray:
        """From [..., feature, group] to the kernel's order."""
        padding = [(0, 0)] * (scales.ndim - 1) + [(0, -scales.shape[-2] % _SCALE_ALIGNMENT)]
        return np.pad(scales.swapaxes(-1, -2), padding)

    def widened(self, values: HostArray, scales: HostArray) -> HostArray:
        """One expert's bytes and scales as float32 [features, depth]."""
        numbers: HostArray = _NUMBERS[self.format].take(values, axis=0).reshape(len(values), -1)
        own = scales.T[: len(values), np.arange(0, numbers.shape[1], STEP) // self.group, None]
        steps = numbers.reshape(len(values), -1, STEP)
        if self.format is WeightFormat.MXFP4:
            own = (own.astype(UINT32) << 23).view(FLOAT32)
        elif self.format is WeightFormat.INT4:
            zero_points = own.view(UINT32) & 15
            steps -= zero_points.astype(FLOAT32)
            own = (own.view(UINT32) ^ zero_points).view(FLOAT32)
        steps *= own
        return numbers


def with_zero_points(scales: HostArray, zero_points: HostArray | int) -> HostArray:
    """The scales of int4. One of 16 bits loses nothing, and a float32 its last 4."""
    bits = scales.astype(FLOAT32).view(UINT32) >> 4 << 4
    joined: HostArray = (bits | np.asarray(zero_points, UINT32)).view(FLOAT32)
    return joined


@dataclass(frozen=True)
class Matrix:
    """[features, depth], or one for each expert. Small weights are bytes, with scales."""

    values: Array
    scales: Array | None = None
    encoding: Encoding = Encoding()

    @property
    def features(self) -> int:
        return self.values.shape[-2]

    @property
    def depth(self) -> int:
        return 8 * self.values.strides[-2] // self.encoding.bits(self.values.dtype)

    @property
    def experts(self) -> int:
        return len(self.values) if self.values.ndim == 3 else 1

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.scales is None else self.scales.nbytes)
