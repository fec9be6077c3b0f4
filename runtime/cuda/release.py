"""All that differs between CUDA 12 and 13. The installed `cuda.bindings` says which is in use."""

import ctypes
import threading
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from cuda import pathfinder
from cuda.bindings import driver

MAJOR = int(driver.CUDA_VERSION) // 1000
_IS_12 = MAJOR == 12

OLDEST_NVRTC = (12, 8) if _IS_12 else (13, 0)
OLDEST_DRIVER = 570 if _IS_12 else 580
OTHERWISE = "" if _IS_12 else ", or on CUDA 12.8 or 12.9 pip install 'stepgraph[cu12]'"
API_VERSION = 12080 if _IS_12 else 13000  # whose signatures the calls by ctypes use

# A header of each package, with CCCL's last. CUDA 13 puts the crt headers in the runtime's folder.
HEADERS = {
    "cudart": "cuda_runtime_api.h",
    **({"crt": "crt/host_defines.h"} if _IS_12 else {}),
    "cccl": "cuda/std/__cccl/version.h",
}

# CUDA 13 gave the plain names to the forms that have edge data.
_WITH_EDGE_DATA = (
    "cuGraphAddDependencies_v2",
    "cuGraphAddNode_v2",
    "cuGraphNodeGetDependencies_v2",
    "cuGraphNodeGetDependentNodes_v2",
    "cuGraphRemoveDependencies_v2",
    "cuStreamGetCaptureInfo_v3",
)

_REQUIREMENTS_13 = {
    "nvrtc": "nvidia-cuda-nvrtc==13.*",
    "cublas": "stepgraph[generate]",
    "cudart": "nvidia-cuda-runtime==13.*",
    "cccl": "nvidia-cuda-cccl>=13.0,<13.2",
}
_FILES_12 = {  # a package, and a path in it
    "nvrtc": ("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"),
    "cublas": ("nvidia-cublas-cu12", "nvidia/cublas/lib/libcublas.so.12"),
    "cudart": ("nvidia-cuda-runtime-cu12", "nvidia/cuda_runtime/include"),
    "crt": ("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/include"),
    "cccl": ("nvidia-cuda-cccl-cu12", "nvidia/cuda_cccl/include"),
}


def driver_bindings() -> Any:
    """`cuda.bindings.driver`, under CUDA 13's names."""
    if not _IS_12:
        return driver
    renamed = {name.rpartition("_")[0]: getattr(driver, name) for name in _WITH_EDGE_DATA}
    return SimpleNamespace(**vars(driver) | renamed)


def install_command(part: str) -> str:
    if not _IS_12:
        return f"pip install '{_REQUIREMENTS_13[part]}'"
    return "pip install nvidia-cublas-cu12" if part == "cublas" else "pip install 'stepgraph[cu12]'"


def _installed_12(part: str) -> Path | None:
    """CUDA 13's packages are always installed too, and pathfinder would take those."""
    from importlib import metadata  # here, so that importing stepgraph stays quick

    package, path = _FILES_12[part]
    try:
        return Path(str(metadata.distribution(package).locate_file(path)))
    except metadata.PackageNotFoundError:
        return None


# NVRTC is loaded before its builtins, so another thread could compile between the two.
_loading = threading.Lock()


def load_library(part: str) -> str | None:
    """Its path, or None if it is missing. One that the process has loaded already is kept."""
    if _IS_12:
        if (path := _installed_12(part)) is None:
            return None
        ctypes.CDLL(str(path))
    try:
        with _loading:
            return str(pathfinder.load_nvidia_dynamic_lib(part).abs_path)
    except pathfinder.DynamicLibNotFoundError:
        return None


def header_folder(part: str) -> Path | None:
    if _IS_12:
        return _installed_12(part)
    found = pathfinder.find_nvidia_header_directory(part)
    return None if found is None else Path(found)
