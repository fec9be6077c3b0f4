"""The shapes of the models that the benchmarks run, and random weights for them."""

import functools
import itertools
from typing import Any

import numpy as np

import stepgraph as sg
from stepgraph.engine.loading.architecture import Architecture, read_architecture
from stepgraph.engine.loading.layout import is_matrix, layer_layouts
from stepgraph.engine.loading.weights import LayerWeights, ModelWeights, held_as, rope_frequencies
from stepgraph.kernels.grouped.formats import Encoding, Matrix, WeightFormat, with_zero_points
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT8, FLOAT32, UINT8, HostArray
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.measure.random_fill import fill_normal

Config = dict[str, Any]
Shape = tuple[int, ...]

# The standard deviation of each format's random numbers, before their scales.
_DEVIATIONS = {WeightFormat.FP8: 1, WeightFormat.MXFP4: 2.9, WeightFormat.INT4: 4.6}


def _config(layers: int, hidden: int, intermediate: int, **others: Any) -> Config:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": intermediate}
    usual = {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}
    fixed = {"model_type": "llama", "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    return fixed | usual | sizes | others


_8B = _config(32, 4096, 14336)
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_QWEN3_MOE = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "decoder_sparse_step": 1,
    "norm_topk_prob": True,
}
_GPT_OSS = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "num_attention_heads": 64,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "quantization_config": {"quant_method": "mxfp4"},
}
_ALTERNATING = ["sliding_attention", "full_attention"]
_TINY_EXPERTS = {
    "vocab_size": 1024,
    "num_attention_heads": 32,
    "head_dim": 8,
    "num_local_experts": 8,
}
CONFIGS = {
    "1b": _config(16, 2048, 8192),
    "8b": _8B,
    "8b-fp8": _8B | {"quantization_config": _FP8},
    "8b-int4": _8B | {"quantization_config": _INT4},
    "30b-a3b": _config(48, 2048, 6144, **_QWEN3_MOE),
    "30b-a3b-12": _config(12, 2048, 6144, **_QWEN3_MOE),
    "gpt-oss-20b": _config(24, 2880, 2880, **_GPT_OSS, layer_types=_ALTERNATING * 12),
    "tiny": _config(2, 256, 512, vocab_size=1024),
    "tiny-experts": _config(2, 256, 128, **_GPT_OSS | _TINY_EXPERTS, layer_types=_ALTERNATING),
}
MODELS = {name: read_architecture(config) for name, config in CONFIGS.items()}


def _scales(encoding: Encoding, shape: Shape) -> HostArray:
    scale = shape[-1] ** -0.5 / _DEVIATIONS[encoding.format]
    own = encoding.shapes(shape)[1]
    if encoding.format is WeightFormat.MXFP4:
        return np.full(own, 127 + round(np.log2(scale)), UINT8)
    scales = np.full(own, scale, FLOAT32)
    if encoding.format is WeightFormat.FP8:
        return scales
    return with_zero_points(scales, np.random.default_rng(0).integers(7, 9, own))  # for a mean of 0


def random_weights(model: Architecture, device: Device) -> ModelWeights:
    """Scaled so that each matrix keeps the variance of its input. The embedding is the LM head."""
    seeds, rng = itertools.count(10), np.random.default_rng(0)
    norm_weight = sg.asarray(rng.normal(1, 0.02, model.hidden_size).astype(FLOAT32), device)

    def plain(shape: Shape) -> sg.Array:
        array = sg.empty(shape, BFLOAT16, device)
        return fill_normal(array, next(seeds), deviation=shape[-1] ** -0.5)

    @functools.cache
    def nibbles(shape: Shape) -> HostArray:
        return rng.integers(0, 256, shape, UINT8)

    def small(shape: Shape, encoding: Encoding) -> Matrix:
        if encoding.format is WeightFormat.FP8:
            values = fill_normal(sg.empty(shape, FLOAT8, device), next(seeds)).view(UINT8)
        else:
            values = sg.asarray(nibbles(encoding.shapes(shape)[0]), device)
        return Matrix(values, sg.asarray(_scales(encoding, shape), device), encoding)

    def field(name: str, shape: Shape) -> Any:
        if name.endswith("norm_weight"):
            return (
                norm_weight
                if shape == norm_weight.shape
                else sg.asarray(np.ones(shape, FLOAT32), device)
            )
        if not is_matrix(name):
            return sg.asarray(rng.normal(0, 0.02, shape).astype(FLOAT32), device)
        # With experts, only they are small, as in gpt-oss.
        if model.scheme and (len(shape) == 3 or not model.blocks.experts):
            return small(shape, model.scheme.encoding)
        return held_as(name, plain(shape))

    layers = tuple(
        LayerWeights(
            **{name: field(name, x.shape) for name, x in layer_layouts(model, index).items()}
        )
        for index in range(len(model.windows))
    )
    embedding = plain((model.vocab_size, model.hidden_size))
    return ModelWeights(
        model, embedding, layers, norm_weight, embedding, rope_frequencies(model, device)
    )
