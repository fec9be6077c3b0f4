"""Other libraries' decode attention, set up on a problem's own memory. All need PyTorch."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import stepgraph as sg
from stepgraph.tools.measure.cases import Case
from stepgraph.tools.measure.problem import Problem

Call = Callable[[Any], Any]  # enqueues the attention of the layer given, and returns its output

_WORKSPACE_BYTES = 512 << 20
FA3_MODULES = "flash_attn_interface", "fa3_fwd_interface"


class Tensors:
    """A problem as PyTorch sees it. Queries, pages and outputs are views."""

    def __init__(self, problem: Problem) -> None:
        self.torch = importlib.import_module("torch")
        self.problem, self.case = problem, problem.case
        self.q, self.out = self.view(problem.q), self.view(problem.out).unbind()
        self.caches = list(zip(self.view(problem.k_pages), self.view(problem.v_pages), strict=True))
        self.kv_dtype = self.caches[0][0].dtype
        self.table = self.integers(problem.table).to(self.q.device)
        self.lengths = self.integers(problem.lengths).to(self.q.device)
        self.query_starts = self.integers(problem.query_starts)  # on the host
        self.max_queries = max(self.case.query_counts)

    def view(self, array: sg.Array) -> Any:
        # As bytes, because not every PyTorch takes FP8 through DLPack.
        dtype = getattr(self.torch, array.dtype.name)
        return self.torch.from_dlpack(array.view("uint8")).view(dtype)

    def integers(self, values: Any) -> Any:
        return self.torch.from_numpy(np.array(values, np.int32))

    def workspace(self) -> Any:
        return self.torch.zeros(_WORKSPACE_BYTES, dtype=self.torch.uint8, device=self.q.device)

    def page_lists(self, rows: slice = np.s_[:], columns: slice = np.s_[0:]) -> tuple[Any, Any]:
        """The block table as FlashInfer's `indptr`, on the host, and `indices`, on the device."""
        table = self.problem.table[rows, columns]
        counts = np.minimum(self.problem.page_counts[rows] - columns.start, table.shape[1])
        pages = table[np.arange(table.shape[1]) < counts[:, None]]
        return self.integers([0, *counts.cumsum()]), self.integers(pages).to(self.q.device)

    def last_page_lengths(self) -> Any:
        return self.integers((self.problem.lengths - 1) % self.case.page_size + 1)

    @functools.cached_property
    def contiguous(self) -> list[list[Any]]:
        """Each layer's keys and values, copied to [row, token, head, dim]."""
        pages = self.table.long()
        return [[each[pages].flatten(1, 2) for each in cache] for cache in self.caches]


def packed(tensor: Any) -> Any:
    """A view as [tokens, heads, dim]."""
    return tensor.flatten(0, -3)


def window_left(case: Case) -> int:
    return case.window - 1 if case.window else -1


def _flashinfer_fa2(data: Tensors) -> Call:
    case, device = data.case, data.q.device
    starts, pages = data.page_lists()
    last_page = data.last_page_lengths()
    wrapper = importlib.import_module("flashinfer").BatchDecodeWithPagedKVCacheWrapper(
        data.workspace(),
        kv_layout="NHD",
        backend="fa2",
        use_tensor_cores=True,
        use_cuda_graph=True,
        paged_kv_indptr_buffer=starts.to(device),
        paged_kv_indices_buffer=pages.clone(),
        paged_kv_last_page_len_buffer=last_page.to(device),
    )
    sizes = case.query_heads, case.kv_heads, case.head_dim, case.page_size
    dtypes = {"q_data_type": data.q.dtype, "kv_data_type": data.kv_dtype}
    wrapper.plan(starts, pages, last_page, *sizes, window_left=window_left(case), **dtypes)
    return lambda layer: wrapper.run(data.q, data.caches[layer], out=data.out[layer])


def _flashinfer_balanced(data: Tensors) -> Call:
    case = data.case
    flashinfer = importlib.import_module("flashinfer")
    wrapper = flashinfer.BatchAttention(kv_layout="NHD", device=str(data.q.device))
    rows = data.query_starts, *data.page_lists(), data.lengths.cpu()
    sizes = case.query_heads, case.kv_heads, case.head_dim, case.head_dim, case.page_size
    dtypes = {"q_data_type": data.q.dtype, "kv_data_type": data.kv_dtype}
    wrapper.plan(*rows, *sizes, causal=data.max_queries > 1, **dtypes)
    return lambda layer: wrapper.run(data.q, data.caches[layer], out=data.out[layer])[0]


def _flashinfer_xqa(data: Tensors) -> Call:
    case = data.case
    attend = functools.partial(
        importlib.import_module("flashinfer.decode").xqa_batch_decode_with_kv_cache,
        workspace_buffer=data.workspace(),
        block_tables=data.table,
        seq_lens=data.lengths,
        max_seq_len=case.longest,
        bmm1_scale=case.head_dim**-0.5,
        window_left=window_left(case),
    )
    return lambda layer: attend(data.q, data.caches[layer], out=data.out[layer])


def _vllm_fa3(data: Tensors) -> Call:
    """Its queries must have the cache's type. Rounding them to FP8 is not timed."""
    fa3, case = importlib.import_module("vllm.vllm_flash_attn"), data.case
    q, starts = packed(data.q).to(data.kv_dtype), data.query_starts.to(data.q.device)
    # A latent head goes in two parts: the columns that are also its values, and the rest.
    q_v, q = q[..., : case.latent or 0], q[..., case.latent or 0 :]
    caches = [(keys[..., case.latent or 0 :], values) for keys, values in data.caches]
    limits = {"max_seqlen_q": data.max_queries, "max_seqlen_k": case.longest}
    mask = {"causal": True, "window_size": (window_left(case), 0 if case.window else -1)}
    keywords = {"cu_seqlens_q": starts, **limits, **mask}
    keywords["scheduler_metadata"] = fa3.get_scheduler_metadata(
        batch_size=case.batch,
        num_heads_q=case.query_heads,
        num_heads_kv=case.kv_heads,
        headdim=q.shape[-1],
        headdim_v=case.value_dim,
        cache_seqlens=data.lengths,
        qkv_dtype=q.dtype,
        page_size=case.page_size,
        **keywords,
    )
    keywords.update(seqused_k=data.lengths, block_table=data.table, fa_version=3)
    if case.latent:
        keywords.update(q_v=q_v, softmax_scale=case.head_dim**-0.5)
    if q.dtype != data.q.dtype:
        ones = data.torch.ones(case.batch, case.kv_heads, device=q.device)
        keywords.update(q_descale=ones, k_descale=ones, v_descale=ones)

    def attend(layer: int) -> Any:
        fa3.flash_attn_varlen_func(q, *caches[layer], out=packed(data.out[layer]), **keywords)
        return data.out[layer]

    return attend


def import_fa3() -> Any:
    return importlib.import_module(next(filter(importlib.util.find_spec, FA3_MODULES)))


def _flash_attention_3(data: Tensors) -> Call:
    fa3 = import_fa3()
    case, caches, q = data.case, data.contiguous, data.q.unsqueeze(1)
    sizes = case.batch, 1, caches[0][0].shape[1], case.query_heads, case.kv_heads, case.head_dim
    metadata = fa3.get_scheduler_metadata(*sizes, data.lengths, qkv_dtype=q.dtype)
    return lambda layer: fa3.flash_attn_with_kvcache(
        q, *caches[layer], cache_seqlens=data.lengths, scheduler_metadata=metadata
    )


def _cudnn(data: Tensors) -> Call:
    nn, q = importlib.import_module("torch.nn"), data.q.unsqueeze(2)
    backends, length = importlib.import_module("torch.nn.attention"), data.case.longest
    caches = [[each[:, :length].transpose(1, 2) for each in cache] for cache in data.contiguous]

    def attend(layer: int) -> Any:
        with backends.sdpa_kernel(backends.SDPBackend.CUDNN_ATTENTION):
            return nn.functional.scaled_dot_product_attention(q, *caches[layer], enable_gqa=True)

    return attend


def is_plain(case: Case) -> bool:
    return case.window is None and case.kv_dtype in (None, case.dtype)


@dataclass(frozen=True)
class Peer:
    name: str
    build: Callable[[Tensors], Call]
    modules: tuple[str, ...]  # it needs any one of these
    takes: Callable[[Case], bool] = lambda case: True
    # If it compiles on first use: what of a case makes it compile again.
    variant: Callable[[Case], object] | None = None

    def serves(self, case: Case) -> bool:
        """Peers are run on one query token, 16-bit queries and unchanged scores."""
        options = case.base or case.sinks or case.soft_cap or case.alibi or case.query_tokens > 1
        usual = case.layout == "token-major" and case.dtype != "float32"
        return usual and not options and self.takes(case)


def _geometry(case: Case) -> object:
    sizes = case.query_heads, case.kv_heads, case.head_dim, case.page_size
    return *sizes, case.dtype, case.kv_dtype, case.window


PEERS = {
    peer.name: peer
    for peer in (
        Peer(
            "vllm-fa3",
            _vllm_fa3,
            ("vllm",),
            takes=lambda case: not case.top and (bool(case.latent) or case.head_dim <= 256),
        ),
        Peer("fi-fa2", _flashinfer_fa2, ("flashinfer",), variant=_geometry),
        Peer(
            "fi-balanced",
            _flashinfer_balanced,
            ("flashinfer",),
            takes=lambda case: is_plain(case) and case.head_dim == 128,
            variant=lambda case: case.dtype,
        ),
        Peer("fi-xqa", _flashinfer_xqa, ("flashinfer",), variant=_geometry),
        Peer("fa3", _flash_attention_3, FA3_MODULES, takes=is_plain),
        Peer(
            "cudnn",
            _cudnn,
            ("torch",),
            takes=lambda case: is_plain(case) and len(case.runs) == 1,
        ),
    )
}
