"""Divides each step's time between the device's work, its idling, and what the host did."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field

from stepgraph.tools.profiling.follow.journal import Kind, Pause, Piece

# A wait returns this long after the GPU's last work at most. One that lasts longer past our own
# work was for another library's.
_WAKING_US = 100


@dataclass
class Times:
    """Of one step, or of a loop's whole run."""

    device: float = 0
    idle: float = 0
    host: float = 0
    waited: float = 0
    built: float = 0
    pauses: list[Pause] = field(default_factory=list)


def _covered(pauses: Sequence[Pause], since: float = float("-inf")) -> float:
    """The time after `since` that they cover between them. They are in order of start."""
    total = 0.0
    for pause in pauses:
        total += max(pause.end - max(pause.start, since), 0)
        since = max(since, pause.end)
    return total


def _from_last_update(pieces: list[Piece]) -> list[Piece]:
    """What a program does before the first step's last update is its start-up."""
    work = (i for i, x in enumerate(pieces) if x.kind not in (Kind.UPDATE, Kind.OTHER))
    first = next(work)
    while first and pieces[first - 1].kind is Kind.UPDATE:
        first -= 1
    return pieces[first:]


def step_times(
    steps: Sequence[list[Piece]], pauses: Sequence[Pause], marks: Sequence[float], is_gpu: bool
) -> list[Times]:
    """`steps` has each one's pieces that were timed. The first has nothing before it to idle for.

    Between two pieces a GPU may run other libraries' work, which has no events. It cannot have been
    idle once the second was enqueued, nor while the host was still waiting for it. The rest of the
    gap is taken to be idle.
    """
    pauses = sorted(pauses, key=lambda pause: pause.start)
    starts = [pause.start for pause in pauses]
    last: Piece | None = None
    reached = 0.0  # the latest end on the device
    owner = Times()  # of the last piece
    found = []
    for number, pieces in enumerate(steps):
        found.append(times := Times())
        for piece in pieces if number else _from_last_update(pieces):
            start, end = marks[piece.start], marks[piece.end]
            if not is_gpu:
                start, end = piece.entered, piece.returned
            if last is not None:
                first, stop = (bisect.bisect_left(starts, x) for x in (last.left, piece.arrived))
                between = pauses[first:stop]
                waits = [pause for pause in between if pause.kind == "wait"]
                waited, host = _covered(waits), max(piece.arrived - last.left, 0)
                times.host += max(host - waited, 0)
                if number:
                    times.waited += waited
                    times.built += _covered([x for x in between if x.kind != "wait"])
                    times.pauses += between
                idle = host
                if is_gpu:
                    gap = max(start - reached, 0)
                    others = max(_covered(waits, reached) - _WAKING_US, 0)
                    idle = min(max(piece.arrived - max(reached, last.left) - others, 0), gap)
                    # Neither work nor a loss: the GPU stood still while the profiler had the host.
                    own = max(min(piece.entered, start) - max(piece.arrived, reached), 0)
                    own += max(min(last.left, start) - reached, 0)
                    owner.device += max(gap - idle - own, 0)
                times.idle += idle if number else 0
            if is_gpu and not number:  # a graph's first launch uploads it, after the start's event
                start = max(start, piece.returned)
            times.device += max(end - max(start, reached), 0)
            times.host += piece.returned - piece.entered if is_gpu else 0
            last, reached, owner = piece, max(reached, end), times
    return found
