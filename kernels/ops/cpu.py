"""CPU kernels of rope.cu and slots.cu."""

from typing import Any

import numpy as np

from stepgraph.kernels.common.cpu import read_vector, tensor_at
from stepgraph.kernels.common.operands import KINDS
from stepgraph.kernels.formats.cpu import pages_at
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT64, DType
from stepgraph.runtime.arrays.strided import numpy_at


def rope(dtype: DType, interleaved: bool, args: Any) -> None:
    shape, pairs, given = (args.rows, args.tokens), args.pairs, args.positions
    if given.data:
        strides = args.positions_batch, given.stride
        positions = numpy_at(given.data, shape, KINDS[given.kind], strides)
    else:
        positions = np.arange(args.rows * args.tokens).reshape(shape) % args.period
    if args.frequencies:
        kind = np.dtype(f"f{args.frequency_bytes}")
        frequencies = numpy_at(args.frequencies, (pairs,), kind, (args.frequency_stride,))
    else:
        frequencies = np.exp2(args.log2_step * np.arange(pairs))
    angles = args.sign * positions[:, :, None, None].astype(np.float64) * frequencies
    cosine, sine = np.cos(angles).astype(FLOAT32), np.sin(angles).astype(FLOAT32)

    x, out = (tensor_at(rows, (*shape, args.heads, args.dim), dtype) for rows in (args.x, args.out))
    first = slice(0, 2 * pairs, 2) if interleaved else slice(pairs)
    second = slice(1, 2 * pairs, 2) if interleaved else slice(pairs, 2 * pairs)
    u, v = x[..., first].astype(FLOAT32), x[..., second].astype(FLOAT32)
    out[..., first], out[..., second] = u * cosine - v * sine, u * sine + v * cosine
    out[..., 2 * pairs :] = x[..., 2 * pairs :]


def move_slots(given: DType, stored: DType, gather: bool, args: Any) -> None:
    both = np.stack([read_vector(each, args.tokens, INT64) for each in (args.slots, args.partners)])
    moving = ((both >= 0) & (both < args.slot_count)).all(0)
    slots = np.divmod(both[0, moving], args.page_size)
    for which, dim in enumerate(filter(None, args.dims)):
        shape = args.slot_count // args.page_size, args.page_size, args.heads, dim
        cache = pages_at(
            args.pages[which], shape, stored, args.scales[which], args.slot_scales[which]
        )
        rows = tensor_at(args.rows[which], (args.tokens, 1, args.heads, dim), given)[:, 0]
        if gather:
            rows[moving] = cache.stored(slots)
        else:
            cache.store(slots, rows[moving])
