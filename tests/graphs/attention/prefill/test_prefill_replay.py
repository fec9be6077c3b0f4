"""`PrefillAttention` and `prefill` in recordings, in PyTorch's graphs and on streams."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import assert_same_bits, host, nans, normal, put
from support.attention.problems import MIXED, Problem
from support.attention.variants import HALF_MQA, PLAIN, PLAIN_FP8, SINGLE_SCORED
from support.torch_cuda import Delay, captured

ROOMY = [(40, 300)] * 6  # the limits: 6 rows, 240 tokens, 300 keys
MIXES = (
    [(1, 1)],
    [(235, 300), (1, 129), (1, 17), (1, 300), (1, 1), (1, 64)],
    [(0, 0)] * 6,
    [(1, 5)] * 6,
    [(0, 9), (240, 240)],
    [(64, 64), (65, 300), (7, 2)],
)


@pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])
@pytest.mark.slow
def test_one_recording_serves_any_mix(device, causal):
    layer = Problem(ROOMY, PLAIN, causal=causal, new_tokens=True, unused=None).on(device).plan()
    layer.update(MIXES[0])
    graph = layer.record()
    assert np.isnan(host(layer.out)).all()
    for rows in MIXES:
        layer.update(rows)
        graph.replay()
        layer.verify()


def test_rows_are_empty_before_the_first_update(device):
    problem = Problem(MIXED, PLAIN, new_tokens=True)
    layer = problem.on(device)
    layer.attention = sg.PrefillAttention(**problem.constructor(device))
    layer.launch()
    problem.set_rows([(0, 0)])
    layer.verify()


def test_without_a_table_the_last_one_is_kept_and_an_update_is_a_snapshot(device):
    layer = Problem(ROOMY, PLAIN, unused=None).on(device).plan()
    layer.problem.set_rows(MIXES[1])
    for place in (np.array, lambda values: put(values, device)):
        lengths, starts = place(layer.problem.lengths), place(layer.problem.starts)
        layer.attention.update(lengths, query_starts=starts)
        lengths.fill(1)
        starts.fill(0)
        layer.poison()
        layer.launch()
        layer.verify()


def test_one_object_serves_several_layers_and_widths(device):
    first = Problem(MIXED, PLAIN, new_tokens=True, spare=50).on(device).plan()
    second = Problem(MIXED, PLAIN, new_tokens=True, unused=None).on(device)
    second.problem.table, second.attention = first.problem.table, first.attention
    with sg.record(device) as graph:
        first.launch()
        second.launch()
        second.launch(q=first.out[: len(second.q)])
    graph.replay()
    second.problem.q = first.verify()[0][: len(second.q)]
    second.verify()


@pytest.mark.parametrize("api", ["object", "function"])
@pytest.mark.parametrize("library", ["stepgraph", pytest.param("torch", marks=pytest.mark.gpu)])
def test_device_indices_are_read_on_each_replay(device, api, library, request):
    theirs = library == "torch" and device == "cuda"
    torch = request.getfixturevalue("torch") if library == "torch" else None
    problem = Problem(ROOMY, PLAIN, new_tokens=True, unused=None)
    layer = problem.on(device, library=library).plan().take_step(np.int32)

    def step():
        if api == "function":
            layer.prefill()
        else:
            layer.attention.update(**layer.step)
            layer.launch()

    if theirs:
        graph = captured(torch, step)
    else:
        with sg.record(device) as graph:
            step()
    for rows in MIXES[1:4]:
        problem.set_rows(rows)
        problem.table = np.roll(problem.table, 1, 0)
        now = problem.lengths, problem.table, problem.starts
        for array, values in zip(layer.step.values(), now, strict=True):
            sg.asarray(array).copy_from(values)
        graph.replay()
        layer.verify()


def test_host_indices_cannot_be_recorded(device):
    layer = Problem(MIXED, PLAIN).on(device).plan().take_step(np.int32)
    with sg.record(device) as graph:
        for work in layer.prefill, lambda **given: layer.attention.update(**layer.step | given):
            with pytest.raises(ValueError, match="query_starts"):
                work(query_starts=layer.problem.starts.tolist())
        layer.launch()
    graph.replay()
    layer.verify()


def test_rebinding_arrays_misses_no_node(device):
    problem = Problem(MIXED, PLAIN, new_tokens=True, spare=5)
    old = problem.on(device).plan()
    graph = old.record(**{name: sg.named(name, x) for name, x in old.arguments().items()})
    for seed, array in enumerate((problem.q, *problem.options.values())):
        array[...] = normal(seed, array.shape)
    new, untouched = problem.on(device), host(old.cache.k)
    graph.replay(new.arguments())
    new.verify()
    assert np.isnan(host(old.out)).all()
    assert np.isnan(host(old.lse)).all()
    assert_same_bits(old.cache.k, untouched)


@pytest.mark.parametrize(
    ("variant", "changed"),
    [
        (SINGLE_SCORED, {"scale": 0.2, "soft_cap": 0.7}),
        (PLAIN_FP8, {"k_scale": 0.25, "v_scale": 4.0}),
    ],
    ids=["scores", "fp8"],
)
def test_named_numbers(device, variant, changed):
    layer = Problem(MIXED, variant, new_tokens=True).on(device).plan()
    graph = layer.record(**{name: sg.named(name, 1.0) for name in changed})
    layer.problem.options |= changed
    graph.replay(changed)
    layer.verify()


def test_prefill_then_decode_in_one_graph(device):
    problem = Problem([(50, 50)], PLAIN, new_tokens=True)
    layer, arrays = problem.on(device), ("q", "out", "lse", "new_k", "new_v")
    layer.step |= {"lengths": [49], "query_starts": [0, 49]}
    layer.plan()
    shape = {"query_heads": 8, "kv_heads": 2, "head_dim": 128, "page_size": 16}
    decoder = sg.DecodeAttention(**shape, max_batch=1, max_length=50, device=device)
    decoder.update([50], problem.table)
    with sg.record(device) as graph:
        layer.launch()
        decoder(**layer.arguments() | {name: layer.arguments()[name][49:] for name in arrays})
    graph.replay()
    layer.verify()


@pytest.mark.slow
def test_a_graph_keeps_its_temporaries_alive(device):
    problem = Problem(MIXED, PLAIN)
    out = nans(problem.q.shape, problem.q.dtype, device)
    layer = problem.on(device).take_step(np.int32)
    with sg.record(device) as graph:
        layer.prefill(out=out)
    del layer
    gc.collect()
    squatters = [nans(x.shape, x.dtype, device) for x in (problem.q, problem.k_pages) * 2]
    graph.replay()
    problem.assert_solved(out)
    assert all(np.isnan(host(x)).all() for x in squatters)


def test_an_explicit_stream_from_another_thread(device):
    layer, stream = Problem(MIXED, PLAIN, new_tokens=True).on(device).plan(), sg.Stream(device)
    for work in layer.launch, layer.prefill:
        layer.poison()
        sg.synchronize(device)
        with ThreadPoolExecutor(1) as fresh_thread:
            fresh_thread.submit(work, stream=stream).result()
        stream.synchronize()
        layer.verify()


@pytest.mark.gpu
def test_steps_that_run_ahead_keep_their_own_host_values(torch):
    problem = Problem([(20, 90)] * 2, HALF_MQA, unused=None)
    layer, steps = problem.on("cuda", library="torch").plan(), 64
    graph, outs = layer.record(), layer.out.new_empty((steps, *layer.out.shape))
    graph.replay()
    outs[0].copy_(layer.out)
    mixes = [[(step % 30, 20 + step), (1 + step % 7, 90 - step)] for step in range(steps)]
    with torch.cuda.stream(torch.cuda.Stream()):
        delay = Delay(torch)
        for out, rows in zip(outs, mixes, strict=True):
            problem.set_rows(rows)
            layer.step["lengths"][:], layer.step["query_starts"][:] = (
                problem.lengths,
                problem.starts,
            )
            layer.attention.update(**layer.step)
            graph.replay()
            out.copy_(layer.out)
        delay.assert_running()
    torch.cuda.synchronize()
    for out, rows in zip(outs, mixes, strict=True):
        problem.set_rows(rows)
        problem.assert_solved(out)


@pytest.mark.gpu
def test_the_function_stays_behind_a_slow_producer(torch):
    layer = Problem(MIXED, PLAIN, new_tokens=True).on("cuda", library="torch").take_step(np.int32)
    late = layer.q, layer.options["new_k"], layer.step["lengths"]
    values = [x.clone() for x in late]
    for array in late:
        array.zero_()
    layer.prefill()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay = Delay(torch)
        for array, value in zip(late, values, strict=True):
            array.copy_(value)
        layer.prefill()
        delay.assert_running()
    torch.cuda.synchronize()
    layer.verify()
