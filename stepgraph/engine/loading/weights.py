"""A model's weights on the device, and how they are read from a checkpoint."""

from dataclasses import dataclass

import numpy as np

from stepgraph.engine.loading.architecture import Architecture
from stepgraph.engine.loading.files import Checkpoint
from stepgraph.engine.loading.layout import (
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    Layout,
    Shape,
    layer_layouts,
    norm_layout,
    spread,
)
from stepgraph.engine.progress import counting
from stepgraph.runtime.arrays.array import Array, asarray
from stepgraph.runtime.arrays.dtypes import FLOAT32, UINT8, DType, HostArray
from stepgraph.runtime.cuda.device import Device


@dataclass(frozen=True)
class LayerWeights:
    """Matrices are [out_features, in_features]. Vectors are float32."""

    qkv: Array
    output: Array
    gate_up: Array
    down: Array
    attention_norm_weight: Array
    mlp_norm_weight: Array
    qkv_bias: Array | None = None
    qk_norm_weight: Array | None = None  # for every feature of the queries and keys
    sinks: Array | None = None
    output_bias: Array | None = None
    output_norm_weight: Array | None = None
    down_norm_weight: Array | None = None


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
    def step_bytes(self) -> int:
        """Of the matrices that a step reads."""
        matrices = (each for x in self.layers for each in (x.qkv, x.output, x.gate_up, x.down))
        return sum(each.nbytes for each in matrices) + self.lm_head.nbytes


def rope_frequencies(model: Architecture, device: Device) -> Array:
    return asarray(np.array([each.frequencies for each in model.ropes], FLOAT32), device)


def load_weights(
    model: Architecture, checkpoint: Checkpoint, dtype: DType, device: Device, progress: bool
) -> ModelWeights:
    """The host holds one matrix at a time, or the embedding and the LM head."""
    layers = [layer_layouts(model, index) for index in range(len(model.windows))]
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

    def stored_as(shape: Shape) -> DType:
        return dtype if len(shape) > 1 else FLOAT32

    def upload(host: HostArray) -> Array:
        return asarray(np.ascontiguousarray(host, stored_as(host.shape)), device)

    def fused(layout: Layout) -> HostArray:
        if len(layout.parts) == 1:
            ((name, part),) = layout.parts.items()
            return part.shifted(read(name))
        host = np.empty(layout.shape, stored_as(layout.shape))
        for name, part in layout.parts.items():
            window = part.window(host)
            window[...] = spread(part.shifted(read(name)), window.shape)
        return host

    def layer(layouts: dict[str, Layout]) -> LayerWeights:
        return LayerWeights(**{field: upload(fused(each)) for field, each in layouts.items()})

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
            final_norm_weight=upload(fused(norm_layout(model, FINAL_NORM))),
            lm_head=lm_head,
            frequencies=rope_frequencies(model, device),
        )
