"""Other libraries' attention for any serving step, on a problem's own memory. All need PyTorch."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from stepgraph.tools.bench.peers.decode import (
    PEERS,
    Call,
    Peer,
    Tensors,
    is_plain,
    packed,
    window_left,
)
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.serving import SparseProblem


def _flashinfer_prefill(backend: str, data: Tensors) -> Call:
    case, q = data.case, packed(data.q)
    wrapper = importlib.import_module("flashinfer").BatchPrefillWithPagedKVCacheWrapper(
        data.workspace(), kv_layout="NHD", backend=backend
    )
    rows = data.query_starts, *data.page_lists(), data.last_page_lengths()
    sizes = case.query_heads, case.kv_heads, case.head_dim, case.page_size
    mask = {"causal": data.max_queries > 1, "window_left": window_left(case)}
    wrapper.plan(*rows, *sizes, **mask, q_data_type=q.dtype, kv_data_type=data.kv_dtype)
    outs = [packed(out) for out in data.out]
    return lambda layer: wrapper.run(q, data.caches[layer], out=outs[layer]).view(data.q.shape)


def _flashinfer_cascade(data: Tensors) -> Call:
    """It is told which rows share which pages."""
    case, starts = data.case, data.query_starts
    levels, first = [], 0
    for rows, tokens in case.shared or ():
        columns, first = slice(first, tokens // case.page_size), tokens // case.page_size
        lists = data.page_lists(np.s_[::rows], columns)
        full = data.integers([case.page_size] * (len(lists[0]) - 1))
        levels.append((data.integers([*starts[:-1:rows], starts[-1]]), *lists, full))
    levels.append((starts, *data.page_lists(columns=np.s_[first:]), data.last_page_lengths()))
    flashinfer = importlib.import_module("flashinfer")
    wrapper = flashinfer.MultiLevelCascadeAttentionWrapper(len(levels), data.workspace())
    sizes = case.query_heads, case.kv_heads, case.head_dim, case.page_size
    dtypes = {"q_data_type": data.q.dtype, "kv_data_type": data.kv_dtype}
    wrapper.plan(*map(list, zip(*levels, strict=True)), *sizes, **dtypes)
    return lambda layer: wrapper.run(data.q, data.caches[layer])


def _flashinfer_mla(data: Tensors) -> Call:
    case, device, dtype = data.case, data.q.device, data.q.dtype
    mla = importlib.import_module("flashinfer").mla
    wrapper = mla.BatchMLAPagedAttentionWrapper(data.workspace(), backend="fa3")
    rows = [each.to(device) for each in (data.query_starts, *data.page_lists(), data.lengths)]
    parts = [case.value_dim, case.head_dim - case.value_dim]
    mask = data.max_queries > 1, case.head_dim**-0.5
    wrapper.plan(*rows, case.query_heads, *parts, case.page_size, *mask, dtype, dtype)
    q, caches = data.q.split(parts, -1), [keys[:, :, 0].split(parts, -1) for keys, _ in data.caches]
    return lambda layer: wrapper.run(*q, *caches[layer], out=data.out[layer])


def _flashmla(data: Tensors) -> Call:
    flashmla = importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")
    case, problem, rows = data.case, data.problem, (data.case.batch, data.max_queries)
    keywords: dict[str, Any] = {"causal": True}
    if isinstance(problem, SparseProblem):
        keywords = {"is_fp8_kvcache": True, "indices": data.view(problem.slots).unflatten(0, rows)}
    q = data.q.unflatten(0, rows)
    step = data.table, data.lengths, case.value_dim, flashmla.get_mla_metadata()[0]
    attend = flashmla.flash_mla_with_kvcache
    return lambda layer: attend(q, data.caches[layer][0], *step, **keywords)[0]


def _flashinfer(backend: str, **keywords: Callable[[Case], bool]) -> Peer:
    return Peer(
        f"fi-{backend}",
        functools.partial(_flashinfer_prefill, backend),
        ("flashinfer",),
        variant=lambda case: (case.head_dim, case.kv_dtype, case.window),
        **keywords,
    )


SERVING_PEERS = {
    peer.name: peer
    for peer in (
        PEERS["vllm-fa3"],
        _flashinfer("fa2", takes=lambda case: not case.latent),
        _flashinfer(
            "fa3",
            takes=lambda case: is_plain(case) and not case.latent and max(case.query_counts) > 1,
        ),
        PEERS["fi-balanced"],
        Peer(
            "fi-cascade",
            _flashinfer_cascade,
            ("flashinfer",),
            takes=lambda case: bool(case.shared),
            variant=lambda case: case.head_dim,
        ),
        Peer(
            "flashmla",
            _flashmla,
            ("vllm",),
            takes=lambda case: bool(case.latent) and len({*case.query_counts}) == 1,
        ),
        Peer(
            "fi-mla",
            _flashinfer_mla,
            ("flashinfer",),
            takes=lambda case: bool(case.latent) and not case.top,
            variant=lambda case: case.head_dim,
        ),
    )
}
