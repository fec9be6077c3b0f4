"""Rows whose tables begin with the same pages. On a GPU, the plan must really share them."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import assert_same_bits, assert_same_results, host, put
from support.attention.mixed import (
    assert_shares,
    mixed_layer,
    prefixes_of,
    prompt_tree,
    replay_on_two_threads,
    sharing_problem,
)
from support.attention.paths import DECODE, Runner, on_paths
from support.attention.problems import Problem, packed_trees, random_trees, sink_logits
from support.attention.variants import (
    LATENT,
    LATENT_FP8,
    PLAIN,
    PLAIN_FP8,
    RECORDS,
    SCORED,
    SINGLE_SCORED,
    UNALIGNED,
    Variant,
)
from support.bad_input import raises_naming

pytestmark = pytest.mark.slow


def served(device, variant=PLAIN, queries=(1, 1, 2, 1), **options):
    rows, common, prefixes = prompt_tree(device, queries, longer=variant in (LATENT_FP8, RECORDS))
    return Problem(rows, variant, common=common, **options), prefixes


@pytest.mark.parametrize(
    "variant",
    [PLAIN, PLAIN_FP8, SCORED, SINGLE_SCORED, UNALIGNED, LATENT, LATENT_FP8, RECORDS],
    ids=str,
)
def test_decodes_and_drafts_behind_nested_prefixes(device, variant):
    scales = {"k_scale": 0.25} if variant in (PLAIN_FP8, LATENT_FP8) else {}
    options = {"spare": 3, "new_tokens": True, "sinks": sink_logits(variant)} | scales
    problem, prefixes = served(device, variant, **options)
    layer = mixed_layer(problem, device)
    layer.solve()
    assert_shares(layer, prefixes)


@pytest.mark.gpu
@pytest.mark.sanitize
def test_a_group_that_is_small_enough_for_the_sanitizers():
    rows, common = [(1, 4100), (2, 4200)] * 4, [(np.arange(8), 0, 4096)]
    layer = mixed_layer(Problem(rows, Variant(), common=common, new_tokens=True), "cuda")
    layer.solve()
    assert_shares(layer, [(0, 4096, 12)])


@pytest.mark.parametrize("mask", ["causal", "trees", "both ways"])
def test_a_window_that_ends_inside_the_prefix_with_alibi(device, mask):
    rows, common, prefixes = prompt_tree(device, [1, 4, 7])
    options = {"tree_mask": packed_trees(0, rows, 7)} if mask == "trees" else {}
    window, causal = prefixes[0][1] * 9 // 10, mask != "both ways"
    problem = Problem(rows, SCORED, common=common, window=window, causal=causal, **options)
    layer = mixed_layer(problem, device)
    layer.solve()
    if device == "cuda":
        found = prefixes_of(layer.attention)
        assert 0 < found[0][0] < 400
        assert [x[1:] for x in found] == [x[1:] for x in prefixes]


@pytest.mark.parametrize("frees", [False, True], ids=["kept", "freed"])
def test_a_prefix_that_the_window_has_left_is_not_read(device, frees):
    """Freed pages are all -1, so those rows' tables also begin alike."""
    rows, common, _ = prompt_tree(device, [1, 2])
    layer = mixed_layer(Problem(rows, PLAIN, common=() if frees else common, window=3), device)
    layer.solve()
    assert_shares(layer, [])


@pytest.mark.parametrize("pages", [0, 1, 2])
def test_a_page_or_two_are_not_worth_sharing(device, pages):
    rows = [(1, 300)] * (200 if device == "cuda" else 4)
    layer = mixed_layer(Problem(rows, PLAIN, shared=pages), device)
    layer.solve()
    assert_shares(layer, [])


def test_later_pages_are_not_shared_without_the_first(device):
    rows, common, _ = prompt_tree(device)
    common = [(members, max(begin, 16), end) for members, begin, end in common]
    layer = mixed_layer(Problem(rows, PLAIN, common=common), device)
    layer.solve()
    assert_shares(layer, [])


def test_sharing_can_be_turned_off(device):
    problem, _ = served(device)
    layer = mixed_layer(problem, device, share_prefixes=False)
    layer.solve()
    assert_shares(layer, [])
    for make in sg.Attention, sg.Attention.workspace_size:
        with raises_naming("share_prefixes"):
            make(**problem.constructor(device, share_prefixes="no"))


@pytest.mark.parametrize("place", [0, 5], ids=["leader", "member"])
@pytest.mark.parametrize("fault", ["own page", "shared page", "length"])
def test_a_bad_row_of_a_group_gets_nan_and_damages_nothing(device, place, fault):
    rows, common, _ = prompt_tree(device)
    layer = mixed_layer(Problem(rows, PLAIN, common=common, new_tokens=True), device)
    step, row = {name: x.copy() for name, x in layer.step.items()}, sorted(common[0][0])[place]
    if fault == "length":
        step["lengths"][row] = 1 << 30
    else:
        column = (rows[row][1] - 1) // 16 if fault == "own page" else 3
        step["block_table"][row, column] = len(layer.problem.k_pages)
    layer.attention.update(**{name: put(values, device) for name, values in step.items()})
    layer.launch()
    layer.verify(failed=[row])
    assert device == "cpu" or len(prefixes_of(layer.attention)) == 3


@pytest.mark.parametrize("page", [-1, 2**31 - 1])
def test_a_bad_page_that_a_group_shares_fails_all_its_rows(device, page):
    rows, common, prefixes = prompt_tree(device)
    layer = mixed_layer(Problem(rows, PLAIN, common=common, new_tokens=True), device)
    (members, begin, _), table = common[1], layer.problem.table.copy()
    table[members, begin // 16 + 1] = page
    layer.attention.update(**layer.step | {"block_table": put(table, device)})
    layer.launch()
    layer.verify(failed=members.tolist())
    assert_shares(layer, prefixes)


def test_members_past_the_end_of_q_get_nan_and_write_nothing_there(device):
    problem, prefixes = sharing_problem(device)
    layer, kept = mixed_layer(problem, device), len(problem.q) - 5
    expected, _ = layer.solve()
    layer.poison(7)
    layer.launch(q=layer.q[:kept], out=layer.out[:kept], lse=layer.lse[:kept])
    assert_same_bits(host(layer.out)[:kept], expected[:kept])
    assert (host(layer.out)[kept:] == 7).all()
    assert (host(layer.lse)[kept:] == 7).all()
    with pytest.raises(sg.StepError) as caught:
        layer.attention.check()
    assert caught.value.rows == [*range(kept, kept + 5)]
    assert_shares(layer, prefixes)


def test_out_may_be_q(device):
    problem, prefixes = served(device)
    layer = mixed_layer(problem, device)
    expected, _ = layer.solve()
    assert_same_bits(layer.launch(out=layer.q), expected)
    assert_shares(layer, prefixes)


def test_the_step_after_a_broken_one_shares_again(device):
    problem, prefixes = served(device)
    layer = mixed_layer(problem, device)
    expected, starts = layer.solve(), problem.starts.copy()
    starts[5] = 0
    layer.attention.update(**layer.step | {"query_starts": put(starts, device)})
    layer.launch()
    assert np.isnan(host(layer.out)).all()
    with pytest.raises(sg.StepError):
        layer.attention.check()
    assert_same_results(layer.solve(), expected)
    assert_shares(layer, prefixes)


@pytest.mark.parametrize(
    ("variant", "window"),
    [(PLAIN, None), (PLAIN, 1900), (PLAIN_FP8, None), (LATENT, None)],
    ids=str,
)
def test_batch_invariance_gives_the_same_bits_shared_or_not(device, variant, window):
    problem, prefixes = served(device, variant, window=window, sinks=sink_logits(variant))
    shared, apart = (
        mixed_layer(problem, device, batch_invariant=True, share_prefixes=share)
        for share in (True, False)
    )
    assert_same_results(shared.solve(), apart.solve())
    if device == "cuda":
        assert [x[1:] for x in prefixes_of(shared.attention)] == [x[1:] for x in prefixes]


def test_batch_invariance_shares_whole_chunks_only(device):
    count, keys = (64, 2600) if device == "cuda" else (3, 300)
    common = [(np.arange(count), 0, keys)]
    problem = Problem([(1, keys + n + 1) for n in range(count)], PLAIN, common=common)
    shared = mixed_layer(problem, device, batch_invariant=True)
    out, _ = shared.solve()
    assert_shares(shared, [(0, 2048, count)])
    shared.update(problem.rows[:1])
    shared.launch()
    assert_same_bits(host(shared.out)[0], out[0])


def test_groups_change_between_replays_of_one_recording(device):
    count, keys = (64, 2048) if device == "cuda" else (8, 64)
    half, rows = count // 2, np.arange(count)
    common = [(rows[:half], 0, keys), (rows[half:], 0, keys)]
    problem = Problem([(2, keys + 40)] * count, PLAIN, common=common, unused=None)
    layer, table = mixed_layer(problem, device), problem.table.copy()
    with sg.record(device) as graph:
        layer.launch()
        layer.launch()
    for queries, models, groups in [
        (1, rows, [half, half]),
        (2, rows * 0, [2 * count]),
        (1, None, []),
        (1, np.where(rows % 4, 0, half), [count // 4, 3 * count // 4]),
    ]:
        problem.table[:] = table
        if models is None:
            problem.table[:, 0] = table[:, -1]
        else:
            problem.table[:, : keys // 16] = table[models, : keys // 16]
        layer.poison()
        layer.update([(queries, keys + 9)] * count)
        graph.replay()
        layer.verify()
        assert_shares(layer, [(0, keys, tokens) for tokens in groups])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [300, 1100])
def test_more_rows_than_the_plan_has_threads_and_than_it_searches(count):
    rows = np.arange(count)
    common = [(rows[first::3], 0, 512) for first in range(3)]
    problem = Problem([(1 + (n % 7 == 0), 520 + n % 9) for n in rows], PLAIN, common=common)
    layer = mixed_layer(problem, "cuda")
    layer.solve()
    tokens = np.diff(problem.starts)[:1024]
    assert_shares(layer, sorted((0, 512, tokens[first::3].sum()) for first in range(3)))


@pytest.mark.gpu
def test_rows_that_part_one_after_another():
    """More forks on one path than the plan has levels."""
    rows = np.arange(48)
    common = [(rows[n:], 0, 1024 + 272 * n // 2) for n in range(0, 46, 2)]
    lengths = [(1, 1300 + 272 * (n // 2)) for n in rows]
    layer = mixed_layer(Problem(lengths, PLAIN, common=common, new_tokens=True), "cuda")
    layer.solve()
    assert 3 < len(prefixes_of(layer.attention)) <= 8


def test_an_even_q(device):
    rows, common, _ = prompt_tree(device, [3], [(3, 700)])
    layer = mixed_layer(Problem(rows, PLAIN, common=common, new_tokens=True), device)
    layer.attention.update(layer.problem.lengths, layer.problem.table)
    arrays = {x: layer.arguments()[x] for x in ("q", "out", "lse", "new_k", "new_v")}
    even = {name: x.reshape(len(rows), 3, *x.shape[1:]) for name, x in arrays.items()}
    for _ in range(2):
        layer.poison()
        layer.launch(**even)
        layer.verify()


@pytest.mark.parametrize("kind", ["mixed", "decode"])
def test_a_loop_gives_the_bits_of_replays(device, kind):
    def make():
        problem, prefixes = sharing_problem(device, unused=None)
        path = "prefill-mixed" if kind == "mixed" else "decode-object"
        return Runner(path, problem, device, share_prefixes=True), prefixes

    (looped, prefixes), (replayed, _) = make(), make()
    old = looped.problem.lengths
    start = np.where(old, (old - 1) // 16 * 16 + 3, 0).astype(np.int32)
    lengths, table = put(start, device), put(looped.problem.table, device)

    def step(layer):
        for q, out in (layer.q, layer.out), (layer.out, layer.q):
            layer.launch(q=q, out=out, new_k=q[:, :2], new_v=q[:, 2:4], scale=3.0)

    looped.attention.update([], table)
    with sg.record(device) as graph:
        step(looped)
    assert graph.loop(lengths).run(3).wait() == 3
    for done in range(3):
        replayed.attention.update(start + done * (start > 0), table)
        step(replayed)
    assert np.isfinite(host(looped.q)).all()
    assert_same_bits(looped.q, replayed.q)
    assert_same_bits(looped.cache.k, replayed.cache.k)
    assert_shares(looped, prefixes)


@on_paths(*DECODE)
def test_decode_shares_when_asked(device, path):
    problem, prefixes = sharing_problem(device, new_tokens=True)
    runner = Runner(path, problem, device, share_prefixes=True)
    runner.solve()
    if path != "decode":
        assert_shares(runner, prefixes)


@pytest.mark.parametrize("layout", ["token_major", "classic"])
def test_decode_shares_between_draft_trees(device, layout):
    rows, common, prefixes = prompt_tree(device, [4, 1, 3], [(2, 0), (0, 700)])
    counts, lengths = zip(*rows, strict=True)
    options = {"counts": counts, "tree_mask": random_trees(0, len(rows), 4), "new_tokens": True}
    problem = Problem(lengths, Variant(8, 2, query_tokens=4), common=common, **options)
    layer = problem.on(device, layout, share_prefixes=True)
    layer.solve()
    assert_shares(layer, prefixes)


@pytest.mark.gpu
def test_two_threads_plan_and_share_on_two_streams(torch):
    problems = [served("cuda", seed=n) for n in range(2)]
    layers = [mixed_layer(x, "cuda").take_step(np.int32) for x, _ in problems]
    graphs = []
    for layer in layers:
        with sg.record("cuda") as graph:
            layer.attention.update(**layer.step)
            layer.launch()
        graphs.append(graph)
    replay_on_two_threads(graphs, torch, 200)
    for layer, (_, prefixes) in zip(layers, problems, strict=True):
        layer.verify()
        assert_shares(layer, prefixes)
