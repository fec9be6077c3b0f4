"""The costs by which a step is divided among the SMs: balance.cuh."""

from typing import Any

from stepgraph.kernels.common.operands import KERNELS
from stepgraph.kernels.decode.tiling import Schedule
from stepgraph.kernels.prefill.plan import Limits
from stepgraph.runtime.arrays.dtypes import FLOAT32
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.jit.structs import read_constant, read_struct

_FILE = KERNELS / "mixed/balance.cuh"
_Costs = read_struct(_FILE, "Costs")
WAVES, MAX_PARTS, MIN_PART_KEYS = (
    read_constant(_FILE, name) for name in ("kWaves", "kMaxParts", "kMinPartKeys")
)

# An H100's rates, for each microsecond. Only their ratios decide a plan.
RATES = {
    "sm_flops": 4.7e6,
    "sm_bytes": 55e3,
    "memory_bytes": 3e6,
    "items": 0.33,
    "merged_bytes": 1.3e6,
}


def costs_of(limits: Limits, properties: Properties, schedule: Schedule | None = None) -> Any:
    """All but the `slots`."""
    geometry = limits.geometry
    columns = geometry.head_dim + geometry.value_dim
    token_bytes = geometry.kv_heads * geometry.key_bytes
    slowness = 30 if geometry.dtype == FLOAT32 else 1 if properties.capability == 90 else 2
    return _Costs(
        tile_key=slowness * 2 * limits.tile_queries * columns / RATES["sm_flops"],
        item=1 / RATES["items"],
        partial=geometry.partial_bytes / RATES["merged_bytes"],
        stream_key=token_bytes / RATES["sm_bytes"],
        memory_key=token_bytes / RATES["memory_bytes"],
        worker_sms=schedule.worker_blocks / schedule.tiling.blocks if schedule else 1,
        sms=properties.multiprocessors,
        overlap=properties.programmatic_edges,
        kv_heads=geometry.kv_heads,
        chunks=geometry.batch_invariant,
    )
