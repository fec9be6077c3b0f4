"""FlashInfer's `BatchMLAPagedAttentionWrapper`, on `Attention` with latent heads."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._flashinfer.arguments import (
    check_choice,
    checked_dtypes,
    checked_heads,
    checked_scores,
    refuse,
)
from stepgraph.adapters._flashinfer.page_lists import (
    Names,
    Rows,
    check_vector,
    checked_rows,
    with_queries,
)
from stepgraph.adapters._flashinfer.paged import PagedWrapper
from stepgraph.adapters._latent import joined
from stepgraph.adapters._numbers import number
from stepgraph.runtime.arrays.dtypes import FLOAT8

_BACKENDS = "auto", "autotune", "fa2", "fa3", "cutlass", "cutile", "trtllm-gen", "xqa", "cute-dsl"
_LISTS = "kv_indices", "qo_indptr", "kv_indptr", "kv_len_arr"  # the pages first, as buffers are


@dataclass(frozen=True)
class MLAPlanMetadata:
    """A step's rows, as CSR page lists, as a dense block table, or as both."""

    qo_indptr: Tensor | None = None
    kv_indptr: Tensor | None = None
    kv_indices: Tensor | None = None
    kv_len_arr: Tensor | None = None
    cum_seq_lens_q: Tensor | None = None
    block_tables: Tensor | None = None
    seq_lens: Tensor | None = None
    max_q_len: int | None = None

    @classmethod
    def csr(
        cls, qo_indptr: Tensor, kv_indptr: Tensor, kv_indices: Tensor, kv_len_arr: Tensor
    ) -> Self:
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr)

    @classmethod
    def dense(
        cls,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> Self:
        return cls(None, None, None, None, cum_seq_lens_q, block_tables, seq_lens, max_q_len)

    @classmethod
    def dual(
        cls,
        qo_indptr: Tensor,
        kv_indptr: Tensor,
        kv_indices: Tensor,
        kv_len_arr: Tensor,
        *,
        cum_seq_lens_q: Tensor,
        block_tables: Tensor,
        seq_lens: Tensor,
        max_q_len: int | None = None,
    ) -> Self:
        dense = cum_seq_lens_q, block_tables, seq_lens, max_q_len
        return cls(qo_indptr, kv_indptr, kv_indices, kv_len_arr, *dense)


def _checked_rows(given: Any, page_size: int) -> Rows:
    """From the CSR lists if there are any, as FlashInfer's Hopper kernels do."""
    if any(getattr(given, name) is not None for name in _LISTS):
        names = Names("kv_indptr", "kv_indices", "", "kv_len_arr")
        check_vector(given.kv_len_arr, names.lengths)
        lists = given.kv_indptr, given.kv_indices, None
        return with_queries(
            checked_rows(names, *lists, page_size, given.kv_len_arr), given.qo_indptr
        )
    if given.block_tables is None:
        raise TypeError("plan() needs metadata, the four CSR lists, or block_tables")
    check_vector(lengths := given.seq_lens, "seq_lens")
    check_vector(given.cum_seq_lens_q, "cum_seq_lens_q", len(lengths) + 1)
    no_pages = torch.zeros(len(lengths) + 1, dtype=torch.int32)
    lists = no_pages, no_pages[:0], None
    rows = checked_rows(Names("", "", ""), *lists, page_size, lengths, given.block_tables)
    return with_queries(rows, given.cum_seq_lens_q)


def _packed(name: str, whole: Any, width: int, **parts: Any) -> Tensor:
    """From one tensor or a pair under `name`, or else from the older arguments for each part."""
    if whole is not None and any(each is not None for each in parts.values()):
        raise TypeError(f"give either {name} or {' and '.join(parts)}, not both")
    if not isinstance(whole, Tensor):
        names, pair = (" and ".join(parts), parts.values()) if whole is None else (name, whole)
        if len(pair) != 2 or not all(isinstance(each, Tensor) for each in pair):
            raise TypeError(f"give {name}, as a tensor or a pair, or {' and '.join(parts)}")
        latent, rotary = pair
        if latent.shape[-1] != width:
            raise ValueError(f"{names} must split at head_dim_ckv, {width}, got {latent.shape[-1]}")
        whole = joined(latent, rotary, names)
    if whole.ndim != 3:
        raise ValueError(f"{name} must have three axes, got shape {tuple(whole.shape)}")
    packed: Tensor = whole
    return packed


class BatchMLAPagedAttentionWrapper(PagedWrapper):
    """`plan` once a step, then `run` once a layer, for latent heads.

    With `use_cuda_graph`, a captured `run` follows later plans within the first one's limits.
    """

    _KIND = sg.Attention
    _MAY_OUTGROW = True  # 128 heads can need more than FlashInfer's usual 128 MiB

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        use_cuda_graph: bool = False,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        backend: str = "auto",
        fp8q_backend: str = "auto",
        *,
        max_length: int | None = None,
    ) -> None:
        check_choice(backend, "backend", _BACKENDS)
        check_choice(fp8q_backend, "fp8q_backend", ("auto",))
        given = kv_indices, qo_indptr, kv_indptr, kv_len_arr
        buffers = dict(zip(_LISTS, given, strict=True)) if use_cuda_graph else {}
        super().__init__(float_workspace_buffer, "NHD", "auto", buffers, False, max_length)

    def plan(
        self,
        qo_indptr: Tensor | None = None,
        kv_indptr: Tensor | None = None,
        kv_indices: Tensor | None = None,
        kv_len_arr: Tensor | None = None,
        num_heads: Any = None,
        head_dim_ckv: Any = None,
        head_dim_kpe: Any = None,
        page_size: Any = None,
        causal: bool | None = None,
        sm_scale: float | None = None,
        q_data_type: Any = None,
        kv_data_type: Any = None,
        use_profiler: bool = False,
        *,
        metadata: MLAPlanMetadata | None = None,
        cum_seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        max_q_len: int | None = None,
        query_layout: str | None = None,
        kv_cache_layout: str | None = None,
        lse_mode: str = "none",
        output_dtype: Any = None,
        output_scale: str = "none",
        scale_mode: str = "default",
        skip_softmax: bool = False,
        enable_pdl: bool | None = None,
        use_sinks: bool = False,
    ) -> None:
        """Plans a step. Any `run` may follow, whichever layouts and `lse_mode` it announces."""
        refuse(use_profiler=use_profiler, skip_softmax=skip_softmax)
        check_choice(query_layout or "packed", "query_layout", ("packed", "split"))
        check_choice(kv_cache_layout or "packed", "kv_cache_layout", ("packed", "split"))
        check_choice(lse_mode, "lse_mode", ("none", "base2", "basee"))
        check_choice(output_scale, "output_scale", ("none",))
        check_choice(scale_mode, "scale_mode", ("default", "kv-per-tensor"))
        needed = {"num_heads": num_heads, "page_size": page_size, "causal": causal}
        needed |= {"head_dim_ckv": head_dim_ckv, "head_dim_kpe": head_dim_kpe, "sm_scale": sm_scale}
        needed |= {"q_data_type": q_data_type, "kv_data_type": kv_data_type}
        if missing := [name for name, value in needed.items() if value is None]:
            raise TypeError(f"plan() needs {', '.join(missing)}")
        if output_dtype not in (None, q_data_type):
            raise ValueError(f"output_dtype must be q_data_type, {q_data_type}, got {output_dtype}")
        dense = cum_seq_lens_q, block_tables, seq_lens, max_q_len
        flat = qo_indptr, kv_indptr, kv_indices, kv_len_arr, *dense
        if metadata is not None and any(each is not None for each in flat):
            raise ValueError("give either metadata or its lists as arguments, not both")
        given = metadata or MLAPlanMetadata(*flat)
        width = number(head_dim_ckv, "head_dim_ckv")
        shape = {
            **checked_heads(num_heads, 1, page_size),
            **checked_dtypes(q_data_type, kv_data_type, None),
            "head_dim": width + number(head_dim_kpe, "head_dim_kpe"),
            "value_dim": width,
        }
        rows = _checked_rows(given, shape["page_size"])
        if self.is_cuda_graph_enabled and rows.block_table is not None:
            raise ValueError(
                "with use_cuda_graph, plan from CSR lists: a captured run would not see later "
                "writes to block_tables"
            )
        scores = checked_scores("NONE", -1, None, sm_scale, bool(number(causal, "causal")))
        lists = {name: getattr(given, name) for name in _LISTS}
        self._plan_lists(shape, scores, rows, lists, bool(use_sinks))

    def run(
        self,
        q_nope: Tensor | None = None,
        q_pe: Tensor | None = None,
        ckv_cache: Tensor | None = None,
        kpe_cache: Tensor | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        profiler_buffer: Tensor | None = None,
        kv_len: Tensor | None = None,
        page_table: Tensor | None = None,
        return_lse_base_on_e: bool = False,
        o_scale: float | None = None,
        *,
        query: Any = None,
        kv_cache: Any = None,
        ckv_scale: float | None = None,
        ckv_scale_arr: Tensor | None = None,
        kpe_scale: float | None = None,
        q_scale: Tensor | float | None = None,
        sinks: Tensor | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        bmm1_scale: Tensor | float | None = None,
        bmm2_scale: Tensor | float | None = None,
    ) -> Any:
        """Attends for one layer. `query` and `kv_cache` are whole, or `(latent, rotary)` pairs."""
        refuse(profiler_buffer=profiler_buffer, kv_len=kv_len, page_table=page_table)
        refuse(o_scale=o_scale, q_scale=q_scale, bmm1_scale=bmm1_scale, bmm2_scale=bmm2_scale)
        refuse(ckv_scale_arr=ckv_scale_arr)
        refuse(skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor)
        self._planned_buckets()
        width = self._shape["value_dim"]
        q = _packed("query", query, width, q_nope=q_nope, q_pe=q_pe)
        pages = _packed("kv_cache", kv_cache, width, ckv_cache=ckv_cache, kpe_cache=kpe_cache)
        self._check_run(q, None, sinks)
        scale, rotary_scale = number(ckv_scale, "ckv_scale"), number(kpe_scale, "kpe_scale")
        if {scale is None, rotary_scale is None} != {self._shape["kv_dtype"] != FLOAT8}:
            raise ValueError("ckv_scale and kpe_scale are needed for an FP8 cache, and only then")
        if scale and scale != rotary_scale:  # a token has one scale, so the queries take the ratio
            q = torch.cat((q[..., :width], q[..., width:] * (rotary_scale / scale)), -1)
        cache, scales = (pages[:, :, None], pages[:, :, None, :width]), (None, scale, scale)
        return self._run(
            q, cache, out, lse, return_lse, scales, sinks, natural_log=return_lse_base_on_e
        )
