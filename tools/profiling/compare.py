"""Which nodes changed between two profiles, of either kind. Nodes are matched by name."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from stepgraph.tools.profiling.data import NodeTime, ProfileData
from stepgraph.tools.profiling.follow.data import LoopData, StepNode
from stepgraph.tools.profiling.markup import html_table, section, tag
from stepgraph.tools.profiling.table import SLOWEST, wrapped
from stepgraph.tools.text import byte_size, columns, formatted, shortened

AnyProfile = ProfileData | LoopData
_Node = NodeTime | StepNode

HEADINGS = "node", "change", "old us", "new us", "old bytes", "new bytes"
# A node has changed if it differs by more than this share, and in time also by more than _NOISE_US.
_TOLERANCE, _NOISE_US = 0.1, 1.0


class Change(NamedTuple):
    name: str
    what: str
    old: _Node | None
    new: _Node | None

    @property
    def size_us(self) -> float:
        before, after = ((each.time_us or 0) if each else 0 for each in (self.old, self.new))
        return abs(after - before)

    def cells(self) -> list[str]:
        both = self.old, self.new
        times = (formatted(each.time_us if each else None, ",.1f") for each in both)
        sizes = (byte_size(each.bytes) if each and each.bytes is not None else "" for each in both)
        return [self.name, self.what, *times, *sizes]


def _difference(old: _Node, new: _Node) -> str | None:
    before, after = old.time_us, new.time_us
    growth = 0 if before is None or after is None else after - before
    if abs(growth) > max(_TOLERANCE * (before or 0), _NOISE_US):
        size = f"{abs(growth) / before:.0%} " if before else ""
        return size + ("slower" if growth > 0 else "faster")
    if old.bytes is None or new.bytes is None:
        return None
    if math.isclose(old.bytes, new.bytes, rel_tol=_TOLERANCE):
        return None
    return "more bytes" if new.bytes > old.bytes else "fewer bytes"


def _changes(new: AnyProfile, old: AnyProfile) -> Iterator[Change]:
    before: dict[str, _Node] = {node.name: node for node in old.nodes}
    for node in new.nodes:
        earlier = before.pop(node.name, None)
        if what := "new" if earlier is None else _difference(earlier, node):
            yield Change(node.name, what, earlier, node)
    yield from (Change(name, "gone", node, None) for name, node in before.items())


def changes(new: AnyProfile, old: AnyProfile) -> list[Change]:
    """The largest first."""
    if not isinstance(old, AnyProfile):
        raise TypeError(f"the old profile must be a Profile or a LoopProfile, got {old!r:.60}")
    return sorted(_changes(new, old), key=lambda change: -change.size_us)


def _summary(new: AnyProfile, old: AnyProfile, count: int) -> str:
    text = (
        f"{count:,} nodes changed since {old.title}. A step's median time on the device went from "
        f"{old.device_us.median:,.1f} to {new.device_us.median:,.1f} us."
    )
    devices = [each.environment.get("device") for each in (old, new)]
    if devices[0] != devices[1]:
        text += " The devices differ: {} then, {} now.".format(*devices)
    if (type(old), old.method) != (type(new), new.method):
        text += " The two were timed in different ways."
    return text


def comparison_table(new: AnyProfile, old: AnyProfile, max_nodes: int = SLOWEST) -> str:
    found = changes(new, old)
    lines = [wrapped("Compared", _summary(new, old, len(found)))]
    if rows := [[shortened(cell, 36) for cell in each.cells()] for each in found[:max_nodes]]:
        lines.append(columns(HEADINGS, rows, "<<>>>>"))
    return "\n".join(lines)


def comparison_section(new: AnyProfile, old: AnyProfile | None) -> str:
    if old is None:
        return ""
    found = changes(new, old)
    table = html_table(HEADINGS, map(Change.cells, found), "nodes") if found else ""
    return section("What changed", _summary(new, old, len(found)), tag("div", table, kind="wide"))
