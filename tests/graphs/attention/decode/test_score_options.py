"""Decode's sliding window, sinks, soft cap and ALiBi."""

import math

import numpy as np
import pytest

from support.arrays import assert_same_bits
from support.attention.problems import Problem, slopes
from support.attention.variants import HALF, NARROW, SINGLE, STANDARD


def test_a_long_window_that_is_split(device):
    Problem([9001, 2999, 3001], NARROW, window=3000, new_tokens=True).on(device).solve()


def test_a_sink_of_minus_infinity_is_no_sink(device):
    Problem(sinks=np.full(32, -np.inf, np.float32)).on(device).solve()


def test_a_huge_sink_takes_all_the_weight(device):
    layer = Problem(sinks=np.full(32, 500, np.float32)).on(device)
    layer.update()
    assert (layer.launch().numpy() == 0).all()
    np.testing.assert_allclose(layer.lse.numpy(), 500, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [STANDARD, HALF, SINGLE], ids=str)
def test_soft_caps(device, variant):
    for soft_cap, scale in ((1.5, None), (50.0, None), (30.0, 0.25), (2.0, 0.5)):
        options = {"soft_cap": soft_cap} | ({"scale": scale} if scale else {})
        Problem([1, 0, 17, 300], variant, new_tokens=True, **options).on(device).solve()


def test_a_soft_cap_does_not_reveal_masked_keys(device):
    Problem(window=5, soft_cap=0.5, unused=100).on(device).solve()


def test_a_soft_cap_holds_for_huge_scores(device):
    problem = Problem([1], soft_cap=30.0)
    problem.q[:] = problem.k_pages[problem.locate(0, 0)] = 100
    _, lse = problem.on(device).solve()
    np.testing.assert_allclose(lse, 30, atol=1e-3)


@pytest.mark.parametrize("window", [None, 50])
def test_alibi(device, window):
    Problem(window=window, alibi_slopes=slopes(32), new_tokens=True).on(device).solve()


def test_alibi_gives_a_geometric_series(device):
    problem = Problem([500], alibi_slopes=np.full(32, math.log(2), np.float32))
    problem.q[:] = 0
    _, lse = problem.on(device).solve()
    np.testing.assert_allclose(lse, math.log(2), atol=1e-3)  # 1 + 1/2 + 1/4 + ...


def test_alibi_keeps_float32_accuracy_far_into_a_row(device):
    Problem([3000], SINGLE, window=200, alibi_slopes=slopes(32)).on(device).solve()


def test_the_cap_comes_before_alibi_and_spares_the_sink(device):
    options = {"soft_cap": 1.0, "alibi_slopes": slopes(32), "sinks": np.full(32, 4, np.float32)}
    Problem(window=300, scale=0.4, new_tokens=True, **options).on(device).solve()


@pytest.mark.slow
def test_options_belong_to_the_call_and_not_to_the_object(device):
    plain = Problem().on(device)
    expected, _ = plain.solve()
    for options in ({"scale": 0.2}, {"sinks": np.ones(32, np.float32)}, {"soft_cap": 1.0}):
        Problem(**options).on(device, attention=plain.attention).solve()
    plain.poison()
    assert_same_bits(plain.launch(), expected)
