"""`stepgraph demo`: mixed steps on one recording, while sequences join, grow and finish.

Random numbers stand in for the model: they are what the cache holds, and each step's q, k and v.
"""

import itertools
import math
import statistics
import time
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import typer

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import BFLOAT16, HostArray
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.streams import Event
from stepgraph.tools.cli.options import DeviceOption, choose_device
from stepgraph.tools.measure.random_fill import fill_normal
from stepgraph.tools.measure.reference import TOLERANCES, as_rows, expected_output, worst_error
from stepgraph.tools.shape import Shape

LAYERS = 32
PAGE_SIZE = Shape.page_size
CHECKS = 4


@dataclass(frozen=True)
class Size:
    shape: Shape
    rows: int
    max_length: int
    max_chunk: int  # of a prompt, in one step
    max_new_tokens: int
    steps: int


GPU_SIZE = Size(Shape(32, 8, 128), 16, 2048, max_chunk=128, max_new_tokens=96, steps=256)  # 4.3 GB
CPU_SIZE = Size(Shape(8, 2, 64), 4, 128, max_chunk=8, max_new_tokens=8, steps=16)


class Rows(NamedTuple):
    """The arguments of `update`."""

    lengths: HostArray
    table: HostArray
    starts: HostArray


class Requests:
    """Stands in for a server's scheduler. A sequence keeps its row until it finishes."""

    def __init__(self, size: Size) -> None:
        self.pool = sg.PagePool(size.rows * size.max_length // PAGE_SIZE, PAGE_SIZE)
        self.joined = self.finished = 0
        self._size, self._random = size, np.random.default_rng(0)
        self._final_lengths: dict[int, int] = {}  # by row

    def advance(self) -> Rows:
        """A decode for each running sequence, and for one that joins its prompt's last chunk."""
        size, pool, finals = self._size, self.pool, self._final_lengths
        for row in [row for row, final in finals.items() if pool.length(row) == final]:
            pool.free(row)
            del finals[row]
            self.finished += 1
        counts = np.zeros(size.rows, np.int32)
        for row in finals:
            pool.grow(row)
            counts[row] = 1
        free_row = next((row for row in range(size.rows) if row not in finals), None)
        if free_row is not None and (not finals or self._random.random() < 0.7):
            prompt = int(self._random.integers(PAGE_SIZE, size.max_length - size.max_new_tokens))
            pool.add(free_row, prompt)
            counts[free_row] = min(prompt, int(self._random.integers(2, size.max_chunk)))
            finals[free_row] = prompt + int(self._random.integers(2, size.max_new_tokens))
            self.joined += 1
        lengths, table = pool.tables(row if row in finals else None for row in range(size.rows))
        return Rows(lengths, table, np.cumsum([0, *counts], dtype=np.int32))


class Model:
    """The arrays of all layers, and the recording of their attention."""

    def __init__(self, size: Size, pages: int, device: Device) -> None:
        def array(*shape: int) -> sg.Array:
            return sg.empty((LAYERS, *shape, size.shape.head_dim), BFLOAT16, device)

        self._seeds, kv_heads = itertools.count(), size.shape.kv_heads
        tokens = size.rows + size.max_chunk
        self.k_pages, self.v_pages = (array(pages, PAGE_SIZE, kv_heads) for _ in range(2))
        self.q, self.out = (array(tokens, size.shape.query_heads) for _ in range(2))
        self.k, self.v = (array(tokens, kv_heads) for _ in range(2))
        self.randomise(self.k_pages, self.v_pages)
        shape = {name: x for name, x in size.shape.keywords().items() if name != "query_tokens"}
        self.attention = sg.Attention(
            **shape,
            max_batch=size.rows,
            max_length=size.max_length,
            max_tokens=tokens,
            device=device,
        )
        with sg.record(device) as self.graph:
            for i in range(LAYERS):
                cache = self.k_pages[i], self.v_pages[i]
                self.attention(self.q[i], *cache, out=self.out[i], new_k=self.k[i], new_v=self.v[i])

    def randomise(self, *arrays: sg.Array) -> None:
        for array in arrays:
            fill_normal(array, next(self._seeds))

    def error(self, step: Rows) -> float:
        """Of the last step against dense attention, with its new tokens as given and as stored."""
        count = step.starts[-1]
        rows = as_rows(step.table, step.lengths, step.starts, np.arange(count))
        q, k, v = (each[:, :count, None] for each in (self.q, self.k, self.v))
        operands = q, self.k_pages, self.v_pages, *rows
        expected = expected_output(*operands, new_k=k, new_v=v), expected_output(*operands)
        return max(worst_error(self.out[:, :count].numpy(), each) for each in expected)


@dataclass
class Step:
    rows: int
    queries: int
    tokens: int
    host_us: float
    span: tuple[Event, Event] | None  # on a GPU

    @property
    def device_us(self) -> float:
        return self.span[1].microseconds_since(self.span[0]) if self.span else self.host_us


def _run_step(model: Model, rows: Rows, device: Device) -> Step:
    span = (Event(device, timing=True), Event(device, timing=True)) if device.is_gpu else None
    if span:
        span[0].record(NATIVE.current_stream(device))
    start = time.perf_counter()
    model.attention.update(*rows)
    model.graph.replay()
    host_us = 1e6 * (time.perf_counter() - start)
    if span:
        span[1].record(NATIVE.current_stream(device))
    sizes = np.count_nonzero(rows.lengths), rows.starts[-1], rows.lengths.sum()
    live, queries, tokens = map(int, sizes)
    return Step(live, queries, tokens, host_us, span)


def _print_figures(steps: list[Step], size: Size, device: Device) -> None:
    rows, times = [step.rows for step in steps], [step.device_us for step in steps]
    token_bytes = LAYERS * 2 * size.shape.kv_heads * size.shape.head_dim * BFLOAT16.itemsize
    read = token_bytes * sum(step.tokens for step in steps)
    host_us = statistics.median(step.host_us for step in steps)
    host_work = "update and replay" if device.is_gpu else "the same: the CPU device works at once"
    print(f"Batch      {min(rows)} to {max(rows)} rows, {read / len(steps) / 1e6:,.1f} MB a step")
    mixed = [step.queries for step in steps if step.queries > step.rows]
    print(f"Mixed      {len(mixed)} steps had a prompt's chunk, and up to {max(mixed)} queries")
    print(f"Step time  {statistics.median(times):,.0f} us (median)")
    print(f"Host time  {host_us:,.1f} us a step ({host_work})")
    print(f"Bandwidth  {read / sum(times) / 1e3:,.1f} GB/s of keys and values")


def demo(
    device: DeviceOption = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Default: 256, or 16 on a CPU.")] = None,
) -> None:
    """Run 32 layers of decodes and prompts on one recording, check it, and time it."""
    place = choose_device(device)
    size = GPU_SIZE if place.is_gpu else CPU_SIZE
    count, requests = steps or size.steps, Requests(size)
    print(f"Device     {place.properties.name}{'' if place.is_gpu else ', at a small size'}")
    print(f"Model      {LAYERS} layers, {size.shape} tokens", flush=True)
    model = Model(size, requests.pool.pages, place)

    checked = {math.ceil(count * (n + 1) / CHECKS) - 1 for n in range(CHECKS)}
    done, error = [], 0.0
    for step in range(count):
        rows = requests.advance()
        model.randomise(model.q, model.k, model.v)
        if step in checked:
            model.out.fill(math.nan)
        done.append(_run_step(model, rows, place))
        if step in checked:
            error = max(error, model.error(rows))
    model.attention.check()

    sequences = f"{requests.joined} sequences joined and {requests.finished} finished"
    print(f"Loop       {count} steps on one recording; {sequences}")
    right = error <= TOLERANCES[BFLOAT16]
    if right:
        _print_figures(done, size, place)
    verdict = f"{'passed' if right else 'FAILED'}: worst error {error:.2%}"
    print(f"Check      {verdict} against dense attention, in all rows of {len(checked)} steps")
    if not right:
        raise typer.Exit(1)
