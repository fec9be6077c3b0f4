"""The masks benchmark: `key_ranges` and a `Score`, each beside its built-in equivalent."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import BFLOAT16
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.results import Measurement, WrongResult
from stepgraph.tools.measure.random_fill import fill_normal
from stepgraph.tools.measure.reference import TOLERANCES, worst_error
from stepgraph.tools.measure.timing import settle, time_replays

_QUERY_HEADS, _KV_HEADS, _HEAD_DIM, _PAGE_SIZE = 32, 8, 128, 16
_CAP = 30
_CAPPED = sg.Score(f"{_CAP} * tanhf(s / {_CAP})", cpu=lambda s, *_: _CAP * np.tanh(s / _CAP))
_CPU_SHARE = 64  # the CPU takes one in this many tokens
_CALLS_PER_REPLAY, _CHECKED_TOKENS = 4, 64


class _Step(NamedTuple):
    """Rows of equal length, one after another in the same pages."""

    rows: int
    queries: int
    keys: int
    chunk: int = 0  # if not 0, `key_ranges` give a causal mask within chunks of this many
    options: dict[str, Any] | None = None


def _timed(step: _Step, arrays: list[sg.Array], device: Device) -> tuple[Any, np.ndarray]:
    """The time of a layer, and a sample of its results."""
    rows, queries, keys, chunk, options = step
    q, k_pages, v_pages, out = arrays
    attention = sg.Attention(
        query_heads=_QUERY_HEADS,
        kv_heads=_KV_HEADS,
        head_dim=_HEAD_DIM,
        page_size=_PAGE_SIZE,
        max_batch=rows,
        max_length=keys,
        max_tokens=rows * queries,
        device=device,
    )
    table = np.random.default_rng(0).permutation(len(k_pages)).reshape(rows, -1)
    positions = np.tile(np.arange(keys - queries, keys), rows)
    ranges = np.stack([positions // chunk * chunk, positions + 1], 1) if chunk else None
    with attention:
        attention.update([keys] * rows, table, queries * np.arange(rows + 1), key_ranges=ranges)
        with sg.record(device, chain_layers=False) as graph:
            for _ in range(_CALLS_PER_REPLAY):
                attention(q, k_pages, v_pages, out=out, **options or {})
        with graph:
            settle(graph.replay, device)
            out.fill(math.nan)
            timing = time_replays(graph.replay, device, _CALLS_PER_REPLAY)
            return timing, out[:: max(len(out) // _CHECKED_TOKENS - 1, 1)].numpy()


def _compare(
    name: str, bar: float, built_in: _Step, given: _Step, device: Device
) -> Iterator[Measurement]:
    tokens, pages = given.rows * given.queries, given.rows * given.keys // _PAGE_SIZE
    q, cache = (tokens, _QUERY_HEADS, _HEAD_DIM), (pages, _PAGE_SIZE, _KV_HEADS, _HEAD_DIM)
    arrays = [sg.empty(shape, BFLOAT16, device) for shape in (q, cache, cache, q)]
    for seed, array in enumerate(arrays[:3]):
        fill_normal(array, seed)
    (theirs, expected), (ours, found) = (_timed(x, arrays, device) for x in (built_in, given))
    if not (error := worst_error(found, expected.astype(np.float32))) <= TOLERANCES[BFLOAT16]:
        raise WrongResult(f"Wrong result: {name} differs from the built-in one by {error:.2%}.")
    yield Measurement.timed(f"{name}: built in", theirs)
    yield Measurement.timed(f"{name}: given", ours)
    yield Measurement(
        f"{name}: given / built in", round(ours.median / theirs.median, 3), "times", bar=bar
    )


def _size(tokens: int, device: Device) -> int:
    return tokens if device.is_gpu else tokens // _CPU_SHARE


def _causal(device: Device) -> Iterator[Measurement]:
    step = _Step(1, tokens := _size(8192, device), tokens)
    name = f"a causal mask as key_ranges, {tokens:,} tokens"
    return _compare(name, 1.05, step, step._replace(chunk=tokens), device)


def _chunks(device: Device) -> Iterator[Measurement]:
    prompts = _Step(16, chunk := _size(2048, device), chunk)
    name = f"16 chunks of {chunk:,} as key_ranges, or as prompts"
    return _compare(name, 1.25, prompts, _Step(1, 16 * chunk, 16 * chunk, chunk), device)


def _soft_cap(decodes: bool, device: Device) -> Iterator[Measurement]:
    keys = _size(8192, device)
    step = _Step(32, 1, keys) if decodes else _Step(1, keys, keys)
    name = f"a soft cap as a Score, {'32 decodes on' if decodes else 'a prompt of'} {keys:,} tokens"
    steps = (step._replace(options=x) for x in ({"soft_cap": _CAP}, {"score": _CAPPED}))
    return _compare(name, 1.05, next(steps), next(steps), device)


GROUPS: dict[str, Callable[[Device], Iterator[Measurement]]] = {
    "causal": _causal,
    "chunks": _chunks,
    "cap-prefill": functools.partial(_soft_cap, False),
    "cap-decode": functools.partial(_soft_cap, True),
}
