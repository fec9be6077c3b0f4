"""What sets one family of models apart: its settings, its blocks and its tensors' names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from stepgraph.engine.loading.config import MAX_INTERMEDIATE, required, size
from stepgraph.kernels.grouped.launch import Clamp
from stepgraph.kernels.grouped.routing import MAX_CHOICES, MAX_EXPERTS

Settings = dict[str, Any]

SILU = {"hidden_act": ("silu", "swish")}
NO_ATTENTION_BIAS = {"attention_bias": (False,)}
EXPERT_SETTINGS = "num_local_experts", "num_experts", "num_experts_per_tok"


@dataclass(frozen=True)
class Experts:
    count: int
    top_k: int
    width: int  # of each one's MLP
    layers: frozenset[int]  # the others have a dense MLP
    normalised: bool = True  # the router's softmax is over the chosen experts alone
    biased: bool = False  # both the router and the experts
    clamp: Clamp | None = None


def read_experts(config: Settings, width: str, **others: Any) -> Experts:
    """`width` is a setting's name."""
    name = "num_local_experts" if "num_local_experts" in config else "num_experts"
    count, every = size(config, name, MAX_EXPERTS), range(required(config, "num_hidden_layers"))
    top_k = size(config, "num_experts_per_tok", min(count, MAX_CHOICES))
    others.setdefault("layers", frozenset(every))
    return Experts(count, top_k, size(config, width, MAX_INTERMEDIATE, 8), **others)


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
    experts: Experts | None = None


@dataclass(frozen=True)
class Names:
    """Of modules within a layer."""

    mlp_norm: str = "post_attention_layernorm"
    post_norms: tuple[str, str] = "post_attention_layernorm", "post_feedforward_layernorm"
    moe: str = "mlp"
    router: str = "gate"
    # An expert's gate, up and down. If None, one tensor holds all the experts, [expert, in, out],
    # with each gate beside its up feature.
    expert: tuple[str, str, str] | None = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True, eq=False)
class Family:
    stem: str  # of transformers' class names
    blocks: Callable[[Settings], Blocks] = lambda _: Blocks()
    names: Names = field(default_factory=Names)
    settings: tuple[str, ...] = ()  # that it reads, beyond those of every family
    ignored: tuple[str, ...] = ()  # of those, the ones that its layers do not read
    supported: Mapping[str, tuple[Any, ...]] = field(default_factory=SILU.copy)  # settings' values
    rope_by_layer_type: bool = False
