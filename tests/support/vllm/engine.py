"""Runs vLLM's engine on the backend, in a process of its own and on loopback only."""

import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

from support.vllm.host import DEVICE, OLDEST

# isort: split
import torch
from transformers import AutoConfig
from vllm import LLM, ModelRegistry, SamplingParams

import stepgraph as sg
from stepgraph.runtime.launch import Launch
from stepgraph.tools.bench.peers.jobs import LOOPBACK, meet_in_file

# These take seconds, which each fork would spend again.
for module in (
    "model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "v1.worker.gpu.model_runner",
    "v1.worker.gpu_worker",
):
    importlib.import_module(f"vllm.{module}")

IN_PROCESS = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "NUMBA_DISABLE_JIT": "1",
    "TRITON_F32_DEFAULT": "ieee",  # else vLLM's experts round float32 to TF32 on a GPU
}
STEP_TOKENS, MAX_LENGTH = 32, 96
OPTIONS = {
    "attention_backend": "CUSTOM",
    "dtype": "float32",
    "skip_tokenizer_init": True,
    "enable_chunked_prefill": True,
    "enable_prefix_caching": True,
    "block_size": 16,
    "max_num_seqs": 4,
    "max_num_batched_tokens": STEP_TOKENS,
    "max_model_len": MAX_LENGTH,
    "kv_cache_memory_bytes": 8 << 20,
    "gpu_memory_utilization": 0.05,
    # Later releases would run made-up requests, which take long and hide a kernel not warmed up.
    "kernel_config": {} if OLDEST else {"enable_jit_warmup": False},
    "enforce_eager": DEVICE == "cpu",
    "compilation_config": {"mode": 0, "custom_ops": ["none"], "cudagraph_mode": "FULL"},
}


@dataclass
class Reply:
    prompt: list
    tokens: list
    logprobs: list
    cached: int  # tokens of the prompt


@dataclass
class Run:
    """All but `replies` see only an engine of one rank."""

    replies: list = field(default_factory=list)
    plans: list = field(default_factory=list)  # each is its rows' (queries, length)
    kernels_at_start: set = field(default_factory=set)
    kernels: set = field(default_factory=set)
    replays: int = 0  # of CUDA graphs


def _watch(run):
    update, launch, replay = sg.Attention.update, Launch.run, torch.cuda.CUDAGraph.replay

    def watched_update(self, lengths, table, starts):
        run.plans.append(list(zip(starts.diff().tolist(), lengths.tolist(), strict=True)))
        update(self, lengths, table, starts)

    def watched_launch(self, stream):
        run.kernels.add(f"{self.template.name} {self.template.config}")
        launch(self, stream)

    def watched_replay(self):
        run.replays += 1
        replay(self)

    sg.Attention.update, Launch.run = watched_update, watched_launch
    torch.cuda.CUDAGraph.replay = watched_replay


def import_model(folder):
    """vLLM would start another process to inspect a class that it has not imported."""
    (architecture,) = AutoConfig.from_pretrained(folder).architectures
    ModelRegistry.register_model(architecture, ModelRegistry._try_load_model_cls(architecture))


def _start(folder, options):
    meet_in_file(folder)
    import_model(folder)
    return LLM(str(folder), **OPTIONS | options)


def _serve(folder, rounds, tokens, variables, options):
    os.environ.update(LOOPBACK | IN_PROCESS | variables, VLLM_CACHE_ROOT=f"{folder}/cache")
    torch._dynamo.config.disable = True
    _watch(run := Run())
    llm = _start(folder, options)
    run.kernels_at_start, run.kernels, run.plans, run.replays = run.kernels, set(), [], 0
    greedy = SamplingParams(max_tokens=tokens, temperature=0, logprobs=0, detokenize=False)
    try:
        for prompts in rounds:
            requests = [{"prompt_token_ids": prompt} for prompt in prompts]
            for prompt, reply in zip(prompts, llm.generate(requests, greedy), strict=True):
                made = list(reply.outputs[0].token_ids)
                logprobs = [
                    x[t].logprob for x, t in zip(reply.outputs[0].logprobs, made, strict=True)
                ]
                run.replies.append(Reply(prompt, made, logprobs, reply.num_cached_tokens))
    finally:
        llm.llm_engine.engine_core.shutdown()
    return run


def reference(model, reply, cache=None):
    """transformers' log-probabilities at each token of the reply."""
    ids = torch.tensor([reply.prompt + reply.tokens[:-1]], device=model.device)
    with torch.no_grad():
        logits = model(ids, past_key_values=cache).logits
    return logits[0, -len(reply.tokens) :].log_softmax(-1).cpu()


def serve(folder, rounds, tokens, variables=(), **options):
    """Gives each round's prompts to one engine together, for `tokens` greedy tokens each."""
    context = multiprocessing.get_context("fork" if DEVICE == "cpu" else "spawn")
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_serve, folder, rounds, tokens, dict(variables), options).result()
