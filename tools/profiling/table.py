"""A profile as text for the terminal."""

import textwrap

from stepgraph.tools.profiling.data import NodeTime, ProfileData
from stepgraph.tools.profiling.summary import (
    Total,
    compute_share,
    describe_plan,
    facts,
    label_of,
    ratio,
    totals,
)
from stepgraph.tools.text import byte_size, columns, formatted, printable, shortened

SLOWEST = 10
NODE_HEADINGS = "node", "kernel", "time us", "p99 us", "gap us", "bytes", "GB/s", "of limit"
TOTAL_HEADINGS = "kernel", "nodes", "time us", "share", "bytes", "GB/s", "of limit"
_WIDTH = 100


def _of_limit(memory: float | None, compute: float | None) -> str:
    """Of the one that binds."""
    if compute is not None and compute > (memory or 0):
        return f"{compute:.0%} of compute"
    return formatted(memory, ".0%")


def node_cells(node: NodeTime) -> list[str]:
    return [
        node.name,
        label_of(node),
        f"{node.time_us:,.1f}",
        f"{node.p99_us:,.1f}",
        formatted(node.gap_us, "+,.1f"),
        "" if node.bytes is None else byte_size(node.bytes),
        formatted(node.gb_per_s, ",.1f"),
        _of_limit(node.bandwidth_share, node.compute_share),
    ]


def total_cells(total: Total, profile: ProfileData) -> list[str]:
    return [
        total.label,
        f"{total.nodes:,}",
        f"{total.time_us:,.1f}",
        formatted(ratio(total.time_us, sum(node.time_us for node in profile.nodes)), ".0%"),
        "" if total.bytes is None else byte_size(total.bytes),
        formatted(total.gb_per_s, ",.1f"),
        _of_limit(
            ratio(total.gb_per_s, profile.read_gb_per_s), compute_share(profile, total.label)
        ),
    ]


def wrapped(label: str, text: str) -> str:
    """Words stay whole, so that a file and line can be copied."""
    return textwrap.fill(
        printable(text),
        _WIDTH,
        initial_indent=f"{label:13}",
        subsequent_indent=" " * 13,
        break_long_words=False,
        break_on_hyphens=False,
    )


def render_table(profile: ProfileData, max_nodes: int = SLOWEST) -> str:
    head = [printable(f"{profile.title} on {profile.device}")]
    head += [wrapped(label, text) for label, text in facts(profile).items()]
    head += [wrapped("Plan", describe_plan(plan)) for plan in profile.plans]
    kernels = [[shortened(x, 40) for x in total_cells(each, profile)] for each in totals(profile)]
    nodes = [[shortened(x, 28) for x in node_cells(each)] for each in profile.ranked()[:max_nodes]]
    sections = [
        "\n".join(head),
        columns(TOTAL_HEADINGS, kernels, "<>>>>>>"),
        f"The slowest {len(nodes):,} of {len(profile.nodes):,} nodes. A negative gap is an overlap "
        f"with the node before.\n{columns(NODE_HEADINGS, nodes, '<<>>>>>>')}",
        "\n".join(wrapped("Note", note) for note in profile.notes),
    ]
    return "\n\n".join(filter(None, sections))
