"""The roofline: a device's two limits, and the least time in which they allow some work."""

from collections.abc import Iterable
from typing import NamedTuple

from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import CudaError
from stepgraph.runtime.launch import Cost
from stepgraph.tools.measure.arithmetic import peak_flops
from stepgraph.tools.measure.bandwidth import read_bandwidth

# FLOPs a byte. Up to this the memory binds, so the compute limit is not worth measuring.
_LOW_INTENSITY = 8


class Limits(NamedTuple):
    read_gb_per_s: float | None
    peak_gflop_per_s: float | None

    def _times_us(self, moved: float, flops: float) -> tuple[float, float]:
        read, peak = self
        return moved / read / 1e3 if read else 0, flops / peak / 1e3 if peak else 0

    def floor_us(self, moved: float, flops: float) -> float | None:
        return max(self._times_us(moved, flops)) if self.read_gb_per_s else None

    def bound(self, moved: float, flops: float) -> str:
        memory, compute = self._times_us(moved, flops)
        return "compute" if compute > memory else "memory"

    def facts(self) -> dict[str, str]:
        named = zip(("Read limit", "FLOP limit"), self, ("GB/s", "GFLOP/s"), strict=True)
        return {name: f"{x:,.1f} {unit}, measured on this device" for name, x, unit in named if x}


def read_limit(device: Device, notes: list[str]) -> float | None:
    try:
        return read_bandwidth(device) / 1e9
    except MemoryError as error:
        notes.append(f"The read limit was not measured: {error}.")
        return None


def compute_limit(device: Device, costs: Iterable[Cost | None], notes: list[str]) -> float | None:
    """None unless it might bind one of `costs`."""
    if not any(cost and cost.flops > _LOW_INTENSITY * cost.bytes for cost in costs):
        return None
    try:
        return peak_flops(device) / 1e9
    except (MemoryError, ImportError, CudaError) as error:
        notes.append(f"Nodes are rated by bytes alone. The FLOP limit was not measured: {error}.")
        return None
