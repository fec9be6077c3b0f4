"""`Profile`: what was measured, as plain data. Its fields are those of its JSON file."""

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.tools.stored import load_stored

FORMAT = "stepgraph-profile"
VERSION = 1

FilePath = str | os.PathLike[str]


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


@dataclass(frozen=True)
class Part:
    """Tokens [begin, end) of a row."""

    row: int
    begin: int
    end: int


@dataclass(frozen=True)
class PlanShares:
    """How one `DecodeAttention` dealt the step's rows to groups of thread blocks."""

    layers: int
    blocks_per_group: int
    groups: tuple[tuple[Part, ...], ...]


@dataclass(frozen=True)
class Profile:
    """The result of `profile`. `print` shows it as a table. Times are in microseconds."""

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

    def ranked(self) -> list[NodeTime]:
        """The nodes, slowest first."""
        return sorted(self.nodes, key=lambda node: -node.time_us)

    # The outputs import this module, so each is imported when it is used.

    def __str__(self) -> str:
        from stepgraph.tools.profiling.table import render_table

        return render_table(self)

    def save_html(self, path: FilePath) -> None:
        """Writes a report that needs no other file, no network and no script."""
        from stepgraph.tools.profiling.report import render_report

        Path(path).write_text(render_report(self), encoding="utf-8")

    def save_trace(self, path: FilePath) -> None:
        """Writes the timeline in the Trace Event format, which Perfetto opens."""
        from stepgraph.tools.profiling.trace import trace_of

        Path(path).write_text(json.dumps(trace_of(self)) + "\n")

    def save_json(self, path: FilePath) -> None:
        content = {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self)}
        Path(path).write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")

    @staticmethod
    def load(path: FilePath) -> "Profile":
        """Reads what `save_json` wrote. Fields that it does not know are left out."""
        found = load_stored(Path(path), Profile, FORMAT, VERSION)
        if min(_amounts(found)) < 0:
            raise ValueError(f"{path} is damaged: it has a negative time, size or rate")
        return found


def _amounts(profile: Profile) -> Iterator[float]:
    yield from (profile.replays, profile.timeline_us, profile.read_gb_per_s or 0)
    for step in profile.host_us, profile.device_us:
        yield from (step.median, step.p99)
    for node in profile.nodes:
        yield from (node.start_us, node.end_us, node.time_us, node.p99_us)
        yield from (node.bytes or 0, node.gb_per_s or 0, node.bandwidth_share or 0)
    for plan in profile.plans:
        yield from (part.end - part.begin for group in plan.groups for part in group)
