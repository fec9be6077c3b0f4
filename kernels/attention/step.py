"""The device memory that a step keeps between `update` and its layers."""

import ctypes
import itertools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from stepgraph.kernels.attention.block_table import KeyRange, distinct_slots
from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.runtime.arrays.array import Array
from stepgraph.runtime.arrays.dtypes import INT32
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.memory import round_up
from stepgraph.runtime.launch import Launch

PLAN_THREADS = 256
_MAX_ROW_BLOCKS = 1024
_BORROWED = "table_shape", "errors", "table", "ranges", "row_ranges"  # by a second plan

# The profiler sets it, so that a launch's cost reads an earlier step's copy of `memory`.
snapshot_of: ContextVar[Callable[["PlanState"], Strided]] = ContextVar("snapshot_of")


def section_bytes(geometry: Geometry, **sizes: int) -> dict[str, int]:
    """`sizes`, then the sections that every plan has."""
    sizes |= {
        "table_shape": 8,
        "pages_needed": 4 * geometry.max_batch,
        "errors": 4 * geometry.max_batch,
        "table": 4 * geometry.max_batch * geometry.table_columns,
    }
    return {name: round_up(size, 128) for name, size in sizes.items()}


def second_plan_bytes(sections: dict[str, int]) -> int:
    """For the section "second": those of a plan that borrows its table."""
    return sum(size for name, size in sections.items() if name not in _BORROWED)


class PlanState:
    """The table, plan and error flags. Zeroed memory is the step in which every row is empty.

    A call that the step's plan does not suit makes a second one. That lies in a section of its
    `owner`, and has the owner's table and flags.
    """

    queries_name: str  # of the argument that says which queries a row has
    shares_prefixes = False  # whether a page that several rows hold is read once

    def __init__(
        self,
        geometry: Geometry,
        memory: Strided,
        struct: Any,
        sections: dict[str, int],
        owner: "PlanState | None" = None,
    ) -> None:
        self.geometry = geometry
        self.memory = memory
        self.owner = owner
        borrowed = (
            {name: x for name, x in owner.sections.items() if name in _BORROWED} if owner else {}
        )
        own = {name: size for name, size in sections.items() if name not in borrowed}
        places = zip(own.items(), itertools.accumulate(own.values(), initial=0), strict=False)
        self.sections: dict[str, Strided] = borrowed | {
            name: memory.part(at, (size,)) for (name, size), at in places
        }
        self.plan = self.bound_plan(struct)
        self.errors = self.sections["errors"].part(0, (geometry.max_batch,), INT32)
        self.plan_grid = 1 + min(geometry.max_batch, _MAX_ROW_BLOCKS), 1

    def launch(self, lengths: Strided, queries: Strided | None, table: Strided | None) -> Launch:
        """Takes a snapshot of the step, and plans it."""
        raise NotImplementedError

    def bound_plan(self, struct: Any, **others: Any) -> Any:
        pointers = {name: at for name, at in self.sections.items() if hasattr(struct, name)}
        sizes = {"max_batch": self.geometry.max_batch, "columns": self.geometry.table_columns}
        return bind(struct, **sizes | pointers | others)

    def download(self, section: str, struct: Any) -> Any:
        """A copy on the host of a section, as an array of `struct`. It waits for the device."""
        size = self.sections[section].size
        data = Array.of(self._readable(section).part(0, (size,))).numpy()
        return (struct * (size // ctypes.sizeof(struct))).from_buffer(data)

    def distinct_keys(self, ranges: list[KeyRange], page_size: int) -> int:
        """Of those tokens, by the table that is now on the device. It waits for the device."""
        if not ranges:
            return 0
        shape = 1 + max(row for row, _, _ in ranges), self.geometry.table_columns
        table = Array.of(self._readable("table").part(0, shape, INT32)).numpy()
        return distinct_slots(table, ranges, page_size)

    def _readable(self, section: str) -> Strided:
        whole, earlier = self.owner or self, snapshot_of.get(None)
        if earlier is None:
            return self.sections[section]
        return earlier(whole).part(self.sections[section].pointer - whole.memory.pointer)


class LoopState(PlanState):
    """One that a loop can plan from the lengths alone: a `LoopPlan`."""

    def check_loop(self) -> None:
        pass

    def table_only(self, update: Launch) -> Launch | None:
        if not update.arguments.table.given:
            return None
        # The recording keeps the arrays. With every row empty, it can find no bad length.
        arguments = type(update.arguments).from_buffer_copy(update.arguments)
        arguments.rows = 0
        return Launch(update.template, update.device, update.grid, update.block, arguments)

    def loop_fields(self) -> dict[str, Any]:
        return vars(self.geometry) | self.sections | {"columns": self.plan.columns}
