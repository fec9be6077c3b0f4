"""`Score` and ALiBi slopes by row, on every kind of call."""

from dataclasses import replace

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.kernels.common.user_score import check_compiles

from support.arrays import assert_close, assert_same_bits, host, normal, put
from support.attention.backward import differentiate
from support.attention.masks import BENT, MASKS, ScoredProblem, ScoredRangedProblem
from support.attention.mixed import kinds_of_work, mixed_layer
from support.attention.problems import MIXED, RAGGED, Problem, random_trees
from support.attention.variants import PLAIN

pytestmark = pytest.mark.slow


def by_row(rows):
    """Keywords that put the score after a soft cap and slopes by row, all in one variant."""
    slopes = np.random.default_rng(2).uniform(0, 0.05, (len(rows), PLAIN.query_heads))
    return {"soft_cap": 3.0, "alibi_slopes": slopes.astype(np.float32)}


def test_decode_reads_the_data_and_the_slopes_on_each_replay(device):
    problem = ScoredProblem(RAGGED, PLAIN, **by_row(RAGGED))
    layer = problem.on(device)
    layer.update()
    graph = layer.record()
    for _ in range(2):
        graph.replay()
        layer.verify()
        for name in "score_data", "alibi_slopes":
            problem.options[name] = problem.options[name][::-1].copy()
            layer.options[name].copy_from(problem.options[name])
    layer.decode()
    layer.verify()


def test_in_a_draft_tree_positions_are_depths(device):
    rows, trees = [4, 30, 200], random_trees(1, 3, 4)
    drafts = replace(PLAIN, query_tokens=4)
    ScoredProblem(rows, drafts, tree_mask=trees, **by_row(rows)).on(device).solve()


def test_prefill_and_its_gradients(device):
    for causal in True, False:
        layer = ScoredProblem(MIXED, PLAIN, causal=causal, spare=2, **by_row(MIXED)).on(device)
        layer.solve()
        differentiate(layer)


def test_with_key_ranges(device):
    problem = ScoredRangedProblem(MIXED, PLAIN, MASKS["two-sided"], **by_row(MIXED))
    mixed_layer(problem, device).solve()
    differentiate(problem.on(device))


def test_rows_that_share_a_prefix_keep_their_own_row_and_slopes(device):
    batch, pages = (48, 256) if device == "cuda" else (4, 20)  # enough that sharing pays
    rows = [(1 + row % 3 // 2, 16 * pages + 5 + 9 * row) for row in range(batch)]
    layer = mixed_layer(ScoredProblem(rows, PLAIN, shared=pages, **by_row(rows)), device)
    layer.solve()
    if device == "cuda":
        assert kinds_of_work(layer.attention) >= {"prefixes", "streamed"}


def test_a_row_that_the_slopes_lack_gets_nan(device):
    rows = [(20, 100), (1, 50), (7, 30)]
    problem = ScoredProblem(rows, PLAIN, **by_row(rows))
    layer = mixed_layer(problem, device)
    layer.update()
    layer.launch(alibi_slopes=layer.options["alibi_slopes"][:1])
    problem.assert_solved(layer.out, failed=[1, 2])


def test_batch_invariance(device):
    rows = [(50, 1300 if device == "cuda" else 200)]
    problem = ScoredProblem(rows, PLAIN)
    layer = mixed_layer(problem, device, batch_invariant=True)
    out, _ = layer.solve()
    for first, end in (0, 1), (1, 8), (8, 50):
        layer.attention.update(problem.lengths - 50 + end, problem.table, [0, end - first])
        part = layer.launch(q=layer.q[first:end], out=None, lse=None)
        assert_same_bits(host(part), out[first:end])


@pytest.mark.usefixtures("torch")
def test_the_launch_cache_tells_two_scores_apart(device):
    q, k, v = (put(normal(n, (2, 70, h, 128)), device, "torch") for n, h in enumerate((8, 2, 2)))
    capped = sg.Score("2 * tanhf(s / 2)", cpu=lambda s, *_: 2 * np.tanh(s / 2))
    hidden = sg.Score("-INFINITY", cpu=lambda *_: -np.inf)
    for _ in range(2):
        out = host(sg.dense_attention(q, k, v, score=capped))
        assert_close(out, host(sg.dense_attention(q, k, v, soft_cap=2)).astype(float), 1e-2)
        out, lse = map(host, sg.dense_attention(q, k, v, score=hidden, return_lse=True))
        assert not out.any()
        assert np.isneginf(lse).all()


def test_a_derivative_may_have_its_own_cpu_function():
    def derivative(s, row, head, *_):
        return 1 + 0.25 * np.cos(s) * (1 + head % 3)

    layer = ScoredProblem([(20, 50)], PLAIN).on("cpu")
    layer.options["score"] = replace(BENT, derivative=sg.Score(BENT.derivative, cpu=derivative))
    differentiate(layer)
    layer.options["score"] = replace(BENT, derivative=sg.Score("0", cpu=lambda *_: 0))
    assert not host(layer.backward()[0]).any()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("s; return 0", "has ';'"),
        ("s) + (1", "closes nothing"),
        ("tanhf(s", r"lacks a '\)'"),
        ("data[k_pos)", "closes nothing"),
        ("s }", "has '}'"),
        ("0,5 * s", "comma"),
        ("s /* open", r"has '/\*'"),
        ("s // joined \\", "has"),
        ("s\n#define x", "has '#'"),
        ("s \N{MINUS SIGN} 1", "has"),
        (" // nothing", "is empty"),
    ],
)
def test_text_that_is_not_one_expression_is_refused(text, reason):
    with pytest.raises(ValueError, match=f"^expression must be one C.. expression, .*{reason}"):
        sg.Score(text)
    with pytest.raises(ValueError, match=f"^derivative must be .*{reason}"):
        sg.Score("s", derivative=text)


@pytest.mark.parametrize("text", ["s * temperature", "s +* 2", "s = 1", "data"])
def test_a_compile_error_shows_the_text(text):
    for score in sg.Score(text), sg.Score("s", derivative=text):
        with pytest.raises(sg.CompileError, match=r"Score[.\w]*\(\d+\): error") as caught:
            check_compiles(score, "sm_90a")
        assert repr(text) in str(caught.value)


@pytest.mark.gpu
def test_a_call_after_a_compile_error_works():
    layer = Problem(RAGGED, PLAIN).on("cuda")
    with pytest.raises(sg.CompileError, match="temperature"):
        layer.decode(score=sg.Score("s * temperature"))
    layer.solve()


def test_bad_arguments(device):
    layer = ScoredProblem([(5, 30), (2, 9)], PLAIN).on(device)
    data = layer.options["score_data"]
    for changes, error, message in [
        ({"score": "s + 1"}, TypeError, "score must be a stepgraph.Score, got str"),
        ({"score": None}, ValueError, "score_data is for a score"),
        ({"score_data": None}, ValueError, "score reads data"),
        ({"score_data": data[::2]}, ValueError, "score_data must be contiguous"),
        ({"score_data": layer.q}, TypeError, "score_data must have dtype float32"),
        ({"alibi_slopes": data[:24].reshape(3, 8)}, ValueError, "the 2 rows of lengths"),
        ({"alibi_slopes": data[:8].reshape(2, 4)}, ValueError, r"\(8,\) or \(2, 8\)"),
    ]:
        with pytest.raises(error, match=message):
            layer.prefill(**changes)
    with pytest.raises(ValueError, match="score must have a derivative"):
        layer.backward(score=replace(BENT, derivative=None))


def test_the_cpu_device_needs_a_cpu_function():
    with pytest.raises(ValueError, match="score must have a cpu function"):
        Problem(RAGGED, PLAIN).on("cpu").decode(score=sg.Score("s"))
