"""A layer's attention over its pages, which also stores the step's tokens."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

import stepgraph as sg
from stepgraph.adapters._transformers.latents import is_latent
from stepgraph.adapters._transformers.layer_pages import LayerPages, kind_of
from stepgraph.adapters._transformers.masks import Mask
from stepgraph.adapters._transformers.page_group import Reach, Step
from stepgraph.adapters._transformers.rows import Rows
from stepgraph.kernels.attention.kv_format import name_of


class PagedLayers:
    """All the layers that attend to `rows`, with the plans that they share."""

    def __init__(self, rows: Rows, reaches: dict[int, Reach]) -> None:
        self.rows, self.reaches = rows, reaches
        self._kv_dtype = None if rows.limits.kv_dtype is None else name_of(rows.limits.kv_dtype)
        self._attentions: dict[tuple[Any, ...], sg.DecodeAttention] = {}
        # The step's tables, by how many queries a row has. Those of several come with where the
        # real ones are in the flattened batch, if there is padding.
        self._decodes: dict[Reach, Step] = {}
        self._prefills: dict[tuple[Reach, int], tuple[Step, Tensor | None]] = {}
        self.step = object()  # another for each

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy makes its own plans."""
        return vars(self) | {"_attentions": {}}

    def pages(self) -> list[tuple[Tensor, Tensor]]:
        return [x.pairs[0] for group in self.rows.groups.values() for x in group.layers.values()]

    def plan(self, tokens: int) -> None:
        """For the step that the rows have just grown by."""
        self.step, self._decodes, self._prefills = object(), {}, {}
        if tokens == 1:
            for (reach, *_), attention in self._attentions.items():
                self._update(attention, reach)

    def attend(
        self, layer: int, qkv: tuple[Tensor, ...], mask: Mask, scores: dict[str, Any], stores: bool
    ) -> Tensor:
        (q, k, v), reach = qkv, self.reaches.get(layer, Reach())
        if reach not in self.rows.groups and self.rows.positions == k.shape[1]:
            self.rows.add_group(reach)
        if reach not in self.rows.groups or mask.chunk != reach.chunk:
            raise ValueError(
                f"the model's layer {layer} is not as in the config that the PagedCache was given"
            )
        held = self._pages_for(layer, reach, k, v)
        pages, scores = held.pairs[0], scores | held.scales(self.rows.limits.kv_dtype)
        scores = scores | {"window": self._window(reach.window, k.shape[1], mask)}
        stored = {"new_k": k, "new_v": v} if stores else {}
        if is_latent(*pages):
            stored.pop("new_v", None)
        if k.shape[1] > 1:
            return self._prefill(reach, q, pages, stored, scores)
        attention = self._attention_for(reach, q, v, scores.pop("window"))
        out: Tensor = attention(q, *pages, **scores | stored)
        return out

    def _pages_for(self, layer: int, reach: Reach, k: Tensor, v: Tensor) -> LayerPages:
        group = self.rows.groups[reach]
        if layer in group.layers:
            held, given = group.layers[layer].kind, kind_of(k, v)
            if held == given:
                return group.layers[layer]
            if self.rows.positions > k.shape[1]:
                raise ValueError(
                    f"layer {layer} of the PagedCache holds {held}, but the model now gives "
                    f"{given}: reset() the cache"
                )
        group.allocate(layer, k, v)
        return group.layers[layer]

    def _window(self, window: int | None, tokens: int, mask: Mask) -> int | None:
        """The library's cache gives a pass its own keys, and the `window - 1` before them."""
        if window is None or (mask.window is not None and mask.window <= window):
            return mask.window
        if tokens == 1:
            return window
        if self.rows.real[:, :-tokens].sum(1).max() >= window:
            raise ValueError(
                f"the model leaves its sliding_window of {window} to the cache, so rows of that "
                f"length take one token at a time in a PagedCache, got {tokens}"
            )
        return mask.window

    def _prefill(
        self,
        reach: Reach,
        q: Tensor,
        pages: tuple[Tensor, Tensor],
        stored: dict[str, Tensor],
        scores: dict[str, Any],
    ) -> Tensor:
        batch, tokens = q.shape[:2]
        if (reach, tokens) not in self._prefills:
            real = self.rows.real[:, -tokens:]
            indices = None if real.all() else torch.from_numpy(np.flatnonzero(real)).to(q.device)
            self._prefills[reach, tokens] = self.rows.groups[reach].step(real.sum(1)), indices
        step, indices = self._prefills[reach, tokens]
        scores = scores | {"kv_dtype": self._kv_dtype}
        q, stored = q.flatten(0, 1), {name: x.flatten(0, 1) for name, x in stored.items()}
        if indices is None:
            out: Tensor = sg.prefill(q, *pages, *step, **scores | stored)
        else:
            indices = indices.to(q.device)
            stored = {name: x[indices] for name, x in stored.items()}
            found = sg.prefill(q[indices], *pages, *step, **scores | stored)
            out = q.new_zeros((*q.shape[:2], found.shape[2]))
            out[indices] = found
        return out.unflatten(0, (batch, tokens))

    def _attention_for(
        self, reach: Reach, q: Tensor, v: Tensor, window: int | None
    ) -> sg.DecodeAttention:
        kind = reach, q.shape[2:], v.shape[2:], q.dtype, q.device, window
        if kind not in self._attentions:
            self._attentions[kind] = sg.DecodeAttention(
                query_heads=q.shape[2],
                kv_heads=v.shape[2],
                head_dim=q.shape[3],
                value_dim=v.shape[3],
                page_size=self.rows.groups[reach].page_size,
                max_batch=self.rows.limits.max_batch,
                max_length=self.rows.limits.max_length,
                dtype=q.dtype,
                kv_dtype=self._kv_dtype,
                device=q.device,
                window=window,
            )
            self._update(self._attentions[kind], reach)
        return self._attentions[kind]

    def _update(self, attention: sg.DecodeAttention, reach: Reach) -> None:
        if reach not in self._decodes:
            self._decodes[reach] = self.rows.groups[reach].step(self.rows.real[:, -1].astype(int))
        table, lengths, _ = self._decodes[reach]
        attention.update(lengths, table)
