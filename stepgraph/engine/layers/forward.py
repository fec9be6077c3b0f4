"""The forward pass, in the parts that decode steps and mixed steps put together."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stepgraph.engine.layers.kv_cache import KvCache, Window
from stepgraph.engine.layers.projections import Projections
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.graphs.capture.graph import Graph, recording_block, scope
from stepgraph.kernels.model.epilogue import SQUARE_PARTS, Epilogue, EpilogueKind
from stepgraph.kernels.model.launch import embed_launch, gather_launch
from stepgraph.runtime.arrays.array import Array, zeros
from stepgraph.runtime.arrays.dtypes import FLOAT32
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.queue import Queue

Attentions = Mapping[Window, Callable[..., object]]


@dataclass(frozen=True)
class Activations:
    """Each has a row for every token of a pass."""

    residual: Array
    normed: Array  # the residual times the next RMSNorm's weight; see epilogue.cuh
    squares: Array  # partial sums of the residual's squares, for that norm
    cos_sin: Array  # of RoPE
    qkv: Array
    attended: Array
    intermediate: Array

    @classmethod
    def allocate(cls, weights: ModelWeights, rows: int) -> "Activations":
        model, dtype, device = weights.architecture, weights.dtype, weights.device
        return cls(
            residual=zeros((rows, model.hidden_size), FLOAT32, device),
            normed=zeros((rows, model.hidden_size), dtype, device),
            squares=zeros((rows, SQUARE_PARTS), FLOAT32, device),
            cos_sin=zeros((rows, model.head_dim), FLOAT32, device),
            qkv=zeros((rows, model.qkv_width), dtype, device),
            attended=zeros((rows, model.query_width), dtype, device),
            intermediate=zeros((rows, model.intermediate_size), dtype, device),
        )

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def first(self, rows: int) -> "Activations":
        return Activations(**{name: array[:rows] for name, array in vars(self).items()})


@dataclass(frozen=True)
class Forward:
    """`body` and then `head` are the whole pass. Between them, `gather` may drop tokens."""

    weights: ModelWeights
    buffers: Activations
    projections: Projections
    queue: Queue

    def body(self, tokens: Array, lengths: Array, cache: KvCache, attentions: Attentions) -> None:
        """Up to the last layer's attention. `lengths` is each token's position plus 1."""
        weights, layers = self.weights, self.weights.layers
        start = self._add_residual(layers[0].attention_norm_weight)
        self.queue.submit(
            embed_launch(weights.embedding, tokens, lengths, weights.frequencies, start)
        )
        for index, window in enumerate(weights.architecture.windows):
            with scope(f"layer{index}"):
                self._attend(index, attentions[window], cache.layers[index])
                if index + 1 < len(layers):
                    self._feed_forward(index, layers[index + 1].attention_norm_weight)

    def gather(self, source: Activations, tokens: Array) -> None:
        """Takes up another pass after its `body`, with a row for each of `tokens`."""
        own = {name: getattr(self.buffers, name) for name in ("attended", "residual", "squares")}
        others = {"all_attended": source.attended, "all_residual": source.residual}
        self.queue.submit(gather_launch(chosen=tokens, **own, **others))

    def head(self, logits: Array) -> None:
        """The rest of the last layer, and the LM head."""
        weights, last = self.weights, len(self.weights.layers) - 1
        with scope(f"layer{last}"):
            self._feed_forward(last, weights.final_norm_weight)
        store = self._after_norm(EpilogueKind.STORE, logits)
        self._project("vocabulary", weights.lm_head, self.buffers.normed, store)

    def _attend(self, index: int, attention: Callable[..., object], pages: Array) -> None:
        model, layer, buffers = self.weights.architecture, self.weights.layers[index], self.buffers
        rope = self._after_norm(
            EpilogueKind.ROTATE,
            buffers.qkv,
            vector=layer.qkv_bias,
            head_norm_weights=layer.qk_norm_weight,
            rotated=model.query_width + model.kv_width,
        )
        self._project("qkv", layer.qkv, buffers.normed, rope)
        heads = buffers.qkv.reshape(len(buffers.qkv), -1, model.head_dim)
        q, kv = heads[:, : model.query_heads], heads[:, model.query_heads :]
        new = {"new_k": kv[:, : model.kv_heads], "new_v": kv[:, model.kv_heads :]}
        out = buffers.attended.reshape(q.shape)
        attention(q, *pages, out=out, scale=model.score_scale, stream=self.queue.stream, **new)

    def _feed_forward(self, index: int, next_norm_weight: Array) -> None:
        """From attention's output projection to the end of the layer."""
        layer, buffers = self.weights.layers[index], self.buffers
        swiglu = self._after_norm(EpilogueKind.ACTIVATE, buffers.intermediate)
        self._project(
            "output", layer.output, buffers.attended, self._add_residual(layer.mlp_norm_weight)
        )
        self._project("gate_up", layer.gate_up, buffers.normed, swiglu)
        self._project(
            "down", layer.down, buffers.intermediate, self._add_residual(next_norm_weight)
        )

    def _project(self, name: str, weights: Array, inputs: Array, epilogue: Epilogue) -> None:
        with scope(name):
            self.projections.enqueue(self.queue, weights, inputs, epilogue)

    def _after_norm(self, kind: EpilogueKind, out: Array, **others: Any) -> Epilogue:
        """The epilogue of a projection whose input is `buffers.normed`."""
        model, buffers = self.weights.architecture, self.buffers
        arrays: dict[str, Any] = {"squares": buffers.squares, "cos_sin": buffers.cos_sin, **others}
        return Epilogue(kind, out, hidden=model.hidden_size, epsilon=model.epsilon, **arrays)

    def _add_residual(self, next_norm_weight: Array) -> Epilogue:
        buffers = self.buffers
        arrays = buffers.normed, buffers.residual, buffers.squares, next_norm_weight
        return Epilogue(EpilogueKind.ADD, *arrays, cos_sin=buffers.cos_sin)


@contextmanager
def recording(
    weights: ModelWeights, buffers: Activations, projections: Projections
) -> Iterator[tuple[Graph, Forward]]:
    block = recording_block(weights.device, chain_layers=True, libraries=False)
    with block as graph, Queue(weights.device, None, NATIVE) as queue:
        yield graph, Forward(weights, buffers, projections, queue)
