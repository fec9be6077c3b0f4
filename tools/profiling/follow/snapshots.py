"""Copies of a plan in stream order, with no wait: snapshot.cu logs what changed since the last."""

from pathlib import Path
from typing import Any

import numpy as np

from stepgraph.runtime.arrays.array import Array, asarray
from stepgraph.runtime.arrays.dtypes import INT32, INT64, UINT8, HostArray
from stepgraph.runtime.arrays.strided import Strided, numpy_at
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Launch

_FILE = Path(__file__).with_name("snapshot.cu")
_Arguments, _Change = (read_struct(_FILE, name) for name in ("SnapshotArguments", "Change"))
CHUNK_BYTES = 16
MAX_CHANGES = 1 << 20  # after the first snapshot. A decode step changes some hundreds of chunks
_CHUNK_WORDS, _CHANGE_WORDS = 4, 6
_THREADS, _BLOCKS_PER_SM = 256, 8


def _snapshot_on_host(args: Any) -> None:
    if not args.chunks:
        return
    shape = args.chunks, _CHUNK_WORDS
    memory, shadow = (numpy_at(each, shape, INT32) for each in (args.memory, args.shadow))
    used = numpy_at(args.used, (1,), INT64)
    if args.snapshot == 0:
        shadow[:] = used[:] = 0
        return
    changed = np.unique(np.flatnonzero(memory != shadow) // _CHUNK_WORDS)
    shadow[changed] = memory[changed]
    free = numpy_at(args.log, (args.capacity, _CHANGE_WORDS), INT32)[used.item() :]
    kept = changed[: len(free)]
    free[: len(kept)] = np.column_stack([np.full(len(kept), args.snapshot), kept, memory[kept]])
    used += len(changed)


SNAPSHOT = Template(_FILE, "profiler_snapshot", _Arguments, _snapshot_on_host, pointees=(_Change,))


def marker_launch(device: Device) -> Launch:
    return Launch(SNAPSHOT, device, (1, 1), 1, _Arguments())


class Snapshots:
    """About `count` snapshots of `memory`, which is made of whole, aligned chunks."""

    def __init__(self, memory: Strided, count: int) -> None:
        device, chunks = memory.place, memory.nbytes // CHUNK_BYTES
        capacity = chunks + min(count * chunks, MAX_CHANGES)
        self._log = Array.allocate(device, (capacity, _CHANGE_WORDS), INT32)
        own = Strided.allocate(device, (CHUNK_BYTES + memory.nbytes,), UINT8)
        self._used = Array.of(own.part(0, (1,), INT64))
        arrays = {"memory": memory, "shadow": own.part(CHUNK_BYTES), "used": self._used}
        args = bind(_Arguments, **arrays, log=self._log, capacity=capacity, chunks=chunks)
        blocks = min(ceil_div(chunks, _THREADS), _BLOCKS_PER_SM * device.properties.multiprocessors)
        self.launch = Launch(SNAPSHOT, device, (blocks, 1), _THREADS, args)
        self._changes: HostArray | None = None
        self._applied = 0  # of those

    def number_next(self) -> int:
        """Call before each run of `launch` but the first, which only clears the log."""
        self.launch.arguments.snapshot += 1
        return int(self.launch.arguments.snapshot)

    def at(self, snapshot: int) -> Strided | None:
        """The memory as it was, on the host until the next call, or None if the log was full.

        Every launch must have ended. Taken in order, each change is applied once.
        """
        if self._changes is None:
            used = self._used.numpy().item()
            self._changes = self._log[:used].numpy()
            self._numbers = self._changes[:, 0].copy()
            self._first_lost = self._numbers[-1] if used > len(self._log) else np.inf
            self._copy = np.zeros((self.launch.arguments.chunks, _CHUNK_WORDS), INT32)
        if snapshot >= self._first_lost:
            return None
        stop = int(self._numbers.searchsorted(snapshot, "right"))
        if stop < self._applied:
            self._copy[:], self._applied = 0, 0
        new, self._applied = self._changes[self._applied : stop], stop
        # Of a chunk that changed in several snapshots, the last change holds.
        last = len(new) - 1 - np.unique(new[::-1, 1], return_index=True)[1]
        self._copy[new[last, 1]] = new[last, 2:]
        return asarray(self._copy)
