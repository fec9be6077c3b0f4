"""A model's weights on the device."""

from dataclasses import dataclass

import numpy as np

from stepgraph.engine.loading.architecture import Architecture
from stepgraph.engine.loading.layout import (
    is_matrix,
)
from stepgraph.kernels.grouped.formats import Matrix
from stepgraph.runtime.arrays.array import Array, asarray
from stepgraph.runtime.arrays.dtypes import FLOAT32, DType
from stepgraph.runtime.cuda.device import Device


@dataclass(frozen=True)
class LayerWeights:
    """Matrices are [out_features, in_features]. Vectors and biases are float32.

    A `Matrix` is for the grouped GEMM, and an `Array` for the GEMV and cuBLASLt.
    """

    qkv: Array | Matrix
    output: Array | Matrix
    gate_up: Array | Matrix
    down: Array | Matrix
    attention_norm_weight: Array
    mlp_norm_weight: Array
    qkv_bias: Array | None = None
    qk_norm_weight: Array | None = None  # for every feature of the queries and keys
    sinks: Array | None = None
    output_bias: Array | None = None
    output_norm_weight: Array | None = None
    down_norm_weight: Array | None = None
    router: Matrix | None = None
    router_bias: Array | None = None
    gate_up_bias: Array | None = None
    down_bias: Array | None = None

    @property
    def matrices(self) -> dict[str, Array | Matrix]:
        return {name: x for name, x in vars(self).items() if is_matrix(name) and x is not None}


def held_as(field: str, array: Array) -> Array | Matrix:
    """For that field of `LayerWeights`."""
    return Matrix(array) if field == "router" or array.ndim == 3 else array


@dataclass(frozen=True)
class ModelWeights:
    architecture: Architecture
    embedding: Array
    layers: tuple[LayerWeights, ...]
    final_norm_weight: Array
    lm_head: Array | Matrix
    frequencies: Array  # of each RoPE

    @property
    def device(self) -> Device:
        return self.embedding.place

    @property
    def dtype(self) -> DType:
        return self.embedding.dtype

    @property
    def matrices(self) -> list[Array | Matrix]:
        """All that a step may multiply by."""
        return [*(each for layer in self.layers for each in layer.matrices.values()), self.lm_head]

    @property
    def has_small(self) -> bool:
        return any(isinstance(each, Matrix) and each.scales is not None for each in self.matrices)

    @property
    def matrix_bytes(self) -> int:
        return sum(each.nbytes for each in self.matrices)

    @property
    def step_bytes(self) -> int:
        """Of the matrices that a step of one row reads."""
        experts = self.architecture.blocks.experts
        return self.bytes_read(experts.top_k * len(experts.layers) if experts else 0)

    def bytes_read(self, chosen: int) -> int:
        """By a step whose layers choose this many experts between them."""
        if (experts := self.architecture.blocks.experts) is None:
            return self.matrix_bytes
        routed = sum(x.gate_up.nbytes + x.down.nbytes for x in self.layers if x.router)
        return self.matrix_bytes - routed + routed // (experts.count * len(experts.layers)) * chosen


def rope_frequencies(model: Architecture, device: Device) -> Array:
    return asarray(np.array([each.frequencies for each in model.ropes], FLOAT32), device)
