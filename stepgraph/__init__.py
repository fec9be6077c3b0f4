"""A graph-captured paged-attention decode runtime. Importing it does not touch the GPU."""

from stepgraph.graphs.arguments import named
from stepgraph.graphs.attention import DecodeAttention, StepError, workspace_size
from stepgraph.graphs.decode import decode
from stepgraph.graphs.graph import Graph, call, record, scope
from stepgraph.graphs.kernel import Kernel
from stepgraph.graphs.nodes import Edge, Node
from stepgraph.graphs.page_pool import OutOfPages, PagePool
from stepgraph.graphs.slots import append, copy_slots
from stepgraph.graphs.states import apply_sinks, merge_states
from stepgraph.runtime.array import Array, asarray, empty, zeros
from stepgraph.runtime.device import gpu_count, synchronize
from stepgraph.runtime.driver import CudaError
from stepgraph.runtime.streams import Stream
from stepgraph.runtime.toolchain import CompileError

__version__ = "0.1.0"

__all__ = [
    "Array",
    "CompileError",
    "CudaError",
    "DecodeAttention",
    "Edge",
    "Graph",
    "Kernel",
    "Node",
    "OutOfPages",
    "PagePool",
    "StepError",
    "Stream",
    "append",
    "apply_sinks",
    "asarray",
    "call",
    "copy_slots",
    "decode",
    "empty",
    "gpu_count",
    "merge_states",
    "named",
    "record",
    "scope",
    "synchronize",
    "workspace_size",
    "zeros",
]
