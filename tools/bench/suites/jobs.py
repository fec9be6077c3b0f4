"""The jobs benchmark: whole batches of requests through `Model`, beside vLLM."""

import functools
import gc
import random
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import NamedTuple

import stepgraph as sg
from stepgraph.engine.layers.kv_cache import PAGE_SIZE, allocate_kv_cache
from stepgraph.engine.layers.limits import Limits
from stepgraph.engine.loading.architecture import Architecture
from stepgraph.runtime.arrays.dtypes import BFLOAT16
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.tools.bench.peers.jobs import Ask, Job, has_vllm, time_vllm, vllm_loads_plugin
from stepgraph.tools.bench.progress import ProgressBar, progress_bar
from stepgraph.tools.bench.results import Measurement
from stepgraph.tools.bench.suites.model import no_text
from stepgraph.tools.bench.suites.models import CONFIGS, MODELS, random_weights
from stepgraph.tools.measure.memory import used_bytes


class JobShape(NamedTuple):
    """Sizes are drawn evenly between their two bounds."""

    prompts: int
    prompt_tokens: tuple[int, int]
    reply_tokens: tuple[int, int]
    samples: int = 1  # of each prompt
    temperature: float = 0


JOBS = {
    "one": JobShape(1, (512, 512), (256, 256)),
    "eight": JobShape(8, (512, 512), (256, 256)),
    "batch": JobShape(256, (100, 1024), (100, 512)),
    "rollouts": JobShape(16, (2048, 2048), (256, 256), samples=8, temperature=1),
    "prompts": JobShape(32, (4096, 4096), (4, 4)),
}
_MAX_LENGTH = 4352
_CPU_SHRINK = 64  # divides the counts of prompts and of tokens
_WARM_UP_REQUESTS, _WARM_UP_TOKENS = 40, 4
_NOISE = 0.03  # of a job's time, which is taken once


def _asks(name: str, vocabulary: int, shrink: int, seed: int) -> list[Ask]:
    """The seed changes the tokens, so that no prompt is cached, and not the sizes."""
    shape, sizes, words = JOBS[name], random.Random(0), random.Random(f"{name}{seed}")
    asks = []
    for _ in range(ceil_div(shape.prompts, shrink)):
        bounds = shape.prompt_tokens, shape.reply_tokens
        prompt, reply = (ceil_div(sizes.randint(*each), shrink) for each in bounds)
        tokens = words.choices(range(vocabulary), k=prompt)
        asks += [Ask(tokens, reply, shape.temperature)] * shape.samples
    return asks


def make_job(name: str, vocabulary: int, shrink: int) -> Job:
    others = _asks(name, vocabulary, shrink, 0)[:_WARM_UP_REQUESTS]
    warm_up = [each._replace(tokens=min(each.tokens, _WARM_UP_TOKENS)) for each in others]
    return Job(warm_up, _asks(name, vocabulary, shrink, 1))


def _cache_pages(jobs: Mapping[str, Job], max_batch: int) -> int:
    """Room for the `max_batch` longest requests of any job, so that neither engine preempts."""
    sizes = (
        [ceil_div(len(x.prompt) + x.tokens, PAGE_SIZE) for x in job.timed] for job in jobs.values()
    )
    return max(sum(sorted(each)[-max_batch:]) for each in sizes) + max_batch


def _run(model: sg.Model, asks: Sequence[Ask]) -> list[list[int]]:
    requests = [
        model.submit(each.prompt, max_tokens=each.tokens, temperature=each.temperature)
        for each in asks
    ]
    return [each.wait().tokens for each in requests]


def _time_ours(
    model: Architecture,
    jobs: Mapping[str, Job],
    limits: Limits,
    pages: int,
    device: Device,
    progress: ProgressBar,
) -> tuple[dict[str, float], int | None]:
    """Each job's seconds, and the GPU's bytes in use beyond the weights and the KV cache."""
    weights = random_weights(model, device)
    cache, seconds = allocate_kv_cache(model, pages, limits.max_batch, BFLOAT16, device), {}
    device.synchronize()
    with sg.Model(weights, no_text(), cache, limits) as loaded:
        for name, job in jobs.items():
            progress.announce(name)
            seconds[name] = job.seconds(functools.partial(_run, loaded))
        used = used_bytes(device).get("GPU")
    return seconds, used and used - weights.matrix_bytes - cache.nbytes


def _timed(label: str, seconds: float, *, peer: bool = False) -> Measurement:
    value, noise = round(1e3 * seconds, 2), round(1e3 * _NOISE * seconds, 2)
    return Measurement(label, value, "ms", noise, peer=peer)


def _share(label: str, ratio: float) -> Measurement:
    return Measurement(f"{label} over vLLM's", 100 * ratio, "%", _NOISE * 100 * ratio)


def _compare(
    name: str,
    jobs: Mapping[str, Job],
    limits: Limits,
    pages: int,
    ours: Mapping[str, float],
    backend: bool,
) -> Iterator[Measurement]:
    model = MODELS[name]
    page_bytes = 2 * model.kv_width * len(model.windows) * PAGE_SIZE * BFLOAT16.itemsize
    # vLLM will not start without room for one request of `max_length`, and keeps a page aside.
    pages = max(pages, ceil_div(limits.max_length, PAGE_SIZE)) + 1
    given = CONFIGS[name], jobs, limits.max_batch, limits.max_length, pages * page_bytes
    theirs = time_vllm(*given)
    for job, seconds in theirs.items():
        yield _timed(f"{name} {job}: vLLM", seconds, peer=True)
        yield _share(f"{name} {job}: stepgraph's time", ours[job] / seconds)
    if backend:
        for job, seconds in time_vllm(*given, attention_backend="CUSTOM").items():
            yield _timed(f"{name} {job}: vLLM on our backend", seconds)
            yield _share(f"{name} {job}: the backend's time", seconds / theirs[job])


def run_jobs(
    models: Sequence[str],
    names: Sequence[str],
    device: Device,
    *,
    max_batch: int,
    cache_tokens: int | None,
    batch_invariant: bool,
    peers: bool,
    backend: bool,
) -> Generator[Measurement, None, None]:
    shrink = 1 if device.is_gpu else _CPU_SHRINK
    limits = Limits(max_batch, _MAX_LENGTH // shrink, batch_invariant)
    if cache_tokens is not None and cache_tokens < limits.max_length:
        raise ValueError(f"--cache-tokens must be at least {limits.max_length}, got {cache_tokens}")
    if backend and not vllm_loads_plugin():
        raise ValueError(
            "--backend needs vLLM to load our plugin: install stepgraph with pip, "
            "and list it in VLLM_PLUGINS if that is set"
        )
    compared = peers and device.is_gpu and has_vllm()
    if backend and not compared:
        raise ValueError("--backend needs a GPU and vLLM, and cannot go with --no-peers")
    if peers and not compared:
        print("vLLM is left out: it needs a GPU, and to be installed.")
    engine = "stepgraph, batch-invariant" if batch_invariant else "stepgraph"
    with progress_bar(len(models)) as progress:
        for name in models:
            progress.announce(f"{name}: loading")
            jobs = {job: make_job(job, MODELS[name].vocab_size, shrink) for job in names}
            pages = ceil_div(cache_tokens or 0, PAGE_SIZE) or _cache_pages(jobs, max_batch)
            seconds, extra = _time_ours(MODELS[name], jobs, limits, pages, device, progress)
            yield from (_timed(f"{name} {job}: {engine}", each) for job, each in seconds.items())
            if extra is not None:
                label = f"{name}: GPU memory beyond the weights and cache, CUDA's context included"
                yield Measurement(label, extra / 1e6, "MB", 10)
            gc.collect()  # of the weights and the cache, before the next engine starts
            sg.synchronize(device)
            if compared:
                progress.announce(f"{name}: vLLM, which takes minutes to start")
                yield from _compare(name, jobs, limits, pages, seconds, backend)
            progress.advance()
