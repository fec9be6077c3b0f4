"""The structs of operands.cuh as NumPy views, and the conversions of numeric.cuh."""

from typing import Any

import numpy as np

from stepgraph.kernels.cache import CHUNK_BYTES
from stepgraph.kernels.operands import KINDS
from stepgraph.runtime.dtypes import FLOAT32, LARGEST_FLOAT8, DType, HostArray
from stepgraph.runtime.strided import numpy_at


def read_values(values: Any, count: int, dtype: Any) -> HostArray:
    if not values.data:
        return np.full(count, values.constant, dtype)
    return numpy_at(values.data, (count,), KINDS[values.kind], (values.stride,)).astype(dtype)


def rows_at(rows: Any, shape: tuple[int, int, int, int], dtype: DType) -> HostArray:
    return numpy_at(rows.data, shape, dtype, (rows.batch, rows.token, rows.head, rows.element))


class PagesAt:
    """Keys or values, read and written as [tokens, heads, dim] by page and offset."""

    def __init__(self, pages: Any, shape: tuple[int, int, int, int], dtype: DType) -> None:
        per_chunk = CHUNK_BYTES // dtype.itemsize
        if pages.chunk == per_chunk * pages.element:
            per_chunk = shape[3]  # evenly spaced, and perhaps not in whole chunks
        strides = pages.page, pages.token, pages.head, pages.chunk, pages.element
        chunked = (*shape[:3], shape[3] // per_chunk, per_chunk)
        self._view = numpy_at(pages.data, chunked, dtype, strides)
        self._token_shape = shape[2:]

    def __getitem__(self, slots: tuple[HostArray, HostArray]) -> HostArray:
        return self._view[slots].reshape(len(slots[0]), *self._token_shape)

    def __setitem__(self, slots: tuple[HostArray, HostArray], tokens: HostArray) -> None:
        self._view[slots] = tokens.reshape(len(slots[0]), *self._view.shape[2:])


def to_stored(given: HostArray, stored: DType, scales: HostArray) -> HostArray:
    """[tokens, heads, dim] as the cache stores it."""
    if given.dtype == stored:
        return given
    scaled = given.astype(FLOAT32) / scales[:, None]
    saturated: HostArray = np.clip(scaled, -LARGEST_FLOAT8, LARGEST_FLOAT8).astype(stored)
    return saturated
