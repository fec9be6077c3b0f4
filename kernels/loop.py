"""Launches of loop.cu, which steers a loop on the GPU."""

import ctypes
from collections.abc import Sequence

from stepgraph.kernels.operands import FOLDER, Values, values_of
from stepgraph.kernels.plan import PLAN, Dealing, StepState
from stepgraph.kernels.state import PLAN_THREADS
from stepgraph.kernels.structs import Plan
from stepgraph.kernels.twins import loop as twin
from stepgraph.runtime.device import Device
from stepgraph.runtime.dtypes import INT64
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.memory import Buffer
from stepgraph.runtime.strided import Strided, numpy_at
from stepgraph.runtime.structs import read_struct

_FILE = FOLDER / "loop.cu"
Room = read_struct(_FILE, "Room")
Planner = read_struct(_FILE, "Planner", Plan, Dealing)
Run = read_struct(_FILE, "Run")
LoopArguments = read_struct(_FILE, "LoopArguments", Room, Planner, Run, Values)
MOST_ROOMS = len(LoopArguments().rooms)
_MOST_PLANNERS = len(LoopArguments().planners)  # it plans one after another
STEER = Template(_FILE, "steer", LoopArguments, twin.steer, PLAN.config)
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

    def abandon(self, run: int) -> None:
        """Reports as cancelled a run that no launch will end."""
        steps, reason = self.read(run)
        self._words[0] = twin.status_word(run, steps, twin.REASONS.index(reason or "cancelled"))


def _room(state: StepState) -> object:
    plan, geometry = state.plan, state.geometry
    return Room(
        table=plan.table,
        table_shape=plan.table_shape,
        columns=plan.columns,
        page_size=geometry.page_size,
        max_length=geometry.max_length,
        query_tokens=geometry.query_tokens,
    )


def _planner(state: StepState) -> object:
    geometry = state.geometry
    return Planner(
        plan=state.plan,
        dealing=state.dealing,
        page_size=geometry.page_size,
        window=geometry.window,
        query_tokens=geometry.query_tokens,
    )


class Steering:
    """The launches before the first step (`start`) and after every step (`after`).

    With `lengths`, the loop ends where the rows of `states` run out of pages. If `may_plan` and
    they are few, it also plans them: then `first_plans`, which follow `start`, are not empty.
    """

    def __init__(
        self,
        device: Device,
        mailbox: Mailbox,
        states: Sequence[StepState],
        lengths: Strided | None,
        stop: Strided | None,
        advance: int,
        may_plan: bool,
    ) -> None:
        rows = 0 if lengths is None else lengths.size
        run, fetched, planned = (Buffer(device, n) for n in (ctypes.sizeof(Run), 8, 4 * rows))
        ours = states if may_plan and len(states) <= _MOST_PLANNERS else []

        def launch() -> Launch:
            args = LoopArguments(
                run=run.pointer,
                lengths=values_of(lengths),
                planned=planned.pointer,
                stop=None if stop is None else stop.pointer,
                status=mailbox.status,
                cancelled=mailbox.cancelled,
                fetched=fetched.pointer,
                stop_bytes=0 if stop is None else stop.nbytes,
                rows=rows,
                advance=advance,
                room_count=len(states),
                planner_count=len(ours),
                planners=tuple(map(_planner, ours)),
                rooms=tuple(map(_room, states)),
            )
            keep = run, fetched, planned, mailbox, lengths, stop, *states
            return Launch(STEER, device, (2, 1), PLAN_THREADS, args, keep, programmatic=True)

        self.start, self.after = launch(), launch()
        self.first_plans = [] if lengths is None else [state.launch(lengths) for state in ours]
        for each in self.first_plans:
            each.arguments.skip = run.pointer + Run.reason.offset
