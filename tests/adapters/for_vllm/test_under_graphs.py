"""The backend under vLLM's CUDA graphs, beside vLLM's own, and behind its server."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.vllm import host  # noqa: F401

# isort: split
from support.causal_lms import small_model
from support.tensors import seeded, torch  # noqa: F401
from support.vllm import loopback
from support.vllm.engine import OPTIONS, Reply, reference, serve

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

TOKENS, DRAFTS = 64, 3
LIMITS = {
    "dtype": "bfloat16",
    "max_num_seqs": 16,
    "max_num_batched_tokens": 768,
    "max_model_len": 2048,
    "kv_cache_memory_bytes": 256 << 20,
    "gpu_memory_utilization": 0.01,
}
SHAPES = {
    "llama": {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128},
    "gemma3_text": {
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "layer_types": ["sliding_attention", "full_attention"],
    },
    "gpt_oss": {
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
    },
    "deepseek_v3": {
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "head_dim": 64,
        "q_lora_rank": 32,
        "first_k_dense_replace": 2,  # no experts
    },
}
NGRAM = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1}
CASES = {family: (family, {}) for family in SHAPES} | {
    "drafts": ("llama", {"speculative_config": NGRAM | {"prompt_lookup_max": 2}}),
    "fp8": ("llama", {"kv_cache_dtype": "fp8"}),
}
# The engines' greedy tokens part, so each error is a sample's. Over 1,024 tokens, the ratio of two
# such errors has a deviation of 3% or more.
SAMPLING = 1.15


def saved(folder, family):
    """Float32 weights that bfloat16 holds exactly."""
    model = small_model(family, **SHAPES[family], max_position_embeddings=4096).bfloat16()
    model.save_pretrained(folder)
    exact = small_model(family, **SHAPES[family], max_position_embeddings=4096)
    exact.load_state_dict(model.state_dict())  # which leaves out the rotary frequencies
    return exact


def rounds():
    """Prompts in chunks beside decodes. Then many rows that share the longest one's pages."""
    prompts = [torch.randint(2, 96, [n]).tolist() for n in (3, 40, 300, 1500)]
    return [prompts, [prompts[-1] + torch.randint(2, 96, [n]).tolist() for n in range(1, 13)]]


def error(replies, model):
    wanted = [reference(model, x)[range(len(x.tokens)), x.tokens] for x in replies]
    found = torch.tensor([x.logprobs for x in replies])
    return float((torch.stack(wanted) - found).square().mean().sqrt())


@pytest.mark.parametrize(("family", "options"), CASES.values(), ids=CASES)
def test_log_probabilities_are_as_near_to_float32_as_flash_attentions(
    tmp_path, record_property, family, options
):
    prompts, model = rounds(), saved(tmp_path / "CUSTOM", family)

    def run(backend):
        chosen = LIMITS | options | {"attention_backend": backend}
        return serve(tmp_path / backend, prompts, TOKENS, **chosen)

    theirs = "FLASH_ATTN_MLA" if family == "deepseek_v3" else "FLASH_ATTN"
    model.save_pretrained(tmp_path / theirs)
    with ThreadPoolExecutor() as pool:
        ours, peer = pool.map(run, ["CUSTOM", theirs])
    errors = [error(each.replies, model.cuda()) for each in (ours, peer)]
    record_property("errors", errors)
    assert errors[0] <= SAMPLING * errors[1]
    assert ours.plans
    assert not peer.plans
    assert ours.replays >= TOKENS // (1 + DRAFTS)
    assert ours.kernels <= ours.kernels_at_start
    assert ours.replies[-1].cached >= 1488
    if "speculative_config" in options:
        assert any(queries == 1 + DRAFTS for rows in ours.plans for queries, _ in rows)


@contextlib.contextmanager
def serving(folder):
    """Gives the port of `vllm serve`, whose output is in the folder's `log`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = {name: OPTIONS[name] for name in ("attention_backend", "compilation_config")} | LIMITS
    command = [sys.executable, loopback.__file__, "serve", ".", "--skip-tokenizer-init"]
    for name, value in (flags | {"host": "127.0.0.1", "port": port}).items():
        command += [f"--{name}", json.dumps(value) if isinstance(value, dict) else str(value)]
    log, variables = folder / "log", os.environ | {"VLLM_USE_FLASHINFER_SAMPLER": "0"}
    with (
        log.open("w") as file,
        subprocess.Popen(command, cwd=folder, env=variables, stdout=file, stderr=file) as server,
    ):
        try:
            while "Application startup complete" not in log.read_text():
                assert server.poll() is None, log.read_text()[-5000:]
                time.sleep(0.5)
            yield port
        finally:
            server.terminate()


def test_vllm_serve_answers_a_request(tmp_path):
    model, prompt = saved(tmp_path, "llama"), torch.randint(2, 96, [100]).tolist()
    request = {"prompt": prompt, "max_tokens": TOKENS, "temperature": 0, "return_token_ids": True}
    with serving(tmp_path) as port:
        client = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        client.request(
            "POST", "/v1/completions", json.dumps(request), {"Content-Type": "application/json"}
        )
        answer = json.load(client.getresponse())
        client.close()
    assert "backend is stepgraph" in (tmp_path / "log").read_text()
    assert "choices" in answer, answer
    tokens = answer["choices"][0]["token_ids"]
    wanted = reference(model, Reply(prompt, tokens, [], 0))
    assert len(tokens) == TOKENS
    assert (wanted.max(-1).values - wanted[range(TOKENS), tokens]).max() < 0.25  # of about 3
