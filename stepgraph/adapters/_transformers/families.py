"""What a config says about its model's layers, and why a `PagedCache` cannot take some models."""

import inspect
from typing import Any, NamedTuple

import transformers
from transformers import DynamicCache
from transformers.cache_utils import LinearAttentionLayer

from stepgraph.adapters._transformers.page_group import Reach
from stepgraph.kernels.attention.geometry import MAX_VALUE_DIM

ATTENTION = {"full_attention", "sliding_attention", "chunked_attention"}
_BOTH = {"hybrid", "hybrid_sliding"}
_STATE = {"linear_attention", "conv"}
_NEITHER = {"moe", "mlp"}

_WORKS_ON_KEYS = "its attention works on the cached keys or values itself"
_BIAS = "it adds a position bias to the scores"
_OWN_ATTENTION = "its attention does not follow attn_implementation"
_NO_CACHE = "it stores no keys in a Cache"
# What nothing in a config shows. test_transformers_table.py runs all the others.
_REFUSED = {
    **dict.fromkeys(("diffllama", "doge", "jetmoe"), _WORKS_ON_KEYS),
    **dict.fromkeys(("rwkv", "xlnet", "xlstm", "openai-gpt", "reformer"), _NO_CACHE),
    **dict.fromkeys(("inkling_text", "inkling2_text", "inkling2_loop_text"), _BIAS),
    **dict.fromkeys(("gemma4_assistant", "gemma4_unified_assistant"), _NO_CACHE),
    "blt": "it is several stacks of layers",
    "git": _OWN_ATTENTION,
    "minimax": "it has a cache class of its own",
    "recurrent_gemma": "it keeps its recurrent states in its modules",
}


class Layout(NamedTuple):
    """By the index of a layer in the library's cache."""

    reaches: dict[int, Reach]  # of the layers that store keys
    states: dict[int, int]  # how many a layer has, if any
    latent: bool  # whether the model caches compressed keys, and expands them for attention


def layer_kinds(config: Any) -> list[str]:
    return list(getattr(config.get_text_config(decoder=True), "layer_types", None) or ())


def read_layout(config: Any) -> Layout:
    """Windows are the library's cache's, since some models, such as Moshi, leave them to it."""
    kinds, text = dict(enumerate(layer_kinds(config))), config.get_text_config(decoder=True)
    layout = Layout({}, {}, getattr(text, "kv_lora_rank", None) is not None)
    for index, layer in enumerate(DynamicCache(config=config).layers):
        if kinds.get(index) in _NEITHER:
            continue
        if isinstance(layer, LinearAttentionLayer):
            layout.states[index] = layer.number_of_states
        if isinstance(layer, transformers.DynamicLayer):
            span, chunked = getattr(layer, "sliding_window", None), "chunked_attention"
            layout.reaches[index] = (
                Reach(chunk=span) if kinds.get(index) == chunked else Reach(span)
            )
    return layout


def check_family(config: Any) -> None:
    text = config.get_text_config(decoder=True)
    if reason := _listed_refusal(config) or _listed_refusal(text) or _refusal(text):
        raise ValueError(f"a PagedCache cannot take this config ({config.model_type}): {reason}")


def _is_builtin(config: Any) -> bool:
    """Remote code may have the name of one of the library's families, and work otherwise."""
    return type(config).__module__.startswith("transformers.models.")


def _listed_refusal(config: Any) -> str | None:
    return _REFUSED.get(config.model_type) if _is_builtin(config) else None


def _refusal(config: Any) -> str | None:
    kinds = set(layer_kinds(config))
    if others := sorted(kinds - ATTENTION - _BOTH - _STATE - _NEITHER):
        return f"it has layers of kind {others[0]}, which cannot be paged"
    if kinds and not kinds & (ATTENTION | _BOTH):
        return "it has no attention layer"
    models = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if _is_builtin(config) and type(config) in models:
        source = inspect.getmodule(models[type(config)])
        if not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
            return _OWN_ATTENTION
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    names = "head_dim", "qk_head_dim", "v_head_dim"
    widest = max(getattr(layer, name, None) or 0 for layer in layers for name in names)
    if widest > MAX_VALUE_DIM:
        return f"it has heads of size {widest}, and the most is {MAX_VALUE_DIM}"
    return None
