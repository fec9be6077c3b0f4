"""Kernel launches as values, for eager calls, recordings and other libraries' captures alike."""

import ctypes
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import Named, NamedUse, named_uses, plain
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import as_argument, bare, check_status, cu
from stepgraph.runtime.jit.template import Template, function_of


class Cost(NamedTuple):
    """The least that a launch must move through device memory, and its matrix arithmetic."""

    bytes: int
    flops: int = 0
    streams: bool = False  # it reads at the full rate, and may start to while others still run


class Launch:
    """One kernel launch, not yet enqueued. `arguments` come from `bind`.

    With `programmatic` (PDL), the kernel may start before the previous one on the stream has ended,
    and must itself wait for it (`griddepcontrol.wait`). `cost` may read the present plan from the
    device. `cpu_kernel` replaces the template's.
    """

    name: str | None = None  # of its node in a graph, in place of the kernel's
    # What a loop must know: the step's plan that the kernel fills, or that it follows.
    writes_plan: object = None
    reads_plan: object = None
    queries: tuple[int, ...] = ()  # with `reads_plan`: the axes of q before its heads
    # For PDL, of a kernel that writes no plan and releases the next only after its own wait: the
    # plan by which new tokens were stored in the KV cache just before it, or None if none were.
    chainable = False
    stored_by: object = None

    def __init__(
        self,
        template: Template,
        device: Device,
        grid: tuple[Any, ...],
        threads: int | tuple[int, ...],
        arguments: Any,
        *,
        cost: Callable[[], Cost] | None = None,
        programmatic: bool = False,
        cpu_kernel: Callable[["Launch"], None] | None = None,
    ) -> None:
        self.template, self.device, self.arguments = template, device, arguments
        self._axes = grid  # any of which may be named
        self.grid = tuple(map(plain, grid))
        self.block = threads if isinstance(threads, tuple) else (threads, 1, 1)
        self.arrays: list[Strided] = [*getattr(arguments, "arrays", {}).values()]
        self.cost = cost
        self.programmatic = programmatic and device.properties.programmatic_edges
        self._cpu_kernel = cpu_kernel
        if device.is_gpu:
            self.function = function_of(template, device)
            start, offsets = ctypes.addressof(arguments), template.offsets
            self._parameters = (ctypes.c_void_p * len(offsets))(*[start + at for at in offsets])
            self._address = ctypes.addressof(self._parameters)
            self._config, self._stream = self._configure(), 0
            call = self._config.getPtr(), self.function, self._address, 0
            self._call = tuple(map(as_argument, call))

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    def named_uses(self) -> list[NamedUse]:
        uses = [*named_uses(self.arguments)]
        for axis, size in enumerate(self._axes):
            if isinstance(size, Named) and size.convert is not None:
                uses.append(NamedUse(size, size.convert, functools.partial(self._resize, axis)))
        return uses

    @functools.cached_property
    def node_argument(self) -> Any:
        """`node_parameters` for `ExecutableGraph.patch`."""
        return as_argument(self.node_parameters.getPtr()) if self.device.is_gpu else None

    @functools.cached_property
    def node_parameters(self) -> Any:
        """The launch as a graph's kernel node takes it. It follows `arguments` and `grid`."""
        node = self._sized(cu.CUDA_KERNEL_NODE_PARAMS())
        node.func = self.function
        node.kernelParams = self._address
        return node

    def _sized(self, target: Any) -> Any:
        target.gridDimX, target.gridDimY, target.gridDimZ = (*self.grid, 1, 1)[:3]
        target.blockDimX, target.blockDimY, target.blockDimZ = self.block
        target.sharedMemBytes = self.template.shared_bytes
        return target

    def _configure(self) -> Any:
        config = self._sized(cu.CUlaunchConfig())
        if self.programmatic:
            edge = cu.CUlaunchAttribute()
            edge.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            edge.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [edge], 1
        return config

    def _resize(self, axis: int, size: int) -> None:
        if size == self.grid[axis]:
            return
        self.grid = (*self.grid[:axis], size, *self.grid[axis + 1 :])
        if self.device.is_gpu:
            self._sized(self._config)
            if "node_parameters" in self.__dict__:
                self._sized(self.node_parameters)

    def run(self, stream: int) -> None:
        """Enqueues on a GPU, whose context must be current; runs at once on the CPU."""
        if not self.device.is_gpu:
            with np.errstate(all="ignore"):  # as a GPU, say nothing of NaN and overflow
                if self._cpu_kernel is None:
                    self.template.cpu_kernel(self.arguments)
                else:
                    self._cpu_kernel(self)
            return
        if stream != self._stream:
            self._config.hStream = self._stream = stream
        if status := bare.launch_kernel(*self._call):
            check_status(status)
