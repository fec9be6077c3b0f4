"""The options of an attention call, from the public signature to the launch, and their checks."""

import functools
import numbers
from typing import Any, Generic, NamedTuple, TypeVar

from stepgraph.kernels.attention.kv_cache import KvCache
from stepgraph.kernels.attention.kv_format import is_quantised, name_of
from stepgraph.kernels.common.operands import KERNELS, MAX_INT
from stepgraph.kernels.common.user_score import Score, check_compiles, derivative_of, reads_data
from stepgraph.runtime.arrays.checks import checked
from stepgraph.runtime.arrays.dtypes import BOOL, FLOAT32, NVFP4, DType
from stepgraph.runtime.arrays.strided import Strided, is_dense
from stepgraph.runtime.bindings import Named, Number, converted
from stepgraph.runtime.jit.structs import read_constant
from stepgraph.runtime.scalars import checked_number

MAX_TREE_TOKENS = read_constant(KERNELS / "attention/tree.cuh", "kMaxTreeTokens")

A = TypeVar("A")


class Options(NamedTuple, Generic[A]):
    """`Options[Any]` is as the caller gave them, and `Options[Strided]` has been checked."""

    out: A | None = None
    lse: A | None = None
    scale: Number | None = None
    sinks: A | None = None
    soft_cap: Number | None = None
    alibi_slopes: A | None = None
    new_k: A | None = None
    new_v: A | None = None
    k_scale: A | Number | None = None
    v_scale: A | Number | None = None
    k_block_scales: A | None = None  # once checked, scales by slot are in the KvCache alone
    v_block_scales: A | None = None
    tree_mask: A | None = None
    score: Score | None = None
    score_data: A | None = None


def _number(value: Any, name: str, *, positive: bool = False) -> Number:
    number: Number = converted(
        value, functools.partial(checked_number, name=name, positive=positive)
    )
    return number


def checked_scale(value: Any, name: str, cache: KvCache) -> Strided | Number:
    """A quantised cache's scale: one number, or one for each KV head."""
    if value is None:
        return 1.0
    if not is_quantised(cache.dtype):
        raise ValueError(f"{name} is for an FP8 cache, but this one is {name_of(cache.dtype)}")
    if isinstance(value, numbers.Number | Named):
        return _number(value, name, positive=True)
    return checked(value, name, cache.keys.place, [FLOAT32], (), (1,), (cache.heads,))


def check_new_tokens(new_k: Any, new_v: Any, cache: KvCache) -> None:
    if cache.latent and new_v is not None:
        raise ValueError("with v_pages=None the values are columns of the keys: give no new_v")
    if not cache.latent and (new_k is None) != (new_v is None):
        raise ValueError("new_k and new_v must be given together")


def checked_scales(
    k_scale: Any, v_scale: Any, cache: KvCache
) -> tuple[Strided | Number, Strided | Number]:
    """Latent values are stored with the keys, so by default they have the keys' scale."""
    if cache.scales and cache.dtype != NVFP4:
        return 1.0, 1.0
    keys = checked_scale(k_scale, "k_scale", cache)
    return keys, keys if cache.latent and v_scale is None else checked_scale(
        v_scale, "v_scale", cache
    )


def _checked_tree(mask: Any, q: Strided, padded: bool) -> Strided | None:
    if mask is None:
        return None
    if padded:
        tokens = q.shape[1] if q.ndim == 4 else 1
        return checked(mask, "tree_mask", q.place, [BOOL], (q.shape[0], tokens, tokens))
    found = checked(mask, "tree_mask", q.place, [BOOL])
    if found.shape[:-1] != q.shape[:-2] or not 1 <= found.shape[-1] <= MAX_TREE_TOKENS:
        raise ValueError(
            f"tree_mask must have shape ({', '.join(map(str, q.shape[:-2]))}, n) with n from 1 to "
            f"{MAX_TREE_TOKENS}, got {found.shape}"
        )
    return found


def _checked_slopes(slopes: Any, q: Strided, padded: bool) -> Strided | None:
    """A ragged q does not show its rows, so then the slopes may have any number."""
    if slopes is None:
        return None
    found, heads = checked(slopes, "alibi_slopes", q.place, [FLOAT32]), q.shape[-2]
    rows = q.shape[:1] if padded or q.ndim == 4 else found.shape[:1] * (found.ndim == 2)
    if found.shape not in ((heads,), (*rows, heads)):
        batch = rows[0] if rows else "batch"
        raise ValueError(
            f"alibi_slopes must have shape ({heads},) or ({batch}, {heads}), got {found.shape}"
        )
    return found


def _checked_score(given: Options[Any], q: Strided, backward: bool) -> Score | None:
    """With only what this pass on this device uses, so that equal kernels are made once."""
    score, device = given.score, q.place
    if score is None:
        if given.score_data is not None:
            raise ValueError("score_data is for a score, but score is None")
        return None
    if not isinstance(score, Score):
        raise TypeError(f"score must be a stepgraph.Score, got {type(score).__name__}")
    if backward and score.derivative is None:
        raise ValueError("for gradients, score must have a derivative")
    if not device.is_gpu and score.cpu is None:
        raise ValueError("on the CPU device, score must have a cpu function")
    if device.is_gpu:
        score = Score(score.expression, derivative=derivative_of(score) if backward else None)
        check_compiles(score, device.properties.architecture)
    elif not backward:
        score = Score(score.expression, cpu=score.cpu)
    if given.score_data is None and reads_data(score):
        raise ValueError("score reads data, but score_data is None")
    return score


def _checked_score_data(data: Any, q: Strided) -> Strided | None:
    if data is None:
        return None
    found = checked(data, "score_data", q.place, [FLOAT32])
    if not is_dense(found) or found.size > MAX_INT:
        raise ValueError(
            f"score_data must be contiguous, with at most {MAX_INT:,} elements, got shape "
            f"{found.shape} and strides {found.strides}"
        )
    return found


def checked_options(
    given: Options[Any], q: Strided, cache: KvCache, *, backward: bool, padded: bool
) -> Options[Strided]:
    """A `backward` pass only reads `out` and `lse`. Decode's q is `padded`."""

    def array(
        value: Any, name: str, dtypes: list[DType], shape: tuple[int, ...], written: bool = False
    ) -> Strided | None:
        if value is None:
            return None
        return checked(value, name, q.place, dtypes, shape, written=written)

    check_new_tokens(given.new_k, given.new_v, cache)
    k_scale, v_scale = checked_scales(given.k_scale, given.v_scale, cache)
    dtype, rows, heads = q.dtype, q.shape[:-2], q.shape[-2]
    cap = given.soft_cap
    return Options(
        out=array(given.out, "out", [dtype], (*rows, heads, cache.value_dim), not backward),
        lse=array(given.lse, "lse", [FLOAT32], (*rows, heads), not backward),
        new_k=array(given.new_k, "new_k", [dtype], (*rows, cache.heads, cache.head_dim)),
        new_v=array(given.new_v, "new_v", [dtype], (*rows, cache.heads, cache.value_dim)),
        scale=cache.head_dim**-0.5 if given.scale is None else _number(given.scale, "scale"),
        sinks=array(given.sinks, "sinks", [FLOAT32, dtype], (heads,)),
        soft_cap=None if cap is None else _number(cap, "soft_cap", positive=True),
        alibi_slopes=_checked_slopes(given.alibi_slopes, q, padded),
        k_scale=k_scale,
        v_scale=v_scale,
        tree_mask=_checked_tree(given.tree_mask, q, padded),
        score=_checked_score(given, q, backward),
        score_data=_checked_score_data(given.score_data, q),
    )
