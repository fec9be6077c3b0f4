"""Decode context parallelism, in which each rank's cache holds a share of every row's tokens.

The queries of all ranks attend to this rank's share of the earlier tokens, with no mask. The step's
own tokens, which every rank has, are attended causally in scratch pages. The parts merge by `lse`.
"""

import math
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_dcp_group

import stepgraph as sg
from stepgraph.kernels.formats.checks import BLOCK_NAMES, TOKEN_NAMES
from stepgraph.runtime.cuda.memory import ceil_div


class ContextParallel:
    """The plans of one group of layers. `shape` has the keywords of its `sg.Attention`."""

    def __init__(self, interleave: int, **shape: Any) -> None:
        self._group, self._interleave = get_dcp_group(), interleave
        heads = shape["query_heads"] * self._group.world_size
        self._context = sg.Attention(**shape | {"query_heads": heads}, causal=False)
        tokens, self._page_size = shape["max_tokens"], shape["page_size"]
        own: dict[str, Any] = {"kv_dtype": None, "max_length": tokens, "share_prefixes": False}
        self._own = sg.Attention(**shape | own)
        self._columns = torch.arange(ceil_div(tokens, self._page_size), device=shape["device"])
        pages = len(self._columns) + shape["max_batch"], self._page_size
        sizes = 2, *pages, shape["kv_heads"], shape["head_dim"]
        self._scratch = torch.zeros(sizes, dtype=shape["dtype"], device=shape["device"]).unbind()

    def update(self, lengths: Tensor, table: Tensor, starts: Tensor) -> None:
        """`lengths` are of whole rows, whose tokens go to the ranks in turn, a run at a time."""
        counts, run, size = starts.diff(), self._interleave, self._page_size
        earlier, turn = (lengths - counts).clamp(min=0), run * self._group.world_size
        rest = (earlier % turn - run * self._group.rank_in_group).clamp(0, run)
        self._context.update(earlier // turn * run + rest, table, starts)
        pages = (counts + size - 1) // size
        self._own.update(counts, (pages.cumsum(0) - pages)[:, None] + self._columns, starts)

    def __call__(
        self,
        q: Tensor,
        k_pages: Tensor,
        v_pages: Tensor,
        *,
        out: Tensor,
        new_k: Tensor,
        new_v: Tensor,
        sinks: Tensor | None,
        **scores: Any,
    ) -> None:
        """The caller stores the new tokens in the cache, since only some are this rank's."""
        queries = self._group.all_gather(q.contiguous(), dim=1)
        lse, own_lse = (x.new_empty(x.shape[:2], dtype=torch.float32) for x in (queries, q))
        scales = {name: scores.pop(name, None) for name in TOKEN_NAMES + BLOCK_NAMES}
        part = self._context(queries, k_pages, v_pages, lse=lse, **scales, **scores)
        context, lse = self._over_ranks(part, lse)
        (keys, values), new = self._scratch, {"new_k": new_k, "new_v": new_v}
        self._own(q, keys, values, out=out, lse=own_lse, sinks=sinks, **new, **scores)
        out.copy_(sg.merge_states([context, out], [lse, own_lse])[0])

    def _over_ranks(self, part: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """From all heads over this rank's tokens, to this rank's heads over all tokens."""
        total = self._group.all_gather(lse[None], dim=0).logsumexp(0)
        share = (lse - total).exp().masked_fill(lse == -math.inf, 0)
        summed = self._group.reduce_scatter((part * share[..., None]).to(part.dtype), dim=1)
        return summed, total.chunk(self._group.world_size, 1)[self._group.rank_in_group]
