"""The structs that the prefill kernels and their twins share."""

from pathlib import Path

from stepgraph.kernels.operands import Pages, Rows, Values
from stepgraph.kernels.state import TableChange
from stepgraph.kernels.structs import Results
from stepgraph.runtime.structs import read_struct

FOLDER = Path(__file__).parent
Span = read_struct(FOLDER / "spans.cuh", "Span")
Totals = read_struct(FOLDER / "spans.cuh", "Totals")
PrefillPlan = read_struct(FOLDER / "spans.cuh", "PrefillPlan")
PrefillPlanArguments = read_struct(
    FOLDER / "plan.cu", "PrefillPlanArguments", PrefillPlan, Values, TableChange
)
Problem = read_struct(FOLDER / "problem.cuh", "Problem", PrefillPlan, Rows, Pages, Values)
_MEMBERS = Problem, Results, Rows, Pages, Values
ForwardArguments = read_struct(FOLDER / "problem.cuh", "ForwardArguments", *_MEMBERS)
BackwardArguments = read_struct(FOLDER / "backward.cuh", "BackwardArguments", *_MEMBERS)
