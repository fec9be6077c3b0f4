"""The files that a profile of either kind writes."""

import dataclasses
import json
import os
from pathlib import Path
from typing import Any, ClassVar, cast

from stepgraph.tools.profiling.compare import AnyProfile, comparison_section, comparison_table

FilePath = str | os.PathLike[str]


def named_track(what: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "name": f"{what}_name", "pid": 1, "tid": track, "args": {"name": name}}


class Outputs:
    """A mixin for a profile's dataclass."""

    _format: ClassVar[str]
    _version: ClassVar[int]

    def _report(self, comparison: str) -> str:
        raise NotImplementedError

    def _trace(self) -> dict[str, Any]:
        raise NotImplementedError

    def save_html(self, path: FilePath, *, compare: AnyProfile | None = None) -> None:
        """Writes a report that needs no other file, no network and no script."""
        report = self._report(comparison_section(cast(AnyProfile, self), compare))
        Path(path).write_text(report, encoding="utf-8")

    def compare(self, old: AnyProfile) -> str:
        """A table of the nodes that have changed since `old`."""
        return comparison_table(cast(AnyProfile, self), old)

    def save_trace(self, path: FilePath) -> None:
        """Writes the timeline in the Trace Event format, which Perfetto opens."""
        Path(path).write_text(json.dumps(self._trace()) + "\n")

    def save_json(self, path: FilePath) -> None:
        fields = dataclasses.asdict(cast(AnyProfile, self))
        content = {"format": self._format, "version": self._version, **fields}
        Path(path).write_text(json.dumps(content, indent=1, allow_nan=False) + "\n")
