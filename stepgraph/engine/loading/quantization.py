"""The scheme that a config's `quantization_config` names, or why it cannot be read."""

from collections.abc import Callable
from typing import Any

from stepgraph.engine.loading.config import flag, refuse_others
from stepgraph.engine.loading.schemes import Awq, Fp8, Gptq, Mxfp4, Packed, Scheme
from stepgraph.kernels.grouped.formats import STEP, WHOLE

Settings = dict[str, Any]


def _group(value: Any, name: str = "group_size") -> int:
    if value == -1:
        return WHOLE
    if type(value) is not int or not STEP <= value <= WHOLE or value.bit_count() > 1:
        raise ValueError(
            f"{name} {value!r:.60} is not supported: only powers of two from {STEP} are"
        )
    return value


def _blocks(scale_name: str, settings: Settings, name: str) -> Fp8:
    block = settings.get(name)
    if not (isinstance(block, list) and len(block) == 2):
        raise ValueError(f"{name} must be two sizes, got {block!r:.60}")
    return Fp8(scale_name, *(_group(each, name) for each in block))


def _object(value: Any, name: str) -> Settings:
    if not isinstance(value, dict):
        raise ValueError(f"{name} must be an object, got {value!r:.60}")
    return value


def _fp8(settings: Settings) -> Scheme:
    refuse_others(settings, {"fmt": ("e4m3",), "scale_fmt": ("float",), "expert_dtype": ("fp8",)})
    if settings.get("weight_block_size") is None:
        return Fp8(".weight_scale")
    return _blocks(".weight_scale_inv", settings, "weight_block_size")  # it too multiplies


def _awq(settings: Settings) -> Scheme:
    gemm = "gemm", "GEMM"
    refuse_others(settings, {"bits": (4,), "zero_point": (True,), "version": gemm, "format": gemm})
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend 'llm-awq' is not supported")
    return Awq(_group(settings.get("group_size", 128)))


def _gptq(settings: Settings) -> Scheme:
    formats = dict.fromkeys(("checkpoint_format", "format"), ("gptq", "gptq_v2"))
    refuse_others(
        settings, {"bits": (4,), "pack_dtype": ("int32",), "is_marlin_format": (False,), **formats}
    )
    group = _group(settings.get("group_size", 128))
    if group != WHOLE and not flag(settings, "static_groups"):
        refuse_others(settings, {"desc_act": (False,)})  # a group's weights would not be adjacent
    if not all(each.startswith("-:") for each in _object(settings.get("dynamic") or {}, "dynamic")):
        raise ValueError("dynamic is not supported, except to leave modules out")
    return Gptq(group, zero_offset=int("gptq_v2" not in map(settings.get, formats)))


def _compressed_group(group: Settings, stored: Any) -> Scheme:
    weights = _object(group.get("weights"), "weights")
    given = {"type": "int", "num_bits": 8, "strategy": "tensor"} | {
        name: x for name, x in weights.items() if x is not None
    }
    given["format"], strategy = group.get("format") or stored or "dense", given["strategy"]
    if given["type"] == "float":
        formats, strategies = ("float-quantized", "naive-quantized"), ("channel", "tensor", "block")
        refuse_others(
            given,
            {"num_bits": (8,), "symmetric": (True,), "strategy": strategies, "format": formats},
        )
        if strategy == "block":
            return _blocks(".weight_scale", given, "block_structure")
        return Fp8(".weight_scale", 1 if strategy == "channel" else WHOLE)
    supported = {
        "type": ("int",),
        "num_bits": (4,),
        "format": ("pack-quantized",),
        "strategy": ("group", "channel"),
    }
    refuse_others(given, {**supported, "actorder": ("weight", "static", False)})
    size = WHOLE if strategy == "channel" else _group(given.get("group_size"))
    return Packed(size, flag(given, "symmetric", True))


def _compressed_tensors(settings: Settings) -> Scheme:
    refuse_others(settings, {"transform_config": ({},)})
    sparsity = _object(settings.get("sparsity_config") or {}, "sparsity_config")
    if sparsity.get("format", "dense") != "dense":
        raise ValueError(f"sparsity_config of format {sparsity['format']!r:.60} is not supported")
    groups = _object(settings.get("config_groups"), "config_groups")
    schemes = {
        _compressed_group(_object(x, name), settings.get("format")) for name, x in groups.items()
    }
    if len(schemes) != 1:
        raise ValueError(f"config_groups with {len(schemes)} schemes is not supported: only one is")
    return schemes.pop()


_METHODS: dict[str, Callable[[Settings], Scheme]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": lambda _: Fp8(".weight_scale", 1),
    "fp8": _fp8,
    "gptq": _gptq,
    "mxfp4": lambda _: Mxfp4(),
}


def read_scheme(settings: Any, *, stacked: bool) -> Scheme | None:
    """`stacked` is whether one tensor holds all the experts, which is so for MXFP4 alone."""
    if settings is None:
        return None
    method = _object(settings, "quantization_config").get("quant_method")
    methods = [each for each in _METHODS if (each == "mxfp4") == stacked]
    try:
        if method not in methods:
            raise ValueError(
                f"quant_method {method!r:.60} is not supported: this model_type takes "
                f"{', '.join(methods)}"
            )
        return _METHODS[method](settings)
    except ValueError as error:
        raise ValueError(f"quantization_config: {error}") from None
