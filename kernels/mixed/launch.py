"""One layer of a mixed step: prefill's launches, decode's split beside them, and one merge."""

from stepgraph.kernels.attention.call import variant_of
from stepgraph.kernels.attention.mask import make_mask
from stepgraph.kernels.decode.launch import (
    merge_bytes,
    merge_launch,
    partials_in,
    split_cost,
    split_launch,
    split_template,
    tile_merge_template,
)
from stepgraph.kernels.mixed.plan import MIXED_PLAN, MixedLimits, MixedState, Split
from stepgraph.kernels.prefill.cpu import Totals
from stepgraph.kernels.prefill.launch import forward_launches, forward_template, store_template
from stepgraph.kernels.prefill.plan import PREFILL_PLAN
from stepgraph.kernels.prefill.problem import PrefillCall, token_rows
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Cost, Launch


def _merge_template(limits: MixedLimits) -> Template:
    return tile_merge_template(limits.geometry.dtype, ordered=limits.geometry.batch_invariant)


def mixed_templates(limits: MixedLimits, properties: Properties) -> list[Template]:
    """Those of the usual call."""
    geometry = limits.geometry
    variant = variant_of(geometry, ranges=limits.ranges)
    invariant = geometry.batch_invariant
    tiled = [forward_template(variant, properties, geometry.max_length, invariant=invariant)]
    tiled.append(store_template(variant))
    if not limits.merges:
        return [*tiled, PREFILL_PLAN]
    streamed = [split_template(limits.schedule, ragged=True)] if limits.schedule else []
    return [*tiled, *streamed, _merge_template(limits), MIXED_PLAN]


def _merge_cost(state: MixedState) -> Cost:
    geometry, schedule = state.geometry, state.limits.schedule
    splits = state.download("splits", Split)[: state.download("totals", Totals)[0].splits]
    partials = sum(each.tokens * each.parts for each in splits) * geometry.partial_bytes
    tokens = sum(each.tokens for each in splits if each.first_member < 0)
    results = tokens * geometry.query_heads * geometry.value_dim * geometry.dtype.itemsize
    return Cost(partials + results + (merge_bytes(state, schedule) if schedule else 0))


def mixed_launches(call: PrefillCall, workspace: Strided | None) -> list[Launch]:
    """The first never starts early, since the split waits for nothing."""
    state, layer = call.state, call.layer
    assert isinstance(state, MixedState)
    limits, geometry = state.limits, state.geometry
    if workspace is None or not limits.merges:
        return forward_launches(call)
    partials = partials_in(workspace, limits.slots, geometry)
    launches = forward_launches(call, partials)
    own = {"plan": state.stream, "partials": partials, "batch": call.tokens}
    fields = layer.params(token_rows, make_mask(geometry.window)) | own
    # In an even q of several tokens, no row has one query.
    if (schedule := limits.schedule) and (limits.room or layer.q.shape[1:-2] in [(), (1,)]):
        launches.append(
            split_launch(
                schedule,
                layer,
                fields,
                lambda: split_cost(state, schedule, layer.cache),
                early=True,
            )
        )
    merge = merge_launch(
        _merge_template(limits), layer, fields, lambda: _merge_cost(state), tasks=limits.slots
    )
    return [*launches, merge]
