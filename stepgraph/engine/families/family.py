"""What sets one family of models apart: its settings, its blocks and its tensors' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

SILU = {"hidden_act": ("silu", "swish")}
NO_ATTENTION_BIAS = {"attention_bias": (False,)}


@dataclass(frozen=True)
class Blocks:
    """The defaults are Llama's."""

    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: bool = False
    sinks: bool = False
    score_scale: float | None = None  # in place of head_dim ** -0.5
    gelu: bool = False  # in its tanh form, in place of SiLU
    post_norms: bool = False  # of attention's and the MLP's results, before they are added
    norm_offset: float = 0  # added to every RMSNorm's stored weight
    embedding_scale: float = 1


@dataclass(frozen=True)
class Names:
    """Of modules within a layer."""

    mlp_norm: str = "post_attention_layernorm"
    post_norms: tuple[str, str] = "post_attention_layernorm", "post_feedforward_layernorm"


@dataclass(frozen=True, eq=False)
class Family:
    stem: str  # of transformers' class names
    blocks: Callable[[Settings], Blocks] = lambda _: Blocks()
    names: Names = field(default_factory=Names)
    settings: tuple[str, ...] = ()  # that it reads, beyond those of every family
    ignored: tuple[str, ...] = ()  # of those, the ones that its layers do not read
    supported: Mapping[str, tuple[Any, ...]] = field(default_factory=SILU.copy)  # settings' values
    rope_by_layer_type: bool = False
