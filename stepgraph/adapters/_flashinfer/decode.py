"""FlashInfer's decode wrappers, on `DecodeAttention`."""

from typing import Any

from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._flashinfer.arguments import (
    Cache,
    Shape,
    checked_dtypes,
    checked_heads,
    checked_scores,
    refuse,
    split_pages,
)
from stepgraph.adapters._flashinfer.page_lists import Names, check_vector, checked_rows, plain_batch
from stepgraph.adapters._flashinfer.paged import PagedWrapper, fill
from stepgraph.adapters._numbers import are_plain, number
from stepgraph.kernels.attention.geometry import MAX_LENGTH

_NAMES = Names("indptr", "indices", "last_page_len")
_HOST_NAMES = _NAMES._replace(indptr="global_override_indptr_cpu")


class BatchDecodeWithPagedKVCacheWrapper(PagedWrapper):
    """`plan` once a step, then `run` once a layer.

    With `use_cuda_graph`, a captured `run` follows later plans, for rows of up to `max_length`
    tokens. `use_tensor_cores` and `backend` choose among FlashInfer's kernels; one serves all here.
    """

    _KIND = sg.DecodeAttention

    def __init__(
        self,
        float_workspace_buffer: Tensor,
        kv_layout: str = "NHD",
        use_cuda_graph: bool = False,
        use_tensor_cores: bool = False,
        paged_kv_indptr_buffer: Tensor | None = None,
        paged_kv_indices_buffer: Tensor | None = None,
        paged_kv_last_page_len_buffer: Tensor | None = None,
        backend: str = "auto",
        jit_args: Any = None,
        jit_kwargs: Any = None,
        *,
        batch_invariant: bool = False,
        max_length: int | None = None,
    ) -> None:
        refuse(jit_args=jit_args, jit_kwargs=jit_kwargs)
        buffers = {
            "paged_kv_indices_buffer": paged_kv_indices_buffer,
            "paged_kv_last_page_len_buffer": paged_kv_last_page_len_buffer,
            "paged_kv_indptr_buffer": paged_kv_indptr_buffer,
        }
        used = buffers if use_cuda_graph else {}
        super().__init__(
            float_workspace_buffer, kv_layout, backend, used, batch_invariant, max_length
        )
        self._use_tensor_cores = bool(use_tensor_cores)
        # If `_replan` may follow the last plan: its arguments other than the lists, and its scores,
        # which a `forward` may have replaced since.
        self._settings: tuple[Any, ...] | None = None
        self._planned_scores = checked_scores("NONE", -1, None, None)

    @property
    def use_tensor_cores(self) -> bool:
        return self._use_tensor_cores

    @property
    def resolved_backend(self) -> str:
        return "stepgraph"

    def plan(
        self,
        indptr: Tensor,
        indices: Tensor,
        last_page_len: Tensor,
        num_qo_heads: int,
        num_kv_heads: int,
        head_dim: int,
        page_size: int,
        pos_encoding_mode: str = "NONE",
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        q_data_type: Any = "float16",
        kv_data_type: Any = None,
        o_data_type: Any = None,
        data_type: Any = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
        non_blocking: bool = True,
        block_tables: Tensor | None = None,
        seq_lens: Tensor | None = None,
        fixed_split_size: int | None = None,
        disable_split_kv: bool = False,
        q_len_per_req: int = 1,
        *,
        window_right: int = 0,
        is_causal: bool | None = None,
        use_token_head_sf: bool = False,
        v_sf_swizzled: bool = False,
        has_sinks: bool | None = None,
    ) -> None:
        """Plans a step. It waits for the GPU only to read `indptr` and the lengths from it."""
        lists = {"indices": indices, "last_page_len": last_page_len, "indptr": indptr}
        settings = (num_qo_heads, num_kv_heads, head_dim, page_size, pos_encoding_mode, window_left,
                    logits_soft_cap, q_data_type, kv_data_type, o_data_type, data_type, sm_scale,
                    block_tables, seq_lens, fixed_split_size, disable_split_kv, q_len_per_req,
                    window_right, is_causal, use_token_head_sf, v_sf_swizzled,
                    has_sinks)  # fmt: skip
        if self._replan(settings, lists, non_blocking=non_blocking):
            return
        refuse(use_token_head_sf=use_token_head_sf, v_sf_swizzled=v_sf_swizzled)
        scores = checked_scores(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        shape = self._checked_shape(
            checked_heads(num_qo_heads, num_kv_heads, page_size),
            head_dim,
            (q_data_type, kv_data_type, o_data_type, data_type),
            fixed_split_size,
            disable_split_kv,
            q_len_per_req,
        )
        two_sided = number(is_causal, "is_causal") == 0 and shape["query_tokens"] > 1
        if two_sided or number(window_right, "window_right"):
            raise ValueError("window_right and is_causal must leave a row's queries causal")
        check_vector(last_page_len, "last_page_len")
        given = indptr, indices, last_page_len
        rows = checked_rows(_NAMES, *given, shape["page_size"], seq_lens, block_tables)
        self._plan_anew(settings, shape, scores, rows, lists, has_sinks, non_blocking=non_blocking)

    begin_forward = plan

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """A new `plan` must follow. Plans have memory of their own, and need no int workspace."""
        self._settings = None
        super().reset_workspace_buffer(float_workspace_buffer, int_workspace_buffer)

    def _plan_anew(self, settings: tuple[Any, ...], *step: Any, **keywords: Any) -> None:
        """`_plan_lists`, which `_replan` may then follow if the step has one block table."""
        self._settings = None
        self._plan_lists(*step, **keywords)
        if len(self._buckets or ()) == 1 and are_plain(settings):
            self._settings, self._planned_scores = settings, self._scores

    def _replan(
        self,
        settings: tuple[Any, ...],
        lists: dict[str, Tensor],
        *,
        non_blocking: bool = True,
        fill_buffers: bool = True,
    ) -> bool:
        """Takes a step that differs from the last only in its lists, and fits its objects.

        Any other step, with its errors, is left to `_plan_anew`.
        """
        if not (are_plain(settings) and settings == self._settings and self._sizes is None):
            return False
        indices, last_page_len, indptr = lists.values()
        bucket = plain_batch(indptr, indices, last_page_len, self._shape["page_size"])
        if bucket is None:
            return False
        try:
            copies = self._checked_copies(lists)
            for (held,) in self._planned.values():
                bucket.plan_on(held.attention)
        except (TypeError, ValueError):
            self._settings = None
            return False
        self._scores, self._buckets = self._planned_scores, [bucket]
        self._tokens = len(bucket.lengths) * self._shape["query_tokens"]
        if fill_buffers:
            fill(copies, non_blocking)
        return True

    def _checked_shape(
        self,
        heads: Shape,
        head_dim: int,
        dtypes: tuple[Any, ...],
        fixed_split_size: int | None,
        disable_split_kv: bool,
        q_len_per_req: int,
    ) -> Shape:
        q_type, kv_type, o_type, both = dtypes  # `data_type` fills in only what is None
        head_dim = number(head_dim, "head_dim")
        partition = split_pages(fixed_split_size) * heads["page_size"] or None
        return {
            **heads,
            **checked_dtypes(q_type or both or "half", kv_type or both, o_type),
            "head_dim": head_dim,
            "value_dim": head_dim,
            "query_tokens": number(q_len_per_req, "q_len_per_req"),
            "partition_tokens": MAX_LENGTH if disable_split_kv else partition,
            "batch_invariant": self._batch_invariant,
        }

    def run(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        *,
        q_scale: float | None = None,
        k_scale: Tensor | float | None = None,
        v_scale: Tensor | float | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        return_lse: bool = False,
        enable_pdl: bool | None = None,
        window_left: int | None = None,
        sinks: Tensor | None = None,
        q_len_per_req: int | None = None,
        skip_softmax_threshold_scale_factor: float | None = None,
        kv_cache_sf: Any = None,
    ) -> Any:
        """Attends for one layer. Returns `out`, or `(out, lse)` with `lse` in base 2."""
        refuse(
            skip_softmax_threshold_scale_factor=skip_softmax_threshold_scale_factor,
            kv_cache_sf=kv_cache_sf,
        )
        self._check_run(q, window_left, sinks)
        if number(q_len_per_req, "q_len_per_req") not in (None, self._shape["query_tokens"]):
            planned = self._shape["query_tokens"]
            raise ValueError(f"q_len_per_req must be the planned {planned}, got {q_len_per_req}")
        scales = q_scale, k_scale, v_scale
        return self._run(q, paged_kv_cache, out, lse, return_lse, scales, sinks)

    def run_return_lse(self, q: Tensor, paged_kv_cache: Cache, **keywords: Any) -> Any:
        return self.run(q, paged_kv_cache, return_lse=True, **keywords)

    def forward(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        """`run`, after its own score options, defaults included, have replaced the plan's."""
        scores = checked_scores(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._replace_scores(scores)
        return self.run(q, paged_kv_cache, q_scale=q_scale, k_scale=k_scale, v_scale=v_scale)

    def forward_return_lse(
        self,
        q: Tensor,
        paged_kv_cache: Cache,
        pos_encoding_mode: str = "NONE",
        q_scale: float | None = None,
        k_scale: float | None = None,
        v_scale: float | None = None,
        window_left: int = -1,
        logits_soft_cap: float | None = None,
        sm_scale: float | None = None,
        rope_scale: float | None = None,
        rope_theta: float | None = None,
    ) -> Any:
        scores = checked_scores(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
        self._replace_scores(scores)
        scales = {"q_scale": q_scale, "k_scale": k_scale, "v_scale": v_scale}
        return self.run_return_lse(q, paged_kv_cache, **scales)


class CUDAGraphBatchDecodeWithPagedKVCacheWrapper(BatchDecodeWithPagedKVCacheWrapper):
    """The decode wrapper with `use_cuda_graph`."""

    def __init__(
        self,
        workspace_buffer: Tensor,
        indptr_buffer: Tensor,
        indices_buffer: Tensor,
        last_page_len_buffer: Tensor,
        kv_layout: str = "NHD",
        use_tensor_cores: bool = False,
        *,
        max_length: int | None = None,
    ) -> None:
        buffers = indptr_buffer, indices_buffer, last_page_len_buffer
        super().__init__(
            workspace_buffer, kv_layout, True, use_tensor_cores, *buffers, max_length=max_length
        )


def fast_decode_plan(
    self: BatchDecodeWithPagedKVCacheWrapper,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    num_qo_heads: int,
    num_kv_heads: int,
    head_dim: int,
    page_size: int,
    pos_encoding_mode: str = "NONE",
    window_left: int = -1,
    logits_soft_cap: float | None = None,
    q_data_type: Any = None,
    kv_data_type: Any = None,
    data_type: Any = None,
    sm_scale: float | None = None,
    rope_scale: float | None = None,
    rope_theta: float | None = None,
    non_blocking: bool = True,
    fixed_split_size: int | None = None,
    disable_split_kv: bool = False,
    q_len_per_req: int = 1,
    global_override_indptr_cpu: Tensor | None = None,
) -> None:
    """`plan` that leaves the CUDA-graph buffers to the caller, and can do without any wait.

    It reads `global_override_indptr_cpu` in place of `indptr`. With pages of one token, it does not
    read `last_page_len` from the GPU.
    """
    lists = {"indices": indices, "last_page_len": last_page_len, "indptr": indptr}
    settings = (num_qo_heads, num_kv_heads, head_dim, page_size, pos_encoding_mode, window_left,
                logits_soft_cap, q_data_type, kv_data_type, data_type, sm_scale, fixed_split_size,
                disable_split_kv, q_len_per_req)  # fmt: skip
    if global_override_indptr_cpu is None and self._replan(settings, lists, fill_buffers=False):
        return
    scores = checked_scores(pos_encoding_mode, window_left, logits_soft_cap, sm_scale)
    shape = self._checked_shape(
        checked_heads(num_qo_heads, num_kv_heads, page_size),
        head_dim,
        (q_data_type, kv_data_type, None, data_type),
        fixed_split_size,
        disable_split_kv,
        q_len_per_req,
    )
    names, size = _NAMES, shape["page_size"]
    check_vector(last_page_len, "last_page_len")
    if global_override_indptr_cpu is not None:
        names, indptr = _HOST_NAMES, global_override_indptr_cpu
    check_vector(indptr, names.indptr, last_page_len.numel() + 1)
    last = last_page_len if size > 1 or last_page_len.is_cpu else None
    rows = checked_rows(names, indptr, indices, last, size)
    self._plan_anew(settings, shape, scores, rows, lists, None, fill_buffers=False)
