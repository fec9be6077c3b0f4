"""A followed loop as text: the sentences and cells that the terminal and the report share."""

import statistics
from collections.abc import Iterator, Sequence

from stepgraph.tools.profiling.follow.data import LoopData, Loss, StepNode, StepTime
from stepgraph.tools.profiling.follow.losses import LEAST_SHARE
from stepgraph.tools.profiling.limits import Limits
from stepgraph.tools.profiling.table import SLOWEST, wrapped
from stepgraph.tools.text import byte_size, columns, flop_count, formatted, printable, shortened

NODE_HEADINGS = "node", "kernel", "time us", "bytes", "FLOPs", "bound by", "of limit"
STEP_HEADINGS = (
    *("step", "device us", "idle us", "host us", "wait us"),
    *("rows", "tokens", "bytes", "FLOPs", "floor us"),
)
_ESTIMATED = "padding", "shared_pages"  # the others are idle time that was measured


def sentence(loss: Loss) -> str:
    most = "up to " * (loss.kind in _ESTIMATED)
    return f"{loss.cause}. That costs {most}{loss.share:.0%} of the time. {loss.remedy}"


def verdict(profile: LoopData) -> str:
    if profile.losses:
        return sentence(profile.losses[0])
    return (
        f"None. The host, padding, waits, compiles and shared pages each cost under "
        f"{LEAST_SHARE:.0%} of the time."
    )


def _work_cells(work: StepNode | StepTime) -> list[str]:
    return [
        "" if work.bytes is None else byte_size(work.bytes),
        flop_count(work.flops) if work.flops else "",
    ]


def node_cells(node: StepNode) -> list[str]:
    rating = node.bound or "", formatted(node.limit_share, ".0%")
    return [node.name, node.kernel, formatted(node.time_us, ",.1f"), *_work_cells(node), *rating]


def _live(live: int | None, recorded: int | None) -> str:
    return formatted(live, ",") + ("" if recorded is None else f" of {recorded:,}")


def step_cells(number: int, step: StepTime) -> list[str]:
    return [
        str(number),
        *(f"{each:,.1f}" for each in (step.device_us, step.idle_us, step.host_us, step.wait_us)),
        _live(step.live_rows, step.recorded_rows),
        _live(step.live_tokens, step.recorded_tokens),
        *_work_cells(step),
        formatted(step.floor_us, ",.1f"),
    ]


def ranked(nodes: Sequence[StepNode]) -> list[StepNode]:
    return sorted(nodes, key=lambda node: (-(node.time_us or 0), -(node.bytes or 0)))


def _each_step(times: Sequence[float]) -> str:
    return (
        f"{statistics.fmean(times):,.1f} us a step; median {statistics.median(times):,.1f}, "
        f"longest {max(times):,.1f}"
    )


def facts(profile: LoopData) -> dict[str, str]:
    steps = profile.steps
    found = {
        "Steps": f"{len(steps):,} in {sum(x.device_us + x.idle_us for x in steps) / 1e3:,.1f} ms",
        "Device time" if profile.method == "cpu" else "GPU time": _each_step(
            [step.device_us for step in steps]
        ),
        "Idle": _each_step([step.idle_us for step in steps]),
        "Host time": _each_step([step.host_us for step in steps]),
    }
    sized = [step for step in steps if step.recorded_tokens and step.recorded_rows]
    if sized:
        rows = sum(x.live_rows or 0 for x in sized) / sum(x.recorded_rows or 0 for x in sized)
        tokens = sum(x.live_tokens or 0 for x in sized) / sum(x.recorded_tokens or 0 for x in sized)
        found["Live"] = f"{rows:.0%} of the recorded rows, and {tokens:.0%} of the tokens"
    rated = [step for step in steps if step.floor_us and step.device_us]
    if rated:
        floor = sum(step.floor_us or 0 for step in rated)
        found["Floor"] = (
            f"{floor / len(rated):,.1f} us a step for stepgraph's kernels: "
            f"{floor / sum(step.device_us for step in rated):.0%} of the device's time"
        )
    return found | Limits(profile.read_gb_per_s, profile.peak_gflop_per_s).facts()


def _launches(steps: Sequence[StepTime]) -> Iterator[range]:
    """The steps of a `Loop`'s run are alike, so they share a line."""
    first = 0
    while first < len(steps):
        own = range(first, min(first + max(steps[first].run, 1), len(steps)))
        yield own
        first = own.stop


def _longest_steps(steps: Sequence[StepTime], most: int) -> str:
    longest = sorted(_launches(steps), key=lambda x: -steps[x[0]].device_us - steps[x[0]].idle_us)
    shown, rows = sorted(longest[:most], key=lambda own: own[0]), []
    for own in shown:
        number, *cells = step_cells(own[0], steps[own[0]])
        rows.append([number if len(own) == 1 else f"{number}-{own[-1]}", *cells])
    return (
        f"The longest {sum(map(len, shown)):,} of {len(steps):,} steps. Rows and tokens are live "
        f"of recorded.\n{columns(STEP_HEADINGS, rows, '>' * len(STEP_HEADINGS))}"
    )


def render_table(profile: LoopData, max_rows: int = SLOWEST) -> str:
    head = [printable(f"{profile.title} on {profile.device}")]
    head += [wrapped(label, text) for label, text in facts(profile).items()]
    losses = [wrapped("Largest loss", verdict(profile))]
    losses += [wrapped("Next", sentence(loss)) for loss in profile.losses[1:]]
    shown = ranked(profile.slowest_nodes)[:max_rows]
    nodes = [[shortened(cell, 28) for cell in node_cells(node)] for node in shown]
    sections = [
        "\n".join(head),
        "\n".join(losses),
        _longest_steps(profile.steps, max_rows),
        f"{len(nodes):,} of the {len(profile.slowest_nodes):,} nodes of step {profile.slowest}, "
        f"the slowest on the device.\n{columns(NODE_HEADINGS, nodes, '<<>>>>>')}",
        "\n".join(wrapped("Note", note) for note in profile.notes),
    ]
    return "\n\n".join(filter(None, sections))
