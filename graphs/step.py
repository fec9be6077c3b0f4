"""A step's own arguments: lengths, block table and query counts."""

from typing import Any, NamedTuple

import numpy as np

from stepgraph.graphs.checks import Indices, check_range, checked_indices, on_device
from stepgraph.kernels.geometry import Geometry
from stepgraph.kernels.plan import StepState, plan_launch
from stepgraph.runtime.device import Device
from stepgraph.runtime.launch import Launch
from stepgraph.runtime.queue import Queue


class Step(NamedTuple):
    lengths: Indices
    table: Indices | None
    counts: Indices | None

    def launch(self, queue: Queue, state: StepState) -> Launch:
        """Plans from copies on the device. In a capture, arrays on the host are refused."""
        lengths = on_device(queue, self.lengths, "lengths")
        table = None if self.table is None else on_device(queue, self.table, "block_table")
        counts = None if self.counts is None else on_device(queue, self.counts, "query_counts")
        return plan_launch(state, lengths, counts, table)


def checked_step(device: Device, lengths: Any, table: Any, counts: Any) -> Step:
    step = Step(
        checked_indices(lengths, "lengths", device),
        None if table is None else checked_indices(table, "block_table", device, axes=2),
        None if counts is None else checked_indices(counts, "query_counts", device),
    )
    if step.counts is not None and step.counts.shape != step.lengths.shape:
        raise ValueError(
            f"query_counts must have the shape of lengths, {step.lengths.shape}, "
            f"got {step.counts.shape}"
        )
    return step


def check_limits(step: Step, geometry: Geometry, table_shape: tuple[int, ...] | None) -> None:
    """Checks all that the host can see. `table_shape` is None if only the device knows it."""
    lengths, table, counts = step
    rows = lengths.shape[0]
    if rows > geometry.max_batch:
        raise ValueError(f"lengths has {rows} rows, but max_batch is {geometry.max_batch}")
    if table is not None and table.shape[0] > geometry.max_batch:
        raise ValueError(
            f"block_table has {table.shape[0]} rows, but max_batch is {geometry.max_batch}"
        )
    if isinstance(counts, np.ndarray):
        check_range(counts, "query_counts", geometry.query_tokens, "query_tokens")
    if not isinstance(lengths, np.ndarray):
        return
    most, limit = geometry.max_length, "max_length"
    if table_shape is not None:
        if (room := table_shape[1] * geometry.page_size) <= most:
            most, limit = room, "what the columns of block_table hold"
        if rows > table_shape[0] and lengths[table_shape[0] :].any():
            raise ValueError(
                f"lengths has live rows past the {table_shape[0]} rows of block_table"
                if table_shape[0]
                else "lengths has live rows, but no block_table has been given"
            )
    check_range(lengths, "lengths", most, limit)
