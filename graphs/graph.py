"""`record` and `Graph`: work is captured from a stream once, and replayed with one call."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Self

from stepgraph.runtime.device import Device, get_device
from stepgraph.runtime.driver import check, cu
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.libraries import NATIVE, join_recording
from stepgraph.runtime.queue import Queue, active, library_of
from stepgraph.runtime.streams import Stream

# Recording streams are reused and never destroyed: PyTorch keeps memory and handles per stream.
_idle_streams: defaultdict[Device, list[Stream]] = defaultdict(list)


class Recording:
    """What a graph holds. While `record` is active, this is the thread's `Recorder`."""

    def __init__(self, device: Device, stream: int, chain_layers: bool) -> None:
        self.device = device
        self.stream = stream
        self.library = NATIVE
        self.launches: list[Launch] = []
        self.pools: list[object] = []
        self.refusal: str | None = "it is still being recorded"
        self._chain_layers = chain_layers
        self._by_node: dict[int, Launch] = {}

    def _last_nodes(self, stream: int) -> list[int]:
        return [int(node) for node in check(cu.cuStreamGetCaptureInfo(stream))[3]]

    def add(self, launch: Launch, stream: int) -> None:
        if self.device.is_gpu:
            launch.run(stream)
            self._by_node[self._last_nodes(stream)[0]] = launch
        self.launches.append(launch)
        self.library = library_of(launch.keep, self.library)

    def predecessor(self, stream: int) -> Launch | None:
        if not (self._chain_layers and self.device.properties.programmatic_edges):
            return None
        nodes = self._last_nodes(stream)
        return self._by_node.get(nodes[0]) if len(nodes) == 1 else None

    def invalidate(self, reason: str) -> None:
        self.refusal = reason

    def release(self) -> None:
        self.launches, self.pools, self._by_node = [], [], {}


class Graph:
    """A recorded step, made by `record`. It keeps alive all that it points to."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._executable: Any = None
        self._releases: list[Callable[[], object]] = []

    @property
    def device(self) -> str:
        return self._recording.device.name

    def _instantiate(self, handle: Any) -> None:
        device = self._recording.device
        self._releases.append(device.release_with(self, cu.cuGraphDestroy, handle))
        self._executable = check(cu.cuGraphInstantiate(handle, 0))
        self._releases.append(device.release_with(self, cu.cuGraphExecDestroy, self._executable))

    def replay(self, values: Mapping[str, Any] | None = None, *, stream: object = None) -> None:
        """Enqueues the recorded work. It allocates nothing and does not wait."""
        recording = self._recording
        if recording.refusal is not None:
            raise RuntimeError(f"the graph cannot be replayed: {recording.refusal}")
        if values:
            raise ValueError(f"values names {next(iter(values))!r}, which the graph does not have")
        with Queue(recording.device, stream, recording.library) as queue:
            if queue.capturing:
                raise RuntimeError("a graph cannot be replayed into a recording or capture")
            if recording.device.is_gpu:
                check(cu.cuGraphLaunch(self._executable, queue.stream))
            else:
                for launch in recording.launches:
                    launch.run(0)

    def close(self) -> None:
        """Frees the graph, and lets go of what it kept alive."""
        self._recording.invalidate("it is closed")
        for release in self._releases:
            release()
        self._recording.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@contextmanager
def _capturing(graph: Graph, recording: Recording) -> Iterator[None]:
    device, stream = recording.device, recording.stream
    with ExitStack() as libraries:
        recording.pools = join_recording(device, stream, libraries)
        with device.current():
            # Relaxed, so that a kernel may be loaded and memory allocated along the way.
            relaxed = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            check(cu.cuStreamBeginCapture(stream, relaxed))
        try:
            yield
        except BaseException:
            with device.current():
                status, handle = cu.cuStreamEndCapture(stream)
                if not status:
                    cu.cuGraphDestroy(handle)
            raise
        with device.outside_capture():
            graph._instantiate(check(cu.cuStreamEndCapture(stream)))


@contextmanager
def record(device: object = "cuda", *, chain_layers: bool = True) -> Iterator[Graph]:
    """Records the work of a `with` block as a `Graph`, and runs none of it.

    With `chain_layers`, an attention call that directly follows another starts to read its pages
    while that one is still merging.
    """
    place = get_device(device)
    if active.recorder is not None:
        raise RuntimeError("this thread is already recording")
    try:
        stream = _idle_streams[place].pop()
    except IndexError:
        stream = Stream(place)
    recording = Recording(place, stream.handle, chain_layers)
    graph, unfinished = Graph(recording), recording.refusal
    active.recorder = recording
    try:
        with ExitStack() as stack:
            if place.is_gpu:
                stack.enter_context(_capturing(graph, recording))
            yield graph
    except BaseException:
        graph.close()
        recording.invalidate("recording it failed")
        raise
    finally:
        active.recorder = None
        _idle_streams[place].append(stream)
    if recording.refusal is unfinished:
        recording.refusal = None
