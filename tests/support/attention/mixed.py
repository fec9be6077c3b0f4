"""Layers on `Attention`, and how its plan divided a step."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

import stepgraph as sg
from stepgraph.kernels.decode.plan import download_segments
from stepgraph.kernels.mixed.plan import Split
from stepgraph.kernels.prefill.cpu import Totals

from support.attention.problems import Problem
from support.attention.variants import PLAIN


def mixed_layer(problem, device, layout=None, **keywords):
    attention = sg.Attention(**problem.constructor(device, **keywords))
    return problem.on(device, layout, attention=attention)


def prompt_tree(
    device, queries=(1, 1, 4, 1, 2), others=((1, 0), (40, 1500), (1, 700), (0, 20)), longer=False
):
    """Rows behind one system prompt, some also behind one of two questions, and `others`.

    Gives the rows, `common`, and what `prefixes_of` should find. A GPU shares only what saves it
    some microseconds, which for small tokens takes `longer` ones. The CPU shares nothing, so a few
    short rows do.
    """
    count, unit = ((48, 2560) if longer else (72, 1024)) if device == "cuda" else (10, 64)
    rng = np.random.default_rng(0)
    places = rng.permutation(count + len(others))
    members, rows = places[:count], dict(zip(places[count:], others, strict=True))
    questions = members[: count // 5], members[-3:]
    for number, row in enumerate(members):
        old = unit * (2 + any(row in each for each in questions)) + rng.integers(unit // 8)
        new = queries[number % len(queries)]
        rows[row] = new, int(old) + new
    common = [(members, 0, 2 * unit), *((each, 2 * unit, 3 * unit) for each in questions)]
    prefixes = [(*keys, sum(rows[row][0] for row in group)) for group, *keys in common]
    return [rows[row] for row in sorted(rows)], common, sorted(prefixes)


def sharing_problem(device, variant=PLAIN, **options):
    """Of `prompt_tree`'s rows, with one query each, and the prefixes."""
    rows, common, prefixes = prompt_tree(device, [1], [(1, 0), (1, 700)])
    return Problem(rows, variant, common=common, **options), prefixes


def prefixes_of(attention):
    """`(begin, end, tokens)` of each prefix that the plan on the GPU reads once."""
    state = attention._state
    splits = state.download("splits", Split)[: state.download("totals", Totals)[0].splits]
    return sorted((x.begin, x.end, x.tokens) for x in splits if x.first_member >= 0)


def assert_shares(layer, prefixes):
    if layer.device == "cuda":
        assert prefixes_of(layer.attention) == prefixes


def kinds_of_work(attention):
    """Of the plan on the GPU."""
    state = attention._state
    totals = state.download("totals", Totals)[0]
    schedule = state.limits.schedule
    shares = download_segments(state, schedule) if schedule else []
    segments = [x for share in shares for x in share]
    found = {
        "streamed": segments,
        "streamed parts": any(each.slot >= 0 for each in segments),
        "tiles": totals.tiles,
        "tile parts": totals.split_items,
        "prefixes": prefixes_of(attention),
        "side by side": 0 < totals.workers < state.memory.place.properties.multiprocessors,
    }
    return {name for name, present in found.items() if present}


def replay_on_two_threads(graphs, torch, times):
    """Each on a stream of its own."""

    def replay(graph):
        stream = torch.cuda.Stream()
        for _ in range(times):
            graph.replay(stream=stream)
        stream.synchronize()

    sg.synchronize()
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(replay, graphs))
