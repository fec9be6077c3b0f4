"""Eager calls on PyTorch tensors, without checking and packing the same arguments each time.

Checks and launches depend on a tensor only through its form: dtype, shape, strides, device, sign
and alignment. So they are made once for each combination of forms and numbers, from stand-ins that
have those forms and made-up addresses. A call then writes its addresses where those turned up.
Nothing is remembered of any one tensor, so there is nothing to go stale or to keep alive.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any

from stepgraph.runtime.device import Device
from stepgraph.runtime.dtypes import DType
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.named import pointer_fields
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.views import view

_MOST_FORMS = 512
_ALIGNMENT = 16  # the most that a kernel asks of an argument. No stand-in seems to have more
_NUMBER_BIT = 58  # a stand-in's number starts at this bit of its address, above all real ones
_CONSTANTS = frozenset((float, int, bool, str))

Allocate = Callable[[tuple[int, ...], DType], Strided]
# From the arguments by name, and a way to ask for new arrays. It checks, and enqueues nothing.
Prepare = Callable[[dict[str, Any], Allocate], Sequence[Launch]]


class _Prepared:
    def __init__(self, arguments: dict[str, Any], device: Device, prepare: Prepare) -> None:
        torch = sys.modules["torch"]
        starts: list[int] = []
        self.allocations: list[tuple[tuple[int, ...], Any]] = []

        def address(misalignment: int) -> int:
            starts.append((len(starts) + 1 << _NUMBER_BIT) + _ALIGNMENT + misalignment)
            return starts[-1]

        def allocate(shape: tuple[int, ...], dtype: DType) -> Strided:
            self.allocations.append((shape, getattr(torch, dtype.name)))
            return Strided.dense(device, address(0), shape, dtype, None)

        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                arguments[name] = stand_in = view(value, name)
                stand_in.pointer, stand_in.owner = address(stand_in.pointer % _ALIGNMENT), None
        self.launches = prepare(arguments, allocate)
        self.places = [
            (struct, field, number - 1, getattr(struct, field) - starts[number - 1])
            for launch in self.launches
            for struct, field in pointer_fields(launch.arguments)
            if (number := (getattr(struct, field) or 0) >> _NUMBER_BIT)
        ]


class Shortcuts:
    """The prepared forms of one call, whose first argument is a tensor. One thread at a time."""

    def __init__(self) -> None:
        self._prepared: dict[tuple[Any, ...], _Prepared] = {}

    def run(
        self,
        names: tuple[str, ...],
        values: tuple[Any, ...],
        device: Device,
        stream: int,
        prepare: Prepare,
    ) -> list[Any] | None:
        """Enqueues the call, and returns the tensors that `prepare` asked for, in its order.

        With any argument but a plain tensor, a Python constant or None, it only returns None.
        """
        torch = sys.modules["torch"]
        tensor, parameter = torch.Tensor, torch.nn.Parameter
        forms: list[Any] = [names]
        pointers = []
        try:
            for x in values:
                if x is None:
                    forms.append(None)
                elif (kind := type(x)) is tensor or kind is parameter:
                    pointers.append(pointer := x.data_ptr())
                    misalignment = pointer % _ALIGNMENT
                    forms.append((x.dtype, x.shape, x.stride(), x.device, x.is_neg(), misalignment))
                elif kind in _CONSTANTS:
                    forms.append((kind, x))
                else:
                    return None
        except RuntimeError:  # it is sparse, nested or without memory
            return None
        prepared = self._prepared.get(key := tuple(forms))
        if prepared is None:
            prepared = _Prepared(dict(zip(names, values, strict=True)), device, prepare)
            if len(self._prepared) >= _MOST_FORMS:
                del self._prepared[next(iter(self._prepared))]
            self._prepared[key] = prepared
        made = []
        for shape, dtype in prepared.allocations:
            made.append(new := values[0].new_empty(shape, dtype=dtype))
            pointers.append(new.data_ptr())
        for struct, field, index, offset in prepared.places:
            setattr(struct, field, pointers[index] + offset)
        for launch in prepared.launches:
            launch.run(stream)
        return made
