"""Log-probabilities and penalties against transformers, and `batch_invariant` bit for bit."""

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.layers import limits, prefiller

from support.checkpoints import has_every_page, save_random, their_logits

SAMPLING = {"temperature": 2, "stop_tokens": []}
EVERYTHING = {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": True}


def text(size, seed=0):
    return np.random.default_rng(seed).integers(3, 300, size).tolist()


def load(folder, device, **changes):
    sizes = {"dtype": "float32", "max_batch": 3, "max_length": 160}
    return sg.Model.load(folder, device=device, **sizes | changes)


def their_logprobs(folder, dtype, request):
    """[position, token], of all that follow the first."""
    sequence = [*request.prompt_tokens, *request.tokens]
    logits = their_logits(folder, dtype, [sequence], len(sequence) - 1)[0].astype(np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def of_own_tokens(logprobs, request):
    return logprobs[np.arange(len(logprobs)), [*request.prompt_tokens[1:], *request.tokens]]


@pytest.mark.slow
def test_float32_gives_their_log_probabilities(original, device, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHUNK_TOKENS", 32)
    monkeypatch.setattr(prefiller, "SCORED_ROWS", 12)
    model, prompts = load(original, device), [text(75), [9], text(75)[:40]]
    for request in model.generate(prompts, max_tokens=5, top_k=9, seed=0, **SAMPLING, **EVERYTHING):
        exact = their_logprobs(original, "float32", request)
        found = request.prompt_logprobs + request.logprobs
        np.testing.assert_allclose(found, of_own_tokens(exact, request), atol=1e-4)
        for top, row in zip(request.top_logprobs, exact[-5:], strict=True):
            assert list(top) == np.argsort(-row)[:3].tolist()
            np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("invariant", [False, True])
def test_bfloat16_is_as_close_to_float32_as_theirs_is(original, device, invariant):
    model = load(original, device, dtype="bfloat16", batch_invariant=invariant)
    request = model.submit(text(140), max_tokens=12, seed=0, **SAMPLING, **EVERYTHING).wait()
    both = (their_logprobs(original, each, request) for each in ("float32", "bfloat16"))
    exact, theirs = (of_own_tokens(each, request) for each in both)
    ours = request.prompt_logprobs + request.logprobs
    assert np.linalg.norm(ours - exact) <= np.linalg.norm(theirs - exact)


def test_only_what_is_asked_for_is_given(original, device):
    model = load(original, device, max_length=20)
    plain, top = (model.submit([5, 6], max_tokens=2, top_logprobs=n) for n in (0, 1))
    assert [plain.wait().logprobs, plain.top_logprobs, plain.prompt_logprobs] == [None] * 3
    assert top.top_logprobs == [{x: y} for x, y in zip(top.tokens, top.logprobs, strict=True)]
    for size in 1, 2, 20:
        scored = model.submit(text(size), max_tokens=0, prompt_logprobs=True).wait()
        assert (scored.tokens, scored.reason, len(scored.prompt_logprobs)) == (
            [],
            "length",
            size - 1,
        )
    alone = model.submit(text(20), max_tokens=0, prompt_logprobs=True).prompt_logprobs
    while model.step():
        pass
    assert alone == scored.prompt_logprobs
    assert has_every_page(model)


def test_a_stop_string_cuts_the_log_probabilities_with_the_tokens(original):
    model, options = load(original, "cpu"), {"max_tokens": 30, "seed": 1} | SAMPLING | EVERYTHING
    whole = model.submit([5, 6], **options).wait()
    cut = model.submit([5, 6], stop=next(x for x in whole.text[5:] if x.isascii()), **options)
    model.step(30)
    assert 0 < (count := len(cut.tokens)) < 30
    assert (cut.logprobs, cut.top_logprobs) == (whole.logprobs[:count], whole.top_logprobs[:count])


def test_a_prompt_whose_logits_are_not_finite_fails(original, device):
    model = load(original, device)
    model._scheduler.decoder.weights.final_norm_weight.fill(np.nan).numpy()
    with pytest.raises(FloatingPointError, match="logits of the prompt were not finite"):
        model.submit([5, 6, 7], max_tokens=0, prompt_logprobs=True).wait()


@pytest.mark.slow
def test_penalties_follow_their_formulas(original, device):
    model, prompt = load(original, device), text(100)
    penalties = {"repetition_penalty": 1.5, "presence_penalty": -2, "frequency_penalty": 0.6}
    plain, request = (
        model.submit(prompt, max_tokens=20, stop_tokens=[], **x) for x in ({}, penalties)
    )
    logits = their_logits(original, "float32", [prompt + request.wait().tokens], 20)[0]
    for step, row in enumerate(logits):
        counts = np.bincount(np.array(request.tokens[:step], int), minlength=len(row))
        seen = np.isin(np.arange(len(row)), prompt) | (counts > 0)
        row[seen] = np.where(row > 0, row / 1.5, row * 1.5)[seen]
        assert (row - 0.6 * counts + 2 * (counts > 0)).argmax() == request.tokens[step]
    assert request.tokens != plain.wait().tokens
    assert len(set(request.tokens)) < 20


def results(request):
    return request.tokens, request.logprobs, request.top_logprobs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "types"),
    [
        ("llama", {"dtype": "bfloat16"}),
        ("qwen2", {"dtype": "bfloat16", "kv_dtype": "float8_e4m3fn"}),
        ("qwen3", {"dtype": "float32"}),
    ],
)
def test_with_batch_invariant_a_reply_has_the_same_bits_however_it_is_run(
    family, types, device, tmp_path, monkeypatch
):
    folder, types = save_random(family, tmp_path), types | {"batch_invariant": True}
    prompts = [text(45), text(3, 1), text(45)[:38], *(text(14, n) for n in range(2, 9))]

    def submit(model, n):
        return model.submit(prompts[n], max_tokens=20, seed=n, top_logprobs=2, **SAMPLING)

    single = load(folder, device, max_batch=1, **types)
    alone = [results(submit(single, n).wait()) for n in range(3)]
    assert results(submit(single, 2).wait()) == alone[2]  # from the prefix cache
    scored = single.submit(prompts[0] + alone[0][0], max_tokens=0, prompt_logprobs=True).wait()
    assert scored.prompt_logprobs[44:] == alone[0][1]

    monkeypatch.setattr(limits, "MAX_CHUNK_TOKENS", 32)
    for sizes, preempts in ({"max_batch": 12}, False), ({"cache_tokens": 112}, True):
        model, preempted = load(folder, device, **sizes | types), False
        order = [3, 0, 2, 1] if preempts else range(len(prompts))[::-1]
        requests = {n: submit(model, n) for n in order}
        while model.step(3):
            preempted |= any(each.tokens for each in model._scheduler.waiting)
        assert preempted == preempts
        assert [results(requests[n]) for n in range(3)] == alone
