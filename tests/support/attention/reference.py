"""Dense float64 attention, written from the definitions. It imports nothing from stepgraph.

Pages here are host arrays of `[pages, page_size, kv_heads, dim]`.
"""

import ml_dtypes
import numpy as np

FP8 = np.dtype(ml_dtypes.float8_e4m3fn)
FP8_MAX = 448.0


def _per_head(scale):
    return np.asarray(1.0 if scale is None else scale, np.float64).reshape(-1, 1)


def quantise(values, dtype, scale=None):
    """What a cache of `dtype` holds for the real `values` of `[..., kv_heads, dim]`."""
    if dtype != FP8:
        return values.astype(dtype)
    scaled = values.astype(np.float64) / _per_head(scale)
    return scaled.clip(-FP8_MAX, FP8_MAX).astype(np.float32).astype(FP8)


def dequantise(stored, scale=None):
    return stored.astype(np.float64) * _per_head(scale)


def locate(table_row, tokens, page_size):
    """The index into the pages of some tokens of one row."""
    tokens = np.asarray(tokens, np.int64)
    return np.asarray(table_row)[tokens // page_size], tokens % page_size


def attend(
    q,
    k,
    v,
    visible,
    distance,
    scale=None,
    soft_cap=None,
    alibi_slopes=None,
    sinks=None,
    rewrite=None,
):
    """`(out, lse)` for q `[queries, heads, dim]` and k, v `[keys, kv_heads, dim]`.

    `visible` and `distance` are `[queries, keys]`. `rewrite(scores, head)` gives other scores.
    """
    queries, heads, dim = q.shape
    group = heads // k.shape[1]
    out = np.zeros((queries, heads, v.shape[2]))
    lse = np.empty((queries, heads))
    k, v = (np.ascontiguousarray(x.transpose(1, 0, 2)) for x in (k, v))
    for head in range(heads):
        scores = q[:, head].astype(np.float64) @ k[head // group].T
        scores *= dim**-0.5 if scale is None else scale
        if soft_cap is not None:
            scores = soft_cap * np.tanh(scores / soft_cap)
        if alibi_slopes is not None:
            scores -= float(alibi_slopes[head]) * distance
        if rewrite is not None:
            scores = rewrite(scores, head)
        scores[~visible] = -np.inf
        sink = -np.inf if sinks is None else float(sinks[head])
        peak = scores.max(axis=1, initial=sink)
        peak[np.isneginf(peak)] = 0.0
        weights = np.exp(scores - peak[:, None])
        total = weights.sum(axis=1) + np.exp(sink - peak)
        out[:, head] = weights @ v[head // group] / np.where(total == 0, 1.0, total)[:, None]
        with np.errstate(divide="ignore"):
            lse[:, head] = peak + np.log(total)
    return out, lse


def visibility(queries, length, causal=True, window=None, tree=None):
    """`(visible, distance)` between a row's `length` keys and its last `queries` tokens.

    `tree` says which of those tokens see each other, and a token's position is then its depth.
    """
    query, key = np.arange(length - queries, length), np.arange(length)
    visible = query[:, None] >= key if causal else np.ones((queries, length), bool)
    if tree is not None:
        live, old = np.flatnonzero(query >= 0), max(length - queries, 0)
        sees = visible[live, old:] = tree[np.ix_(live, live)]
        query[live] = key[old:] = old + sees.sum(axis=1) - sees.diagonal()
    distance = query[:, None] - key
    if window is not None:
        visible &= distance < window
    return visible, distance if causal else np.abs(distance)
