"""The backward pass: `prefill_backward` and `dense_attention_backward`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from stepgraph.graphs.attention.prefill import Prefill, checked_dense_attention, checked_prefill
from stepgraph.kernels.attention.geometry import NARROW_DIM
from stepgraph.kernels.attention.kv_cache import KvCache
from stepgraph.kernels.attention.kv_format import is_quantised
from stepgraph.kernels.attention.options import Options
from stepgraph.kernels.backward.launch import (
    Gradients,
    backward_launches,
    backward_limits,
    scratch_floats,
)
from stepgraph.kernels.common.user_score import Score
from stepgraph.kernels.prefill.plan import PrefillState
from stepgraph.kernels.prefill.problem import PrefillCall, token_count
from stepgraph.runtime.arrays.checks import check_apart, checked
from stepgraph.runtime.arrays.dtypes import FLOAT32, UINT8
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.eager import run_function
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.operation import Context, with_made


class Backward(NamedTuple):
    """The operation. `results` are where the gradients of q, K and V go, or None for new arrays."""

    forward: Prefill
    d_out: Strided
    results: Sequence[Strided | None]

    @property
    def arrays(self) -> Sequence[Any]:
        return self.forward.arrays

    def prepare(self, context: Context) -> list[Launch]:
        geometry, layer, causal, step, *_ = self.forward
        q, cache, sinks = layer.q, layer.cache, layer.options.sinks
        limits = backward_limits(geometry, token_count(q), q.place.properties)
        limits = replace(limits, ranges=self.forward.key_ranges is not None)
        state = PrefillState(limits, context.scratch((limits.size,), UINT8))
        planning = self.forward.plan_launches(context, state)
        dq, dk, dv = (
            context.result(like, like.shape, like.dtype) if given is None else given
            for given, like in zip(self.results, (q, cache.keys, cache.values), strict=True)
        )
        d_sinks = None if sinks is None else context.result(sinks, sinks.shape, sinks.dtype)
        gradients = Gradients(self.d_out, dq, KvCache(dk, dv, geometry.dtype), d_sinks)
        call = PrefillCall(state, layer, causal, paged=step is not None)
        scratch = context.scratch((sum(scratch_floats(call)),), FLOAT32)
        return [*planning, *backward_launches(call, gradients, scratch)]


def _checked_backward(forward: Prefill, d_out: Any, **targets: Any) -> Backward:
    call, kv_dtype = forward.call, forward.geometry.kv_dtype
    if is_quantised(kv_dtype):
        raise TypeError(f"k_pages must have q's dtype for gradients, got {kv_dtype}")
    if (widest := max(call.cache.head_dim, call.cache.value_dim)) > NARROW_DIM:
        raise ValueError(
            f"for gradients, head_dim and value_dim must be at most {NARROW_DIM}, got {widest}"
        )
    if call.options.out is None or call.options.lse is None:
        raise TypeError("out and lse must be those of the forward call, got None")
    device, inputs = call.q.place, (call.q, call.cache.keys, call.cache.values)
    upstream = checked(d_out, "d_out", device, [call.q.dtype], call.out_shape)
    results = {
        name: None
        if x is None
        else checked(x, name, device, [like.dtype], like.shape, written=True)
        for (name, x), like in zip(targets.items(), inputs, strict=True)
    }
    check_apart(results, call.by_name | {"d_out": upstream, "key_ranges": forward.key_ranges})
    return Backward(forward, upstream, list(results.values()))


def _checked_paged(d_out: Any, dq: Any, dk: Any, dv: Any, *forward: Any) -> Backward:
    prefill = checked_prefill(*forward, backward=True)
    return _checked_backward(prefill, d_out, dq=dq, dk_pages=dk, dv_pages=dv)


def _checked_dense(d_out: Any, dq: Any, dk: Any, dv: Any, *forward: Any) -> Backward:
    prefill = checked_dense_attention(*forward, backward=True)
    return _checked_backward(prefill, d_out, dq=dq, dk=dk, dv=dv)


def prefill_backward(
    d_out: Any,
    q: Any,
    k_pages: Any,
    v_pages: Any,
    out: Any,
    lse: Any,
    block_table: Any,
    lengths: Any,
    query_starts: Any = None,
    causal: bool = True,
    *,
    scale: float | None = None,
    sinks: Any = None,
    soft_cap: float | None = None,
    alibi_slopes: Any = None,
    score: Score | None = None,
    score_data: Any = None,
    key_ranges: Any = None,
    window: int | None = None,
    dq: Any = None,
    dk_pages: Any = None,
    dv_pages: Any = None,
    stream: object = None,
) -> tuple[Any, ...]:
    """The gradients of `prefill`: `(dq, dk_pages, dv_pages)`, and `d_sinks` if there are sinks.

    `out` and `lse` are the forward call's. A slot gets the sum over the rows that read it.
    """
    options = Options(
        out, lse, scale, sinks, soft_cap, alibi_slopes, score=score, score_data=score_data
    )
    targets, step = (dq, dk_pages, dv_pages), (block_table, lengths, query_starts)
    forward = q, k_pages, v_pages, *step, causal, window, key_ranges, None, None, False
    made = run_function(_checked_paged, (d_out, *targets, *forward, *options), stream)
    return with_made(targets, made)


def dense_attention_backward(
    d_out: Any,
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    causal: bool = True,
    *,
    scale: float | None = None,
    sinks: Any = None,
    soft_cap: float | None = None,
    alibi_slopes: Any = None,
    score: Score | None = None,
    score_data: Any = None,
    key_ranges: Any = None,
    window: int | None = None,
    dq: Any = None,
    dk: Any = None,
    dv: Any = None,
    stream: object = None,
) -> tuple[Any, ...]:
    """The gradients of `dense_attention`: `(dq, dk, dv)`, and `d_sinks` if there are sinks."""
    options = Options(
        out, lse, scale, sinks, soft_cap, alibi_slopes, score=score, score_data=score_data
    )
    targets, forward = (dq, dk, dv), (q, k, v, causal, window, key_ranges, None, False)
    made = run_function(_checked_dense, (d_out, *targets, *forward, *options), stream)
    return with_made(targets, made)
