"""A graph-captured paged-attention decode runtime. Importing it does not touch the GPU."""

import importlib
import typing

from stepgraph.engine.model import Model
from stepgraph.engine.request import Request
from stepgraph.graphs.attention.backward import dense_attention_backward, prefill_backward
from stepgraph.graphs.attention.decode import DecodeAttention, decode, workspace_size
from stepgraph.graphs.attention.mixed import Attention
from stepgraph.graphs.attention.page_lists import PageLists
from stepgraph.graphs.attention.planned import StepError
from stepgraph.graphs.attention.prefill import PrefillAttention, dense_attention, prefill
from stepgraph.graphs.attention.sparse import sparse_attention
from stepgraph.graphs.cache.allocator import OutOfPages
from stepgraph.graphs.cache.batch import Batch
from stepgraph.graphs.cache.page_pool import PagePool
from stepgraph.graphs.cache.slots import append, copy_slots
from stepgraph.graphs.capture.graph import Graph, call, record, scope
from stepgraph.graphs.capture.named import named
from stepgraph.graphs.capture.nodes import Edge, Node
from stepgraph.graphs.capture.user_kernel import Kernel
from stepgraph.graphs.loop.loop import Loop
from stepgraph.graphs.ops.merge_states import apply_sinks, merge_states
from stepgraph.graphs.ops.rope import rope, rope_backward
from stepgraph.kernels.common.user_score import Score
from stepgraph.runtime.arrays.array import Array, asarray, empty, zeros
from stepgraph.runtime.cuda.device import gpu_count
from stepgraph.runtime.cuda.driver import CudaError
from stepgraph.runtime.cuda.memory import synchronize
from stepgraph.runtime.cuda.streams import Stream
from stepgraph.runtime.jit.toolchain import CompileError

if typing.TYPE_CHECKING:
    from stepgraph.tools.profiling.follow.follower import Follower, follow
    from stepgraph.tools.profiling.follow.result import LoopProfile
    from stepgraph.tools.profiling.profiler import profile
    from stepgraph.tools.profiling.result import Profile
else:

    def __getattr__(name):
        """The profiler is imported on first use, to keep importing stepgraph quick."""
        module = {
            "profile": "profiler",
            "Profile": "result",
            "follow": "follow.follower",
            "Follower": "follow.follower",
            "LoopProfile": "follow.result",
        }.get(name)
        if module is None:
            raise AttributeError(f"module 'stepgraph' has no attribute {name!r}")
        return getattr(importlib.import_module(f"stepgraph.tools.profiling.{module}"), name)

    def __dir__():
        return [*__all__, "__version__"]


__version__ = "0.1.0"

asarray.__module__ = __name__  # a pickled Array names it, so it must not move with the source

__all__ = [
    "Array",
    "Attention",
    "Batch",
    "CompileError",
    "CudaError",
    "DecodeAttention",
    "Edge",
    "Follower",
    "Graph",
    "Kernel",
    "Loop",
    "LoopProfile",
    "Model",
    "Node",
    "OutOfPages",
    "PageLists",
    "PagePool",
    "PrefillAttention",
    "Profile",
    "Request",
    "Score",
    "StepError",
    "Stream",
    "append",
    "apply_sinks",
    "asarray",
    "call",
    "copy_slots",
    "decode",
    "dense_attention",
    "dense_attention_backward",
    "empty",
    "follow",
    "gpu_count",
    "merge_states",
    "named",
    "prefill",
    "prefill_backward",
    "profile",
    "record",
    "rope",
    "rope_backward",
    "scope",
    "sparse_attention",
    "synchronize",
    "workspace_size",
    "zeros",
]
