"""How latent values are passed and written: as None or a view, and as records of "fp8_ds_mla"."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import FP8, assert_close, assert_same_bits, host, normal, put
from support.attention import records, reference
from support.attention.paths import Runner, on_paths, rows_for
from support.attention.problems import Problem
from support.attention.variants import DS_MLA, LATENT, RECORDS, WIDE, Variant
from support.bad_input import cases, placed, raises_naming, zeros

pytestmark = pytest.mark.slow

SQUARE = Variant(8, 2, 512, 512, latent=True)  # whose kernels for values of their own are WIDE's


def problem_for(path, variant=LATENT, **options):
    return Problem(rows_for(path, [300, 70], queries=6), variant, **options)


@on_paths("decode", "decode-object", "prefill", "prefill-mixed")
def test_a_view_of_the_keys_is_the_same_as_none(device, path):
    none, view = (Runner(path, problem_for(path, new_tokens=True), device) for _ in range(2))
    view.cache.v = view.cache.k[..., :512]
    assert_same_bits(view.solve()[0], none.solve()[0])


@on_paths("decode", "prefill")
def test_large_scores_do_not_magnify_the_rounding_of_records(device, path):
    problem = problem_for(path, RECORDS, scale=0.25)  # the scores' deviation is about 6
    problem.assert_solved(*Runner(path, problem, device).solve())


@pytest.mark.parametrize("kind", ["object", "function"])
@pytest.mark.parametrize("library", ["stepgraph", "torch"])
def test_values_of_their_own_may_follow_a_view_with_the_same_strides(
    device, library, kind, request
):
    if library == "torch":
        request.getfixturevalue("torch")
    latent, own = (Problem([300, 70], x) for x in (SQUARE, WIDE))
    assert_same_bits(latent.k_pages, own.k_pages)
    layer = own.on(device, library=library).take_step(np.int32)
    layer.attention.update(**layer.step)
    call = layer.launch if kind == "object" else layer.decode
    for problem in latent, latent, own, own, latent:
        layer.poison()
        call(v_pages=layer.cache.k[...] if problem is latent else layer.cache.v)
        problem.assert_solved(layer.out, layer.lse)


def test_named_keys_and_values_may_be_moved_apart(device):
    latent, own = (Problem([300, 70], x) for x in (SQUARE, WIDE))
    layer = own.on(device)
    layer.update()
    k, v = layer.cache.k, layer.cache.v
    graph = layer.record(k_pages=sg.named("k", k), v_pages=sg.named("v", k))
    for problem, values in (latent, k), (own, v):
        graph.replay({"v": values})
        problem.assert_solved(layer.out, layer.lse)


@pytest.mark.parametrize("as_view", [False, True], ids=["none", "view"])
def test_named_keys_take_their_latent_values_along(device, as_view):
    first, second = (Problem([300, 70], LATENT, unused=None) for _ in range(2))
    second.k_pages[:] = normal(1, second.k_pages.shape)
    layer = first.on(device)
    layer.update()
    keys = sg.named("k", layer.cache.k)
    graph = layer.record(k_pages=keys, v_pages=keys[..., :512] if as_view else None)
    graph.replay({"k": put(second.k_pages, device)})
    second.assert_solved(layer.out, layer.lse)


@on_paths("decode", "prefill")
def test_a_function_with_no_out_takes_value_dim(device, path):
    runner = Runner(path, problem_for(path), device)
    runner.send_step()
    call = getattr(runner, path)
    runner.problem.assert_solved(*call(out=None, lse=None, value_dim=512, return_lse=True))
    with raises_naming("value_dim"):
        call(out=None)


@on_paths("decode", "prefill")
@cases(
    ("new_v", {"new_v": zeros(2, 1, 512)}),
    ("value_dim", {"value_dim": 584, "out": None}),
    ("value_dim", {"value_dim": 100, "out": None}),
    ("value_dim", {"value_dim": "512"}),
    ("out", {"value_dim": 256}),
    ("value_dim", {"value_dim": 256, "v_pages": zeros(9, 64, 1, 512), "new_k": None}),
    ("k_pages", {"k_pages": zeros(9, 1, 72, 64, 8)}),
    ("k_pages", {"kv_dtype": DS_MLA}),
)
def test_a_bad_latent_argument_is_named(device, path, name, change):
    runner = Runner(path, Problem([(1, 300), (1, 70)], LATENT, new_tokens=True), device)
    runner.send_step()
    with raises_naming(name):
        getattr(runner, path)(**placed(change, device))
    runner.assert_cache_as_on_host()


@cases(
    ("v_pages", {"v_pages": zeros(9, 64, 1, 512, dtype="uint8"), "new_k": None}),
    ("k_pages", {"k_pages": zeros(9, 64, 1, 576, dtype="uint8")}),
    ("k_scale", {"k_scale": 2.0}),
    ("kv_dtype", {"q": zeros(2, 16, 576, dtype="float16")}),
    ("head_dim", {"q": zeros(2, 16, 512)}),
    ("value_dim", {"value_dim": 256, "out": None}),
)
def test_a_bad_argument_beside_records_is_named(device, name, change):
    layer = Problem([300, 70], RECORDS, new_tokens=True).on(device)
    with raises_naming(name):
        layer.decode(**placed(change, device))
    layer.assert_cache_as_on_host()


@pytest.mark.parametrize("stored", ["bfloat16", FP8, DS_MLA])
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.sanitize])]
)
def test_append_and_copy_slots(device, stored):
    options = {DS_MLA: {"kv_dtype": DS_MLA}, FP8: {"k_scale": 0.25}}.get(stored, {})

    def encode(values):
        if stored == DS_MLA:
            return records.pack(values)
        return reference.quantise(values, zeros(dtype=stored).dtype, options.get("k_scale"))

    pages, new = encode(normal(0, (2, 3, 16, 1, 576))), normal(1, (3, 1, 576))
    layers = put(pages, device)
    sg.append(
        layers[1], None, put(new, device), None, put(np.array([47, -1, 5]), device), **options
    )
    sg.copy_slots(layers, None, [47, 0], [0, 47])
    sg.copy_slots(layers[0], None, [1], [2])
    slots = pages.reshape(2, 48, -1)
    slots[1, [47, 5]] = encode(new)[[0, 2], 0]
    slots[:, [0, 47]], slots[0, 2] = slots[:, [47, 0]], slots[0, 1]
    assert_same_bits(layers, pages)


def test_append_takes_a_view_as_values_and_refuses_new_values_without_one(device):
    pages, new = sg.zeros((2, 16, 1, 576), "bfloat16", device), put(normal(0, (1, 1, 576)), device)
    sg.append(pages, pages[..., :512], new, None, [17])
    assert_same_bits(host(pages)[1, 1], host(new)[0])
    with raises_naming("new_v"):
        sg.append(pages, None, new, new[..., :512], [3])
    assert not host(pages)[0].any()


def test_each_block_of_a_record_has_its_own_scale(device):
    new = normal(0, (1, 1, 576), "float32")
    new[..., :512] *= np.repeat([0, 1e-20, 1, 1e30], 128)
    new = new.astype(zeros().dtype)
    pages = sg.zeros((1, 1, 1, 656), "uint8", device)
    sg.append(pages, None, put(new, device), None, [0], kv_dtype=DS_MLA)
    found = records.unpack(host(pages)[0])
    assert_close(found.reshape(9, 64), new.astype(np.float64).reshape(9, 64), 2**-4)
    assert (found[..., 512:] == new[..., 512:]).all()
