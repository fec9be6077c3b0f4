"""The host time of the FlashInfer adapter's `plan`, beside FlashInfer's own."""

import importlib
import importlib.util
import itertools
from collections.abc import Iterator
from typing import Any

from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.peers.decode import Tensors
from stepgraph.tools.bench.results import Measurement
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.problem import Problem
from stepgraph.tools.measure.timing import Timing, time_host

_LIBRARIES = {"stepgraph": "stepgraph.adapters.flashinfer", "FlashInfer": "flashinfer"}


def _time_plan(library: Any, data: Tensors, *, graphs: bool) -> Timing:
    """The offsets are on the host and the pages on the device, as vLLM gives them."""
    case, device = data.case, data.q.device
    lists = *data.page_lists(), data.last_page_lengths()
    buffers = [each.to(device, copy=True) for each in lists] if graphs else []
    wrapper = library.BatchDecodeWithPagedKVCacheWrapper(
        data.workspace(), "NHD", graphs, True, *buffers, backend="fa2"
    )
    sizes = case.query_heads, case.kv_heads, case.head_dim, case.page_size

    def plan(_: None) -> None:
        wrapper.plan(*lists, *sizes, q_data_type=data.q.dtype)

    plan(None)
    wrapper.run(data.q, data.caches[0])
    return time_host(plan, itertools.repeat(None), data.problem.device)


def flashinfer_plan_time(device: Device) -> Iterator[Measurement]:
    if not (device.is_gpu and all(map(importlib.util.find_spec, ("torch", "flashinfer")))):
        print("FlashInfer's plan is left out: it needs a GPU, PyTorch and FlashInfer.")
        return
    for rows in 8, 64, 256:
        data = Tensors(Problem(Case("plan", ((rows, 2048),)), device, layers=1))
        for graphs, (name, module) in itertools.product((True, False), _LIBRARIES.items()):
            timing = _time_plan(importlib.import_module(module), data, graphs=graphs)
            mode = ", for CUDA graphs" if graphs else ""
            label = f"decode wrapper's plan, {rows} rows{mode}: {name}"
            yield Measurement.timed(label, timing, peer=name != "stepgraph")
