"""Checks the arguments of one layer's decode call against a geometry, and enqueues it."""

import functools
from collections.abc import Callable
from typing import Any

from stepgraph.graphs.checks import checked, checked_cache, checked_number, checked_scale
from stepgraph.kernels.attend import Layer, attend_launches, can_chain
from stepgraph.kernels.cache import Cache
from stepgraph.kernels.geometry import Geometry
from stepgraph.kernels.plan import StepState
from stepgraph.runtime.device import Device
from stepgraph.runtime.dtypes import BOOL, FLOAT32, DType
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.named import Named, field_use, find_uses
from stepgraph.runtime.queue import Queue
from stepgraph.runtime.strided import Strided


class _NamedNumber(float):
    """A checked number that remembers its name, and how to check the next one."""

    named: Named
    convert: Callable[[Any], float]


def _number(value: Any, name: str, *, positive: bool = False) -> float:
    if not isinstance(value, Named):
        return checked_number(value, name, positive=positive)
    convert = functools.partial(checked_number, name=name, positive=positive)
    number = _NamedNumber(convert(value.value))
    number.named, number.convert = value, convert
    return number


def _scale(value: Any, name: str, cache: Cache) -> Strided | float:
    if not isinstance(value, Named):
        return checked_scale(value, name, cache)
    checked_scale(value.value, name, cache)
    return _number(value, name, positive=True)


def _mark_named_numbers(split: Launch, layer: Layer) -> None:
    args = split.arguments
    places = (
        (layer.scale, args, "scale"),
        (layer.soft_cap, args, "soft_cap"),
        (layer.k_scale, args.k_scale, "constant"),
        (layer.v_scale, args.v_scale, "constant"),
    )
    split.uses = find_uses(args, split.keep) + [
        field_use(number.named, struct, field, number.convert)
        for number, struct, field in places
        if isinstance(number, _NamedNumber)
    ]


def _check_queries(q: Strided, geometry: Geometry) -> None:
    tokens, head = geometry.query_tokens, (geometry.query_heads, geometry.head_dim)
    forms = [(tokens, *head)] if tokens > 1 else [head, (1, *head)]
    if q.shape[1:] not in forms:
        wanted = ", ".join(map(str, forms[0]))
        raise ValueError(f"q must have shape (batch, {wanted}), got {q.shape}")
    if q.shape[0] > geometry.max_batch:
        raise ValueError(f"q has {q.shape[0]} rows, but max_batch is {geometry.max_batch}")


def _check_fits(cache: Cache, geometry: Geometry) -> None:
    for name, size, found, wanted in (
        ("k_pages", "page_size", cache.page_size, geometry.page_size),
        ("k_pages", "kv_heads", cache.heads, geometry.kv_heads),
        ("k_pages", "head_dim", cache.head_dim, geometry.head_dim),
        ("v_pages", "value_dim", cache.value_dim, geometry.value_dim),
    ):
        if found != wanted:
            shape = (cache.keys if name == "k_pages" else cache.values).shape
            raise ValueError(f"{name} {shape} has {size} {found}, but must have {wanted}")


def checked_layer(
    geometry: Geometry,
    device: Device,
    q: Any,
    k_pages: Any,
    v_pages: Any,
    *,
    out: Any,
    lse: Any,
    new_k: Any,
    new_v: Any,
    scale: Any,
    sinks: Any,
    soft_cap: Any,
    alibi_slopes: Any,
    k_scale: Any,
    v_scale: Any,
    tree_mask: Any,
) -> Layer:
    def optional(
        array: Any, name: str, dtypes: list[DType], shape: tuple[int, ...], written: bool = False
    ) -> Strided | None:
        if array is None:
            return None
        return checked(array, name, device, dtypes, shape, written=written)

    dtype, heads, tokens = geometry.dtype, geometry.query_heads, geometry.query_tokens
    queries = checked(q, "q", device, [dtype])
    _check_queries(queries, geometry)
    if (new_k is None) != (new_v is None):
        raise ValueError("new_k and new_v must be given together")
    cache = checked_cache(k_pages, v_pages, device, geometry.kv_dtype, written=new_k is not None)
    _check_fits(cache, geometry)
    rows = queries.shape[:-2]
    return Layer(
        q=queries,
        cache=cache,
        out=optional(out, "out", [dtype], (*rows, heads, cache.value_dim), written=True),
        lse=optional(lse, "lse", [FLOAT32], (*rows, heads), written=True),
        new_k=optional(new_k, "new_k", [dtype], (*rows, cache.heads, cache.head_dim)),
        new_v=optional(new_v, "new_v", [dtype], (*rows, cache.heads, cache.value_dim)),
        scale=geometry.head_dim**-0.5 if scale is None else _number(scale, "scale"),
        sinks=optional(sinks, "sinks", [FLOAT32, dtype], (heads,)),
        soft_cap=None if soft_cap is None else _number(soft_cap, "soft_cap", positive=True),
        alibi_slopes=optional(alibi_slopes, "alibi_slopes", [FLOAT32], (heads,)),
        k_scale=_scale(k_scale, "k_scale", cache),
        v_scale=_scale(v_scale, "v_scale", cache),
        tree_mask=optional(tree_mask, "tree_mask", [BOOL], (rows[0], tokens, tokens)),
    )


def enqueue_layer(queue: Queue, state: StepState, workspace: Strided, layer: Layer) -> None:
    recorder = queue.recorder
    chained = recorder is not None and can_chain(recorder.predecessor(queue.stream), state, layer)
    launches = attend_launches(state, workspace, layer, chained=chained)
    if recorder is not None:
        _mark_named_numbers(launches[0], layer)
        recorder.hold(state)  # for a loop to plan again
    queue.submit(*launches)
