"""`key_ranges` on prefill, dense attention, their gradients and `Attention`."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import assert_close, assert_same_bits, host, normal, overwrite, put
from support.attention import reference
from support.attention.backward import differentiate
from support.attention.masks import MASKS, RangedProblem, ranges_for
from support.attention.mixed import kinds_of_work, mixed_layer
from support.attention.problems import MIXED, random_trees, sink_logits
from support.attention.variants import PLAIN, PLAIN_FP8, SINGLE_SCORED

pytestmark = pytest.mark.slow
SERVING = ((1, 2100), (40, 3000), (1, 17), (4, 1500), (70, 70), (1, 0), (0, 20), (1, 700))


@pytest.mark.parametrize("mask", MASKS)
def test_prefill_and_its_gradients(device, mask):
    rows = (*MIXED, (150, 330))
    problem = RangedProblem(rows, PLAIN, MASKS[mask], spare=3, window=2, sinks=sink_logits(PLAIN))
    layer = problem.on(device)
    layer.solve()
    differentiate(layer.take_step(np.int64))


def test_with_a_soft_cap_and_alibi_in_float32(device):
    differentiate(RangedProblem(MIXED, SINGLE_SCORED, MASKS["gaps"]).on(device))


def test_dense_attention_and_its_gradients(device):
    q, k, v, d_out = (
        normal(seed, (2, n, heads, 128))
        for seed, (n, heads) in enumerate([(90, 8), (140, 2), (140, 2), (90, 8)])
    )
    ranges = np.sort(np.random.default_rng(0).integers(0, 141, (2, 90, 2)))
    arrays = [put(x, device) for x in (q, k, v)]
    backwards = put(np.ascontiguousarray(ranges.T), device).transpose(2, 1, 0)
    out, lse = sg.dense_attention(*arrays, key_ranges=backwards, return_lse=True)
    for row, (first, end) in enumerate(ranges.transpose(0, 2, 1)[..., None]):
        visible = (first <= np.arange(140)) & (np.arange(140) < end)
        keys, values = (x[row].astype(np.float64) for x in (k, v))
        assert_close(host(out)[row], reference.attend(q[row], keys, values, visible, 0)[0], 1e-2)
    given = put(d_out, device), *arrays, out, lse
    dense = sg.dense_attention_backward(*given, key_ranges=ranges)
    paged = sg.prefill_backward(*given, [[0], [1]], [140, 140], key_ranges=ranges)
    for ours, theirs in zip(dense, paged, strict=True):
        assert_same_bits(host(ours), host(theirs))


@pytest.mark.parametrize("dtype", [np.int32, np.uint32, np.int64])
def test_ranges_are_cut_to_their_row_and_a_reversed_one_is_empty(device, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    problem = RangedProblem([(6, 40)], PLAIN, MASKS["prefix"])
    pairs = [(low, high), (30, 3), (high, low), (40, 41), (39, high), (low, low)]
    problem.ranges = np.array(pairs, dtype)
    layer = problem.on(device).take_step()
    layer.step["key_ranges"] = put(problem.ranges, device)
    out, lse = layer.solve()
    assert not out[[1, 2, 3, 5]].any()
    assert np.isneginf(lse[[1, 2, 3, 5]]).all()
    differentiate(layer)


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])]
)
@pytest.mark.parametrize(
    ("variant", "mask"), [(PLAIN, "chunks"), (PLAIN, "gaps"), (PLAIN_FP8, "gaps")], ids=str
)
def test_a_serving_step(device, variant, mask):
    problem = RangedProblem(SERVING, variant, MASKS[mask], spare=3, new_tokens=True, window=9)
    layer = mixed_layer(problem, device)
    layer.solve()
    if device == "cuda" and mask == "chunks":
        assert kinds_of_work(layer.attention) >= {"streamed", "tiles"}


@pytest.mark.parametrize("order", [1, -1], ids=["rising", "falling"])
def test_keys_between_ranges_are_not_read_in_either_order(device, order):
    def mask(at, _):
        first = 10 * np.arange(len(at))[::order]
        return first, first + 4

    problem = RangedProblem([(2, 90), (40, 420)], PLAIN, mask)
    problem.on(device).solve()
    mixed_layer(problem, device).solve()


def test_long_ranges_are_split_and_shared_pages_are_right(device):
    rows = [(1, 4000), (3, 3900), (1, 3500), (1, 3600)]
    problem = RangedProblem(
        rows, PLAIN, lambda at, _: (at % 4 * 90, at - 7), shared=200, unused=None
    )
    layer = mixed_layer(problem, device)
    layer.solve()
    if device == "cuda":
        assert "tile parts" in kinds_of_work(layer.attention)


def test_one_recording_serves_steps_with_and_without_ranges(device):
    problem = RangedProblem([(40, 900)] * 3, PLAIN, None, unused=None)
    layer = mixed_layer(problem, device)
    graph = layer.record()
    for rows, mask in [
        ([(50, 900), (1, 800), (60, 60)], "two-sided"),
        ([(50, 900), (1, 800), (60, 60)], None),
        ([(1, 300), (100, 700)], "gaps"),
        ([(1, 300), (100, 700)], None),
    ]:
        problem.set_rows(rows)
        problem.ranges = mask and ranges_for(problem, MASKS[mask])
        layer.poison()
        layer.attention.update(**layer.take_step(np.int32 if mask else None).step)
        if mask:  # the update took a snapshot
            overwrite(layer.step["key_ranges"], 0)
        graph.replay()
        layer.verify()


def test_a_recorded_update_reads_the_ranges_on_each_replay(device):
    problem = RangedProblem([(30, 200), (1, 90)], PLAIN, MASKS["chunks"], unused=None)
    layer = mixed_layer(problem, device).take_step(np.int32)
    with sg.record(device) as graph:
        layer.attention.update(**layer.step)
        layer.launch()
    for mask in "documents", "gaps":
        problem.ranges = ranges_for(problem, MASKS[mask])
        layer.step["key_ranges"].copy_from(problem.ranges)
        graph.replay()
        layer.verify()


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_step_without_query_starts(device, tokens):
    problem = RangedProblem([(tokens, 300), (tokens, 0), (tokens, 77)], PLAIN, MASKS["two-sided"])
    layer = mixed_layer(problem, device, max_batch=5)
    for axes in [(3, tokens), (3,)][: 1 + (tokens == 1)]:
        ranges = problem.ranges.reshape(*axes, 2)
        layer.attention.update(problem.lengths, problem.table, key_ranges=ranges)
        out = layer.launch(q=layer.q.reshape(*axes, 8, 128), out=None, lse=None)
        problem.assert_solved(out.reshape(-1, 8, 128))
        layer.attention.check()


def test_rows_past_the_ranges_are_bad(device):
    problem = RangedProblem([(30, 200), (9, 90), (1, 50)], PLAIN, MASKS["chunks"])
    layer = mixed_layer(problem, device).take_step(np.int32)
    layer.attention.update(**layer.step | {"key_ranges": problem.ranges[:35]})
    layer.launch()
    layer.verify(failed=[1, 2])


def test_in_a_draft_tree_a_query_sees_what_both_allow(device):
    trees = random_trees(0, 2, 40).reshape(80, 40)
    rows, options = [(40, 300), (40, 45)], {"tree_mask": trees, "window": 3, "unused": None}
    problem = RangedProblem(rows, PLAIN, lambda at, n: (at - 25, n - at % 3), **options)
    mixed_layer(problem, device).solve()


def test_batch_invariance(device):
    length = 2300 if device == "cuda" else 300
    problem = RangedProblem([(50, length)], PLAIN, MASKS["gaps"])
    layer = mixed_layer(problem, device, batch_invariant=True)
    out, _ = layer.solve()
    for first, end in (0, 1), (1, 8), (8, 50):
        step = [length - 50 + end], problem.table, [0, end - first]
        layer.attention.update(*step, key_ranges=problem.ranges[first:end])
        part = layer.launch(q=layer.q[first:end], out=None, lse=None)
        assert_same_bits(host(part), out[first:end])


def test_the_profile_counts_the_keys_that_are_seen(device):
    problem = RangedProblem([(2, 600)], PLAIN, lambda at, _: (at % 2 * 500, at % 2 * 500 + 10))
    layer = problem.on(device).take_step(np.int32)
    with sg.record(device) as graph:
        layer.prefill()
    (node,) = (each for each in sg.profile(graph).nodes if each.name == "prefill")
    assert node.flops == 2 * 20 * 8 * 256


def test_a_loop_does_not_drop_the_ranges(device):
    problem = RangedProblem([(1, 30)], PLAIN, MASKS["chunks"])
    layer = mixed_layer(problem, device)
    layer.attention.update(problem.lengths, problem.table, key_ranges=problem.ranges)
    loop = layer.record().loop(lengths=put(problem.lengths, device))
    with pytest.raises(ValueError, match="the last update gave key_ranges"):
        loop.run(1)


@pytest.mark.parametrize(
    ("ranges", "error", "message"),
    [
        (np.zeros((9, 2), np.float32), TypeError, "key_ranges must have dtype"),
        (np.zeros((9, 3), int), ValueError, "key_ranges must have shape"),
        (np.zeros(18, int), ValueError, "key_ranges must have shape"),
        (np.zeros((8, 2), int), ValueError, "key_ranges (must have shape|has 8 tokens)"),
        (np.zeros((10, 2), int), ValueError, "key_ranges (must have shape|has 10 tokens)"),
        (np.zeros((1, 9, 2), int), ValueError, "key_ranges must"),
    ],
)
def test_bad_ranges_are_refused_and_the_last_step_stays(device, ranges, error, message):
    layer = mixed_layer(RangedProblem([(9, 90)], PLAIN, MASKS["two-sided"]), device)
    layer.update()
    with pytest.raises(error, match=message):
        layer.prefill(key_ranges=ranges)
    with pytest.raises(error, match=message):
        layer.attention.update(**layer.step | {"key_ranges": ranges})
    layer.launch()
    layer.verify()


def test_a_bad_page_that_a_range_reaches_raises_on_the_host(device):
    problem = RangedProblem([(2, 90)], PLAIN, MASKS["two-sided"])
    problem.ranges[0, 0] = 17
    with pytest.raises(ValueError, match=r"block_table\[0, 1\] is -1"):
        problem.on(device).prefill()
