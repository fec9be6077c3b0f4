"""`Profile`: a profile's data with its outputs and its JSON file."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.runtime.files import MAX_BULK_BYTES, read_object
from stepgraph.tools.json_files import from_stored
from stepgraph.tools.profiling.data import (
    NodeTime,
    Part,
    PlanShares,
    ProfileData,
    Spread,
    TiledKeys,
)
from stepgraph.tools.profiling.outputs import FilePath, Outputs, named_track
from stepgraph.tools.profiling.report import render_report
from stepgraph.tools.profiling.summary import facts, lanes
from stepgraph.tools.profiling.table import render_table

# A pickled profile may name its parts in this module.
__all__ = ["NodeTime", "Part", "PlanShares", "Profile", "Spread", "TiledKeys"]

FORMAT = "stepgraph-profile"
VERSION = 1


def trace_of(profile: ProfileData) -> dict[str, Any]:
    """Perfetto drops slices that overlap on one track without nesting, so each lane is a track."""
    events = [named_track("process", 1, f"{profile.title} on {profile.device}")]
    for track, (label, nodes) in enumerate(lanes(profile), start=1):
        events.append(named_track("thread", track, label))
        for node in nodes:
            known = {key: x for key, x in dataclasses.asdict(node).items() if x is not None}
            span = {"ts": node.start_us, "dur": round(node.end_us - node.start_us, 3)}
            place = {"ph": "X", "pid": 1, "tid": track}
            events.append({"name": node.name, "cat": node.kind, **place, **span, "args": known})
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": facts(profile)}


@dataclass(frozen=True)
class Profile(ProfileData, Outputs):
    """The result of `profile`. `print` shows it as a table. Times are in microseconds."""

    _format, _version = FORMAT, VERSION

    def __str__(self) -> str:
        return render_table(self)

    def _report(self, comparison: str) -> str:
        return render_report(self, comparison)

    def _trace(self) -> dict[str, Any]:
        return trace_of(self)

    @staticmethod
    def load(path: FilePath) -> "Profile":
        """Reads what `save_json` wrote. Fields that it does not know are left out."""
        return stored_profile(read_object(Path(path), MAX_BULK_BYTES), Path(path))


def stored_profile(content: dict[str, Any], path: Path) -> Profile:
    found = from_stored(content, path, Profile, FORMAT, VERSION)
    if min(_amounts(found)) < 0:
        raise ValueError(f"{path} is damaged: it has a negative time, size or rate")
    return found


def _amounts(profile: Profile) -> Iterator[float]:
    yield from (profile.replays, profile.timeline_us, profile.read_gb_per_s or 0)
    yield profile.peak_gflop_per_s or 0
    for step in profile.host_us, profile.device_us:
        yield from (step.median, step.p99)
    for node in profile.nodes:
        yield from (node.start_us, node.end_us, node.time_us, node.p99_us)
        yield from (node.bytes or 0, node.gb_per_s or 0, node.bandwidth_share or 0)
        yield from (node.flops or 0, node.compute_share or 0)
    for plan in profile.plans:
        yield from (part.end - part.begin for group in plan.groups for part in group)
        for keys in plan.tiled:
            yield from (keys.begin, keys.end - keys.begin, keys.rows, keys.queries, keys.parts)
