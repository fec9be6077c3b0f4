"""The CPU kernel of snapshot.cu. The CPU's backward pass has no tiles of keys to find."""

from typing import Any

import numpy as np

from stepgraph.kernels.attention.cpu import Tokens
from stepgraph.kernels.common.cpu import items_at
from stepgraph.kernels.common.operands import KINDS, MAX_INT
from stepgraph.kernels.prefill.cpu import RowRanges, given_spans, ranges_of
from stepgraph.runtime.arrays.dtypes import INT64


def snapshot_ranges(args: Any) -> None:
    given, rows = args.key_ranges, items_at(args.plan.row_ranges, RowRanges)
    starts, counts, lengths = given_spans(args)
    for row, (start, count, length) in enumerate(zip(starts, counts, lengths, strict=False)):
        if count <= 0 or start + count > given.tokens:
            rows[row] = RowRanges(start, -1 if count else 0, 0, MAX_INT, 0)
            continue
        pairs = Tokens(row, start, count).of(given.pairs, 1, 2, KINDS[given.kind])[:, 0]
        cut = pairs.astype(INT64).clip(0, max(length, 0))
        widths = np.maximum(cut[:, 1] - cut[:, 0], 0)
        ranges_of(args.plan, start, count)[...] = np.where(widths[:, None] > 0, cut, 0)
        begin = cut[widths > 0, 0].min(initial=max(length - count, 0))
        rows[row] = RowRanges(start, count, begin, widths.min(), widths.max())
