"""A decode step's state on the device, and the launch that fills it: plan.cu."""

import ctypes
import itertools
from collections import Counter
from typing import Any

from stepgraph.kernels.attention.block_table import whole_table
from stepgraph.kernels.attention.step import PLAN_THREADS, LoopState, PlanState, section_bytes
from stepgraph.kernels.common.operands import KERNELS, vector_view
from stepgraph.kernels.decode import cpu
from stepgraph.kernels.decode.cpu import MergeTask, Segment, Share
from stepgraph.kernels.decode.tiling import MAX_WORKERS, Schedule
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.jit.structs import read_struct
from stepgraph.runtime.jit.template import Config, Template
from stepgraph.runtime.launch import Cost, Launch

_FILE = KERNELS / "decode/plan.cu"
Plan = read_struct(_FILE, "Plan")
SchedulerParams = read_struct(_FILE, "SchedulerParams")
PlanArguments = read_struct(_FILE, "PlanArguments")
_CONFIG: Config = {"kThreads": PLAN_THREADS, "kMaxWorkers": MAX_WORKERS}
PLAN = Template(_FILE, "plan", PlanArguments, cpu.plan, _CONFIG, pointees=(Share, MergeTask))


def merge_sections(tasks: int) -> dict[str, int]:
    return {"task_count": 4, "tasks": (tasks + 1) * ctypes.sizeof(MergeTask)}


def stream_sections(schedule: Schedule) -> dict[str, int]:
    return {
        "shares": schedule.workers * ctypes.sizeof(Share),
        "segments": schedule.segments * ctypes.sizeof(Segment),
    }


def scheduler_params(schedule: Schedule) -> Any:
    return SchedulerParams(**{x: getattr(schedule, x) for x, _ in SchedulerParams._fields_})


def decode_sections(schedule: Schedule) -> dict[str, int]:
    return section_bytes(
        schedule.geometry, **stream_sections(schedule), **merge_sections(schedule.slots)
    )


class DecodeState(LoopState):
    queries_name = "query_counts"

    def __init__(self, schedule: Schedule, memory: Strided, owner: PlanState | None = None) -> None:
        super().__init__(schedule.geometry, memory, Plan, decode_sections(schedule), owner)
        self.schedule = schedule
        self.scheduler = scheduler_params(schedule)

    @staticmethod
    def size(schedule: Schedule) -> int:
        return sum(decode_sections(schedule).values())

    def launch(
        self, lengths: Strided, queries: Strided | None = None, table: Strided | None = None
    ) -> Launch:
        geometry = self.geometry
        args = bind(
            PlanArguments,
            plan=self.plan,
            lengths=vector_view(lengths),
            queries=vector_view(geometry.query_tokens if queries is None else queries),
            rows=lengths.size,
            max_length=geometry.max_length,
            page_size=geometry.page_size,
            window=geometry.window,
            query_tokens=geometry.query_tokens,
            scheduler=self.scheduler,
            table=whole_table(table, geometry.table_columns),
        )

        def cost() -> Cost:
            tokens: Counter[int] = Counter()
            for each in itertools.chain(*self.segments()):
                tokens[each.row] += each.end - each.begin
            pages = sum(ceil_div(count, geometry.page_size) for count in tokens.values())
            entry_bytes = 0 if table is None else table.dtype.itemsize + 4
            return Cost(
                lengths.nbytes + args.table.rows * args.table.width * entry_bytes + 4 * pages
            )

        launch = Launch(PLAN, self.memory.place, self.plan_grid, PLAN_THREADS, args, cost=cost)
        launch.writes_plan = self
        return launch

    def loop_fields(self) -> dict[str, Any]:
        return super().loop_fields() | {"plan": self.plan, "scheduler": self.scheduler}

    def segments(self) -> list[list[Any]]:
        return download_segments(self, self.schedule)


def download_segments(state: PlanState, schedule: Schedule) -> list[list[Any]]:
    """Each worker's, in the plan that is now on the device."""
    shares, others = state.download("shares", Share), state.download("segments", Segment)
    return [
        [share.first, *others[share.next : share.stop]] if share.first.end else []
        for share in shares[: schedule.workers]
    ]
