"""`LoopProfile`: a followed loop's data with its outputs and its JSON file."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.runtime.files import MAX_BULK_BYTES, read_object
from stepgraph.tools.json_files import from_stored
from stepgraph.tools.profiling.follow.data import LoopData, Loss, StepNode, StepTime
from stepgraph.tools.profiling.follow.report import render_report
from stepgraph.tools.profiling.follow.table import facts, render_table, verdict
from stepgraph.tools.profiling.outputs import FilePath, Outputs, named_track
from stepgraph.tools.profiling.result import Profile, stored_profile

__all__ = ["LoopProfile", "Loss", "StepNode", "StepTime", "load_either"]

FORMAT = "stepgraph-loop-profile"
VERSION = 1


def _trace_of(profile: LoopData) -> dict[str, Any]:
    """Each step is its idling and then its work, wherever within the step the idling fell."""
    events = [named_track("process", 1, f"{profile.title} on {profile.device}")]
    events.append(named_track("thread", 1, "steps"))
    time_us = 0.0
    for number, step in enumerate(profile.steps):
        time_us += step.idle_us
        known = {key: x for key, x in dataclasses.asdict(step).items() if x is not None}
        span = {"ts": round(time_us, 3), "dur": step.device_us, "pid": 1, "tid": 1}
        events.append({"name": f"step {number}", "ph": "X", **span, "args": known})
        time_us += step.device_us
    others = facts(profile) | {"Largest loss": verdict(profile)}
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": others}


@dataclass(frozen=True)
class LoopProfile(LoopData, Outputs):
    """The result of `follow`. `print` shows it as a table. Times are in microseconds."""

    _format, _version = FORMAT, VERSION

    def __str__(self) -> str:
        return render_table(self)

    def _report(self, comparison: str) -> str:
        return render_report(self, comparison)

    def _trace(self) -> dict[str, Any]:
        return _trace_of(self)

    @staticmethod
    def load(path: FilePath) -> "LoopProfile":
        """Reads what `save_json` wrote. Fields that it does not know are left out."""
        return _stored(read_object(Path(path), MAX_BULK_BYTES), Path(path))


def _stored(content: dict[str, Any], path: Path) -> LoopProfile:
    found = from_stored(content, path, LoopProfile, FORMAT, VERSION)
    if not 0 <= found.slowest < len(found.steps):
        raise ValueError(f"{path} is damaged: its slowest step is not one of its steps")
    parts = found, *found.steps, *found.losses, *found.nodes, *found.slowest_nodes
    if any(isinstance(x, int | float) and x < 0 for part in parts for x in vars(part).values()):
        raise ValueError(f"{path} is damaged: it has a negative time, size or rate")
    return found


def load_either(path: Path) -> Profile | LoopProfile:
    """It reads the file once, as that may be a pipe."""
    content = read_object(path, MAX_BULK_BYTES)
    return (_stored if content.get("format") == FORMAT else stored_profile)(content, path)
