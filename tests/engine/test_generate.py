"""`Model.generate`."""

import re

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.options import checked_options

from support.checkpoints import has_every_page
from support.interrupts import interrupts

PROMPTS = ["a b", [5, 6, 7], [{"role": "user", "content": "c"}], np.arange(3, 23)]
OPTIONS = {"max_tokens": 3, "temperature": 2, "stop_tokens": []}


@pytest.fixture
def model(original, device):
    sizes = {"max_batch": 2, "max_length": 64, "cache_tokens": 64}
    return sg.Model.load(original, device=device, dtype="float32", **sizes)


def is_idle(model):
    return not model.step() and has_every_page(model)


@pytest.mark.slow
def test_request_i_is_that_of_submit_with_the_seed_plus_i(model, capsys):
    found = model.generate(iter(PROMPTS), n=2, seed=7, **OPTIONS | {"stop_tokens": iter([2])})
    expected = [model.submit(PROMPTS[i // 2], seed=7 + i, **OPTIONS).wait() for i in range(8)]
    assert [(x.prompt_tokens, x.tokens, x.text, x.reason) for x in found] == [
        (x.prompt_tokens, x.tokens, x.text, "length") for x in expected
    ]
    assert capsys.readouterr() == ("", "")


def test_seeds_differ_when_none_is_given_and_at_the_largest(model):
    for seed in None, 2**63 - 1:
        first, second = model.generate(np.array([[5, 6]]), n=2, seed=seed, **OPTIONS)
        assert first.tokens != second.tokens


def test_its_defaults_are_those_of_submit():
    defaults = sg.Model.submit.__kwdefaults__
    assert checked_options.__kwdefaults__ | {"stop_tokens": None} == defaults


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_goes_to_standard_error(model, capsys, monkeypatch, terminal):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    model.generate([[5]], n=3, max_tokens=1, progress=True)
    out, err = capsys.readouterr()
    assert (out, "\x1b" in err) == ("", terminal)
    assert re.search("Replies .*3/3", err)


def test_nothing_runs_unless_all_is_right(model, monkeypatch):
    monkeypatch.delattr(Decoder, "run")
    for prompts, options, error, message in (
        (["a", [5], [301]], {}, ValueError, r"prompts\[2\]: a token of prompt must be from 0"),
        (["a", None], {}, TypeError, r"prompts\[1\]: prompt must be a list of token ids"),
        (["a", [5] * 64], {}, ValueError, r"prompts\[1\]: prompt has 64 tokens"),
        ("a b", {}, TypeError, "prompts must be a list of prompts"),
        ([5, 6], {}, TypeError, "prompts must be a list of prompts"),
        (PROMPTS[2], {}, TypeError, "prompts must be a list of prompts"),
        ({"input_ids": [[5]]}, {}, TypeError, "prompts must be a list of prompts"),
        (["a"], {"n": 0}, ValueError, "n must be at least 1"),
        (["a"], {"progress": "no"}, TypeError, "progress must be True or False"),
        (["a"], {"top_p": 2}, ValueError, "^top_p must be"),
        ([], {"top_a": 0.1}, TypeError, "there is no option 'top_a': the options are max_tokens"),
    ):
        with pytest.raises(error, match=message):
            model.generate(prompts, **options)
        assert is_idle(model)
    assert model.generate([]) == []
    model.close()
    with pytest.raises(RuntimeError, match="closed"):
        model.generate([])


def test_a_prompt_too_long_for_the_cache_is_named(original):
    model = sg.Model.load(original, device="cpu", cache_tokens=16)
    with pytest.raises(ValueError, match=r"prompts\[1\]: .* need 17 tokens of cache"):
        model.generate([[5], [5] * 16], max_tokens=2)


def test_logits_that_are_not_finite_raise_and_end_the_rest(model):
    model._scheduler.decoder.weights.final_norm_weight.fill(np.nan).numpy()
    with pytest.raises(FloatingPointError, match=r"prompts\[0\]: .* not finite") as held:
        model.generate([[5]] * 9)
    assert is_idle(model), held  # though the traceback still refers to the requests


@pytest.mark.slow
def test_ctrl_c_anywhere_leaves_the_model_usable(original, monkeypatch):
    """In the scheduler at every line, and in the layers under it only between their calls."""
    monkeypatch.setattr(
        "support.interrupts._is_exempt",
        lambda frame: not re.search("model$|scheduler$|runs$|reply$", frame.f_globals["__name__"]),
    )
    model = sg.Model.load(original, device="cpu", max_batch=2, max_length=16)
    options = OPTIONS | {"max_tokens": 2, "seed": 0}
    expected = model.submit([5, 6], **options).wait().tokens
    for attempt in interrupts(every=7):
        other = model.submit([5, 6], **options)
        attempt(lambda: model.generate([[7, 8]], n=2, max_tokens=1))
        assert other.wait().tokens == expected
        assert is_idle(model)
