"""Compiles CUDA source with NVRTC, through the disk cache. It needs no GPU."""

import hashlib
import json
import os
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from cuda.bindings import nvrtc

from stepgraph.runtime.jit import disk_cache as cache
from stepgraph.runtime.jit.toolchain import CompileError, toolchain

_OPTIONS = (
    "-std=c++17",
    "-default-device",  # CUTLASS leaves some functions unmarked, and so do we
    "--ptxas-options=--verbose",  # registers and spills, in the log
)
_INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


@dataclass(frozen=True)
class Source:
    text: str
    entry: str  # the kernel, as a C++ expression
    folders: tuple[Path, ...] = ()  # searched before CUTLASS's and CUDA's
    name: str = "kernel.cu"  # in error messages
    options: tuple[str, ...] = ()  # further ones for NVRTC


def _logged(pattern: str) -> "cached_property[int]":
    """A figure from ptxas's log, which may leave out those that are 0."""
    return cached_property(lambda self: int(x[1]) if (x := re.search(pattern, self.log)) else 0)


@dataclass(frozen=True)
class Binary:
    image: bytes
    symbol: str
    log: str

    registers = _logged(r"Used (\d+) registers")
    spilled_bytes = _logged(r"(\d+) bytes spill stores")
    stack_bytes = _logged(r"(\d+) bytes stack frame")
    static_shared_bytes = _logged(r"(\d+) bytes smem")


def _own_headers(text: bytes, folders: tuple[Path, ...], found: dict[Path, bytes]) -> None:
    """Adds to `found` every file of `folders` that `text` includes, at any depth."""
    for name in _INCLUDE.findall(text):
        for folder in folders:
            path = (folder / name.decode()).resolve()
            if path not in found and path.is_file():
                found[path] = path.read_bytes()
                _own_headers(found[path], tuple(dict.fromkeys((path.parent, *folders))), found)


def _cache_key(source: Source, architecture: str, kind: str) -> str:
    headers: dict[Path, bytes] = {}
    _own_headers(source.text.encode(), source.folders, headers)
    options = _OPTIONS + source.options
    inputs = toolchain().fingerprint, options, kind, source.text, source.entry, [*headers.values()]
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    return f"{re.sub(r'[^A-Za-z0-9_]', '_', Path(source.name).stem)}-{architecture}-{digest}"


def _read(program: Any, size_of: Any, get: Any) -> bytes:
    buffer = bytearray(size_of(program)[1])
    get(program, buffer)
    return bytes(buffer)


def _run_nvrtc(source: Source, architecture: str, kind: str) -> Binary:
    # The bindings, not cuda.core's Program, which needs a driver to make PTX.
    folders = (*source.folders, *toolchain().include_folders)
    flags = [
        *_OPTIONS,
        *source.options,
        f"-arch={architecture}",
        *(f"-I{folder}" for folder in folders),
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), source.name.encode(), 0, [], [])
    try:
        nvrtc.nvrtcAddNameExpression(program, source.entry.encode())
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), [*map(os.fsencode, flags)])
        raw_log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        log = raw_log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(
                f"{source.name} did not compile for {architecture} ({status.name}):\n{log}"
            )
        if kind == "ptx":
            image = _read(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
        else:
            image = _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        _, symbol = nvrtc.nvrtcGetLoweredName(program, source.entry.encode())
        return Binary(image, symbol.decode(), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def compile_source(source: Source, architecture: str, kind: str = "cubin") -> Binary:
    """`kind` is "cubin" or "ptx". Kernels load as cubins: an older driver rejects newer PTX."""
    key = _cache_key(source, architecture, kind)
    if (stored := cache.read(key)) is not None:
        header, _, image = stored.partition(b"\n")
        return Binary(image, *json.loads(header))
    binary = _run_nvrtc(source, architecture, kind)
    cache.write(key, json.dumps([binary.symbol, binary.log]).encode() + b"\n" + binary.image)
    return binary
