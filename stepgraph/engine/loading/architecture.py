"""The model that a `config.json` describes, or why it cannot be run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.engine.families.family import Blocks, Family, Names
from stepgraph.engine.families.known import FAMILIES
from stepgraph.engine.loading.config import (
    MAX_INTERMEDIATE,
    MAX_LAYERS,
    count,
    parse_config,
    positive,
    refuse_others,
    required,
    size,
)
from stepgraph.engine.loading.quantization import read_scheme
from stepgraph.engine.loading.rope import Rope, read_rope
from stepgraph.engine.loading.schemes import Scheme
from stepgraph.kernels.attention.geometry import MAX_HEADS
from stepgraph.kernels.grouped.formats import STEP
from stepgraph.kernels.model.launch import MAX_HEAD_DIM, MAX_HIDDEN, MAX_VOCABULARY
from stepgraph.runtime.files import naming, read_object

MAX_POSITIONS = 1 << 24  # which float32 holds exactly, for RoPE
_HEADS = "forcausallm", "model", "textmodel"
_CLASSES = [family.stem.lower() + head for family in FAMILIES.values() for head in _HEADS]
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "per_layer_config": (),
    "transformers_weights": ("model.safetensors",),
}
# Only these reach transformers, which refuses odd values even in settings that change no reply.
_NULLABLE = "sliding_window", "num_key_value_heads", "head_dim", "eos_token_id"
_SETTINGS = (  # which transformers takes only if they are not null
    *("model_type", "hidden_size", "intermediate_size", "vocab_size", "num_hidden_layers"),
    *("num_attention_heads", "rms_norm_eps", "tie_word_embeddings", "tokenizer_class"),
    *("layer_types", "use_sliding_window", "max_window_layers", "max_position_embeddings"),
    *("rope_parameters", "rope_scaling", "rope_theta", "original_max_position_embeddings"),
)


@dataclass(frozen=True)
class Architecture:
    hidden_size: int
    intermediate_size: int  # of the dense MLPs, or 0 if there is none
    vocab_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    ropes: tuple[Rope, ...]  # one for all layers, or those of full and of sliding attention
    epsilon: float  # of RMSNorm
    max_positions: int
    tied: bool  # the LM head is the embedding
    blocks: Blocks
    names: Names
    scheme: Scheme | None  # of the checkpoint's small weights

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.kv_width

    def rope_of(self, layer: int) -> int:
        """Its index in `ropes`."""
        return len(self.ropes) - 1 if self.windows[layer] else 0

    def score_scale(self, layer: int) -> float | None:
        """None if it is the usual one."""
        gain, scale = self.ropes[self.rope_of(layer)].gain, self.blocks.score_scale
        return scale if gain == 1 else gain**2 * (scale or self.head_dim**-0.5)

    def cache_elements(self, length: int) -> int:
        """How many of the KV cache's a step reads for a row of this length."""
        return 2 * self.kv_width * sum(min(length, each or length) for each in self.windows)


def _windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    layers = size(config, "num_hidden_layers", MAX_LAYERS)
    window = count(config, "sliding_window") if config.get("sliding_window") else None
    kinds = config.get("layer_types") or ["sliding_attention"] * layers
    known = {"full_attention": None, "attention": None, "sliding_attention": window}
    if len(kinds) != layers or any(kind not in known for kind in kinds):
        raise ValueError(f"layer_types must be full or sliding attention for all {layers} layers")
    return tuple(known[kind] for kind in kinds)


def _ropes(config: dict[str, Any], family: Family, head_dim: int) -> tuple[Rope, ...]:
    settings = [config.get("rope_parameters", {})]
    if family.rope_by_layer_type:
        settings = [settings[0].get(kind, {}) for kind in ("full_attention", "sliding_attention")]
    for each in settings:
        refuse_others(each, _SUPPORTED_VALUES)
    return tuple(read_rope(each, head_dim) for each in settings)


def _supported_family(settings: dict[str, Any]) -> Family:
    if (name := settings.get("model_type")) not in [*FAMILIES]:
        raise ValueError(
            f"model_type {name!r:.60} is not supported: only {', '.join(FAMILIES)} are"
        )
    family, names = FAMILIES[name], settings.get("architectures") or []
    if not isinstance(names, list) or any(str(each).lower() not in _CLASSES for each in names):
        raise ValueError(
            f"architectures {names!r:.80} is not supported: only {family.stem}ForCausalLM is"
        )
    refuse_others(settings, {**family.supported, **_SUPPORTED_VALUES})
    return family


def read_architecture(config: dict[str, Any]) -> Architecture:
    """From settings as transformers gives them, with their defaults filled in."""
    family = FAMILIES[config["model_type"]]
    config = config | dict.fromkeys(family.ignored)
    hidden_size = size(config, "hidden_size", MAX_HIDDEN, 8)
    heads = size(config, "num_attention_heads", MAX_HEADS)
    if heads % (kv_heads := required(config, "num_key_value_heads")):
        raise ValueError(
            f"num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}"
        )
    config = config | {"head_dim": count(config, "head_dim") or hidden_size // heads}
    head_dim = size(config, "head_dim", MAX_HEAD_DIM, 8)
    ropes = _ropes(config, family, head_dim)
    trained = count(config, "max_position_embeddings") or MAX_POSITIONS
    windows, blocks = _windows(config), family.blocks(config)
    dense = blocks.experts is None or len(blocks.experts.layers) < len(windows)
    return Architecture(
        hidden_size=hidden_size,
        intermediate_size=size(config, "intermediate_size", MAX_INTERMEDIATE, 8) if dense else 0,
        vocab_size=size(config, "vocab_size", MAX_VOCABULARY),
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=windows,
        ropes=ropes,
        epsilon=positive(config, "rms_norm_eps", 1e-6),
        max_positions=min(max(trained, ropes[0].positions), MAX_POSITIONS),
        tied=bool(config.get("tie_word_embeddings")),
        blocks=blocks,
        names=family.names,
        scheme=read_scheme(config.get("quantization_config"), stacked=family.names.expert is None),
    )


def check_quantizable(model: Architecture) -> None:
    depths = {
        "hidden_size": model.hidden_size,
        "intermediate_size": model.intermediate_size,
        "num_attention_heads * head_dim": model.query_width,
        "the experts' intermediate_size": model.blocks.experts.width if model.blocks.experts else 0,
    }
    for name, depth in depths.items():
        if depth % STEP:
            raise ValueError(
                f"{name} {depth} is not supported with quantised weights: it must be a "
                f"multiple of {STEP}"
            )


def _for_transformers(settings: dict[str, Any], family: Family) -> dict[str, Any]:
    """Rewrites values that transformers 4 took and 5 refuses, and that files still have."""
    names = *_SETTINGS, *family.settings
    given = {name: settings[name] for name in names if settings.get(name) is not None}
    given |= {name: settings[name] for name in _NULLABLE if name in settings}
    if settings.get("num_key_value_heads", 0) is None and "num_attention_heads" in given:
        given["num_key_value_heads"] = given["num_attention_heads"]
    if settings.get("max_window_layers", 0) is None:
        given["max_window_layers"] = 0
    if settings.get("sliding_window") is False:
        given["sliding_window"] = None
    if settings.get("head_dim") and "hidden_size" in given:
        # Else Llama needs a multiple of the heads. `read_model` restores it.
        given["hidden_size"] = 0
    return given


def read_model(path: Path) -> tuple[Any, Architecture]:
    """transformers' config for a `config.json`, and the model that it describes."""
    settings = read_object(path)
    with naming(path):
        family = _supported_family(settings)  # before transformers is imported, which takes seconds
        config = parse_config(_for_transformers(settings, family))
        config.hidden_size = count(settings, "hidden_size") or config.hidden_size
        config.standardize_rope_params()  # as its models do again, once every setting is known
        model = read_architecture(
            config.to_dict() | {"quantization_config": settings.get("quantization_config")}
        )
        if model.scheme is not None:
            check_quantizable(model)
        return config, model
