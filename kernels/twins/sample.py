"""model/sample.cu. It sorts where the kernel bisects, and draws the same random numbers."""

from typing import Any

import numpy as np

from stepgraph.runtime.dtypes import FLOAT32, INT32, DType, HostArray
from stepgraph.runtime.strided import numpy_at

_THREADS, _GROUP, _REACH = 1024, 32, 32


def _mix(bits: HostArray) -> HostArray:
    bits = bits * 0x9E3779B97F4A7C15
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    mixed: HostArray = bits ^ (bits >> 31)
    return mixed


def _race(key: HostArray, entrants: HostArray, weights: HostArray) -> int:
    """The index of the winner. Each entrant has a random number of its own."""
    uniform = ((_mix(key + entrants.astype(np.uint64)) >> 24) + 0.5) / 2**40
    return int(np.argmax(weights / -np.log1p(-uniform)))


def _draw(logits: HostArray, choice: Any, length: int) -> int:
    scores = (logits.astype(np.float64) - logits.max()) / choice["temperature"]
    ranked = np.sort(scores[scores >= -_REACH])[::-1]
    if 0 < choice["top_k"] < len(ranked):
        ranked = ranked[ranked >= ranked[choice["top_k"] - 1]]
    mass = np.exp(ranked).cumsum()
    least = ranked[mass.searchsorted(choice["top_p"] * mass[-1]) if choice["top_p"] < 1 else -1]
    tokens = np.flatnonzero(scores >= least)
    weights, (rounds, threads) = np.exp(scores[tokens]), np.divmod(tokens // 4, _THREADS)
    groups, members = rounds // 8 * _THREADS + threads, rounds % 8 * 4 + tokens % 4
    key = _mix(_mix(np.array([choice["seed"]]).view(np.uint64)) + length)
    masses = np.bincount(groups, weights)
    inside = groups == _race(key, _GROUP + np.arange(len(masses)), masses)
    return int(tokens[inside][_race(key, members[inside], weights[inside])])


def sample(choice_dtype: DType, args: Any) -> None:
    lengths, tokens = (numpy_at(each, (args.rows,), INT32) for each in (args.lengths, args.tokens))
    history = numpy_at(args.history, (args.rows, args.history_size), INT32)
    choices = numpy_at(args.choices, (args.rows,), choice_dtype)
    for row in np.flatnonzero(lengths > 0):
        choice, length = choices[row], int(lengths[row])
        logits = np.fmax(numpy_at(args.logits, (args.rows, args.pitch), FLOAT32)[row], -np.inf)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):
            token = -1
        elif choice["temperature"] > 0:
            token = _draw(logits, choice, length)
        tokens[row] = history[row, length % args.history_size] = token
        if token < 0 or token in choice["stop_tokens"] or length >= choice["last_length"]:
            lengths[row] = 0
            numpy_at(args.ended, (1,), INT32)[0] = 1
