"""A graph's nodes: as a recording holds them, as its user sees them, and as Graphviz text."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from typing import Any

from stepgraph.runtime.cuda import graph as cuda_graph
from stepgraph.runtime.cuda.driver import as_argument
from stepgraph.runtime.cuda.executable import ExecutableGraph
from stepgraph.runtime.cuda.graph import Dependency
from stepgraph.runtime.launch import Launch


@dataclass(eq=False)
class RecordedNode:
    """Our launch, a Python function on the CPU, or, with neither, another library's node."""

    key: int  # the address of the driver's node; on the CPU, a count
    scopes: tuple[str, ...]
    switches: tuple[str, ...]  # the optional ones among `scopes`
    launch: Launch | None = None
    function: Callable[[], object] | None = None
    enabled: bool = True
    is_memset: bool = False  # another library's, which `launch` replaces

    @functools.cached_property
    def handles(self) -> tuple[Any, Any]:
        """The arguments of `Executable.patch`, which follow the launch's arguments and grid."""
        return as_argument(self.key), self.launch and self.launch.node_argument

    def run_on_cpu(self) -> None:
        if self.enabled and self.launch is not None:
            self.launch.run(0)
        elif self.enabled and self.function is not None:
            self.function()


class Interpreter:
    """The CPU device's executable. It reads the nodes as they are, so there is nothing to patch."""

    argument = None

    def __init__(self, nodes: Iterable[RecordedNode]) -> None:
        self._nodes = nodes

    def patch(self, node: Any, parameters: Any) -> None: ...

    def enable(self, node: Any, enabled: bool) -> None: ...

    def launch(self, stream: int) -> None:
        for node in self._nodes:
            node.run_on_cpu()


Executable = ExecutableGraph | Interpreter


@dataclass(frozen=True)
class Edge:
    """Its node follows the one called `source`. If `programmatic`, the two may overlap."""

    source: str
    programmatic: bool


@dataclass(frozen=True)
class Node:
    """One node of a graph, as it is now. Only kernels have a `kernel`, `grid` and `block`."""

    name: str  # unique: its scopes and its kernel's short name, as in "layer0/split"
    kind: str  # "kernel", "memcpy", "memset", "host", ..., or "call" on the CPU
    kernel: str | None
    grid: tuple[int, ...] | None
    block: tuple[int, ...] | None
    edges: tuple[Edge, ...]  # those that lead to it
    enabled: bool
    _recorded: RecordedNode = field(repr=False, compare=False)


@functools.lru_cache(maxsize=4096)
def short_name(kernel: str) -> str:
    """From "void ns::name<T>(int)", "name"."""
    text, changes = kernel, 1
    while changes:
        text, changes = re.subn(r"<[^<>]*>|\([^()]*\)", "", text)
    words = re.findall(r"\w+", text)
    return words[-1] if words else kernel


def _in_order(incoming: Mapping[int, list[Dependency]]) -> Iterator[int]:
    """Each key after all that it follows, and otherwise as given."""
    place = {key: index for index, key in enumerate(incoming)}
    sorter = TopologicalSorter({key: [x.source for x in edges] for key, edges in incoming.items()})
    sorter.prepare()
    ready: list[int] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=place.__getitem__)
        yield ready[0]
        sorter.done(ready.pop(0))


def _work(
    node: RecordedNode,
) -> tuple[str, str | None, tuple[int, ...] | None, tuple[int, ...] | None]:
    if node.is_memset:
        return "memset", None, None, None
    if (launch := node.launch) is not None:
        return "kernel", launch.template.name, (*launch.grid, 1, 1)[:3], launch.block
    if node.function is not None:
        return "call", None, None, None
    kind = cuda_graph.kind_of(node.key)
    if kind != "kernel":
        return kind, None, None, None
    return kind, *cuda_graph.kernel_of(node.key)


def describe(recorded: Mapping[int, RecordedNode], edges: list[Dependency]) -> tuple[Node, ...]:
    incoming: dict[int, list[Dependency]] = {key: [] for key in recorded}
    for edge in edges:
        incoming[edge.target].append(edge)
    nodes: dict[int, Node] = {}
    seen: Counter[str] = Counter()
    for key in _in_order(incoming):
        node = recorded[key]
        kind, kernel, grid, block = _work(node)
        given = node.launch.name if node.launch else None
        name = "/".join((*node.scopes, given or short_name(kernel or kind)))
        seen[name] += 1
        name += f"#{seen[name]}" if seen[name] > 1 else ""
        inward = tuple(Edge(nodes[edge.source].name, edge.programmatic) for edge in incoming[key])
        nodes[key] = Node(name, kind, kernel, grid, block, inward, node.enabled, node)
    return tuple(nodes.values())


def to_dot(nodes: Sequence[Node]) -> str:
    number = {node.name: index for index, node in enumerate(nodes)}
    lines = ["digraph step {", "  node [shape=box];"]
    for index, node in enumerate(nodes):
        text = node.name + (f"\ngrid {node.grid}, block {node.block}" if node.grid else "")
        label = re.sub(r'["\\]', r"\\\g<0>", text).replace("\n", r"\n").replace("&", "&amp;")
        lines.append(f'  n{index} [label="{label}"{"" if node.enabled else ", style=dotted"}];')
        for edge in node.edges:
            style = " [style=dashed]" if edge.programmatic else ""
            lines.append(f"  n{number[edge.source]} -> n{index}{style};")
    return "\n".join([*lines, "}", ""])
