"""The flags that give a `Shape`, on their own or over a `config.json`."""

import dataclasses
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from stepgraph.kernels.attention.geometry import make_geometry
from stepgraph.kernels.attention.kv_format import get_kv_dtype
from stepgraph.runtime.files import naming, read_object
from stepgraph.tools.cli.model_config import attention_layers
from stepgraph.tools.cli.options import flag_group
from stepgraph.tools.shape import Shape


def config_file(path: Path) -> Path:
    return path / "config.json" if path.is_dir() else path


def _read_config(path: Path) -> Shape:
    config = read_object(path := config_file(path))
    with naming(path):
        return Shape.of([Shape(**each) for each in attention_layers(config)])


def shape_from_flags(
    config: Annotated[
        Path | None, Option(help="A model's config.json, or its folder. Flags override it.")
    ] = None,
    query_heads: Annotated[int | None, Option(help="Default: 32.")] = None,
    kv_heads: Annotated[int | None, Option(help="Default: 8.")] = None,
    head_dim: Annotated[int | None, Option(help="Default: 128.")] = None,
    value_dim: Annotated[int | None, Option(help="Default: the head size.")] = None,
    page_size: Annotated[int | None, Option(help="Default: 16.")] = None,
    dtype: Annotated[str | None, Option(help="bfloat16 (default), float16 or float32.")] = None,
    kv_dtype: Annotated[
        str | None, Option(help="float8_e4m3fn or float8_e5m2. Default: the dtype.")
    ] = None,
    query_tokens: Annotated[int | None, Option(help="Per row. Default: 1.")] = None,
    soft_cap: Annotated[float | None, Option(help="Cap the scores at this.")] = None,
    alibi: Annotated[bool, Option("--alibi", help="Add ALiBi slopes.")] = False,
) -> Shape:
    flags = locals() | {"config": None, "alibi": alibi or None}  # named as Shape's fields
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    layers = (_read_config(config) if config else Shape()).layers()
    shape = Shape.of([dataclasses.replace(each, **given) for each in layers])
    if kv_dtype is not None:  # the commands make up no scales
        get_kv_dtype(kv_dtype, shape.dtype, plain=True)
    for kind, count in shape.kinds().items() if shape.unlike else ():
        with naming(f"{config}, in {count} of its {len(layers)} layers"):
            make_geometry(**kind.keywords(), max_batch=1, max_length=1)
    return shape


with_shape_flags = flag_group("shape", shape_from_flags)
