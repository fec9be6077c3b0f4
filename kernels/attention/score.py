"""The score options on the host and the CPU device: score.cuh, in natural units."""

from typing import Any, NamedTuple

import numpy as np

from stepgraph.kernels.attention.options import Options
from stepgraph.kernels.common.operands import KERNELS, vector_view
from stepgraph.kernels.common.user_score import Score, reads_data, score_source
from stepgraph.runtime.arrays.dtypes import FLOAT32, HostArray
from stepgraph.runtime.arrays.strided import Strided, numpy_at
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Defined

_ScoreParams = read_struct(KERNELS / "attention/score.cuh", "ScoreParams")
_DIFFERENCE_STEP = 2**-20  # of the central difference, in float64, that stands for a derivative


class ScoreVariant(NamedTuple):
    """Which options a kernel is compiled with."""

    soft_cap: bool = False
    alibi: bool = False
    row_slopes: bool = False
    user: Score | None = None

    def config(self, invariant: bool = False) -> Config:
        """If `invariant`, each copy of the user's expression must round alike, so none is fused."""
        flags = {"kSoftCap": self.soft_cap, "kAlibi": self.alibi, "kRowSlopes": self.row_slopes}
        if self.user is None:
            return {**flags, "kScore": False, "kReadsData": False}
        # A division by a constant then costs one multiplication.
        options = "--prec-div=false", *["--fmad=false"] * invariant
        defined = Defined("UserScore", score_source(self.user), options)
        return {**flags, "kScore": True, "kReadsData": reads_data(self.user), "Score": defined}


class Pairs(NamedTuple):
    """Some of a row's queries against some of its keys."""

    row: int
    seen: HostArray  # [token, key]
    distance: HostArray  # [token, key], for ALiBi
    q_pos: HostArray
    k_pos: HostArray


def score_variant(options: Options[Strided]) -> ScoreVariant:
    slopes, capped = options.alibi_slopes, options.soft_cap is not None
    by_row = slopes is not None and slopes.ndim == 2
    return ScoreVariant(capped, slopes is not None, by_row, options.score)


def score_params(options: Options[Strided]) -> Any:
    slopes, data = options.alibi_slopes, options.score_data
    own: dict[str, Any] = {} if data is None else {"data": data, "data_size": data.size}
    if slopes is not None and slopes.ndim == 2:
        own |= {"slope_rows": slopes.shape[0], "slope_row": slopes.strides[0]}
    own |= {"scale": options.scale, "soft_cap": options.soft_cap or 0}
    return bind(_ScoreParams, alibi_slopes=vector_view(slopes), **own)


def _slopes(variant: ScoreVariant, params: Any, row: int, heads: int) -> HostArray:
    if variant.row_slopes and row >= params.slope_rows:
        return np.full(heads, np.nan, FLOAT32)
    first = params.alibi_slopes.data + row * params.slope_row
    return numpy_at(first, (heads,), FLOAT32, (params.alibi_slopes.stride,))


def _rewritten(
    score: Score, params: Any, scores: HostArray, pairs: Pairs
) -> tuple[HostArray, HostArray]:
    """The user's function gets a vector of each argument, for the keys that are seen alone."""
    token, head, key = at = np.nonzero(np.broadcast_to(pairs.seen[:, None], scores.shape))
    results, derivatives = np.zeros((2, *scores.shape), FLOAT32)
    if not len(token):
        return results, derivatives
    data = None
    if params.data:
        data = numpy_at(params.data, (params.data_size,), FLOAT32).view()
        data.flags.writeable = False
    site = np.full_like(head, pairs.row), head, pairs.q_pos[token], pairs.k_pos[key], data
    s, function, derivative = scores[at].astype(np.float64), score.cpu, score.derivative
    assert function is not None
    results[at] = function(s.copy(), *site)
    if isinstance(derivative, Score) and derivative.cpu is not None:
        derivatives[at] = derivative.cpu(s, *site)
    elif derivative is not None:
        step = _DIFFERENCE_STEP * np.maximum(np.abs(s), 1)
        derivatives[at] = (function(s + step, *site) - function(s - step, *site)) / (2 * step)
    return results, derivatives


def scores_of(
    variant: ScoreVariant, params: Any, products: HostArray, pairs: Pairs
) -> tuple[HostArray, Any]:
    """The scores of [token, head, key] products, and their derivatives by the scaled products."""
    scores, derivative = params.scale * products, 1
    if params.soft_cap:
        tanh = np.tanh(scores / params.soft_cap)
        scores, derivative = params.soft_cap * tanh, 1 - tanh * tanh
    if variant.alibi:
        slopes = _slopes(variant, params, pairs.row, products.shape[1])
        scores -= slopes[:, None] * pairs.distance[:, None].astype(FLOAT32)
    if variant.user is None:
        return scores, derivative
    scores, outer = _rewritten(variant.user, params, scores, pairs)
    return scores, derivative * outer
