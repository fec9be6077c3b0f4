"""The forward pass, in the parts that decode steps and mixed steps put together."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from stepgraph.engine.layers.activations import Activations, narrowed
from stepgraph.engine.layers.kv_cache import KvCache, Window
from stepgraph.engine.layers.projections import Projections, gate_kind
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.graphs.capture.graph import Graph, recording_block, scope
from stepgraph.kernels.grouped.formats import Matrix
from stepgraph.kernels.grouped.launch import Product
from stepgraph.kernels.grouped.routing import ROUTE, Routing
from stepgraph.kernels.model.epilogue import Epilogue, EpilogueKind
from stepgraph.kernels.model.launch import (
    embed_launch,
    embed_template,
    epilogue_launch,
    epilogue_template,
    gather_launch,
    residual_launch,
    residual_template,
)
from stepgraph.runtime.arrays.array import Array, zeros
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32
from stepgraph.runtime.arrays.libraries import NATIVE
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.queue import Queue

Attentions = Mapping[Window, Callable[..., object]]


def own_templates(weights: ModelWeights, sizes: Iterable[int], *, invariant: bool) -> set[Template]:
    """The kernels that `Forward` launches without `Projections`, in passes of these sizes."""
    blocks, dtype = weights.architecture.blocks, weights.dtype
    matrices = [each for each in weights.matrices if isinstance(each, Matrix)]
    distinct = {(each.values.shape, each.encoding): each for each in matrices}.values()
    found = {
        _product(weights, each, size, invariant).template for size in sizes for each in distinct
    }
    if matrices or blocks.post_norms:
        found.add(residual_template(dtype))
    if weights.has_small and blocks.qk_norm:
        found.add(epilogue_template(dtype, FLOAT32, EpilogueKind.ROTATE))
    if blocks.experts:
        found.add(ROUTE)
    return found | {embed_template(dtype, blocks.embedding_scale != 1)}


def _product(weights: ModelWeights, matrix: Matrix, tokens: int, invariant: bool) -> Product:
    experts = weights.architecture.blocks.experts
    top_k = experts.top_k if experts and matrix.experts > 1 else 1
    return Product(matrix, weights.dtype, tokens, top_k, invariant)


@dataclass(frozen=True)
class Forward:
    """`body` and then `head` are the whole pass. Between them, `gather` may drop tokens."""

    weights: ModelWeights
    buffers: Activations
    projections: Projections
    queue: Queue
    lengths: Array  # each token's position plus 1, or 0 for padding
    totals: Array  # of each layer's routing

    def body(self, tokens: Array, cache: KvCache, attentions: Attentions) -> None:
        """Up to the last layer's attention."""
        weights, layers = self.weights, self.weights.layers
        add, scale = (
            self._add_residual(layers[0].attention_norm_weight),
            weights.architecture.blocks.embedding_scale,
        )
        for frequencies, cos_sin in zip(weights.frequencies, self.buffers.angles, strict=False):
            start = replace(add, cos_sin=cos_sin)  # a second RoPE repeats the lookup
            self.queue.submit(
                embed_launch(weights.embedding, tokens, self.lengths, frequencies, start, scale)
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
            cos_sin=buffers.angles[model.rope_of(index)],
            rotated=model.query_width + model.kv_width,
        )
        self._project("qkv", layer.qkv, buffers.normed, rope)
        heads = buffers.qkv.reshape(len(buffers.qkv), -1, model.head_dim)
        q, kv = heads[:, : model.query_heads], heads[:, model.query_heads :]
        new = {"new_k": kv[:, : model.kv_heads], "new_v": kv[:, model.kv_heads :]}
        out = buffers.attended.reshape(q.shape)
        scores = {"scale": model.score_scale(index), "sinks": layer.sinks}
        attention(q, *pages, out=out, **scores, stream=self.queue.stream, **new)

    def _feed_forward(self, index: int, next_norm_weight: Array) -> None:
        """From attention's output projection to the end of the layer."""
        layer, buffers = self.weights.layers[index], self.buffers
        add = self._add_residual(layer.mlp_norm_weight, layer.output_bias)
        self._add("output", layer.output, buffers.attended, add, layer.output_norm_weight)
        if layer.router is not None:
            self._experts(index, next_norm_weight)
            return
        model = self.weights.architecture
        gated = narrowed(buffers.intermediate, len(buffers.normed), model.intermediate_size)
        gate = self._after_norm(gate_kind(model), gated)
        self._project("gate_up", layer.gate_up, buffers.normed, gate)
        add = self._add_residual(next_norm_weight)
        self._add("down", layer.down, gated, add, layer.down_norm_weight)

    def _experts(self, index: int, next_norm_weight: Array) -> None:
        model, layer, buffers = self.weights.architecture, self.weights.layers[index], self.buffers
        experts, slots = model.blocks.experts, buffers.choices.size
        assert experts is not None
        router, gate_up, down = map(self._product, (layer.router, layer.gate_up, layer.down))
        arrays = buffers.choices, buffers.shares, buffers.order, buffers.tiles, self.totals[index]
        routing = Routing(experts.count, gate_up.shape.rows, *arrays)
        gated = narrowed(buffers.intermediate, slots, experts.width)
        sums = narrowed(buffers.sums, slots, model.hidden_size)
        logits = self._after_norm(EpilogueKind.STORE, buffers.router_logits)
        self._submit("router", router.launch(buffers.normed, logits, bias=layer.router_bias))
        self._submit(
            "route",
            *routing.launches(buffers.router_logits, self.lengths, normalised=experts.normalised),
        )
        first = gate_up.launch(
            buffers.normed,
            self._after_norm(gate_kind(model), gated),
            bias=layer.gate_up_bias,
            clamp=experts.clamp,
            routing=routing,
            follows_routing=True,
        )
        self._submit("gate_up", first)
        store = Epilogue(EpilogueKind.STORE, sums)
        self._submit("down", down.launch(gated, store, bias=layer.down_bias, routing=routing))
        add = self._add_residual(next_norm_weight)
        self._submit("down_add", residual_launch(sums, add, shares=buffers.shares))

    def _add(
        self,
        name: str,
        weights: Array | Matrix,
        inputs: Array,
        add: Epilogue,
        norm_weight: Array | None,
    ) -> None:
        """A projection onto the residual, through a post-norm if it has a `norm_weight`."""
        if norm_weight is None and self._can_add(weights):
            self._project(name, weights, inputs, add)
            return
        sums = narrowed(self.buffers.sums, *self.buffers.residual.shape)
        self._project(name, weights, inputs, Epilogue(EpilogueKind.STORE, sums))
        self._submit(f"{name}_add", residual_launch(sums, add, norm_weight=norm_weight))

    def _can_add(self, weights: Array | Matrix) -> bool:
        """The grouped GEMM may use parts of `squares` that a dense projection would not replace."""
        if self.projections.takes(weights, len(self.lengths)):
            return True
        adding = (each for layer in self.weights.layers for each in (layer.output, layer.down))
        return self._product(weights).can_add and all(isinstance(each, Matrix) for each in adding)

    def _project(
        self, name: str, weights: Array | Matrix, inputs: Array, epilogue: Epilogue
    ) -> None:
        if self.projections.takes(weights, len(inputs)):
            with scope(name):
                self.projections.enqueue(self.queue, weights, inputs, epilogue)
        elif epilogue.head_norm_weights is None:
            self._submit(name, self._product(weights).launch(inputs, epilogue))
        else:  # QK norm needs whole heads
            sums = narrowed(self.buffers.sums, *epilogue.out.shape)
            product = self._product(weights).launch(inputs, Epilogue(EpilogueKind.STORE, sums))
            self._submit(name, product, epilogue_launch(sums, epilogue))

    def _product(self, matrix: Array | Matrix | None) -> Product:
        assert isinstance(matrix, Matrix)
        return _product(self.weights, matrix, len(self.lengths), self.projections.invariant)

    def _submit(self, name: str, *launches: Launch) -> None:
        with scope(name):
            for launch in launches:
                self.queue.submit(launch)

    def _after_norm(self, kind: EpilogueKind, out: Array, **others: Any) -> Epilogue:
        """The epilogue of a projection whose input is `buffers.normed`."""
        model, buffers = self.weights.architecture, self.buffers
        arrays: dict[str, Any] = {"squares": buffers.squares, "cos_sin": buffers.cos_sin, **others}
        return Epilogue(kind, out, hidden=model.hidden_size, epsilon=model.epsilon, **arrays)

    def _add_residual(self, next_norm_weight: Array, bias: Array | None = None) -> Epilogue:
        buffers = self.buffers
        arrays = buffers.normed, buffers.residual, buffers.squares, next_norm_weight
        return Epilogue(
            EpilogueKind.ADD,
            *arrays,
            cos_sin=buffers.cos_sin,
            epsilon=self.weights.architecture.epsilon,
            bias=bias,
        )


@contextmanager
def recording(
    weights: ModelWeights, buffers: Activations, projections: Projections, lengths: Array
) -> Iterator[tuple[Graph, Forward]]:
    totals = zeros((len(weights.layers), 2), INT32, weights.device)
    block = recording_block(weights.device, chain_layers=True, libraries=False)
    with block as graph, Queue(weights.device, None, NATIVE) as queue:
        yield graph, Forward(weights, buffers, projections, queue, lengths, totals)
