"""A mixed step's state on the device, which plan.cu fills."""

import ctypes
import itertools
from dataclasses import dataclass, replace
from typing import Any

from stepgraph.kernels.attention.geometry import NARROW_DIM, Geometry
from stepgraph.kernels.attention.step import LoopState, PlanState, second_plan_bytes, section_bytes
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.kernels.decode.plan import (
    PLAN,
    Plan,
    download_segments,
    merge_sections,
    scheduler_params,
    stream_sections,
)
from stepgraph.kernels.decode.tiling import Schedule, make_schedule
from stepgraph.kernels.mixed.costs import MAX_PARTS, MIN_PART_KEYS, WAVES, costs_of
from stepgraph.kernels.prefill import cpu
from stepgraph.kernels.prefill.launch import forward_limits
from stepgraph.kernels.prefill.plan import PREFILL_PLAN, Limits, PrefillState
from stepgraph.runtime.arrays.dtypes import DS_MLA
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_constant, read_struct
from stepgraph.runtime.jit.template import Template

_FILE = KERNELS / "mixed/plan.cu"
_Arguments, _Sharing, Split, Member = (
    read_struct(_FILE, name) for name in ("MixedPlanArguments", "Sharing", "Split", "Member")
)
_SHARING_SECTIONS = {"posts": "RowPosts", "prefixes": "RowPrefix", "slots": "RowSlots"}
_ROW_STRUCTS = {section: read_struct(_FILE, name) for section, name in _SHARING_SECTIONS.items()}
_SHARING_ROWS, _MIN_SHARED_KEYS, _CHUNK_KEYS = (
    read_constant(_FILE, name) for name in ("kSharingRows", "kMinSharedKeys", "kChunkKeys")
)
MIXED_PLAN = Template(
    _FILE,
    "plan_mixed",
    _Arguments,
    cpu.plan,
    PLAN.config,
    pointees=(Split, Member, *_ROW_STRUCTS.values()),
)


def streamed_queries(geometry: Geometry) -> int:
    """The most queries of a KV head with which decode's mma.sync keeps up with the memory."""
    if geometry.kv_dtype == DS_MLA:
        return 0  # only the prefill kernel reads it
    return 32 if geometry.value_dim <= NARROW_DIM else 16


@dataclass(frozen=True)
class MixedLimits(Limits):
    """With no `schedule` and no `tile_slots`, the prefill kernel takes every row whole."""

    schedule: Schedule | None = None  # of decode's kernel, for the rows of one query
    tile_slots: int = 0  # for all other partial results, a token each
    second_bytes: int = 0  # of a second plan

    @property
    def slots(self) -> int:
        return self.tile_slots + (self.schedule.slots if self.schedule else 0)

    @property
    def merges(self) -> bool:
        return bool(self.schedule or self.tile_slots)

    @property
    def sharing_rows(self) -> int:
        geometry = self.geometry
        shares = self.tile_slots and geometry.share_prefixes and geometry.max_batch > 1
        return min(geometry.max_batch, _SHARING_ROWS) if shares else 0

    @property
    def workspace_bytes(self) -> int:
        return self.slots * self.geometry.partial_bytes

    @property
    def sections(self) -> dict[str, int]:
        own, batch = {"second": self.second_bytes}, self.geometry.max_batch
        if self.merges:
            splits = min(batch + self.sharing_rows, self.tile_slots)
            own |= {"splits": splits * ctypes.sizeof(Split), "token_ends": 4 * batch}
            own |= merge_sections(self.slots) | (
                stream_sections(self.schedule) if self.schedule else {}
            )
        if rows := self.sharing_rows:
            own |= {name: rows * ctypes.sizeof(struct) for name, struct in _ROW_STRUCTS.items()}
            own["members"] = self.tile_slots * ctypes.sizeof(Member)
        return section_bytes(self.geometry, **own) | super().sections

    def with_second(self, sections: dict[str, int]) -> "MixedLimits":
        return replace(self, second_bytes=second_plan_bytes(sections))


def whole_limits(geometry: Geometry, max_tokens: int, properties: Properties) -> MixedLimits:
    held = forward_limits(geometry, max_tokens, properties).tile_queries
    return MixedLimits(geometry, max_tokens, held)


def mixed_limits(
    geometry: Geometry,
    max_tokens: int,
    properties: Properties,
    *,
    waves: int = WAVES,
    streams: bool = True,
) -> MixedLimits:
    """With room for `waves` of work items that are parts. The CPU has no SMs to balance."""
    whole = whole_limits(geometry, max_tokens, properties)
    if not properties.capability:
        return whole
    streams &= geometry.group <= streamed_queries(geometry) and not geometry.batch_invariant
    schedule = make_schedule(replace(geometry, query_tokens=1), properties) if streams else None
    slots = ceil_div(waves * properties.multiprocessors * whole.tile_queries, geometry.query_heads)
    parts = min(geometry.max_length // MIN_PART_KEYS, MAX_PARTS)
    if geometry.share_prefixes and geometry.max_length > _MIN_SHARED_KEYS:
        slots += 2 * min(geometry.max_batch, _SHARING_ROWS)  # a prefix, and a row's own keys
        parts += 2
    if geometry.batch_invariant:  # a row that is split at all is split into every chunk
        slots, parts = 2 * slots, ceil_div(geometry.max_length, _CHUNK_KEYS)
    return replace(
        whole, schedule=schedule, tile_slots=min(slots, max_tokens * parts) * (parts > 1)
    )


class MixedState(PrefillState):
    """`stream` is the plan of decode's kernel and of the merge, over the same table."""

    limits: MixedLimits

    def __init__(
        self, limits: MixedLimits, memory: Strided, causal: bool, owner: PlanState | None = None
    ) -> None:
        super().__init__(limits, memory, owner)
        self.causal, self.shares_prefixes = causal, limits.geometry.share_prefixes
        self.stream = self.bound_plan(Plan)

    def even_plan(self) -> "MixedState":
        """The plan that a q of four axes follows: an object's second, unless that q is padded."""
        if self.limits.room or not self.limits.second_bytes:
            return self
        limits = replace(self.limits, second_bytes=0)
        return MixedState(limits, self.sections["second"], self.causal, owner=self)

    def tiled_rows(self) -> list[tuple[int, Any, int]]:
        if (schedule := self.limits.schedule) is None:
            return super().tiled_rows()
        # Of a streamed row, the prefill kernel reads only the prefix before its first segment.
        segments = [*itertools.chain(*download_segments(self, schedule))]
        ends = {each.row: each.begin for each in reversed(segments)}
        rows = [(row, span, ends.get(row, end)) for row, span, end in super().tiled_rows()]
        return [(row, span, end) for row, span, end in rows if end > span.begin]

    def _planner(self) -> tuple[Template, dict[str, Any]]:
        limits, schedule = self.limits, self.limits.schedule
        if not limits.merges:
            return PREFILL_PLAN, {}
        properties = self.memory.place.properties
        costs = costs_of(limits, properties, schedule)
        costs.slots = limits.tile_slots
        own = {"stream": self.stream, "costs": costs, "causal": self.causal}
        if schedule is not None:
            own |= {"scheduler": scheduler_params(schedule), "streams": True}
        if limits.sharing_rows:
            own["sharing"] = bind(_Sharing, **{name: self.sections[name] for name in _ROW_STRUCTS})
        return MIXED_PLAN, own


class ServingState(MixedState, LoopState):
    """That of `Attention`, in which a row with no starts has one query."""

    def check_loop(self) -> None:
        if self.has_ranges:
            raise ValueError(
                "the last update gave key_ranges, but a loop plans from lengths alone: call "
                "update(lengths) first, or record an update with key_ranges in the graph"
            )
        if self.has_starts:
            raise ValueError(
                "the last update gave query_starts, but a loop plans one query a row: call "
                "update(lengths) first, or record an update with query_starts in the graph"
            )

    def _planner(self) -> tuple[Template, dict[str, Any]]:
        template, own = super()._planner()
        return template, own | {"one_query": True}


class PaddedState(MixedState, LoopState):
    """That of decode, where it needs the prefill kernel."""

    queries_name = "query_counts"
