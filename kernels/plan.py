"""A decode step's state on the device, and the launch that fills it: plan.cu."""

import ctypes

from stepgraph.kernels.operands import FOLDER, Values, values_of
from stepgraph.kernels.schedule import MOST_GROUPS, Schedule
from stepgraph.kernels.state import PLAN_THREADS, State, TableChange, section_bytes, whole_table
from stepgraph.kernels.structs import MergeTask, Plan, Segment, Share
from stepgraph.kernels.twins import plan as twin
from stepgraph.runtime.launch import Launch, Template
from stepgraph.runtime.strided import Strided
from stepgraph.runtime.structs import read_struct

Dealing = read_struct(FOLDER / "deal.cuh", "Dealing")
PlanArguments = read_struct(FOLDER / "plan.cu", "PlanArguments", Plan, Values, Dealing, TableChange)
PLAN = Template(
    FOLDER / "plan.cu",
    "plan",
    PlanArguments,
    twin.plan,
    {"kThreads": PLAN_THREADS, "kMostGroups": MOST_GROUPS},
)


def _sections(schedule: Schedule) -> dict[str, int]:
    return section_bytes(
        schedule.geometry,
        shares=schedule.groups * ctypes.sizeof(Share),
        task_count=4,
        segments=schedule.segments * ctypes.sizeof(Segment),
        tasks=(schedule.slots + 1) * ctypes.sizeof(MergeTask),
    )


class StepState(State):
    queries_name = "query_counts"

    def __init__(self, schedule: Schedule, memory: Strided) -> None:
        super().__init__(schedule.geometry, memory, Plan, _sections(schedule))
        self.schedule = schedule
        self.dealing = Dealing(**{name: getattr(schedule, name) for name, _ in Dealing._fields_})

    @staticmethod
    def size(schedule: Schedule) -> int:
        return sum(_sections(schedule).values())

    def launch(
        self, lengths: Strided, queries: Strided | None = None, table: Strided | None = None
    ) -> Launch:
        geometry = self.geometry
        args = PlanArguments(
            plan=self.plan,
            lengths=values_of(lengths),
            queries=values_of(geometry.query_tokens if queries is None else queries),
            rows=lengths.size,
            max_length=geometry.max_length,
            page_size=geometry.page_size,
            window=geometry.window,
            query_tokens=geometry.query_tokens,
            dealing=self.dealing,
        )
        if table is not None:
            args.table = whole_table(table, geometry.table_columns)
        keep = self.memory, lengths, queries, table
        return Launch(PLAN, self.memory.place, self.plan_grid, PLAN_THREADS, args, keep)
