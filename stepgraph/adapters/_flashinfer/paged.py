"""What the decode and the prefill wrapper share: the caller's workspace and CUDA-graph buffers."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor

from stepgraph.adapters._flashinfer.arguments import Scores, Shape, check_choice, mask_keywords
from stepgraph.adapters._flashinfer.page_lists import Rows, split_batch
from stepgraph.adapters._flashinfer.pool import Limits, needed_limits
from stepgraph.adapters._flashinfer.wrapper import Wrapper
from stepgraph.adapters._numbers import number

_BACKENDS = "auto", "fa2", "fa3", "trtllm-gen", "cute-dsl", "cudnn", "cutile"
_GRAPH_TOKENS = 1 << 17  # by default. One row could fill the whole buffer, but the table is dense


def _as_bytes(workspace: Tensor) -> Tensor:
    return workspace.view(-1).view(torch.uint8)


def fill(copies: list[tuple[Tensor, Tensor]], non_blocking: bool) -> None:
    for buffer, values in copies:
        if values.data_ptr() != buffer.data_ptr():  # engines fill the buffers themselves
            target = buffer if (size := values.numel()) == buffer.numel() else buffer[:size]
            target.copy_(values, non_blocking=non_blocking)


class PagedWrapper(Wrapper):
    def __init__(
        self,
        workspace: Tensor,
        kv_layout: str,
        backend: str,
        buffers: dict[str, Any],
        batch_invariant: bool,
        max_length: int | None,
    ) -> None:
        """`buffers` is empty, or has the CUDA-graph buffers by name, that of the pages first."""
        max_length = number(max_length, "max_length")
        super().__init__(kv_layout, workspace.device, _as_bytes(workspace), max_length)
        check_choice(backend, "backend", _BACKENDS)
        for name, buffer in buffers.items():
            if buffer is None:
                raise ValueError(f"use_cuda_graph needs a tensor as {name}, got None")
        self._buffers, self._has_max_length = buffers, max_length is not None
        self._batch_invariant = bool(batch_invariant)
        self._paged_kv_indices_buf = next(iter(buffers.values()), None)  # SGLang fills it
        self._sizes: list[int] | None = None  # a list in the trial run of `workspace_size`

    @property
    def is_cuda_graph_enabled(self) -> bool:
        return bool(self._buffers)

    # vLLM and SGLang read these three, to check a layer against its plan.
    @property
    def _window_left(self) -> int:
        return self._scores.window_left

    @property
    def _logits_soft_cap(self) -> float:
        return self._scores.soft_cap or 0.0

    @property
    def _sm_scale(self) -> float | None:
        return self._scores.scale

    def reset_workspace_buffer(
        self, float_workspace_buffer: Tensor, int_workspace_buffer: Tensor
    ) -> None:
        """A new `plan` must follow. Plans have memory of their own, and need no int workspace."""
        if self._fixed is not None:
            raise ValueError(
                "with use_cuda_graph, float_workspace_buffer can be reset only before the first "
                "plan: a captured run would no longer follow the plans"
            )
        if float_workspace_buffer.device != self.device:
            raise ValueError(
                f"float_workspace_buffer must be on {self.device}, "
                f"got {float_workspace_buffer.device}"
            )
        self._use_workspace(_as_bytes(float_workspace_buffer))

    def workspace_size(self, *arguments: Any, **keywords: Any) -> tuple[int, int]:
        """The bytes of float and int workspace for `plan`'s arguments, less `non_blocking`."""
        plan = type(self).plan  # type: ignore[attr-defined]
        signature = inspect.signature(plan)
        taken = [each for name, each in signature.parameters.items() if name != "non_blocking"]
        trial, sizes = copy.copy(self), [0]
        trial._sizes = sizes
        plan(**signature.replace(parameters=taken).bind(trial, *arguments, **keywords).arguments)
        return max(sizes), 0

    def end_forward(self) -> None:
        """There is nothing to end. FlashInfer's earlier releases had it."""

    def _graph_limits(self, rows: Rows) -> Limits:
        """Those that the first plan fixes."""
        needed = needed_limits(rows)
        if self._has_max_length:
            return needed._replace(max_length=self._max_length)
        room = next(iter(self._buffers.values())).numel() * rows.page_size
        return needed._replace(max_length=max(min(room, _GRAPH_TOKENS), needed.max_length))

    def _plan_lists(
        self,
        shape: Shape,
        scores: Scores,
        rows: Rows,
        lists: dict[str, Tensor],
        has_sinks: bool | None,
        *,
        non_blocking: bool = True,
        fill_buffers: bool = True,
    ) -> None:
        """`lists` are the caller's tensors by name, in the order of the buffers."""
        copies = self._checked_copies(lists)
        fixed = self._fixed or (self._graph_limits(rows) if copies else None)
        if self._sizes is not None:
            buckets = [] if fixed else split_batch(rows, self.device)
            for each in [fixed] if fixed else map(self._pool.rounded, map(needed_limits, buckets)):
                self._sizes.append(self._pool.workspace_size(shape | mask_keywords(scores), each))
            return
        self._plan(shape, scores, rows, fixed, has_sinks)
        if fill_buffers:
            fill(copies, non_blocking)

    def _checked_copies(self, lists: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
        copies: list[tuple[Tensor, Tensor]] = []
        for (name, values), buffer in zip(lists.items(), self._buffers.values(), strict=False):
            size, room = values.numel(), buffer.numel()
            if size > room or (copies and size != room):  # only the pages, the first, may be fewer
                raise ValueError(
                    f"with use_cuda_graph, {name} must have {'' if copies else 'at most '}its "
                    f"buffer's {room} entries, got {size}"
                )
            copies.append((buffer, values))
        return copies
