"""A paged KV cache for `transformers`. The host assigns pages, and attention stores the tokens.

The first layer of a forward pass starts a step: it grows the rows and makes their block table.
Nothing else in a one-token step depends on the host, so that pass can be recorded.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor
from transformers import Cache

import stepgraph as sg
from stepgraph.adapters._numbers import number
from stepgraph.adapters._transformers.families import check_family, read_layout
from stepgraph.adapters._transformers.layer_pages import checked_kv_dtype
from stepgraph.adapters._transformers.layers import PagedLayers
from stepgraph.adapters._transformers.masks import Mask, Offset, Placeholder
from stepgraph.adapters._transformers.page_group import Limits
from stepgraph.adapters._transformers.recorded_step import RecordedStep, Unrecordable
from stepgraph.adapters._transformers.rows import Rows
from stepgraph.adapters._transformers.states import States
from stepgraph.runtime.scalars import checked_integer


class NewTokens(Placeholder):
    """What `update` returns for keys and for values. It is no tensor, so that code which would
    take the new tokens for the whole row fails.
    """

    refusal = (
        "the model uses {} on its cached keys or values, but a PagedCache gives those only to "
        'attn_implementation="stepgraph", and only as they were stored'
    )

    def __init__(self, k: Tensor, v: Tensor, cache: "PagedCache", layer: int) -> None:
        self.tokens, self.paged_cache, self.layer = (k, v), cache, layer
        self.stored_in: object = None  # the step, once a layer has attended to them
        self.latents: tuple[Tensor, Tensor] | None = None  # from which the model expanded them

    def to(self, device: Any, *_: Any, **__: Any) -> Self:
        """Layers that share keys move them to their own device, which must be where they are."""
        if device != self.tokens[0].device:
            raise ValueError(self.refusal.format(f".to({device})"))
        return self


def _unfinished(whole: int) -> RuntimeError:
    return RuntimeError(
        f"a forward pass on this PagedCache did not finish, so only its first {whole} positions "
        "are in every layer: crop() the others, or reset() it"
    )


class PagedCache(Cache):  # type: ignore[misc]
    """Up to `max_batch` rows of up to `max_length` tokens, in `pages` pages a layer.

    Padding takes no room, and beams share pages. By default there are pages for all rows to be
    full, or to fill a layer's window. The memory is allocated by the first forward pass. With
    a `kv_dtype`, a 16-bit model's keys and values are quantised as they are stored.
    """

    is_compileable = False
    layers: States

    def __init__(
        self,
        config: Any,
        max_batch: int,
        max_length: int,
        *,
        page_size: int = 16,
        pages: int | None = None,
        kv_dtype: Any = None,
    ) -> None:
        super().__init__(layers=[])
        check_family(config)
        sizes = {"max_batch": max_batch, "max_length": max_length, "page_size": page_size}
        rows, length, size = (checked_integer(number(x, name), name) for name, x in sizes.items())
        if pages is not None:
            pages = checked_integer(number(pages, "pages"), "pages", least=0)
        self._config, self._layout = config, read_layout(config)
        self._lay_out(Limits(rows, length, size, pages, checked_kv_dtype(kv_dtype)))
        self.layers = States(self._layout.states)
        self._stored: dict[int, int] = {}  # positions by layer, which a failed pass leaves behind
        self._kept_from: int | None = None  # while the past is recorded: where `crop` may go to
        self._latent: tuple[int, Tensor, Tensor] | None = None  # a layer, and what it is expanding
        self._masked = False  # whether the pass's mask is one for our attention
        self._replaying: Tensor | None = None  # in a recording's step: the positions before it
        self._recorded: RecordedStep | None = None

    def __repr__(self) -> str:
        return f"PagedCache({len(self._rows.real)} rows, {self._rows.positions} positions)"

    def __len__(self) -> int:
        return len(self.layers) or len(self._paged.pages())

    def __getstate__(self) -> dict[str, Any]:
        """A deep copy has the same tokens, and makes its own recording."""
        return vars(self) | {"_recorded": None}

    @property
    def graph(self) -> sg.Graph | None:
        """The latest block's recorded step, once there is one."""
        return None if self._recorded is None else self._recorded.graph

    @property
    def is_croppable(self) -> bool:
        return all(layer.is_croppable for layer in self.layers.stateful)

    @contextmanager
    def replaying(self, model: Any) -> Iterator[None]:
        """In a `with` block, `model`'s one-token steps on this cache replay one recording.

        The block's first step is recorded, and so is the first after a change of the model. A
        recording serves every batch and length.
        """
        self._recorded = RecordedStep(model, self._rows.limits.max_batch)
        with self._recorded.installed(model, self):
            yield

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[Any, Any]:
        if not self._layout.latent:
            tokens = NewTokens(key_states, value_states, self, layer_idx)
            return tokens, tokens
        # The model expands just these into keys and values. Attention then stores either form.
        if not self._masked or self._latent is not None:
            raise ValueError('a PagedCache needs a model with attn_implementation="stepgraph"')
        self._latent = layer_idx, key_states, value_states
        return key_states, value_states

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        """Llama 4 asks for a later layer's in mid-pass, and can take it on the device."""
        in_layer = layer_idx != 0 and layer_idx in self._layout.reaches
        if self._replaying is None:
            return self._stored.get(layer_idx, 0) if in_layer else self._rows.positions
        if in_layer and self._has_chunks:
            return self._replaying
        raise Unrecordable("reads the cache's length on the host")

    def get_query_offset(self, layer_idx: int = 0) -> int:
        if not (self.layers or self._layout.latent):
            return self._rows.positions
        self._masked = False
        return Offset(self._rows.positions, self._begin_pass)

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self._rows.limits.max_length

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        """The mask need cover only the new tokens, since earlier padding was never stored."""
        self.layers.coming = self._rows.positions + query_length
        return query_length, self._rows.positions

    def activate_past_recording(self, **keywords: Any) -> None:
        """From now on, `crop` can always go back to where the last one left off."""
        for layer in self.layers.stateful:
            layer.activate_past_recording(**keywords)
        self._kept_from = self._rows.positions

    def reset(self) -> None:
        """Empties the cache for another batch. The memory and the recording stay."""
        self._rows.restart(0)
        self._stored, self._kept_from = dict.fromkeys(self._stored, 0), None
        self.layers = States(self._layout.states)

    def crop(self, tokens_to_remove: int) -> None:
        """Drops the last `-tokens_to_remove` positions."""
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove must be 0 or negative, got {tokens_to_remove}")
        positions, count = self._rows.positions, -int(tokens_to_remove)
        if self.layers and count >= positions:
            if count:
                self.reset()
            return
        left = max(0, positions - count)
        self._rows.check_kept(self._rows.real[:, :left], f"crop({-count})")
        if self.layers:
            self.layers.check_whole(positions)
            self.layers.check_crop(count, positions - (self._kept_from or 0))
            self.layers.crop(count)
            self.layers.settle(left)
        self._shorten(left)
        self._forget_past()

    def batch_select_indices(self, indices: Tensor) -> None:
        chosen = torch.arange(len(self._rows.real))[torch.as_tensor(indices).cpu()].tolist()
        self._rows.select(chosen)
        if self.layers and self._rows.positions:
            self.layers.select(chosen)
            self._forget_past()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._rows.real)).repeat_interleave(repeats))

    def _lay_out(self, limits: Limits) -> None:
        self._rows = Rows(limits, self._layout.reaches.values())
        self._paged = PagedLayers(self._rows, self._layout.reaches)
        self._has_chunks = any(reach.chunk for reach in self._rows.groups)

    def _forget_past(self) -> None:
        if self._kept_from is not None:
            self._kept_from = self._rows.positions

    def _shorten(self, positions: int) -> None:
        self._rows.keep(self._rows.real[:, :positions])
        self._stored = {layer: min(count, positions) for layer, count in self._stored.items()}

    def _grow(self, batch: int, tokens: int, mask: Tensor | None) -> None:
        """Makes room for the real ones among a step's tokens. If it raises, no row has grown."""
        if not self._rows.positions:
            reaches = read_layout(self._config).reaches  # the config may change between batches
            if reaches != self._layout.reaches:
                self._layout = self._layout._replace(reaches=reaches)
                self._lay_out(self._rows.limits)
            self._rows.restart(batch)
        if (whole := min(self._stored.values(), default=0)) < self._rows.positions:
            raise _unfinished(whole)
        real = self._rows.follow(batch, tokens, mask, drops=not self.layers)
        self._rows.grow(real, self._kept_from)

    def _start(self, batch: int, tokens: int, mask: Tensor | None) -> None:
        self._grow(batch, tokens, mask)
        self._paged.plan(tokens)

    def _begin_pass(self, batch: int, tokens: int, mask: Mask) -> None:
        """Called with each mask of a hybrid or a latent model, so before any layer has run."""
        self._masked, self._latent = True, None
        if self._layout.latent:
            mask.expanded = self._expanded
        if self.layers and self._replaying is None:
            # A step that would be refused must be so before a state has changed: try it out.
            self.layers.coming = positions = self._rows.positions
            self.layers.check_whole(positions)
            self._grow(batch, tokens, mask.given)
            self._shorten(positions)
            self.layers.coming += tokens

    def _expanded(self, k: Tensor, v: Tensor) -> NewTokens:
        """The keys and values that the model has made of the latents from `update`."""
        given, self._latent = self._latent, None
        if given is None:
            raise ValueError("the model attends to keys that it has not given to its PagedCache")
        (new := NewTokens(k, v, self, given[0])).latents = given[1:]
        return new

    def _can_replay(self) -> bool:
        """A state's first step takes another path, and one that records its past grows."""
        fixed = not self.layers or (self._rows.positions > 0 and not self.layers.records_past)
        return fixed and self._replaying is None

    @contextmanager
    def _started(self, batch: int, mask: Tensor | None, seen: Tensor) -> Iterator[None]:
        """Starts a one-token step, which every forward pass in the `with` block then does."""
        positions = self._rows.positions
        self.layers.check_whole(positions)
        self._start(batch, 1, mask)
        self._replaying = seen
        try:
            yield
            self._stored = dict.fromkeys(self._stored, positions + 1)
        except BaseException:
            self._shorten(positions)
            raise
        finally:
            self._replaying = None

    def _attend(
        self, new: NewTokens, q: Tensor, k: Tensor, v: Tensor, mask: Mask, scores: dict[str, Any]
    ) -> Tensor:
        """The first layer to attend to `new` stores them. Those that share them only read.

        They may do so for just the pass's last queries.
        """
        if not mask.causal:
            raise ValueError("a PagedCache is for causal attention")
        layer, stores = new.layer, new.stored_in is None
        fits = q.shape[1] == k.shape[1] if stores else q.shape[1] <= k.shape[1]
        if not fits or not (stores or new.stored_in is self._paged.step):
            raise ValueError("a PagedCache gives a forward pass's keys only to that pass's queries")
        if stores:
            self._begin_layer(layer, q, mask)
        out = self._paged.attend(layer, (q, k, v), mask, scores, stores)
        self._stored[layer], new.stored_in = self._rows.positions, self._paged.step
        return out

    def _begin_layer(self, layer: int, q: Tensor, mask: Mask) -> None:
        batch, tokens = q.shape[:2]
        if not self._rows.positions or layer <= min(self._stored, default=layer):  # its first
            if self._replaying is None:
                if q.is_cuda and torch.cuda.is_current_stream_capturing():
                    raise RuntimeError("a step on a PagedCache is recorded by its replaying(model)")
                self._start(batch, tokens, mask.given)
            if self._rows.positions == tokens:
                self._stored = {}  # the model may have lost layers since the last batch
        if self._stored.setdefault(layer, 0) < self._rows.positions - tokens:
            raise _unfinished(self._stored[layer])  # the first pass never came this far
        if self._stored[layer] == self._rows.positions and self._replaying is None:
            raise ValueError(f"the model stores keys twice in layer {layer} of a PagedCache")
