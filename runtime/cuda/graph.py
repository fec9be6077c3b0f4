"""Reads and edits the driver's graphs. A node is known by its address, as an integer."""

import ctypes
from typing import Any, NamedTuple

from stepgraph.runtime.cuda.driver import CudaError, as_argument, bare, check, check_status, cu


class Dependency(NamedTuple):
    """An edge. `port` says when `source` lets `target` start: 0 at its end, else by PDL."""

    source: int
    target: int
    port: int = 0
    kind: int = 0

    @property
    def programmatic(self) -> bool:
        return bool(self.port or self.kind)


def between(source: int, target: int, programmatic: bool) -> Dependency:
    if not programmatic:
        return Dependency(source, target)
    kind = cu.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC
    return Dependency(source, target, cu.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC, int(kind))


# Relaxed, so that a kernel may be loaded and memory allocated on the way.
_CAPTURE_MODE = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def begin_capture(stream: int) -> None:
    check(cu.cuStreamBeginCapture(stream, _CAPTURE_MODE))


def begin_empty_capture(stream: int) -> None:
    """Its graph has one empty node, as PyTorch warns of a graph with none."""
    graph = check(cu.cuGraphCreate(0))
    nodes = [cu.CUgraphNode(add_empty(graph))]
    check(cu.cuStreamBeginCaptureToGraph(stream, graph, nodes, None, 1, _CAPTURE_MODE))


def end_capture(stream: int) -> Any:
    return check(cu.cuStreamEndCapture(stream))


def predecessors_of(node: int) -> list[int]:
    count = check(cu.cuGraphNodeGetDependencies(node, 0))[2]
    found = check(cu.cuGraphNodeGetDependencies(node, count))[0] if count else []
    return [int(each) for each in found]


def node_count(graph: Any) -> int:
    """The driver walks the whole graph for this."""
    return int(check(cu.cuGraphGetNodes(graph, 0))[1])


def last_nodes(stream: int) -> list[int]:
    """Those that the next node on a capturing stream will follow."""
    return [int(node) for node in check(cu.cuStreamGetCaptureInfo(stream))[3]]


def nodes_of(graph: Any) -> list[int]:
    count = node_count(graph)
    return [int(node) for node in check(cu.cuGraphGetNodes(graph, count))[0]] if count else []


def dependencies_of(graph: Any) -> list[Dependency]:
    count = ctypes.c_size_t()

    def fetch(*arrays: Any) -> None:
        check_status(bare.get_edges(as_argument(graph), *arrays, ctypes.byref(count)))

    fetch(None, None, None)
    if not count.value:
        return []
    sources, targets = ((ctypes.c_uint64 * count.value)() for _ in range(2))
    data = (ctypes.c_uint8 * 8 * count.value)()  # from_port, to_port, type, and five reserved
    fetch(sources, targets, data)
    return [
        Dependency(a, b, each[0], each[2])
        for a, b, each in zip(sources, targets, data, strict=True)
    ]


def _edge_arguments(edge: Dependency) -> tuple[Any, ...]:
    data = cu.CUgraphEdgeData()
    data.from_port, data.type = edge.port, edge.kind
    return [cu.CUgraphNode(edge.source)], [cu.CUgraphNode(edge.target)], [data], 1


def add_dependency(graph: Any, edge: Dependency) -> None:
    check(cu.cuGraphAddDependencies(graph, *_edge_arguments(edge)))


def make_ordinary(graph: Any, edge: Dependency) -> None:
    check(cu.cuGraphRemoveDependencies(graph, *_edge_arguments(edge)))
    add_dependency(graph, Dependency(edge.source, edge.target))


def replace_node(graph: Any, old: int, new: int) -> None:
    """Gives `new` the edges of `old`, which must be ordinary ones, and destroys that."""
    count = check(cu.cuGraphNodeGetDependentNodes(old, 0))[2]
    for target in check(cu.cuGraphNodeGetDependentNodes(old, count))[0] if count else []:
        add_dependency(graph, Dependency(new, int(target)))
    for source in predecessors_of(old):
        add_dependency(graph, Dependency(source, new))
    check(cu.cuGraphDestroyNode(old))


def kind_of(node: int) -> str:
    """The driver's word for it: "kernel", "memcpy", "memset", "host", "event_record" and so on."""
    name: str = check(cu.cuGraphNodeGetType(node)).name
    return name.removeprefix("CU_GRAPH_NODE_TYPE_").lower()


def demangled(symbol: bytes) -> str:
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return symbol.decode()
    demangle.restype = ctypes.c_void_p
    # It would read a C name such as "f" as a type.
    text = symbol.startswith(b"_Z") and demangle(symbol, None, None, None)
    if not text:
        return symbol.decode()
    name = ctypes.string_at(text).decode()
    ctypes.CDLL(None).free(ctypes.c_void_p(text))
    return name


def kernel_of(node: int) -> tuple[str, tuple[int, ...], tuple[int, ...]]:
    """The C++ name, grid and block of a kernel node."""
    found = check(cu.cuGraphKernelNodeGetParams(node))
    status, symbol = cu.cuFuncGetName(found.func) if int(found.func) else (True, b"")
    if status and int(found.kern):
        status, symbol = cu.cuKernelGetName(found.kern)
    grid = found.gridDimX, found.gridDimY, found.gridDimZ
    block = found.blockDimX, found.blockDimY, found.blockDimZ
    return "kernel" if status else demangled(symbol), grid, block


def add_kernel(graph: Any, parameters: Any) -> int:
    return int(check(cu.cuGraphAddKernelNode(graph, None, 0, parameters)))


def add_empty(graph: Any) -> int:
    return int(check(cu.cuGraphAddEmptyNode(graph, None, 0)))


def add_copy(graph: Any, node: int, context: Any) -> int:
    """Adds a node like one of another graph, with no edges."""
    match kind := kind_of(node):
        case "kernel":
            copy = add_kernel(graph, check(cu.cuGraphKernelNodeGetParams(node)))
            check(cu.cuGraphKernelNodeCopyAttributes(copy, node))  # clusters, for one
            return copy
        case "memcpy":
            parameters = check(cu.cuGraphMemcpyNodeGetParams(node))
            return int(check(cu.cuGraphAddMemcpyNode(graph, None, 0, parameters, context)))
        case "memset":
            parameters = check(cu.cuGraphMemsetNodeGetParams(node))
            return int(check(cu.cuGraphAddMemsetNode(graph, None, 0, parameters, context)))
        case "graph":
            child = check(cu.cuGraphChildGraphNodeGetGraph(node))
            return int(check(cu.cuGraphAddChildGraphNode(graph, None, 0, child)))
        case "empty":
            return add_empty(graph)
    raise CudaError(f"it is a node of kind {kind}")


def add_while(graph: Any, condition: Any, context: Any) -> tuple[int, Any]:
    """A WHILE node with no edges, and its empty body."""
    parameters = cu.CUgraphNodeParams()
    parameters.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
    parameters.conditional.handle = condition
    parameters.conditional.type = cu.CUgraphConditionalNodeType.CU_GRAPH_COND_TYPE_WHILE
    parameters.conditional.size = 1
    parameters.conditional.ctx = context
    node = check(cu.cuGraphAddNode(graph, None, None, 0, parameters))
    return int(node), cu.CUgraph(int(parameters.conditional.phGraph_out[0]))
