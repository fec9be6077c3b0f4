"""The step's state on the device, and the launch that fills it: plan.cu."""

import ctypes
from typing import Any

from stepgraph.kernels.operands import FOLDER, KINDS, Values, values_of
from stepgraph.kernels.schedule import MOST_GROUPS, Schedule
from stepgraph.kernels.structs import MergeTask, Plan, Segment, Share
from stepgraph.kernels.twins import plan as twin
from stepgraph.runtime.dtypes import INT32
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.memory import round_up
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.structs import read_struct

TableChange = read_struct(FOLDER / "table.cuh", "TableChange", Values)
PlanArguments = read_struct(FOLDER / "plan.cu", "PlanArguments", Plan, Values, TableChange)

_THREADS = 256
_MOST_ROW_BLOCKS = 1024
PLAN = Template(
    FOLDER / "plan.cu",
    "plan",
    PlanArguments,
    twin.plan,
    {"kThreads": _THREADS, "kMostGroups": MOST_GROUPS},
)


def _section_bytes(schedule: Schedule) -> dict[str, int]:
    geometry = schedule.geometry
    sizes = {
        "shares": schedule.groups * ctypes.sizeof(Share),
        "task_count": 4,
        "table_shape": 8,
        "pages_needed": 4 * geometry.max_batch,
        "errors": 4 * geometry.max_batch,
        "segments": schedule.segments * ctypes.sizeof(Segment),
        "tasks": (schedule.slots + 1) * ctypes.sizeof(MergeTask),
        "table": 4 * geometry.max_batch * geometry.table_columns,
    }
    return {name: round_up(size, 128) for name, size in sizes.items()}


class StepState:
    """The table, plan and error flags of one step, laid out in `memory`.

    Zeroed memory is the step in which every row is empty.
    """

    def __init__(self, schedule: Schedule, memory: Strided) -> None:
        geometry = schedule.geometry
        self.schedule = schedule
        self.memory = memory
        self.plan = Plan(max_batch=geometry.max_batch, columns=geometry.table_columns)
        pointer = memory.pointer
        for name, size in _section_bytes(schedule).items():
            setattr(self.plan, name, pointer)
            pointer += size
        self.errors = self._integers(self.plan.errors, geometry.max_batch)
        self.table = self._integers(self.plan.table, geometry.max_batch, geometry.table_columns)

    @staticmethod
    def size(schedule: Schedule) -> int:
        return sum(_section_bytes(schedule).values())

    def _integers(self, pointer: int, *shape: int) -> Strided:
        return Strided.dense(self.memory.place, pointer, shape, INT32, self.memory)


def whole_table(table: Strided, columns: int) -> Any:
    """The TableChange that copies `table`, as far as the state's `columns`."""
    return TableChange(
        given=1,
        rows=table.shape[0],
        width=min(table.shape[1], columns),
        whole=Values(table.pointer, table.strides[1], KINDS.index(table.dtype)),
        row_stride=table.strides[0],
    )


def plan_launch(
    state: StepState, lengths: Strided, counts: Strided | None, table: Strided | None = None
) -> Launch:
    schedule, geometry = state.schedule, state.schedule.geometry
    args = PlanArguments(
        plan=state.plan,
        lengths=values_of(lengths),
        counts=values_of(geometry.query_tokens if counts is None else counts),
        rows=lengths.size,
        max_length=geometry.max_length,
        page_size=geometry.page_size,
        window=geometry.window,
        query_tokens=geometry.query_tokens,
        groups=schedule.groups,
        row_cost=schedule.row_cost,
        least_share=schedule.least_share,
        partition=schedule.partition,
        most_parts=schedule.most_parts,
    )
    if table is not None:
        args.table = whole_table(table, geometry.table_columns)
    grid = 1 + min(geometry.max_batch, _MOST_ROW_BLOCKS), 1
    keep = state.memory, lengths, counts, table
    return Launch(PLAN, state.memory.place, grid, _THREADS, args, keep)
