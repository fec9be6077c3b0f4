"""For the tests of the vLLM backend. Import `support.vllm.host` before anything of vLLM's."""

import importlib.util
from pathlib import Path


def has_part(path):
    """Without importing it. The benchmarks' peers may be a `vllm` package of only its kernels."""
    spec = importlib.util.find_spec("vllm")
    return bool(spec) and any(Path(x, path).exists() for x in spec.submodule_search_locations)


INSTALLED = has_part("v1/engine")
