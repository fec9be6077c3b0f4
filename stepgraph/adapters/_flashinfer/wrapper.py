"""What all the wrappers do: plan a step on attention objects, and run a layer on them."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor

from stepgraph.adapters._flashinfer.arguments import (
    Cache,
    Scores,
    Shape,
    alibi_slopes,
    cache_pages,
    check_choice,
    checked_window,
    is_head_major,
    mask_keywords,
)
from stepgraph.adapters._flashinfer.page_lists import (
    Bucket,
    Rows,
    split_batch,
    whole_batch,
)
from stepgraph.adapters._flashinfer.pool import Held, Limits, Pool, needed_limits
from stepgraph.adapters._numbers import number
from stepgraph.kernels.attention.geometry import MAX_LENGTH
from stepgraph.runtime.arrays.dtypes import FLOAT8
from stepgraph.runtime.queue import active


class Wrapper:
    """An attention object has one mask, but `forward` may ask for any. So each gets its own."""

    _KIND: ClassVar[Any]
    _MAY_OUTGROW = False  # whether an object that needs more workspace allocates its own

    def __init__(
        self,
        kv_layout: str,
        device: torch.device,
        workspace: Tensor | None,
        max_length: int | None = None,
    ) -> None:
        self.device = device
        self._head_major = is_head_major(kv_layout)
        self._max_length = MAX_LENGTH if max_length is None else max_length
        self._fixed: Limits | None = None  # once a graph may point to the objects
        self._shape: Shape = {}
        self._mask: Shape = {}  # of the plan
        self._slopes: Tensor | None = None
        self._use_workspace(workspace)

    def _use_workspace(self, workspace: Tensor | None) -> None:
        self._pool = Pool(self._KIND, self.device, workspace, self._max_length, self._MAY_OUTGROW)
        self._planned: dict[Any, list[Held]] = {}  # for each mask, an object for each bucket
        self._buckets: list[Bucket] | None = None  # None unless the last plan succeeded

    def prewarm_paged_kv_stride_variant(self, variant: str = "independent") -> None:
        """There is nothing to load: the same kernels take keys and values of unequal strides."""
        check_choice(variant, "variant", ("independent",))

    def _is_capturing(self) -> bool:
        if active.recorder is not None:
            return True
        return self.device.type == "cuda" and bool(torch.cuda.is_current_stream_capturing())

    def _plan(
        self,
        shape: Shape,
        scores: Scores,
        rows: Rows,
        fixed: Limits | None = None,
        has_sinks: bool | None = None,
    ) -> None:
        """With `fixed` limits, this and all later plans go to the same objects."""
        mask = mask_keywords(scores)
        if self._fixed is not None and (shape != self._shape or mask != self._mask):
            old = self._shape | self._mask
            changed = ", ".join(name for name, new in (shape | mask).items() if new != old[name])
            raise ValueError(f"in a wrapper for CUDA graphs, a plan cannot change {changed}")
        self._buckets = None
        fixed = self._fixed or fixed
        buckets = split_batch(rows, self.device) if fixed is None else [whole_batch(rows)]
        if self._fixed is None:
            self._planned = {scores.mask: self._objects(shape | mask, buckets, fixed)}
        else:
            for (held,) in self._planned.values():
                buckets[0].plan_on(held.attention)
        self._shape, self._mask, self._fixed, self._has_sinks = shape, mask, fixed, has_sinks
        self._tokens = rows.queries or len(rows.lengths) * shape.get("query_tokens", 0)
        if self._lacks_slopes(scores):
            self._slopes = alibi_slopes(shape["query_heads"], self.device)
        self._scores, self._buckets = scores, buckets

    def _objects(self, shape: Shape, buckets: list[Bucket], fixed: Limits | None) -> list[Held]:
        """One for each bucket, with the step planned on it."""
        found: list[Held] = []
        for bucket in buckets:
            if fixed is None:
                held = self._pool.take(shape, needed_limits(bucket), found)
            else:
                held = self._pool.make(shape, fixed)
            bucket.plan_on(held.attention)
            found.append(held)
        return found

    def _lacks_slopes(self, scores: Scores) -> bool:
        slopes = self._slopes
        return scores.alibi and (slopes is None or slopes.numel() != self._shape["query_heads"])

    def _replace_scores(self, scores: Scores) -> None:
        """Makes `scores` those of every `run` until the next `plan` or `forward`."""
        buckets = self._planned_buckets()
        if (mask := scores.mask) not in self._planned:
            self._check_not_capturing("causal or window_left")
            shape = self._shape | mask_keywords(scores)
            # The caller may have written to its lists since the plan.
            planned = zip(buckets, self._planned[self._scores.mask], strict=True)
            again = [x.as_planned_on(held.attention, shape["page_size"]) for x, held in planned]
            self._planned[mask] = self._objects(shape, again, self._fixed)
        if self._lacks_slopes(scores):
            self._check_not_capturing("pos_encoding_mode")
            self._slopes = alibi_slopes(self._shape["query_heads"], self.device)
        self._scores = scores

    def _check_not_capturing(self, changed: str) -> None:
        if self._is_capturing():
            raise ValueError(
                f"{changed} differs from the plan's, and a capture cannot plan again: give plan() "
                "the same value, or call forward() with it once before the capture"
            )

    def _planned_buckets(self) -> list[Bucket]:
        if self._buckets is None:
            raise RuntimeError("run() and forward() must follow a plan() that succeeded")
        return self._buckets

    def _check_run(self, q: Tensor, window_left: int | None, sinks: Tensor | None) -> None:
        self._planned_buckets()
        scores = self._scores
        if window_left is not None and checked_window(window_left) != scores.window_left:
            raise ValueError(
                f"window_left must be the planned {scores.window_left}, got {window_left}"
            )
        if scores.alibi and scores.causal is False:  # FlashInfer's distances have a sign
            raise ValueError('pos_encoding_mode="ALIBI" needs causal=True')
        if self._has_sinks not in (None, sinks is not None):
            wanted = "given" if self._has_sinks else "None"
            raise ValueError(
                f"sinks must be {wanted} after a plan with has_sinks={self._has_sinks}"
            )
        if q.ndim != 3 or q.shape[0] != self._tokens:
            cause = "batch and q_len_per_req" if scores.causal is None else "qo_indptr"
            raise ValueError(
                f"q must have shape [{self._tokens}, heads, dim] for the plan's {cause}, "
                f"got {tuple(q.shape)}"
            )

    def _run(
        self,
        q: Tensor,
        cache: Cache,
        out: Tensor | None,
        lse: Tensor | None,
        return_lse: bool,
        scales: tuple[Any, Any, Any],
        sinks: Tensor | None = None,
        *,
        soft_cap: float | None = None,
        natural_log: bool = False,
    ) -> Any:
        """Call `_check_run` first. `scales` are those of the queries, the keys and the values."""
        shape, scores, (q_scale, k_scale, v_scale) = self._shape, self._scores, scales
        pages = cache_pages(cache, self._head_major)
        wanted = *q.shape[:2], shape["value_dim"]
        for name, given, size in ("out", out, wanted), ("lse", lse, wanted[:2]):
            if given is not None and given.shape != size:
                raise ValueError(f"{name} must have shape {size}, got {tuple(given.shape)}")
        if out is None:
            out = q.new_empty(wanted)
        if return_lse and lse is None:
            lse = q.new_empty(wanted[:2], dtype=torch.float32)
        scale = shape["head_dim"] ** -0.5 if scores.scale is None else scores.scale
        scale = scale if q_scale is None else scale * number(q_scale, "q_scale")
        out_scale = None
        if shape["kv_dtype"] != FLOAT8:  # FlashInfer applies scales to any cache
            scale = scale if k_scale is None else scale * number(k_scale, "k_scale")
            out_scale, k_scale, v_scale = v_scale, None, None
        options = {
            "scale": scale,
            "sinks": sinks,
            "soft_cap": soft_cap or scores.soft_cap,
            "alibi_slopes": self._slopes if scores.alibi else None,
            "k_scale": k_scale,
            "v_scale": v_scale,
        }
        tensors = [q, out, lse]
        if (draft := shape.get("query_tokens", 1)) > 1:
            tensors = [
                x if x is None else x.unflatten(0, (len(q) // draft, draft)) for x in tensors
            ]
        for held, bucket in zip(self._planned[scores.mask], self._planned_buckets(), strict=True):
            _attend(held.attention, bucket.places, pages, options, *tensors)
        if out_scale is not None and (isinstance(out_scale, Tensor) or out_scale != 1):
            out.mul_(out_scale)
        if lse is not None and not natural_log:
            lse.mul_(math.log2(math.e))
        return (out, lse) if return_lse else out


def _attend(attention: Any, places: Tensor | None, pages: Any, options: Any, *tensors: Any) -> None:
    q, out, lse = tensors
    if places is None:
        attention(q, *pages, out=out, lse=lse, **options)
        return
    parts = [None if whole is None else whole[places] for whole in (out, lse)]
    attention(q[places], *pages, out=parts[0], lse=parts[1], **options)
    out[places] = parts[0]
    if lse is not None:
        lse[places] = parts[1]
