"""One layer's prefill as launches: store.cu if there are new tokens, then forward.cu."""

import functools

from stepgraph.kernels.geometry import Geometry
from stepgraph.kernels.operands import values_of
from stepgraph.kernels.prefill.plan import Limits
from stepgraph.kernels.prefill.problem import Call, config_of, heads_of, results_of, token_rows
from stepgraph.kernels.prefill.structs import FOLDER, ForwardArguments
from stepgraph.kernels.prefill.tiling import forward_tiling
from stepgraph.kernels.twins import prefill as twin
from stepgraph.kernels.variant import PrefillVariant
from stepgraph.runtime.device import Properties
from stepgraph.runtime.launch import Launch, Template

_STORE_THREADS = 128


def forward_limits(geometry: Geometry, max_tokens: int, properties: Properties) -> Limits:
    return Limits(geometry, max_tokens, forward_tiling(heads_of(geometry), properties).held)


@functools.cache
def forward_template(variant: PrefillVariant, properties: Properties) -> Template:
    tiling = forward_tiling(heads_of(variant), properties)
    on_host, config = functools.partial(twin.forward, variant), config_of(variant, tiling)
    file = FOLDER / "forward.cu"
    return Template(file, "prefill", ForwardArguments, on_host, config, tiling.shared_bytes)


@functools.cache
def store_template(variant: PrefillVariant) -> Template:
    if variant != (plain := variant._replace(group=1, soft_cap=False, alibi=False)):
        return store_template(plain)
    on_host, config = functools.partial(twin.store, variant), config_of(variant)
    return Template(FOLDER / "store.cu", "store_tokens", ForwardArguments, on_host, config)


def forward_launches(call: Call) -> list[Launch]:
    layer, variant, device = call.layer, call.variant(), call.state.memory.place
    assert layer.out is not None
    args = ForwardArguments(
        problem=call.problem(),
        results=results_of(layer.out, layer.lse, layer.sinks),
        new_k=token_rows(layer.new_k),
        new_v=token_rows(layer.new_v),
        k_scale=values_of(layer.k_scale),
        v_scale=values_of(layer.v_scale),
    )
    keep, properties = (call.state.memory, *layer.arrays), device.properties
    threads = forward_tiling(heads_of(variant), properties).threads
    grid = properties.multiprocessors, 1
    attend = Launch(forward_template(variant, properties), device, grid, threads, args, keep)
    if layer.new_k is None or not call.tokens:
        return [attend]
    own = ForwardArguments.from_buffer_copy(args)
    store = Launch(store_template(variant), device, (call.tokens, 2), _STORE_THREADS, own, keep)
    return [store, attend]
