"""The profile of a user's script: at one of its replays, or over its steps."""

import os
import runpy
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

from stepgraph.graphs.capture.graph import Graph
from stepgraph.tools.profiling.follow.follower import Follower
from stepgraph.tools.profiling.follow.result import LoopProfile
from stepgraph.tools.profiling.result import Profile

_VLLM_PROCESSES = "VLLM_ENABLE_V1_MULTIPROCESSING"


def _frames(script: Path, error: BaseException) -> list[tuple[Any, int]]:
    """Those of the script that `error` passed through, each with its line."""
    frames = traceback.walk_tb(error.__traceback__)
    return [(frame, line) for frame, line in frames if frame.f_code.co_filename == str(script)]


def _failure(script: Path, error: BaseException, when: str = "") -> ValueError:
    """Names the last line of the script that ran."""
    frames = _frames(script, error)
    line, message = frames[-1][1] if frames else None, str(error)
    if isinstance(error, SyntaxError) and not frames:
        line, message = error.lineno, error.msg
    where = f"{script}, line {line}" if line else str(script)
    return ValueError(f"{where}: {type(error).__name__}: {message}{when}")


def _run(script: Path) -> dict[str, Any] | ValueError:
    """The script's globals, or how it failed."""
    try:
        return runpy.run_path(str(script), run_name="__main__")
    except KeyboardInterrupt:
        raise
    except SystemExit as error:
        if error.code:
            return ValueError(f"{script} exited with {error.code!r}")
        return next((frame.f_globals for frame, _ in _frames(script, error)), {})
    except BaseException as error:
        return _failure(script, error)


def _checked(script: Path) -> Path:
    if script.suffix == ".json" or script.is_dir():
        raise ValueError(
            f"{script} is not a Python script. Give a model with --config, or a saved profile "
            "with --load"
        )
    script.open().close()  # so that a missing file is not blamed on the script's code
    return script.absolute()


@contextmanager
def _as_main(script: Path, arguments: Sequence[str]) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(chdir(Path.cwd()))
        stack.enter_context(patch.object(sys, "argv", [str(script), *arguments]))
        stack.enter_context(patch.object(sys, "path", [str(script.resolve().parent), *sys.path]))
        yield


def profile_script(
    script: Path,
    arguments: Sequence[str],
    at_replay: int,
    measure: Callable[[Graph], Profile],
    show: Callable[[Profile], None],
) -> None:
    """Profiles the graph of the script's nth replay, while all that it uses is still open.

    Profiling changes the script's arrays, so the script goes no further. The result is shown before
    it is stopped, since its way out may fail or hang.
    """
    script = _checked(script)
    replay, count, measuring = Graph.replay, 0, False
    errors: list[BaseException] = []  # ours, kept from the script's handlers

    def finish(graph: Graph) -> None:
        try:
            found = measure(graph)
        except Exception as error:  # a replay may run the script's functions
            raise _failure(script, error, " (while profiling its graph)") from None
        show(replace(found, title=script.name))

    def counted(graph: Graph, *args: Any, **keywords: Any) -> None:
        nonlocal count, measuring
        replay(graph, *args, **keywords)
        if measuring:
            return
        count += 1
        if count == at_replay:
            measuring = True
            try:
                finish(graph)
            except BaseException as error:
                errors.append(error)
            measuring = False
        if count >= at_replay:
            raise SystemExit  # `except Exception` lets it through, and a thread ends quietly

    with _as_main(script, arguments):
        with patch.object(Graph, "replay", counted):
            outcome = _run(script)
        if errors:
            raise errors[0]
        if measuring:
            raise ValueError(f"{script} ended while one of its threads was being profiled")
        if count >= at_replay:
            return
        if isinstance(outcome, ValueError):
            raise outcome
        if count:
            raise ValueError(f"--at-replay is {at_replay}, but {script} made only {count} replays")
        graphs = [each for each in outcome.values() if isinstance(each, Graph)]
        if not graphs:
            raise ValueError(
                f"{script} replayed no graph, and left none in a global variable. To follow a "
                "Model, a Loop, eager calls or PyTorch's graphs, give --steps"
            )
        finish(graphs[-1])


def follow_script(
    script: Path,
    arguments: Sequence[str],
    steps: int,
    skip: int,
    node_times: bool,
    show: Callable[[LoopProfile], None],
) -> None:
    """Shows the result as soon as the steps have run, and lets the script go on to its end.

    If it fails or is interrupted before then, the steps that did run are shown.
    """
    script = _checked(script)
    errors: list[Exception] = []  # ours, kept from the script
    shown, showing = False, threading.Lock()

    def finish() -> None:
        nonlocal shown
        with showing:  # the script may end while one of its threads is here
            if shown:
                return
            shown = True
            try:
                show(replace(follower.result, title=script.name))
            except Exception as error:
                errors.append(error)

    follower = Follower(steps, skip, node_times, finish)
    # Unless told not to, vLLM runs its engine in another process.
    in_process = {_VLLM_PROCESSES: os.environ.get(_VLLM_PROCESSES, "0")}
    try:
        with _as_main(script, arguments), patch.dict(os.environ, in_process), follower:
            outcome = _run(script)
    finally:
        finish()
    if isinstance(outcome, ValueError):
        raise outcome
    if errors:
        raise errors[0]
