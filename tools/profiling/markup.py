"""The parts of an HTML report. It has no script, and `tag` escapes all text that enters it."""

import html
import math
import string
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from stepgraph.tools.measure.environment import describe
from stepgraph.tools.text import printable


class Markup(str):
    """Text that is already HTML."""


def joined(pieces: Iterable[str]) -> Markup:
    return Markup("".join(x if type(x) is Markup else html.escape(printable(x)) for x in pieces))


def tag(name: str, *content: str, kind: str = "", style: str = "", title: str = "") -> Markup:
    given = {"class": kind, "style": style, "title": title}
    attributes = "".join(f' {key}="{joined([value])}"' for key, value in given.items() if value)
    return Markup(f"<{name}{attributes}>{joined(content)}</{name}>")


def percent(part: float, whole: float) -> str:
    return f"{100 * part / whole if whole else 0:.4f}%"


def html_table(headings: Sequence[str], rows: Iterable[Sequence[str]], kind: str) -> Markup:
    head = tag("tr", *(tag("th", each) for each in headings))
    body = (tag("tr", *(tag("td", cell) for cell in row)) for row in rows)
    return tag("table", head, *body, kind=kind)


def pairs(given: Iterable[tuple[str, object]]) -> Markup:
    return tag("dl", *(joined([tag("dt", key), tag("dd", str(x))]) for key, x in given))


def _flattened(record: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from value.items()
        elif value is not None:
            yield key, value


def ticks(length: float) -> list[float]:
    if length < 0.01:
        return []
    power = 10.0 ** math.floor(math.log10(length / 10))
    step = next(power * each for each in (1, 2, 5, 10, 20) if length / (power * each) <= 12)
    return [step * index for index in range(math.ceil(0.96 * length / step))]


def section(heading: str, hint: str, *content: str) -> Markup:
    return joined([tag("h2", heading), tag("p", hint, kind="hint") if hint else "", *content])


def page(title: str, device: str, environment: dict[str, Any], *body: str) -> str:
    machine = f": {describe(environment)}" if environment.get("device") else ""
    frame = string.Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    return frame.substitute(
        title=joined([title]),
        device=joined([device, machine]),
        body=joined(body),
        environment=pairs(_flattened(environment)),
    )
