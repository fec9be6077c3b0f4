"""The backward pass as launches: pre_post.cu around two or three passes of gradients.cu."""

import functools
import math
from dataclasses import dataclass

from stepgraph.kernels.attention.call import Variant, results_of, variant_of
from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.kernels.attention.kv_cache import KvCache
from stepgraph.kernels.backward import cpu
from stepgraph.kernels.common.operands import KERNELS, in_units, vector_view
from stepgraph.kernels.prefill.plan import Limits
from stepgraph.kernels.prefill.problem import PrefillCall, config_of, token_rows
from stepgraph.kernels.prefill.tiling import Tiling, backward_tilings
from stepgraph.runtime.arrays.copy import fill_launch
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template, load
from stepgraph.runtime.launch import Cost, Launch

BackwardArguments = read_struct(KERNELS / "backward/arguments.cuh", "BackwardArguments")
_PRE_POST_THREADS, _PRE_POST_BLOCKS = 256, 8  # the blocks are per SM
_STATS_FLOATS = 4


@dataclass(frozen=True)
class Gradients:
    d_out: Strided
    dq: Strided
    d_cache: KvCache
    d_sinks: Strided | None = None


def backward_limits(geometry: Geometry, max_tokens: int, properties: Properties) -> Limits:
    queries, keys, _ = backward_tilings(variant_of(geometry), properties)
    return Limits(geometry, max_tokens, queries.held, keys.held)


def scratch_floats(call: PrefillCall) -> tuple[int, int, int]:
    """For the keys' sums, the values' sums and the queries' stats."""
    cache, queries = call.layer.cache, call.tokens * call.state.geometry.query_heads
    return cache.keys.size, cache.values.size, _STATS_FLOATS * queries


@functools.cache
def backward_templates(variant: Variant, properties: Properties) -> list[Template]:
    def pre_post(name: str) -> Template:
        cpu_kernel = functools.partial(getattr(cpu, name), variant)
        file = KERNELS / "backward/pre_post.cu"
        return Template(file, name, BackwardArguments, cpu_kernel, config_of(variant))

    def one_pass(tiling: Tiling, holds_keys: bool, first: bool, second: bool) -> Template:
        cpu_kernel = functools.partial(cpu.gradients, variant, holds_keys, first, second)
        flags = {"kHoldsKeys": holds_keys, "kFirstSums": first, "kSecondSums": second}
        file, config = KERNELS / "backward/gradients.cu", {**config_of(variant, tiling), **flags}
        return Template(
            file, "gradients", BackwardArguments, cpu_kernel, config, tiling.shared_bytes
        )

    queries, keys, joint = backward_tilings(variant, properties)
    sums = [(True, True)] if joint else [(True, False), (False, True)]
    return [
        pre_post("prepare_backward"),
        one_pass(queries, False, True, False),
        *(one_pass(keys, True, *each) for each in sums),
        pre_post("conclude_backward"),
    ]


def _cost(call: PrefillCall, template: Template) -> Cost:
    config, (q, cache, _) = template.config, call.layer
    head_dim, value_dim = cache.head_dim, cache.value_dim
    if "kHoldsKeys" in config:  # S = QK, then dP and either dQ or dK, then dV
        first, second = int(config["kFirstSums"]), int(config["kSecondSums"])
        columns = head_dim + first * (value_dim + head_dim) + second * value_dim
        return call.cost(head_dim + value_dim, columns)
    if template.name == "prepare_backward":  # reads out and d_out
        return Cost(2 * q.nbytes // head_dim * value_dim)
    return Cost((cache.keys.size + cache.values.size) * (4 + q.dtype.itemsize))


def backward_launches(call: PrefillCall, gradients: Gradients, scratch: Strided) -> list[Launch]:
    """`scratch` is float32, and holds `scratch_floats`."""
    layer, device, d_cache = call.layer, scratch.place, gradients.d_cache
    key_floats, value_floats, _ = scratch_floats(call)
    sums = scratch.part(0, (key_floats + value_floats,), scratch.dtype)
    d_pages = d_cache.keys, d_cache.values
    arguments = functools.partial(
        bind,
        BackwardArguments,
        **call.problem(),
        d_out=token_rows(gradients.d_out),
        dq=results_of(token_rows, gradients.dq, sinks=vector_view(-math.inf)),
        d_pages=d_cache.pages(),
        sums=(sums, scratch.part(4 * key_floats)),
        stats=scratch.part(sums.nbytes),
        d_sinks=vector_view(gradients.d_sinks),
        packed=not d_cache.classic and all(in_units(x, 4 * x.dtype.itemsize) for x in d_pages),
    )
    templates = backward_templates(
        call.variant(gradients.d_out, layer.options.out), device.properties
    )
    load(templates, device)
    launches = [fill_launch(sums, 0)]
    for template in templates:
        blocks, threads = _PRE_POST_BLOCKS, _PRE_POST_THREADS
        if consumers := template.config.get("kConsumers"):
            blocks, threads = 1, 128 * (1 + int(consumers))
        grid = blocks * device.properties.multiprocessors, 1
        cost = functools.partial(_cost, call, template)
        launches.append(Launch(template, device, grid, threads, arguments(), cost=cost))
        launches[-1].reads_plan = call.follows
    return launches
