"""Decode with over 32 queries to a KV head, which Hopper gives to the prefill kernel."""

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.runtime.cuda.device import get_device

from support.arrays import assert_same_bits, host, put
from support.attention.paths import DECODE, Runner, on_paths
from support.attention.problems import Problem, random_trees, sink_logits
from support.attention.variants import Variant

pytestmark = pytest.mark.slow

MANY = Variant(8, 2, query_tokens=16)
LENGTHS, COUNTS = (1, 0, 15, 16, 17, 130, 2700), (1, 3, 16, 0, 9, 16, 13)


def drafts(**options):
    return Problem(LENGTHS, MANY, counts=COUNTS, new_tokens=True, **options)


@on_paths(*DECODE[:3])
@pytest.mark.parametrize("window", [None, 5])
@pytest.mark.parametrize("trees", [False, True], ids=["causal", "trees"])
def test_counts_and_trees(device, path, window, trees):
    options = {"tree_mask": random_trees(0, len(LENGTHS), 16)} if trees else {}
    Runner(path, drafts(window=window, sinks=sink_logits(MANY), **options), device).solve()


@on_paths(*DECODE)
def test_many_heads_of_one_token(device, path):
    Runner(path, Problem(LENGTHS, Variant(64, 1, 80), new_tokens=True), device).solve()


@pytest.mark.parametrize("layout", ["token_major", "classic"])
@pytest.mark.parametrize("fault", ["page", "length", "count"])
def test_bad_rows_get_nan_in_all_their_places(device, layout, fault):
    layer = drafts().on(device, layout)
    step, bad = {name: np.array(values) for name, values in layer.step.items()}, [4, 6]
    if fault == "page":
        step["block_table"][bad, 0] = len(layer.problem.k_pages)
    else:
        step["lengths" if fault == "length" else "query_counts"][bad] = -1, 2**20
    layer.poison(7)
    layer.attention.update(**{name: put(values, device) for name, values in step.items()})
    layer.launch()
    layer.verify(failed=bad)


def test_live_rows_past_the_end_of_q_are_reported(device):
    layer = drafts().on(device)
    layer.update()
    layer.poison(7)
    arrays = {x: layer.arguments()[x] for x in ("q", "out", "lse", "new_k", "new_v")}
    layer.launch(**{name: x[:5] for name, x in arrays.items()})
    assert np.isfinite(host(layer.out)).all()
    assert (host(layer.out)[5:] == 7).all()
    with pytest.raises(sg.StepError) as caught:
        layer.attention.check()
    assert caught.value.rows == [5, 6]


def test_one_update_serves_layers_of_both_layouts(device):
    first = drafts(unused=None).on(device)
    second = drafts(unused=None).on(device, "classic", attention=first.attention)
    with sg.record(device) as graph:
        first.launch()
        second.launch()
    for lengths in LENGTHS, (0, 0, 3, 9, 20, 77, 1500):
        second.problem.set_rows(lengths)
        first.update(lengths)
        graph.replay()
        first.verify()
        second.verify()


@pytest.mark.parametrize("layout", ["token_major", "classic"])
def test_a_loop_gives_the_bits_of_replays(device, layout):
    looped, replayed = (Problem([1600, 96], MANY, unused=None).on(device, layout) for _ in range(2))
    start = np.array([1560, 17], np.int32)
    lengths, table = put(start, device), put(looped.problem.table, device)

    def step(layer):
        for q, out in (layer.q, layer.out), (layer.out, layer.q):
            layer.launch(q=q, out=out, new_k=q[:, :, :2], new_v=q[:, :, 2:4], scale=3.0)

    looped.attention.update([], table)
    with sg.record(device) as graph:
        step(looped)
    loop = graph.loop(lengths, advance=16)
    assert (loop.run(100).wait(), loop.reason) == (3, "pages")
    for done in range(3):
        replayed.attention.update(start + 16 * done, table)
        step(replayed)
    assert np.isfinite(host(looped.q)).all()
    assert_same_bits(looped.q, replayed.q)
    assert_same_bits(looped.cache.k, replayed.cache.k)


def test_the_nodes_keep_decodes_names(device):
    layer = Problem(LENGTHS, MANY).on(device).take_step(np.int32)
    with sg.record(device) as graph:
        layer.attention.update(**layer.step)
        layer.launch()
    assert [node.name for node in graph.nodes] == ["plan", "split", "merge"]
    hopper = get_device(device).properties.capability == 90
    assert graph.nodes[1]._recorded.launch.template.name == ("prefill" if hopper else "split")
