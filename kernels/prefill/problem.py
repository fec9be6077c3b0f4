"""The Problem (problem.cuh) and Config of the forward and backward launches."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.kernels.attention.call import LayerCall, Variant
from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES, SCALED_BY_SLOT, KvLayout
from stepgraph.kernels.attention.mask import key_range, make_mask
from stepgraph.kernels.attention.step import PlanState
from stepgraph.kernels.common.operands import MAX_INT, TensorView
from stepgraph.kernels.prefill.plan import PrefillState
from stepgraph.kernels.prefill.tiling import Tiling
from stepgraph.runtime.arrays.dtypes import DS_MLA, HostArray
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind_first
from stepgraph.runtime.jit.template import Config
from stepgraph.runtime.launch import Cost


@dataclass(frozen=True)
class PrefillCall:
    """One layer's checked arguments, and the step that they belong to."""

    state: PrefillState
    layer: LayerCall
    causal: bool
    paged: bool  # if not, the call makes its whole plan from its shapes

    @property
    def tokens(self) -> int:
        return token_count(self.layer.q)

    @property
    def follows(self) -> PlanState | None:
        """The step's plan that the launches depend on."""
        return self.state.owner or self.state if self.paged else None

    def variant(self, *others: Strided | None, listed: bool = False) -> Variant:
        aligned = self.layer.layout(CHUNK_BYTES, *others) in (KvLayout.CONTIGUOUS, KvLayout.WORDS)
        layout = KvLayout.CONTIGUOUS if aligned else KvLayout.STRIDED  # none is for the classic one
        flags = {"listed": listed, "ranges": self.state.limits.ranges}
        return self.layer.variant(self.state.geometry, layout, **flags)

    def cost(self, query_columns: int, product_columns: int) -> Cost:
        """Of a pass that reads the visible keys and values, moves `query_columns` elements for each
        query, and does `product_columns` multiply-adds for each key that a query sees.
        """
        q, mask = self.layer.q, make_mask(self.state.geometry.window, self.causal)
        rows, ranges, pairs, read = self.state.tiled_rows(), self.state.download_ranges(), 0, []
        for row, span, end in rows:
            positions = np.arange(span.length - span.count, span.length)
            begins, ends = key_range(mask, positions, end)
            if ranges is None:
                read.append((row, span.begin, end))
            else:
                begins, ends = ranges[span.start : span.start + span.count].T
                read += [(row, first, stop) for first, stop in _runs(begins, ends)]
            pairs += int(np.maximum(ends - begins, 0).sum())
        keys = self.state.distinct_keys(read, self.layer.cache.page_size)
        tokens = sum(span.count for _, span, _ in rows)
        queries = tokens * q.shape[-2] * query_columns * q.dtype.itemsize
        flops = 2 * pairs * q.shape[-2] * product_columns
        return Cost(keys * self.layer.cache.token_bytes + queries, flops)

    def problem(self) -> dict[str, Any]:
        """The fields of Problem."""
        q, mask = self.layer.q, make_mask(self.state.geometry.window, self.causal)
        tree = self.layer.options.tree_mask
        return self.layer.params(token_rows, mask) | {
            "plan": self.state.plan,
            "tree_tokens": 0 if tree is None else tree.shape[-1],
            "tokens": self.tokens,
            "row_tokens": q.shape[1] if q.ndim == 4 else MAX_INT,
        }


def _runs(begins: HostArray, ends: HostArray) -> list[list[int]]:
    """The union of some ranges, as ranges that do not touch."""
    size = ends.max() + 1
    seen = np.cumsum(np.bincount(begins, minlength=size) - np.bincount(ends, minlength=size)) > 0
    runs: list[list[int]] = np.flatnonzero(np.diff(seen, prepend=False)).reshape(-1, 2).tolist()
    return runs


def token_count(q: Strided) -> int:
    return math.prod(q.shape[:-2])


def config_of(variant: Variant, tiling: Tiling | None = None) -> Config:
    aligned = variant.layout is KvLayout.CONTIGUOUS
    config = variant.config() | {"kAligned": aligned, "kRanges": variant.ranges}
    if tiling is None:
        return config
    copied = aligned and variant.dtype == variant.kv_dtype
    holds_scales = variant.kv_dtype == DS_MLA or variant.kv_dtype in SCALED_BY_SLOT
    # Consumers of wide values have registers to spare, unlike the others.
    roomy = holds_scales or (variant.ranges and tiling.held < 64 * tiling.consumers)
    return config | {
        "kConsumers": tiling.consumers,
        "kHeld": tiling.held,
        "kStreamed": tiling.streamed,
        "kStages": tiling.stages,
        "kHeldStages": tiling.held_stages,
        "kSharedBytes": tiling.shared_bytes,
        "kProducerRegisters": (40 if copied else 56) + 16 * roomy,
    }


def token_rows(array: Strided | None, *, elements: bool = True) -> Any:
    """[(batch,) token, head, element], or the same without `elements`; see problem.cuh."""
    if array is None:
        return TensorView()
    strides = array.strides if elements else (*array.strides, 0)
    if len(strides) == 3:
        return bind_first(TensorView, array, 0, *strides)
    return bind_first(TensorView, array, strides[0] - array.shape[1] * strides[1], *strides[1:])
