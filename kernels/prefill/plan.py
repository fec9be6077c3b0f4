"""A prefill step's state on the device, and the launches that fill it: plan.cu."""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.kernels.attention.block_table import TableChange, whole_table
from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.kernels.attention.step import PLAN_THREADS, PlanState, section_bytes
from stepgraph.kernels.common.operands import KERNELS, KINDS, MAX_INT, VectorView, vector_view
from stepgraph.kernels.prefill import cpu
from stepgraph.kernels.prefill.cpu import RowRanges, Span, Totals
from stepgraph.runtime.arrays.dtypes import INT32, INT64, HostArray
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Cost, Launch

MAX_QUERIES = 1 << 29  # tokens times query heads
_FILE = KERNELS / "prefill/plan.cu"
PrefillPlan = read_struct(_FILE, "PrefillPlan")
_Arguments = read_struct(_FILE, "PrefillPlanArguments")
PREFILL_PLAN = Template(
    _FILE, "plan_prefill", _Arguments, cpu.plan, {"kThreads": PLAN_THREADS}, pointees=(Span, Totals)
)


@dataclass(frozen=True)
class Limits:
    """What a plan is made for. `tile_keys` is 0 without a backward pass."""

    geometry: Geometry
    max_tokens: int
    tile_queries: int
    tile_keys: int = 0
    room: int = 0  # for queries in each row, if q is padded
    ranges: bool = False  # whether a step may have `key_ranges`

    def __post_init__(self) -> None:
        geometry = self.geometry
        if self.max_tokens * geometry.query_heads > MAX_QUERIES:
            raise ValueError(
                f"max_tokens, or the tokens of q, times query_heads must be at most "
                f"{MAX_QUERIES:,}, got {self.max_tokens:,} and {geometry.query_heads}"
            )
        if geometry.max_batch * self.row_tiles * geometry.kv_heads > MAX_INT // 2:
            raise ValueError("block_table has too many rows and columns for a backward pass")

    @property
    def row_tiles(self) -> int:
        """Of keys, at the most."""
        return ceil_div(self.geometry.max_length, self.tile_keys) if self.tile_keys else 0

    @property
    def sections(self) -> dict[str, int]:
        batch = self.geometry.max_batch
        own = {"totals": ctypes.sizeof(Totals), "spans": batch * ctypes.sizeof(Span)}
        if self.ranges:
            own |= {"ranges": 8 * self.max_tokens, "row_ranges": batch * ctypes.sizeof(RowRanges)}
            own["tile_queries"] = 8 * batch * self.row_tiles
        return section_bytes(self.geometry, **own, snapshot=4 * batch)

    @property
    def size(self) -> int:
        return sum(self.sections.values())


class PrefillState(PlanState):
    """The plan in which the prefill kernel takes every row whole."""

    queries_name = "query_starts"
    has_starts = False  # whether the last update gave them
    has_ranges = False

    def __init__(self, limits: Limits, memory: Strided, owner: PlanState | None = None) -> None:
        super().__init__(limits.geometry, memory, PrefillPlan, limits.sections, owner)
        self.limits, self.plan.row_tiles = limits, limits.row_tiles

    def launch(
        self,
        lengths: Strided,
        queries: Strided | None = None,
        table: Strided | None = None,
        q: Strided | None = None,
    ) -> Launch:
        launch = self._launch(
            q,
            lengths=vector_view(lengths),
            rows=lengths.size,
            queries=vector_view(self.limits.room if queries is None else queries),
            snapshot=self.sections["snapshot"],
            table=whole_table(table, self.geometry.table_columns),
        )
        launch.writes_plan = self
        return launch

    def even_launch(self, q: Strided) -> Launch:
        """An even q shows its token count only when it comes. This plans for it then, from the
        snapshot that the owner's last update took.
        """
        assert self.owner is not None
        snapshot = self.owner.sections["snapshot"].part(
            0, (rows := self.geometry.max_batch,), INT32
        )
        totals = self.owner.sections["totals"]
        return self._launch(q, lengths=vector_view(snapshot), rows=rows, owner=totals)

    def unpaged_launch(self, q: Strided, length: int) -> Launch:
        """Row r of `q` has `length` keys, in page r."""
        rows, same = q.shape[0], VectorView(stride=0, kind=KINDS.index(INT32))
        table = TableChange(given=1, rows=rows, width=1)
        return self._launch(
            q, lengths=same, few_lengths=(length,), rows=rows, table=table, own_pages=1
        )

    def tiled_rows(self) -> list[tuple[int, Any, int]]:
        """Of the plan on the device: each row for whose queries the prefill kernel reads keys, its
        span, and the end of those keys.
        """
        rows = enumerate(self.download("spans", Span)[: self.geometry.max_batch])
        return [(row, x, x.length) for row, x in rows if x.count > 0 and x.length > 0]

    def download_ranges(self) -> HostArray | None:
        """The step's `key_ranges` by token, cut to their rows, if it has any."""
        if not self.limits.ranges or not self.download("totals", Totals)[0].ranged:
            return None
        return np.array(self.download("ranges", ctypes.c_int32), INT64).reshape(-1, 2)

    def _planner(self) -> tuple[Template, dict[str, Any]]:
        """The kernel, and the arguments that only it has."""
        return PREFILL_PLAN, {}

    def _launch(self, q: Strided | None, **fields: Any) -> Launch:
        geometry, limits, (template, own) = self.geometry, self.limits, self._planner()
        even = q.shape[:2] if q is not None and q.ndim == 4 else (-1, 0)
        args = bind(
            template.arguments,
            plan=self.plan,
            max_length=geometry.max_length,
            page_size=geometry.page_size,
            window=geometry.window,
            max_tokens=limits.max_tokens,
            even_rows=even[0],
            even_tokens=even[1],
            room=limits.room,
            group=geometry.group,
            tile_queries=limits.tile_queries,
            tile_keys=limits.tile_keys,
            **fields | own,
        )
        cost = Cost(args.rows * ctypes.sizeof(Span) + 8 * args.table.rows * args.table.width)
        device = self.memory.place
        launch = Launch(template, device, self.plan_grid, PLAN_THREADS, args, cost=lambda: cost)
        launch.name = "plan" if limits.room else PREFILL_PLAN.name
        return launch
