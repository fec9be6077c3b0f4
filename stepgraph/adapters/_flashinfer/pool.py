"""A wrapper's attention objects. Each has fixed limits, but FlashInfer's plans state none."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from stepgraph.adapters._flashinfer.arguments import Shape
from stepgraph.adapters._flashinfer.page_lists import Bucket, Rows
from stepgraph.runtime.cuda.memory import ceil_div

_SPARE_ENTRIES = 1 << 18  # up to here, a new block table takes in the limits of an older one
_KEPT = 8  # objects, of which the least recently used goes first


class Limits(NamedTuple):
    max_batch: int
    max_length: int
    max_tokens: int = 0  # 0 in decode, which has no such keyword

    def cover(self, other: "Limits") -> bool:
        return self[0] >= other[0] and self[1] >= other[1] and self[2] >= other[2]

    def keywords(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value}


class Held(NamedTuple):
    attention: Any
    shape: Shape  # with the mask
    limits: Limits


def needed_limits(step: Rows | Bucket) -> Limits:
    tokens = 0 if (starts := step.query_starts) is None else max(starts.item(-1), 1)
    return Limits(max(len(step.lengths), 1), max(step.longest, 1), tokens)


def _power_of_two(value: int) -> int:
    return value and 1 << (value - 1).bit_length()


class Pool:
    """Limits are powers of two, so that plans of any sizes soon find an object that is there.

    A block table is dense, so wide batches and long rows keep separate objects, rather than one
    for the widest batch of the longest rows.
    """

    def __init__(
        self,
        kind: Any,
        device: torch.device,
        workspace: Tensor | None,
        max_length: int,
        may_outgrow: bool,
    ) -> None:
        self._kind, self._device, self._workspace = kind, device, workspace
        self._max_length, self._may_outgrow = max_length, may_outgrow
        self._held: list[Held] = []  # the most recently used first

    def make(self, shape: Shape, limits: Limits) -> Held:
        """An object that the pool does not keep."""
        keywords, workspace = shape | limits.keywords(), self._workspace
        if self._may_outgrow and workspace is not None:
            fits = self.workspace_size(shape, limits) <= workspace.numel()
            workspace = workspace if fits else None
        attention = self._kind(**keywords, device=self._device, workspace=workspace)
        return Held(attention, shape, limits)

    def workspace_size(self, shape: Shape, limits: Limits) -> int:
        return int(self._kind.workspace_size(**shape, **limits.keywords(), device=self._device))

    def rounded(self, needed: Limits) -> Limits:
        batch, length, tokens = map(_power_of_two, needed)
        return Limits(batch, min(length, self._max_length), tokens)

    def take(self, shape: Shape, needed: Limits, busy: list[Held]) -> Held:
        """An object for `needed`, other than those that serve other rows of the same step."""
        for index, held in enumerate(self._held):
            if held.shape == shape and held.limits.cover(needed) and held not in busy:
                self._held.insert(0, self._held.pop(index))
                return held
        idle = [held for held in self._held if held.shape == shape and held not in busy]
        limits = self.rounded(needed)
        for held in idle:
            limits = self._widened(shape, limits, held.limits)
        made = self.make(shape, limits)
        kept = (held for held in self._held if held not in idle or not limits.cover(held.limits))
        self._held = [made, *kept][:_KEPT]
        return made

    def _widened(self, shape: Shape, limits: Limits, older: Limits) -> Limits:
        """Takes in as much of `older` as the block table and the caller's workspace allow."""
        wider = Limits(*map(max, limits, older))
        if wider.max_batch * ceil_div(wider.max_length, shape["page_size"]) > _SPARE_ENTRIES:
            wider = limits._replace(max_tokens=wider.max_tokens)
        workspace = self._workspace
        fits = workspace is None or self.workspace_size(shape, wider) <= workspace.numel()
        return wider if fits else limits
