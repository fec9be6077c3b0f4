"""`stepgraph inspect`: what a configuration's kernels take from a GPU, found without one."""

import enum
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from typer import Option

from stepgraph.graphs.attention.arguments import checked_call, checked_paged
from stepgraph.graphs.attention.decode import Decode
from stepgraph.graphs.attention.step import Step
from stepgraph.kernels.attention.geometry import Geometry, make_geometry
from stepgraph.kernels.attention.kv_cache import CHUNK_BYTES
from stepgraph.kernels.attention.options import Options
from stepgraph.runtime.arrays.dtypes import BOOL, FLOAT32, INT32, DType, HostArray
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Device, Properties, gpu_count
from stepgraph.runtime.cuda.memory import ALIGNMENT
from stepgraph.runtime.jit.compiler import Binary, compile_source
from stepgraph.runtime.jit.template import Template
from stepgraph.runtime.jit.toolchain import toolchain
from stepgraph.runtime.launch import Launch
from stepgraph.tools.cli.architectures import find_architectures, occupancy
from stepgraph.tools.cli.shape_flags import with_shape_flags
from stepgraph.tools.shape import Shape
from stepgraph.tools.text import columns


class PageLayout(enum.StrEnum):
    ROWS = "rows"
    CLASSIC = "classic"
    UNALIGNED = "unaligned"


ArchFlag = Annotated[
    list[str] | None,
    Option(help="Such as sm_90, or all. May be repeated. Default: this machine's GPU."),
]
LayoutFlag = Annotated[PageLayout, Option(help="Of the pages. classic is vLLM's.")]
TreeFlag = Annotated[bool, Option("--tree", help="Calls pass a tree_mask.")]


def _page_shapes(geometry: Geometry, layout: PageLayout) -> list[tuple[int, ...]]:
    tokens, heads = geometry.page_size, geometry.kv_heads
    if layout is not PageLayout.CLASSIC:
        return [(1, tokens, heads, dim) for dim in (geometry.head_dim, geometry.value_dim)]
    chunk = CHUNK_BYTES // geometry.kv_dtype.itemsize
    keys = 1, heads, geometry.head_dim // chunk, tokens, chunk
    return [keys, (1, heads, geometry.value_dim, tokens)]


class _NoMemory:
    """A `Context` whose arrays do not exist."""

    def __init__(self, device: Device) -> None:
        self._device = device

    def scratch(self, shape: tuple[int, ...], dtype: DType, offset: int = 0) -> Strided:
        return Strided.dense(self._device, ALIGNMENT + offset * dtype.itemsize, shape, dtype, None)

    def result(self, like: Strided, shape: tuple[int, ...], dtype: DType) -> Strided:
        return self.scratch(shape, dtype)

    def upload(self, host: HostArray, name: str) -> Strided:
        return self.scratch(host.shape, host.dtype)

    def predecessor(self) -> None: ...


def step_launches(
    shape: Shape, properties: Properties, layout: PageLayout, tree: bool, max_length: int = 1
) -> list[Launch]:
    """The launches that a step would make on such a GPU, over memory that does not exist."""
    array = (context := _NoMemory(Device(0, properties))).scratch
    geometry = make_geometry(**shape.keywords(), max_batch=1, max_length=max_length)
    tokens, heads = geometry.query_tokens, geometry.query_heads
    offset = int(layout is PageLayout.UNALIGNED)
    keys, values = (array(x, geometry.kv_dtype, offset) for x in _page_shapes(geometry, layout))
    q = array((1, tokens, heads, geometry.head_dim), geometry.dtype)
    options = Options(
        soft_cap=shape.soft_cap,
        alibi_slopes=array((heads,), FLOAT32) if shape.alibi else None,
        tree_mask=array((1, tokens, tokens), BOOL) if tree else None,
    )
    call = checked_call(
        q, checked_paged(q, keys, values, geometry.kv_dtype, options), options, padded=True
    )
    step = Step(array((1,), INT32), None, None)
    return Decode(geometry, call, step, None).prepare(context)


def compile_all(
    templates: Iterable[Template], properties: Properties, kind: str = "cubin"
) -> list[Binary]:
    toolchain()  # found once, not by each thread
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        sources = [each.source() for each in templates]
        return list(pool.map(lambda x: compile_source(x, properties.architecture, kind), sources))


def _row(launch: Launch, binary: Binary, properties: Properties) -> tuple[object, ...]:
    shared = launch.template.shared_bytes + binary.static_shared_bytes
    resident = occupancy(properties, launch.threads, binary.registers, shared)
    return (
        properties.architecture,
        launch.template.name,
        launch.threads,
        binary.registers,
        binary.spilled_bytes,
        binary.stack_bytes,
        shared,
        resident.blocks,
        f"{resident.share:.0%}",
        resident.limit,
    )


def _show(
    shape: Shape, targets: list[Properties], layout: PageLayout, tree: bool, ptx: Path | None
) -> None:
    rows, written = [], []
    for properties in targets:
        launches = step_launches(shape, properties, layout, tree)
        templates = [launch.template for launch in launches]
        for launch, binary in zip(launches, compile_all(templates, properties), strict=True):
            rows.append(_row(launch, binary, properties))
        if ptx is not None:
            ptx.mkdir(parents=True, exist_ok=True)
            texts = compile_all(templates, properties, "ptx")
            for template, text in zip(templates, texts, strict=True):
                written.append(ptx / f"{template.name}.{properties.architecture}.ptx")
                written[-1].write_bytes(text.image.rstrip(b"\0"))
    headings = "arch,kernel,threads,registers,spilled B,stack B,shared B,blocks/SM,occupancy,limit"
    print(f"{shape}\n\n{columns(headings.split(','), rows, '<<>>>>>>><')}")
    for path in written:
        print(f"Wrote {path}")


@with_shape_flags
def inspect(
    shape: Shape,
    arch: ArchFlag = None,
    layout: LayoutFlag = PageLayout.ROWS,
    tree: TreeFlag = False,
    ptx: Annotated[Path | None, Option(help="Write each kernel's PTX into this folder.")] = None,
) -> None:
    """Show the registers, spills, shared memory and occupancy of a step's kernels."""
    targets = find_architectures(arch or (None if gpu_count() else ["sm_90"]))
    for number, kind in enumerate(shape.kinds(), 1):
        print(end="\n" * (number > 1))
        _show(kind, targets, layout, tree, ptx / str(number) if ptx and shape.unlike else ptx)
