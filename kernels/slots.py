"""Launches of slots.cu, which moves tokens into and out of slots of the cache."""

import functools

import numpy as np

from stepgraph.kernels.cache import CHUNK_BYTES, Cache, Layout
from stepgraph.kernels.operands import (
    FOLDER,
    TYPE_NAMES,
    Pages,
    PerHead,
    Rows,
    Values,
    in_units,
    rows_of,
    values_of,
)
from stepgraph.kernels.twins import slots as twin
from stepgraph.runtime.dtypes import DType
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.structs import read_struct

SlotArguments = read_struct(FOLDER / "slots.cu", "SlotArguments", Pages, Rows, Values)
_THREADS = 128
CHUNK: DType = np.dtype(f"V{CHUNK_BYTES}")


@functools.cache
def slots_template(given: DType, stored: DType, gather: bool) -> Template:
    names = TYPE_NAMES | {CHUNK: "uint4"}
    config: dict[str, int | str] = {
        "Given": names[given],
        "Stored": names[stored],
        "kGather": gather,
    }
    on_host = functools.partial(twin.move_slots, given, stored, gather)
    return Template(FOLDER / "slots.cu", "move_slots", SlotArguments, on_host, config)


def slots_launch(
    cache: Cache,
    rows: tuple[Strided, Strided],
    slots: Strided,
    *,
    partners: Strided | None = None,
    scales: tuple[PerHead, PerHead] = (1.0, 1.0),
    gather: bool = False,
) -> Launch:
    """Stores `rows` (keys and values, [tokens, heads, dim]) in `slots`, or gathers them."""
    args = SlotArguments(
        pages=cache.pages(),
        rows=tuple(map(rows_of, rows)),
        scales=tuple(map(values_of, scales)),
        slots=values_of(slots),
        partners=values_of(partners),
        slot_count=cache.page_count * cache.page_size,
        dims=(cache.head_dim, cache.value_dim),
        tokens=slots.size,
        heads=cache.heads,
        page_size=cache.page_size,
    )
    given, stored = rows[0].dtype, cache.dtype
    in_chunks = cache.layout is Layout.ROWS and all(in_units(each, CHUNK_BYTES) for each in rows)
    if given == stored and in_chunks:
        for which in range(2):
            args.dims[which] //= CHUNK_BYTES // stored.itemsize
            args.rows[which].element = CHUNK_BYTES
        given = stored = CHUNK
    keep = (cache.keys, cache.values, *rows, slots, partners, *scales)
    template = slots_template(given, stored, gather)
    return Launch(template, slots.place, (max(1, slots.size), 2), _THREADS, args, keep)
