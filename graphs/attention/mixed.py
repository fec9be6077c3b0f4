"""`Attention`: one call for a step of decodes, drafts and prompts in any order."""

from dataclasses import replace
from typing import Any

from stepgraph.graphs.attention.prefill import PrefillAttention
from stepgraph.graphs.attention.step import (
    check_ranges_fit,
    checked_key_ranges,
    checked_ragged_step,
)
from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.common.user_score import Score
from stepgraph.kernels.mixed.plan import MixedLimits, ServingState, mixed_limits
from stepgraph.runtime.cuda.device import Device, get_device
from stepgraph.runtime.cuda.nvtx import ranged
from stepgraph.runtime.scalars import checked_flag, checked_integer


def _checked_limits(
    device: Device,
    *,
    max_tokens: int,
    causal: bool = True,
    batch_invariant: bool = False,
    share_prefixes: bool = True,
    **shape: Any,
) -> MixedLimits:
    if foreign := sorted({"partition_tokens", "query_tokens"} & shape.keys()):
        raise TypeError(f"{foreign[0]} is a keyword of DecodeAttention, not of Attention")
    checked_flag(causal, "causal")
    invariant = checked_flag(batch_invariant, "batch_invariant")
    geometry = make_geometry(**shape, batch_invariant=invariant, share_prefixes=share_prefixes)
    limits = mixed_limits(geometry, checked_integer(max_tokens, "max_tokens"), device.properties)
    return replace(limits, ranges=True)  # a recording cannot know what later updates will give


class Attention(PrefillAttention):
    """`PrefillAttention` for an engine's steps, which also reads a shared prefix only once.

    With no `query_starts` and a `q` of three axes, each row has one query. With `batch_invariant`,
    a token's bits depend on its own sequence alone.
    """

    _needs_starts = 0

    def __init__(
        self,
        *,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        page_size: int,
        max_batch: int,
        max_length: int,
        max_tokens: int,
        causal: bool = True,
        dtype: Any = "bfloat16",
        device: object = "cuda",
        value_dim: int | None = None,
        kv_dtype: Any = None,
        window: int | None = None,
        batch_invariant: bool = False,
        share_prefixes: bool = True,
        workspace: Any = None,
    ) -> None:
        place = get_device(device)
        limits = _checked_limits(
            place,
            query_heads=query_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            max_batch=max_batch,
            max_length=max_length,
            max_tokens=max_tokens,
            causal=causal,
            dtype=dtype,
            value_dim=value_dim,
            kv_dtype=kv_dtype,
            window=window,
            batch_invariant=batch_invariant,
            share_prefixes=share_prefixes,
        )
        self.workspace_bytes = limits.workspace_bytes
        self._open(ServingState, limits, bool(causal), place, workspace)

    @staticmethod
    def workspace_size(*, device: object = "cuda", **shape: Any) -> int:
        """The `workspace_bytes` of an `Attention` made with the same keywords."""
        return _checked_limits(get_device(device), **shape).workspace_bytes

    @ranged("update")
    def update(
        self,
        lengths: Any,
        block_table: Any = None,
        query_starts: Any = None,
        *,
        key_ranges: Any = None,
        stream: object = None,
    ) -> None:
        """Takes a snapshot of the step's arguments, in stream order, and plans it.

        `lengths` count the new tokens. For this step alone, `key_ranges` give each query the keys
        `first <= j < end` of its row, in place of the causal rule and the window.
        """
        if key_ranges is None:
            return self._update_rows(lengths, block_table, query_starts, stream)
        self._check_open()
        arrays, state = (lengths, block_table, query_starts), self._state
        step = checked_ragged_step(self._device, *arrays, self._max_tokens, "max_tokens")
        ranges = checked_key_ranges(key_ranges, self._device)
        assert ranges is not None
        check_ranges_fit(ranges, step, self._geometry.max_batch, self._max_tokens)
        self._update(step, arrays, stream, ranges)
        state.has_starts, state.has_ranges = query_starts is not None, True
        self._refused_axes = 4 if state.has_starts and step.lengths.size else 0

    @ranged("attention")
    def __call__(
        self,
        q: Any,
        k_pages: Any,
        v_pages: Any,
        *,
        out: Any = None,
        lse: Any = None,
        new_k: Any = None,
        new_v: Any = None,
        scale: float | None = None,
        sinks: Any = None,
        soft_cap: float | None = None,
        alibi_slopes: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        k_block_scales: Any = None,
        v_block_scales: Any = None,
        tree_mask: Any = None,
        score: Score | None = None,
        score_data: Any = None,
        stream: object = None,
    ) -> Any:
        """Stores `new_k` and `new_v` in the pages, then attends for one layer. Returns `out`."""
        # In the order of `Options`, which a cached call has no need to build.
        values = (q, k_pages, v_pages, out, lse, scale, sinks, soft_cap, alibi_slopes,
                  new_k, new_v, k_scale, v_scale, k_block_scales, v_block_scales,
                  tree_mask, score, score_data)  # fmt: skip
        return self._call(values, out, stream)
