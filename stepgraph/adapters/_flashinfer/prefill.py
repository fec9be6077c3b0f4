"""FlashInfer's paged prefill wrapper, on `Attention`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._flashinfer.arguments import (
    Cache,
    check_choice,
    checked_dtypes,
    checked_heads,
    checked_scores,
    refuse,
    split_pages,
)
from stepgraph.adapters._flashinfer.page_lists import (
    Names,
    Rows,
    check_vector,
    checked_rows,
    read_vector,
    with_queries,
)
from stepgraph.adapters._flashinfer.paged import PagedWrapper
from stepgraph.adapters._flashinfer.pool import Limits
from stepgraph.adapters._numbers import number
from stepgraph.graphs.attention.page_lists import largest
from stepgraph.runtime.scalars import checked_integer

_NAMES = Names("paged_kv_indptr", "paged_kv_indices", "paged_kv_last_page_len")


def _check_restated(rows: Rows, seq_lens_q: Any, most_queries: Any, most_keys: Any) -> None:
    """These say again what the lists say, for the sake of cuDNN."""
    if rows.query_starts is None or (seq_lens_q is most_queries is most_keys is None):
        return
    counts = np.diff(rows.query_starts)
    stated = counts if seq_lens_q is None else read_vector(seq_lens_q, "seq_lens_q", len(counts))
    if (stated != counts).any():
        raise ValueError("seq_lens_q must equal the differences of qo_indptr")
    for name, bound, found in (
        ("max_token_per_sequence", most_queries, largest(counts)),
        ("max_sequence_kv", most_keys, rows.longest),
    ):
        if bound is not None and number(bound, name) < found:
            raise ValueError(f"{name} must be at least the longest row's {found}, got {bound}")


class BatchPrefillWithPagedKVCacheWrapper(PagedWrapper):
    """`plan` once a step, then `run` once a layer, for rows of any number of queries.

    With `use_cuda_graph`, a captured `run` follows later plans, for rows of up to `max_length`
    tokens, and for as many queries as `max_total_num_rows` or else the first plan has.
    """

    _KIND = sg.Attention
    _custom_mask_buf = None  # SGLang reads it

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        qo_indptr_buf: Tensor | None = None,
        paged_kv_indptr_buf: Tensor | None = None,
        paged_kv_indices_buf: Tensor | None = None,
        paged_kv_last_page_len_buf: Tensor | None = None,
        custom_mask_buf: Tensor | None = None,
        mask_indptr_buf: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        variant_owns_mask: bool = False,
        max_total_num_rows: int | None = None,
        *,
        batch_invariant: bool = False,
        max_length: int | None = None,
    ) -> None:
        refuse(custom_mask_buf=custom_mask_buf, mask_indptr_buf=mask_indptr_buf)
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs, variant_owns_mask=variant_owns_mask)
        buffers = {
            "paged_kv_indices_buf": paged_kv_indices_buf,
            "paged_kv_indptr_buf": paged_kv_indptr_buf,
            "paged_kv_last_page_len_buf": paged_kv_last_page_len_buf,
            "qo_indptr_buf": qo_indptr_buf,
        }
        used = buffers if use_cuda_graph else {}
        super().__init__(
            float_workspace_buffer, kv_layout, backend, used, batch_invariant, max_length
        )
        self._max_tokens = number(max_total_num_rows, "max_total_num_rows")
        if self._max_tokens is not None:
            checked_integer(self._max_tokens, "max_total_num_rows", least=0)
            if not use_cuda_graph:
                raise ValueError("max_total_num_rows needs use_cuda_graph")

    @property
    def _causal(self) -> bool | None:
        """vLLM reads it."""
        return self._scores.causal

    def plan(
        self,
        qo_indptr: Tensor,
        paged_kv_indptr: Tensor,
        paged_kv_indices: Tensor,
        paged_kv_last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim_qk: int,
        page_size: int,
        head_dim_vo: int | None = None,
        custom_mask: Tensor | None = None,
        packed_custom_mask: Tensor | None = None,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        sm_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
        o_data_type: Any = None,
        non_blocking: bool = True,
        prefix_len_ptr: Tensor | None = None,
        token_pos_in_items_ptr: Tensor | None = None,
        token_pos_in_items_len: int = 0,
        max_item_len_ptr: Tensor | None = None,
        seq_lens: Tensor | None = None,
        seq_lens_q: Tensor | None = None,
        block_tables: Tensor | None = None,
        max_token_per_sequence: int | None = None,
        max_sequence_kv: int | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        uniform_q_len: int | None = None,
        use_token_head_sf: bool = False,
        *,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Plans a step. It waits for the GPU only to read the offsets and the lengths from it."""
        refuse(
            custom_mask=custom_mask,
            packed_custom_mask=packed_custom_mask,
            prefix_len_ptr=prefix_len_ptr,
            token_pos_in_items_ptr=token_pos_in_items_ptr,
            token_pos_in_items_len=token_pos_in_items_len or None,
            max_item_len_ptr=max_item_len_ptr,
            use_token_head_sf=use_token_head_sf,
            v_sf_swizzled=v_sf_swizzled,
        )
        causal = bool(number(causal, "causal"))
        scores = checked_scores(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal)
        head_dim = number(head_dim_qk, "head_dim_qk")
        # Both options ask for bits that do not depend on the batch. Whole rows give that.
        whole_rows = bool(disable_split_kv or split_pages(fixed_split_size))
        shape = {
            **checked_heads(num_qo_heads, num_kv_heads, page_size),
            **checked_dtypes(q_data_type, kv_data_type, o_data_type),
            "head_dim": head_dim,
            "value_dim": head_dim if head_dim_vo is None else number(head_dim_vo, "head_dim_vo"),
            "batch_invariant": self._batch_invariant or whole_rows,
        }
        check_vector(paged_kv_last_page_len, _NAMES.last_page_len)
        given = paged_kv_indptr, paged_kv_indices, paged_kv_last_page_len
        rows = checked_rows(_NAMES, *given, shape["page_size"], seq_lens, block_tables)
        rows = with_queries(rows, qo_indptr)
        _check_restated(rows, seq_lens_q, max_token_per_sequence, max_sequence_kv)
        most = self._max_tokens if self._fixed is None else self._fixed.max_tokens
        if most is not None and rows.queries > most:
            raise ValueError(
                f"with use_cuda_graph, qo_indptr must end within the {most} queries of "
                f"max_total_num_rows or else of the first plan, got {rows.queries}"
            )
        lists = {
            _NAMES.indices: paged_kv_indices,
            _NAMES.indptr: paged_kv_indptr,
            _NAMES.last_page_len: paged_kv_last_page_len,
            "qo_indptr": qo_indptr,
        }
        self._plan_lists(shape, scores, rows, lists, has_sinks, non_blocking=non_blocking)

    begin_forward = plan

    def _graph_limits(self, rows: Rows) -> Limits:
        limits = super()._graph_limits(rows)
        return limits._replace(max_tokens=self._max_tokens or limits.max_tokens)

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        *,
        q_scale: Tensor | float | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        lse_base: str = "log2",
        lse_layout: str = "NH",
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        kv_cache_sf: Any = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        use_fp16_softmax: bool | None = None,
        uses_spcompress: bool | None = None,
    ) -> Any:
        """Attends for one layer. Returns `out`, or `(out, lse)`."""
        refuse(
            kv_cache_sf=kv_cache_sf,
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            use_fp16_softmax=use_fp16_softmax,
            uses_spcompress=uses_spcompress,
        )
        check_choice(lse_base, "lse_base", ("log2", "ln"))
        check_choice(lse_layout, "lse_layout", ("NH", "HN"))
        self._check_run(q, window_left, sinks)
        wanted = q.shape[1::-1] if lse_layout == "HN" else q.shape[:2]
        if lse is None and return_lse:
            lse = q.new_empty(wanted, dtype=torch.float32)
        if lse is not None and lse.shape != wanted:
            raise ValueError(f"lse must have shape {tuple(wanted)}, got {tuple(lse.shape)}")
        by_token = lse.T if lse is not None and lse_layout == "HN" else lse
        scales, natural = (q_scale, k_scale, v_scale), lse_base == "ln"
        out = self._run(q, paged_kv_cache, out, by_token, False, scales, sinks, natural_log=natural)
        return (out, lse) if return_lse else out

    def run_return_lse(self, q: Tensor, paged_kv_cache: Cache, **keywords: Any) -> Any:
        return self.run(q, paged_kv_cache, return_lse=True, **keywords)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`run`, after its own mask and score options, defaults included, replace the plan's."""
        causal = bool(number(causal, "causal"))
        scores = checked_scores(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal)
        self._replace_scores(scores)
        return self.run(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        causal: bool = False,
        pos_encoding_mode: str = "NONE",
        use_fp16_qk_reduction: bool = False,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        causal = bool(number(causal, "causal"))
        scores = checked_scores(pos_encoding_mode, window_left, logits_soft_cap, sm_scale, causal)
        self._replace_scores(scores)
        return self.run_return_lse(q, paged_kv_cache, k_scale=k_scale, v_scale=v_scale)
