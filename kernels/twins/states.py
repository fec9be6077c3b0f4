"""states.cu."""

from typing import Any

import numpy as np

from stepgraph.kernels.operands import KINDS
from stepgraph.kernels.twins.operands import rows_at
from stepgraph.runtime.dtypes import FLOAT32, HostArray


def merge_states(args: Any) -> None:
    if not args.queries:
        return

    def view(rows: Any, kind: int, dim: int) -> HostArray:
        batch = args.queries // (args.tokens * args.heads)
        return rows_at(rows, (batch, args.tokens, args.heads, dim), KINDS[kind])

    inputs, result = args.inputs[: args.count], args.result
    lses = np.stack([view(each.lse, each.lse_kind, 1).astype(FLOAT32) for each in inputs])
    highest = np.fmax.reduce(lses, initial=np.finfo(np.float32).min)
    is_sink = np.reshape([not each.out.data for each in inputs], (-1, 1, 1, 1, 1))
    weights = np.where(is_sink & (lses == highest), 1, np.exp(lses - highest))
    total = weights.sum(0)
    merged = np.zeros((*total.shape[:-1], args.dim), FLOAT32)
    for each, share in zip(inputs, weights / np.where(total == 0, 1, total), strict=True):
        if each.out.data:
            out = view(each.out, each.out_kind, args.dim).astype(FLOAT32)
            merged += np.where(share == 0, 0, share * out)
    view(result.out, result.out_kind, args.dim)[...] = merged
    view(result.lse, result.lse_kind, 1)[...] = highest + np.log(total)
