"""Plain text for the terminal. Names come from users, so none of it is read as markup."""

from collections.abc import Iterable, Sequence


def printable(text: str) -> str:
    """`text` with control characters, which a terminal would obey, spelt out."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def shortened(text: str, width: int) -> str:
    text = printable(text)
    return text if len(text) <= width else text[: width - 3] + "..."


def byte_size(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def flop_count(count: float) -> str:
    for unit, size in (("TFLOP", 1e12), ("GFLOP", 1e9), ("MFLOP", 1e6), ("kFLOP", 1e3)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} FLOP"


def columns(headings: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> str:
    """A table. `align` has "<" or ">" for each column."""
    lines = [headings, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            f"{cell:{side}{width}}" for cell, side, width in zip(line, align, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def formatted(value: float | None, style: str) -> str:
    """Blank if the value is unknown."""
    return "" if value is None else format(value, style)
