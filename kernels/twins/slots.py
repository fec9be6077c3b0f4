"""slots.cu."""

from typing import Any

import numpy as np

from stepgraph.kernels.twins.operands import PagesAt, read_values, rows_at, to_stored
from stepgraph.runtime.dtypes import FLOAT32, INT64, DType


def move_slots(given: DType, stored: DType, gather: bool, args: Any) -> None:
    both = np.stack([read_values(each, args.tokens, INT64) for each in (args.slots, args.partners)])
    moving = ((both >= 0) & (both < args.slot_count)).all(0)
    slots = np.divmod(both[0, moving], args.page_size)
    for which, dim in enumerate(args.dims):
        shape = args.slot_count // args.page_size, args.page_size, args.heads, dim
        cache = PagesAt(args.pages[which], shape, stored)
        rows = rows_at(args.rows[which], (args.tokens, 1, args.heads, dim), given)[:, 0]
        if gather:
            rows[moving] = cache[slots]
        else:
            scales = read_values(args.scales[which], args.heads, FLOAT32)
            cache[slots] = to_stored(rows[moving], stored, scales)
