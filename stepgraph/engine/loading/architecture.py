"""The model that a `config.json` describes, or why it cannot be run."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.engine.loading.config import MAX_LAYERS, count, parse_config, positive, required
from stepgraph.engine.loading.rope import read_rope
from stepgraph.kernels.attention.geometry import MAX_HEADS
from stepgraph.kernels.model.launch import MAX_HEAD_DIM, MAX_HIDDEN, MAX_VOCABULARY
from stepgraph.runtime.files import naming, read_object

MAX_POSITIONS = 1 << 24  # which float32 holds exactly, for RoPE
# To transformers, a Mistral with `layer_types` is a Ministral.
_FAMILIES = "llama", "mistral", "ministral", "qwen2", "qwen3"
_CLASSES = [family + head for family in _FAMILIES for head in ("forcausallm", "model")]
_SUPPORTED_VALUES: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "quantization_config": (),
    "partial_rotary_factor": (1,),
    "is_causal": (True,),
    "per_layer_config": (),
    "transformers_weights": ("model.safetensors",),
}
# The other families' layers do not read these settings.
_BIASES = {"llama": ("attention_bias", "mlp_bias"), "qwen3": ("attention_bias",)}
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
    intermediate_size: int
    vocab_size: int
    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # each layer's sliding window
    frequencies: tuple[float, ...]  # of RoPE, in radians a token
    score_scale: float | None  # of attention, if it is not the usual one
    epsilon: float  # of RMSNorm
    max_positions: int
    qkv_bias: bool
    qk_norm: bool
    tied: bool  # the LM head is the embedding

    @property
    def query_width(self) -> int:
        return self.query_heads * self.head_dim

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def qkv_width(self) -> int:
        return self.query_width + 2 * self.kv_width

    def cache_elements(self, length: int) -> int:
        """How many of the KV cache's a step reads for a row of this length."""
        return 2 * self.kv_width * sum(min(length, each or length) for each in self.windows)


def _size(config: dict[str, Any], name: str, limit: int, multiple: int = 1) -> int:
    if (size := required(config, name)) % multiple or size > limit:
        kind = f"a multiple of {multiple} " * (multiple > 1)
        raise ValueError(f"{name} {size} is not supported: it must be {kind}up to {limit:,}")
    return size


def _refuse_others(settings: dict[str, Any], supported: dict[str, tuple[Any, ...]]) -> None:
    for name, only in supported.items():
        if settings.get(name) not in (None, *only):
            remedy = f": only {only[0]!r} is" if only else ""
            raise ValueError(f"{name} {settings[name]!r:.60} is not supported{remedy}")


def _windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    layers = _size(config, "num_hidden_layers", MAX_LAYERS)
    # Llama has no window, whatever the file holds.
    windowed = config["model_type"] != "llama" and config.get("sliding_window")
    window = count(config, "sliding_window") if windowed else None
    kinds = config.get("layer_types") or ["sliding_attention"] * layers
    known = {"full_attention": None, "attention": None, "sliding_attention": window}
    if len(kinds) != layers or any(kind not in known for kind in kinds):
        raise ValueError(f"layer_types must be full or sliding attention for all {layers} layers")
    return tuple(known[kind] for kind in kinds)


def _check_supported(settings: dict[str, Any]) -> None:
    if (family := settings.get("model_type")) not in _FAMILIES:
        raise ValueError(
            f"model_type {family!r:.60} is not supported: only {', '.join(_FAMILIES)} are"
        )
    names = settings.get("architectures") or []
    if not isinstance(names, list) or any(str(each).lower() not in _CLASSES for each in names):
        raise ValueError(
            f"architectures {names!r:.80} is not supported: only {family.title()}ForCausalLM is"
        )
    _refuse_others(settings, _SUPPORTED_VALUES | dict.fromkeys(_BIASES.get(family, ()), (False,)))


def read_architecture(config: dict[str, Any]) -> Architecture:
    """From settings as transformers gives them, with their defaults filled in."""
    hidden_size = _size(config, "hidden_size", MAX_HIDDEN, 8)
    heads = _size(config, "num_attention_heads", MAX_HEADS)
    if heads % (kv_heads := required(config, "num_key_value_heads")):
        raise ValueError(
            f"num_attention_heads {heads} is no multiple of num_key_value_heads {kv_heads}"
        )
    config = config | {"head_dim": count(config, "head_dim") or hidden_size // heads}
    head_dim = _size(config, "head_dim", MAX_HEAD_DIM, 8)
    _refuse_others(rope_settings := config.get("rope_parameters", {}), _SUPPORTED_VALUES)
    rope = read_rope(rope_settings, head_dim)
    positions = max(count(config, "max_position_embeddings") or MAX_POSITIONS, rope.positions)
    return Architecture(
        hidden_size=hidden_size,
        intermediate_size=_size(config, "intermediate_size", 1 << 18, 8),
        vocab_size=_size(config, "vocab_size", MAX_VOCABULARY),
        query_heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        windows=_windows(config),
        frequencies=rope.frequencies,
        score_scale=None if rope.gain == 1 else rope.gain**2 / head_dim**0.5,
        epsilon=positive(config, "rms_norm_eps", 1e-6),
        max_positions=min(positions, MAX_POSITIONS),
        qkv_bias=config["model_type"] == "qwen2",
        qk_norm=config["model_type"] == "qwen3",
        tied=bool(config.get("tie_word_embeddings")),
    )


def _for_transformers(settings: dict[str, Any]) -> dict[str, Any]:
    """Rewrites values that transformers 4 took and 5 refuses, and that files still have."""
    given = {name: settings[name] for name in _SETTINGS if settings.get(name) is not None}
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
        _check_supported(settings)  # before transformers is imported, which takes seconds
        config = parse_config(_for_transformers(settings))
        config.hidden_size = count(settings, "hidden_size") or config.hidden_size
        config.standardize_rope_params()  # as its models do again, once every setting is known
        return config, read_architecture(config.to_dict())
