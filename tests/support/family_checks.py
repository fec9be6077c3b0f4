"""What every family and every format of weights must do."""

import numpy as np

import stepgraph as sg
from stepgraph.engine.layers import limits

from support.checkpoints import our_logits, their_logits

STEPS = 4


def tokens(size, seed=0):
    return np.random.default_rng(seed).integers(3, 300, size).tolist()


def run(folder, device, dtype, monkeypatch, **keywords):
    """The sequences and the logits of three prompts, of which one is cut and two are joined."""
    monkeypatch.setattr(limits, "MAX_CHUNK_TOKENS", 48)
    prompts = [tokens(size, size) for size in (20, 1, 55)]
    sizes = {"max_batch": 3, "max_length": 64}
    with sg.Model.load(folder, device=device, dtype=dtype, **sizes, **keywords) as model:
        return our_logits(model, prompts, STEPS)


def check_logits(ran, dtype, reference):
    """Against transformers on the folder `reference`.

    Rounding can change a token's experts, theirs or ours, so bfloat16 compares the median error.
    """
    sequences, ours = ran
    exact = their_logits(reference, "float32", sequences, STEPS)
    if dtype == "float32":
        np.testing.assert_allclose(ours, exact, atol=1e-4)
        return
    theirs = their_logits(reference, "bfloat16", sequences, STEPS)
    own, allowed = (np.sqrt(np.mean((each - exact) ** 2, -1)) for each in (ours, theirs))
    assert np.median(own) <= np.median(allowed)
    assert np.quantile(own, 0.75) <= 2 * np.quantile(allowed, 0.75)


def check_invariance(folder, device, **keywords):
    """A reply's bits are the same alone, from the prefix cache, in a batch, and as a prompt."""
    options = {"max_tokens": STEPS, "temperature": 1, "seed": 1, "stop_tokens": []}
    sizes = {"max_batch": 3, "max_length": 64, "dtype": "bfloat16", "batch_invariant": True}
    with sg.Model.load(folder, device=device, **sizes, **keywords) as model:
        alone = model.submit(tokens(37), logprobs=True, **options).wait()
        others = [model.submit(tokens(n, n), **options) for n in (45, 2)]
        again = model.submit(tokens(37), logprobs=True, **options).wait()
        assert all(each.tokens for each in others)
        assert (again.tokens, again.logprobs) == (alone.tokens, alone.logprobs)
        scored = model.submit(tokens(37) + alone.tokens, max_tokens=0, prompt_logprobs=True)
        assert scored.wait().prompt_logprobs[-STEPS:] == alone.logprobs
