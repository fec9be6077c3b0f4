"""Model folders for the tests, and the logits of stepgraph and of transformers."""

import os

import numpy as np
import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

SIZES = {
    "hidden_size": 136,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 301,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 24, "rms_norm_eps": 0.01},
    "qwen2": {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1},
    "qwen3": {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e6, "factor": 2.0}},
}


def libraries():
    return pytest.importorskip("torch"), pytest.importorskip("transformers")


def save_random(family, folder, shard_size="1GB"):
    """Gains and biases are far from their defaults, so that leaving one out shows."""
    torch, transformers = libraries()
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        deviation = weight.shape[1] ** -0.5 if weight.ndim == 2 else 0.3
        weight.data.normal_("norm" in name, deviation, generator=generator)
    model.to(torch.bfloat16).save_pretrained(folder, max_shard_size=shard_size)
    return folder


def save_smollm_start(folder, layers=4, vocabulary=4096):
    """Its real first layers and tokens. With no network, set STEPGRAPH_SMOLLM to a folder."""
    _, transformers = libraries()
    source = os.environ.get("STEPGRAPH_SMOLLM", SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="bfloat16")
    model.model.layers = model.model.layers[:layers]
    model.config.num_hidden_layers = len(model.model.layers)
    model.resize_token_embeddings(min(vocabulary, model.config.vocab_size))
    model.save_pretrained(folder)
    return folder


def their_logits(folder, dtype, sequences, steps):
    """[sequence, step, token], for the last `steps` tokens of each sequence."""
    torch, transformers = libraries()
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    with torch.no_grad():
        logits = [model(torch.tensor([each[:-1]])).logits[0, -steps:] for each in sequences]
    return torch.stack(logits).float().numpy()


def our_logits(model, prompts, steps):
    """The sampled sequences, and the logits that each of their new tokens was drawn from."""
    requests = [
        model.submit(prompt, max_tokens=steps, temperature=2, seed=seed, stop_tokens=[])
        for seed, prompt in enumerate(prompts)
    ]
    logits = []
    for _ in range(steps):
        model.step(1)
        logits.append(model._scheduler.decoder.logits.numpy()[: len(prompts)])
    sequences = [[*each.prompt_tokens, *each.wait().tokens] for each in requests]
    return sequences, np.stack(logits, 1)[..., : model._architecture.vocabulary]
