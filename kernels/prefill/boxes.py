"""Which calls load their KV cache with the TMA, and its tensor maps: boxes.cuh."""

import functools
from typing import Any

from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES, KvCache
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.memory import Buffer
from stepgraph.runtime.cuda.tensor_map import tiled_bytes
from stepgraph.runtime.jit.structs import read_constant, read_struct

_FILE = KERNELS / "prefill/boxes.cuh"
ForwardArguments, _TensorMap = (read_struct(_FILE, x) for x in ("ForwardArguments", "TensorMap"))
BOX_ROWS, _LOW_BITS = (read_constant(_FILE, name) for name in ("kBoxRows", "kLowBits"))
_ORIGIN_BYTES = 128 << 10


def fits_boxes(cache: KvCache, paged: bool) -> bool:
    """Of an aligned cache. One that is not `paged` has a single page a row."""
    strides = cache.keys.strides[1], cache.values.strides[1]
    even = all(0 < each < 1 << 32 and each % CHUNK_BYTES == 0 for each in strides)
    return even and (cache.page_size % BOX_ROWS == 0 or not paged)


@functools.cache
def _origin(device: Device) -> Buffer:
    """For a box's missing tokens the TMA still reads near a map's start, so that must be memory."""
    return Buffer(device, _ORIGIN_BYTES)


@functools.lru_cache(maxsize=1024)
def _encoded(device: Device, head_bytes: int, token_stride: int) -> Any:
    """Its axes are a head's bytes, a box's tokens, and the low and the high bits of a distance."""
    sizes = head_bytes, BOX_ROWS, (1 << _LOW_BITS) // CHUNK_BYTES, 1 << 64 - _LOW_BITS
    strides, origin = (token_stride, CHUNK_BYTES, 1 << _LOW_BITS), _origin(device).pointer
    return _TensorMap(tiled_bytes(device, origin, sizes, strides, (128, BOX_ROWS, 1, 1)), origin)


def _map_of(pages: Strided) -> Any:
    return _encoded(pages.place, pages.shape[3] * pages.dtype.itemsize, pages.strides[1])


def tensor_maps(cache: KvCache) -> dict[str, Any]:
    """The fields of ForwardArguments."""
    values = {} if cache.latent else {"value_map": _map_of(cache.values)}
    return {"key_map": _map_of(cache.keys), **values}
