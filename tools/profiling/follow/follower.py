"""`follow`: the profile of a program's own steps, taken as they run."""

import threading
from collections.abc import Callable
from typing import Self

from stepgraph.runtime.queue import active
from stepgraph.runtime.scalars import checked_flag, checked_integer
from stepgraph.tools.profiling.follow.analysis import analyse
from stepgraph.tools.profiling.follow.hooks import Hooks
from stepgraph.tools.profiling.follow.journal import Journal
from stepgraph.tools.profiling.follow.result import LoopProfile

MAX_STEPS = 10_000
_UNSEEN = (
    "PyTorch replayed a graph that was captured before following began. Follow from before the "
    "capture, to see stepgraph's nodes in it."
)

_following = threading.Lock()  # the hooks are the whole process's


class Follower:
    """Follows the steps of a `with` block. Make one with `follow`."""

    def __init__(
        self, steps: int, skip: int, node_times: bool, on_full: Callable[[], None] | None = None
    ) -> None:
        self._on_full = on_full  # called after the last step, if the program goes on to another
        self._journal: Journal | None = Journal(steps, skip, node_times, self._full)
        self._hooks: Hooks | None = None
        self._lock = threading.RLock()
        self._entered = False
        self._notes: list[str] = []
        self._result: LoopProfile | None = None
        self._absence = "the follower has not been used in a with block"

    def __enter__(self) -> Self:
        if self._entered or self._journal is None:
            raise RuntimeError("a follower serves one with block: call follow() again")
        if active.recorder is not None:
            raise RuntimeError("following cannot begin while this thread is recording")
        if not _following.acquire(blocking=False):
            raise RuntimeError("this process is already being followed")
        self._entered, self._hooks = True, Hooks(self._journal)
        try:
            self._hooks.attach()
        except BaseException:
            self._stop()
            raise
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        try:
            self._stop()
        except RuntimeError:  # a GPU that has failed must not hide the program's own error
            if kind is None:
                raise

    @property
    def result(self) -> LoopProfile:
        """Of the steps that ran, even if the block raised. Its first use measures the limits."""
        with self._lock:
            if self._hooks is not None:
                raise RuntimeError("there is no result until the with block has ended")
            if self._entered and (journal := self._journal) is not None:
                self._result = analyse(journal, self._notes)
                self._journal = None  # it holds plans, and a layer's arrays for each
            if self._result is None:
                raise ValueError(self._absence)
            return self._result

    def _full(self) -> None:
        self._stop()
        if self._on_full is not None:
            self._on_full()

    def _stop(self) -> None:
        with self._lock:
            hooks, journal, self._hooks = self._hooks, self._journal, None
            if hooks is None or journal is None:
                return
            try:
                with journal.lock:
                    journal.open = False
                    hooks.detach()
                self._notes = [_UNSEEN] * hooks.unseen_graphs
                self._absence = " ".join([_no_step(journal), *self._notes])
                if journal.clock is not None:
                    journal.clock.stop()
            finally:
                _following.release()


def _no_step(journal: Journal) -> str:
    if journal.skip and journal.device is not None:
        return f"no step ran after the {journal.skip:,} that were to be skipped."
    return "no step ran: no graph was replayed, no loop run and no attention object called."


def follow(steps: int = 100, *, skip: int = 0, node_times: bool = True) -> Follower:
    """Follows up to `steps` steps of a `with` block, after the first `skip`, and changes none.

    It sees every thread's graphs, loops, attention objects and models, and stepgraph's nodes in
    the graphs that PyTorch captures within the block. With `node_times`, CUPTI times a GPU's nodes.
    """
    steps = checked_integer(steps, "steps", 1, MAX_STEPS)
    return Follower(steps, checked_integer(skip, "skip", 0), checked_flag(node_times, "node_times"))
