"""The five ways in which a loop loses time: how much each cost, its cause and its remedy."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from stepgraph.tools.profiling.follow.contents import Contents
from stepgraph.tools.profiling.follow.data import Loss
from stepgraph.tools.profiling.follow.journal import Pause
from stepgraph.tools.profiling.follow.times import Times
from stepgraph.tools.profiling.limits import Limits

LEAST_SHARE = 0.1  # of the steps' time. A smaller loss is not named
_FEWEST_GAPS = 4  # between steps, among which one can be told to be an exception
_USUAL_PADDING = 0.25  # of a step's tokens: about what recordings at each power of two leave

_REMEDIES = {
    "host": "Shorten the host's work between steps: keep lengths and tables in NumPy arrays or a "
    "Batch, replay a recording in place of eager calls, or run many steps in a launch with "
    "Graph.loop.",
    "padding": "Record the step at several sizes, and replay the smallest that fits.",
    "wait": "Keep the result on the device, or enqueue the next step before reading this one's.",
    "build": "Make every kind of call and every recording before the loop, and change what differs "
    "with update() or a named argument.",
    "shared_pages": "Use Attention or DecodeAttention with share_prefixes=True, which reads a "
    "shared page once.",
}


class Measured(NamedTuple):
    """One step, or a loop's run of several. `contents` are those of one."""

    repeats: int
    times: Times
    contents: Contents


def _idle_causes(times: Times, earlier: Times, is_gpu: bool) -> dict[str, float]:
    """Without a wait, the host would have had that long for its work while the device ran.

    The CPU device runs a step before the call returns. It is judged as if it ran beside the host.
    """
    build = min(times.idle, times.built)
    overlap = min(times.idle - build, times.waited if is_gpu else earlier.device)
    wait = overlap if any(pause.kind == "wait" for pause in times.pauses) else 0
    return {"build": build, "wait": wait, "host": times.idle - build - overlap}


def _padding_us(step: Measured, limits: Limits) -> float:
    """Attention skips padding, and a GEMV that only streams its weights is no slower for it."""
    contents, rows = step.contents, step.contents.rows
    if rows is None or not rows.recorded_tokens:
        return 0
    if (share := 1 - rows.live_tokens / rows.recorded_tokens) <= _USUAL_PADDING:
        return 0
    padded = [
        node
        for node in contents.nodes
        if not node.planned
        and not (node.cost and node.cost.streams and limits.bound(*node.cost[:2]) == "memory")
    ]
    if any(node.time_us is not None for node in contents.nodes):
        return share * step.repeats * sum(node.time_us or 0 for node in padded)
    if not contents.partial and all(node.cost for node in padded):
        return 0
    known = sum(limits.floor_us(*x.cost[:2]) or 0 for x in contents.nodes if x.cost)
    return share * max(step.times.device - step.repeats * known, 0)


def _rereading_us(step: Measured, limits: Limits) -> float:
    contents = step.contents
    if not contents.repeated_keys:
        return 0
    share = contents.repeated_keys / contents.keys
    attention = [x.time_us for x in contents.nodes if x.planned and x.cost and x.cost.flops]
    if any(attention):
        return share * step.repeats * sum(filter(None, attention))
    at_limit = limits.floor_us(contents.repeated_bytes, 0) or 0
    return min(step.repeats * at_limit, share * step.times.device)


def _commonest_place(pauses: Sequence[Pause]) -> str:
    """Where most of their time went."""
    spent: Counter[str] = Counter()
    for pause in pauses:
        spent[pause.place] += round(1e3 * (pause.end - pause.start))
    return max(spent, key=spent.__getitem__, default="") or "an unknown line"


def _counted(pauses: Sequence[Pause], noun: str) -> str:
    return f"{len(pauses):,} {noun}{'s' * (len(pauses) > 1)}"


def _build_cause(pauses: Sequence[Pause]) -> str:
    compiles, recordings = ([x for x in pauses if x.kind == k] for k in ("compile", "recording"))
    parts = []
    if compiles:
        parts.append(
            f"{_counted(compiles, 'compile')}, the longest of {_commonest_place(compiles)}"
        )
    if recordings:
        parts.append(f"{_counted(recordings, 'recording')} at {_commonest_place(recordings)}")
    return f"A compile or a new recording in the loop: {', and '.join(parts)}"


def _causes(steps: Sequence[Measured], lone_pause: float) -> dict[str, str]:
    count = sum(step.repeats for step in steps)
    host = (sum(step.times.host - step.times.built for step in steps) - lone_pause) / count
    device = sum(step.times.device for step in steps) / count
    pauses = [pause for step in steps for pause in step.times.pauses]
    waits = [pause for pause in pauses if pause.kind == "wait"]
    rows = [(x.repeats, x.contents.rows) for x in steps if x.contents.rows]
    live = sum(n * each.live_tokens for n, each in rows if each.recorded_tokens)
    recorded = sum(n * (each.recorded_tokens or 0) for n, each in rows)
    keys = sum(step.repeats * step.contents.keys for step in steps)
    repeated = sum(step.repeats * step.contents.repeated_keys for step in steps)
    return {
        "host": f"The host is behind: it takes {host:,.0f} us a step, and the device {device:,.0f}",
        "padding": f"Padding: {1 - live / max(recorded, 1):.0%} of the recorded tokens are unused",
        "wait": f"A hidden wait: the host stops for the device at {_commonest_place(waits)}, and "
        "the device then has nothing to do",
        "build": _build_cause(pauses),
        "shared_pages": f"Shared pages are read many times: {repeated / max(keys, 1):.0%} of the "
        "keys that attention reads are read for another row too",
    }


def _lone_pause(behind: Sequence[float], whole: float) -> int | None:
    """A program that stops once, as after its warm-up or for a request, is not behind."""
    if len(behind) < _FEWEST_GAPS or (longest := max(behind)) < LEAST_SHARE * whole:
        return None
    return behind.index(longest) if 2 * longest > sum(behind) else None


def find_losses(
    steps: Sequence[Measured], limits: Limits, is_gpu: bool, notes: list[str]
) -> tuple[Loss, ...]:
    """The largest first."""
    gaps = [_idle_causes(b.times, a.times, is_gpu) for a, b in itertools.pairwise(steps)]
    lost = {kind: sum(gap.get(kind, 0.0) for gap in gaps) for kind in _REMEDIES}
    lost["padding"] = sum(_padding_us(step, limits) for step in steps)
    lost["shared_pages"] = sum(_rereading_us(step, limits) for step in steps)
    whole, pause = sum(step.times.device + step.times.idle for step in steps), 0.0
    if (place := _lone_pause([gap["host"] for gap in gaps], whole)) is not None:
        pause, number = gaps[place]["host"], sum(step.repeats for step in steps[: place + 1])
        lost["host"], whole = lost["host"] - pause, whole - pause
        notes.append(
            f"The host paused once, for {pause / 1e3:,.1f} ms before step {number:,}. That is not "
            "counted as a loss."
        )
    causes = _causes(steps, pause)
    return tuple(
        Loss(kind, round(time_us, 3), time_us / whole, causes[kind], _REMEDIES[kind])
        for kind, time_us in sorted(lost.items(), key=lambda pair: -pair[1])
        if time_us and time_us >= LEAST_SHARE * whole
    )
