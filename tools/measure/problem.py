"""A case's data on a device: a KV cache of shuffled pages for each layer, queries and outputs."""

import contextlib
import gc
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

import stepgraph as sg
from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES, SCALED_BY_SLOT
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32, UINT8, HostArray
from stepgraph.runtime.cuda.device import Device, get_device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.tools.measure.cases import LAYOUTS, Case
from stepgraph.tools.measure.random_fill import fill_normal
from stepgraph.tools.measure.reference import expected_output
from stepgraph.tools.measure.scaled_cache import exact_tokens, scaled_cache
from stepgraph.tools.measure.timing import pause_after_free

AnyAttention = sg.DecodeAttention | sg.Attention

L2_MULTIPLE = 8  # a replay reads this many times the L2 cache, so that every call finds it cold
MIN_LAYERS, MAX_LAYERS, CPU_LAYERS = 4, 4096, 2


def _layer_bytes(case: Case) -> int:
    """What pushes the other layers out of L2. A prompt's output can be larger than its cache."""
    return case.bytes + (case.query_bytes if case.queries else 0)


def layers_for(case: Case, device: Device) -> int:
    if not device.is_gpu:
        return CPU_LAYERS
    enough = ceil_div(L2_MULTIPLE * device.properties.l2_bytes, _layer_bytes(case))
    return min(max(enough, MIN_LAYERS), MAX_LAYERS)


def cache_bytes(case: Case, layers: int) -> int:
    pages = sum(rows * ceil_div(tokens, case.page_size) for rows, tokens in case.runs)
    return layers * (pages * case.page_size - case.repeated_tokens) * case.token_bytes


class Arena:
    """Memory that one problem after another uses, because each large free costs a pause."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._memory = sg.empty(0, UINT8, device)

    def reserve(self, cases: Iterable[Case]) -> None:
        """Grows once, to suit the largest. If that does not fit, the others still may."""
        sizes = (cache_bytes(case, layers_for(case, self._device)) for case in cases)
        with contextlib.suppress(MemoryError):
            self.take(max(sizes, default=0))

    def take(self, size: int) -> sg.Array:
        if size > (held := self._memory.nbytes):
            self._memory = sg.empty(0, UINT8, self._device)
            if held and self._device.is_gpu:
                gc.collect()
                pause_after_free(self._device, held)
            self._memory = sg.empty(size, UINT8, self._device)
        return self._memory[:size]


def _shuffled_table(case: Case, page_counts: HostArray) -> HostArray:
    """Unused entries are 0."""
    columns = np.arange(page_counts.max())
    owners = np.repeat(np.arange(case.batch)[:, None], len(columns), axis=1)
    for rows, tokens in reversed(case.shared or ()):
        owners[:, : tokens // case.page_size] = np.arange(case.batch)[:, None] // rows * rows
    own = (columns < page_counts[:, None]) & (owners == np.arange(case.batch)[:, None])
    table = np.zeros(own.shape, INT32)
    table[own] = np.random.default_rng(0).permutation(int(own.sum()))
    return table[owners, columns]


def _cache_views(case: Case, cache: sg.Array) -> tuple[list[sg.Array], list[sg.Array]]:
    """Keys and values of `cache` [layer, 2 or 1, page, element]: for a call, and token-major."""
    size, heads, dim = case.page_size, case.kv_heads, case.head_dim
    keys, values, outer = cache[:, 0], cache[:, -1], (cache.shape[0], cache.shape[2])
    if case.latent:
        keys = keys.reshape(*outer, size, heads, -1)
        pair = [keys, keys[..., : case.latent]]
    elif case.layout == "token-major":
        pair = [each.reshape(*outer, size, heads, dim) for each in (keys, values)]
    elif case.layout == "head-major":
        pair = [each.reshape(*outer, heads, size, dim) for each in (keys, values)]
        pair = [each.transpose(0, 1, 3, 2, 4) for each in pair]
    elif case.layout == "classic":
        keys = keys.reshape(*outer, heads, -1, size, CHUNK_BYTES // cache.dtype.itemsize)
        values = values.reshape(*outer, heads, dim, size)
        return [keys, values], [keys.transpose(0, 1, 4, 2, 3, 5), values.transpose(0, 1, 4, 2, 3)]
    else:
        raise ValueError(f"layout must be one of {', '.join(LAYOUTS)}, got {case.layout!r}")
    return pair, pair


class Problem:
    """`k_pages`, `v_pages` and `out` have a first axis of layers. The layers share the rest.

    Without `layers`, there are enough of them for a cold L2 cache.
    """

    def __init__(
        self, case: Case, device: object, layers: int | None = None, arena: Arena | None = None
    ) -> None:
        geometry = make_geometry(**replace(case, query_tokens=1).shape())  # a prompt has too many
        self.case = case
        self.device = place = get_device(device)
        self.layers = layers or layers_for(case, place)
        self.lengths = np.array(case.lengths, INT32)
        self.query_starts = np.cumsum([0, *case.query_counts], dtype=INT32)
        self.page_counts = -(-self.lengths // case.page_size)

        pages = int(self.page_counts.sum()) - case.repeated_tokens // case.page_size
        size = cache_bytes(case, self.layers)
        self.memory = (arena or Arena(place)).take(size)
        self.table = _shuffled_table(case, self.page_counts)
        self._scaled, exact_in = None, None
        if case.stored in SCALED_BY_SLOT:
            self._scaled = scaled_cache(case, self.memory, self.layers, pages)
            self.k_pages, self.v_pages = self._token_major = self._scaled.pages
        else:
            self.memory = fill_normal(self.memory.view(exact_in := geometry.kv_dtype), 0)
            cache = self.memory.reshape(self.layers, 1 if case.latent else 2, pages, -1)
            (self.k_pages, self.v_pages), self._token_major = _cache_views(case, cache)

        def per_token(heads: int) -> sg.Array:
            tokens = (case.query_tokens,) if case.query_tokens > 1 else ()
            rows = sum(case.query_counts) if case.queries else case.batch  # a step is packed
            return sg.empty((rows, *tokens, heads, case.head_dim), geometry.dtype, place)

        self.q = fill_normal(per_token(case.query_heads), 1)
        self.new_k = fill_normal(per_token(case.kv_heads), 2, exact_in=exact_in)
        self.new_v = fill_normal(per_token(case.kv_heads), 3, exact_in=exact_in)
        if self._scaled:
            self.new_k, self.new_v = exact_tokens(self.new_k, 2), exact_tokens(self.new_v, 3)
        self.out = sg.empty(
            (self.layers, *self.q.shape[:-1], case.value_dim), geometry.dtype, place
        )

        self.options: dict[str, Any] = {"soft_cap": case.soft_cap}
        ramp = np.arange(1, case.query_heads + 1) / case.query_heads
        if case.sinks:  # about as heavy as a row's keys together
            self.options["sinks"] = sg.asarray((np.log(case.longest) + ramp).astype(FLOAT32), place)
        if case.alibi:
            self.options["alibi_slopes"] = sg.asarray(np.exp2(-8 * ramp).astype(FLOAT32), place)

    @property
    def cold(self) -> bool:
        """Whether a call surely finds none of its pages in the GPU's L2 cache."""
        enough = L2_MULTIPLE * self.device.properties.l2_bytes
        return self.device.is_gpu and self.layers * _layer_bytes(self.case) >= enough

    def refill(self) -> None:
        """Undoes what appends have stored."""
        if self._scaled:
            scaled_cache(self.case, self.memory, self.layers, self.k_pages.shape[1])
        else:
            fill_normal(self.memory, 0)

    def attention(self, max_batch: int = 1, max_length: int = 1) -> sg.DecodeAttention:
        """Planned for this problem. By default it has the tightest limits."""
        attention = sg.DecodeAttention(device=self.device, **self.case.shape(max_batch, max_length))
        attention.update(self.lengths, self.table)
        return attention

    def serving_attention(self, **keywords: Any) -> sg.Attention:
        """Planned for this problem. A decode case has one query a row, and no `query_starts`."""
        attention = sg.Attention(device=self.device, **self.case.prefill_shape() | keywords)
        attention.update(self.lengths, self.table, self.query_starts if self.case.queries else None)
        return attention

    def record(
        self, attention: AnyAttention, *, chained: bool = False, append: bool = False
    ) -> sg.Graph:
        """A call for each layer. With `append`, a replay overwrites each row's last tokens."""
        keywords = dict(self.options)
        if append:
            keywords.update(new_k=self.new_k, new_v=self.new_v)
        with sg.record(self.device, chain_layers=chained) as graph:
            for layer in range(self.layers):
                pages = self.k_pages[layer], self.v_pages[layer]
                keywords |= self._scaled.keywords(layer) if self._scaled else {}
                attention(self.q, *pages, out=self.out[layer], **keywords)
        return graph

    def result(self) -> HostArray:
        """As much of `out` as `expected` gives."""
        return self.out.numpy()

    def expected(self, *, append: bool = False) -> HostArray:
        """What a replay should now put in `out`."""

        def shared(array: sg.Array) -> sg.Array:
            return array.reshape(1, self.case.batch, self.case.query_tokens, *array.shape[-2:])

        keywords: dict[str, Any] = {**self.options, "window": self.case.window}
        if append:
            keywords.update(new_k=shared(self.new_k), new_v=shared(self.new_v))
        if self._scaled:
            keywords["scales"] = self._scaled.scales
        keys, values = self._token_major
        return expected_output(shared(self.q), keys, values, self.table, self.lengths, **keywords)
