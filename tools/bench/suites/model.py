"""The model benchmark: a whole decode step beside its bandwidth floor and a PyTorch baseline."""

import functools
import itertools
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import stepgraph as sg
from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.layers.kv_cache import PAGE_SIZE, KvCache, allocate_kv_cache
from stepgraph.engine.layers.limits import MAX_BATCH, Limits
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.engine.text.tokenizer import Text
from stepgraph.kernels.common.operands import MAX_INT
from stepgraph.kernels.model.launch import SAMPLING_PARAMS
from stepgraph.runtime.arrays.dtypes import HostArray
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.tools.bench.peers.decode import Peer
from stepgraph.tools.bench.peers.runner import TOLERANCE, find_peers
from stepgraph.tools.bench.progress import progress_bar
from stepgraph.tools.bench.results import Measurement, WrongResult
from stepgraph.tools.bench.suites.models import MODELS, random_weights
from stepgraph.tools.measure.bandwidth import read_bandwidth
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.memory import used_bytes
from stepgraph.tools.measure.problem import Arena, Problem, cache_bytes
from stepgraph.tools.measure.timing import Timing, pause_after_free, settle, time_replays

if TYPE_CHECKING:
    from stepgraph.tools.bench.peers.model import Baseline

GPU_LOADS, CPU_LOADS = ("1x1024", "8x1024", "32x2048", "1x32768"), ("1x64", "4x64")
_PEERS = "fi-fa2", "fi-xqa"
_SPEED_BARS = {"1b 1x1024": 1.30, "8b 1x1024": 1.15}  # over the baseline, on an H100
_OTHER_SPEED_BAR = 1.08
_MEMORY_ROWS, _MEMORY_BAR_MB = 256, 2500
_LOOPED_STEPS = 4  # in each timed launch


def no_text() -> Text:
    """That of a model with no tokenizer and no stop tokens."""
    with tempfile.TemporaryDirectory() as empty:
        return Text(Path(empty))


def decoder_for(weights: ModelWeights, problem: Problem) -> Decoder:
    """On the problem's cache and lengths, with greedy rows that never end."""
    rows, longest = problem.case.batch, problem.case.longest
    cache = problem.memory.reshape(problem.layers, 2, *problem.k_pages.shape[1:])
    windows = weights.architecture.windows
    decoder = Decoder(
        weights,
        KvCache(tuple(cache), dict.fromkeys(windows, cache.shape[2])),
        Limits(rows, longest),
    )
    sampling = np.zeros(rows, SAMPLING_PARAMS)
    sampling["last_length"], sampling["stop_tokens"] = MAX_INT, -1
    tokens = [row % weights.architecture.vocab_size for row in range(rows)]
    decoder.set_rows(
        tokens, problem.lengths.tolist(), sampling, dict.fromkeys(windows, problem.table), 1
    )
    decoder.stream.synchronize()
    return decoder


def load_case(name: str, load: str) -> Case:
    rows, _, tokens = load.partition("x")
    sizes = [int(each) if each.isdecimal() else 0 for each in (rows, tokens)]
    if not (1 <= sizes[0] <= MAX_BATCH and 1 <= sizes[1] <= 1 << 20):
        raise ValueError(
            f"--load must be up to {MAX_BATCH} rows by up to {1 << 20} tokens, as in 8x1024, "
            f"got {load!r}"
        )
    model = MODELS[name]
    heads = model.query_heads, model.kv_heads, model.head_dim
    return Case(f"{name} {load}", ((sizes[0], sizes[1]),), *heads)


def _prompt_and_memory(name: str, weights: ModelWeights, others: int) -> Iterator[Measurement]:
    """A whole `Model` of many rows. `others` is the GPU memory that is not its own."""
    device, model = weights.device, weights.architecture
    size = 2048 if device.is_gpu else 32
    pages = ceil_div(size, PAGE_SIZE)
    cache = allocate_kv_cache(model, pages, _MEMORY_ROWS, weights.dtype, device)
    with sg.Model(weights, no_text(), cache, Limits(_MEMORY_ROWS, 2 * size)) as loaded:
        rest = [each % model.vocab_size for each in range(1, size)]
        prompts = ([first, *rest] for first in itertools.count())  # so that none is cached
        timing = time_replays(lambda: loaded.submit(next(prompts), max_tokens=1).wait(), device)
        used = used_bytes(device).get("GPU")
    yield Measurement.timed(f"{name}: a prompt of {size} tokens, to its first new token", timing)
    if used is not None:
        extra = (used - others - weights.matrix_bytes - cache.nbytes) / 1e6
        label = f"{name}: GPU memory beyond the weights and cache, CUDA's context included"
        yield Measurement(label, extra, "MB", 10, _MEMORY_BAR_MB)


def _time_ours(weights: ModelWeights, problem: Problem) -> tuple[Timing, HostArray, int]:
    """A looped step with its plan, the first one's logits, and the last one's bytes of weights.

    The lengths stay as they are, as the baseline's do.
    """
    device, decoder = weights.device, decoder_for(weights, problem)
    lengths = decoder.sampler.lengths[: problem.case.batch]
    decoder.graph.replay()
    logits = decoder.sampler.logits.numpy()[:, : weights.architecture.vocab_size]
    loop = decoder.graph.loop(lengths, advance=0)
    run = functools.partial(loop.run, _LOOPED_STEPS, stream=NATIVE.current_stream(device))
    settle(run, device)
    timing = time_replays(run, device, _LOOPED_STEPS)
    if loop.wait() != _LOOPED_STEPS or not lengths.numpy().all():
        raise RuntimeError(f"{problem.case.name}: a row ended early, so the time is not a step's")
    chosen = int(decoder.step(decoder.sizes[-1]).totals.numpy()[:, 0].sum())
    decoder.close()
    return timing, logits, weights.bytes_read(chosen)


def _compare(
    name: str, ours: Timing, logits: HostArray, baseline: "Baseline", peers: Sequence[Peer]
) -> Iterator[Measurement]:
    timings = []
    for peer in peers:
        timing, theirs = baseline.measure(peer)
        error = (np.linalg.norm(logits - theirs, axis=1) / np.linalg.norm(theirs, axis=1)).max()
        if not error <= TOLERANCE:
            raise WrongResult(f"Wrong result: {name}'s logits are {error:.1%} from {peer.name}'s.")
        timings.append(timing)
        yield Measurement.timed(f"{name}: baseline with {peer.name}", timing, peer=True)
    best = min(timings).median
    bar = round(100 / _SPEED_BARS.get(name, _OTHER_SPEED_BAR), 1)
    label = f"{name}: stepgraph's time over the better baseline's"
    yield Measurement(label, 100 * ours.median / best, "%", 100 * ours.noise / best, bar)


def _steps(
    weights: ModelWeights, cases: Sequence[Case], peers: Sequence[Peer]
) -> Iterator[Measurement]:
    device, layers, baseline = weights.device, len(weights.layers), None
    arena = Arena(device)
    arena.take(max(cache_bytes(case, layers) for case in cases))
    model = weights.architecture
    if peers and not (model.scheme or model.blocks.experts):
        from stepgraph.tools.bench.peers.model import Baseline  # which imports PyTorch

        baseline = Baseline(weights)
    for case in cases:
        bandwidth = read_bandwidth(device)
        problem = Problem(case, device, layers, arena)
        device.synchronize()
        ours, logits, read = _time_ours(weights, problem)
        visible = sum(min((each or case.longest) / case.longest, 1) for each in model.windows)
        floor = 1e6 * (read + visible * case.bytes) / bandwidth
        yield Measurement.timed(f"{case.name}: floor", Timing(floor, 0.01 * floor), peer=True)
        yield Measurement.timed(f"{case.name}: stepgraph", ours)
        if baseline is not None:
            baseline.prepare(problem)
            yield from _compare(case.name, ours, logits, baseline, peers)


def run_models(
    cases: Mapping[str, Sequence[Case]], device: Device, *, baseline: bool
) -> Generator[Measurement, None, None]:
    """`cases` has each model's loads, by its name."""
    with progress_bar(2 * len(cases)) as progress:
        # Memory comes first, while the GPU holds nothing of PyTorch's.
        weights: dict[str, ModelWeights] = {}
        for name in cases:
            progress.announce(f"{name}: a prompt")
            others = sum(each.matrix_bytes for each in weights.values())
            weights[name] = random_weights(MODELS[name], device)
            device.synchronize()
            yield from _prompt_and_memory(name, weights[name], others)
            progress.advance()
        peers = [x for x in find_peers([], device) if x.name in _PEERS] if baseline else []
        if baseline and not peers:
            print("The baseline is left out: it needs a GPU, PyTorch and FlashInfer.")
        for name in cases:
            progress.announce(f"{name}: decode steps")
            pause_after_free(device, weights[name].matrix_bytes)
            yield from _steps(weights[name], cases[name], peers)
            progress.advance()
