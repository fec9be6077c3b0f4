"""What a followed thread is in the middle of."""

import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from stepgraph.tools.profiling.follow.work import Work

_NOT_THE_PROGRAM = "stepgraph", "torch", "contextlib", "concurrent", "threading"


def program_line() -> str:
    """The program's line that this thread is running."""
    frame: Any = sys._getframe(2)
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _NOT_THE_PROGRAM:
            return f"{frame.f_code.co_filename}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


class ThreadState(threading.local):
    inside = False  # a hooked call, of which the calls that it makes are a part
    ran: list[tuple[int, int, str]] | None = (
        None  # the clock's, while a timed piece runs on the CPU device
    )
    captured: Work | None = None  # our launches in PyTorch's open capture
    capture_start: float | None = None


def timed(thread: ThreadState, kernel: str, run: Callable[..., object], *args: Any) -> None:
    ran, thread.ran = thread.ran, None  # what a function launches is part of it
    start = time.perf_counter_ns()
    run(*args)
    if ran is not None:
        ran.append((start, time.perf_counter_ns(), kernel))
    thread.ran = ran
