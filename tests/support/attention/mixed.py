"""Layers on `Attention`, and how its plan divided a step."""

import stepgraph as sg
from stepgraph.kernels.decode.plan import download_segments
from stepgraph.kernels.mixed.plan import Split
from stepgraph.kernels.prefill.cpu import Totals


def mixed_layer(problem, device, layout=None, **keywords):
    attention = sg.Attention(**problem.constructor(device, **keywords))
    return problem.on(device, layout, attention=attention)


def prefixes_of(attention):
    """`(begin, end, tokens)` of each prefix that the plan on the GPU reads once."""
    state = attention._state
    splits = state.download("splits", Split)[: state.download("totals", Totals)[0].splits]
    return sorted((x.begin, x.end, x.tokens) for x in splits if x.first_member >= 0)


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
