"""The decode step: its recordings by size, and the loops over them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from stepgraph.engine.layers.forward import Activations, recording
from stepgraph.engine.layers.kv_cache import PAGE_SIZE, KvCache, Window
from stepgraph.engine.layers.limits import MAX_STEPS, Limits, holding
from stepgraph.engine.layers.projections import (
    GemmProjections,
    GemvProjections,
    Projections,
    widest_projection,
)
from stepgraph.engine.layers.sampler import Sampled, Sampler
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.graphs.attention.decode import DecodeAttention
from stepgraph.graphs.attention.mixed import Attention
from stepgraph.graphs.capture.graph import Graph
from stepgraph.graphs.loop.loop import Loop
from stepgraph.kernels.loop.launch import STEER
from stepgraph.kernels.model.gemv import MAX_ROWS as MAX_GEMV_ROWS
from stepgraph.kernels.model.launch import GATHER, SAMPLE, embed_template
from stepgraph.runtime.arrays.dtypes import INT32, HostArray
from stepgraph.runtime.cuda.streams import Stream
from stepgraph.runtime.jit.template import load

Tables = Mapping[Window, HostArray]

# Up to here a layer's launches matter more than its shared prefixes, and `DecodeAttention` has
# fewer of them than `Attention`.
_FEW_ROWS = 8


class Step(NamedTuple):
    graph: Graph
    loop: Loop
    attentions: Mapping[Window, Attention | DecodeAttention]


class Decoder:
    """Row r takes its token at position `lengths[r] - 1`, and replaces it with the next.

    The `Prefiller` shares its stream, attention objects, projections and sampler.
    """

    def __init__(self, weights: ModelWeights, kv_cache: KvCache, limits: Limits) -> None:
        self.weights, self.kv_cache, self.limits = weights, kv_cache, limits
        self.stream, invariant = Stream(weights.device), limits.batch_invariant
        sum_bytes = widest_projection(weights.architecture) * weights.dtype.itemsize
        self.sizes = limits.row_sizes
        self.token_sizes = limits.token_sizes(sum_bytes + Activations.allocate(weights, 1).nbytes)
        rows, tokens = self.sizes[-1], self.token_sizes[-1]
        self.sampler = Sampler(weights, rows, MAX_STEPS, self.stream)
        self.activations = Activations.allocate(weights, rows)
        self.gemm = GemmProjections(weights, tokens, invariant=invariant)
        self.projections: dict[int, Projections] = dict.fromkeys(self.sizes, self.gemm)
        for size in self.sizes:
            if size <= MAX_GEMV_ROWS and not invariant:
                self.projections[size] = GemvProjections(weights, self.sampler.lengths[:size])
        templates = [
            x for each in (self.gemm, *self.projections.values()) for x in each.templates()
        ]
        load({*templates, embed_template(weights.dtype), GATHER, SAMPLE, STEER}, weights.device)
        own = {"max_tokens": tokens, "batch_invariant": invariant}
        self.attentions: dict[Window, Attention] = self._attentions(Attention, rows, **own)
        self._steps: dict[int, Step] = {}
        self._size = rows  # of the last `set_rows`

    @property
    def graph(self) -> Graph:
        """That of a full batch."""
        return self.step(self.sizes[-1]).graph

    def step(self, size: int) -> Step:
        """It is recorded on first use."""
        if size not in self._steps:
            few = size <= _FEW_ROWS and not self.limits.batch_invariant
            attentions = self._attentions(DecodeAttention, size) if few else self.attentions
            sampler, buffers = self.sampler, self.activations.first(size)
            lengths = sampler.lengths[:size]
            with recording(self.weights, buffers, self.projections[size]) as (graph, forward):
                forward.body(sampler.tokens[:size], lengths, self.kv_cache, attentions)
                forward.head(sampler.logits[:size])
                forward.queue.submit(sampler.launch(size))
            self._steps[size] = Step(graph, graph.loop(lengths, stop=sampler.ended), attentions)
        return self._steps[size]

    def set_rows(
        self, tokens: list[int], lengths: list[int], params: HostArray, tables: Tables, ends: int
    ) -> None:
        """`tables` have every page that the rows may grow into. A run stops once `ends` retire."""
        self._size = holding(self.sizes, len(lengths))
        for window, attention in self.step(self._size).attentions.items():
            attention.update(np.array(lengths, INT32), tables[window], stream=self.stream)
        self.sampler.set_rows(params, lengths, tokens=tokens, countdown=ends)

    def run(self, steps: int) -> None:
        self._steps[self._size].loop.run(steps, stream=self.stream)

    def collect(self) -> list[Sampled]:
        """Waits for the run."""
        return self.sampler.results(self._steps[self._size].loop.wait())

    def cancel(self) -> None:
        """Ends a run early, and waits for all that is enqueued."""
        for step in self._steps.values():
            step.loop.cancel()
        self.stream.synchronize()

    def close(self) -> None:
        self.cancel()
        for step in self._steps.values():
            step.graph.close()
        for attentions in self.attentions, *(each.attentions for each in self._steps.values()):
            for attention in attentions.values():
                attention.close()

    def _attentions(self, kind: Any, rows: int, **others: Any) -> dict[Window, Any]:
        model = self.weights.architecture
        keywords = {
            "query_heads": model.query_heads,
            "kv_heads": model.kv_heads,
            "head_dim": model.head_dim,
            "page_size": PAGE_SIZE,
            "dtype": self.weights.dtype,
            "kv_dtype": self.kv_cache.dtype,
            "device": self.weights.device,
            "max_batch": rows,
            "max_length": self.limits.max_length,
        }
        return {each: kind(window=each, **keywords, **others) for each in self.kv_cache.pages}
