"""Replaces the methods by which a program enqueues, waits and records, while it is followed.

Nothing is looked at on the host path of a program that is not.
"""

import functools
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from stepgraph.graphs.capture.cpu_recording import CpuRecording
from stepgraph.graphs.capture.cuda_recording import CudaRecording
from stepgraph.graphs.capture.nodes import RecordedNode, short_name
from stepgraph.graphs.capture.recording import Recording
from stepgraph.graphs.loop.loop import Loop
from stepgraph.graphs.loop.while_graph import WhileGraph
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.arrays.libraries import TORCH
from stepgraph.runtime.cuda.device import Device, gpu
from stepgraph.runtime.cuda.streams import Event, Stream, is_capturing
from stepgraph.runtime.eager import _Prepared
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.lifetime import Fence
from stepgraph.runtime.queue import Queue
from stepgraph.tools.profiling.follow.clock import now
from stepgraph.tools.profiling.follow.journal import Journal, Kind, Pause
from stepgraph.tools.profiling.follow.snapshots import SNAPSHOT
from stepgraph.tools.profiling.follow.threads import ThreadState, program_line, timed
from stepgraph.tools.profiling.follow.work import Catalogue, Work, WorkNode

Function = Callable[..., Any]

_WAITS = (
    (Array, "numpy"),
    (Fence, "wait"),
    (Loop, "wait"),
    *((owner, "synchronize") for owner in (Device, Stream, Event)),
)
_TENSOR_WAITS = "item", "tolist", "cpu", "nonzero", "__bool__", "__int__", "__float__"


class Hooks:
    """Each hook takes the method that it replaces, and then that method's arguments."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self._catalogue = journal, Catalogue()
        self._thread, self._undo = ThreadState(), ExitStack()
        self._torch_graphs: weakref.WeakKeyDictionary[Any, Work] = weakref.WeakKeyDictionary()
        self._cached_calls: weakref.WeakKeyDictionary[Any, Work] = weakref.WeakKeyDictionary()
        self._updates: dict[object, Work] = {}  # by plan
        self._has_torch = False
        self.unseen_graphs = False  # whether PyTorch replayed one that was captured before

    def attach(self) -> None:
        self._replace(Recording, "launch", self._replay)
        self._replace(Loop, "_start", self._run_loop)
        self._replace(Queue, "submit", self._submit)
        self._replace(Queue, "call", self._call_library)
        self._replace(_Prepared, "enqueue", self._enqueue_cached)
        self._hook_nodes()
        self._replace(Template, "compile", self._compile)
        self._replace(WhileGraph, "__init__", functools.partial(self._pause, "recording"))
        for recording in CudaRecording, CpuRecording:
            self._replace(recording, "capturing", self._record)
        for owner, name in _WAITS:
            self._replace(owner, name, self._wait)
        self._find_torch()

    def detach(self) -> None:
        self._undo.close()

    def _replace(self, owner: Any, name: str, hook: Function) -> None:
        original, thread, journal = getattr(owner, name), self._thread, self._journal

        @functools.wraps(original)
        def hooked(*args: Any, **keywords: Any) -> Any:
            if not journal.open or thread.inside:
                return original(*args, **keywords)
            return hook(original, *args, **keywords)

        self._undo.enter_context(patch.object(owner, name, hooked))

    def _hook_nodes(self) -> None:
        """These two run for each node of a CPU graph, so they are written out."""
        run, run_node, thread = Launch.run, RecordedNode.run_on_cpu, self._thread

        def launch_hook(launch: Launch, stream: int) -> None:
            if thread.ran is not None:
                timed(thread, launch.template.name, run, launch, stream)
            elif thread.inside or launch.writes_plan is None:
                run(launch, stream)
            else:
                self._update(launch, stream)

        def node_hook(node: RecordedNode) -> None:
            if thread.ran is None or not node.enabled:
                run_node(node)
            elif (launch := node.launch) is not None:
                timed(thread, launch.template.name, run, launch, 0)
            else:
                timed(thread, "call", run_node, node)

        self._undo.enter_context(patch.object(Launch, "run", launch_hook))
        self._undo.enter_context(patch.object(RecordedNode, "run_on_cpu", node_hook))

    def _find_torch(self) -> None:
        """The program may import it at any time. A capture's end is soon enough to hook."""
        if self._has_torch or not hasattr(sys.modules.get("torch"), "cuda"):
            return
        with self._journal.lock:
            if self._has_torch or not self._journal.open:
                return
            self._has_torch, torch = True, sys.modules["torch"]
            self._replace(torch.cuda.CUDAGraph, "capture_begin", self._begin_capture)
            self._replace(torch.cuda.CUDAGraph, "capture_end", self._end_capture)
            self._replace(torch.cuda.CUDAGraph, "replay", self._replay_torch)
            for owner in torch.cuda, torch.cuda.Stream, torch.cuda.Event:
                self._replace(owner, "synchronize", self._wait)
            for name in _TENSOR_WAITS:
                self._replace(torch.Tensor, name, self._read_tensor)

    def _follow(
        self,
        kind: Kind,
        work: Work,
        device: Device,
        stream: int,
        enqueue: Callable[[], Any],
        arrived: float,
        *run: Any,
    ) -> Any:
        thread = self._thread
        if not self._has_torch:
            self._find_torch()
        try:
            thread.inside = True
            if (begun := self._journal.begin(kind, work, device, stream, arrived)) is None:
                return enqueue()
            if not device.is_gpu and begun[1].start >= 0 and self._journal.clock:
                thread.ran = self._journal.clock.ran
            result = enqueue()
            thread.ran = None
            self._journal.end(*begun, *run)
            return result
        finally:
            thread.inside, thread.ran = False, None

    def _replay(
        self, launch: Function, recording: Recording, values: Any, stream: int, start: Any = None
    ) -> None:
        """The graph's own launch is the piece, since `values` may switch its nodes."""
        if start is None:

            def start(stream: int) -> None:
                arrived, work = now(), self._catalogue.of_recording(recording)
                enqueue = functools.partial(recording._start or recording.executable.launch, stream)
                self._follow(Kind.GRAPH, work, recording.device, stream, enqueue, arrived)

        launch(recording, values, stream, start)

    def _run_loop(self, start: Function, loop: Loop, limit: int, stream: int) -> None:
        recording, enqueue = loop._recording, functools.partial(start, loop, limit, stream)
        loop._program.prepare(recording)  # here, so that a new graph is not taken for GPU time
        arrived, work = now(), self._catalogue.of_recording(recording)
        self._follow(Kind.LOOP, work, recording.device, stream, enqueue, arrived, loop, limit)

    def _submit(self, submit: Function, queue: Queue, *launches: Launch) -> None:
        if not queue.capturing:
            arrived, work = now(), self._catalogue.add_call(Work(), launches)
            enqueue = functools.partial(submit, queue, *launches)
            self._follow(_kind_of(work), work, queue.device, queue.stream, enqueue, arrived)
            return
        self._unseen(submit, queue, *launches)
        if queue.recorder is None:
            self._capture(launches)

    def _call_library(self, call: Function, queue: Queue, *args: Any) -> None:
        if queue.capturing or queue.device.is_gpu:
            call(queue, *args)
            return
        enqueue = functools.partial(timed, self._thread, "call", call, queue, *args)
        work = Work([WorkNode("call", "call", None)])
        self._follow(Kind.OTHER, work, queue.device, queue.stream, enqueue, now())

    def _enqueue_cached(self, enqueue: Function, prepared: _Prepared, stream: int) -> None:
        arrived, device = now(), prepared.launches[0].device
        call = functools.partial(enqueue, prepared, stream)
        if device.is_gpu and stream and prepared.graph is None and is_capturing(stream):
            self._unseen(call)
            self._capture(prepared.launches)
            return
        if (work := self._cached_calls.get(prepared)) is None:
            work = self._catalogue.add_call(Work(), prepared.launches)
            self._cached_calls[prepared] = work
        self._follow(_kind_of(work), work, device, stream, call, arrived)

    def _update(self, launch: Launch, stream: int) -> None:
        """Only an update launches a plan with no queue."""
        arrived, enqueue = now(), functools.partial(launch.run, stream)
        if (work := self._updates.get(launch.writes_plan)) is None:
            work = self._updates[launch.writes_plan] = self._catalogue.add_call(Work(), [launch])
        self._follow(Kind.UPDATE, work, launch.device, stream, enqueue, arrived)

    def _unseen(self, function: Function, *args: Any, **keywords: Any) -> Any:
        try:
            self._thread.inside = True
            return function(*args, **keywords)
        finally:
            self._thread.inside = False

    def _pause(self, kind: str, function: Function, *args: Any, **keywords: Any) -> Any:
        start, place = now(), program_line()  # first, since after a wait the device is idle
        result = self._unseen(function, *args, **keywords)
        self._journal.pause(Pause(kind, start, now(), place))
        return result

    def _compile(self, build: Function, template: Template, architecture: str) -> Any:
        """It runs on a thread of its own, so the kernel's name stands for the place."""
        start, binary = now(), build(template, architecture)
        if template is not SNAPSHOT:  # which is compiled with the journal's lock held
            self._journal.pause(Pause("compile", start, now(), short_name(template.name)))
        return binary

    def _wait(self, wait: Function, *args: Any, **keywords: Any) -> Any:
        """Another thread's waits do not hold up the steps."""
        if threading.get_ident() not in self._journal.threads:
            return wait(*args, **keywords)
        return self._pause("wait", wait, *args, **keywords)

    def _read_tensor(self, read: Function, tensor: Any, *args: Any, **keywords: Any) -> Any:
        """On the CPU device, only the name tells a read of a result from the host's own work."""
        device = self._journal.device
        on_cpu = device is not None and not device.is_gpu and read.__name__ in ("cpu", "item")
        if tensor.is_cuda or on_cpu:
            return self._wait(read, tensor, *args, **keywords)
        return read(tensor, *args, **keywords)

    @contextmanager
    def _record(self, capturing: Function, recording: Recording) -> Iterator[None]:
        start, place = now(), program_line()
        try:
            self._thread.inside = True
            with capturing(recording):
                yield
        finally:
            self._thread.inside = False
        self._journal.pause(Pause("recording", start, now(), place))

    def _capture(self, launches: Sequence[Launch]) -> None:
        self._find_torch()
        if self._thread.captured is None:
            self._thread.captured = Work(partial=True)
        self._catalogue.add_call(self._thread.captured, launches)

    def _begin_capture(self, begin: Function, *args: Any, **keywords: Any) -> None:
        self._thread.captured, self._thread.capture_start = None, now()
        begin(*args, **keywords)

    def _end_capture(self, end: Function, graph: Any) -> None:
        thread = self._thread
        work, start = thread.captured or Work(partial=True), thread.capture_start or now()
        thread.captured = thread.capture_start = None
        end(graph)
        self._torch_graphs[graph] = work
        self._journal.pause(Pause("recording", start, now(), program_line()))

    def _replay_torch(self, replay: Function, graph: Any) -> None:
        """One that holds nothing of ours is followed only as a part of a step."""
        arrived, journal = now(), self._journal
        if (work := self._torch_graphs.get(graph)) is None:
            work = self._torch_graphs[graph] = Work(partial=True)
            self.unseen_graphs = True
        device = next((x.memory.place for x in work.reads), journal.device)
        if device is None and work.nodes:
            device = gpu(sys.modules["torch"].cuda.current_device())
        if device is None or not (work.nodes or journal.has_update()):
            replay(graph)
            return
        with device.current():
            stream = TORCH.current_stream(device) if device.is_gpu else 0
            self._follow(Kind.GRAPH, work, device, stream, lambda: replay(graph), arrived)


def _kind_of(work: Work) -> Kind:
    if work.reads:
        return Kind.CALL
    return Kind.UPDATE if work.writes and len(work.nodes) == 1 else Kind.OTHER
