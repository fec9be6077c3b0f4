"""Heads of over 256, with values that are latent or their own, on every forward path."""

from dataclasses import replace

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import FP8
from support.attention.mixed import kinds_of_work, mixed_layer
from support.attention.paths import Runner, on_paths, rows_for
from support.attention.problems import Problem, random_trees, sink_logits
from support.attention.variants import LATENT, LATENT_FP8, RECORDS, WIDE, WIDE_VARIANTS
from support.bad_input import raises_naming

pytestmark = pytest.mark.slow

ROWS = (1, 1300), (5, 700), (1, 3), (0, 0), (1, 0), (19, 19), (1, 130)
each_variant = pytest.mark.parametrize("variant", WIDE_VARIANTS, ids=str)


def options_for(variant):
    scales = {"k_scale": 0.5} if variant.kv_dtype == FP8 else {}
    return {"new_tokens": True, "sinks": sink_logits(variant)} | scales


@each_variant
def test_decode(device, variant):
    lengths = 1, 0, 15, 64, 65, 130, 1300
    Problem(lengths, variant, **options_for(variant)).on(device).solve()


@each_variant
def test_a_mixed_step(device, variant):
    layer = mixed_layer(Problem(ROWS, variant, spare=2, **options_for(variant)), device)
    layer.solve()
    assert device == "cpu" or "tile parts" in kinds_of_work(layer.attention)


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("variant", [LATENT, RECORDS, WIDE], ids=str)
def test_a_step_that_is_small_enough_for_the_sanitizers(variant):
    rows = (1, 300), (5, 600), (1, 0)
    mixed_layer(Problem(rows, variant, new_tokens=True), "cuda").solve()


@pytest.mark.gpu
@pytest.mark.sanitize
@pytest.mark.parametrize("variant", [LATENT, LATENT_FP8, WIDE], ids=str)
def test_the_decode_kernels_for_long_rows_under_the_sanitizers(variant):
    Problem([300, 0, 37], variant, **options_for(variant)).on("cuda", max_length=1 << 18).solve()


@on_paths("decode", "decode-replay", "decode-loop", "prefill", "prefill-replay", "dense")
@pytest.mark.parametrize("variant", [LATENT, WIDE], ids=str)
def test_every_path_with_a_window(device, path, variant):
    rows = rows_for(path, [1100, 1, 70], queries=6)
    problem = Problem(rows, variant, window=1050, new_tokens=path != "dense")
    Runner(path, problem, device).solve()


@on_paths("decode", "decode-loop", "prefill")
def test_records_through_the_functions_and_the_loop(device, path):
    rows = rows_for(path, [1100, 1, 70], queries=6)
    Runner(path, Problem(rows, RECORDS, new_tokens=True), device).solve()


@pytest.mark.parametrize(
    ("variant", "trees"),
    [(LATENT, False), (LATENT, True), (LATENT_FP8, False), (RECORDS, False)],
    ids=str,
)
def test_latent_drafts(device, variant, trees):
    options = options_for(variant) | ({"tree_mask": random_trees(0, 4, 4)} if trees else {})
    variant = replace(variant, query_tokens=4)
    Problem([2, 0, 66, 900], variant, counts=[4, 1, 3, 4], **options).on(device).solve()


@pytest.mark.parametrize("page_size", [1, 7, 544])
def test_any_page_size(device, page_size):
    Problem(ROWS[1:], LATENT, page_size=page_size, new_tokens=True).on(device).solve()


@on_paths("decode-object", "prefill-mixed")
@pytest.mark.parametrize("variant", [LATENT, RECORDS], ids=str)
def test_a_bad_row_gets_nan_and_stores_nothing(device, path, variant):
    problem = Problem(rows_for(path, [900, 70, 900], queries=3), variant, new_tokens=True)
    runner = Runner(path, problem, device)
    problem.table[2, 5] = len(problem.k_pages)
    runner.run(on_device=True).verify(failed=[2])


@pytest.mark.parametrize("variant", [LATENT, RECORDS], ids=str)
def test_invariant_decode_does_not_depend_on_its_batch(device, variant):
    layer = Problem([2100, 900, 40], variant).on(device, batch_invariant=True)
    out, _ = layer.solve()
    layer.update([2100])
    layer.launch()
    assert layer.out.numpy()[0].tobytes() == out[0].tobytes()


def test_backward_refuses_wide_heads(device):
    layer = Problem([(3, 20)], WIDE).on(device)
    with pytest.raises(ValueError, match="256"):
        layer.backward()
    q, k = (sg.zeros((1, 3, heads, 512), "bfloat16", device) for heads in (8, 2))
    with raises_naming("256"):
        sg.dense_attention_backward(q, q, k, k, q, sg.zeros((1, 3, 8), np.float32, device))
