"""The launch that takes the snapshot of `key_ranges`: snapshot.cu."""

import math
from typing import Any

from stepgraph.kernels.attention.call import with_one_head
from stepgraph.kernels.common.operands import KERNELS, KINDS
from stepgraph.kernels.prefill.cpu import RowRanges
from stepgraph.kernels.prefill.problem import token_rows
from stepgraph.kernels.ranges import cpu
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Cost, Launch

_FILE, _THREADS = KERNELS / "ranges/snapshot.cu", 512
_Arguments, _GivenRanges = (read_struct(_FILE, x) for x in ("PrefillPlanArguments", "GivenRanges"))
SNAPSHOT_RANGES = Template(
    _FILE,
    "snapshot_ranges",
    _Arguments,
    cpu.snapshot_ranges,
    {"kThreads": _THREADS},
    pointees=(RowRanges,),
)


def with_key_ranges(plan: Launch, ranges: Strided | None) -> list[Launch]:
    """Makes a prefill or mixed step's `plan` follow a snapshot of `ranges`, and returns both.

    Ranges of three axes are those of an even q.
    """
    if ranges is None:
        return [plan]
    plan.arguments.ranged = True
    if ranges.ndim == 3:
        plan.arguments.even_rows, plan.arguments.even_tokens = ranges.shape[:2]
    given = bind(
        _GivenRanges,
        pairs=token_rows(with_one_head(ranges)),
        kind=KINDS.index(ranges.dtype),
        tokens=math.prod(ranges.shape[:-1]),
    )
    fields: dict[str, Any] = {
        name: getattr(plan.arguments, name) for name, *_ in _Arguments._members
    }
    # Where the plan bound an array, so must this.
    fields |= {
        name: x for name, x in getattr(plan.arguments, "sources", {}).items() if name in fields
    }
    args, cost = bind(_Arguments, **fields | {"key_ranges": given}), Cost(ranges.nbytes * 2)
    grid = plan.grid[0] - 1, 1
    return [Launch(SNAPSHOT_RANGES, plan.device, grid, _THREADS, args, cost=lambda: cost), plan]
