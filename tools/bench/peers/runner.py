"""The peers' discovery, compilation ahead of time, and timing by stepgraph's own method.

Run as a module, it makes one call of one peer, which fills that peer's compile cache.
"""

import contextlib
import importlib
import importlib.util
import json
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

from stepgraph.runtime.arrays.dtypes import HostArray
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.peers.decode import PEERS, Call, Peer, Tensors
from stepgraph.tools.bench.peers.serve import SERVING_PEERS
from stepgraph.tools.bench.results import Cell
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.environment import child_environment
from stepgraph.tools.measure.problem import Problem
from stepgraph.tools.measure.reference import worst_error
from stepgraph.tools.measure.timing import pause_after_free, settle, time_replays

# Of the worst head. It is loose, so that a peer which rounds its queries to FP8 still counts.
TOLERANCE = 0.15
_PROCESS_BYTES = 1 << 30  # roughly what a compiling process frees as it ends


def _why_missing(peer: Peer, device: Device) -> str | None:
    if not device.is_gpu:
        return "peers run only on a GPU"
    for modules in peer.modules, ("torch",):
        if not any(map(importlib.util.find_spec, modules)):
            return f"the module {modules[0]} is not installed"
    return None if importlib.import_module("torch").cuda.is_available() else "PyTorch has no CUDA"


def find_peers(
    names: Sequence[str], device: Device, known: Mapping[str, Peer] = PEERS
) -> list[Peer]:
    """The named peers, which must be usable; with no names, all that are."""
    for name in names:
        if name not in known:
            raise ValueError(f"--peer must be one of {', '.join(known)}, got {name!r}")
        if reason := _why_missing(known[name], device):
            raise ValueError(f"--peer {name} cannot run: {reason}")
    wanted = [peer for peer in known.values() if peer.name in (names or known)]
    return [peer for peer in wanted if not _why_missing(peer, device)]


def run_together(commands: Iterable[Sequence[str]], seconds: float) -> list[bool]:
    """Runs commands side by side, and says which of them ended in time. The rest are killed."""
    deadline, processes = time.monotonic() + seconds, []
    silent: Any = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    try:
        for command in commands:
            # In a process group of its own, so that its compilers can be stopped with it.
            child = subprocess.Popen(command, env=child_environment(), process_group=0, **silent)
            processes.append(child)
        for process in processes:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
        return [process.poll() is not None for process in processes]
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def capture(torch: Any, call: Call, layers: int) -> tuple[Any, list[Any]]:
    """A PyTorch graph of a call for each layer, and their outputs."""
    call(0)  # what it loads or tunes on first use cannot be captured
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    # Not torch.cuda.graph, which frees PyTorch's cached memory, here just before the timing.
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            outs = [call(layer) for layer in range(layers)]
        finally:
            graph.capture_end()
    return graph, outs


def _time_call(data: Tensors, call: Call, expected: HostArray) -> Cell:
    torch, problem = data.torch, data.problem
    graph, outs = capture(torch, call, problem.layers)
    settle(graph.replay, problem.device, rest=bool(problem.case.queries))
    for out in outs:
        out.fill_(math.nan)
    timing = time_replays(graph.replay, problem.device, problem.layers)
    if problem.case.queries:
        for own, out in zip(data.out, outs, strict=True):
            own.copy_(out.reshape(own.shape))  # for a peer that cannot write there itself
    result = problem.result() if problem.case.queries else torch.stack(outs).float().cpu().numpy()
    return Cell.checked(timing, worst_error(result, expected), TOLERANCE)


class PeerRunner:
    def __init__(self, peers: Sequence[Peer], device: Device) -> None:
        self.peers, self._device = peers, device
        self._too_slow: set[tuple[Peer, object]] = set()
        if peers:
            self._cuda = importlib.import_module("torch").cuda
            self._cuda.set_device(device.ordinal)

    def compile_ahead(self, cases: Sequence[Case], seconds: float) -> None:
        """FlashInfer takes minutes to compile each variant, so all do so at once, in subprocesses.

        One that fails there fails again in its cell, where the reason shows.
        """
        jobs: dict[tuple[Peer, object], list[str]] = {}
        for peer in self.peers:
            for case in cases:
                if peer.variant and peer.serves(case):
                    arguments = peer.name, self._device.name, json.dumps(asdict(case))
                    command = [sys.executable, "-m", __name__, *arguments]
                    jobs.setdefault((peer, peer.variant(case)), command)
        ended = run_together(jobs.values(), seconds)
        self._too_slow = {job for job, in_time in zip(jobs, ended, strict=True) if not in_time}
        pause_after_free(self._device, len(jobs) * _PROCESS_BYTES)

    def measure(self, problem: Problem) -> dict[str, Cell]:
        peers = [peer for peer in self.peers if peer.serves(problem.case)]
        if not peers:
            return {}
        cells = self._measure(problem, peers)
        held = self._cuda.memory_reserved()
        self._cuda.empty_cache()
        pause_after_free(self._device, held - self._cuda.memory_reserved())
        return cells

    def _measure(self, problem: Problem, peers: Sequence[Peer]) -> dict[str, Cell]:
        expected, data, cells = problem.expected(), None, {}
        for peer in peers:
            if peer.variant and (peer, peer.variant(problem.case)) in self._too_slow:
                cells[peer.name] = Cell.failed("it did not compile within --peer-timeout")
                continue
            try:
                data = data or Tensors(problem)
                cells[peer.name] = _time_call(data, peer.build(data), expected)
            except Exception as error:  # another library may raise anything
                cells[peer.name] = Cell.failed(error)
        return cells


def _call_once(peer: str, device: str, case: str) -> None:
    whole = Case(**json.loads(case))
    small = replace(
        whole, runs=((2, 256),), queries=whole.queries and (64,), shared=whole.shared and ((2, 64),)
    )
    data = Tensors(Problem(small, device, layers=1))
    data.torch.cuda.set_device(data.q.device)
    (SERVING_PEERS if small.queries else PEERS)[peer].build(data)(0)
    data.torch.cuda.synchronize()


if __name__ == "__main__":
    _call_once(*sys.argv[1:])
