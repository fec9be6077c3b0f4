"""Whole jobs through vLLM as it ships, in a process of its own that uses only the loopback.

That process reads a JSON file of settings and jobs, and writes each job's seconds beside it.
"""

import importlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from stepgraph.engine.families.known import FAMILIES

LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",  # else it finds its address by opening a socket to the outside
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}
_ENVIRONMENT = LOOPBACK | {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # this and DeepGEMM would be compiled first
    "VLLM_USE_DEEP_GEMM": "0",
}
_ERROR_CHARACTERS = 2000
_PLUGIN = "stepgraph"  # the name of our entry point


class Ask(NamedTuple):
    """One request of a job."""

    prompt: list[int]
    tokens: int
    temperature: float


class Job(NamedTuple):
    warm_up: Sequence[Ask]
    timed: Sequence[Ask]

    def seconds(self, run: Callable[[Sequence[Ask]], Sequence[Sequence[int]]]) -> float:
        """From submission to the last token. `run` returns the replies."""
        run(self.warm_up)
        start = time.perf_counter()
        replies = run(self.timed)
        seconds = time.perf_counter() - start
        if [*map(len, replies)] != [each.tokens for each in self.timed]:
            raise RuntimeError("a reply ended early, so the time is not the job's")
        return seconds


def vllm_has(part: str) -> bool:
    """Without importing it. The other benchmarks' peers may be a `vllm` of only its kernels."""
    folders = getattr(importlib.util.find_spec("vllm"), "submodule_search_locations", None)
    return any(Path(folder, part).exists() for folder in folders or ())


def has_vllm() -> bool:
    return vllm_has("v1/engine")


def vllm_loads_plugin() -> bool:
    allowed = os.environ.get("VLLM_PLUGINS", _PLUGIN).split(",")
    installed = importlib.metadata.entry_points(group="vllm.general_plugins").names
    return _PLUGIN in allowed and _PLUGIN in installed


def meet_in_file(folder: Path) -> None:
    """Makes vLLM's ranks meet there, since their TCP store would listen on every interface."""
    for kind in "uniproc", "multiproc":
        executor: Any = importlib.import_module(f"vllm.v1.executor.{kind}_executor")
        executor.get_distributed_init_method = lambda *_: f"file://{folder}/store"


def _whole_config(config: dict[str, Any], max_length: int) -> dict[str, Any]:
    classes = [FAMILIES[config["model_type"]].stem + "ForCausalLM"]
    return config | {
        "architectures": classes,
        "torch_dtype": "bfloat16",
        "max_position_embeddings": max_length,
    }


def time_vllm(
    config: dict[str, Any],
    jobs: Mapping[str, Job],
    max_batch: int,
    max_length: int,
    cache_bytes: int,
    **others: Any,
) -> dict[str, float]:
    """Each job's seconds, on random weights of vLLM's own. `others` go to its `LLM`."""
    options = {"max_num_seqs": max_batch, "max_model_len": max_length, **others}
    # The cache's size is given, so the share only has to pass its check of the free memory.
    shares = {"kv_cache_memory_bytes": cache_bytes, "gpu_memory_utilization": 0.05}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(_whole_config(config, max_length)))
        (folder / "jobs.json").write_text(json.dumps({"options": options | shares, "jobs": jobs}))
        command, environment = [sys.executable, "-m", __name__, name], os.environ | _ENVIRONMENT
        ran = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        if not (result := folder / "seconds.json").exists():
            raise RuntimeError(f"vLLM failed: {ran.stderr[-_ERROR_CHARACTERS:]}")
        return dict(json.loads(result.read_text()))


def _main(folder: Path) -> None:
    vllm, given = importlib.import_module("vllm"), json.loads((folder / "jobs.json").read_text())
    meet_in_file(folder)
    quiet = {"skip_tokenizer_init": True, "disable_log_stats": True}
    engine = vllm.LLM(model=str(folder), load_format="dummy", **quiet, **given["options"])

    def run(asks: Sequence[Ask]) -> list[Sequence[int]]:
        endless = {"ignore_eos": True, "detokenize": False}
        params = [
            vllm.SamplingParams(max_tokens=each.tokens, temperature=each.temperature, **endless)
            for each in asks
        ]
        prompts = [{"prompt_token_ids": each.prompt} for each in asks]
        return [x.outputs[0].token_ids for x in engine.generate(prompts, params, use_tqdm=False)]

    seconds = {
        name: Job(*([Ask(*each) for each in asks] for asks in job)).seconds(run)
        for name, job in given["jobs"].items()
    }
    (folder / "seconds.json").write_text(json.dumps(seconds))


if __name__ == "__main__":
    _main(Path(sys.argv[1]))
