"""A step's own arguments: lengths, block table, and query counts or starts."""

from typing import Any, NamedTuple

import numpy as np

from stepgraph.graphs.attention.page_lists import ListedTable, PageLists, listed_table
from stepgraph.graphs.checks import Indices, Upload, check_range, checked_indices, on_device
from stepgraph.kernels.attention.geometry import Geometry
from stepgraph.kernels.attention.mask import key_range, make_mask
from stepgraph.kernels.attention.step import PlanState
from stepgraph.kernels.common.operands import INDEX_DTYPES
from stepgraph.runtime.arrays.dtypes import INT64, HostArray
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.cuda.device import Device


class Step(NamedTuple):
    lengths: Indices
    table: Indices | None
    queries: Indices | None

    def on_device(
        self, upload: Upload, state: PlanState
    ) -> tuple[Strided, Strided | None, Strided | None]:
        """The arguments of `state.launch`. In a capture, arrays on the host are refused."""
        if isinstance(self.table, ListedTable):
            raise ValueError("PageLists on the device is only for an update outside a recording")
        lengths = on_device(upload, self.lengths, "lengths")
        table = None if self.table is None else on_device(upload, self.table, "block_table")
        if self.queries is None:
            return lengths, None, table
        return lengths, on_device(upload, self.queries, state.queries_name), table


def checked_step(device: Device, lengths: Any, table: Any, counts: Any = None) -> Step:
    if isinstance(table, PageLists):
        table = listed_table(table, device)
    elif table is not None:
        table = checked_indices(table, "block_table", device, axes=2)
    step = Step(
        checked_indices(lengths, "lengths", device),
        table,
        None if counts is None else checked_indices(counts, "query_counts", device),
    )
    if step.queries is not None and step.queries.shape != step.lengths.shape:
        raise ValueError(
            f"query_counts must have the shape of lengths, {step.lengths.shape}, "
            f"got {step.queries.shape}"
        )
    return step


def are_plain_starts(starts: Any, lengths: Any, most_tokens: int) -> bool:
    """Whether they are a NumPy array that `checked_ragged_step` would accept."""
    return (
        type(starts) is type(lengths) is np.ndarray
        and starts.shape == (lengths.size + 1,)
        and starts.dtype in INDEX_DTYPES
        and starts.item(0) == 0
        and starts.item(-1) <= most_tokens
        and not np.count_nonzero(starts[1:] < starts[:-1])
    )


def checked_ragged_step(
    device: Device, lengths: Any, table: Any, starts: Any, most_tokens: int, limit: str
) -> Step:
    step = checked_step(device, lengths, table)
    if starts is None:
        return step
    starts = checked_indices(starts, "query_starts", device)
    if starts.size != step.lengths.size + 1:
        raise ValueError(
            f"query_starts must have one more entry than the {step.lengths.size} of lengths, "
            f"got {starts.size}"
        )
    if isinstance(starts, np.ndarray):
        check_range(starts, "query_starts", most_tokens, limit)
        if starts[0]:
            raise ValueError(f"query_starts must begin with 0, got {starts[0]}")
        if len(falls := np.flatnonzero(np.diff(starts.astype(INT64)) < 0)):
            before, after = starts[falls[0] : falls[0] + 2]
            raise ValueError(f"query_starts must never fall, but {after} follows {before}")
    return step._replace(queries=starts)


def checked_key_ranges(
    given: Any, device: Device, shape: tuple[int, ...] | None = None
) -> Indices | None:
    """Any values will do: the device cuts them to their row."""
    if given is None:
        return None
    ranges = checked_indices(given, "key_ranges", device, axes=None)
    if ranges.ndim not in (2, 3) or ranges.shape[-1] != 2 or shape not in (None, ranges.shape):
        wanted = shape or "((batch,) tokens, 2)"
        raise ValueError(f"key_ranges must have shape {wanted}, got {ranges.shape}")
    return ranges


def check_ranges_fit(ranges: Indices, step: Step, max_batch: int, max_tokens: int) -> None:
    """For an `update`, which has no q. Ranges of three axes are for an even one."""
    shape, rows, starts = ranges.shape, step.lengths.size, step.queries
    if (tokens := ranges.size // 2) > max_tokens:
        raise ValueError(f"key_ranges has {tokens} tokens, but max_tokens is {max_tokens}")
    if len(shape) == 3:
        if starts is not None:
            raise ValueError(f"with query_starts, key_ranges must be [tokens, 2], got {shape}")
        if not rows <= shape[0] <= max_batch:
            raise ValueError(
                f"key_ranges must have from the {rows} rows of lengths to max_batch, {max_batch}, "
                f"got {shape[0]}"
            )
    elif not isinstance(starts, Strided) and tokens < (n := rows if starts is None else starts[-1]):
        raise ValueError(f"key_ranges has {tokens} tokens, but the step has {n} queries")


def check_counts(step: Step, geometry: Geometry) -> None:
    if isinstance(step.queries, np.ndarray):
        check_range(step.queries, "query_counts", geometry.query_tokens, "query_tokens")


def length_limit(
    geometry: Geometry, rows: int, table_shape: tuple[int, ...] | None
) -> tuple[int, str]:
    """Checks a step's shapes, and gives the greatest length that they allow, with its cause."""
    if rows > geometry.max_batch:
        raise ValueError(f"lengths has {rows} rows, but max_batch is {geometry.max_batch}")
    if table_shape is not None:
        if table_shape[0] > geometry.max_batch:
            raise ValueError(
                f"block_table has {table_shape[0]} rows, but max_batch is {geometry.max_batch}"
            )
        if (room := table_shape[1] * geometry.page_size) <= geometry.max_length:
            return room, "what the columns of block_table hold"
    return geometry.max_length, "max_length"


def check_limits(step: Step, geometry: Geometry, table_shape: tuple[int, ...] | None) -> None:
    """Checks all that the host can see. `table_shape` is None if only the device knows it."""
    lengths = step.lengths
    most, limit = length_limit(geometry, lengths.shape[0], table_shape)
    if not isinstance(lengths, np.ndarray):
        return
    if table_shape and len(lengths) > table_shape[0] and lengths[table_shape[0] :].any():
        raise ValueError(
            f"lengths has live rows past the {table_shape[0]} rows of block_table"
            if table_shape[0]
            else "lengths has live rows, but no block_table has been given, or the update that "
            "gave the last one was interrupted"
        )
    check_range(lengths, "lengths", most, limit)


def _first_keys(ranges: Indices, counts: HostArray, lengths: HostArray) -> HostArray:
    """Of each row: the first key that is new, or that the host can tell is seen."""
    begins: HostArray = np.maximum(lengths - counts, 0)
    if isinstance(ranges, np.ndarray):
        rows = np.repeat(np.arange(len(counts)), counts)[: ranges.size // 2]
        first, end = ranges.reshape(-1, 2)[: len(rows)].astype(INT64).clip(0, lengths[rows, None]).T
        np.minimum.at(begins, rows[first < end], first[first < end])
    return begins


def check_rows(
    step: Step,
    geometry: Geometry,
    counts: HostArray | int,
    batch: int,
    page_count: int,
    ranges: Indices | None = None,
) -> None:
    """What the device would answer with NaN, where the host can see it."""
    lengths, table, _ = step
    if not isinstance(lengths, np.ndarray):
        return
    queries = np.asarray(counts, INT64)
    ends = np.where(queries > 0, lengths.astype(INT64), 0)
    if ends[batch:].any():
        raise ValueError(f"lengths has live rows past the {batch} rows of q")
    if not isinstance(table, np.ndarray):
        return
    rows = min(len(table), len(ends))
    begins, _ = key_range(make_mask(geometry.window), ends - queries, ends)
    if ranges is not None:
        begins = _first_keys(ranges, np.broadcast_to(queries, ends.shape), ends)
    firsts = geometry.page_size * np.arange(table.shape[1])
    read = (firsts < ends[:rows, None]) & (firsts + geometry.page_size > begins[:rows, None])
    outside = np.argwhere(read & ((table[:rows] < 0) | (table[:rows] >= page_count)))
    if len(outside):
        row, column = outside[0]
        raise ValueError(
            f"block_table[{row}, {column}] is {table[row, column]}, but the cache has "
            f"{page_count} pages"
        )
