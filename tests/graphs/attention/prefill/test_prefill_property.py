"""Seeded random combinations of every feature of prefill and its backward, for each variant."""

import numpy as np
import pytest
from hypothesis import given, note, seed
from hypothesis import strategies as st

from support.arrays import assert_same_bits
from support.attention.backward import differentiate
from support.attention.problems import Problem, sink_logits
from support.attention.strategies import PAGE_SIZES, drawing, scales_for
from support.attention.variants import BACKWARD_VARIANTS, FORWARD_VARIANTS

pytestmark = pytest.mark.slow

DRAWS = {"cpu": 3, "cuda": 10}  # for each variant
EDGES = [edge + step for edge in (16, 32, 64, 128, 256) for step in (-1, 0, 1)]
LONGEST = 400


@st.composite
def calls(draw, variant, device, *, forward):
    """Hypothesis starts from each strategy's simplest value, so those are made to be useful."""
    most = min(200 if variant.head_dim <= 256 else 70, 1600 // variant.query_heads)
    queries = st.sampled_from([21, 0, 1, *(n for n in EDGES if n <= most)]) | st.integers(0, most)
    keys = st.sampled_from([77, 0, *EDGES]) | st.integers(0, LONGEST)
    row = st.tuples(queries, keys) | queries.map(lambda n: (n, n))
    rows = draw(st.lists(row, min_size=1, max_size=4))
    rows.insert(draw(st.integers(0, len(rows))), (most // 2, LONGEST - draw(st.integers(0, 300))))
    options = {
        "causal": not draw(st.booleans()),
        "window": draw(st.none() | st.integers(1, 20) | st.integers(21, LONGEST)),
        "page_size": draw(st.sampled_from([16, *PAGE_SIZES])),
        "spare": draw(st.sampled_from([0, 1, 70])),
        "scale": draw(st.sampled_from([None, 0.05, -0.1])),
        "seed": draw(st.integers(0, 2**16)),
    }
    if forward:
        options["new_tokens"] = not draw(st.booleans())
    else:
        options["shared"] = draw(st.integers(0, 3))
    if sink_type := draw(st.sampled_from([None, "float32", variant.dtype])):
        options["sinks"] = sink_logits(variant, sink_type)
    if variant.soft_cap:
        options["soft_cap"] = draw(st.sampled_from([1.5, 30.0]))
    options |= draw(scales_for(variant))
    layout = draw(st.sampled_from(variant.layouts))
    indices = draw(st.sampled_from([None, np.int32, np.int64]))
    note(f"Problem({rows}, {variant!r}, **{options}), {layout}, indices {indices}")
    return Problem(rows, variant, **options).on(device, layout).take_step(indices)


def for_random_calls(check, variant, device, *, forward):
    draws = 0

    @seed(FORWARD_VARIANTS.index(variant))
    @drawing(DRAWS[device], device)
    @given(st.data())
    def run(data):
        nonlocal draws
        draws += 1
        check(data.draw(calls(variant, device, forward=forward)))

    run()
    assert draws >= DRAWS[device]


@pytest.mark.parametrize("variant", FORWARD_VARIANTS, ids=str)
def test_any_forward_combination(device, variant):
    def check(layer):
        layer.plan().record().replay()
        out, lse = layer.verify()
        layer.poison()
        layer.prefill()
        assert_same_bits(layer.out, out)
        assert_same_bits(layer.lse, lse)

    for_random_calls(check, variant, device, forward=True)


@pytest.mark.parametrize("variant", BACKWARD_VARIANTS, ids=str)
def test_any_backward_combination(device, variant):
    for_random_calls(differentiate, variant, device, forward=False)
