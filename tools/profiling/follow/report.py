"""A followed loop as one HTML file."""

import statistics
from collections.abc import Callable, Mapping, Sequence

from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.tools.profiling.follow import table
from stepgraph.tools.profiling.follow.data import LoopData, StepNode, StepTime
from stepgraph.tools.profiling.markup import (
    Markup,
    html_table,
    joined,
    page,
    pairs,
    percent,
    section,
    tag,
    ticks,
)
from stepgraph.tools.text import byte_size, flop_count

_MAX_COLUMNS = 500  # of a plot. With more steps, a column is the mean of several
_SPACED_COLUMNS = 125  # up to which there is room for a line between them

Figure = Callable[[StepTime], float | None]


def _duration(time_us: float) -> str:
    return f"{time_us / 1e3:,.1f} ms" if time_us >= 1e4 else f"{time_us:,.1f} us"


def _count(value: float) -> str:
    return f"{round(value, 1):,.10g}"


def _plot(
    heading: str,
    steps: Sequence[StepTime],
    unit: Callable[[float], str],
    stack: Mapping[tuple[str, str], Figure],
    level: tuple[str, Figure] | None = None,
) -> str:
    """Stacked columns. `stack` is by label and colour, from the bottom; `level` is drawn across."""
    width = ceil_div(len(steps), _MAX_COLUMNS)
    firsts = range(0, len(steps), width)

    def means(figure: Figure) -> list[float]:
        groups = (steps[first : first + width] for first in firsts)
        return [statistics.fmean(max(figure(step) or 0, 0) for step in each) for each in groups]

    series = {key: values for key, figure in stack.items() if any(values := means(figure))}
    if not series:
        return ""
    levels = means(level[1]) if level else [0.0] * len(firsts)
    top = max(*map(sum, zip(*series.values(), strict=True)), *levels)
    columns = []
    for place, first in enumerate(firsts):
        last = min(first + width, len(steps)) - 1
        texts = [f"step {first}" if last == first else f"steps {first} to {last}"]
        bars = []
        for (label, colour), values in series.items():
            texts.append(f"{label} {unit(values[place])}")
            bars.append(tag("i", kind=colour, style=f"height:{percent(values[place], top)}"))
        if level and levels[place]:
            texts.append(f"{level[0]} {unit(levels[place])}")
            bars.append(tag("b", style=f"bottom:{percent(levels[place], top)}"))
        columns.append(tag("div", *bars, title=", ".join(texts)))
    keys = [*series, *([(level[0], "level")] if level and any(levels) else [])]
    legend = (tag("span", tag("i", kind=colour), label, kind="key") for label, colour in keys)
    whole = len(firsts) * width
    numbers = (int(each) for each in ticks(max(len(steps), 12)) if each < len(steps))
    axis = (tag("b", str(each), style=f"left:{percent(each, whole)}") for each in numbers)
    plot = tag(
        "div",
        tag("span", unit(top), kind="scale", style="top:0"),
        tag("span", "0", kind="scale", style="bottom:20px"),
        tag("div", *columns, kind="columns few" if len(firsts) <= _SPACED_COLUMNS else "columns"),
        tag("div", *axis, kind="axis"),
        kind="plot",
    )
    return joined([tag("h3", heading, *legend), plot])


def _spare(recorded: int | None, live: int | None) -> int:
    return (recorded or 0) - (live or 0)


def _plots(steps: Sequence[StepTime]) -> list[str]:
    device: dict[tuple[str, str], Figure] = {
        ("working", "c0"): lambda x: x.device_us,
        ("idle before it", "c1"): lambda x: x.idle_us,
    }
    host: dict[tuple[str, str], Figure] = {
        ("working", "c4"): lambda x: x.host_us - x.build_us,
        ("compiling or recording", "c7"): lambda x: x.build_us,
        ("waiting for the device", "pale"): lambda x: x.wait_us,
    }
    rows: dict[tuple[str, str], Figure] = {
        ("live", "c2"): lambda x: x.live_rows,
        ("padding", "pale"): lambda x: _spare(x.recorded_rows, x.live_rows),
    }
    tokens: dict[tuple[str, str], Figure] = {
        ("live", "c2"): lambda x: x.live_tokens,
        ("padding", "pale"): lambda x: _spare(x.recorded_tokens, x.live_tokens),
    }
    return [
        _plot("Device", steps, _duration, device, ("floor", lambda x: x.floor_us)),
        _plot("Host", steps, _duration, host),
        _plot("Rows", steps, _count, rows),
        _plot("Tokens", steps, _count, tokens),
        _plot("Bytes", steps, byte_size, {("stepgraph's kernels", "c6"): lambda x: x.bytes}),
        _plot("FLOPs", steps, flop_count, {("stepgraph's kernels", "c5"): lambda x: x.flops}),
    ]


def _nodes(nodes: Sequence[StepNode]) -> Markup:
    longest = max((node.time_us or 0 for node in nodes), default=0)

    def meter(node: StepNode) -> str:
        bar = tag("i", kind="c0", style=f"width:{percent(node.time_us or 0, longest)}")
        return tag("div", bar, kind="meter") if longest else ""

    rows = ([*table.node_cells(node), meter(node)] for node in table.ranked(nodes))
    return tag("div", html_table([*table.NODE_HEADINGS, ""], rows, "nodes totals"), kind="wide")


def render_report(profile: LoopData, comparison: str = "") -> str:
    colour = "c1" if profile.losses else "c2"
    step = table.step_cells(profile.slowest, profile.steps[profile.slowest])
    notes = tag("ul", *(tag("li", note) for note in profile.notes))
    return page(
        profile.title,
        profile.device,
        profile.environment,
        tag("p", tag("b", "Largest loss. "), table.verdict(profile), kind=f"verdict {colour}"),
        *(tag("p", tag("b", "Next. "), table.sentence(loss)) for loss in profile.losses[1:]),
        pairs(table.facts(profile).items()),
        section("Step by step", "Point at a column for its figures.", *_plots(profile.steps)),
        comparison,
        section("Notes", "", notes) if profile.notes else "",
        section(
            "The slowest step on the device",
            "Rows and tokens are live of recorded. Each node is rated by the limit that binds it.",
            tag("div", html_table(table.STEP_HEADINGS, [step], "step"), kind="wide"),
            tag("h3", "Its nodes, slowest first"),
            _nodes(profile.slowest_nodes),
        ),
    )
