"""Where a checkpoint's tensors lie in a layer's arrays, for kernels/model/epilogue.cuh."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stepgraph.engine.families.family import Experts
from stepgraph.engine.loading.architecture import Architecture
from stepgraph.runtime.arrays.dtypes import FLOAT32, HostArray

EMBEDDING, HEAD, FINAL_NORM = "model.embed_tokens.weight", "lm_head.weight", "model.norm.weight"

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """One tensor's place in an array of NumPy's or of ours."""

    shape: Shape  # in the checkpoint
    rows: slice | tuple[int, slice] = field(default_factory=lambda: slice(None))
    # With a head's size, RoPE's half-split pairs are interleaved. Done to queries and keys alike,
    # that changes no score.
    head_dim: int = 0
    offset: float = 0  # added to a norm's weight
    transposed: bool = False  # in its last two axes, of three

    @property
    def upright(self) -> "Part":
        """For the tensor as [..., features, depth]."""
        return Part((self.shape[0], *self.shape[:0:-1])) if self.transposed else self

    def shifted(self, tensor: HostArray) -> HostArray:
        return tensor.astype(FLOAT32) + self.offset if self.offset else tensor

    def window(self, array: Any) -> Any:
        """A view of `array`, with the tensor's elements in the checkpoint's order."""
        if self.transposed:
            return array.transpose(0, 2, 1)
        rows, rest = array[self.rows], array.shape[1:][-1:]
        if not self.head_dim:
            return rows
        pairs = rows.reshape(-1, self.head_dim // 2, 2, *rest)
        return pairs.transpose(0, 2, 1, *range(3, pairs.ndim))


def spread(tensor: HostArray, window: Shape) -> HostArray:
    """In a window's shape. QK norm has one head's weights, which every head takes."""
    return np.broadcast_to(tensor.reshape(-1, *window[1:]), window)


@dataclass(frozen=True)
class Layout:
    shape: Shape
    parts: dict[str, Part]  # by the tensors' names
    # The same as transformers holds it in memory, and may save it, if that differs.
    renamed: dict[str, Part] = field(default_factory=dict)


def whole(name: str, *shape: int) -> Layout:
    return Layout(shape, {name: Part(shape)})


def norm_layout(model: Architecture, name: str) -> Layout:
    shape = (model.hidden_size,)
    return Layout(shape, {name: Part(shape, offset=model.blocks.norm_offset)})


def _mlp_layouts(model: Architecture, mlp: str) -> dict[str, Layout]:
    hidden, width = model.hidden_size, model.intermediate_size
    gate_up = {
        f"{mlp}.{name}_proj.weight": Part((width, hidden), slice(start, None, 2))
        for start, name in enumerate(("gate", "up"))
    }
    return {
        "gate_up": Layout((2 * width, hidden), gate_up),
        "down": whole(f"{mlp}.down_proj.weight", hidden, width),
    }


def _expert_layouts(model: Architecture, experts: Experts, layer: str) -> dict[str, Layout]:
    count, width, hidden, names = experts.count, experts.width, model.hidden_size, model.names
    moe, held = f"{layer}.{names.moe}", f"{layer}.mlp"

    def stacked(name: str, features: int, depth: int, *own: int) -> Layout:
        """`own` are its indices in `names.expert`, whose features it takes in turn."""
        shape, every = (count, features, depth), f"{held}.experts.{name}_proj"
        if names.expert is None:
            return Layout(shape, {every: Part((count, depth, features), transposed=True)})
        parts = {
            f"{moe}.experts.{expert}.{names.expert[index]}.weight": Part(
                (features // len(own), depth), (expert, slice(start, None, len(own)))
            )
            for expert in range(count)
            for start, index in enumerate(own)
        }
        return Layout(shape, parts, {every: Part(shape, head_dim=features if own[1:] else 0)})

    router = Part((count, hidden))
    layouts = {
        "router": Layout(
            router.shape, *({f"{x}.{names.router}.weight": router} for x in (moe, held))
        ),
        "gate_up": stacked("gate_up", 2 * width, hidden, 0, 1),
        "down": stacked("down", hidden, width, 2),
    }
    if experts.biased:
        layouts["router_bias"] = whole(f"{moe}.{names.router}.bias", count)
        layouts["gate_up_bias"] = whole(f"{moe}.experts.gate_up_proj_bias", count, 2 * width)
        layouts["down_bias"] = whole(f"{moe}.experts.down_proj_bias", count, hidden)
    return layouts


def is_matrix(field_name: str) -> bool:
    return field_name in ("qkv", "output", "router", "gate_up", "down")


def layer_layouts(model: Architecture, index: int) -> dict[str, Layout]:
    """By the fields of `LayerWeights`."""
    hidden, dim = model.hidden_size, model.head_dim
    layer, rotated = f"model.layers.{index}", model.query_width + model.kv_width
    blocks, names = model.blocks, model.names
    attention = f"{layer}.self_attn"
    q, k, v = slice(model.query_width), slice(model.query_width, rotated), slice(rotated, None)

    def qkv(kind: str, *rest: int) -> Layout:
        parts = {
            f"{attention}.q_proj.{kind}": Part((model.query_width, *rest), q, dim),
            f"{attention}.k_proj.{kind}": Part((model.kv_width, *rest), k, dim),
            f"{attention}.v_proj.{kind}": Part((model.kv_width, *rest), v),
        }
        return Layout((model.qkv_width, *rest), parts)

    layouts = {
        "qkv": qkv("weight", hidden),
        "output": whole(f"{attention}.o_proj.weight", hidden, model.query_width),
        "attention_norm_weight": norm_layout(model, f"{layer}.input_layernorm.weight"),
        "mlp_norm_weight": norm_layout(model, f"{layer}.{names.mlp_norm}.weight"),
    }
    if blocks.experts and index in blocks.experts.layers:
        layouts |= _expert_layouts(model, blocks.experts, layer)
    else:
        layouts |= _mlp_layouts(model, f"{layer}.mlp")
    if blocks.qkv_bias:
        layouts["qkv_bias"] = qkv("bias")
    if blocks.output_bias:
        layouts["output_bias"] = whole(f"{attention}.o_proj.bias", hidden)
    if blocks.sinks:
        layouts["sinks"] = whole(f"{attention}.sinks", model.query_heads)
    if blocks.post_norms:
        for own, name in zip(("output", "down"), names.post_norms, strict=True):
            layouts[f"{own}_norm_weight"] = norm_layout(model, f"{layer}.{name}.weight")
    if blocks.qk_norm:
        norms = {
            f"{attention}.q_norm.weight": Part((dim,), q, dim, blocks.norm_offset),
            f"{attention}.k_norm.weight": Part((dim,), k, dim, blocks.norm_offset),
        }
        layouts["qk_norm_weight"] = Layout((rotated,), norms)
    return layouts
