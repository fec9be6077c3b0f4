"""The two ways to multiply by a layer's weights and apply an epilogue: GEMV and GEMM."""

import dataclasses
import itertools
from typing import Protocol

from stepgraph.engine.layers.activations import narrowed
from stepgraph.engine.loading.architecture import Architecture
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.kernels.grouped.formats import Matrix
from stepgraph.kernels.grouped.widen import widen_launch, widen_template
from stepgraph.kernels.model.epilogue import Epilogue, EpilogueKind
from stepgraph.kernels.model.gemm import Gemm
from stepgraph.kernels.model.gemv import choose_tiling, gemv_launch, gemv_template
from stepgraph.kernels.model.launch import epilogue_launch, epilogue_template
from stepgraph.runtime.arrays.array import Array, empty
from stepgraph.runtime.arrays.dtypes import FLOAT32
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.queue import Queue

# From here on, an H100 widens a small matrix and runs cuBLASLt sooner than the grouped GEMM.
_WIDENED_ROWS = 256


class Projections(Protocol):
    invariant: bool  # a row's bits depend on no other, nor on how many there are

    def templates(self) -> list[Template]:
        """Its kernels, so that they can compile side by side."""

    def takes(self, weights: Array | Matrix, rows: int) -> bool:
        """Otherwise they are for the grouped GEMM."""

    def enqueue(
        self, queue: Queue, weights: Array | Matrix, inputs: Array, epilogue: Epilogue
    ) -> None:
        """`inputs @ weights.T`, then the epilogue."""


def widest_projection(model: Architecture) -> int:
    """Of a layer, in output features."""
    return max(2 * model.intermediate_size, model.qkv_width, model.hidden_size)


def gate_kind(model: Architecture) -> EpilogueKind:
    return EpilogueKind.GELU if model.blocks.gelu else EpilogueKind.ACTIVATE


class GemvProjections:
    """For a few rows, with the epilogue fused. `lengths` tells which are live."""

    invariant = False

    def __init__(self, weights: ModelWeights, lengths: Array) -> None:
        self._weights, self._lengths = weights, lengths
        self._sums = empty((len(lengths), weights.architecture.qkv_width), FLOAT32, weights.device)
        # DRAM idles around attention, so the GEMV on either side of it prefetches for the next.
        # It also idles during routing, when only the next layer's weights are known.
        pairs = [
            pair
            for each in weights.layers
            for pair in itertools.pairwise((each.qkv, each.output, each.gate_up))
        ]
        pairs += [
            (each.output, after.qkv)
            for each, after in itertools.pairwise(weights.layers)
            if each.router is not None
        ]
        self._following = {
            first.pointer: second
            for first, second in pairs
            if isinstance(first, Array) and isinstance(second, Array)
        }

    def templates(self) -> list[Template]:
        model, dtype, rows = self._weights.architecture, self._weights.dtype, len(self._lengths)
        properties = self._weights.device.properties
        blocks, store, add = model.blocks, EpilogueKind.STORE, EpilogueKind.ADD
        kinds = {
            "qkv": store if blocks.qk_norm else EpilogueKind.ROTATE,
            "output": store if blocks.post_norms else add,
            "gate_up": gate_kind(model),
            "down": store if blocks.post_norms else add,
            "vocabulary": store,
        }
        named = [
            *(x for each in self._weights.layers for x in each.matrices.items()),
            ("vocabulary", self._weights.lm_head),
        ]
        gemvs = {(len(each), kinds[name]) for name, each in named if isinstance(each, Array)}
        fused = [gemv_template(dtype, x, choose_tiling(rows, n, x, properties)) for n, x in gemvs]
        return fused + [epilogue_template(dtype, FLOAT32, EpilogueKind.ROTATE)] * blocks.qk_norm

    def takes(self, weights: Array | Matrix, rows: int) -> bool:
        return isinstance(weights, Array)

    def enqueue(
        self, queue: Queue, weights: Array | Matrix, inputs: Array, epilogue: Epilogue
    ) -> None:
        assert isinstance(weights, Array)
        fused = epilogue.head_norm_weights is None  # QK norm needs whole heads
        own = epilogue if fused else Epilogue(EpilogueKind.STORE, self._sums)
        following = self._following.get(weights.pointer)
        queue.submit(gemv_launch(weights, inputs, self._lengths, own, following))
        if not fused:
            queue.submit(epilogue_launch(self._sums, epilogue))


class GemmProjections:
    """For up to `tokens` rows. Sums pass to the epilogue's kernel in the weights' type.

    A layer's small matrix is widened first, if the rows are enough to repay that.
    """

    def __init__(self, weights: ModelWeights, tokens: int, *, invariant: bool) -> None:
        self._gemm = Gemm(weights.device, invariant=invariant)
        self.invariant, self._gate = invariant, gate_kind(weights.architecture)
        size = tokens * widest_projection(weights.architecture)
        self._sums = empty(size, weights.dtype, weights.device)
        matrices = (x for layer in weights.layers for x in layer.matrices.values())
        self._small = {
            each.values.pointer: each
            for each in matrices
            if isinstance(each, Matrix) and each.scales is not None and each.values.ndim == 2
            if tokens >= _WIDENED_ROWS and not invariant
        }
        largest = max((x.features * x.depth for x in self._small.values()), default=0)
        self._widened = empty(largest, weights.dtype, weights.device)

    def templates(self) -> list[Template]:
        kinds = EpilogueKind.ROTATE, EpilogueKind.ADD, self._gate
        dtype, formats = self._sums.dtype, {x.encoding.format for x in self._small.values()}
        widening = [widen_template(dtype, each) for each in formats]
        return widening + [epilogue_template(dtype, dtype, kind) for kind in kinds]

    def takes(self, weights: Array | Matrix, rows: int) -> bool:
        if isinstance(weights, Array):
            return True
        return rows >= _WIDENED_ROWS and weights.values.pointer in self._small

    def enqueue(
        self, queue: Queue, weights: Array | Matrix, inputs: Array, epilogue: Epilogue
    ) -> None:
        if isinstance(small := weights, Matrix):
            weights = narrowed(self._widened, small.features, small.depth)
            queue.submit(widen_launch(small, weights))
        assert isinstance(weights, Array)
        rows, features = len(inputs), len(weights)
        if epilogue.kind is not EpilogueKind.STORE:
            sums = narrowed(self._sums, rows, features)
            self._gemm.enqueue(queue, inputs, weights, sums)
            queue.submit(epilogue_launch(sums, epilogue))
            return
        if epilogue.squares is not None:
            # Logits are far wider than their inputs, so those take the norm's scale instead.
            scaled = narrowed(self._sums, *inputs.shape)
            no_heads = dataclasses.replace(epilogue, kind=EpilogueKind.ROTATE, out=scaled)
            queue.submit(epilogue_launch(inputs, no_heads))
            inputs = scaled
        self._gemm.enqueue(queue, inputs, weights, Array.of(epilogue.out)[:, :features])
