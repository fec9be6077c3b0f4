"""`Attention` on steps that mix decodes, drafts and prompts."""

import numpy as np
import pytest
from hypothesis import given, note, seed
from hypothesis import strategies as st

import stepgraph as sg
from stepgraph.kernels.prefill.cpu import Totals
from stepgraph.runtime.arrays.dtypes import INT32

from support.arrays import assert_same_bits, host, put
from support.attention.mixed import kinds_of_work, mixed_layer, replay_on_two_threads
from support.attention.problems import Problem, sink_logits
from support.attention.strategies import drawing, scales_for
from support.attention.variants import FORWARD_VARIANTS, PLAIN, PLAIN_FP8
from support.bad_input import raises_naming

# Decodes, a turn on a long context, a draft, a prompt, an empty row, and no queries
SERVING = ((1, 2100), (40, 3000), (1, 17), (4, 1500), (70, 70), (1, 0), (0, 20), (1, 700))


@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])]
)
@pytest.mark.parametrize("variant", [PLAIN, PLAIN_FP8], ids=str)
@pytest.mark.slow
def test_every_kind_of_row_in_one_step(device, variant):
    problem = Problem(SERVING, variant, spare=3, new_tokens=True, sinks=sink_logits(variant))
    layer = mixed_layer(problem, device)
    layer.solve()
    if device == "cuda":
        assert kinds_of_work(layer.attention) >= {"streamed parts", "tiles", "tile parts"}


@pytest.mark.slow
def test_one_recording_serves_every_mix(device):
    layer = mixed_layer(Problem([(40, 3000)] * 4, PLAIN, unused=None), device)
    with sg.record(device) as graph:
        layer.launch()
        layer.launch()
    steps = [
        ([(1, 3000), (1, 5), (1, 0), (1, 900)], {"streamed"}),
        ([(40, 3000)], {"tile parts"}),
        ([(0, 0)], set()),
        ([(100, 100), (1, 2999), (2, 3000), (57, 600)], {"streamed", "tiles", "tile parts"}),
        ([(30, 30), (30, 40)], {"tiles"}),
    ]
    for rows, kinds in steps:
        layer.poison()
        layer.update(rows)
        graph.replay()
        layer.verify()
        if device == "cuda":
            assert kinds_of_work(layer.attention) - {"streamed parts", "side by side"} == kinds


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    "rows",
    [[(1, 40), (2, 50)] * 300, [(1, 30)] * 300 + [(9, 5000)] + [(1, 30)] * 300 + [(5, 4000)]],
    ids=["many-tiled", "few-tiled"],
)
def test_more_rows_than_the_plan_has_threads(rows):
    mixed_layer(Problem(rows, PLAIN, new_tokens=True), "cuda").solve()


@pytest.mark.gpu
@pytest.mark.slow
def test_two_threads_replay_overlapping_kernels_on_two_streams(torch):
    rows = [(1, 3000)] * 24 + [(600, 1500)]
    layers = [mixed_layer(Problem(rows, PLAIN, seed=n), "cuda") for n in range(2)]
    for layer in layers:
        layer.update()
    graphs = [layer.record() for layer in layers]
    replay_on_two_threads(graphs, torch, 50)
    for layer in layers:
        layer.verify()
        overlaps = layer.attention._device.properties.programmatic_edges
        assert ("side by side" in kinds_of_work(layer.attention)) == overlaps


@pytest.mark.gpu
@pytest.mark.slow
def test_any_number_of_prefill_workers_gives_the_same_bits():
    layer = mixed_layer(Problem([(1, 3000)] * 8 + [(600, 600)] * 5, PLAIN), "cuda")
    layer.solve()
    expected, totals = host(layer.out).copy(), layer.attention._state.sections["totals"]
    count = sg.Array.of(totals.part(Totals.workers.offset, (1,), INT32))
    for workers in range(1, 1 + totals.place.properties.multiprocessors):
        layer.poison()
        count.fill(workers)
        layer.launch()
        assert_same_bits(layer.out, expected)
        assert host(count) == [workers]


@pytest.mark.parametrize("row", [0, 1, 2, 3, 4], ids=[f"{n}-of-{m}" for n, m in SERVING[:5]])
@pytest.mark.parametrize("fault", ["page", "length"])
@pytest.mark.slow
def test_a_bad_row_gets_nan_and_damages_nothing(device, row, fault):
    layer = mixed_layer(Problem(SERVING, PLAIN, new_tokens=True), device)
    step = {name: values.copy() for name, values in layer.step.items()}
    if fault == "page":
        step["block_table"][row, 0] = len(layer.problem.k_pages)
    else:
        step["lengths"][row] = -5
    layer.attention.update(**{name: put(values, device) for name, values in step.items()})
    layer.launch()
    layer.verify(failed=[row])


def test_rows_past_the_end_of_q_get_nan_and_write_nothing_there(device):
    layer = mixed_layer(Problem([(1, 900), (6, 3000), (1, 2000), (1, 0)], PLAIN), device)
    layer.update()
    layer.poison(7)
    layer.launch(q=layer.q[:4], out=layer.out[:4], lse=layer.lse[:4])
    out = host(layer.out).astype(np.float32)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1:4]).all()
    assert (out[4:] == 7).all()
    with pytest.raises(sg.StepError) as caught:
        layer.attention.check()
    assert caught.value.rows == [1, 2, 3]


def test_without_starts_each_row_has_one_query(device):
    problem = Problem([(1, 2000), (1, 0), (1, 33)], PLAIN, spare=2, new_tokens=True)
    layer = mixed_layer(problem, device)
    layer.attention.update(problem.lengths, problem.table)
    layer.launch()
    layer.verify()


def test_an_even_q_needs_no_starts_and_refuses_them(device):
    problem = Problem([(3, 1200), (3, 33)], PLAIN)
    layer = mixed_layer(problem, device)
    even = {x: getattr(layer, x).reshape(2, 3, *getattr(layer, x).shape[1:]) for x in ("q", "out")}
    layer.attention.update(problem.lengths, problem.table)
    layer.launch(**even, lse=None)
    problem.assert_solved(layer.out)
    layer.update()
    with raises_naming("query_starts"):
        layer.launch(**even, lse=None)


@pytest.mark.parametrize("update", [False, True], ids=["planned", "recorded-update"])
def test_a_loop_gives_the_bits_of_replays(device, update):
    problems = (Problem([(1, 1008), (1, 48)], PLAIN, unused=None) for _ in range(2))
    looped, replayed = (mixed_layer(problem, device) for problem in problems)
    start = np.array([1003, 14], np.int32)
    lengths, table = put(start, device), put(looped.problem.table, device)

    def step(layer):
        for q, out in (layer.q, layer.out), (layer.out, layer.q):
            layer.launch(q=q, out=out, new_k=q[:, :2], new_v=q[:, 2:4], scale=3.0)

    looped.attention.update([], table)
    with sg.record(device) as graph:
        if update:
            looped.attention.update(lengths, table)
        step(looped)
    loop = graph.loop(lengths)
    assert (loop.run(100).wait(), loop.reason) == (6, "pages")
    for done in range(6):
        replayed.attention.update(start + done, table)
        step(replayed)
    assert np.isfinite(host(looped.q)).all()
    assert_same_bits(looped.q, replayed.q)
    assert_same_bits(looped.cache.k, replayed.cache.k)


@pytest.mark.parametrize("recorded", [False, True], ids=["planned", "recorded-update"])
def test_a_loop_never_drops_the_starts_of_the_last_update(device, recorded):
    layer = mixed_layer(Problem([(2, 20), (2, 35)], PLAIN), device)
    step = {name: put(host(value), device) for name, value in layer.step.items()}
    layer.attention.update(**step)
    with sg.record(device) as graph:
        if recorded:
            layer.attention.update(**step)
        layer.launch()
    loop = graph.loop(step["lengths"], advance=2)
    if recorded:
        assert loop.run(1).wait() == 1
        layer.verify()
        return
    with raises_naming("query_starts"):
        loop.run(1)
    assert host(step["lengths"]).tolist() == [20, 35]
    layer.attention.update(step["lengths"])
    assert loop.run(1).wait() == 1


def test_a_given_workspace_is_used_within_its_stated_size(device):
    problem = Problem(SERVING, PLAIN)
    size = sg.Attention.workspace_size(**problem.constructor(device))
    memory = put(np.full(size + 256, 0xFF, np.uint8), device)
    layer = mixed_layer(problem, device, workspace=memory[:size])
    layer.solve()
    assert layer.attention.workspace_bytes == size
    assert (host(memory)[size:] == 0xFF).all()
    if device == "cuda":
        assert (host(memory) != 0xFF).any()
        with raises_naming("workspace"):
            mixed_layer(problem, device, workspace=memory[: size - 1])


@pytest.mark.parametrize("make", [sg.Attention, sg.Attention.workspace_size])
@pytest.mark.parametrize(
    "change",
    [{"max_tokens": 0}, {"causal": "x"}, {"batch_invariant": "no"}, {"query_tokens": 4}],
    ids=str,
)
def test_a_bad_keyword_is_named(make, change):
    with raises_naming(*change):
        make(**Problem([(1, 5)], PLAIN).constructor("cpu", **change))


@st.composite
def mixes(draw, variant, device):
    longest, most = 3000 if device == "cuda" else 300, min(140, 800 // variant.query_heads)
    if variant.head_dim > 256:  # the reference takes longer
        longest, most = longest // 2, min(most, 70)
    keys = st.sampled_from([longest, 0, 1, 1024, 1025]).map(lambda n: min(n, longest))
    queries = st.sampled_from([1, 4, 0, most]) | st.integers(0, most)
    rows = draw(st.lists(st.tuples(queries, keys | st.integers(0, longest)), max_size=5))
    for row in (1, longest - 7), (most // 2, longest - 100):
        rows.insert(draw(st.integers(0, len(rows))), row)
    options = {
        "causal": not draw(st.booleans()),
        "window": draw(st.none() | st.integers(1, 20) | st.integers(21, longest)),
        "spare": draw(st.sampled_from([0, 1, 70])),
        "new_tokens": not draw(st.booleans()),
        "sinks": draw(st.sampled_from([None, sink_logits(variant)])),
        "seed": draw(st.integers(0, 2**16)),
    }
    options |= draw(scales_for(variant))
    layout = draw(st.sampled_from(variant.layouts[:1] + variant.layouts[1:] * variant.aligned))
    note(f"Problem({rows}, {variant!r}, **{options}), {layout}")
    return mixed_layer(Problem(rows, variant, **options), device, layout)


@pytest.mark.slow
@pytest.mark.parametrize("variant", FORWARD_VARIANTS, ids=str)
def test_any_mix(device, variant):
    @seed(FORWARD_VARIANTS.index(variant))
    @drawing(6 if device == "cuda" else 2, device)
    @given(st.data())
    def run(data):
        data.draw(mixes(variant, device)).solve()

    run()
