"""Decode's padded q on the mixed plan: for many queries a KV head, or to share prefixes."""

import ctypes
import functools
from dataclasses import replace
from typing import Any

from stepgraph.kernels.attention.call import LayerCall
from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.kernels.decode.plan import DecodeState, decode_sections
from stepgraph.kernels.decode.tiling import make_schedule
from stepgraph.kernels.mixed.launch import mixed_launches
from stepgraph.kernels.mixed.plan import MixedLimits, PaddedState, mixed_limits, streamed_queries
from stepgraph.kernels.prefill.cpu import Span
from stepgraph.kernels.prefill.plan import MAX_QUERIES
from stepgraph.kernels.prefill.problem import PrefillCall
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.launch import Launch


@functools.lru_cache(maxsize=1024)
def padded_limits(geometry: Geometry, properties: Properties) -> MixedLimits | None:
    """None if decode's own plan serves better. Else that is the second plan, for KV cache layouts
    that the prefill kernel reads slowly, and the workspace suits both.
    """
    room, most = geometry.query_tokens, streamed_queries(geometry)
    tokens, fixed = geometry.max_batch * room, geometry.fixed_splits
    many = (
        properties.capability == 90 and geometry.dtype != FLOAT32 and geometry.group * room > most
    )
    gains = (many or geometry.share_prefixes) and tokens * geometry.query_heads <= MAX_QUERIES
    if not properties.capability or (most and (fixed or not gains)):
        return None
    limits = mixed_limits(
        replace(geometry, batch_invariant=fixed), tokens, properties, streams=not many
    )
    if not most:
        return replace(limits, room=room)
    schedule = make_schedule(geometry, properties)
    slots = max(schedule.slots * room, limits.tile_slots * geometry.share_prefixes)
    return replace(limits, room=room, tile_slots=slots).with_second(decode_sections(schedule))


def padded_launches(state: PaddedState, workspace: Strided, layer: LayerCall) -> list[Launch]:
    launches = mixed_launches(PrefillCall(state, layer, causal=True, paged=True), workspace)
    for launch in launches:
        if launch.reads_plan and state.limits.schedule is None:
            launch.name = "split"  # it takes that kernel's place
    return launches


def second_decode_plan(state: PaddedState) -> tuple[DecodeState, Launch]:
    """The launch plans it from the spans of the last update."""
    geometry, spans = state.geometry, state.sections["spans"]
    schedule = make_schedule(geometry, spans.place.properties)
    second = DecodeState(schedule, state.sections["second"], owner=state)

    def column(field: Any) -> Strided:
        values = spans.part(field.offset, (geometry.max_batch,), INT32)
        values.strides = (ctypes.sizeof(Span),)
        return values

    launch = second.launch(column(Span.length), column(Span.count))
    launch.writes_plan = None  # to a loop, the owner's is the plan that is read
    return second, launch
