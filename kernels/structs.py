"""The structs of plan.cuh and softmax.cuh, which several kernels and their twins share."""

from stepgraph.kernels.operands import FOLDER, Rows, Values
from stepgraph.runtime.structs import read_struct

Segment = read_struct(FOLDER / "plan.cuh", "Segment")
Share = read_struct(FOLDER / "plan.cuh", "Share", Segment)
MergeTask = read_struct(FOLDER / "plan.cuh", "MergeTask")
Plan = read_struct(FOLDER / "plan.cuh", "Plan")
Results = read_struct(FOLDER / "softmax.cuh", "Results", Rows, Values)
Partials = read_struct(FOLDER / "softmax.cuh", "Partials")
