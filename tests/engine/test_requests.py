"""Requests joining, waiting, stopping and leaving, and what `submit` refuses."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.reply import Reply
from stepgraph.engine.text.detokenizer import Detokenizer

from support.checkpoints import has_every_page, save_random, save_tokenizer

PROMPTS = [list(range(3 + n, 3 + n + size)) for n, size in enumerate((5, 1, 33, 16, 17))]
LENGTHS = [9, 20, 1, 17, 4]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_random("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def load(folder, device):
    """In float32, where a row's neighbours change its logits too little to change a token."""
    sizes = {"device": device, "dtype": "float32", "max_batch": 3, "max_length": 160}
    return lambda **changes: sg.Model.load(folder, **sizes | changes)


def submit(model, n, **changes):
    sampling = {"temperature": n % 2, "top_k": 50, "seed": n, "stop_tokens": []}
    return model.submit(PROMPTS[n], **{"max_tokens": LENGTHS[n]} | sampling | changes)


def alone(model):
    return [submit(model, n).wait().tokens for n in range(len(PROMPTS))]


@pytest.mark.slow
def test_requests_join_and_leave_one_recording(load):
    model = load()
    expected, graph = alone(model), model.graph
    requests = []
    for n in range(len(PROMPTS)):
        requests.append(submit(model, n))
        model.step(2)
    while model.step():
        pass
    assert [each.tokens for each in requests] == expected
    assert [len(each) for each in expected] == LENGTHS
    assert {each.reason for each in requests} == {"length"}
    assert model.graph is graph
    assert has_every_page(model)


@pytest.mark.slow
def test_a_request_waits_for_pages_and_keeps_its_turn(load):
    expected, model = alone(load()), load(cache_tokens=48)
    first, large, small = (submit(model, n) for n in (1, 2, 0))  # of 2, 3 and 1 pages
    while len(first.tokens) < 10:
        model.step(1)
    assert large.tokens == small.tokens == []
    small.wait()
    assert [first.tokens, large.tokens, small.tokens] == [expected[n] for n in (1, 2, 0)]
    with pytest.raises(ValueError, match="need 49 tokens of cache, but cache_tokens is 48"):
        submit(model, 2, max_tokens=17)


@pytest.mark.parametrize("queued", [False, True])
@pytest.mark.slow
def test_a_row_that_ends_stops_the_run_only_for_one_that_waits(load, queued):
    model = load(max_batch=2)
    whole = submit(model, 1).wait().tokens
    stopping, other = submit(model, 1, stop_tokens=[300, whole[6]]), submit(model, 1)
    kept = submit(model, 0) if queued else None
    model.step(100)
    ended = whole.index(whole[6]) + 1
    assert model._scheduler.decoder.step(2).loop.wait() == (ended if kept else len(whole))
    assert (stopping.wait().tokens, stopping.reason) == (whole[:ended], "stop")
    assert other.wait().tokens == whole


def test_max_length_ends_a_reply(load):
    request = submit(load(max_length=37), 2, max_tokens=1000).wait()
    assert (len(request.tokens), request.reason) == (4, "length")


@pytest.mark.gpu
def test_runs_that_fill_the_history_lose_nothing(folder):
    model = sg.Model.load(folder, dtype="float32", max_batch=3)
    expected = submit(model, 3, max_tokens=490).wait().tokens
    request = submit(model, 3, max_tokens=490)
    while model.step(256):
        pass
    assert request.tokens == expected


def test_cancelling_frees_the_row_and_disturbs_no_other(load):
    model = load(cache_tokens=32)  # one request at a time
    expected = submit(model, 3).wait().tokens
    running, waiting, last = submit(model, 1), submit(model, 0), submit(model, 3)
    model.step(2)
    model.step(2)
    running.cancel(), waiting.cancel()
    so_far = list(running.tokens)
    assert last.wait().tokens == expected
    assert (running.tokens, running.reason, waiting.tokens) == (so_far, "cancelled", [])


def test_a_request_that_is_cancelled_during_a_run_takes_none_of_its_tokens(load, monkeypatch):
    model, run, so_far = load(), Decoder.run, []
    request = submit(model, 1)
    model.step(2)

    def cancelling(decoder, steps):
        run(decoder, steps)
        request.cancel()
        so_far.append(list(request.tokens))

    monkeypatch.setattr(Decoder, "run", cancelling)
    while model.step(3):
        pass
    assert ([request.tokens], request.reason) == (so_far, "cancelled")
    assert has_every_page(model)


def test_a_request_that_nothing_refers_to_gives_up_its_row(load):
    model = load(max_batch=1)
    expected = submit(model, 0).wait().tokens
    running, waiting = (submit(model, 1, max_tokens=150) for _ in range(2))
    last = submit(model, 0)
    model.step(1)
    del running, waiting
    model.step(1), model.step(1)
    assert last.tokens
    assert last.wait().tokens == expected
    submit(model, 1)
    assert not model.step()
    assert has_every_page(model)


@pytest.mark.slow
def test_its_tokens_alone_keep_a_request(load):
    model = load()
    expected = alone(model)
    lists = [submit(model, n).tokens for n in range(len(PROMPTS))]
    while model.step(3):
        pass
    assert lists == expected


def test_a_step_does_not_look_through_the_queue(load, monkeypatch):
    model, looks, is_wanted = load(), [], Reply.is_wanted
    monkeypatch.setattr(Reply, "is_wanted", lambda each: looks.append(1) or is_wanted(each))
    requests = [submit(model, 1) for _ in range(1000)]
    assert len(looks) < 3 * len(requests)
    looks.clear()
    model.step(1)
    assert 0 < len(looks) < 4 * 3  # for each row


def test_requests_that_ended_in_the_queue_do_not_pile_up(load):
    model = load(max_batch=1)
    first, second = submit(model, 1), submit(model, 0)
    model.step(1)
    for n in range(500):
        request = submit(model, 0)
        if n % 2:
            request.cancel()
    assert len(model._scheduler.waiting) < 10
    assert [len(each.wait().tokens) for each in (first, second)] == [20, 9]


def test_an_interrupted_step_is_done_again(load, monkeypatch):
    model = load()
    expected, request, run = submit(model, 1).wait().tokens, submit(model, 1), Decoder.run
    model.step(3)

    def interrupted(decoder, steps):
        run(decoder, steps)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "run", interrupted)
        model.step(3)
    assert request.wait().tokens == expected


@pytest.mark.slow
def test_threads_share_a_model(load):
    model, found = load(), {}
    expected = alone(model)
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: submit(model, n).wait().tokens}))
        for n in range(len(PROMPTS))
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == dict(enumerate(expected))


def test_without_a_seed_replies_differ(load):
    model = load()
    first, second = (submit(model, 1, seed=None) for _ in range(2))
    assert first.wait().tokens != second.wait().tokens


def test_logits_that_are_not_finite_fail_that_request_alone(load):
    model = load()
    expected = submit(model, 0).wait().tokens
    request = submit(model, 2, max_tokens=9)
    model.step(1)
    (stream := model._scheduler.decoder.stream).synchronize()
    page = model._scheduler.pages.tables(model._scheduler.rows)[None][0, 0]
    model._scheduler.decoder.kv_cache.layers[0][:, page].fill(np.nan, stream=stream)
    stream.synchronize()
    other = submit(model, 0)
    with pytest.raises(FloatingPointError, match="token 1 were not finite"):
        request.wait()
    assert (request.reason, other.wait().tokens) == ("error", expected)
    assert submit(model, 2, max_tokens=2).wait().reason == "length"  # not from the prefix cache


def test_closing_cancels(load):
    with load() as model:
        request = submit(model, 1)
        model.step(1)
    assert request.wait().reason == "cancelled"
    with pytest.raises(RuntimeError, match="closed"):
        submit(model, 0)


@pytest.mark.parametrize("drive", [sg.Request.wait, list])
def test_closing_under_a_waiter_cancels(load, drive):
    model, has_ended = load(), threading.Barrier(2, timeout=60)
    request = submit(model, 1, max_tokens=150)
    step = request._step

    def step_after_closing(**keywords):
        has_ended.wait()  # the waiter has seen that its request is still open
        has_ended.wait()
        step(**keywords)

    request._step = step_after_closing
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(drive, request)
        has_ended.wait()
        model.close()
        has_ended.wait()
        waiter.result()
    assert request.reason == "cancelled"


def test_a_waiter_lets_another_thread_close_between_two_steps(load, monkeypatch):
    model, running, run = load(), threading.Event(), Decoder.run
    request = submit(model, 1, max_tokens=150)

    def run_once_closing_waits(decoder, steps):
        running.set()
        while model._turnstile.acquire(blocking=False):
            model._turnstile.release()
        run(decoder, steps)

    monkeypatch.setattr(Decoder, "run", run_once_closing_waits)
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(request.wait)
        assert running.wait(60)
        model.close()
    assert waiter.result().reason == "cancelled"
    assert len(request.tokens) <= 1


@pytest.mark.slow
def test_two_threads_read_the_whole_text(tmp_path, monkeypatch):
    save_tokenizer(save_random("llama", tmp_path))
    model, read = sg.Model.load(tmp_path, device="cpu"), Detokenizer.read
    alone, shared = (submit(model, 1, max_tokens=400).wait() for _ in range(2))
    expected, pause = alone.text, threading.Event()
    monkeypatch.setattr(Detokenizer, "read", lambda *given: pause.wait(1e-4) or read(*given))
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(lambda: shared.wait().text) for _ in range(2)]
        readers.append(pool.submit("".join, shared))
    assert len(expected) > 200
    assert [each.result() for each in readers] == [expected] * 3


class OnlyDLPack:
    def __init__(self, values):
        array = np.asarray(values)
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.slow
@pytest.mark.parametrize("library", ["numpy", "stepgraph", "dlpack", "torch"])
def test_ids_and_settings_from_any_library(load, device, library):
    make = {
        "numpy": np.asarray,
        "stepgraph": lambda x: sg.asarray(np.asarray(x), device),
        "dlpack": OnlyDLPack,
        "torch": lambda x: pytest.importorskip("torch").tensor(x, device=device),
    }[library]
    model, ids = load(max_batch=make(3), max_length=make(160), cache_tokens=make(64)), PROMPTS[0]
    settings = {"max_tokens": 6, "temperature": 1.5, "top_k": 40, "top_p": 0.75, "seed": 3}
    expected = model.submit(ids, **settings, stop_tokens=[]).wait().tokens
    settings = {name: make(value) for name, value in settings.items()}
    for prompt in make(ids), make([ids]), [*map(make, ids)]:
        request = model.submit(prompt, **settings, stop_tokens=[])
        model.step(make(2))
        assert (request.prompt_tokens, request.wait().tokens) == (tuple(ids), expected)
    for stops in make(expected[:1]), make(expected[0]), expected[0]:
        assert model.submit(ids, **settings, stop_tokens=stops).wait().tokens == expected[:1]


def test_a_top_k_of_minus_one_is_off(load):
    model = load()
    off, minus_one, one = (submit(model, 1, top_k=k).wait().tokens for k in (0, np.int8(-1), 1))
    assert off == minus_one != one


@pytest.mark.gpu
def test_the_step_is_six_chained_nodes_a_layer(folder):
    with sg.Model.load(folder, max_batch=3, max_length=160) as model:
        nodes = model.graph.nodes
        edges = model._scheduler.decoder.weights.device.properties.programmatic_edges
    layer = ["product", "split", "merge", "product", "product", "product"]
    assert [node.kernel for node in nodes] == ["embed", *layer, *layer, "product", "sample"]
    assert {edge.programmatic for node in nodes for edge in node.edges} == {edges}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("prompt", "keywords", "error", "message"),
    [
        ([], {}, ValueError, "prompt has no tokens"),
        ([301], {}, ValueError, "a token of prompt must be from 0 to 300"),
        ([1.0], {}, TypeError, "a token of prompt must be an integer"),
        (b"ab", {}, TypeError, "prompt must be a list of token ids"),
        ([1] * 512, {}, ValueError, "512 tokens.*max_length is 512"),
        ("text", {}, ValueError, "there is no .*tokenizer.json"),
        ([{"role": "user"}], {}, ValueError, "no chat template"),
        ([{"content": "a"}], {}, ValueError, "each message"),
        ([1], {"max_tokens": 0}, ValueError, "max_tokens must be at least 1"),
        ([1], {"temperature": float("nan")}, ValueError, "temperature must be from 0"),
        ([1], {"top_p": 1.5}, ValueError, "top_p must be from 0 to 1"),
        ([1], {"min_p": 1.5}, ValueError, "min_p must be from 0 to 1"),
        ([1], {"repetition_penalty": 0}, ValueError, "repetition_penalty must be from 1e-06"),
        ([1], {"presence_penalty": 3}, ValueError, "presence_penalty must be from -2 to 2"),
        ([1], {"logprobs": 5}, TypeError, "logprobs must be True or False"),
        ([1], {"top_logprobs": 21}, ValueError, "top_logprobs must be from 0 to 20"),
        ([1] * 513, {"max_tokens": 0, "prompt_logprobs": True}, ValueError, "is too many"),
        ([1], {"top_k": -2}, ValueError, "top_k must be from -1"),
        (np.ones((2, 3), int), {}, ValueError, "one row of token ids, got 2 rows"),
        (np.ones(3), {}, TypeError, "a token of prompt must be an integer"),
        (np.ones(3, bool), {}, TypeError, "a token of prompt must be an integer"),
        ([1], {"temperature": np.ones(2)}, TypeError, "temperature must be a number"),
        ([1], {"seed": "1"}, TypeError, "seed must be an integer"),
        ([1], {"stop_tokens": range(33)}, ValueError, "up to 32 tokens"),
        ([1], {"stop": "a"}, ValueError, "stop needs a tokenizer.json"),
        ([1], {"stop": ["a", ""]}, ValueError, "stop holds an empty string"),
        ([1], {"stop": [2]}, TypeError, "stop must be a string or .* Ids go in stop_tokens"),
        ([1], {"stop": b"a"}, TypeError, "stop must be a string"),
    ],
)
def test_submit_refuses(folder, prompt, keywords, error, message):
    model = sg.Model.load(folder, device="cpu")
    with pytest.raises(error, match=message):
        model.submit(prompt, **keywords)
    assert not model.step()
