"""With `batch_invariant`, a token has the same bits however its sequence is served."""

import numpy as np
import pytest

import stepgraph as sg

from support.arrays import assert_same_bits, host, put
from support.attention.mixed import kinds_of_work, mixed_layer
from support.attention.problems import Problem, sink_logits
from support.attention.variants import HALF_MQA, LATENT, PLAIN, PLAIN_FP8, SINGLE_SCORED

pytestmark = pytest.mark.slow


def served_in_chunks(layer, chunks, **limits):
    """Row 0's results, with row 1 decoding before it in every other step."""
    problem, device, outs, lses = layer.problem, layer.device, [], []
    attention = sg.Attention(**problem.constructor(device, batch_invariant=True, **limits))
    (tokens, length), (_, other) = problem.rows
    for number, (start, stop) in enumerate(zip([0, *chunks], [*chunks, tokens], strict=True)):
        beside = number % 2
        q = put(problem.q[[-1] * beside + [*range(start, stop)]], device)
        lse = sg.empty(q.shape[:2], "float32", device)
        starts = [0, beside, beside + stop - start]
        attention.update([other, length - tokens + stop], problem.table[::-1].copy(), starts)
        outs.append(host(attention(**layer.arguments() | {"q": q, "out": None, "lse": lse})))
        outs[-1] = outs[-1][beside:]
        lses.append(host(lse)[beside:])
    return np.concatenate(outs), np.concatenate(lses)


@pytest.mark.parametrize("window", [None, 150])
@pytest.mark.parametrize(
    ("variant", "length"),
    # The queries of the longer rows lie on both sides of a boundary between chunks of 1,024 keys.
    [
        (PLAIN, 300),
        (PLAIN, 32900),
        (PLAIN_FP8, 1100),
        (HALF_MQA, 16500),
        (SINGLE_SCORED, 1100),
        (LATENT, 2200),
    ],
    ids=str,
)
def test_decodes_drafts_and_chunks_give_the_bits_of_one_prompt(device, variant, length, window):
    tokens, length = (300, length) if device == "cuda" else (70, min(length, 400))
    rows, sinks = [(tokens, length), (1, 90)], sink_logits(variant)
    problem = Problem(rows, variant, window=window, sinks=sinks)
    whole = mixed_layer(problem, device, batch_invariant=True)
    out, lse = (x[:tokens] for x in whole.solve())
    for chunks, limits in [
        ([1, 2, 6, 27, tokens // 2, tokens - 5, tokens - 1], {}),
        (range(tokens // 3, tokens, 7), {"max_batch": 9, "max_length": 70000}),
    ]:
        found = served_in_chunks(whole, chunks, **limits)
        assert_same_bits(found[0], out)
        assert_same_bits(found[1], lse)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 2500])
@pytest.mark.parametrize("variant", [PLAIN, PLAIN_FP8, LATENT], ids=str)
def test_a_row_has_the_same_bits_split_or_whole(variant, window):
    """Alone it is split. As one of more rows than the plan weighs one by one, it is not."""
    rows = [(3, 4097)] + [(1, 40)] * 300
    problem = Problem(rows, variant, window=window, sinks=sink_logits(variant))
    layer = mixed_layer(problem, "cuda", batch_invariant=True)
    whole = layer.solve()
    assert kinds_of_work(layer.attention) == {"tiles"}
    layer.update(rows[:1])
    layer.launch()
    assert kinds_of_work(layer.attention) == {"tile parts"}
    for split, expected in zip((layer.out, layer.lse), whole, strict=True):
        assert_same_bits(host(split)[:3], expected[:3])
