"""`prefill_backward` against float64 autograd and against finite differences."""

from dataclasses import replace

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import assert_close, host, library_of, normal, put
from support.attention.backward import differentiate, targets_for, verify_gradients
from support.attention.gradients import TOLERANCES, Gradients
from support.attention.problems import MIXED, Problem, sink_logits
from support.attention.variants import (
    BACKWARD_VARIANTS,
    HALF_MQA,
    PLAIN,
    PLAIN_FP8,
    SINGLE_SCORED,
    UNALIGNED,
)
from support.bad_input import ROWS

each_mask = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])


@pytest.mark.slow
@pytest.mark.parametrize("variant", BACKWARD_VARIANTS, ids=str)
def test_a_mixed_batch(device, variant):
    for causal, layout in zip((True, False), variant.layouts, strict=False):
        problem = Problem(MIXED, variant, causal=causal, spare=3)
        actual, expected = differentiate(problem.on(device, layout))
        for ours, theirs in zip(actual, (expected.dq, expected.dk, expected.dv), strict=True):
            assert_close(ours, theirs.value, TOLERANCES[variant.dtype], axis=None)


@pytest.mark.sanitize
@pytest.mark.parametrize("variant", [PLAIN, SINGLE_SCORED, UNALIGNED], ids=str)
def test_everything_at_once(device, variant):
    options = {"window": 150, "sinks": sink_logits(variant), "scale": -0.05}
    differentiate(Problem(MIXED, variant, shared=2, spare=40, **options).on(device))


@pytest.mark.parametrize(
    "rows",
    [[(900, 900), (1, 1900), (300, 1300)], [(n % 4, 1 + n % 37) for n in range(400)]],
    ids=["long rows", "many rows"],
)
@pytest.mark.gpu
def test_many_more_tiles_than_blocks(rows):
    differentiate(Problem(rows, replace(HALF_MQA, query_heads=16, kv_heads=2)).on("cuda"))
    differentiate(Problem([(9, 8000), *rows[1:]], PLAIN).on("cuda"))


def test_empty_rows_give_zeros(device):
    problem = Problem([(0, 50), (40, 40), (9, 1), (4, 0)], PLAIN, unused=None)
    (dq, dk, dv), _ = differentiate(problem.on(device))
    assert not dq[40:48].any()
    assert not dq[49:].any()
    assert not dk[problem.table[0]].any()
    assert not dv[problem.table[0]].any()


@pytest.mark.parametrize("page_size", [16, 5])
def test_pages_that_rows_share_get_the_sum(device, page_size):
    rows = [(100, 100), (30, 110), (70, 75), (1, 64), (20, 33)]
    differentiate(Problem(rows, PLAIN, shared=80 // page_size, page_size=page_size).on(device))


@pytest.mark.slow
def test_a_page_shared_by_many_rows_is_summed_in_float32(device):
    """In bfloat16, a sum of equal terms drifts by several percent within 150 of them."""
    problem = Problem([(1, 16)] * 150, replace(PLAIN, query_heads=4, kv_heads=1), shared=1)
    problem.q[:], problem.d_out[:] = problem.q[0], problem.d_out[0]
    differentiate(problem.on(device))


def test_a_page_at_different_columns_of_two_rows(device):
    problem = Problem([(48, 48), (20, 64)], PLAIN, unused=None)
    problem.table[1, [3, 0]] = problem.table[0, [0, 2]]
    differentiate(problem.on(device))


@each_mask
def test_float32_against_finite_differences(device, causal):
    rows, sinks = [(20, 20), (9, 40)], sink_logits(SINGLE_SCORED)
    problem = Problem(
        rows, SINGLE_SCORED, causal=causal, window=25, shared=1, sinks=sinks, unused=0
    )
    layer = problem.on(device)
    layer.prefill()
    inputs = {
        "q": problem.q,
        "k_pages": problem.k_pages,
        "v_pages": problem.v_pages,
        "sinks": sinks,
    }

    def loss(name, values):
        out = layer.prefill(out=None, lse=None, **{name: put(values, device)})
        return np.vdot(host(out).astype(np.float64), problem.d_out)

    for (name, values), gradient in zip(inputs.items(), map(host, layer.backward()), strict=True):
        for seed in range(3):
            # A random step changes the loss by about the gradient's norm times its own size.
            step = np.float32(0.01) * normal(seed, values.shape, "float32")
            measured = (loss(name, values + step) - loss(name, values - step)) / 2
            margin = 2e-3 * 0.01 * float(np.linalg.norm(gradient))
            assert measured == pytest.approx(float(np.vdot(gradient, step)), abs=margin), name


@pytest.mark.parametrize("layout", PLAIN.layouts[2:])
def test_gradients_written_into_one_buffer(device, layout):
    differentiate(Problem(MIXED, PLAIN).on(device, layout))


def test_head_major_views_with_no_starts(device):
    layer = Problem([(37, 37), (37, 200), (37, 5)], PLAIN).on(device)
    layer.prefill()

    def head_major(array):
        values = host(array).reshape(3, 37, *array.shape[1:]).swapaxes(1, 2)
        return put(values, device).transpose(0, 2, 1, *range(3, values.ndim))

    arrays = {name: head_major(getattr(layer, name)) for name in ("d_out", "q", "out", "lse")}
    dq, *pages = layer.backward(query_starts=None, dq=head_major(layer.q), **arrays)
    verify_gradients(layer, (host(dq).reshape(layer.q.shape), *pages))


def test_a_broadcast_d_out(device):
    problem = Problem(MIXED, PLAIN)
    problem.d_out[:] = 1
    layer = problem.on(device)
    layer.prefill()
    ones = sg.Array.of(layer.d_out)
    ones.strides = (0, 0, 0)  # what autograd gives for a sum
    verify_gradients(layer, layer.backward(d_out=ones))


@pytest.mark.parametrize("library", ["stepgraph", "torch"])
def test_results_are_of_the_callers_kind(device, torch, library):
    layer = Problem(MIXED, PLAIN, sinks=sink_logits(PLAIN)).on(device, "head_major", library)
    layer.prefill()
    gradients = layer.backward()
    assert [library_of(x) for x in gradients] == [library] * 4
    verify_gradients(layer, gradients)


def test_a_recording_starts_from_zero_and_follows_its_indices(device):
    problem = Problem([(40, 150)] * 3, PLAIN, shared=1, sinks=sink_logits(PLAIN), unused=None)
    layer = problem.on(device).take_step(np.int32)
    with sg.record(device) as graph:
        layer.prefill(scale=sg.named("scale", 0.1))
        gradients = layer.backward(
            d_out=sg.named("d_out", layer.d_out), scale=sg.named("scale", 0.1)
        )
    for seed, rows in enumerate(([(40, 150)] * 3, [(1, 20), (0, 9), (100, 130)], [(0, 0)] * 3)):
        problem.set_rows(rows)
        problem.d_out, problem.options["scale"] = normal(seed, problem.q.shape), 0.1 / (1 + seed)
        layer.step["lengths"].copy_from(problem.lengths)
        layer.step["query_starts"].copy_from(problem.starts)
        graph.replay({"d_out": put(problem.d_out, device), "scale": problem.options["scale"]})
        verify_gradients(layer, gradients)


def test_an_fp8_cache_is_refused(device):
    with pytest.raises((TypeError, ValueError), match=r"FP8|float8"):
        Problem(ROWS, PLAIN_FP8).on(device).backward()


@pytest.mark.sanitize
@pytest.mark.parametrize("fault", ["lengths", "block_table"])
def test_a_bad_row_on_the_device_gives_nan_and_spares_the_others(device, fault):
    problem = Problem(ROWS, PLAIN)
    layer, bad = problem.on(device), problem.tokens(1)
    values = layer.step[fault].copy()
    values[1 if fault == "lengths" else (1, 4)] = 2**31 - 1
    layer.step[fault] = put(values, device)
    layer.prefill()
    dq, dk, dv = map(host, layer.backward(**targets_for(layer)))
    assert np.isnan(dq[bad]).all()
    dq[bad], problem.lengths[1] = 0, 0
    Gradients(problem).assert_matches(dq, dk, dv)
