"""`Loop`: many steps of a graph in one launch, with no Python between them."""

import time
import weakref
from collections.abc import Mapping
from itertools import takewhile
from typing import Any, Self

from stepgraph.graphs.checks import checked
from stepgraph.graphs.loop_graph import LoopGraph
from stepgraph.graphs.recording import Recording
from stepgraph.kernels.attend import SplitArguments
from stepgraph.kernels.geometry import MAX_LENGTH
from stepgraph.kernels.loop import MOST_ROOMS, Mailbox, Run, Steering
from stepgraph.kernels.operands import INDEX_DTYPES, LARGEST_INT
from stepgraph.kernels.plan import PlanArguments, StepState
from stepgraph.kernels.prefill.plan import PrefillState
from stepgraph.runtime.dtypes import BOOL, UINT8
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.memory import Buffer
from stepgraph.runtime.named import named_of
from stepgraph.runtime.queue import Queue, library_of
from stepgraph.runtime.retired import has_passed
from stepgraph.runtime.scalars import checked_integer
from stepgraph.runtime.streams import Event
from stepgraph.runtime.strided import Strided

_SPIN_SECONDS = 0.01  # `wait` then sleeps between looks, for a hundredth of this


def _checked_arrays(
    recording: Recording, lengths: Any, stop: Any
) -> tuple[Strided | None, Strided | None]:
    device = recording.device
    if named_of(lengths) or named_of(stop):
        raise TypeError("lengths and stop cannot be named: make a loop for each pair of arrays")
    if lengths is not None:
        lengths = checked(lengths, "lengths", device, INDEX_DTYPES, written=True)
        if lengths.ndim != 1:
            raise ValueError(f"lengths must have shape [rows], got {lengths.shape}")
    if stop is not None:
        stop = checked(stop, "stop", device, [BOOL, UINT8, *INDEX_DTYPES], (), (1,))
    return lengths, stop


def _updates(recording: Recording, state: StepState) -> list[Launch]:
    """The recorded launches that fill `state` before its first layer reads it."""
    launches = [each.launch for each in recording.entries.values() if each.launch and each.enabled]
    using = [each for each in launches if any(kept is state.memory for kept in each.keep)]
    return list(takewhile(lambda each: not isinstance(each.arguments, SplitArguments), using))


def _table_only(update: Launch) -> Launch:
    """The same with every row empty, so that it can find no bad length."""
    arguments = PlanArguments.from_buffer_copy(update.arguments)
    arguments.rows = 0
    return Launch(update.template, update.device, update.grid, update.block, arguments, update.keep)


def _check_rows(states: list[StepState], lengths: Strided) -> None:
    if len(states) > MOST_ROOMS:
        raise ValueError(f"a loop serves up to {MOST_ROOMS} attention objects, got {len(states)}")
    for state in states:
        if lengths.size > (most := state.schedule.geometry.max_batch):
            raise ValueError(f"lengths has {lengths.size} rows, but max_batch is {most}")


class _Program:
    """All that a loop's launches point to, apart from the recording."""

    def __init__(
        self, recording: Recording, mailbox: Mailbox, lengths: Any, stop: Any, advance: int
    ) -> None:
        device = recording.device
        self.arrays = lengths, stop = _checked_arrays(recording, lengths, stop)
        self.states = [each for each in recording.held if isinstance(each, StepState)]
        rooms = []
        if lengths is not None:
            if any(isinstance(each, PrefillState) for each in recording.held):
                raise ValueError("a loop with lengths cannot plan the prefill that the graph holds")
            _check_rows(rooms := self.states, lengths)
        updates = any(isinstance(each.arguments, PlanArguments) for each in recording.launches)
        self.steering = Steering(device, mailbox, rooms, lengths, stop, advance, not updates)
        self.fence: Buffer | None = Buffer(device, 1)
        self.version = -1

    def prepare(self, recording: Recording) -> None:
        """Catches up with the recording's named values and switches."""
        if self.version == recording.arguments.version:
            return
        lengths, steering, before, plans = self.arrays[0], self.steering, list[Launch](), []
        for state in [] if steering.first_plans else self.states:
            updates = _updates(recording, state)
            if lengths is None:
                if not updates:
                    raise ValueError("lengths is needed: the graph has attention but no update()")
            elif updates:
                # Whether the first step has pages depends on the table that it is about to store.
                before += [_table_only(each) for each in updates if each.arguments.table.given]
            else:
                plans.append(state.launch(lengths))
        self.before, self.plans = [*before, steering.start, *steering.first_plans], plans
        if recording.device.is_gpu:
            with recording.device.outside_capture():
                self.graph = LoopGraph(recording, self.before, plans, steering)
        self.version = recording.arguments.version

    def release(self) -> None:
        self.fence = None  # waits for the GPU, as a recording's does
        vars(self).clear()


class Loop:
    """A graph that runs step after step on the device. Make one with `Graph.loop`.

    `steps`, `reason`, `done` and `wait` speak of the latest run. Any thread may use them.
    """

    def __init__(
        self, graph: object, recording: Recording, lengths: Any, stop: Any, advance: int
    ) -> None:
        device = recording.device
        self._graph = graph  # which would release the recording if it were collected
        self._recording = recording
        self._mailbox = Mailbox(device)
        advance = checked_integer(advance, "advance", 0, MAX_LENGTH)
        self._program = program = _Program(recording, self._mailbox, lengths, stop, advance)
        self._release = weakref.finalize(self, program.release)
        self._release.atexit = False  # the driver may be gone by then
        self._library = library_of(program.arrays, recording.library)
        self._runs = 0
        self._running_on_cpu = False
        self._ended = Event(device) if device.is_gpu else None
        program.prepare(recording)
        if device.is_gpu and recording.turn is None:
            recording.turn = Event(device)

    def run(
        self, steps: int, values: Mapping[str, Any] | None = None, *, stream: object = None
    ) -> Self:
        """Enqueues up to `steps` steps and returns. The CPU device runs them before it returns.

        `values` is as in `Graph.replay`. After any change the loop's graph is built again.
        """
        recording, program = self._recording, self._program
        limit = checked_integer(steps, "steps", 0, LARGEST_INT)
        with recording.lock, Queue(recording.device, stream, self._library) as queue:
            recording.check_ready("looped")
            if queue.capturing:
                raise RuntimeError("a loop cannot be run in a recording or capture")
            arguments, executable = recording.arguments, recording.bare_executable
            changes = arguments.change({} if values is None else values, queue.stream, executable)
            try:
                program.prepare(recording)
                program.steering.start.arguments.start = Run(number=self._runs + 1, limit=limit)
                if self._ended is None:
                    self._run_on_cpu()
                else:
                    self._run_on_gpu(queue, self._ended)
            except BaseException:
                arguments.undo(changes, executable)
                raise
            if arguments.retired.holding:
                arguments.retired.after_launch(queue.stream)
        return self

    @property
    def steps(self) -> int:
        """How many steps have ended. It does not wait, and during a run it may be one behind."""
        return self._mailbox.read(self._runs)[0]

    @property
    def reason(self) -> str | None:
        """Why the run ended: "steps", "stop", "pages" or "cancelled". None until it has."""
        return self._mailbox.read(self._runs)[1]

    @property
    def done(self) -> bool:
        if self._ended is None:
            return not self._running_on_cpu
        with self._recording.device.outside_capture():
            return has_passed(self._ended)

    def cancel(self) -> None:
        """Ends the runs enqueued so far, each between two steps. It does not wait."""
        self._mailbox.cancel(self._runs)

    def wait(self) -> int:
        """Waits for the run to end, and returns how many steps it did. Ctrl-C cancels the run."""
        sleep_from = time.monotonic() + _SPIN_SECONDS
        try:
            # Python would handle no signal while the driver waited.
            while not self.done:
                if time.monotonic() > sleep_from:
                    time.sleep(_SPIN_SECONDS / 100)
        except KeyboardInterrupt:
            self.cancel()
            raise
        return self.steps

    def _run_on_gpu(self, queue: Queue, ended: Event) -> None:
        queue.wait_for_producers(self._program.arrays)
        self._runs += 1
        try:
            with self._recording.in_turn(queue.stream):
                self._program.graph.launch(queue.stream)
        finally:
            ended.record(queue.stream)

    def _run_on_cpu(self) -> None:
        try:
            self._running_on_cpu = True
            self._runs += 1
            for launch in self._program.before:
                launch.run(0)
            while self.reason is None:
                for launch in self._program.plans:
                    launch.run(0)
                self._recording.run_on_cpu()
                self._program.steering.after.run(0)
        except KeyboardInterrupt:
            self._mailbox.abandon(self._runs)
            raise
        finally:
            self._running_on_cpu = False
