"""The fields of a profile, which are also those of its JSON file."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Spread:
    """Over the replays."""

    median: float
    p99: float


@dataclass(frozen=True)
class NodeTime:
    name: str
    kind: str
    kernel: str | None
    start_us: float  # these two are from one real replay, the one of median length
    end_us: float
    time_us: float  # median, without the wait for the nodes before it
    p99_us: float
    gap_us: float | None  # median, since the nodes before it ended; negative if they overlap
    bytes: int | None  # these three are known for our own kernels
    gb_per_s: float | None
    bandwidth_share: float | None
    flops: int | None = None
    compute_share: float | None = None  # its FLOP/s over the compute limit


@dataclass(frozen=True)
class Part:
    """Tokens [begin, end) of a row."""

    row: int
    begin: int
    end: int


@dataclass(frozen=True)
class TiledKeys:
    """Keys [begin, end) of a row that go to the prefill kernel."""

    row: int
    rows: int  # more than one if the keys are a prefix that they share, and `row` is one of them
    queries: int
    begin: int
    end: int
    parts: int  # more than one if the keys are split across SMs


@dataclass(frozen=True)
class PlanShares:
    """One attention object's step. `groups` is the stream-K schedule of decode's kernel: the tokens
    of each group of thread blocks.
    """

    layers: int
    blocks_per_group: int
    groups: tuple[tuple[Part, ...], ...]
    tiled: tuple[TiledKeys, ...] = ()


@dataclass(frozen=True)
class ProfileData:
    """Times are in microseconds."""

    title: str
    device: str
    method: str  # "cupti", "events" or "cpu"
    cold: bool  # whether the L2 cache was flushed before each replay
    replays: int
    host_us: Spread  # these two are from replays with no profiler attached
    device_us: Spread
    timeline_us: float  # first start to last end of the replay that `nodes` shows
    read_gb_per_s: float | None  # None if there was no memory to measure it in
    nodes: tuple[NodeTime, ...]  # those that ran, in the graph's order
    plans: tuple[PlanShares, ...]
    notes: tuple[str, ...]
    environment: dict[str, Any]
    peak_gflop_per_s: float | None = None  # None unless some node has arithmetic enough to need it

    def ranked(self) -> list[NodeTime]:
        """The nodes, slowest first."""
        return sorted(self.nodes, key=lambda node: -node.time_us)
