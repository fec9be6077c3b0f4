"""A step's routing (routing.cuh), and the launches of route.cu that make it."""

import functools
from dataclasses import dataclass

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

    def launches(self, logits: Array, lengths: Array, *, normalised: bool) -> list[Launch]:
        tokens, top_k = self.choices.shape
        blocks, cost = ceil_div(tokens, _WARPS), Cost(logits.nbytes + 3 * self.choices.nbytes)

        def launch(*, chooses: bool, sorts: bool) -> Launch:
            args = bind(RouteArguments, logits=logits, lengths=lengths, **vars(self))
            args.tokens, args.top_k, args.pitch = tokens, top_k, logits.shape[1]
            args.normalised, args.max_tiles = normalised, self.max_tiles
            args.chooses, args.sorts = chooses, sorts
            grid = 1 if sorts else blocks, 1
            return Launch(
                ROUTE, logits.place, grid, 32 * _WARPS, args, cost=lambda: cost, programmatic=True
            )

        if blocks == 1:
            return [launch(chooses=True, sorts=True)]
        return [launch(chooses=True, sorts=False), launch(chooses=False, sorts=True)]
