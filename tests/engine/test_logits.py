"""Whole models against transformers."""

import re

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.layers import limits

from support.checkpoints import (
    FAMILIES,
    LLAMA3_ROPE,
    edit,
    libraries,
    our_logits,
    save_random,
    save_smollm_start,
    smollm,
    their_logits,
)
from support.commands import command, python

STEPS = 64


def errors(logits, exact):
    """The root mean square and the largest, for each sequence."""
    difference = np.abs(logits - exact)
    return np.array([np.sqrt(np.mean(difference**2, (1, 2))), difference.max((1, 2))])


def run(folder, device, dtype, steps, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CHUNK_TOKENS", 32)  # cuts one prompt, and joins two
    rng = np.random.default_rng(0)
    prompts = [rng.integers(3, 300, size).tolist() for size in (20, 1, 75)]
    with sg.Model.load(folder, device=device, dtype=dtype, max_batch=3, max_length=160) as model:
        return our_logits(model, prompts, steps)


@pytest.mark.slow
@pytest.mark.parametrize("family", [*FAMILIES, "smollm"])
def test_bfloat16_is_as_close_to_float32_as_theirs_is(device, family, tmp_path, monkeypatch):
    folder = save_smollm_start(tmp_path) if family == "smollm" else save_random(family, tmp_path)
    steps = STEPS if device == "cuda" else 8
    sequences, ours = run(folder, device, "bfloat16", steps, monkeypatch)
    exact, theirs = (their_logits(folder, x, sequences, steps) for x in ("float32", "bfloat16"))
    ratios = errors(ours, exact) / errors(theirs, exact)
    print(f"{family}: our error is at most {ratios.max():.2f} of theirs")
    assert ratios.max() <= 2


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_float32_from_shards_gives_their_logits(device, family, tmp_path, monkeypatch):
    folder = save_random(family, tmp_path, shards=3)
    sequences, ours = run(folder, device, "float32", 8, monkeypatch)
    np.testing.assert_allclose(ours, their_logits(folder, "float32", sequences, 8), atol=1e-4)


UNTRAINED_ROPE = {key: each for key, each in LLAMA3_ROPE.items() if not key.startswith("original")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("mistral", {"tie_word_embeddings": True}),  # though its file has an lm_head of its own
        ("mistral", {"sliding_window_pattern": 2, "multi_query": True}),
        ("mistral", {"layer_types": ["full_attention", "sliding_attention"]}),
        ("llama", {"original_max_position_embeddings": 16}),
        ("llama", {"rope_parameters": UNTRAINED_ROPE}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
        ("llama", {"hidden_act": "swish", "architectures": ["LLaMAForCausalLM"]}),
        ("mistral", {"attention_bias": True, "mlp_bias": True}),
        ("qwen2", {"attention_bias": True}),
        ("qwen3", {"mlp_bias": True}),
    ],
)
def test_unusual_settings_mean_what_they_do_to_them(family, changes, tmp_path, monkeypatch):
    edit(save_random(family, tmp_path) / "config.json", **changes)
    sequences, ours = run(tmp_path, "cpu", "float32", 2, monkeypatch)
    np.testing.assert_allclose(ours, their_logits(tmp_path, "float32", sequences, 2), atol=1e-4)


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0}


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"original_max_position_embeddings": 64},
        {"truncate": False, "beta_fast": 8.0, "beta_slow": 2.0},
        {"attention_factor": 1.5},
        {"mscale": 2.0, "mscale_all_dim": 0.5},
        {"mscale": 2.0},
        {"beta_fast": 4.0, "beta_slow": 4.0, "truncate": False},
    ],
    ids=str,
)
def test_yarn_gives_their_logits(device, settings, tmp_path, monkeypatch):
    edit(save_random("qwen3", tmp_path) / "config.json", rope_parameters=YARN | settings)
    sequences, ours = run(tmp_path, device, "float32", 2, monkeypatch)
    np.testing.assert_allclose(ours, their_logits(tmp_path, "float32", sequences, 2), atol=1e-4)


def test_yarn_lengthens_a_model_whose_config_still_has_its_trained_length(tmp_path):
    edit(save_random("qwen3", tmp_path) / "config.json", rope_parameters=YARN)
    sg.Model.load(tmp_path, device="cpu", max_length=4 * 512).close()
    with pytest.raises(ValueError, match=r"max_length .*2,?048"):
        sg.Model.load(tmp_path, device="cpu", max_length=4 * 512 + 1)


@pytest.mark.slow
def test_with_no_network_the_smollm_cases_skip_and_say_why(tmp_path):
    pytest.importorskip("huggingface_hub")
    code = f"import pytest; pytest.main([{__file__!r}, '-k', 'smollm and cpu', '-rs'])"
    ran = python(code, HF_HUB_OFFLINE=1, HF_HUB_CACHE=tmp_path, STEPGRAPH_SMOLLM="")
    assert "needs the network" in ran.out
    assert re.search(r"= 2 skipped, \d+ deselected", ran.out)


@pytest.mark.slow
def test_smollm_answers_on_the_cpu_with_their_greedy_tokens(monkeypatch):
    source, (_, transformers) = smollm(), libraries()
    question = "What is the capital of France, and what is it known for?"
    requests, submit = [], sg.Model.submit
    monkeypatch.setattr(
        sg.Model, "submit", lambda *a, **k: requests.append(submit(*a, **k)) or requests[-1]
    )
    ran = command("generate", source, "--prompt", question, "--max-tokens", 32, "--device", "cpu")

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    theirs = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")
    expected = theirs.generate(**inputs, max_new_tokens=32, do_sample=False)[0].tolist()

    assert ran.status == 0, ran.err
    (ours,) = requests
    assert len(ours.tokens) == 32
    assert [*ours.prompt_tokens, *ours.tokens] == expected
    assert ran.out == tokenizer.decode(expected[-32:]) + "\n"
    assert "Paris" in ran.out
    assert re.search(r"31 more tokens in .* tokens/s, [\d.,]+ GB/s", ran.err)
