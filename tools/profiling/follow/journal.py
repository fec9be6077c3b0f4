"""What a followed program enqueued, divided into steps. This is the per-step host path."""

import enum
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from stepgraph.graphs.loop.loop import Loop
from stepgraph.kernels.attention.step import PlanState
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.profiling.follow.clock import Clock, GpuClock, now
from stepgraph.tools.profiling.follow.snapshots import CHUNK_BYTES, Snapshots
from stepgraph.tools.profiling.follow.work import Work

_MAX_PIECES = 1 << 14  # of a step, so that a program which never ends one cannot fill the memory


class Kind(enum.Enum):
    UPDATE = enum.auto()
    CALL = enum.auto()  # an attention object's, eager
    GRAPH = enum.auto()
    LOOP = enum.auto()
    OTHER = enum.auto()  # it belongs to the step under way, and never begins one


class Pause(NamedTuple):
    """Time that the host did not spend on its own work."""

    kind: str  # "wait", "compile" or "recording"
    start: float
    end: float
    place: str = ""  # the program's file and line, or the kernel that was compiled


@dataclass(slots=True)
class Piece:
    """One call that enqueued work. The profiler's own time is around [`entered`, `returned`]."""

    kind: Kind
    work: Work
    stream: int
    arrived: float
    entered: float = 0
    returned: float = 0
    left: float = 0
    start: int = -1  # marks of the clock
    end: int = -1


class Run(NamedTuple):
    """Of a loop."""

    number: int
    limit: int
    status: Callable[[int], tuple[int, str | None]]
    mailbox: Snapshots | None
    snapshot: int


@dataclass(eq=False)
class Step:
    """Or, with `run`, all the steps of a loop's run."""

    pieces: list[Piece] = field(default_factory=list)
    place: int = -1  # in the clock's activities; -1 while it is not timed
    updated: set[PlanState] = field(default_factory=set)
    read: set[PlanState] = field(default_factory=set)
    graphs: set[Work] = field(default_factory=set)
    snapshots: dict[PlanState, int] = field(default_factory=dict)
    run: Run | None = None
    closed: bool = False  # the next has begun

    @property
    def has_work(self) -> bool:
        return bool(self.read or self.graphs)

    def count(self) -> int:
        """Without waiting, so a run under way is taken to reach its limit."""
        if self.run is None:
            return int(self.has_work)
        steps, reason = self.run.status(self.run.number)
        return steps if reason else self.run.limit

    def ends_before(self, kind: Kind, work: Work) -> bool:
        """A step ends where the program comes round to something that it has done."""
        if len(self.pieces) >= _MAX_PIECES or self.run is not None:
            return True
        if not self.has_work or kind is Kind.CALL:
            return False
        if kind is Kind.LOOP or work in self.graphs or not self.read.isdisjoint(work.writes):
            return True
        if kind is Kind.UPDATE:
            return bool(self.graphs)
        # With no update to go by, only a graph with no attention can finish a step that has some.
        return not self.updated and bool(work.reads or not self.read)


class Journal:
    """Any thread may add to it. `on_full` is called before the first step that is not wanted."""

    def __init__(
        self, steps: int, skip: int, node_times: bool, on_full: Callable[[], None]
    ) -> None:
        self.wanted, self.skip = steps, skip
        self._node_times, self._on_full = node_times, on_full
        self.lock = threading.RLock()
        self.open = True
        self.device: Device | None = None
        self.clock: Clock | None = None
        self.steps: list[Step] = []  # those that are timed
        self.pauses: list[Pause] = []
        self.threads: set[int] = set()  # those that have enqueued a step's work
        self.plans: dict[PlanState, Snapshots | None] = {}  # None if there was no memory
        self.other_devices: set[Device] = set()
        self.warm_ups = 0
        self.passed = 0  # steps that have ended, the skipped ones too
        self._mailboxes: dict[int, Snapshots | None] = {}  # by address
        self._step: Step | None = None
        self._replayed = False

    def begin(
        self, kind: Kind, work: Work, device: Device, stream: int, arrived: float
    ) -> tuple[Step, Piece] | None:
        """Call before the work is enqueued, with its context current. None if not followed."""
        with self.lock:
            if not self.open:
                return None
            if device is not self.device and kind is not Kind.OTHER:
                if self.device is not None:
                    self.other_devices.add(device)
                    return None
                self.device = device
            step = self._step
            if kind is Kind.OTHER:
                if step is None or device is not self.device or len(step.pieces) >= _MAX_PIECES:
                    return None
            elif step is None or step.ends_before(kind, work):
                step = self._next_step(device)
            if step is not None:
                return step, self._add(step, Piece(kind, work, stream, arrived))
        self._on_full()
        return None

    def _next_step(self, device: Device) -> Step | None:
        if self._step is not None:
            self._step.closed = True
            self.passed += self._step.count()
        if self.passed >= self.skip + self.wanted:
            self.open = False
            return None
        self._step = Step()
        self.threads.add(threading.get_ident())
        if self.passed >= self.skip:
            self.steps.append(self._step)
            if self.clock is None:
                gpu = device.is_gpu
                self.clock = GpuClock(device, self.wanted, self._node_times) if gpu else Clock()
        return self._step

    def _add(self, step: Step, piece: Piece) -> Piece:
        work = piece.work
        if piece.kind is Kind.UPDATE:
            step.updated |= work.writes
        elif piece.kind in (Kind.GRAPH, Kind.LOOP):
            step.graphs.add(work)
            self._replayed = True
        step.read.update(work.reads)
        step.pieces.append(piece)
        if (clock := self._clock_for(step, piece)) is not None:
            piece.start = clock.mark(piece.stream)
            if step.place < 0:
                step.place = clock.mark_step(piece.stream)
        piece.entered = now()
        return piece

    def _clock_for(self, step: Step, piece: Piece) -> Clock | None:
        """On a GPU other work needs no events: it shows as the delay of the next piece."""
        timed = self.open and self.steps and self.steps[-1] is step
        unmarked = piece.kind is Kind.OTHER and isinstance(self.clock, GpuClock)
        return self.clock if timed and not unmarked else None

    def end(self, step: Step, piece: Piece, loop: Loop | None = None, limit: int = 0) -> None:
        """Call once the work is enqueued."""
        piece.returned = now()
        with self.lock:
            mailbox, snapshot = None, 0
            if (clock := self._clock_for(step, piece)) is not None:
                piece.end = clock.mark(piece.stream)
                self._copy_plans(step, piece, clock)
                if loop is not None:
                    mailbox, snapshot = self._copy_status(loop, piece.stream, clock)
            if loop is not None:
                step.run = Run(loop._runs, limit, loop._mailbox.read, mailbox, snapshot)
        piece.left = now()

    def _copy_plans(self, step: Step, piece: Piece, clock: Clock) -> None:
        """A graph that was captured unseen is taken to follow the plans that were just made."""
        unseen = piece.kind is Kind.GRAPH and piece.work.partial and not piece.work.nodes
        for state in step.updated if unseen else piece.work.reads:
            if state in step.snapshots:
                continue
            if state not in self.plans:
                self.plans[state] = self._snapshots_of(state.memory, piece.stream, clock)
            if (snapshots := self.plans[state]) is not None:
                step.snapshots[state] = snapshots.number_next()
                clock.run(snapshots.launch, piece.stream)

    def _copy_status(self, loop: Loop, stream: int, clock: Clock) -> tuple[Snapshots | None, int]:
        """The loop's next run will overwrite how many steps this one did."""
        status = loop._mailbox.status
        if status.pointer not in self._mailboxes:
            memory = status.part(0, (CHUNK_BYTES,))
            self._mailboxes[status.pointer] = self._snapshots_of(memory, stream, clock)
        if (snapshots := self._mailboxes[status.pointer]) is None:
            return None, 0
        number = snapshots.number_next()
        clock.run(snapshots.launch, stream)
        return snapshots, number

    def _snapshots_of(self, memory: Strided, stream: int, clock: Clock) -> Snapshots | None:
        try:
            snapshots = Snapshots(memory, self.wanted)
        except MemoryError:
            return None
        clock.run(snapshots.launch, stream)
        return snapshots

    def has_update(self) -> bool:
        return (step := self._step) is not None and bool(step.updated)

    def pause(self, pause: Pause) -> None:
        with self.lock:
            if not self.open:
                return
            if pause.kind == "recording" and not self._replayed:
                # Programs run eager steps to warm up, and then record.
                self.warm_ups += self.passed + (self._step.count() if self._step else 0)
                self.passed, self.steps, self._step = 0, [], None
            elif self.steps:
                self.pauses.append(pause)
