"""A user's CUDA source as a `Template`, checked against its signature as it compiles."""

import ctypes
import json
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.dtypes import BFLOAT16, BY_NAME, FLOAT8, FLOAT8_E5M2, DType
from stepgraph.runtime.jit.compiler import Binary, Source, compile_source
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.jit.toolchain import CompileError

_DECLARATION = re.compile(r"\s*(const\s+)?(\w+)\s*(?:(\*)|\[([\w\s,]*)\])?\s*")

_MISMATCH = re.compile(r'static assertion failed with "signature: ([^"]*)"')
_FIRST_WITH_PROGRAMMATIC_EDGES = 90


@dataclass(frozen=True)
class Parameter:
    name: str
    field: str  # in the argument struct: not `name`, which could be one that ctypes reserves
    declaration: str
    dtype: DType
    is_array: bool
    is_const: bool
    is_dense: bool
    extents: tuple[int | str, ...]  # numbers, or the names of integer parameters

    @cached_property
    def kind(self) -> str:
        """As in user_kernel.cuh."""
        return {BFLOAT16: "B", FLOAT8: "E", FLOAT8_E5M2: "W"}.get(self.dtype, self.dtype.kind)

    @cached_property
    def _bits(self) -> DType | None:
        """The integer type that carries a float which ctypes lacks."""
        size = self.dtype.itemsize
        return np.dtype(f"u{size}") if self.kind in "fBEW" and size < 4 else None

    @cached_property
    def _range(self) -> tuple[float, float]:
        if self.kind in "iu":
            return np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        largest = float(ml_dtypes.finfo(self.dtype).max)
        return -largest, largest

    @cached_property
    def _as_it_is(self) -> tuple[Any, float, float]:
        """The type and range of the values that need no more checks, for replays' sake."""
        if self.kind == "b" or self._bits is not None:
            return None, 0, 0
        return int if self.kind in "iu" else float, *self._range

    @property
    def ctype(self) -> Any:
        if self.is_array:
            return ctypes.c_void_p
        return np.ctypeslib.as_ctypes_type(self.dtype if self._bits is None else self._bits)

    def encode(self, value: Any) -> Any:
        """A number as the parameter's field takes it."""
        exact, least, most = self._as_it_is
        if type(value) is exact and least <= value <= most:
            return value
        if self.kind == "b":
            if not isinstance(value, bool | np.bool_):
                raise TypeError(f"{self.name} must be a bool, got {type(value).__name__}")
            return bool(value)
        whole = self.kind in "iu"
        if type(value) is not (int if whole else float):
            fits = isinstance(value, numbers.Integral if whole else (numbers.Real, self.dtype.type))
            if not fits or isinstance(value, bool):
                wanted = "an integer" if whole else "a number"
                raise TypeError(f"{self.name} must be {wanted}, got {type(value).__name__}")
            value = int(value) if whole else float(value)
        least, most = self._range
        if not least <= value <= most and (whole or math.isfinite(value)):
            raise ValueError(f"{self.name} must fit in {self.dtype}, got {value}")
        return value if self._bits is None else int(np.array(value, self.dtype).view(self._bits))

    def decode(self, held: Any) -> Any:
        return held if self._bits is None else float(np.array(held, self._bits).view(self.dtype))


def _parse(index: int, name: str, declaration: str) -> Parameter:
    if not (isinstance(name, str) and name.isidentifier() and isinstance(declaration, str)):
        raise TypeError(f"signature must map names to types, got {name!r}: {declaration!r}")
    match = _DECLARATION.fullmatch(declaration)
    if match is None or match[2] not in BY_NAME:
        raise ValueError(
            f'signature[{name!r}] must be like "int32", "float32*" or "const bfloat16[rows, 128]", '
            f"with one of {', '.join(BY_NAME)}; got {declaration!r}"
        )
    const, dtype, star, axes = match[1], BY_NAME[match[2]], match[3], match[4]
    words = [word.strip() for word in axes.split(",")] if axes and axes.strip() else []
    extents = tuple(int(word) if word.isdecimal() else word for word in words)
    field, dense = f"field{index}", axes is not None
    is_array = dense or bool(star)
    return Parameter(name, field, declaration, dtype, is_array, bool(const), dense, extents)


def parse_signature(signature: Mapping[str, str]) -> tuple[Parameter, ...]:
    if not isinstance(signature, Mapping):
        raise TypeError(f"signature must map names to types, got {type(signature).__name__}")
    parameters = tuple(_parse(index, *item) for index, item in enumerate(signature.items()))
    integers = {each.name for each in parameters if each.kind in "iu" and not each.is_array}
    for parameter in parameters:
        for extent in parameter.extents:
            if isinstance(extent, str) and extent not in integers:
                raise ValueError(
                    f"signature[{parameter.name!r}] has the extent {extent!r}, which is neither "
                    "a number nor an integer parameter"
                )
    return parameters


def _assertions(entry: str, parameters: tuple[Parameter, ...]) -> str:
    def holds(function: str, rest: str, otherwise: str) -> str:
        call = f"stepgraph::signature::stepgraph_{function}(&{entry}{rest}"
        return f"static_assert({call}, {json.dumps(f'signature: {otherwise}')});\n"

    count = len(parameters)
    text = holds("count", f") == {count}", f"the kernel does not take {count} parameters")
    for index, each in enumerate(parameters):
        dtype = 256 * ord(each.kind) + each.dtype.itemsize
        given = f", {index}, {{{dtype}, {each.is_array:d}, {each.is_const:d}}})"
        text += holds("accepts", given, f"{each.name} is not {each.declaration} in the kernel")
    return text


@dataclass(frozen=True, eq=False, kw_only=True)
class UserTemplate(Template):
    """`name` is any C++ expression for a kernel, and each field of `arguments` is a parameter."""

    text: str
    folders: tuple[Path, ...]
    parameters: tuple[Parameter, ...]
    waits: bool

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(getattr(self.arguments, name).offset for name, _ in self.arguments._fields_)

    def source(self) -> Source:
        macros = "".join(f"#define {key} {value}\n" for key, value in self.config.items())
        text = (
            f'#include "user_kernel.cuh"\n{macros}'
            f"#line 1 {json.dumps(str(self.file), ensure_ascii=False)}\n{self.text}\n\n"
            f'#line 1 "signature"\n{_assertions(self.name, self.parameters)}'
        )
        return Source(text, self.name, (*self.folders, KERNELS / "common"), self.file.name)

    def compile(self, architecture: str) -> Binary:
        try:
            binary = super().compile(architecture)
        except CompileError as error:
            mismatches = _MISMATCH.findall(str(error))
            if not mismatches or len(mismatches) < str(error).count("): error"):
                raise
            reasons = "; ".join(mismatches)
            raise TypeError(f"signature does not match {self.name}: {reasons}") from None
        if self.waits and int(re.sub(r"\D", "", architecture)) >= _FIRST_WITH_PROGRAMMATIC_EDGES:
            ptx = compile_source(self.source(), architecture, "ptx").image
            if b"griddepcontrol.wait" not in ptx:
                raise ValueError(
                    f"waits is set, but {self.name} never waits for the kernel before it: "
                    "call stepgraph::wait_then_release()"
                )
        return binary


def _no_cpu_kernel(_: Any) -> None:
    raise TypeError("a user's kernel runs on the CPU through its launch, which knows the shapes")


def user_template(
    source: str | Path, defines: Mapping[str, object], include: tuple[Path, ...], **fields: Any
) -> UserTemplate:
    """`fields` are the template's `name`, `parameters`, `shared_bytes` and `waits`."""
    macros: Config = {}
    for key, value in defines.items():
        macros[key] = text = str(int(value) if isinstance(value, bool) else value)
        if not (isinstance(key, str) and key.isidentifier()) or "\n" in text:
            raise ValueError(f"defines must map names to one-line values, got {key!r}: {value!r}")
    if isinstance(source, Path):
        file, text = source, source.read_text(encoding="utf-8-sig")
        include = (source.resolve().parent, *include)
    else:
        stem = fields["name"].partition("<")[0].rpartition(":")[2].strip()
        file, text = Path(f"{stem}.cu"), source
    members = [(each.field, each.ctype) for each in fields["parameters"]]
    fields["arguments"] = type("Arguments", (ctypes.Structure,), {"_fields_": members})
    return UserTemplate(
        file, cpu_kernel=_no_cpu_kernel, config=macros, text=text, folders=include, **fields
    )
