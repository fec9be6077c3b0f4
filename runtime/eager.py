"""The launch cache: eager calls on PyTorch tensors, without checking and packing each time.

Checks and launches depend on a tensor only through its signature: dtype, shape, strides, device,
sign, alignment, and which others start at its address. So they are made once for each combination
of signatures and numbers, and a call only writes its addresses to the fields that the launches
bind. Nothing is remembered of any one tensor, so there is nothing to go stale or to keep alive.
Only whether a result overlaps another argument depends on addresses, and each call looks at that.

Reading the signatures in Python would take longer than the launches. The guard and the allocator
here are those of `torch.compile`, which are private. If a PyTorch lacks them, nothing is cached.
"""

import functools
import itertools
import math
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

from stepgraph.runtime.arrays.dtypes import DType, HostArray
from stepgraph.runtime.arrays.libraries import TORCH
from stepgraph.runtime.arrays.strided import Strided, bounds, dense_strides
from stepgraph.runtime.arrays.views import is_tensor, view
from stepgraph.runtime.bindings import Named, bindings_of, named_of
from stepgraph.runtime.cuda import graph as cuda_graph
from stepgraph.runtime.cuda.device import CPU, Device, gpu
from stepgraph.runtime.cuda.driver import as_argument, check, cu
from stepgraph.runtime.cuda.executable import ExecutableGraph
from stepgraph.runtime.cuda.streams import Timeline, is_capturing
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.lifetime import Footprint
from stepgraph.runtime.operation import Constant, Operation, enqueue, queue_for
from stepgraph.runtime.queue import active, direct_stream

_MAX_KEYS = 4096  # combinations of numbers and the first tensor's shape
_MAX_SIGNATURES = 128  # for each of those
_ALIGNMENT = 16  # the most that a kernel asks of an argument
_CONSTANTS = float, int, bool, str
_is_nested = operator.attrgetter("is_nested")

Check = Callable[..., Operation]  # of a call's arguments. It raises if they will not do
_Picker = Callable[[tuple[Any, ...]], Any]


@functools.cache
def _compilers_helpers() -> Any:
    helpers = getattr(getattr(sys.modules["torch"]._C, "_dynamo", None), "guards", None)
    needed = "TensorGuards", "_empty_strided_cpu", "_empty_strided_cuda"
    return helpers if all(hasattr(helpers, name) for name in needed) else None


@functools.lru_cache(maxsize=1024)
def _pickers(*kinds: type) -> tuple[_Picker, _Picker, Any] | None:
    """What picks the tensors and the constants from arguments of these types, if that is all."""
    torch = sys.modules["torch"]
    tensors = [i for i, kind in enumerate(kinds) if kind in (torch.Tensor, torch.nn.Parameter)]
    constants = [i for i, x in enumerate(kinds) if x in _CONSTANTS or issubclass(x, Constant)]
    plain = len(tensors) + len(constants) + kinds.count(type(None)) == len(kinds)
    if not plain or len(tensors) < 2 or _compilers_helpers() is None:
        return None
    pick_constants = operator.itemgetter(*constants) if constants else len
    return operator.itemgetter(*tensors), pick_constants, torch.Tensor.data_ptr


class _HostArgument(Exception):
    """Its values are checked and uploaded by each call, so the call cannot be cached."""


class _Placeholders:
    """A `Context` in which each tensor, given or new, is a named array that holds no memory."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._alive: list[Any] = []  # so that no two share an address while they are checked
        self.index: dict[Named | None, int] = {}
        self.arrays: list[Strided] = []
        self.allocators: list[tuple[Callable[[], Any], bool]] = []  # each, and if it is a result

    def check(self, check: Check, values: tuple[Any, ...]) -> Operation:
        return check(*[self._add(each) if is_tensor(each) else each for each in values])

    def _add(self, tensor: Any) -> Strided:
        (found := view(tensor, "a tensor")).owner = None
        (array := Strided.of(found)).owner = named = Named("", found)
        self.index[named] = len(self.arrays)
        self.arrays.append(array)
        return array

    def _new(self, shape: tuple[int, ...], dtype: DType, is_result: bool) -> Strided:
        torch, helpers = sys.modules["torch"], _compilers_helpers()
        empty = helpers._empty_strided_cuda if self._device.is_gpu else helpers._empty_strided_cpu
        signature = shape, dense_strides(shape, 1), getattr(torch, dtype.name)
        self.allocators.append((functools.partial(empty, *signature), is_result))
        self._alive.append(empty(*signature))
        return self._add(self._alive[-1])

    def result(self, like: Strided, shape: tuple[int, ...], dtype: DType) -> Strided:
        return self._new(shape, dtype, True)

    def scratch(self, shape: tuple[int, ...], dtype: DType) -> Strided:
        return self._new(shape, dtype, False)

    def upload(self, host: HostArray, name: str) -> Strided:
        raise _HostArgument

    def predecessor(self) -> None: ...


class _Prepared:
    """The launches for one combination of signatures, or none if the call cannot be cached."""

    def __init__(self, tensors: Any, context: _Placeholders, operation: Operation) -> None:
        self.fits = (
            _compilers_helpers()
            .TensorGuards(
                *tensors,
                dynamic_dims_sizes=[list(each.shape) for each in tensors],
                dynamic_dims_strides=[list(each.stride()) for each in tensors],
            )
            .check
        )
        # A tensor has no negative stride, so it starts at its lowest address.
        spans = [bounds(each)[1] - each.pointer for each in context.arrays]
        results = [context.index[named_of(x)] for x in operation.results if x is not None]
        # A result, another argument, and the distances between which their address ranges meet.
        self.neighbours = [
            (i, j, -span, spans[i]) for i in results for j, span in enumerate(spans) if i != j
        ]
        self.allowed: set[tuple[int, int, int]] = set()  # such distances that passed the checks
        try:
            self.launches = operation.prepare(context)
        except _HostArgument:
            self.launches = ()
        self.allocators = context.allocators
        # Each is a launch's arguments as words, one of those, and the address that it follows.
        self.fields: list[tuple[memoryview, int, int, int]] = []
        for arguments in (launch.arguments for launch in self.launches):
            words = memoryview(arguments).cast("B").cast("Q")
            for offset, _, source in bindings_of(arguments, type(arguments)):
                if (index := context.index.get(named_of(source))) is not None:
                    distance = words[offset // 8] - context.arrays[index].pointer
                    self.fields.append((words, offset // 8, index, distance))
        self.graph: ExecutableGraph | None = None
        self.patches: list[tuple[Any, Any]] = []

    def enqueue(self, stream: int) -> None:
        if self.graph is None:
            for launch in self.launches:
                launch.run(stream)
        else:
            self.graph.launch(stream, self.patches)


class _Chain:
    """A graph of kernels in a row. Patching and launching it is quicker than launching them."""

    def __init__(self, launches: Sequence[Launch]) -> None:
        device = launches[0].device
        graph = check(cu.cuGraphCreate(0))
        device.release_with(self, cu.cuGraphDestroy, graph)
        nodes = [cuda_graph.add_kernel(graph, each.node_parameters) for each in launches]
        for ends, launch in zip(itertools.pairwise(nodes), launches[1:], strict=True):
            cuda_graph.add_dependency(graph, cuda_graph.between(*ends, launch.programmatic))
        self.executable = ExecutableGraph(graph, device)
        self.nodes = [as_argument(node) for node in nodes]


class LaunchCache:
    """The prepared calls of one operation, for one thread at a time.

    An attention object gives the memory that it `owns`. Its calls go to one stream at a time, which
    must not be capturing, so they can share one executable graph.
    """

    def __init__(self, device: Device, owns: Sequence[Strided] = ()) -> None:
        self._device, self._as_graph = device, bool(owns) and device.is_gpu
        self._footprint = Footprint(device, [None, *owns])
        self._timeline: Timeline | None = None  # of the last call
        self._chains: dict[tuple[Template, ...], _Chain] = {}
        self._prepared: dict[tuple[Any, ...], list[_Prepared]] = {}  # the last used first
        self._latest: dict[Any, _Prepared] = {}  # spares a repeated call the look at a shape
        self._kinds: list[type] = []  # of the last call's arguments
        self._pickers: tuple[_Picker, _Picker, Any] | None = None

    def run(self, check: Check, values: tuple[Any, ...], stream: int) -> list[Any] | None:
        """Enqueues the call, and returns the results that it asked for.

        It only returns None if an argument is bad, or is not a plain tensor, a Python constant or
        None. The device's context must be current.
        """
        if (kinds := [*map(type, values)]) != self._kinds:
            self._kinds, self._pickers = kinds, _pickers(*kinds)
        if (pickers := self._pickers) is None:
            return None
        pick_tensors, pick_constants, address_of = pickers
        tensors = pick_tensors(values)
        if any(map(_is_nested, tensors)):  # a guard would abort the process
            return None
        try:
            pointers = [*map(address_of, tensors)]
        except RuntimeError:  # it has no plain memory
            return None
        aligned = math.gcd(_ALIGNMENT, *pointers) == _ALIGNMENT
        key = (
            pick_tensors,
            pick_constants(values),
            aligned or (*(p % _ALIGNMENT for p in pointers),),
            len({*pointers}) == len(pointers) or (*map(pointers.index, pointers),),
        )
        try:
            if (prepared := self._latest.get(key)) is None or not prepared.fits(*tensors):
                if len({*map(id, tensors)}) < len(tensors):  # a guard refuses one tensor twice
                    tensors = [each.detach() for each in tensors]
                prepared = self._find(key, tensors, check, values)
            for i, j, least, most in prepared.neighbours:
                if (
                    least < (gap := pointers[j] - pointers[i]) < most
                    and (i, j, gap) not in prepared.allowed
                ):
                    # They may be interleaved, or rightly the same. The checks decide.
                    _Placeholders(self._device).check(check, values)
                    if len(prepared.allowed) >= _MAX_SIGNATURES:
                        prepared.allowed.clear()
                    prepared.allowed.add((i, j, gap))
        except (TypeError, ValueError):  # the general path names the argument
            return None
        if not prepared.launches:
            return None
        made: list[Any] = []
        scratch: list[Any] = []
        for allocate, is_result in prepared.allocators:
            (made if is_result else scratch).append(new := allocate())
            pointers.append(address_of(new))
        for words, word, index, distance in prepared.fields:
            words[word] = pointers[index] + distance
        if (timeline := self._timeline) is None or timeline.handle != stream or timeline.ended:
            timeline = self._timeline = self._footprint.on(stream)
        prepared.enqueue(stream)
        if timeline.eager and (prepared.graph or not is_capturing(stream)):
            timeline.mark()
        return made

    def _find(self, key: tuple[Any, ...], tensors: Any, *call: Any) -> _Prepared:
        known = self._prepared.get(shaped := (key, tensors[0].shape), [])
        found = next((each for each in known if each.fits(*tensors)), None)
        if found is None:
            context = _Placeholders(self._device)
            found = _Prepared(tensors, context, context.check(*call))
            if self._as_graph and len(found.launches) > 1:
                kernels = tuple(each.template for each in found.launches)
                if (chain := self._chains.get(kernels)) is None:
                    chain = self._chains[kernels] = _Chain(found.launches)
                parameters = [each.node_argument for each in found.launches]
                found.graph = chain.executable
                found.patches = list(zip(chain.nodes, parameters, strict=True))
        others = (each for each in known if each is not found)
        self._latest[key] = found
        self._prepared[shaped] = [found, *others][:_MAX_SIGNATURES]
        if len(self._prepared) > _MAX_KEYS:
            del self._prepared[oldest := next(iter(self._prepared))]
            self._latest.pop(oldest[0], None)
        return found


class _Caches(threading.local):
    def __init__(self) -> None:
        self.of = functools.cache(lambda check, device: LaunchCache(device))


_caches = _Caches()


def run_function(
    check: Check,
    values: tuple[Any, ...],
    stream: object,
    *,
    in_torch_capture: bool = False,
) -> list[Any]:
    """Runs an operation that has no object. Returns the results that it asked for.

    A cached call takes its scratch memory from PyTorch, so it can join only PyTorch's own captures,
    and only if the caller knows that a capture would be one.
    """
    if stream is None and is_tensor(first := values[0]) and active.recorder is None:
        device = gpu(first.get_device()) if first.is_cuda else CPU
        with device.current():
            handle = direct_stream(device, None, TORCH)
            if handle is None and in_torch_capture:
                handle = TORCH.current_stream(device)
            cache = _caches.of(check, device)
            made = None if handle is None else cache.run(check, values, handle)
        if made is not None:
            return made
    operation = check(*values)
    with queue_for(operation, stream) as queue:
        return enqueue(operation, queue)
