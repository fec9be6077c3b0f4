"""A paged KV cache in any layout, as addresses and strides."""

from typing import Any

from stepgraph.kernels.common.operands import KERNELS, PagedView, ScaleView, in_units
from stepgraph.runtime.arrays.dtypes import DS_MLA, INT8, NVFP4, SCALED_FLOAT8, DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind_first
from stepgraph.runtime.jit.structs import read_constant, read_enum

CHUNK_BYTES, WORD_BYTES = 16, 4
# A record of "fp8_ds_mla": E4M3 numbers, a float32 scale for each block of them, then bfloat16.
DS_MLA_DIM, DS_MLA_NARROW, DS_MLA_BLOCK, DS_MLA_TAIL = (
    read_constant(KERNELS / "attention/kv_format.cuh", f"kDsMla{name}")
    for name in ("Dim", "Narrow", "Block", "Tail")
)
DS_MLA_BYTES = DS_MLA_TAIL + 2 * (DS_MLA_DIM - DS_MLA_NARROW)
NVFP4_BLOCK = read_constant(KERNELS / "formats/scaled.cuh", "kNvfp4Block")
SCALED_BY_SLOT = frozenset([SCALED_FLOAT8, INT8, NVFP4])

KvLayout: Any = read_enum(KERNELS / "common/operands.cuh", "KvLayout")


def element_bytes(dtype: DType, dim: int) -> int:
    """Of a token's key or value for one head, without its scales."""
    return dim // 2 if dtype == NVFP4 else dim * dtype.itemsize


def scale_bytes(dtype: DType, dim: int) -> int:
    """Of those scales, if they are stored by slot."""
    if dtype not in SCALED_BY_SLOT or not dim:
        return 0
    return dim // NVFP4_BLOCK if dtype == NVFP4 else WORD_BYTES


def head_bytes(dtype: DType, head_dim: int, value_dim: int) -> int:
    """Of a token and KV head. Latent values have a `value_dim` of 0."""
    if dtype == DS_MLA:
        return DS_MLA_BYTES
    scales = scale_bytes(dtype, head_dim) + scale_bytes(dtype, value_dim)
    return element_bytes(dtype, head_dim + value_dim) + scales


class KvCache:
    """Keys and values as [pages, page_size, heads, dim], or in vLLM's classic layout:

    keys [pages, heads, dim / x, page_size, x] and values [pages, heads, dim, page_size].
    `latent` values are a view of the keys' first columns, and are read and written with them.
    `scales` are those that are stored by slot, [pages, page_size, heads(, blocks)].
    """

    def __init__(
        self,
        keys: Strided,
        values: Strided,
        dtype: DType,
        latent: bool = False,
        scales: tuple[Strided, ...] = (),
    ) -> None:
        self.scales = scales
        self.keys, self.values, self.latent = keys, values, latent
        self.dtype = dtype  # FP8 also for uint8 arrays
        self.classic = len(keys.shape) == 5
        if self.classic:
            self.page_count, self.heads, chunks, self.page_size, per_chunk = keys.shape
            self.head_dim, self.value_dim = chunks * per_chunk, values.shape[2]
        else:
            self.page_count, self.page_size, self.heads, self.head_dim = keys.shape
            self.value_dim = values.shape[3]
        if dtype == DS_MLA:
            self.head_dim = DS_MLA_DIM
        elif dtype == NVFP4:
            self.head_dim, self.value_dim = 2 * self.head_dim, 2 * self.value_dim

    @property
    def token_bytes(self) -> int:
        """Of one token's keys and values."""
        return self.heads * head_bytes(
            self.dtype, self.head_dim, 0 if self.latent else self.value_dim
        )

    @property
    def layout(self) -> KvLayout:
        read = [self.keys] if self.latent else [self.keys, self.values]
        if self.scales and not self._in_words(read):
            return KvLayout.STRIDED
        if not all(in_units(each, CHUNK_BYTES) for each in read):
            return KvLayout.WORDS if self.scales else KvLayout.STRIDED
        return KvLayout.CLASSIC if self.classic else KvLayout.CONTIGUOUS

    def _in_words(self, pages: list[Strided]) -> bool:
        blocks = self.scales if self.dtype == NVFP4 else ()
        return all(in_units(each, WORD_BYTES) for each in (*pages, *blocks))

    def slot_scales(self) -> tuple[Any, ...]:
        """The `ScaleView` structs of the keys and the values, if they have any."""
        return tuple(bind_first(ScaleView, each, *each.strides[:3]) for each in self.scales)

    def pages(self) -> tuple[Any, Any]:
        """The `PagedView` structs of the keys and the values."""
        per_chunk = CHUNK_BYTES // self.dtype.itemsize

        def evenly(array: Strided, page: int, token: int, head: int, element: int) -> Any:
            return bind_first(PagedView, array, page, token, head, per_chunk * element, element)

        keys, values = self.keys, self.values
        if not self.classic:
            return evenly(keys, *keys.strides), evenly(values, *values.strides)
        page, head, chunk, token, element = keys.strides
        key_pages = bind_first(PagedView, keys, page, token, head, chunk, element)
        page, head, element, token = values.strides
        return key_pages, evenly(values, page, token, head, element)
