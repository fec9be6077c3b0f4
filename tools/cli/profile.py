"""`stepgraph profile`."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Option

from stepgraph.engine.loading.config import MAX_LAYERS
from stepgraph.kernels.attention.geometry import MAX_BATCH
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.cli.lengths.file import read_lengths
from stepgraph.tools.cli.options import DeviceOption, check_output, choose_device
from stepgraph.tools.cli.shape_flags import config_file, with_shape_flags
from stepgraph.tools.measure.synthetic_step import SyntheticStep
from stepgraph.tools.profiling import profiler
from stepgraph.tools.profiling.compare import comparison_table
from stepgraph.tools.profiling.follow import table as loop_table
from stepgraph.tools.profiling.follow.follower import MAX_STEPS
from stepgraph.tools.profiling.follow.result import LoopProfile, load_either
from stepgraph.tools.profiling.result import Profile
from stepgraph.tools.profiling.script import follow_script, profile_script
from stepgraph.tools.profiling.table import SLOWEST, render_table
from stepgraph.tools.shape import Shape

_Result = Profile | LoopProfile


def _synthetic_step(
    shape: Shape, lengths: list[int], layers: int | None, window: int | None, device: Device
) -> SyntheticStep:
    own = [dataclasses.replace(x, windows=(window,)) if window else x for x in shape.layers()]
    shape = Shape.of([own[layer % len(own)] for layer in range(layers or len(own))])
    try:
        return SyntheticStep(shape, lengths, device)
    except MemoryError as error:
        raise MemoryError(f"{error}: lower --layers, --batch or --length") from None


def _check_outputs(outputs: dict[str, Path | None], inputs: dict[str, Path | None]) -> None:
    taken = {os.path.realpath(path): option for option, path in inputs.items() if path}
    for option, path in outputs.items():
        check_output(path, option)
        if path is None or (path.exists() and not path.is_file()):  # a pipe or a device
            continue
        if path.suffix == ".py":  # the option was taken for a switch
            raise ValueError(
                f"{option} takes the name of a file to write, but got a script, {path}"
            )
        if (other := taken.setdefault(os.path.realpath(path), option)) != option:
            raise ValueError(f"{option} would overwrite the file of {other}, {path}")


def _output_writer(
    top: int, html: Path | None, json: Path | None, trace: Path | None, old: _Result | None
) -> Callable[[_Result], None]:
    """Keeps to the present folder and terminal, which a script may change."""
    folder, terminal = Path.cwd(), sys.stdout

    def show(found: _Result) -> None:
        if isinstance(found, Profile):
            lines = [render_table(found, top)]
        else:
            lines = [loop_table.render_table(found, top)]
        if old is not None:
            lines += ["", comparison_table(found, old, top)]
        errors = []
        save_html = functools.partial(found.save_html, compare=old)
        files = (json, found.save_json), (html, save_html), (trace, found.save_trace)
        for path, save in files:  # before the table, since printing fails on a closed pipe
            try:
                if path is not None:
                    save(folder / path)
                    lines.append(f"Wrote {path}")
            except OSError as error:
                errors.append(OSError(error.errno, error.strerror, path))
        print(*lines, sep="\n", file=terminal, flush=True)
        if errors:
            raise errors[0]

    return show


@with_shape_flags
def profile(
    shape: Shape,
    context: Context,
    script: Annotated[
        list[str] | None,
        Argument(help="A script that uses stepgraph. Its arguments follow --."),
    ] = None,
    html: Annotated[Path | None, Option(help="Write the report here.")] = None,
    json: Annotated[Path | None, Option(help="Write the profile here.")] = None,
    trace: Annotated[Path | None, Option(help="Write a trace for Perfetto here.")] = None,
    top: Annotated[int, Option(min=1, help="How many nodes the table shows.")] = SLOWEST,
    replays: Annotated[int | None, Option(min=1, help="Default: 100; on the CPU, 5.")] = None,
    warm: Annotated[bool, Option("--warm", help="Do not flush L2 before each replay.")] = False,
    at_replay: Annotated[
        int | None, Option(min=1, help="Stop the script at this replay. Default: the first.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, max=MAX_STEPS, help="Follow this many of the script's own steps.")
    ] = None,
    skip: Annotated[int, Option(min=0, help="Of --steps: let this many pass first.")] = 0,
    no_node_times: Annotated[
        bool, Option("--no-node-times", help="Of --steps: leave CUPTI out, to disturb a GPU less.")
    ] = False,
    compare: Annotated[
        Path | None, Option(help="Show which nodes changed since this saved profile.")
    ] = None,
    load: Annotated[Path | None, Option(help="Show a saved profile. Nothing runs.")] = None,
    device: DeviceOption = None,
    batch: Annotated[
        int | None, Option(min=1, max=MAX_BATCH, help="Default: 8; on the CPU, 3.")
    ] = None,
    length: Annotated[int | None, Option(min=1, help="Default: 2048; on the CPU, 200.")] = None,
    lengths: Annotated[
        Path | None, Option(help="A text, CSV or JSON file with the length of each row.")
    ] = None,
    column: Annotated[str | None, Option(help="Of --lengths: a name, or a number from 1.")] = None,
    layers: Annotated[
        int | None, Option(min=1, max=MAX_LAYERS, help="Default: the model's, or 32.")
    ] = None,
    window: Annotated[int | None, Option(min=1, help="Of every layer.")] = None,
) -> None:
    """Show where a step's time goes: for a shape, a model's config.json or a script."""
    outputs = {"--html": html, "--json": json, "--trace": trace}
    config = context.params["config"] and config_file(Path(context.params["config"]))
    inputs = {"--load": load, "--compare": compare, "--lengths": lengths, "--config": config}
    _check_outputs(outputs, inputs)
    if script and load:
        raise ValueError("give a script or --load, not both")
    sizes = batch, length, lengths, layers, window, device
    if (script or load) and (shape != Shape() or any(sizes)):
        raise ValueError(
            "a script or --load brings its own shape and device: leave out those flags"
        )
    if lengths and (batch or length):
        raise ValueError("give --lengths, or --batch and --length, not both")
    if at_replay and not script:
        raise ValueError("--at-replay needs a script")
    if column and not lengths:
        raise ValueError("--column needs --lengths")
    if load and (replays or warm):
        raise ValueError("--load runs nothing: leave out --replays and --warm")
    if steps and not script:
        raise ValueError("--steps needs a script")
    if steps and (replays or warm or at_replay):
        raise ValueError("--steps replays nothing: leave out --replays, --warm and --at-replay")
    if (skip or no_node_times) and not steps:
        raise ValueError("--skip and --no-node-times need --steps")
    show = _output_writer(top, html, json, trace, load_either(compare) if compare else None)
    run = functools.partial(profiler.profile, replays=replays, cold=not warm)
    if load:
        show(load_either(load))
    elif script and steps:
        follow_script(Path(script[0]), script[1:], steps, skip, not no_node_times, show)
    elif script:
        profile_script(Path(script[0]), script[1:], at_replay or 1, run, show)
    else:
        given, place = read_lengths(lengths, column) if lengths else None, choose_device(device)
        rows, tokens = (8, 2048) if place.is_gpu else (3, 200)
        given = given or [length or tokens] * (batch or rows)
        step = _synthetic_step(shape, given, layers, window, place)
        with step.record() as graph:
            show(dataclasses.replace(run(graph, before=step.update), title=step.title))
