"""A model's weights on the device, and how they are read from a checkpoint."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.engine.loading.architecture import Architecture
from stepgraph.engine.loading.files import Checkpoint
from stepgraph.engine.loading.layout import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Layout,
    is_matrix,
    layer_layouts,
    norm_layout,
    spread,
)
from stepgraph.engine.progress import counting
from stepgraph.kernels.grouped.formats import Matrix
from stepgraph.runtime.arrays.array import Array, asarray
from stepgraph.runtime.arrays.dtypes import FLOAT32, UINT8, DType, HostArray
from stepgraph.runtime.cuda.device import Device


@dataclass(frozen=True)
class LayerWeights:
    """Matrices are [out_features, in_features]. Vectors and biases are float32.

    A `Matrix` is for the grouped GEMM, and an `Array` for the GEMV and cuBLASLt.
    """

    qkv: Array
    output: Array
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
    lm_head: Array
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
    def matrix_bytes(self) -> int:
        return sum(each.nbytes for each in self.matrices)

    @property
    def step_bytes(self) -> int:
        """Of the matrices that a step of one row reads."""
        if (experts := self.architecture.blocks.experts) is None:
            return self.matrix_bytes
        routed = sum(x.nbytes for x in self.matrices if isinstance(x, Matrix) and x.experts > 1)
        return self.matrix_bytes - routed // experts.count * (experts.count - experts.top_k)


def rope_frequencies(model: Architecture, device: Device) -> Array:
    return asarray(np.array([each.frequencies for each in model.ropes], FLOAT32), device)


def load_weights(
    model: Architecture, checkpoint: Checkpoint, dtype: DType, device: Device, progress: bool
) -> ModelWeights:
    """The host holds one matrix at a time, or the embedding and the LM head."""

    def as_saved(layout: Layout) -> Layout:
        renamed = any(name in checkpoint for name in layout.renamed)
        return Layout(layout.shape, layout.renamed) if renamed else layout

    layers = [
        {field: as_saved(each) for field, each in layer_layouts(model, index).items()}
        for index in range(len(model.windows))
    ]
    parts = (each for layer in layers for x in layer.values() for each in x.parts.items())
    # A tied pair may be stored under either name. Where both are stored, both count.
    table_names = [name for name in (EMBEDDING, HEAD) if name in checkpoint or not model.tied]
    shapes = (
        {name: (model.vocab_size, model.hidden_size) for name in table_names or [EMBEDDING]}
        | {name: part.shape for name, part in parts}
        | {FINAL_NORM: (model.hidden_size,)}
    )
    checkpoint.check(shapes)

    def read(name: str) -> HostArray:
        tensor = checkpoint.read(name)
        advance()
        return tensor

    def upload(host: HostArray, stored: DType = dtype) -> Array:
        return asarray(np.ascontiguousarray(host, stored), device)

    def fused(layout: Layout, stored: DType) -> Array:
        host = np.empty(layout.shape, stored)
        for name, part in layout.parts.items():
            window = part.window(host)
            window[...] = spread(part.shifted(read(name)), window.shape)
        return upload(host, stored)

    def layer(layouts: dict[str, Layout]) -> LayerWeights:
        fields: dict[str, Any] = {
            field: held_as(field, fused(each, dtype if is_matrix(field) else FLOAT32))
            for field, each in layouts.items()
        }
        return LayerWeights(**fields)

    def embedding_and_lm_head() -> tuple[Array, Array]:
        first, *others = map(read, table_names)
        embedding = upload(first)
        if not others or (model.tied and np.array_equal(first.view(UINT8), others[0].view(UINT8))):
            return embedding, embedding
        return embedding, upload(others[0])

    with counting("Loading weights", len(shapes), shown=progress, transient=True) as advance:
        embedding, lm_head = embedding_and_lm_head()
        return ModelWeights(
            architecture=model,
            embedding=embedding,
            layers=tuple(map(layer, layers)),
            final_norm_weight=fused(norm_layout(model, FINAL_NORM), FLOAT32),
            lm_head=lm_head,
            frequencies=rope_frequencies(model, device),
        )
