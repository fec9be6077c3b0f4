"""The model that a `config.json` describes, or why it cannot be run."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from stepgraph.graphs.model.config import attention_fields, flag, required
from stepgraph.kernels.geometry import MAX_HEAD_DIM, MAX_HEADS
from stepgraph.kernels.model.rows import MOST_HIDDEN, MOST_VOCABULARY
from stepgraph.runtime.dtypes import FLOAT32, HostArray

_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
# Each model_type's class, and what transformers assumes of a setting that the file leaves out.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": ("Qwen2ForCausalLM", _QWEN),
    "qwen3": ("Qwen3ForCausalLM", _QWEN | {"head_dim": 128}),
}
_ONLY_VALUES = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "quantization_config": None,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "per_layer_config": None,
    "transformers_weights": "model.safetensors",
}
# All that these families know of their attention. Other families' keys must not change it.
_ATTENTION_KEYS = (
    *("num_attention_heads", "num_key_value_heads", "hidden_size", "head_dim", "num_hidden_layers"),
    *("sliding_window", "use_sliding_window", "max_window_layers", "layer_types"),
)


@dataclass(frozen=True)
class Architecture:
    hidden: int
    inner: int
    vocabulary: int
    query_heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int | None, ...]  # one for each layer
    frequencies: tuple[float, ...]  # of RoPE, in radians a token
    epsilon: float
    max_positions: int
    qkv_bias: bool
    head_norm: bool
    tied: bool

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
        """How many a step reads for a row of this length."""
        return 2 * self.kv_width * sum(min(length, each or length) for each in self.windows)


def _positive(settings: dict[str, Any], name: str, default: float | None = None) -> float:
    value: Any = settings.get(name, default)
    if type(value) not in (int, float) or not 1e-15 <= value <= 1e15:
        raise ValueError(f"{name} must be a positive number from 1e-15 to 1e15, got {value!r:.60}")
    return float(value)


def _refuse_others(settings: dict[str, Any]) -> None:
    for name, only in _ONLY_VALUES.items():
        if settings.get(name) not in (None, only):
            remedy = "" if only is None else f": only {only!r} is"
            raise ValueError(f"{name} {settings[name]!r:.60} is not supported{remedy}")


def _llama3(frequencies: HostArray, rope: dict[str, Any], trained_length: float) -> HostArray:
    """Slow features are slowed by `factor`, fast ones kept, and those between are blended."""
    low, high = _positive(rope, "low_freq_factor"), _positive(rope, "high_freq_factor")
    if high <= low:
        raise ValueError(f"high_freq_factor {high} must be above low_freq_factor {low}")
    circles = trained_length * frequencies / math.tau
    kept = np.clip((circles - low) / (high - low), 0, 1)
    blended: HostArray = frequencies * (kept + (1 - kept) / _positive(rope, "factor"))
    return blended


def _frequencies(config: dict[str, Any], head_dim: int) -> tuple[float, ...]:
    name = "rope_parameters" if config.get("rope_scaling") in (None, {}) else "rope_scaling"
    rope = {} if config.get(name) is None else config[name]
    if not isinstance(rope, dict) or any(isinstance(each, dict) for each in rope.values()):
        raise ValueError(f"{name} must be one object for all layers, got {rope!r:.60}")
    _refuse_others(rope)
    theta = _positive(config | rope, "rope_theta", 10000)
    frequencies = theta ** -(np.arange(0, head_dim, 2) / head_dim)
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind == "llama3":
        # Unlike the others, this setting is taken from the top of the file first.
        key = "original_max_position_embeddings"
        trained = _positive(rope | config, key, config["max_position_embeddings"])
        frequencies = _llama3(frequencies, rope, trained)
    elif kind == "linear":
        frequencies /= _positive(rope, "factor")
    elif kind != "default":
        raise ValueError(
            f"{name} of type {kind!r:.60} is not supported: only default, linear and llama3 are"
        )
    return tuple(frequencies.astype(FLOAT32).tolist())


def _with_defaults(config: dict[str, Any]) -> dict[str, Any]:
    family = config.get("model_type")
    if not isinstance(family, str) or family not in _FAMILIES:
        raise ValueError(
            f"model_type {family!r:.60} is not supported: only {', '.join(_FAMILIES)} are"
        )
    name, defaults = _FAMILIES[family]
    if config.get("architectures") not in (None, [name]):
        raise ValueError(
            f"architectures {config['architectures']!r:.80} is not supported: only {name} is"
        )
    # Llama has no window and Mistral one for all layers, whatever else the file holds.
    unread = {"max_window_layers": None, "use_sliding_window": family == "mistral"}
    own = {"use_sliding_window": flag(config, "use_sliding_window")}
    return defaults | config | (own if family.startswith("qwen") else unread)


def _check_sizes(found: Architecture) -> None:
    if found.query_heads % found.kv_heads:
        raise ValueError(
            f"num_attention_heads {found.query_heads} is no multiple of num_key_value_heads "
            f"{found.kv_heads}"
        )
    for name, size, multiple, most in (
        ("num_attention_heads", found.query_heads, 1, MAX_HEADS),
        ("hidden_size", found.hidden, 8, MOST_HIDDEN),
        ("intermediate_size", found.inner, 8, 1 << 18),
        ("vocab_size", found.vocabulary, 1, MOST_VOCABULARY),
    ):
        if size % multiple or size > most:
            kind = f"a multiple of {multiple} " * (multiple > 1)
            raise ValueError(f"{name} {size} is not supported: it must be {kind}up to {most:,}")


def read_architecture(given: dict[str, Any]) -> Architecture:
    config = _with_defaults(given)
    _refuse_others(config)
    attention = attention_fields({key: config.get(key) for key in _ATTENTION_KEYS})
    head_dim, windows = attention["head_dim"], attention["windows"]
    if head_dim % 8 or head_dim > MAX_HEAD_DIM:
        raise ValueError(
            f"head_dim {head_dim} is not supported: it must be a multiple of 8 up to {MAX_HEAD_DIM}"
        )
    if len(windows) != config["num_hidden_layers"]:
        raise ValueError("layer_types other than full and sliding attention are not supported")
    found = Architecture(
        hidden=required(config, "hidden_size"),
        inner=required(config, "intermediate_size"),
        vocabulary=required(config, "vocab_size"),
        query_heads=attention["query_heads"],
        kv_heads=attention["kv_heads"],
        head_dim=head_dim,
        windows=windows,
        frequencies=_frequencies(config, head_dim),
        epsilon=_positive(config, "rms_norm_eps", 1e-6),
        max_positions=required(config, "max_position_embeddings"),
        qkv_bias=config["model_type"] == "qwen2",
        head_norm=config["model_type"] == "qwen3",
        tied=flag(config, "tie_word_embeddings"),
    )
    _check_sizes(found)
    return found
