"""Mixed steps: chunks of prompts and the other rows' next tokens, in one pass.

A step is two recordings. The body takes every token as far as the last layer's attention. The head
takes only those whose logits are read.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from stepgraph.engine.layers.decoder import Decoder, Tables
from stepgraph.engine.layers.forward import Activations, recording
from stepgraph.engine.layers.limits import holding
from stepgraph.engine.layers.projections import Projections
from stepgraph.engine.layers.sampler import Sampler
from stepgraph.graphs.capture.graph import Graph
from stepgraph.kernels.model.launch import SAMPLING_PARAMS
from stepgraph.runtime.arrays.array import zeros
from stepgraph.runtime.arrays.dtypes import INT32, HostArray
from stepgraph.runtime.cuda.memory import ceil_div

SCORED_ROWS = 256  # of a prompt's tokens, whose logits are held at once


class Prefiller:
    def __init__(self, decoder: Decoder) -> None:
        self._decoder, self.max_tokens = decoder, decoder.token_sizes[-1]
        self._activations = Activations.allocate(decoder.weights, self.max_tokens)
        self._inputs = zeros((2, self.max_tokens), INT32, decoder.weights.device)
        self._bodies: dict[int, Graph] = {}
        self._heads: dict[int, Graph] = {}
        self._scoring: tuple[Sampler, Graph] | None = None
        self._scored_rows = min(SCORED_ROWS, self.max_tokens)

    def record_all(self) -> None:
        for size in self._decoder.token_sizes:
            self._body(size)
        for size in self._decoder.sizes:
            self._head(size)

    def store(self, chunks: Sequence[Sequence[int]], lengths: list[int], tables: Tables) -> None:
        """Enqueues the body. A row's chunk holds the last of its `lengths` tokens."""
        decoder, ends = self._decoder, np.array(lengths, INT32)
        starts = np.cumsum([0, *map(len, chunks)], dtype=INT32)
        total = int(starts[-1])
        size = holding(decoder.token_sizes, total)
        body, inputs = self._body(size), np.zeros((2, size), INT32)
        inputs[0, :total] = np.fromiter(itertools.chain.from_iterable(chunks), INT32, total)
        inputs[1, :total] = np.arange(1, total + 1) + np.repeat(ends - starts[1:], np.diff(starts))
        self._inputs[:, :size].copy_from(inputs, stream=decoder.stream)
        for window, attention in decoder.attentions.items():
            attention.update(ends, tables[window], starts, stream=decoder.stream)
        body.replay(stream=decoder.stream)

    def sample(self, sources: list[int], lengths: list[int], params: HostArray) -> None:
        """Enqueues one step of the decoder's sampler, on these tokens of the last `store`."""
        decoder = self._decoder
        head = self._head(holding(decoder.sizes, len(sources)))
        decoder.sampler.set_rows(params, lengths, sources=sources)
        head.replay(stream=decoder.stream)

    def score(self, sources: list[int], targets: list[int]) -> None:
        """Enqueues the log-probability of each target, after that token of the last `store`."""
        (sampler, head), rows = self._scorer(), self._scored_rows
        params = np.zeros(rows, SAMPLING_PARAMS)
        params["scored"] = params["forced"] = params["first_length"] = 1
        for step, start in enumerate(range(0, len(sources), rows)):
            own, given = sources[start : start + rows], targets[start : start + rows]
            sampler.set_rows(params[: len(own)], [1 + step] * len(own), tokens=given, sources=own)
            head.replay(stream=self._decoder.stream)

    def scores(self, count: int) -> list[float]:
        """Waits for the last `score`, which had `count` targets."""
        steps = ceil_div(count, self._scored_rows)
        scores: list[float] = self._scorer()[0].logprobs(steps).ravel()[:count].tolist()
        return scores

    def close(self) -> None:
        for graph in *self._bodies.values(), *self._heads.values(), *(self._scoring or ())[1:]:
            graph.close()

    def _body(self, size: int) -> Graph:
        if size not in self._bodies:
            decoder, (tokens, lengths) = self._decoder, self._inputs[:, :size]
            buffers = self._activations.first(size)
            with recording(decoder.weights, buffers, decoder.gemm) as (graph, forward):
                forward.body(tokens, lengths, decoder.kv_cache, decoder.attentions)
            self._bodies[size] = graph
        return self._bodies[size]

    def _head(self, size: int) -> Graph:
        if size not in self._heads:
            decoder = self._decoder
            buffers, projections = decoder.activations.first(size), decoder.projections[size]
            self._heads[size] = self._record_head(decoder.sampler, buffers, projections)
        return self._heads[size]

    def _scorer(self) -> tuple[Sampler, Graph]:
        """Its memory is taken when a prompt is first scored."""
        if self._scoring is None:
            decoder, rows = self._decoder, self._scored_rows
            steps = ceil_div(self.max_tokens, rows)
            sampler = Sampler(decoder.weights, rows, steps, decoder.stream)
            buffers = Activations.allocate(decoder.weights, rows)
            self._scoring = sampler, self._record_head(sampler, buffers, decoder.gemm)
        return self._scoring

    def _record_head(
        self, sampler: Sampler, buffers: Activations, projections: Projections
    ) -> Graph:
        rows = len(buffers.residual)
        with recording(self._decoder.weights, buffers, projections) as (graph, forward):
            forward.gather(self._activations, sampler.sources)
            forward.head(sampler.logits[:rows])
            forward.queue.submit(sampler.launch(rows))
        return graph
