"""Kernel templates: their instantiation, and loading them on a device."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.driver import check, cu
from stepgraph.runtime.jit.compiler import Binary, Source, compile_source
from stepgraph.runtime.jit.structs import layout_assertions, namespace_of
from stepgraph.runtime.jit.toolchain import check_versions, driver_version, toolchain


class Defined(str):
    """The name of a C++ type that no header has, with its source and the options that it needs."""

    source: str
    options: tuple[str, ...]

    def __new__(cls, name: str, source: str, options: tuple[str, ...] = ()) -> Self:
        self = super().__new__(cls, name)
        self.source, self.options = source, options
        return self


Config = dict[str, int | str]  # constants, and C++ type names


@dataclass(frozen=True, eq=False)
class Template:
    """One instance of `template <class Config> <name>(Arguments)`, and its CPU kernel.

    Instances compare by identity, so the functions that make them are cached.
    """

    file: Path
    name: str
    arguments: Any  # the ctypes class of its one parameter
    cpu_kernel: Callable[[Any], None]  # does what the whole grid does with those arguments
    config: Config = field(default_factory=dict)
    shared_bytes: int = 0  # dynamic
    pointees: tuple[Any, ...] = ()  # structs in device memory that Python also reads or writes

    @property
    def offsets(self) -> tuple[int, ...]:
        """Where in `arguments` each of the kernel's parameters starts."""
        return (0,)

    def compile(self, architecture: str) -> Binary:
        return compile_source(self.source(), architecture)

    def source(self) -> Source:
        """The generated source only instantiates the template and checks the structs' layouts."""
        members = "".join(
            f"using {key} = {value};\n"
            if isinstance(value, str)
            else f"static constexpr int {key} = {int(value)};\n"
            for key, value in self.config.items()
        )
        checks = dict.fromkeys(
            x for each in (self.arguments, *self.pointees) for x in layout_assertions(each)
        )
        defined = [each for each in self.config.values() if isinstance(each, Defined)]
        text = f'#include "{self.file.name}"\n{"".join(each.source for each in defined)}'
        text += f"struct Config {{\n{members}}};\n{''.join(checks)}"
        options = tuple(option for each in defined for option in each.options)
        entry = f"{namespace_of(self.file)}::{self.name}<Config>"
        return Source(text, entry, (self.file.parent,), f"{self.name}.instance", options)


def load_function(binary: Binary, device: Device, shared_bytes: int) -> Any:
    """The module stays loaded for good: graphs, ours and others', point into it."""
    with device.outside_capture():
        module = check(cu.cuModuleLoadData(binary.image))
        function = check(cu.cuModuleGetFunction(module, binary.symbol.encode()))
        limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        check(cu.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


_functions: dict[tuple[Template, Device], Any] = {}


def load(templates: Iterable[Template], device: Device) -> None:
    """Compiles, side by side, and loads whichever of `templates` the device lacks."""
    missing = [each for each in templates if (each, device) not in _functions]
    if not missing or not device.is_gpu:
        return
    check_versions(toolchain().nvrtc_version, driver_version())
    architecture = device.properties.architecture
    with ThreadPoolExecutor(len(missing)) as pool:
        binaries = list(pool.map(lambda each: each.compile(architecture), missing))
    for template, binary in zip(missing, binaries, strict=True):
        _functions[template, device] = load_function(binary, device, template.shared_bytes)


def function_of(template: Template, device: Device) -> Any:
    if (template, device) not in _functions:
        load([template], device)
    return _functions[template, device]
