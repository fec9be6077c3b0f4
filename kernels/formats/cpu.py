"""The formats of scaled.cuh on the CPU device, and the choice among all formats."""

from typing import Any

import numpy as np

from stepgraph.kernels.attention.block_table import Slots
from stepgraph.kernels.attention.kv_cache import NVFP4_BLOCK
from stepgraph.kernels.attention.kv_format import DsMlaPagesAt, PagesAt
from stepgraph.runtime.arrays.dtypes import (
    DS_MLA,
    FLOAT8,
    FLOAT32,
    INT8,
    LARGEST_FLOAT8,
    NVFP4,
    SCALED_FLOAT8,
    UINT8,
    DType,
    HostArray,
)
from stepgraph.runtime.arrays.strided import numpy_at

_LEAST_SCALE = 1e-6
_LARGEST_INT8, _LARGEST_E2M1 = 127, 6
_E2M1: HostArray = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).astype(FLOAT32).ravel()


def _scales_at(scales: Any, shape: tuple[int, ...], dtype: DType) -> HostArray:
    strides = scales.page, scales.token, scales.head, dtype.itemsize
    return numpy_at(scales.data, shape, dtype, strides)


def _finite_or_nan(scales: HostArray) -> HostArray:
    return np.where(np.isinf(scales), np.nan, scales)


class TokenScaledPagesAt(PagesAt):
    """E4M3 or int8, with a scale for each token and head."""

    def __init__(
        self, pages: Any, shape: tuple[int, ...], dtype: DType, scales: Any, by_slot: Any
    ) -> None:
        super().__init__(pages, shape, dtype, scales)
        self._by_slot = _scales_at(by_slot, (*shape[:3], 1), FLOAT32)

    def load(self, slots: Slots) -> HostArray:
        real: HostArray = self.stored(slots).astype(FLOAT32) * _finite_or_nan(self._by_slot[slots])
        return real

    def store(self, slots: Slots, tokens: HostArray) -> None:
        real, dtype = tokens.astype(FLOAT32), self._view.dtype
        limit = _LARGEST_INT8 if dtype == INT8 else LARGEST_FLOAT8
        scales = np.maximum(np.abs(real).max(-1, keepdims=True) / limit, _LEAST_SCALE)
        scaled = real * (1 / scales)
        if dtype == INT8:
            scaled = np.nan_to_num(scaled + np.copysign(0.5, scaled))  # the cast truncates
        self._by_slot[slots] = scales
        super().store(slots, scaled.astype(dtype))


class Nvfp4PagesAt(PagesAt):
    def __init__(self, pages: Any, shape: tuple[int, ...], scales: Any, by_slot: Any) -> None:
        super().__init__(pages, (*shape[:3], shape[3] // 2), UINT8, scales)
        self._scales = _finite_or_nan(self._scales)
        self._by_slot = _scales_at(by_slot, (*shape[:3], shape[3] // NVFP4_BLOCK), FLOAT8)

    def load(self, slots: Slots) -> HostArray:
        pairs, blocks = self.stored(slots), self._by_slot[slots].astype(FLOAT32)
        codes = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:2], 2 * pairs.shape[2])
        real: HostArray = _E2M1[codes] * blocks.repeat(NVFP4_BLOCK, -1) * self._scales
        return real

    def store(self, slots: Slots, tokens: HostArray) -> None:
        real = tokens.astype(FLOAT32).reshape(
            *tokens.shape[:2], self._by_slot.shape[3], NVFP4_BLOCK
        )
        largest = np.abs(real).max(-1)
        wanted = np.where(largest == 0, 0, largest / (_LARGEST_E2M1 * self._scales))
        blocks = np.clip(wanted, -LARGEST_FLOAT8, LARGEST_FLOAT8).astype(FLOAT8)
        steps = blocks.astype(FLOAT32) * self._scales
        scaled = (real * np.where(steps == 0, 0, 1 / steps)[..., None]).reshape(tokens.shape)
        codes, sizes = np.signbit(scaled).astype(UINT8) << 3, np.abs(scaled)
        for code, middle in enumerate((_E2M1[:7] + _E2M1[1:8]) / 2):
            codes += sizes >= middle if code % 2 else sizes > middle  # ties go to the even code
        self._by_slot[slots] = blocks
        super().store(slots, codes[..., ::2] | codes[..., 1::2] << 4)


def pages_at(
    pages: Any, shape: tuple[int, ...], dtype: DType, scales: Any, by_slot: Any
) -> PagesAt:
    """`scales` are by head, a VectorView, and those `by_slot` are a ScaleView."""
    if dtype == NVFP4:
        return Nvfp4PagesAt(pages, shape, scales, by_slot)
    if dtype in (SCALED_FLOAT8, INT8):
        return TokenScaledPagesAt(pages, shape, INT8 if dtype == INT8 else FLOAT8, scales, by_slot)
    return (DsMlaPagesAt if dtype == DS_MLA else PagesAt)(pages, shape, dtype, scales)
