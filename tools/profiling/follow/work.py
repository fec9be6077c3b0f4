"""What a graph or an eager call holds: its nodes, their costs, and the plans that they follow."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from stepgraph.graphs.capture.nodes import RecordedNode, describe, short_name
from stepgraph.graphs.capture.recording import Recording
from stepgraph.kernels.attention.step import PlanState, snapshot_of
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.launch import Cost, Launch
from stepgraph.tools.profiling.clocks import does_work


class NoSnapshot(Exception):
    """A cost asked for a plan of which there is no copy."""


@contextmanager
def reading(snapshots: Callable[[PlanState], Strided | None]) -> Iterator[None]:
    """In the block, costs read those copies, and never wait for the device."""

    def found(state: PlanState) -> Strided:
        if (copy := snapshots(state)) is None:
            raise NoSnapshot(state)
        return copy

    token = snapshot_of.set(found)
    try:
        yield
    finally:
        snapshot_of.reset(token)


class WorkNode(NamedTuple):
    name: str
    kernel: str  # its short name, or the kind of a node that is not one
    cost: Cost | Callable[[], Cost] | None  # a function if it depends on the step's plan
    planned: bool = False  # it makes or follows a plan, so it does nothing for padding


@dataclass(eq=False)
class Work:
    nodes: list[WorkNode] = field(default_factory=list)
    reads: dict[PlanState, tuple[int, ...]] = field(default_factory=dict)  # `Launch.queries`
    writes: set[PlanState] = field(default_factory=set)
    layers: Counter[PlanState] = field(default_factory=Counter)
    partial: bool = False  # it is another library's graph, with nodes that are not listed


# A graph's optional nodes, and its work for each way in which they have been switched.
_Variants = tuple[list[RecordedNode], dict[tuple[bool, ...], Work]]


class Catalogue:
    """Describes launches, and keeps few of them.

    A cost holds its layer's arrays, whose memory PyTorch could then not reuse. Layers that follow
    one plan cost the same, so the first one's cost stands for all.
    """

    def __init__(self) -> None:
        self._costs: dict[tuple[object, ...], Callable[[], Cost]] = {}
        self._graphs: weakref.WeakKeyDictionary[Recording, _Variants] = weakref.WeakKeyDictionary()

    def add_call(self, work: Work, launches: Iterable[Launch]) -> Work:
        """A call that makes its own plan does so in scratch memory, which cannot be read later."""
        launches = list(launches)
        scratch = {x.writes_plan for x in launches} & {x.reads_plan for x in launches}
        for launch in launches:
            self._add(work, launch.template.name, launch, scratch)
        return work

    def of_recording(self, recording: Recording) -> Work:
        """As it is switched now."""
        if (variants := self._graphs.get(recording)) is None:
            optional = [node for node in recording.nodes.values() if node.switches]
            variants = self._graphs[recording] = optional, {}
        optional, known = variants
        switches = tuple([node.enabled for node in optional])
        if (work := known.get(switches)) is None:
            work = known[switches] = Work()
            for node in filter(does_work, describe(recording.nodes, recording.dependencies())):
                if (launch := node._recorded.launch) is not None:
                    self._add(work, node.name, launch, set())
                else:
                    kernel = short_name(node.kernel or node.kind)
                    work.nodes.append(WorkNode(node.name, kernel, None))
        return work

    def _add(self, work: Work, name: str, launch: Launch, scratch: set[object]) -> None:
        read, written = launch.reads_plan, launch.writes_plan
        if isinstance(read, PlanState) and read not in scratch:
            work.reads[read] = launch.queries
            work.layers[read] += 1
        if isinstance(written, PlanState) and written not in scratch:
            work.writes.add(written)
        cost: Cost | Callable[[], Cost] | None = None
        planned = bool(read or written)
        if launch.cost is not None and not written:
            try:
                with reading(lambda state: None):
                    cost = launch.cost()
            except NoSnapshot as error:
                planned, state = True, error.args[0]
                if state in work.reads:
                    key = state, launch.template, len(work.reads[state])
                    cost = self._costs.setdefault(key, launch.cost)
        work.nodes.append(WorkNode(name, short_name(launch.template.name), cost, planned))
