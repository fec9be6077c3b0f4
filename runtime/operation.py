"""An operation: a checked call that prepares its launches, whoever is to enqueue them."""

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

from stepgraph.runtime.arrays.array import result_like
from stepgraph.runtime.arrays.dtypes import DType, HostArray
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.arrays.views import view
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.queue import Queue, library_of


class Constant:
    """An argument that is hashable and never changes, so the launch cache takes it as a number."""


class Context(Protocol):
    """What an operation may ask for while it prepares."""

    def result(self, like: Strided, shape: tuple[int, ...], dtype: DType) -> Strided:
        """A new array of the library of `like`, which the caller gets."""

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Strided:
        """Uninitialised memory for this call alone."""

    def upload(self, host: HostArray, name: str) -> Strided:
        """A snapshot of a host array."""

    def predecessor(self) -> Launch | None:
        """The launch that the first one will follow in a recording, if it follows nothing else."""


class Operation(Protocol):
    @property
    def arrays(self) -> Sequence[Any]:
        """The caller's. The first is on the device, and their library chooses the stream."""

    @property
    def results(self) -> Iterable[Strided | None]:
        """Those of them that were checked for overlap with the others."""

    def prepare(self, context: Context) -> Sequence[Launch]:
        """It enqueues nothing."""


class _QueueContext:
    def __init__(self, queue: Queue) -> None:
        self._queue, self.scratch, self.upload = queue, queue.scratch, queue.upload
        self.made: list[Any] = []

    def result(self, like: Strided, shape: tuple[int, ...], dtype: DType) -> Strided:
        self.made.append(result_like(like, shape, dtype, self._queue))
        return view(self.made[-1], "a result")

    def predecessor(self) -> Launch | None:
        queue = self._queue
        return None if queue.recorder is None else queue.recorder.predecessor(queue.stream)


def queue_for(operation: Operation, stream: object) -> Queue:
    arrays = operation.arrays
    return Queue(arrays[0].place, stream, library_of(arrays))


def enqueue(operation: Operation, queue: Queue) -> list[Any]:
    """Returns the results that the operation asked for, in its order."""
    context = _QueueContext(queue)
    queue.submit(*operation.prepare(context))
    return context.made


def with_made(given: Iterable[Any], made: list[Any]) -> tuple[Any, ...]:
    """The caller's results, with a new one in the place of each None, and then the others."""
    new = iter(made)
    return *[next(new) if each is None else each for each in given], *new
