"""The CPU kernel of sample.cu. It sorts where that bisects, with the same draws."""

from typing import Any

import numpy as np

from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32, DType, HostArray
from stepgraph.runtime.arrays.strided import numpy_at

_THREADS, _BUCKET, _REACH = 1024, 32, 32


def splitmix(bits: HostArray) -> HostArray:
    bits = bits * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    mixed: HostArray = bits ^ (bits >> 31)
    return mixed


def _race(key: HostArray, entrants: HostArray, weights: HostArray) -> int:
    """The index of the winner. Each entrant has a random number of its own."""
    uniform = ((splitmix(key + entrants.astype(np.uint64)) >> 24) + 0.5) / 2**40
    return int(np.argmax(weights / -np.log1p(-uniform)))


def _draw(logits: HostArray, params: Any, length: int) -> int:
    scores = (logits.astype(np.float64) - logits.max()) / params["temperature"]
    reach = min(-np.log(params["min_p"]), _REACH)
    ranked = np.sort(scores[scores >= -reach])[::-1]
    if 0 < params["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[params["top_k"] - 1]]
    mass = np.exp(ranked).cumsum()
    threshold = ranked[mass.searchsorted(params["top_p"] * mass[-1]) if params["top_p"] < 1 else -1]
    tokens = np.flatnonzero(scores >= threshold)
    weights, (rounds, threads) = np.exp(scores[tokens]), np.divmod(tokens // 4, _THREADS)
    buckets, members = rounds // 8 * _THREADS + threads, rounds % 8 * 4 + tokens % 4
    key = splitmix(splitmix(np.array([params["seed"]]).view(np.uint64)) + length)
    masses = np.bincount(buckets, weights)
    inside = buckets == _race(key, _BUCKET + np.arange(len(masses)), masses)
    return int(tokens[inside][_race(key, members[inside], weights[inside])])


def _penalised(logits: HostArray, counts: HostArray, params: Any) -> HostArray:
    repetition, replied = params["repetition_penalty"], (counts // 2).astype(FLOAT32)
    repeated = np.where(logits > 0, logits / repetition, logits * repetition)
    penalty = params["frequency_penalty"] * replied + params["presence_penalty"] * (replied > 0)
    penalised: HostArray = np.where(counts > 0, repeated, logits) - penalty
    return penalised


def _choose(logits: HostArray, params: Any, length: int, given: int) -> int:
    if not np.isfinite(logits.max()):
        return -1
    if params["forced"]:
        return given
    return _draw(logits, params, length) if params["temperature"] > 0 else int(logits.argmax())


def _score(logits: HostArray, token: int, ranked: HostArray) -> float:
    """Fills `ranked` with the likeliest tokens, and returns the log-probability of `token`."""
    shifted = logits.astype(np.float64) - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    if len(ranked):
        best = np.argsort(-logits, kind="stable")[: min(len(ranked), np.isfinite(logits).sum())]
        ranked["token"], ranked["logprob"] = -1, -np.inf
        ranked["token"][: len(best)], ranked["logprob"][: len(best)] = best, logprobs[best]
    return float(logprobs[token])


def sample(params_dtype: DType, alternatives_dtype: DType, args: Any) -> None:
    """`alternatives_dtype` is that of one token's array of them."""
    vectors = args.lengths, args.tokens, args.made
    lengths, tokens, made = (numpy_at(each, (args.rows,), INT32) for each in vectors)
    countdown, ended = (numpy_at(each, (1,), INT32) for each in (args.countdown, args.ended))
    shape = args.history_steps, args.history_rows
    history = numpy_at(args.history, shape, INT32)
    logprobs = numpy_at(args.logprobs, shape, FLOAT32)
    ranked = numpy_at(args.alternatives, shape + alternatives_dtype.shape, alternatives_dtype.base)
    sampling = numpy_at(args.sampling, (args.rows,), params_dtype)
    for row in np.flatnonzero(lengths > 0):
        params, length = sampling[row], int(lengths[row])
        step = (length - params["first_length"]) % args.history_steps
        raw = np.fmax(numpy_at(args.logits, (args.rows, args.pitch), FLOAT32)[row], -np.inf)
        counts = numpy_at(int(params["counts"]), raw.shape, INT32) if params["counts"] else None
        logits = raw if counts is None else _penalised(raw, counts, params)
        token = _choose(logits, params, length, int(tokens[row]))
        tokens[row], history[step, row], made[row] = token, token, step + 1
        if params["scored"]:
            wanted = ranked[step, row, : params["alternatives"]]
            logprobs[step, row] = np.nan if token < 0 else _score(raw, token, wanted)
        if token >= 0 and counts is not None:
            counts[token] += 2
        if token < 0 or token in params["stop_tokens"] or length >= params["last_length"]:
            lengths[row] = 0
            countdown -= 1
            ended |= countdown == 0
