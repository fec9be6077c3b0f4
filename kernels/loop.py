"""Launches of loop.cu, which steers a loop on the GPU."""

import ctypes
from collections.abc import Sequence

from stepgraph.kernels.operands import FOLDER, Values, values_of
from stepgraph.kernels.plan import StepState
from stepgraph.kernels.twins import loop as twin
from stepgraph.runtime.device import Device
from stepgraph.runtime.dtypes import INT64
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.memory import Buffer
from stepgraph.runtime.strided import Strided, numpy_at
from stepgraph.runtime.structs import read_struct

_FILE = FOLDER / "loop.cu"
Room = read_struct(_FILE, "Room")
Run = read_struct(_FILE, "Run")
LoopArguments = read_struct(_FILE, "LoopArguments", Room, Run, Values)
MOST_ROOMS = len(LoopArguments().rooms)
_THREADS = 256
STEER = Template(_FILE, "steer", LoopArguments, twin.steer, {"kThreads": _THREADS})
_LINE_WORDS = 16  # the host writes one cache line, and the device another


class Mailbox:
    """Host memory through which a running loop reports its progress and is cancelled."""

    def __init__(self, device: Device) -> None:
        buffer = Buffer(device, 2 * 8 * _LINE_WORDS, pinned=True)
        self.status, self.cancelled = buffer.pointer, buffer.pointer + 8 * _LINE_WORDS
        self._words = numpy_at(buffer.pointer, (2 * _LINE_WORDS,), INT64, owner=buffer)
        self._words[:] = 0

    def read(self, run: int) -> tuple[int, str | None]:
        return twin.read_status(int(self._words[0]), run)

    def cancel(self, run: int) -> None:
        self._words[_LINE_WORDS] = run


def _room(state: StepState) -> object:
    plan, geometry = state.plan, state.schedule.geometry
    return Room(
        table=plan.table,
        table_shape=plan.table_shape,
        columns=plan.columns,
        page_size=geometry.page_size,
        max_length=geometry.max_length,
        query_tokens=geometry.query_tokens,
    )


def steer_launches(
    device: Device,
    mailbox: Mailbox,
    states: Sequence[StepState],
    lengths: Strided | None,
    stop: Strided | None,
    advance: int,
) -> tuple[Launch, Launch]:
    """One for before the first step, whose `start` each run sets, and one for after every step."""
    run = Buffer(device, ctypes.sizeof(Run))

    def launch() -> Launch:
        args = LoopArguments(
            run=run.pointer,
            lengths=values_of(lengths),
            stop=None if stop is None else stop.pointer,
            status=mailbox.status,
            cancelled=mailbox.cancelled,
            stop_bytes=0 if stop is None else stop.nbytes,
            rows=0 if lengths is None else lengths.size,
            advance=advance,
            room_count=len(states),
            rooms=tuple(map(_room, states)),
        )
        keep = run, mailbox, lengths, stop, *states
        return Launch(STEER, device, (1, 1), _THREADS, args, keep, programmatic=True)

    return launch(), launch()
