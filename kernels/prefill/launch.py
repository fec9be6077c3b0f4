"""One layer's prefill as launches: store.cu if there are new tokens, then forward.cu."""

import functools
from collections.abc import Callable
from typing import Any

from stepgraph.kernels.attention.call import Variant, variant_of
from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.kernels.attention.kv_cache import SCALED_BY_SLOT
from stepgraph.kernels.attention.score import ScoreVariant
from stepgraph.kernels.attention.softmax import flush_keys
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.kernels.prefill import cpu
from stepgraph.kernels.prefill.plan import Limits
from stepgraph.kernels.prefill.problem import PrefillCall, config_of
from stepgraph.kernels.prefill.tiling import forward_tiling, held_queries
from stepgraph.runtime.arrays.dtypes import DS_MLA
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Cost, Launch

Problem = read_struct(KERNELS / "prefill/problem.cuh", "Problem")
_STORE_THREADS = 128


def forward_limits(geometry: Geometry, max_tokens: int, properties: Properties) -> Limits:
    return Limits(geometry, max_tokens, held_queries(variant_of(geometry), properties))


@functools.cache
def _forward_template(
    variant: Variant, properties: Properties, flush: int, invariant: bool
) -> Template:
    tiling = forward_tiling(variant, properties)
    own = variant.score.config(invariant)
    own |= {"kFlushKeys": flush, "kInvariant": invariant, "kListed": variant.listed}
    # With these, no tile loads ahead.
    own["kPrefetch"] = variant.kv_dtype in SCALED_BY_SLOT or (
        variant.listed and variant.kv_dtype == DS_MLA
    )
    file, config = KERNELS / "prefill/forward.cu", config_of(variant, tiling) | own
    cpu_kernel = functools.partial(cpu.forward, variant, invariant)
    return Template(file, "prefill", Problem, cpu_kernel, config, tiling.shared_bytes)


def forward_template(
    variant: Variant, properties: Properties, max_length: int = 0, *, invariant: bool = False
) -> Template:
    """An `invariant` one sums chunks too short to need flushing, and is the same for any limit."""
    flush = 0 if invariant else flush_keys(variant.dtype, max_length)
    return _forward_template(variant, properties, flush, invariant)


@functools.cache
def store_template(variant: Variant) -> Template:
    if variant != (
        plain := variant._replace(group=1, score=ScoreVariant(), tree=False, ranges=False)
    ):
        return store_template(plain)
    cpu_kernel, config = functools.partial(cpu.store, variant), config_of(variant)
    return Template(KERNELS / "prefill/store.cu", "store_tokens", Problem, cpu_kernel, config)


def call_template(call: PrefillCall, *, listed: bool = False) -> Template:
    geometry, properties = call.state.geometry, call.layer.q.place.properties
    variant, invariant = call.variant(listed=listed), geometry.batch_invariant
    return forward_template(variant, properties, geometry.max_length, invariant=invariant)


def attend_launch(
    call: PrefillCall, template: Template, partials: Any, cost: Callable[[], Cost], early: bool
) -> Launch:
    """It needs `partials` if the plan has splits, and may start `early`."""
    device, own = call.layer.q.place, {} if partials is None else {"partials": partials}
    attend = Launch(
        template,
        device,
        (device.properties.multiprocessors, 1),
        128 * (1 + int(template.config["kConsumers"])),
        bind(Problem, **call.problem(), **own),
        cost=cost,
        programmatic=early,
    )
    attend.reads_plan, attend.queries = call.follows, call.layer.q.shape[:-2]
    return attend


def forward_launches(call: PrefillCall, partials: Any = None) -> list[Launch]:
    q, cache, options = call.layer
    columns = cache.head_dim + cache.value_dim
    new = [each for each in (options.new_k, options.new_v) if each is not None and call.tokens]
    attend = attend_launch(
        call, call_template(call), partials, lambda: call.cost(columns, columns), bool(new)
    )
    if not new:
        return [attend]
    cost = Cost(sum(each.nbytes for each in new) + call.tokens * cache.token_bytes)
    template, args = store_template(call.variant()), bind(Problem, **call.problem())
    # An element at a time, a thread's loads would wait for its stores.
    threads = _STORE_THREADS * (1 if cache.dtype == q.dtype else 4)
    store = Launch(template, q.place, (call.tokens, len(new)), threads, args, cost=lambda: cost)
    return [store, attend]
