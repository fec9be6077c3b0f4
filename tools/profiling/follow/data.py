"""The fields of a followed loop's profile, which are also those of its JSON file."""

from dataclasses import dataclass
from typing import Any

from stepgraph.tools.profiling.data import Spread
from stepgraph.tools.profiling.timeline import spread


@dataclass(frozen=True)
class StepTime:
    """What is unknown is None."""

    device_us: float
    idle_us: float  # of the device, since the step before
    host_us: float  # without `wait_us`, but with `build_us`
    wait_us: float  # the host's, for the device
    build_us: float  # compiling and recording
    run: int  # how many steps of a `Loop` shared one launch, and so these figures; else 1
    live_rows: int | None
    recorded_rows: int | None
    live_tokens: int | None
    recorded_tokens: int | None
    bytes: int | None  # these three are of our own kernels
    flops: int | None
    floor_us: float | None


@dataclass(frozen=True)
class StepNode:
    name: str
    kernel: str
    time_us: float | None  # without the wait for the nodes before it
    bytes: int | None
    flops: int | None
    bound: str | None  # the limit that binds it: "memory" or "compute"
    limit_share: float | None  # how much of that it reaches


@dataclass(frozen=True)
class Loss:
    kind: str  # "host", "padding", "wait", "build" or "shared_pages"
    time_us: float  # over all the steps
    share: float  # of their whole time
    cause: str
    remedy: str


@dataclass(frozen=True)
class LoopData:
    """Times are in microseconds."""

    title: str
    device: str
    method: str  # "cupti", "events" or "cpu"
    steps: tuple[StepTime, ...]
    losses: tuple[Loss, ...]  # the largest first
    slowest: int  # in `steps`
    slowest_nodes: tuple[StepNode, ...]
    nodes: tuple[StepNode, ...]  # each as it was in the step in which its time was the median
    read_gb_per_s: float | None
    peak_gflop_per_s: float | None
    notes: tuple[str, ...]
    environment: dict[str, Any]

    @property
    def device_us(self) -> Spread:
        return spread([step.device_us for step in self.steps])

    @property
    def host_us(self) -> Spread:
        return spread([step.host_us for step in self.steps])
