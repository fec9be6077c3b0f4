"""The KV cache format policy on the host and the CPU device: kv_format.cuh."""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np

from stepgraph.kernels.attention.block_table import Slots
from stepgraph.kernels.attention.kv_cache import (
    CHUNK_BYTES,
    DS_MLA_BLOCK,
    DS_MLA_BYTES,
    DS_MLA_DIM,
    DS_MLA_NARROW,
    DS_MLA_TAIL,
    NVFP4_BLOCK,
)
from stepgraph.kernels.common.cpu import read_vector
from stepgraph.kernels.common.operands import FLOAT_DTYPES
from stepgraph.runtime.arrays.dtypes import (
    BFLOAT16,
    DS_MLA,
    FLOAT8,
    FLOAT8_E5M2,
    FLOAT16,
    FLOAT32,
    INT8,
    LARGEST_E5M2,
    LARGEST_FLOAT8,
    NVFP4,
    UINT8,
    DType,
    HostArray,
    get_dtype,
)
from stepgraph.runtime.arrays.strided import numpy_at


class KvFormat(NamedTuple):
    queries: tuple[DType, ...]  # the types that it serves
    pages: tuple[DType, ...]  # the types of array that may hold it
    saturation: float | None = None  # its largest number, if it is quantised under scales


KV_FORMATS = {dtype: KvFormat((dtype,), (dtype,)) for dtype in FLOAT_DTYPES} | {
    FLOAT8: KvFormat((BFLOAT16, FLOAT16), (FLOAT8, UINT8), LARGEST_FLOAT8),
    FLOAT8_E5M2: KvFormat((BFLOAT16, FLOAT16), (FLOAT8_E5M2, UINT8), LARGEST_E5M2),
    INT8: KvFormat((BFLOAT16, FLOAT16), (INT8, UINT8), 127),
    NVFP4: KvFormat((BFLOAT16, FLOAT16), (UINT8,), 6),
    DS_MLA: KvFormat((BFLOAT16,), (UINT8, FLOAT8)),
}


def is_quantised(dtype: DType) -> bool:
    return dtype in KV_FORMATS and KV_FORMATS[dtype].saturation is not None


def name_of(kv_dtype: DType) -> str:
    return kv_dtype.names[0] if kv_dtype.names else kv_dtype.name


def find_kv_dtype(kv_dtype: Any, name: str, among: Collection[DType] = KV_FORMATS) -> DType:
    """One of `among`, from its name, or from NumPy's or PyTorch's object for it."""
    records = {name_of(each): each for each in among if each.names}
    for record_name, record in records.items():
        if (isinstance(kv_dtype, np.dtype) and kv_dtype == record) or str(kv_dtype) == record_name:
            return record
    return get_dtype(kv_dtype, name, among, others=records)


def get_kv_dtype(
    kv_dtype: Any, dtype: Any, name: str = "kv_dtype", *, plain: bool = False
) -> DType:
    """Of a KV cache under queries of `dtype`, which is also the default.

    A `plain` one is an array of its own numbers, which needs no scales by slot.
    """
    own = get_dtype(dtype)
    among = [stored for stored, each in KV_FORMATS.items() if own in each.queries]
    if plain:
        among = [each for each in among if each not in (INT8, NVFP4, DS_MLA)]
    return own if kv_dtype is None else find_kv_dtype(kv_dtype, f"with dtype {own}, {name}", among)


def check_head_sizes(kv_dtype: DType, head_dim: int, value_dim: int) -> None:
    if kv_dtype == NVFP4 and (head_dim % NVFP4_BLOCK or value_dim % NVFP4_BLOCK):
        raise ValueError(
            f'with kv_dtype="nvfp4", head_dim and value_dim must be multiples of {NVFP4_BLOCK}, '
            f"got {head_dim} and {value_dim}"
        )
    if kv_dtype == DS_MLA and (head_dim, value_dim) != (DS_MLA_DIM, DS_MLA_NARROW):
        raise ValueError(
            f'kv_dtype="{name_of(kv_dtype)}" has a head_dim of {DS_MLA_DIM} and a value_dim of '
            f"{DS_MLA_NARROW}, got {head_dim} and {value_dim}"
        )


class PagesAt:
    """Keys or values, read and written as [tokens, heads, dim] by slot."""

    def __init__(self, pages: Any, shape: tuple[int, ...], dtype: DType, scales: Any) -> None:
        per_chunk = CHUNK_BYTES // dtype.itemsize
        if pages.chunk == per_chunk * pages.element:
            per_chunk = shape[3]  # evenly spaced, and perhaps not in whole chunks
        strides = pages.page, pages.token, pages.head, pages.chunk, pages.element
        chunked = (*shape[:3], shape[3] // per_chunk, per_chunk)
        self._view = numpy_at(pages.data, chunked, dtype, strides)
        self._scales = read_vector(scales, shape[2], FLOAT32)[:, None]
        self.token_shape = shape[2:]

    def stored(self, slots: Slots) -> HostArray:
        return self._view[slots].reshape(len(slots[0]), *self.token_shape)

    def load(self, slots: Slots) -> HostArray:
        """The real values, in float32."""
        real: HostArray = self.stored(slots).astype(FLOAT32) * self._scales
        return real

    def store(self, slots: Slots, tokens: HostArray) -> None:
        dtype = self._view.dtype
        if tokens.dtype != dtype and (limit := KV_FORMATS[dtype].saturation):
            tokens = np.clip(tokens.astype(FLOAT32) / self._scales, -limit, limit)
        self._view[slots] = tokens.reshape(len(slots[0]), *self._view.shape[2:])


class DsMlaPagesAt(PagesAt):
    """Records of "fp8_ds_mla"."""

    def __init__(self, pages: Any, shape: tuple[int, ...], dtype: DType, scales: Any) -> None:
        super().__init__(pages, (*shape[:3], DS_MLA_BYTES), UINT8, scales)

    def load(self, slots: Slots) -> HostArray:
        narrow, scales, tail = np.split(self.stored(slots), [DS_MLA_NARROW, DS_MLA_TAIL], axis=-1)
        scaled = narrow.view(FLOAT8).astype(FLOAT32) * scales.view(FLOAT32).repeat(DS_MLA_BLOCK, -1)
        return np.concatenate([scaled, tail.view(BFLOAT16).astype(FLOAT32)], axis=-1)

    def store(self, slots: Slots, tokens: HostArray) -> None:
        narrow, tail = np.split(np.ascontiguousarray(tokens), [DS_MLA_NARROW], axis=-1)
        shape = *narrow.shape[:2], DS_MLA_NARROW // DS_MLA_BLOCK, DS_MLA_BLOCK
        blocks = narrow.astype(FLOAT32).reshape(shape)
        largest = np.fmax.reduce(np.abs(blocks), axis=-1, initial=0)
        scales = np.maximum(largest / LARGEST_FLOAT8, np.finfo(np.float32).tiny)
        scaled = np.clip(blocks / scales[..., None], -LARGEST_FLOAT8, LARGEST_FLOAT8)
        parts = scaled.astype(FLOAT8).reshape(narrow.shape), scales, tail
        super().store(slots, np.concatenate([each.view(UINT8) for each in parts], axis=-1))
