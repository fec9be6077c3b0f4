"""The figures that the table, the report and the trace all derive from a profile."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from stepgraph.tools.profiling.data import NodeTime, PlanShares, ProfileData, Spread
from stepgraph.tools.profiling.limits import Limits
from stepgraph.tools.text import byte_size, flop_count

_METHODS = {"cupti": "CUPTI", "events": "events between the nodes", "cpu": "the host's clock"}


class Total(NamedTuple):
    """All nodes of one kernel."""

    label: str
    nodes: int
    time_us: float
    bytes: int | None
    gb_per_s: float | None


def label_of(node: NodeTime) -> str:
    """The kernel without its template and parameter lists, which can run to pages."""
    name = node.kernel or node.kind
    bare = name.removeprefix("void ").replace("(anonymous namespace)::", "")
    return re.split("[<(]", bare)[0] or name


def totals(profile: ProfileData) -> list[Total]:
    """Slowest first."""
    groups = defaultdict(list)
    for node in profile.nodes:
        groups[label_of(node)].append(node)
    found = []
    for label, nodes in groups.items():
        known = [node.bytes for node in nodes if node.bytes is not None]
        rated = [(node.bytes, node.gb_per_s) for node in nodes if node.bytes and node.gb_per_s]
        nanoseconds = sum(size / rate for size, rate in rated)
        rate = sum(size for size, _ in rated) / nanoseconds if nanoseconds else None
        time_us = sum(node.time_us for node in nodes)
        found.append(Total(label, len(nodes), time_us, sum(known) if known else None, rate))
    return sorted(found, key=lambda total: -total.time_us)


def compute_share(profile: ProfileData, label: str) -> float | None:
    """Of all the nodes of one kernel."""
    own = (node for node in profile.nodes if label_of(node) == label)
    known = [(x.flops, x.compute_share) for x in own if x.flops and x.compute_share]
    return ratio(sum(flops for flops, _ in known), sum(flops / share for flops, share in known))


def lanes(profile: ProfileData) -> list[tuple[str, list[NodeTime]]]:
    """A lane for each kernel, and more where its nodes overlap in time."""
    by_label: defaultdict[str, list[list[NodeTime]]] = defaultdict(list)
    for node in sorted(profile.nodes, key=lambda node: node.start_us):
        own = by_label[label_of(node)]
        if free := next((lane for lane in own if lane[-1].end_us <= node.start_us), None):
            free.append(node)
        else:
            own.append([node])
    return [(label, lane) for label, own in by_label.items() for lane in own]


def idle_us(profile: ProfileData) -> float:
    """The time within the timeline in which no node ran."""
    idle = reached = 0.0
    for node in sorted(profile.nodes, key=lambda node: node.start_us):
        idle += max(node.start_us - reached, 0)
        reached = max(reached, node.end_us)
    return idle


def ratio(part: float | None, whole: float | None) -> float | None:
    return part / whole if part is not None and whole else None


def _spread(value: Spread) -> str:
    return f"{value.median:,.1f} us median, {value.p99:,.1f} us at the 99th percentile"


def facts(profile: ProfileData) -> dict[str, str]:
    """The figures of the whole step."""
    on_cpu = profile.method == "cpu"
    method = _METHODS.get(profile.method, profile.method)
    timeline = f"{profile.timeline_us:,.1f} us, {len(profile.nodes):,} nodes, timed by {method}"
    if profile.method != "events":
        timeline += f"; idle for {idle_us(profile):,.1f} us"
    cache = "cold: L2 was flushed before each replay" if profile.cold else "warm: not flushed"
    found = {
        "Device time" if on_cpu else "GPU time": _spread(profile.device_us),
        "Host time": _spread(profile.host_us),
        "Timeline": timeline,
        "Cache": cache,
    }
    limits = Limits(profile.read_gb_per_s, profile.peak_gflop_per_s)
    found |= limits.facts()
    moved = sum(node.bytes or 0 for node in profile.nodes)
    if moved and profile.read_gb_per_s and profile.device_us.median:
        floor = sum(limits.floor_us(x.bytes or 0, x.flops or 0) or 0 for x in profile.nodes)
        flops = sum(node.flops or 0 for node in profile.nodes) if profile.peak_gflop_per_s else 0
        arithmetic = f", and their {flop_count(flops)}" if flops else ""
        found["Floor"] = (
            f"{floor:,.1f} us for the {byte_size(moved)} that stepgraph's kernels move"
            f"{arithmetic}: {floor / profile.device_us.median:.0%} of the step"
        )
    return found


def group_tokens(plan: PlanShares) -> list[int]:
    return [sum(part.end - part.begin for part in group) for group in plan.groups]


def _streamed(plan: PlanShares) -> Iterator[str]:
    if not (parts := Counter(part.row for group in plan.groups for part in group)):
        return
    tokens = group_tokens(plan)
    busy = [count for count in tokens if count] or [0]
    yield (
        f"{sum(tokens):,} tokens in {len(parts):,} rows, of which "
        f"{sum(count > 1 for count in parts.values()):,} are split (split-KV); "
        f"{len(busy)} of {len(tokens)} groups of {plan.blocks_per_group} blocks work, "
        f"on {min(busy):,} to {max(busy):,} tokens"
    )


def _tiled(plan: PlanShares) -> Iterator[str]:
    if own := [each for each in plan.tiled if each.rows <= 1]:
        yield (
            f"the prefill kernel has {sum(x.queries for x in own):,} queries on "
            f"{sum(x.end - x.begin for x in own):,} keys in {len(own):,} rows, of which "
            f"{sum(x.parts > 1 for x in own):,} are split"
        )
    if shared := [each for each in plan.tiled if each.rows > 1]:
        yield (
            f"{sum(x.end - x.begin for x in shared):,} keys in {len(shared):,} shared prefixes are "
            f"read once, in place of {sum(x.rows * (x.end - x.begin) for x in shared):,}"
        )


def describe_plan(plan: PlanShares) -> str:
    if not (clauses := [*_streamed(plan), *_tiled(plan)]):
        return f"{plan.layers} layers, and every row is empty"
    return "; ".join([f"{plan.layers} layers", *clauses])
