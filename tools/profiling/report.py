"""The profile of a graph as one HTML file."""

from collections.abc import Sequence

from stepgraph.tools.profiling import summary, table
from stepgraph.tools.profiling.data import NodeTime, PlanShares, ProfileData, TiledKeys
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

_COLOURS = 8  # the classes c0 to c7 of page.html
_SHOWN_TILED = 16
_ZOOM = Markup(
    '<input type="radio" name="zoom" id="zoom1" checked><label for="zoom1">whole step</label> '
    '<input type="radio" name="zoom" id="zoom8"><label for="zoom8">8&times;</label> '
    '<input type="radio" name="zoom" id="zoom64"><label for="zoom64">64&times;</label>'
)


def _node_span(node: NodeTime, length: float, colour: int) -> Markup:
    span = node.end_us - node.start_us
    cells = zip(table.NODE_HEADINGS, table.node_cells(node), strict=True)
    charged = tag("i", style=f"width:{percent(min(node.time_us, span), span)}")
    return tag(
        "span",
        charged,
        kind=f"bar c{colour}",
        style=f"left:{percent(node.start_us, length)};width:{percent(span, length)}",
        title=", ".join(f"{heading}: {cell}" for heading, cell in cells if cell),
    )


def _timeline(profile: ProfileData, colours: dict[str, int]) -> Markup:
    length, labels, tracks = profile.timeline_us, [], []
    for label, nodes in summary.lanes(profile):
        labels.append(tag("div", label, title=label))
        tracks.append(tag("div", *(_node_span(node, length, colours[label]) for node in nodes)))
    marks = (tag("b", f"{x:,.10g} us", style=f"left:{percent(x, length)}") for x in ticks(length))
    canvas = tag("div", *tracks, tag("div", *marks, kind="axis"), kind="canvas")
    return joined([tag("div", *labels, kind="labels"), tag("div", canvas, kind="scroll")])


def _bandwidth(profile: ProfileData, colours: dict[str, int]) -> Markup:
    totals, limit = summary.totals(profile), profile.read_gb_per_s or 0
    scale = max([limit, *(total.gb_per_s or 0 for total in totals)])
    rows = []
    for total in totals:
        width = percent(total.gb_per_s or 0, scale)
        meter = tag(
            "div",
            tag("i", kind=f"c{colours[total.label]}", style=f"width:{width}"),
            tag("b", style=f"left:{percent(limit, scale)}") if limit else "",
            kind="meter",
        )
        rows.append([*table.total_cells(total, profile), meter if total.gb_per_s else ""])
    heading = f"limit: {limit:,.1f} GB/s" if limit else ""
    return html_table([*table.TOTAL_HEADINGS, heading], rows, "totals")


def _streamed(plan: PlanShares) -> Markup:
    max_tokens = max(summary.group_tokens(plan), default=0)
    stacks = []
    for number, group in enumerate(plan.groups):
        parts = (
            tag(
                "i",
                str(part.row)
                if len(plan.groups) <= 48 and part.end - part.begin > max_tokens / 8
                else "",
                kind=f"c{part.row % _COLOURS}",
                style=f"height:{percent(part.end - part.begin, max_tokens)}",
                title=f"group {number}: row {part.row}, tokens {part.begin:,} to {part.end:,}",
            )
            for part in group
        )
        stacks.append(tag("div", *parts))
    hint = (
        "Decode's kernel, by stream-K. A column is one group of thread blocks, and its height the "
        "tokens that the group reads. Colours and numbers tell the rows apart."
    )
    return joined([tag("p", hint, kind="hint"), tag("div", *stacks, kind="plan")])


def _tiled(tiled: Sequence[TiledKeys]) -> Markup:
    shown = sorted(tiled, key=lambda x: -x.queries * (x.end - x.begin))[:_SHOWN_TILED]
    longest, rows = max(each.end for each in shown), []
    for x in shown:
        place = f"margin-left:{percent(x.begin, longest)};width:{percent(x.end - x.begin, longest)}"
        meter = tag("div", tag("i", kind=f"c{x.row % _COLOURS}", style=place), kind="meter")
        owner = f"{x.row}, shared by {x.rows:,} rows" if x.rows > 1 else str(x.row)
        rows.append([owner, f"{x.queries:,}", f"{x.begin:,} to {x.end:,}", f"{x.parts:,}", meter])
    hint = "The prefill kernel, most work first. A bar shows where in its row the keys lie."
    if len(shown) < len(tiled):
        hint += f" These are {len(shown)} of {len(tiled):,}."
    listed = html_table(("row", "queries", "keys", "parts", ""), rows, "totals")
    return joined([tag("p", hint, kind="hint"), tag("div", listed, kind="wide")])


def _plan(plan: PlanShares) -> Markup:
    streamed = _streamed(plan) if any(plan.groups) else ""
    tiled = _tiled(plan.tiled) if plan.tiled else ""
    return joined([tag("p", summary.describe_plan(plan)), streamed, tiled])


def render_report(profile: ProfileData, comparison: str = "") -> str:
    colours = {total.label: i % _COLOURS for i, total in enumerate(summary.totals(profile))}
    nodes = (
        [tag("span", name), tag("span", label, title=node.kernel or ""), *figures]
        for node in profile.ranked()
        for name, label, *figures in [table.node_cells(node)]
    )
    plans = joined(map(_plan, profile.plans)) or tag("p", "The graph has no paged attention.")
    return page(
        profile.title,
        profile.device,
        profile.environment,
        pairs(summary.facts(profile).items()),
        comparison,
        section(
            "Timeline",
            "One real replay. The pale part of a bar overlaps the nodes before it, and is not "
            "charged to it. Point at a bar for its figures.",
            _ZOOM,
            tag("div", _timeline(profile, colours), kind="timeline"),
        ),
        section(
            "Kernels, and their bandwidth against the limit",
            "",
            tag("div", _bandwidth(profile, colours), kind="wide"),
        ),
        section("The plan: how the rows were spread", "", plans),
        section("Notes", "", tag("ul", *(tag("li", note) for note in profile.notes))),
        section(
            "Nodes, slowest first",
            "A negative gap is an overlap with the node before.",
            tag("div", html_table(table.NODE_HEADINGS, nodes, "nodes"), kind="wide"),
        ),
    )
