"""The soak test: a long run of one recording, checked on the way, and its memory growth."""

import time
from collections.abc import Generator, Iterator

from stepgraph.runtime.arrays.dtypes import BFLOAT16
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.progress import progress_bar
from stepgraph.tools.bench.results import Measurement
from stepgraph.tools.bench.suites.servers import DecodeServer, MixedServer, Server
from stepgraph.tools.measure.memory import growth_megabytes, used_bytes
from stepgraph.tools.measure.reference import TOLERANCES

# Primes, so that neither keeps in step with the other or with the pages.
_STEPS_A_CHANGE, _STEPS_A_SAMPLE = 37, 499
_MIN_SAMPLES = 40  # a short run changes its rows and is sampled at least this often
_WARM_UP_REPLAYS, _PARTS = 20_000, 10
_MIXED_SHARE = 100  # a mixed step has many times the rows and tokens
_MEMORY_BAR_MB = 2  # two bytes for each of a million replays


def _pace(usual: int, replays: int) -> int:
    return min(usual, max(replays // _MIN_SAMPLES, 1))


def _soak(name: str, server: Server, replays: int, device: Device) -> Iterator[Measurement]:
    steps_a_sample = _pace(_STEPS_A_SAMPLE, replays)
    with progress_bar(1 + _PARTS) as progress:
        progress.announce("warm-up")
        server.run(min(replays // 4, _WARM_UP_REPLAYS), steps_a_sample)
        before, start = used_bytes(device), time.perf_counter()
        for part in range(_PARTS):
            progress.advance()
            done, stop = (replays * each // _PARTS for each in (part, part + 1))
            progress.announce(f"{done:,} of {replays:,} replays")
            server.run(stop - done, steps_a_sample)
        server.sample()
    seconds, after = time.perf_counter() - start, used_bytes(device)
    counts = ", ".join(f"{count:,} {what}" for what, count in sorted(server.counts.items()))
    print(f"{name}: {replays:,} replays in {seconds:.1f} s. With the warm-up: {counts}.")
    error, tolerance = 100 * server.worst_error, 100 * TOLERANCES[BFLOAT16]
    yield Measurement(f"{name}: worst error of a sample", error, "%", tolerance / 4, tolerance)
    for where, growth in growth_megabytes(before, after).items():
        label = f"{name}: {where} memory growth over {replays:,} replays"
        yield Measurement(label, growth, "MB", _MEMORY_BAR_MB / 2, _MEMORY_BAR_MB)


def soak(replays: int, device: Device) -> Generator[Measurement, None, None]:
    yield from _soak("soak", DecodeServer(device, _pace(_STEPS_A_CHANGE, replays)), replays, device)
    yield from _soak("mixed soak", MixedServer(device), max(replays // _MIXED_SHARE, 1), device)
