"""The two ways to multiply by a layer's weights and apply an epilogue: GEMV and GEMM."""

import dataclasses
from typing import Protocol

from stepgraph.engine.loading.architecture import Architecture
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.kernels.model.epilogue import Epilogue, EpilogueKind
from stepgraph.kernels.model.gemm import Gemm
from stepgraph.kernels.model.gemv import choose_tiling, gemv_launch, gemv_template
from stepgraph.kernels.model.launch import epilogue_launch, epilogue_template
from stepgraph.runtime.arrays.array import Array, empty
from stepgraph.runtime.arrays.dtypes import FLOAT32
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.queue import Queue


class Projections(Protocol):
    def templates(self) -> list[Template]:
        """Its kernels, so that they can compile side by side."""

    def enqueue(self, queue: Queue, weights: Array, inputs: Array, epilogue: Epilogue) -> None:
        """`inputs @ weights.T`, then the epilogue."""


def widest_projection(model: Architecture) -> int:
    """Of a layer, in output features."""
    return max(2 * model.intermediate_size, model.qkv_width, model.hidden_size)


class GemvProjections:
    """For a few rows, with the epilogue fused. `lengths` tells which are live."""

    def __init__(self, weights: ModelWeights, lengths: Array) -> None:
        self._weights, self._lengths = weights, lengths
        self._sums = empty((len(lengths), weights.architecture.qkv_width), FLOAT32, weights.device)
        # DRAM idles around attention, so the GEMV on either side of it prefetches for the next.
        self._following = {each.qkv.pointer: each.output for each in weights.layers}
        self._following |= {each.output.pointer: each.gate_up for each in weights.layers}

    def templates(self) -> list[Template]:
        model, dtype, rows = self._weights.architecture, self._weights.dtype, len(self._lengths)
        properties = self._weights.device.properties
        gemvs = (
            (model.qkv_width, EpilogueKind.STORE if model.qk_norm else EpilogueKind.ROTATE),
            (model.hidden_size, EpilogueKind.ADD),
            (2 * model.intermediate_size, EpilogueKind.ACTIVATE),
            (model.vocab_size, EpilogueKind.STORE),
        )
        fused = [gemv_template(dtype, x, choose_tiling(rows, n, x, properties)) for n, x in gemvs]
        return fused + [epilogue_template(dtype, FLOAT32, EpilogueKind.ROTATE)] * model.qk_norm

    def enqueue(self, queue: Queue, weights: Array, inputs: Array, epilogue: Epilogue) -> None:
        fused = epilogue.head_norm_weights is None  # QK norm needs whole heads
        own = epilogue if fused else Epilogue(EpilogueKind.STORE, self._sums)
        following = self._following.get(weights.pointer)
        queue.submit(gemv_launch(weights, inputs, self._lengths, own, following))
        if not fused:
            queue.submit(epilogue_launch(self._sums, epilogue))


class GemmProjections:
    """For up to `tokens` rows. Sums pass to the epilogue's kernel in the weights' type."""

    def __init__(self, weights: ModelWeights, tokens: int, *, invariant: bool) -> None:
        self._gemm = Gemm(weights.device, invariant=invariant)
        size = tokens * widest_projection(weights.architecture)
        self._sums = empty(size, weights.dtype, weights.device)

    def templates(self) -> list[Template]:
        kinds = EpilogueKind.ROTATE, EpilogueKind.ADD, EpilogueKind.ACTIVATE
        return [epilogue_template(self._sums.dtype, self._sums.dtype, kind) for kind in kinds]

    def enqueue(self, queue: Queue, weights: Array, inputs: Array, epilogue: Epilogue) -> None:
        rows, features = len(inputs), len(weights)
        if epilogue.kind is not EpilogueKind.STORE:
            sums = self._sums[: rows * features].reshape(rows, features)
            self._gemm.enqueue(queue, inputs, weights, sums)
            queue.submit(epilogue_launch(sums, epilogue))
            return
        # Logits are far wider than their inputs, so those take the norm's scale instead.
        scaled = self._sums[: inputs.size].reshape(inputs.shape)
        no_heads = dataclasses.replace(epilogue, kind=EpilogueKind.ROTATE, out=scaled)
        queue.submit(epilogue_launch(inputs, no_heads))
        self._gemm.enqueue(queue, scaled, weights, Array.of(epilogue.out)[:, :features])
