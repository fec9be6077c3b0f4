"""`stop`: what it cuts, what streams meanwhile, and that the size of a run changes neither."""

import itertools
import random
from unittest import mock

import pytest

import stepgraph as sg
from stepgraph.engine import scheduler

from support.interrupts import interrupts

WORDS = {259: " ", 260: "a", 261: "b", 262: "c", 3 + 0xC3: "\xc3", 3 + 0xA9: "\xa9"}
SAMPLED = {"max_tokens": 30, "temperature": 2, "seed": 1, "stop_tokens": []}


@pytest.fixture(scope="module")
def model(original):
    return sg.Model.load(original, device="cpu", max_length=64)


def text_of(tokens):
    return "".join(WORDS[each] for each in tokens).encode("latin-1").decode(errors="replace")


def fed(model, runs, **options):
    """A request that is given these runs' tokens, and its text after each."""
    request, texts = model.submit("a", **{"stop_tokens": []} | options), []
    for run in runs:
        request._reply.take(list(run))
        texts.append(request.text)
    return request, texts


def test_only_what_may_begin_a_stop_string_is_held_back(model):
    request, texts = fed(model, [[260], [261], [260], [261], [262], [260]], stop="abc")
    assert texts == ["", "", "ab", "ab", "ab", "ab"]
    assert (request.tokens, request.reason) == ([260, 261, 260, 261, 262], "stop")


@pytest.mark.parametrize(
    ("last", "options", "reason", "text"),
    [
        (261, {"max_tokens": 3}, "length", "cab"),
        (261, {"max_tokens": 3, "stop": "ab"}, "stop", "c"),
        (261, {"stop_tokens": 261, "stop": "ab"}, "stop", "ca"),
        (-1, {}, "error", "ca"),
        (-1, {"stop": "a"}, "stop", "c"),  # the run went on past the reply's end
        (261, {}, "cancelled", "cab"),
    ],
)
def test_a_stop_string_beside_another_end(model, last, options, reason, text):
    request, _ = fed(model, [[262, 260, last]], **{"stop": "abc"} | options)
    request.cancel()
    assert (request.reason, request.text) == (reason, text)


@pytest.mark.slow
def test_any_runs_give_the_text_before_the_first_stop_string(model):
    draw, stopped = random.Random(0), 0
    characters = [[259], [260], [261], [262], [3 + 0xC3, 3 + 0xA9]]
    for _ in range(500):
        tokens = list(itertools.chain(*draw.choices(characters, k=12)))
        stop = ["".join(draw.choices(" abcé", k=draw.randint(1, 3))) for _ in range(2)]
        expected = tokens, text_of(tokens), "length"
        for count in range(len(tokens), 0, -1):
            text = text_of(tokens[:count])
            if ending := [each for each in stop if text.endswith(each)]:
                expected = tokens[:count], text.removesuffix(ending[0]), "stop"
        stopped += expected[2] == "stop"
        cuts = [0, *sorted(draw.sample(range(1, len(tokens)), draw.randrange(8))), len(tokens)]
        runs = [tokens[start:end] for start, end in itertools.pairwise(cuts)]
        request, texts = fed(model, runs, stop=stop, max_tokens=len(tokens))
        assert (request.tokens, request.text, request.reason) == expected, (runs, stop)
        assert all(map(request.text.startswith, texts))
    assert 100 < stopped < 450


def test_a_stop_string_inside_a_token_cuts_that_token(folder):
    file = folder / "tokenizer.json"
    file.write_text(file.read_text().replace('"c": 262', '"c": 262, "xyz": 263'))
    model = sg.Model.load(folder, device="cpu")
    for stop, text in (["y"], "bx"), (["bxyz", "y"], "bx"), (["yz", "xyz"], "bx"), (["bx"], ""):
        request, _ = fed(model, [[261, 263, 260]], stop=stop)
        assert (request.tokens, request.text) == ([261, 263], text)


def test_an_interrupt_loses_and_doubles_no_text(model):
    tokens = [260, 3 + 0xC3, 3 + 0xA9, 261, 262, 260]
    for attempt in interrupts():
        request, _ = fed(model, [tokens[:2]], stop="bc")
        attempt(lambda request=request: (request._reply.take(tokens[2:]), request.text))
        request._reply.take(tokens[len(request.tokens) :])
        assert (request.tokens, request.text, request.reason) == (tokens[:5], "aé", "stop")


@pytest.mark.slow
def test_a_reply_is_the_same_however_far_the_loop_ran(original, device):
    model = sg.Model.load(original, device=device, dtype="float32", max_batch=2, max_length=64)
    whole = model.submit("a", **SAMPLED).wait()
    stop = whole.text[8:11]
    streamed = model.submit("a", **SAMPLED, stop=stop)
    assert "".join(streamed) == whole.text[: whole.text.index(stop)]
    assert 3 < len(streamed.tokens) < 20
    for steps in 4, 256:
        requests = [model.submit("a", **SAMPLED, stop=each) for each in (stop, None, [stop])]
        while model.step(steps):
            pass
        assert [(each.tokens, each.text, each.reason) for each in requests] == [
            (each.tokens, each.text, each.reason) for each in (streamed, whole, streamed)
        ]


def test_runs_are_long_unless_someone_streams_or_a_row_has_a_stop_string(model, monkeypatch):
    monkeypatch.setattr(model, "_long_steps", 8)
    launch = mock.Mock(wraps=scheduler.DecodeRun)
    monkeypatch.setattr(scheduler, "DecodeRun", launch)

    def longest_run(run):
        launch.reset_mock()
        run()
        return max(call.args[3] for call in launch.call_args_list)

    assert longest_run(lambda: model.submit("a", **SAMPLED).wait()) == 8
    assert longest_run(lambda: model.generate(["a"], **SAMPLED)) == 8
    assert longest_run(lambda: list(model.submit("a", **SAMPLED))) == 1
    assert longest_run(lambda: model.submit("a", stop="never said", **SAMPLED).wait()) == 1
