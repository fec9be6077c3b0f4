"""Runs the user's script up to one of its replays, and hands over the graph at that point."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from stepgraph.graphs.graph import Graph
from stepgraph.tools.profiling.result import Profile


class _Done(BaseException):
    """Ends the script. Its own `except Exception` must not catch this."""


@contextmanager
def _replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _failure(script: Path, error: BaseException) -> ValueError:
    """Names the last line of the script that ran."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(script)]
    message = str(error)
    if isinstance(error, SyntaxError) and not lines:
        lines, message = [error.lineno], error.msg
    where = f"{script}, line {lines[-1]}" if lines and lines[-1] else str(script)
    return ValueError(f"{where}: {type(error).__name__}: {message}")


def _run(script: Path) -> dict[str, Any]:
    """The script's globals, if it ran to its end."""
    try:
        return runpy.run_path(str(script), run_name="__main__")
    except _Done:
        return {}
    except SystemExit as error:
        if error.code:
            raise ValueError(f"{script} exited with {error.code!r}") from None
        return {}
    except Exception as error:
        raise _failure(script, error) from None


def profile_script(
    script: Path, arguments: Sequence[str], at_replay: int, measure: Callable[[Graph], Profile]
) -> Profile:
    """Profiles the graph of the script's nth replay, while all that it uses is still open.

    Profiling changes the script's arrays, so the script goes no further.
    """
    script.read_bytes()  # so that a missing file is not blamed on the script's code
    replay, count = Graph.replay, 0
    outcome: list[Profile | Exception] = []

    def counted(graph: Graph, *args: Any, **keywords: Any) -> None:
        nonlocal count
        replay(graph, *args, **keywords)
        count += 1
        if count == at_replay:
            with _replaced(Graph, "replay", replay):
                try:
                    outcome.append(measure(graph))
                except Exception as error:
                    outcome.append(error)
        if count >= at_replay:
            raise _Done

    with ExitStack() as stack:
        stack.enter_context(_replaced(Graph, "replay", counted))
        stack.enter_context(_replaced(sys, "argv", [str(script), *arguments]))
        stack.enter_context(_replaced(sys, "path", [str(script.parent), *sys.path]))
        names = _run(script)
    if outcome:
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]
    if count:
        raise ValueError(f"--at-replay is {at_replay}, but {script} made only {count} replays")
    graphs = [each for each in names.values() if isinstance(each, Graph)]
    if not graphs:
        raise ValueError(f"{script} replayed no graph, and left none in a global variable")
    try:
        return measure(graphs[-1])
    except RuntimeError as error:  # the script closed it
        raise ValueError(f"{script}: {error}") from None
