"""Bad arguments raise by name and change nothing, on each way to attend."""

import math
from functools import partial

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import FP8
from support.attention.paths import (
    DECODE,
    FORWARD,
    KERNELS,
    Runner,
    on_cases,
    on_paths,
    problem_for,
)
from support.attention.problems import Problem
from support.attention.variants import DRAFT, NARROW, PLAIN, QUANTISED, STANDARD, Variant
from support.bad_input import BAD_STEPS, ROWS, placed, raises_naming, zeros

LIMITS = {"max_batch": 4, "max_length": 64}
BAD_DECODE_OBJECTS = [
    ("query_heads", {"query_heads": 30}),
    ("query_heads", {"query_heads": 0}),
    ("kv_heads", {"kv_heads": 0}),
    ("head_dim", {"head_dim": 100}),
    ("head_dim", {"head_dim": 584}),
    ("head_dim", {"head_dim": 128.0}),
    ("value_dim", {"value_dim": 4}),
    ("value_dim", {"value_dim": 520}),
    ("page_size", {"page_size": 0}),
    ("dtype", {"dtype": "float64"}),
    ("dtype", {"dtype": FP8}),
    ("dtype", {"dtype": "no such type"}),
    ("kv_dtype", {"kv_dtype": "float16"}),
    ("kv_dtype", {"kv_dtype": "int4"}),
    ("kv_dtype", {"dtype": "float32", "kv_dtype": FP8}),
    ("max_batch", {"max_batch": -1}),
    ("max_length", {"max_length": -1}),
    ("window", {"window": 0}),
    ("window", {"window": -1}),
    ("query_tokens", {"query_tokens": 0}),
    ("query_tokens", {"query_tokens": 17}),
    ("partition_tokens", {"partition_tokens": 0}),
    ("device", {"device": "tpu"}),
]
BAD_PREFILL_OBJECTS = [
    ("query_heads|kv_heads", {"query_heads": 30, "kv_heads": 8}),
    ("head_dim", {"head_dim": 584}),
    ("value_dim", {"value_dim": 12}),
    ("max_tokens", {"max_tokens": 0}),
    ("max_tokens", {"max_tokens": 2.5}),
    ("max_tokens", {"max_tokens": 2**40}),
    ("window", {"window": 0}),
    ("causal", {"causal": "no"}),
    ("dtype", {"dtype": "float64"}),
    ("kv_dtype", {"kv_dtype": "float16"}),
]


def numbered(path, rows, variant, table):
    build = partial(Problem, rows, variant)
    for index, (name, change) in enumerate(table):
        yield pytest.param(path, build, name, change, id=f"{path}-{variant}-{index}-{name}")


@pytest.mark.slow
@on_cases(
    *numbered("decode-object", [64] * 4, STANDARD, BAD_DECODE_OBJECTS),
    *numbered("prefill-object", ROWS, PLAIN, BAD_PREFILL_OBJECTS),
    extra=["name", "change"],
)
def test_a_bad_constructor_keyword(device, path, build, name, change):
    kind = sg.DecodeAttention if path in DECODE else sg.PrefillAttention
    keywords = build().constructor(device) | change
    with raises_naming(name):
        kind(**keywords)


@pytest.mark.parametrize(
    ("change", "supported"),
    [({"head_dim": 584}, "576"), ({"query_tokens": 17}, "16"), ({"dtype": "int8"}, "bfloat16")],
)
def test_a_refusal_says_what_is_supported(change, supported):
    with pytest.raises((ValueError, TypeError), match=supported):
        sg.DecodeAttention(**STANDARD.keywords() | LIMITS | {"device": "cpu"} | change)


def test_a_missing_gpu_is_not_replaced_by_the_cpu():
    with pytest.raises((RuntimeError, ValueError), match=r"(?i)gpu|cuda"):
        sg.DecodeAttention(**STANDARD.keywords(), **LIMITS, device=f"cuda:{sg.gpu_count()}")


# The problem has 2 rows and 6 pages.
BAD_DECODE_CALLS = [
    ("q", {"q": zeros(2, 32, 128, dtype="float16")}),
    ("q", {"q": zeros(2, 16, 128)}),
    ("q", {"q": zeros(2, 32, 64)}),
    ("q", {"q": zeros(2, 4096)}),
    ("q", {"q": zeros(2, 2, 32, 128)}),
    ("q", {"q": zeros(3, 32, 128), "out": None, "lse": None, "new_k": None, "new_v": None}),
    ("q", {"q": [[1.0]]}),
    ("k_pages", {"k_pages": zeros(6, 32, 8, 128), "v_pages": zeros(6, 32, 8, 128)}),
    ("k_pages", {"k_pages": zeros(6, 8, 16, 128)}),
    ("k_pages", {"k_pages": zeros(6, 16, 8, 128, dtype="float16")}),
    ("k_pages", {"k_pages": zeros(6, 16, 8, 128, dtype=np.uint8)}),
    ("k_pages", {"k_pages": zeros(6, 8, 32, 16, 4), "v_pages": zeros(6, 8, 128, 16)}),
    ("v_pages", {"k_pages": zeros(6, 8, 16, 16, 8)}),
    ("v_pages", {"v_pages": zeros(6, 16, 8, 64)}),
    ("v_pages", {"v_pages": zeros(5, 16, 8, 128)}),
    ("out", {"out": zeros(1, 32, 128)}),
    ("out", {"out": zeros(2, 32, 128, dtype="float32")}),
    ("lse", {"lse": zeros(2, 32)}),
    ("lse", {"lse": zeros(32, 2, dtype="float32")}),
    ("new_k", {"new_k": None}),
    ("new_v", {"new_v": None}),
    ("new_k", {"new_k": zeros(1, 8, 128)}),
    ("new_v", {"new_v": zeros(2, 8, 128, dtype="float32")}),
    ("scale", {"scale": math.nan}),
    ("scale", {"scale": math.inf}),
    ("scale", {"scale": "large"}),
    ("soft_cap", {"soft_cap": 0.0}),
    ("soft_cap", {"soft_cap": -1.0}),
    ("soft_cap", {"soft_cap": math.nan}),
    ("sinks", {"sinks": zeros(8, dtype="float32")}),
    ("sinks", {"sinks": zeros(32, dtype="float16")}),
    ("alibi_slopes", {"alibi_slopes": zeros(8, dtype="float32")}),
    ("alibi_slopes", {"alibi_slopes": zeros(32)}),
    ("k_scale", {"k_scale": 0.5}),  # it must not be ignored, and this cache is not FP8
]
BAD_FP8_CALLS = [
    ("k_pages", {"k_pages": zeros(6, 16, 8, 128)}),
    ("new_k", {"new_k": zeros(2, 8, 128, dtype=FP8)}),
    ("k_scale", {"k_scale": zeros(32, dtype="float32")}),
    ("k_scale", {"k_scale": math.nan}),
    ("v_scale", {"v_scale": zeros(8)}),
    ("v_scale", {"v_scale": 0.0}),
]
BAD_DRAFT_CALLS = [
    ("q", {"q": zeros(2, 32, 128)}),
    ("tree_mask", {"tree_mask": zeros(2, 3, 3, dtype=bool)}),
    ("tree_mask", {"tree_mask": zeros(1, 4, 4, dtype=bool)}),
    ("tree_mask", {"tree_mask": zeros(2, 4, 4, dtype="float32")}),
]
BAD_PREFILL_CALLS = [
    ("q", {"q": zeros(63, 1024)}),
    ("q", {"q": zeros(63, 8, 128, dtype="int32")}),
    ("q|k_pages", {"q": zeros(63, 8, 64)}),
    ("q|k_pages|kv_dtype", {"q": zeros(63, 8, 128, dtype="float16")}),
    ("q", {"q": None}),
    ("v_pages", {"v_pages": zeros(17, 8, 2, 128)}),
    ("out", {"out": zeros(62, 8, 128)}),
    ("out", {"out": zeros(63, 8, 128, dtype="float32")}),
    ("lse", {"lse": zeros(63, 8)}),
    ("lse", {"lse": zeros(8, 63, dtype="float32")}),
    ("new_k", {"new_k": zeros(63, 8, 128)}),
    ("new_v", {"new_v": None}),
    ("scale", {"scale": float("nan")}),
    ("soft_cap", {"soft_cap": 0}),
    ("sinks", {"sinks": zeros(2, dtype="float32")}),
    ("alibi_slopes", {"alibi_slopes": zeros(8)}),
    ("k_scale", {"k_scale": 0.5}),
]
BAD_BACKWARD_CALLS = [
    ("d_out", {"d_out": zeros(62, 8, 128)}),
    ("d_out", {"d_out": zeros(63, 8, 128, dtype="float32")}),
    ("out", {"out": None}),
    ("lse", {"lse": None}),
    ("lse", {"lse": zeros(63, 8)}),
    ("dq", {"dq": zeros(63, 8, 64)}),
    ("dk_pages", {"dk_pages": zeros(16, 16, 2, 128)}),
    ("dv_pages", {"dv_pages": zeros(17, 16, 2, 128, dtype="float16")}),
    ("soft_cap", {"soft_cap": -1.0}),
    ("block_table", {"block_table": [[1, 2], [*range(3, 12), 17], [13, 14, 15]]}),
    *BAD_STEPS,
]


@on_cases(
    *numbered("decode-object", [20, 30], STANDARD, BAD_DECODE_CALLS),
    *numbered("decode-object", [20, 30], QUANTISED, BAD_FP8_CALLS),
    *numbered("decode-object", [20, 30], DRAFT, BAD_DRAFT_CALLS),
    *numbered("prefill", ROWS, PLAIN, BAD_PREFILL_CALLS),
    *numbered("prefill-object", ROWS, PLAIN, BAD_PREFILL_CALLS),
    *numbered("backward", ROWS, PLAIN, BAD_BACKWARD_CALLS),
    extra=["name", "change"],
)
@pytest.mark.slow
def test_a_bad_argument_of_a_call_changes_nothing(device, path, build, name, change):
    problem = build(new_tokens=path in FORWARD)
    runner = Runner(path, problem, device, max_length=int(problem.lengths.max()))
    work = {"prefill": runner.prefill, "backward": runner.backward}.get(path, runner.launch)
    if runner.attention is not None:
        runner.update()
    arguments = runner.targets | placed(change, device)
    with raises_naming(name):
        work(**arguments)
    assert all(np.isnan(x).all() for x in runner.results())
    runner.assert_cache_as_on_host()


TABLE = [[1, 1, 1, 1]] * 2
BAD_DECODE_UPDATES = [
    ("lengths", ([5, -1], TABLE)),
    ("lengths", ([5, 61], TABLE)),  # past max_length
    ("lengths", (np.array([5, 2**32 + 5]), TABLE)),
    ("lengths", (np.array([5, 2**32 - 1], np.uint32), TABLE)),
    ("lengths|block_table", ([5, 33], [[1, 1], [1, 1]])),
    ("lengths|block_table", ([5, 5], TABLE[:1])),
    ("lengths|block_table", ([5, 5, 5], TABLE + TABLE[:1])),
    ("lengths", ([5.5, 5.0], TABLE)),
    ("lengths", (np.array([5, 5], np.float32), TABLE)),
    ("lengths", ([[5, 5]], TABLE)),
    ("block_table", ([5, 5], [1, 1])),
    ("block_table", ([5, 5], np.ones((2, 4)))),
    ("query_counts", ([5, 5], TABLE, [1, 2])),
    ("query_counts", ([5, 5], TABLE, [1, -1])),
    ("query_counts", ([5, 5], TABLE, [1])),
]
BAD_PREFILL_UPDATES = [*BAD_STEPS, ("max_batch", {"lengths": [1] * 4, "query_starts": range(5)})]


@pytest.mark.slow
@on_cases(
    *numbered("decode-object", [20, 60], NARROW, BAD_DECODE_UPDATES),
    *numbered("prefill-object", ROWS, PLAIN, BAD_PREFILL_UPDATES),
    extra=["name", "change"],
)
def test_a_bad_update_leaves_the_last_step_in_place(device, path, build, name, change):
    layer = build().on(device)
    if path in DECODE:
        layer.update()
        update = partial(layer.attention.update, *change)
    else:
        update = partial(layer.plan().attention.update, **layer.step | change)
    with raises_naming(name):
        update()
    layer.launch()
    layer.verify()
    layer.poison()
    layer.solve()


@on_paths("prefill", "backward", "dense", "dense-backward")
def test_heads_that_do_not_divide_raise(device, path):
    with pytest.raises(ValueError, match="30 and 8"):
        Runner(path, problem_for(path, [5], Variant(30, 8)), device).run()


@on_paths(*KERNELS)
def test_values_in_pages_of_another_size_raise(device, path):
    runner = Runner(path, problem_for(path, [5]), device)
    runner.cache.v = runner.cache.v[:, :8]
    with pytest.raises(ValueError, match="v_pages"):
        runner.run()


@on_paths("decode", "decode-object", "prefill", "prefill-object")
@pytest.mark.parametrize("name", ["lengths", "block_table"])
@pytest.mark.parametrize("dtype", ["int16", "uint64", ">i4", "float32", "bool"])
def test_other_index_types_are_refused(path, name, dtype):
    problem = problem_for(path, [1])
    runner, field = Runner(path, problem, "cpu").run(), name.removeprefix("block_")
    setattr(problem, field, getattr(problem, field).astype(dtype))
    with raises_naming(name):
        runner.run()


@on_paths("decode", "prefill")
@pytest.mark.parametrize("name", ["lengths", "block_table"])
def test_a_host_index_that_would_wrap_to_a_good_one_is_refused(path, name):
    problem = problem_for(path, [5])
    runner, field = Runner(path, problem, "cpu"), name.removeprefix("block_")
    setattr(problem, field, getattr(problem, field).astype(np.int64) + 2**32)
    with raises_naming(name):
        runner.run()
