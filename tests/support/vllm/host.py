"""Imports vLLM or skips. With no GPU, it makes vLLM's CUDA wheel run on the CPU.

That takes its CPU platform, with Triton's interpreter for its own kernels. So the scheduler and
the model runners are the ones that drive a GPU.
"""

import importlib.metadata
import os

import pytest

import stepgraph as sg

from support.vllm import INSTALLED

if not INSTALLED:
    pytest.skip("vLLM is not installed", allow_module_level=True)

OLDEST = importlib.metadata.version("vllm").startswith("0.26.")
DEVICE = "cuda" if sg.gpu_count() else "cpu"  # vLLM has one platform in a process
MARKS = [pytest.mark.slow, *[pytest.mark.gpu] * (DEVICE == "cuda")]

if DEVICE == "cpu":
    # With no device visible, vLLM keeps a Triton that has no driver.
    os.environ.update(VLLM_TARGET_DEVICE="cpu", TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")

    import torch
    import vllm.platforms
    import vllm.utils.torch_utils
    from vllm.platforms.cpu import CpuPlatform
    from vllm.platforms.interface import DeviceCapability

    class HostPlatform(CpuPlatform):
        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            """The chosen backend if it accepts the layer, as on a GPU. The CPU's has no choice."""
            asked = {"device_capability": DeviceCapability(9, 0), **attn_selector_config._asdict()}
            backend = selected_backend.get_class()
            if reasons := backend.validate_configuration(**asked):
                raise ValueError(reasons)
            return ".".join(backend.full_cls_name())

        @classmethod
        def check_and_update_config(cls, vllm_config):
            scheduler, cache = vllm_config.scheduler_config, vllm_config.cache_config
            asked = scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens
            caching = cache.enable_prefix_caching
            super().check_and_update_config(vllm_config)  # which turns these off for MLA
            scheduler.enable_chunked_prefill, scheduler.max_num_batched_tokens = asked
            cache.enable_prefix_caching = caching
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # so that ranks inherit all this

        @classmethod
        def import_kernels(cls):
            torch.ops._C.init_cpu_memory_env = lambda nodes: None
            # Looked up as a layer is built, but not called while custom operators are off.
            for name in ("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul"):
                setattr(torch.ops._C, name, None)

    vllm.platforms._current_platform = HostPlatform()
    vllm.utils.torch_utils.PIN_MEMORY = False  # it was decided before the platform changed

    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False  # the one kernel that the interpreter cannot run

    if OLDEST:
        from vllm.v1.attention.backends.mla.prefill import registry

        registry.register_mla_prefill_backend(
            registry.MLAPrefillBackendEnum.FLASH_ATTN, "support.vllm.prompts.WholePrompts"
        )
