"""Which calls load their KV cache with the TMA, and its tensor maps: boxes.cuh."""

from typing import Any

from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES, KvCache
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.tensor_map import tiled_bytes
from stepgraph.runtime.jit.structs import read_constant, read_struct

_FILE = KERNELS / "prefill/boxes.cuh"
ForwardArguments, _TensorMap = (read_struct(_FILE, x) for x in ("ForwardArguments", "TensorMap"))
BOX_ROWS = read_constant(_FILE, "kBoxRows")


def fits_boxes(cache: KvCache, paged: bool) -> bool:
    """Of an aligned cache. One that is not `paged` has a single page a row."""
    strides = cache.keys.strides[1], cache.values.strides[1]
    even = all(0 < each < 1 << 32 and each % CHUNK_BYTES == 0 for each in strides)
    return even and (cache.page_size % BOX_ROWS == 0 or not paged)


def _map_of(pages: Strided) -> Any:
    """Its axes are a head's bytes, a box's tokens, and the low and high half of an address."""
    sizes = pages.shape[3] * pages.dtype.itemsize, BOX_ROWS, (1 << 32) // CHUNK_BYTES, 1 << 25
    strides = pages.strides[1], CHUNK_BYTES, 1 << 32
    return _TensorMap.from_buffer_copy(
        tiled_bytes(pages.place, sizes, strides, (128, BOX_ROWS, 1, 1))
    )


def tensor_maps(cache: KvCache) -> dict[str, Any]:
    """The fields of ForwardArguments."""
    values = {} if cache.latent else {"value_map": _map_of(cache.values)}
    return {"key_map": _map_of(cache.keys), **values}
