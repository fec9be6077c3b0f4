"""A step's routing (routing.cuh), and the launches of route.cu that make it."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.kernels.attention.step import snapshot_of
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.kernels.grouped import cpu
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_constant, read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Cost, Launch

_FILE = KERNELS / "grouped/route.cu"
RouteArguments, _RowTile = read_struct(_FILE, "RouteArguments"), read_struct(_FILE, "RowTile")
_Router = read_struct(_FILE, "Router")
MAX_EXPERTS, MAX_CHOICES = read_constant(_FILE, "kMaxExperts"), read_constant(_FILE, "kMaxChoices")
ROW_TILE = np.dtype(_RowTile)
TILE_WORDS = ROW_TILE.itemsize // 4
_WARPS = 32
ROUTE = Template(
    _FILE, "route", RouteArguments, functools.partial(cpu.route, ROW_TILE), pointees=(_RowTile,)
)


def most_tiles(slots: int, experts: int, tile_rows: int) -> int:
    """Each chosen expert's first slot opens a tile."""
    chosen = min(slots, experts)
    return chosen + (slots - chosen) // tile_rows


@dataclass(frozen=True)
class Routing:
    """The arrays of RouteArguments. `tiles` has room for one to each slot."""

    experts: int
    tile_rows: int
    normalised: bool
    logits: Array
    lengths: Array
    choices: Array  # [tokens, top_k]
    shares: Array
    order: Array
    tiles: Array
    totals: Array

    @property
    def max_tiles(self) -> int:
        return most_tiles(self.choices.size, self.experts, self.tile_rows)

    def present_totals(self) -> tuple[int, int]:
        """The chosen experts and the slots of the last run. For a profiler that must not wait for
        the device, they are the least that any step has.
        """
        if snapshot_of.get(None) is not None:
            return self.choices.shape[1], self.choices.shape[1]
        experts, slots = self.totals.numpy().tolist()
        return experts, slots

    def fields(self) -> dict[str, Any]:
        """Of GroupedArguments."""
        if self.tile_rows == 1:
            return {"router": self._bound(_Router)}
        return {"tiles": self.tiles, "order": self.order}

    def launches(self) -> list[Launch]:
        """None for tiles of one row, which only one token takes."""
        if self.tile_rows == 1:
            return []
        if (blocks := ceil_div(len(self.choices), _WARPS)) == 1:
            return [self._launch(1, chooses=True, sorts=True)]
        return [self._launch(blocks, chooses=True), self._launch(1, sorts=True)]

    def _bound(self, kind: Any, **others: Any) -> Any:
        own = {name: each for name, each in vars(self).items() if hasattr(kind, name)}
        return bind(kind, pitch=self.logits.shape[1], top_k=self.choices.shape[1], **own, **others)

    def _launch(self, blocks: int, **jobs: bool) -> Launch:
        args = self._bound(
            RouteArguments, tokens=len(self.choices), max_tiles=self.max_tiles, **jobs
        )
        device, cost = self.logits.place, Cost(self.logits.nbytes + 3 * self.choices.nbytes)
        return Launch(
            ROUTE, device, (blocks, 1), 32 * _WARPS, args, cost=lambda: cost, programmatic=True
        )
