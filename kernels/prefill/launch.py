"""One layer's prefill as launches: store.cu if there are new tokens, then forward.cu."""

import functools
from typing import Any

from stepgraph.kernels.attention.call import Variant, variant_of
from stepgraph.kernels.attention.geometry import MAX_LENGTH, Geometry
from stepgraph.kernels.attention.score import ScoreVariant
from stepgraph.kernels.attention.softmax import flush_keys
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.kernels.prefill import cpu
from stepgraph.kernels.prefill.plan import Limits
from stepgraph.kernels.prefill.problem import PrefillCall, config_of
from stepgraph.kernels.prefill.tiling import forward_tiling
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Cost, Launch

Problem = read_struct(KERNELS / "prefill/problem.cuh", "Problem")
_STORE_THREADS = 128


def forward_limits(geometry: Geometry, max_tokens: int, properties: Properties) -> Limits:
    return Limits(geometry, max_tokens, forward_tiling(variant_of(geometry), properties).held)


@functools.cache
def _forward_template(
    variant: Variant, properties: Properties, flush: int, splits: bool, invariant: bool
) -> Template:
    tiling = forward_tiling(variant, properties)
    own = {"kFlushKeys": flush, "kSplits": splits, "kInvariant": invariant}
    file, config = KERNELS / "prefill/forward.cu", config_of(variant, tiling) | own
    cpu_kernel = functools.partial(cpu.forward, variant, invariant)
    return Template(file, "prefill", Problem, cpu_kernel, config, tiling.shared_bytes)


def forward_template(
    variant: Variant,
    properties: Properties,
    max_length: int = 0,
    *,
    splits: bool = False,
    invariant: bool = False,
) -> Template:
    """With `splits` it follows a mixed plan. An `invariant` one is the same for any limit."""
    flush = flush_keys(variant.dtype, MAX_LENGTH if invariant else max_length)
    return _forward_template(variant, properties, flush, splits, invariant)


@functools.cache
def store_template(variant: Variant) -> Template:
    if variant != (plain := variant._replace(group=1, score=ScoreVariant())):
        return store_template(plain)
    cpu_kernel, config = functools.partial(cpu.store, variant), config_of(variant)
    return Template(KERNELS / "prefill/store.cu", "store_tokens", Problem, cpu_kernel, config)


def forward_launches(call: PrefillCall, partials: Any = None) -> list[Launch]:
    """With `partials` they follow a mixed plan."""
    (_, cache, options), variant = call.layer, call.variant()
    device, fields = call.state.memory.place, call.problem()
    properties, columns = device.properties, cache.head_dim + cache.value_dim
    geometry, splits = call.state.geometry, partials is not None
    kind = {"splits": splits, "invariant": geometry.batch_invariant}
    stores = options.new_k is not None and call.tokens > 0
    attend = Launch(
        forward_template(variant, properties, geometry.max_length, **kind),
        device,
        (properties.multiprocessors, 1),
        forward_tiling(variant, properties).threads,
        bind(Problem, **fields, **{"partials": partials} if splits else {}),
        cost=lambda: call.cost(columns, columns),
        programmatic=splits and stores,
    )
    attend.reads_plan = call.state if call.paged else None
    attend.queries = call.layer.q.shape[:-2]
    if options.new_k is None or options.new_v is None or not stores:
        return [attend]
    cost = Cost(options.new_k.nbytes + options.new_v.nbytes + call.tokens * cache.token_bytes)
    template, grid, args = store_template(variant), (call.tokens, 2), bind(Problem, **fields)
    return [Launch(template, device, grid, _STORE_THREADS, args, cost=lambda: cost), attend]
