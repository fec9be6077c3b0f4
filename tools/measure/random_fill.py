"""Normally distributed data, made on the device: gigabytes of it take milliseconds."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

import stepgraph as sg
from stepgraph.kernels.model.cpu_sampling import splitmix
from stepgraph.runtime.arrays.dtypes import UINT32, DType
from stepgraph.runtime.arrays.strided import is_dense, numpy_at
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Launch
from stepgraph.tools.measure.timing import enqueue

_FILE = Path(__file__).with_name("random_fill.cu")
FillArguments = read_struct(_FILE, "FillArguments")
_POOL_BITS = 14  # 64 KB, which stays in L1
_WORDS_PER_SEED = 1 << 40
_THREADS = 256
_HOST_BLOCK_WORDS = 1 << 16


def _fill_on_host(args: Any) -> None:
    pool = numpy_at(args.pool, (1 << _POOL_BITS,), UINT32)
    target = numpy_at(args.target, (args.count,), UINT32)
    for first in range(0, args.count, _HOST_BLOCK_WORDS):
        block = target[first : first + _HOST_BLOCK_WORDS]
        mixed = splitmix(np.arange(len(block), dtype=np.uint64) + (args.start + first))
        block[:] = pool[mixed >> (64 - _POOL_BITS)]


RANDOM_FILL = Template(_FILE, "noise", FillArguments, _fill_on_host, {"kPoolBits": _POOL_BITS})


@functools.cache
def _pool(dtype: DType, exact_in: DType, deviation: float, device: Device) -> sg.Array:
    # With each word its negative. A mean off zero would swamp the output of a long row, and
    # hide wrong weights from the check.
    half = np.random.default_rng(0).normal(0, deviation, (2 << _POOL_BITS) // dtype.itemsize)
    return sg.asarray(np.concatenate([half, -half]).astype(exact_in).astype(dtype), device)


def fill_normal(
    array: sg.Array, seed: int, *, exact_in: DType | None = None, deviation: float = 1.0
) -> sg.Array:
    """Fills a dense array in stream order, with values that `exact_in` holds without rounding."""
    if not is_dense(array) or array.pointer % 4 or array.nbytes % 4:
        raise ValueError("array must be dense, in whole and aligned 32-bit words")
    device, count = array.place, array.nbytes // 4
    pool = _pool(array.dtype, array.dtype if exact_in is None else exact_in, deviation, device)
    args = bind(FillArguments, target=array, pool=pool, count=count, start=seed * _WORDS_PER_SEED)
    blocks = max(1, min(ceil_div(count, _THREADS), 32 * device.properties.multiprocessors))
    enqueue(Launch(RANDOM_FILL, device, (blocks, 1), _THREADS, args))
    return array
