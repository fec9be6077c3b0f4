"""A step's costs besides its attention kernels: host time, planning, memory and start-up.

To add a figure, write a function that yields `Measurement`s and list it in `GROUPS`.
"""

import importlib.util
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import INT32, INT64, DType, HostArray
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.peers.decode import Tensors, packed
from stepgraph.tools.bench.results import Measurement
from stepgraph.tools.bench.suites import adapter, startup
from stepgraph.tools.bench.suites.decode import WIDE_LIMITS, time_plan
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.environment import child_environment
from stepgraph.tools.measure.problem import Problem
from stepgraph.tools.measure.timing import Timing, time_eager, time_host

_CHANGED_ENTRIES = 4  # of 64 rows, this many start a 16-token page in a step
_STARTUP_NOISE = 0.25  # a share of its one sample


def _tables(first: HostArray, dtype: DType, changes: int | None) -> Iterator[HostArray]:
    """Each differs from the last in `changes` entries, or with None in all of them."""
    table, random = first.astype(dtype), np.random.default_rng(0)
    while True:
        where = slice(None) if changes is None else random.integers(table.size, size=changes)
        table.flat[where] = (table.flat[where] + 1) % table.size
        yield table


def host_time(device: Device) -> Iterator[Measurement]:
    """`update` and `replay`. On the CPU device that includes the attention, so it is smaller."""
    layers, rows, columns = (32, 64, 128) if device.is_gpu else (2, 4, 8)
    problem = Problem(Case("step", ((rows, 16 * columns),)), device, layers=1)
    attention, cache = problem.attention(), (problem.k_pages[0], problem.v_pages[0])
    with sg.record(device) as graph:
        for _ in range(layers):
            attention(
                problem.q, *cache, out=problem.out[0], new_k=problem.new_k, new_v=problem.new_v
            )

    def step(arguments: tuple[Any, Any]) -> None:
        attention.update(*arguments)
        graph.replay()

    # The host does the same for any length, and short rows keep the run short.
    lengths = (np.full(rows, 64 + n % 64, INT32) for n in itertools.count())
    timing = time_host(step, zip(lengths, itertools.repeat(None)), device)
    name = f"host: update(lengths) + replay, {layers} layers, {rows} rows"
    yield Measurement.timed(name, timing, 15)
    for dtype, changes in itertools.product((INT32, INT64), (None, _CHANGED_ENTRIES)):
        tables = _tables(problem.table, dtype, changes)
        timing = time_host(step, zip(lengths, tables, strict=True), device)
        table = f"{rows} x {columns} {dtype} table, {changes or 'all'} entries new"
        yield Measurement.timed(f"host: the same with a {table}", timing, 30)
    attention.check()
    yield from _serving_host_time(device)
    yield _bookkeeping(device)


def _bookkeeping(device: Device) -> Measurement:
    """One long row among short ones, of which a sixteenth start a page in each step."""
    rows, short, long = (256, 8192, 131072) if device.is_gpu else (16, 64, 1024)
    ahead = 1024  # more steps than are timed
    pool = sg.PagePool((rows * (short + ahead) + long) // 16, page_size=16)
    for row in range(rows):
        pool.add(row, short - row % 16 if row else long)
    batch = pool.batch(rows)
    batch.assign(range(rows))
    problem = Problem(Case("bookkeeping", ((1, 16),)), device, layers=1)
    with problem.attention(max_batch=rows, max_length=long + ahead) as attention:
        attention(problem.q, problem.k_pages[0], problem.v_pages[0])  # shows it whose stream to use

        def step(_: None) -> None:
            batch.grow()
            attention.update(*batch.tables())

        timing = time_host(step, itertools.repeat(None), device)
        attention.check()
    name = f"host: Batch.grow + tables + update, {rows} rows, one of {long:,} tokens"
    return Measurement.timed(name, timing, 60)


def _mixed_problem(device: Device, layers: int) -> Problem:
    """Decodes and one prompt. The host does the same for any length, so they are short."""
    case = Case("mixed", ((63, 64), (1, 64)), queries=(1, 64))
    return Problem(case if device.is_gpu else case.shrunk(), device, layers=layers)


def _serving_host_time(device: Device) -> Iterator[Measurement]:
    problem = _mixed_problem(device, 32 if device.is_gpu else 2)
    arrays = [sg.asarray(x, device) for x in (problem.lengths, problem.table, problem.query_starts)]
    with problem.serving_attention() as attention:
        graph = problem.record(attention, chained=True, append=True)

        def step(arguments: list[sg.Array]) -> None:
            attention.update(*arguments)
            graph.replay()

        timing = time_host(step, itertools.repeat(arrays), device)
        attention.check()
    sizes = f"{problem.layers} layers, {problem.case.batch} rows"
    yield Measurement.timed(f"host: Attention.update(device arrays) + replay, {sizes}", timing, 20)


def _with_out(attention: Callable[..., Any]) -> Callable[[Any], None]:
    def given(layer: Any) -> None:
        q, k_pages, v_pages, new_k, new_v, out = layer
        attention(q, k_pages, v_pages, out=out, new_k=new_k, new_v=new_v)

    return given


def _eager_decode(torch: Any, device: Device) -> Iterator[Measurement]:
    layers, rows = (32, 64) if device.is_gpu else (2, 4)
    problem = Problem(Case("eager", ((rows, 64),)), device, layers=layers)
    attention, data = problem.attention(), Tensors(problem)
    attention.update(problem.lengths, problem.table)
    new = [torch.from_dlpack(each) for each in (problem.new_k, problem.new_v)]
    step = [
        (data.q.clone(), *cache, new[0].clone(), new[1].clone(), out)
        for cache, out in zip(data.caches, data.out, strict=True)
    ]

    def allocated(layer: Any) -> None:
        q, k_pages, v_pages, new_k, new_v, _ = layer
        attention(q, k_pages, v_pages, new_k=new_k, new_v=new_v)

    for call in _with_out(attention), allocated:
        timing = time_host(call, itertools.cycle(step), device)
        name = f"eager: a call on PyTorch tensors, out {call.__name__}"
        yield Measurement.timed(name, timing, 25)
    attention.check()


def _time_ragged(problem: Problem, attention: sg.Attention | sg.PrefillAttention) -> Timing:
    """Calls in the ragged layout, which also store their tokens in the KV cache."""
    data = Tensors(problem)
    q, new_k, new_v = (packed(data.view(x)) for x in (problem.q, problem.new_k, problem.new_v))
    step = [
        (q.clone(), *cache, new_k.clone(), new_v.clone(), packed(out))
        for cache, out in zip(data.caches, data.out, strict=True)
    ]
    with attention:
        attention.update(problem.lengths, problem.table, problem.query_starts)
        timing = time_host(_with_out(attention), itertools.cycle(step), problem.device)
        attention.check()
    return timing


def _eager_ragged(device: Device) -> Iterator[Measurement]:
    layers, tokens = (32, 64) if device.is_gpu else (2, 16)
    case = Case("eager", ((1, tokens),), query_tokens=tokens)
    problem = Problem(case, device, layers=layers)
    timing = _time_ragged(problem, sg.PrefillAttention(**case.prefill_shape(), device=device))
    name = f"eager: a prefill call of {tokens} tokens on PyTorch tensors, out given"
    yield Measurement.timed(name, timing)
    problem = _mixed_problem(device, layers)
    timing = _time_ragged(problem, problem.serving_attention())
    yield Measurement.timed("eager: an Attention call on PyTorch tensors, out given", timing, 20)


def eager_time(device: Device) -> Iterator[Measurement]:
    """Calls on PyTorch tensors, different ones at each call. Without PyTorch there is none."""
    torch: Any = importlib.util.find_spec("torch") and importlib.import_module("torch")
    if not torch or (device.is_gpu and not torch.cuda.is_available()):
        return
    yield from _eager_decode(torch, device)
    yield from _eager_ragged(device)


def plan_time(device: Device) -> Iterator[Measurement]:
    """The plan kernel for ragged rows. It reads host lengths from pinned memory, over the bus."""
    rows, longest = 256, 8192
    lengths = np.random.default_rng(0).integers(1, longest + 1, rows).astype(INT32)
    shape = Case("plan", ((rows, longest),)).shape(**WIDE_LIMITS)
    with sg.DecodeAttention(device=device, **shape) as attention:
        attention.update(lengths, np.arange(rows * longest // 16, dtype=INT32).reshape(rows, -1))
        on_device, name = sg.asarray(lengths, device), f"plan: {rows} rows"
        timing = time_plan(attention, on_device)
        yield Measurement.timed(f"{name}, device lengths, recorded", timing, 6)
        timing = time_eager(lambda: attention.update(on_device), device)
        yield Measurement.timed(f"{name}, device lengths, launched", timing, 6)
        timing = time_eager(lambda: attention.update(lengths), device)
        yield Measurement.timed(f"{name}, host lengths, launched", timing, 6)
    yield from _search_time(device, rows, longest)


def _search_time(device: Device, rows: int, length: int) -> Iterator[Measurement]:
    """`Attention`'s plan, which looks for shared prefixes."""
    shape: dict[str, Any] = {**Case("plan", ((rows, length),)).prefill_shape(), **WIDE_LIMITS}
    lengths = sg.asarray(np.full(rows, length, INT32), device)
    table = np.arange(rows * length // 16, dtype=INT32).reshape(rows, -1)
    with sg.Attention(device=device, **shape) as attention:
        for label, members, pages in (
            ("nothing", 1, 0),
            ("by eights", 8, 500),
            ("by all", rows, 500),
        ):
            table[:, :pages] = table[::members, :pages].repeat(members, axis=0)
            attention.update(lengths, table)
            name = f"plan: Attention, {rows} rows of {length:,} tokens, shared: {label}"
            yield Measurement.timed(name, time_plan(attention, lengths), 25)


def workspace(device: Device) -> Iterator[Measurement]:
    case = Case("workspace", ((256, 131072),))
    size = sg.workspace_size(device=device, **case.shape())
    yield Measurement("workspace: 256 rows of 128k tokens", size / 1e6, "MB", bar=16)
    size = sg.Attention.workspace_size(device=device, **case.prefill_shape() | {"max_tokens": 8192})
    name = "workspace: Attention, 256 rows of 128k tokens and 8,192 queries"
    yield Measurement(name, size / 1e6, "MB", bar=64)


def _first_result(
    device: Device, kind: str, name: str, bars: dict[str, int]
) -> Iterator[Measurement]:
    command = [sys.executable, "-m", startup.__name__, device.name, kind]
    with tempfile.TemporaryDirectory() as folder:
        # NVRTC also keeps what it has compiled, in the driver's cache.
        variables = child_environment(STEPGRAPH_CACHE=folder, CUDA_CACHE_DISABLE="1")
        for cache, bar in bars.items():
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if done.returncode:
                reason = done.stderr.strip().rpartition("\n")[2]
                raise ChildProcessError(f"start-up ended with status {done.returncode}: {reason}")
            seconds = round(float(done.stdout.split()[-1]), 3)
            label = f"start-up: {name}, {cache} compile cache"
            yield Measurement(label, seconds, "s", round(_STARTUP_NOISE * seconds, 3), bar)


def start_up(device: Device) -> Iterator[Measurement]:
    yield from _first_result(device, "DecodeAttention", "first result", {"empty": 5, "warm": 1})
    yield from _first_result(device, "Attention", "Attention's first result", {"empty": 10})


GROUPS: dict[str, Callable[[Device], Iterator[Measurement]]] = {
    "host": host_time,
    "eager": eager_time,
    "plan": plan_time,
    "flashinfer": adapter.flashinfer_plan_time,
    "workspace": workspace,
    "start-up": start_up,
}
