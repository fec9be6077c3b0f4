"""`stepgraph cache`: lists, clears and fills the compile cache."""

import time

import typer

from stepgraph.graphs.attention.decode import step_templates
from stepgraph.kernels.attention.geometry import MAX_LENGTH, make_geometry
from stepgraph.kernels.attention.merge_states import MERGE_STATES
from stepgraph.kernels.ops.launch import CHUNK, slots_template
from stepgraph.runtime.arrays.copy import UNIT_TYPES, copy_template
from stepgraph.runtime.arrays.dtypes import FLOAT8
from stepgraph.runtime.cuda.device import Properties
from stepgraph.runtime.jit import disk_cache as cache
from stepgraph.runtime.jit.template import Template
from stepgraph.tools.cli.architectures import find_architectures
from stepgraph.tools.cli.doctor import cache_write_error
from stepgraph.tools.cli.inspection import (
    ArchFlag,
    LayoutFlag,
    PageLayout,
    TreeFlag,
    compile_all,
    step_launches,
)
from stepgraph.tools.cli.shape_flags import with_shape_flags
from stepgraph.tools.shape import Shape
from stepgraph.tools.text import byte_size, columns

app = typer.Typer(help="List, clear or fill the compile cache.", rich_markup_mode=None)


@app.command("list")
def list_entries() -> None:
    """List the compiled kernels."""
    rows, total = [], 0
    for path in cache.entries():
        kernel, architecture, _ = path.stem.split("-")
        status = path.stat()
        total += status.st_size
        made = time.strftime("%Y-%m-%d %H:%M", time.localtime(status.st_mtime))
        state = "damaged" if cache.read(path.stem) is None else "ok"
        rows.append((kernel, architecture, byte_size(status.st_size), made, state))
    if rows:
        print(columns(("kernel", "arch", "size", "compiled", "state"), rows, "<<><<"))
    print(f"{len(rows)} kernels, {byte_size(total)}, in {cache.cache_folder()}")


@app.command()
def clear() -> None:
    """Remove the compiled kernels. They are compiled again when needed."""
    print(f"Removed {cache.clear()} kernels from {cache.cache_folder()}")


def _templates(
    shape: Shape, properties: Properties, layout: PageLayout, tree: bool
) -> list[Template]:
    templates = []
    for length in 1, MAX_LENGTH:  # very long rows have a split kernel of their own
        geometry = make_geometry(**shape.keywords(), max_batch=1, max_length=length)
        templates += step_templates(geometry, properties)
        templates += [x.template for x in step_launches(shape, properties, layout, tree, length)]
    given, stored = geometry.dtype, geometry.kv_dtype
    moved = FLOAT8 if stored.itemsize == 1 else stored  # as copy_slots sees it
    templates += [
        *map(copy_template, UNIT_TYPES),
        slots_template(given, stored, False),
        *(slots_template(x, x, gather) for x in (CHUNK, moved) for gather in (False, True)),
        MERGE_STATES,
    ]
    return list(dict.fromkeys(templates))


@app.command()
@with_shape_flags
def fill(
    shape: Shape,
    arch: ArchFlag = None,
    layout: LayoutFlag = PageLayout.ROWS,
    tree: TreeFlag = False,
) -> None:
    """Compile ahead of time all that decoding with this shape needs. It takes no GPU."""
    targets = {each: _templates(shape, each, layout, tree) for each in find_architectures(arch)}
    if reason := cache_write_error():
        raise ValueError(f"{reason}: set STEPGRAPH_CACHE to a folder that can be written")
    for properties, templates in targets.items():
        before = len(cache.entries())
        compile_all(templates, properties)
        new = len(cache.entries()) - before
        print(f"{properties.architecture}: {len(templates)} kernels, {new} of them new")
    print(f"The cache is {cache.cache_folder()}")
