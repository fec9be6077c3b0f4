"""The softmax, scale, window and sinks, on each way to attend."""

import math

import numpy as np
import pytest

from support.arrays import DTYPES, assert_same_bits, host, normal
from support.attention.paths import DECODE, Runner, all_but, case, cases_for, half_for, on_cases
from support.attention.problems import MIXED, RAGGED, sink_logits
from support.attention.variants import HALF, HALF_MQA, NARROW, PLAIN, SCORED, SINGLE, STANDARD

OTHERS = all_but("decode-object", "prefill")  # those two have larger cases


@on_cases(
    *(case("decode-object", [1024], variant) for variant in (STANDARD, HALF, SINGLE)),
    case("prefill", [(3, 1024)]),
    *cases_for(OTHERS, [1024], queries=2),
)
@pytest.mark.slow
def test_lse_is_a_natural_logarithm(device, path, build):
    problem = build()
    problem.q[:] = 0
    _, lse, *_ = Runner(path, problem, device).solve()
    np.testing.assert_allclose(lse[-1], 6.9315, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("offset", [-40, 40])
@on_cases(
    *(case("decode-object", [5, 700], variant) for variant in (STANDARD, HALF)),
    *(case(path, MIXED) for path in ("prefill", "backward")),
)
def test_scores_far_outside_the_range_of_exp(device, path, build, offset):
    problem = build()
    problem.q[..., 0], problem.k_pages[..., 0] = 64, offset  # moves every score by about 226
    Runner(path, problem, device).solve()


@on_cases(
    *(case("decode-object", [2000], NARROW, key) for key in (0, 1023, 1999)),
    *(case("prefill", [(20, 300)], PLAIN, key) for key in (0, 170, 299)),
    extra=["key"],
)
def test_one_key_that_outweighs_all_others(device, path, build, key):
    problem = build()
    problem.q[..., 0] = 32
    problem.k_pages[problem.locate(0, key)][:, 0] = 64
    out, _ = Runner(path, problem, device).solve()
    if path in DECODE:
        assert_same_bits(out[0], problem.v_pages[problem.locate(0, key)].repeat(4, axis=0))


@on_cases(case("decode-object", [600], HALF), case("prefill", [(20, 600)], HALF_MQA))
def test_float16_sums_do_not_overflow(device, path, build):
    problem = build()
    problem.q[:] = 0
    problem.v_pages[problem.locate(0, range(600))] = 60000
    out, _ = Runner(path, problem, device).solve()
    assert (out == 60000).all()


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.3, 0.0, -0.1])
@on_cases(
    case("decode-object", RAGGED, STANDARD),
    case("prefill", MIXED, window=40),
    case("prefill", [(40, 700)]),  # most of its tiles need no mask
)
def test_any_finite_scale(device, path, build, scale):
    Runner(path, build(scale=scale), device).solve()


@on_cases(
    *(case("decode", [(1, n) for n in (1, 0, 17, 300)], scale=x) for x in (1e9, -1e9, 1e30)),
    *(
        case("prefill", [(9, 700)], variant, scale=x)
        for variant in (PLAIN, HALF_MQA)
        for x in (1e5, -1e5, 1e9, 1e30)
    ),
)
def test_huge_scores_pick_the_best_key(device, path, build):
    problem = build()
    problem.assert_solved(Runner(path, problem, device).run().out)


def window_cases():
    lengths = [0, 1, 2, 3, 16, 17, 18, 32, 33, 99, 100, 101, 116, 700]
    rows = [(150, 150), (40, 300), (7, 3)]
    for flag in False, True:
        for window in 1, 2, 16, 17, 100, 2**31 - 1:
            yield case("decode-object", lengths, NARROW, window=window, new_tokens=flag)
        for window in 1, 2, 16, 63, 64, 65, 128, 129, 1000:
            yield case("prefill", rows, HALF_MQA, window=window, causal=flag)
        for window in 1, 2, 63, 64, 65, 129:
            yield case("backward", rows, HALF_MQA, window=window, causal=flag)


@pytest.mark.slow
@on_cases(*window_cases())
def test_windows(device, path, build):
    Runner(path, build(), device).solve()


@on_cases(
    *(case("decode-object", [200], variant, unused=None) for variant in (HALF, SINGLE)),
    case("prefill", [(200, 200)], HALF_MQA),
    *(case(path, [(1, 200)], half_for(path), unused=None) for path in OTHERS),
)
def test_a_window_counts_the_query_itself(device, path, build):
    problem = build(window=128)
    problem.q[:] = 0
    problem.v_pages[problem.locate(0, range(200))] = np.arange(200)[:, None, None]
    runner = Runner(path, problem, device).run()
    # In float16, only 135.5 itself is so close.
    np.testing.assert_allclose(host(runner.out)[-1].astype(np.float64), 135.5, atol=1e-3)
    if runner.targets:
        weighed = host(runner.targets["dv_pages"])[problem.locate(0, range(200))].any((1, 2))
        assert np.flatnonzero(weighed).tolist() == [*range(72, 200)]
    else:
        runner.verify()


def sink_cases():
    for dtype in "float32", "bfloat16":
        sinks = (3 * normal(1, 32, "float32") + 2).astype(DTYPES[dtype])
        yield case("decode-object", RAGGED, STANDARD, sinks=sinks, scale=0.2, new_tokens=True)
        yield case("prefill", MIXED, sinks=sink_logits(PLAIN, dtype))
        yield case("backward", MIXED, SCORED, sinks=sink_logits(SCORED, dtype), spare=2)
    yield case("decode-object", RAGGED, HALF, sinks=normal(1, 32, "float16"))


@pytest.mark.slow
@on_cases(*sink_cases())
def test_sinks_of_each_type(device, path, build):
    problem = build()
    out, lse, *gradients = Runner(path, problem, device).solve()
    sinks = problem.options["sinks"]
    if problem.variant == STANDARD:
        empty = RAGGED.index(0)
        assert (out[empty] == 0).all()
        np.testing.assert_allclose(lse[empty], sinks.astype(np.float32), rtol=1e-6)
    if gradients:
        assert gradients[3].shape == sinks.shape


def split_cases():
    sizes = 1, 16, 48, 128, 4096
    for split in {}, {"batch_invariant": True}, *({"partition_tokens": n} for n in sizes):
        yield case("decode-object", [4096], STANDARD, split)
    yield case("prefill", [(70, 4096)], PLAIN, {})
    yield from cases_for(OTHERS, [4096], NARROW, {}, queries=2)
    paths = all_but("decode-object", among=DECODE)
    yield from cases_for(paths, [4096], NARROW, {"partition_tokens": 48})


@pytest.mark.slow
@on_cases(*split_cases(), extra=["split"])
def test_a_sink_counts_once_however_the_row_is_split(device, path, build, split):
    problem = build(window=128)
    problem.options["sinks"] = np.full(problem.variant.query_heads, math.log(128), np.float32)
    problem.q[:] = 0
    problem.v_pages[problem.locate(0, problem.mask(0)[0])] = 1
    out, lse, *_ = Runner(path, problem, device, **split).solve()
    assert (out == 0.5).all()
    np.testing.assert_allclose(lse, math.log(256), atol=1e-4)
