"""What the backend declares to vLLM, which refuses anything else at start-up."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from stepgraph.adapters._vllm_backend.builder import StepgraphBuilder
from stepgraph.adapters._vllm_backend.formats import BY_TENSOR, KV_DTYPES, record_size
from stepgraph.adapters._vllm_backend.impl import StepgraphImpl
from stepgraph.adapters._vllm_backend.mla import LatentBuilder, LatentImpl
from stepgraph.kernels.attention.geometry import MAX_HEAD_DIM, MAX_VALUE_DIM
from stepgraph.kernels.attention.kv_cache import NVFP4_BLOCK

# The axes from the outermost in memory: of a layer's cache, and of one with layers as axis 0.
_STRIDE_ORDERS = {"NHD": ((0, 2, 1, 3), (1, 0, 3, 2, 4)), "HND": ((0, 1, 2, 3), (1, 2, 0, 3, 4))}


class _Backend(AttentionBackend):  # type: ignore[misc]
    """The base class declines sparse attention, encoders, and masks that are not causal."""

    supported_dtypes: ClassVar = [torch.bfloat16, torch.float16, torch.float32]
    quantised: ClassVar[Mapping[str, str]]
    max_head_size: ClassVar[int]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"  # vLLM looks this up in its enum

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        """Any size would run, but 0.26 gives a windowed layer the smallest that is declared."""
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.major >= 8)

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= cls.max_head_size

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any, **__: Any
    ) -> str | None:
        if not cls.supports_head_size(head_size):
            most = cls.max_head_size
            return f"stepgraph's heads are multiples of 8 up to {most}, got {head_size}"
        if kv_cache_dtype == "nvfp4" and head_size % NVFP4_BLOCK:
            return f"nvfp4 takes heads that are multiples of {NVFP4_BLOCK}, got {head_size}"
        like_the_model = kv_cache_dtype in (None, "auto", str(dtype).removeprefix("torch."))
        if like_the_model or (kv_cache_dtype in cls.quantised and dtype.itemsize == 2):
            return None
        return (
            "stepgraph's KV cache has the model's dtype, or under a 16-bit model "
            f"{', '.join(cls.quantised)}, got {kv_cache_dtype} under {dtype}"
        )


class StepgraphBackend(_Backend):
    max_head_size, quantised = MAX_VALUE_DIM, KV_DTYPES
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", *KV_DTYPES]
    forward_includes_kv_cache_update = True

    @staticmethod
    def get_impl_cls() -> type[StepgraphImpl]:
        return StepgraphImpl

    @staticmethod
    def get_builder_cls() -> type[StepgraphBuilder]:
        return StepgraphBuilder

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """Releases after 0.26 leave it to the backend to make room for scales."""
        mode = spec.kv_quant_mode
        if spec.state_content_bytes is not None or not (mode.is_nvfp4 or mode.is_per_token_head):
            return spec
        name = "nvfp4" if mode.is_nvfp4 else "fp8_per_token_head"
        return replace(spec, state_content_bytes=record_size(name, spec.head_size))

    # Only 0.26 asks for these two. Later releases lay the same cache out themselves.

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, num_kv_heads, block_size, record_size(cache_dtype_str, head_size)

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        from vllm.v1.attention.backends.utils import get_kv_cache_layout

        return _STRIDE_ORDERS[get_kv_cache_layout()][include_num_layers_dimension]


class LatentBackend(_Backend):
    max_head_size, quantised = MAX_HEAD_DIM, BY_TENSOR
    supported_kv_cache_dtypes: ClassVar = ["auto", "bfloat16", "float16", *BY_TENSOR]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> type[LatentImpl]:
        return LatentImpl

    @staticmethod
    def get_builder_cls() -> type[LatentBuilder]:
        return LatentBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int,
        block_size: int,
        num_kv_heads: int,
        head_size: int,
        cache_dtype_str: str = "auto",
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size

    @staticmethod
    def get_kv_cache_stride_order(include_num_layers_dimension: bool = False) -> tuple[int, ...]:
        return (1, 0, 2, 3) if include_num_layers_dimension else (0, 1, 2)


def __getattr__(name: str) -> type[_Backend]:
    """`ForModel` is the backend for the model being built.

    A plugin has one name in vLLM, whose backends are each either for MLA or not.
    """
    if name != "ForModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    model = getattr(get_current_vllm_config_or_none(), "model_config", None)
    return LatentBackend if model is not None and model.use_mla else StepgraphBackend
