"""Many rows, mixed steps, pages as they are needed, preemption and the prefix cache."""

import random
import weakref

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.layers import limits
from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.layers.prefiller import Prefiller

from support.checkpoints import has_every_page, save_random

SAMPLING = {"temperature": 1, "top_k": 50, "stop_tokens": []}


def text(size, seed=0):
    return np.random.default_rng(seed).integers(3, 300, size).tolist()


@pytest.fixture
def load(original, device):
    """In float32, where a row's neighbours change its logits too little to change a token."""
    sizes = {"device": device, "dtype": "float32", "max_batch": 3, "max_length": 160}
    return lambda folder=original, **changes: sg.Model.load(folder, **sizes | changes)


@pytest.fixture
def chunks(monkeypatch):
    """The rows' counts of tokens in each mixed step."""
    seen, store = [], Prefiller.store

    def noting(prefiller, rows, *others):
        seen.append([len(each) for each in rows])
        store(prefiller, rows, *others)

    monkeypatch.setattr(Prefiller, "store", noting)
    return seen


def submit(model, prompt, count, seed=0, **options):
    return model.submit(prompt, max_tokens=count, seed=seed, **SAMPLING | options)


@pytest.mark.slow
def test_a_batch_shrinks_through_the_sizes_with_the_same_replies(load, monkeypatch):
    asks = [(text(1 + n % 5, n), 2 + 40 // (n + 1), n) for n in range(40)]
    few = load()
    expected = [each.wait().tokens for each in [submit(few, *ask) for ask in asks]]
    model, sizes, run = load(max_batch=512, cache_tokens=2048), [], Decoder.run
    monkeypatch.setattr(Decoder, "run", lambda it, steps: sizes.append(it._size) or run(it, steps))
    requests = [submit(model, *ask) for ask in asks]
    while model.step(2):
        pass
    assert [each.tokens for each in requests] == expected
    assert list(dict.fromkeys(sizes)) == [64, 32, 8, 1]


def test_a_prompt_does_not_pause_the_other_rows(load, chunks, monkeypatch):
    asks = (text(5), 9), (text(80, 1), 2)
    model = load()
    expected = [submit(model, *ask).wait().tokens for ask in asks]
    monkeypatch.setattr(limits, "MAX_CHUNK_TOKENS", 32)
    first = submit(model := load(), *asks[0])
    model.step(1)
    chunks.clear()
    second = submit(model, *asks[1])
    assert [first.wait().tokens, second.wait().tokens] == expected
    assert chunks == [[1, 31], [1, 31], [1, 18]]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe"])
def test_the_largest_mixed_step_gives_the_bits_of_small_ones(family, chunks, tmp_path):
    folder, prompts = save_random(family, tmp_path), [text(450, n) for n in range(30)]
    options = {"max_tokens": 2, "seed": 0, "logprobs": True, "prompt_logprobs": True, **SAMPLING}

    def replies(max_batch):
        with sg.Model.load(folder, max_batch=max_batch, batch_invariant=True) as model:
            ended = model.generate(prompts, **options)
        return [(each.prompt_logprobs, each.tokens, each.logprobs) for each in ended]

    assert replies(30) == replies(1)
    assert sum(chunks[0]) == limits.MAX_CHUNK_TOKENS


@pytest.mark.parametrize(
    ("token_bytes", "largest"), [(1000, 8192), (134_000, 8192), (135_000, 4096), (10**7, 512)]
)
def test_a_wide_model_takes_smaller_chunks_but_room_for_every_row(token_bytes, largest):
    assert limits.Limits(256, 4096).token_sizes(token_bytes)[-1] == largest


@pytest.mark.slow
def test_samples_of_a_prompt_compute_and_hold_it_once(load, chunks):
    prompt, model = text(70), load(cache_tokens=160)
    expected = [submit(load(), prompt, 5, seed).wait().tokens for seed in range(3)]
    chunks.clear()
    found = model.generate([prompt], n=3, max_tokens=5, seed=0, **SAMPLING)
    assert [each.tokens for each in found] == expected
    assert chunks == [[70], [1, 6, 6]]


@pytest.mark.slow
def test_the_prefix_cache_keeps_prompts_and_replies_but_no_other_tokens(load, chunks):
    model, prompt = load(), text(40)
    turn = [*prompt, *submit(model, prompt, 12).wait().tokens, 7, 8]
    other = [*prompt[:20], 2, *prompt[21:]]
    expected = [submit(load(), each, 3).wait().tokens for each in (turn, other)]
    chunks.clear()
    assert [submit(model, each, 3).wait().tokens for each in (turn, other)] == expected
    assert chunks == [[54 - 48], [40 - 16]]


def test_new_weights_empty_the_prefix_cache(load, chunks):
    model, prompt = load(), text(40)
    running = submit(model, prompt, 20)
    model.step(1)
    model.update_weights({"model.norm.weight": np.ones(136)})
    running.wait()
    submit(model, prompt, 1).wait()
    assert chunks == [[40], [40]]


@pytest.mark.slow
def test_the_youngest_is_preempted_and_goes_on_as_it_would_have(load):
    options = {"frequency_penalty": 1, "logprobs": True}
    asks = [(text(10, n), 40, n) for n in range(3)]
    roomy, model = load(), load(cache_tokens=96)
    expected = [each.wait() for each in [submit(roomy, *ask, **options) for ask in asks]]
    requests, preempted = [submit(model, *ask, **options) for ask in asks], []
    while model.step(4):
        preempted += [each for each in model._scheduler.waiting if each.tokens]
    assert preempted[0] is requests[2]._reply
    assert requests[0]._reply not in preempted
    for found, wanted in zip(requests, expected, strict=True):
        assert found.tokens == wanted.tokens
        np.testing.assert_allclose(found.logprobs, wanted.logprobs, atol=1e-4)
    assert has_every_page(model)


@pytest.mark.slow
def test_a_preempted_request_stays_ahead_of_those_that_have_not_begun(load):
    model = load(max_batch=2, cache_tokens=96)  # three pages each, until the oldest needs a fourth
    oldest, preempted = (submit(model, text(30, n), 30, n) for n in range(2))
    late = submit(model, text(3, 2), 2)
    while len(oldest.tokens) < 25:
        model.step(1)
    assert (len(preempted.tokens), late.tokens) == (48 + 1 - 30, [])
    assert [len(each.wait().tokens) for each in (oldest, preempted, late)] == [30, 30, 2]


@pytest.mark.slow
def test_a_window_lets_a_request_be_longer_than_the_cache(load, tmp_path):
    folder, ask = save_random("mistral", tmp_path), (text(100), 40)
    expected = submit(load(folder), *ask).wait().tokens
    assert submit(model := load(folder, cache_tokens=48), *ask).wait().tokens == expected
    assert has_every_page(model)
    with pytest.raises(ValueError, match="need 48 tokens of cache, but cache_tokens is 32"):
        submit(load(folder, cache_tokens=32), *ask)


def test_layers_with_a_window_take_and_hold_fewer_pages(tmp_path):
    model = sg.Model.load(save_random("qwen2", tmp_path), device="cpu", max_batch=64)
    request = submit(model, text(100), 2)
    model.step(1)
    full, windowed = (model._scheduler.pages.pools[each] for each in (None, 24))
    assert windowed.pages < full.pages
    assert [each.pages - each.free_pages for each in (full, windowed)] == [7, 3]
    assert request.wait().reason == "length"


@pytest.mark.slow
def test_an_fp8_cache_is_half_the_size_and_nearly_the_same(load):
    models = [load(dtype="bfloat16", kv_dtype=each) for each in (None, "float8_e4m3fn")]
    wide, narrow = (each._scheduler.decoder.kv_cache.nbytes for each in models)
    assert wide == 2 * narrow
    reply = submit(models[1], text(30), 20, logprobs=True).wait()
    scored = submit(models[0], [*text(30), *reply.tokens], 0, prompt_logprobs=True).wait()
    assert 0 < np.abs(np.subtract(reply.logprobs, scored.prompt_logprobs[29:])).mean() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_many_requests_with_cancellations_and_a_tight_cache_leave_nothing(
    load, device, family, tmp_path
):
    model = load(save_random(family, tmp_path), cache_tokens=112)
    rng, stems, held = random.Random(0), [text(60, n) for n in range(3)], []
    replies = weakref.WeakSet()
    for _ in range(5000 if device == "cuda" else 150):
        prompt, count = rng.choice(stems)[: rng.randint(1, 60)], rng.randint(1, 12)
        held.append((submit(model, prompt, count, prompt_logprobs=rng.random() < 0.1), count))
        replies.add(held[-1][0]._reply)
        if rng.random() < 0.1:
            rng.choice(held)[0].cancel()
        if rng.random() < 0.1:
            held.pop(rng.randrange(len(held)))
        while sum(not each.reason for each, _ in held) > 5:
            model.step(rng.randint(1, 5))
        assert all(len(each.tokens) == n for each, n in held if each.reason == "length")
        held = [each for each in held if not each[0].reason]
    while model.step():
        pass
    assert has_every_page(model)
    held.clear()
    assert not replies
