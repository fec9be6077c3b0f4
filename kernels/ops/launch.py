"""Launches of rope.cu, the rotary position embedding, and slots.cu, which moves cached tokens."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES, KvCache, KvLayout
from stepgraph.kernels.common.operands import (
    KERNELS,
    TYPE_NAMES,
    PerHead,
    in_units,
    tensor_view,
    vector_view,
)
from stepgraph.kernels.ops import cpu
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

RopeArguments = read_struct(KERNELS / "ops/rope.cu", "RopeArguments")
MAX_PAIRS = 512
_THREADS = 128

SlotArguments = read_struct(KERNELS / "ops/slots.cu", "SlotArguments")
CHUNK: DType = np.dtype(f"V{CHUNK_BYTES}")


@functools.cache
def rope_template(dtype: DType, interleaved: bool, in_chunks: bool) -> Template:
    config: Config = {
        "Element": TYPE_NAMES[dtype],
        "kWidth": CHUNK_BYTES // dtype.itemsize if in_chunks else 1,
        "kInterleaved": interleaved,
        "kMaxPairs": MAX_PAIRS,
    }
    cpu_kernel = functools.partial(cpu.rope, dtype, interleaved)
    return Template(KERNELS / "ops/rope.cu", "rope", RopeArguments, cpu_kernel, config)


def rope_launch(
    x: Strided,
    out: Strided,
    positions: Strided | int,  # [(batch,) tokens], or a period
    frequencies: Strided | float,  # one for each pair, or a base
    interleaved: bool,
    backward: bool,
) -> Launch:
    """`x` and `out` are [(batch,) tokens, heads, dim], and are not empty."""
    args = bind(
        RopeArguments,
        x=tensor_view(x),
        out=tensor_view(out),
        positions=vector_view(positions if isinstance(positions, Strided) else None),
        frequencies=frequencies if isinstance(frequencies, Strided) else None,
    )
    args.tokens, args.heads, args.dim = x.shape[-3:]
    args.rows, args.sign = math.prod(x.shape[:-3]), -1 if backward else 1
    if x.ndim == 3:  # one row
        args.x.token, args.out.token = x.strides[0], out.strides[0]
    if isinstance(positions, Strided):
        args.period = 1
        args.positions_batch = positions.strides[0] if positions.ndim == 2 else 0
    else:
        args.period = positions
    if isinstance(frequencies, Strided):
        args.frequency_stride = frequencies.strides[0]
        args.frequency_bytes, args.pairs = frequencies.dtype.itemsize, frequencies.size
    else:
        args.log2_step, args.pairs = -2 * math.log2(frequencies) / args.dim, args.dim // 2
    whole = args.pairs * x.dtype.itemsize % CHUNK_BYTES == 0
    in_chunks = whole and in_units(x, CHUNK_BYTES) and in_units(out, CHUNK_BYTES)
    template = rope_template(x.dtype, interleaved, in_chunks)
    grid = args.rows * args.tokens, 1
    return Launch(template, x.place, grid, _THREADS, args, cost=lambda: Cost(2 * x.nbytes))


@functools.cache
def slots_template(given: DType, stored: DType, gather: bool) -> Template:
    names = TYPE_NAMES | {CHUNK: "uint4"}
    config: Config = {"Given": names[given], "Stored": names[stored], "kGather": gather}
    cpu_kernel = functools.partial(cpu.move_slots, given, stored, gather)
    return Template(KERNELS / "ops/slots.cu", "move_slots", SlotArguments, cpu_kernel, config)


def slots_launch(
    cache: KvCache,
    rows: Sequence[Strided],
    slots: Strided,
    *,
    partners: Strided | None = None,
    scales: tuple[PerHead, PerHead] = (1.0, 1.0),
    gather: bool = False,
) -> Launch:
    """Stores `rows` (keys and any values, [tokens, heads, dim]) in `slots`, or gathers them."""
    args = bind(
        SlotArguments,
        pages=cache.pages(),
        rows=tuple(map(tensor_view, rows)),
        scales=tuple(map(vector_view, scales)),
        slot_scales=cache.slot_scales(),
        slots=vector_view(slots),
        partners=vector_view(partners),
        slot_count=cache.page_count * cache.page_size,
        dims=tuple(each.shape[-1] for each in rows),
        tokens=slots.size,
        heads=cache.heads,
        page_size=cache.page_size,
    )
    given, stored = rows[0].dtype, cache.dtype
    in_chunks = cache.layout is KvLayout.CONTIGUOUS and all(
        in_units(each, CHUNK_BYTES) for each in rows
    )
    if given == stored and in_chunks:
        for which in range(len(rows)):
            args.dims[which] //= CHUNK_BYTES // stored.itemsize
            args.rows[which].element = CHUNK_BYTES
        given = stored = CHUNK
    cost = Cost(sum(each.nbytes for each in rows) + slots.size * cache.token_bytes)
    template = slots_template(given, stored, gather)
    return Launch(
        template, slots.place, (max(1, slots.size), len(rows)), _THREADS, args, cost=lambda: cost
    )
