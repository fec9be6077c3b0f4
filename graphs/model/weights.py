"""A model's weights on the device, in the order that kernels/model/ending.cuh needs."""

from dataclasses import dataclass

import numpy as np

from stepgraph.graphs.model.architecture import Architecture
from stepgraph.graphs.model.files import Checkpoint
from stepgraph.runtime.array import Array, asarray
from stepgraph.runtime.device import Device
from stepgraph.runtime.dtypes import FLOAT32, DType, HostArray


@dataclass(frozen=True)
class LayerWeights:
    """Matrices are [features, depth]. Vectors are float32."""

    qkv: Array
    output: Array
    gate_up: Array
    down: Array
    attention_gain: Array
    mlp_gain: Array
    qkv_bias: Array | None = None
    head_gains: Array | None = None  # for every feature of the queries and keys


@dataclass(frozen=True)
class Weights:
    architecture: Architecture
    embedding: Array
    layers: tuple[LayerWeights, ...]
    final_gain: Array
    vocabulary: Array
    frequencies: Array

    @property
    def device(self) -> Device:
        return self.embedding.place

    @property
    def dtype(self) -> DType:
        return self.embedding.dtype

    @property
    def step_bytes(self) -> int:
        """Of the matrices that a step reads."""
        layers = (
            x.qkv.nbytes + x.output.nbytes + x.gate_up.nbytes + x.down.nbytes for x in self.layers
        )
        return sum(layers) + self.vocabulary.nbytes


def _paired(features: HostArray, head_dim: int) -> HostArray:
    """Puts RoPE's partners side by side. Done to queries and keys alike, it changes no score."""
    halves = features.reshape(-1, 2, head_dim // 2, *features.shape[1:])
    return halves.swapaxes(1, 2).reshape(features.shape)


def load_weights(
    model: Architecture, checkpoint: Checkpoint, dtype: DType, device: Device
) -> Weights:
    """The host holds one matrix at a time."""
    hidden, inner, dim, read = model.hidden, model.inner, model.head_dim, checkpoint.read

    def upload(host: HostArray, kind: DType = dtype) -> Array:
        return asarray(np.ascontiguousarray(host, kind), device)

    def gain(name: str) -> Array:
        return upload(read(f"{name}.weight", (hidden,)), FLOAT32)

    def qkv(prefix: str, kind: str, *depth: int) -> HostArray:
        q, k, v = (
            read(f"{prefix}.self_attn.{name}_proj.{kind}", (width, *depth))
            for name, width in zip("qkv", (model.query_width, *[model.kv_width] * 2), strict=True)
        )
        return np.concatenate([_paired(q, dim), _paired(k, dim), v])

    def head_gains(prefix: str) -> HostArray:
        q, k = (read(f"{prefix}.self_attn.{name}_norm.weight", (dim,)) for name in "qk")
        return _paired(np.concatenate([q] * model.query_heads + [k] * model.kv_heads), dim)

    def layer(prefix: str) -> LayerWeights:
        gate_up = np.empty((2 * inner, hidden), dtype)
        for start, name in enumerate(("gate", "up")):
            gate_up[start::2] = read(f"{prefix}.mlp.{name}_proj.weight", (inner, hidden))
        return LayerWeights(
            qkv=upload(qkv(prefix, "weight", hidden)),
            output=upload(read(f"{prefix}.self_attn.o_proj.weight", (hidden, model.query_width))),
            gate_up=upload(gate_up),
            down=upload(read(f"{prefix}.mlp.down_proj.weight", (hidden, inner))),
            attention_gain=gain(f"{prefix}.input_layernorm"),
            mlp_gain=gain(f"{prefix}.post_attention_layernorm"),
            qkv_bias=upload(qkv(prefix, "bias"), FLOAT32) if model.qkv_bias else None,
            head_gains=upload(head_gains(prefix), FLOAT32) if model.head_norm else None,
        )

    table = model.vocabulary, hidden
    first, last = "model.embed_tokens.weight", "lm_head.weight"
    # A tied pair is stored under either name.
    embedding = upload(read(last if model.tied and first not in checkpoint else first, table))
    return Weights(
        architecture=model,
        embedding=embedding,
        layers=tuple(layer(f"model.layers.{index}") for index in range(len(model.windows))),
        final_gain=gain("model.norm"),
        vocabulary=embedding if model.tied else upload(read(last, table)),
        frequencies=upload(np.array(model.frequencies), FLOAT32),
    )
