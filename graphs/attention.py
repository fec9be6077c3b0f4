"""`DecodeAttention`: compiled and allocated once, planned once a step, called once a layer."""

import weakref
from typing import Any, Self

import numpy as np

from stepgraph.graphs.checks import checked
from stepgraph.graphs.layer import checked_layer, enqueue_layer
from stepgraph.graphs.step import checked_step
from stepgraph.graphs.updater import Updater
from stepgraph.kernels.attend import merge_template, split_template
from stepgraph.kernels.geometry import make_geometry
from stepgraph.kernels.plan import PLAN, StepState
from stepgraph.kernels.schedule import Schedule, make_schedule
from stepgraph.runtime.array import Array, clear_now, result_like
from stepgraph.runtime.copy import copy_template
from stepgraph.runtime.device import Device, get_device
from stepgraph.runtime.direct import direct_stream
from stepgraph.runtime.dtypes import UINT8
from stepgraph.runtime.launch import Template, load
from stepgraph.runtime.libraries import CUPY, NATIVE, Library
from stepgraph.runtime.nvtx import ranged
from stepgraph.runtime.queue import Queue, Recorder, active, library_of
from stepgraph.runtime.streams import Event
from stepgraph.runtime.strided import Strided, is_dense
from stepgraph.runtime.views import view


class StepError(RuntimeError):
    """The device found rows that it could not serve. They were given NaN and stored nothing."""

    def __init__(self, rows: list[int]) -> None:
        super().__init__(rows)
        self.rows = rows

    def __str__(self) -> str:
        shown = ", ".join(map(str, self.rows[:16])) + (", ..." if len(self.rows) > 16 else "")
        return (
            f"rows {shown} had a length or query count out of range, a page id outside the cache, "
            "or no row in q"
        )


def workspace_size(*, device: object = "cuda", **shape: Any) -> int:
    """The `workspace_bytes` of a `DecodeAttention` made with the same keywords."""
    return make_schedule(make_geometry(**shape), get_device(device).properties).workspace_bytes


def step_templates(schedule: Schedule) -> list[Template]:
    """The kernels that a `DecodeAttention` loads when it is made."""
    attend = [split_template(schedule), merge_template(schedule.geometry.dtype)]
    return [*attend, PLAN, copy_template(16)]


def checked_workspace(workspace: Any, size: int, device: Device) -> Strided:
    found = checked(workspace, "workspace", device, [UINT8], written=True)
    if found.nbytes < size:
        raise ValueError(f"workspace must have at least {size} bytes, got {found.nbytes}")
    if found.pointer % 16 or not is_dense(found):
        raise ValueError("workspace must be contiguous and aligned to 16 bytes")
    return found


class DecodeAttention:
    """Paged decode attention for one kind of layer, on one stream at a time.

    It holds one window, table and plan, which all of a step's layers share. One recording of it
    serves every batch up to `max_batch` and every length up to `max_length`.
    """

    workspace_size = staticmethod(workspace_size)

    def __init__(
        self,
        *,
        query_heads: int,
        kv_heads: int,
        head_dim: int,
        page_size: int,
        max_batch: int,
        max_length: int,
        dtype: Any = "bfloat16",
        device: object = "cuda",
        value_dim: int | None = None,
        kv_dtype: Any = None,
        window: int | None = None,
        query_tokens: int = 1,
        partition_tokens: int | None = None,
        batch_invariant: bool = False,
        workspace: Any = None,
    ) -> None:
        self._geometry = make_geometry(
            query_heads=query_heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            page_size=page_size,
            max_batch=max_batch,
            max_length=max_length,
            dtype=dtype,
            value_dim=value_dim,
            kv_dtype=kv_dtype,
            window=window,
            query_tokens=query_tokens,
            partition_tokens=partition_tokens,
            batch_invariant=batch_invariant,
        )
        self._device = place = get_device(device)
        schedule = make_schedule(self._geometry, place.properties)
        self.workspace_bytes = schedule.workspace_bytes
        if workspace is None:
            self._workspace = Strided.allocate(place, (self.workspace_bytes,), UINT8)
        else:
            self._workspace = checked_workspace(workspace, self.workspace_bytes, place)
        load(step_templates(schedule), place)
        self._state = StepState(
            schedule, Strided.allocate(place, (StepState.size(schedule),), UINT8)
        )
        clear_now(self._state.memory)
        self._updater = Updater(self._state)
        self._graphs: weakref.WeakSet[Recorder] = weakref.WeakSet()
        self._closed = False
        # Until the first call we do not know whose current stream the caller works on.
        self._library: Library | None = None
        self._first_update = Event(place) if place.is_gpu else None

    @property
    def device(self) -> str:
        return self._device.name

    @ranged("update")
    def update(
        self,
        lengths: Any,
        block_table: Any = None,
        query_counts: Any = None,
        *,
        stream: object = None,
    ) -> None:
        """Takes a snapshot of the step's arguments, in stream order, and plans it.

        `lengths` count the new tokens. Rows not given are empty. With no table the last one stays.
        Host arrays may be reused as soon as this returns.
        """
        self._check_open()
        if type(lengths) is np.ndarray and query_counts is None and self._library is not None:
            handle = direct_stream(self._device, stream, self._library)
            if handle is not None and self._updater.update_if_plain(handle, lengths, block_table):
                return
        step = checked_step(self._device, lengths, block_table, query_counts)
        with Queue(self._device, stream, self._library or library_of(step)) as queue:
            self._updater.update(queue, step)
            if queue.recorder is not None:
                self._graphs.add(queue.recorder)
            elif self._library is None and self._first_update and not queue.capturing:
                self._first_update.record(queue.stream)

    @ranged("attention")
    def __call__(
        self,
        q: Any,
        k_pages: Any,
        v_pages: Any,
        *,
        out: Any = None,
        lse: Any = None,
        new_k: Any = None,
        new_v: Any = None,
        scale: float | None = None,
        sinks: Any = None,
        soft_cap: float | None = None,
        alibi_slopes: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        tree_mask: Any = None,
        stream: object = None,
    ) -> Any:
        """Attends for one layer, storing `new_k` and `new_v` in the pages. Returns `out`."""
        self._check_open()
        layer = checked_layer(
            self._geometry,
            self._device,
            q,
            k_pages,
            v_pages,
            out=out,
            lse=lse,
            new_k=new_k,
            new_v=new_v,
            scale=scale,
            sinks=sinks,
            soft_cap=soft_cap,
            alibi_slopes=alibi_slopes,
            k_scale=k_scale,
            v_scale=v_scale,
            tree_mask=tree_mask,
        )
        library = library_of(layer.arrays, NATIVE)
        if self._library is None and self._first_update and library is CUPY:
            self._first_update.synchronize()  # it may have followed PyTorch's stream
        self._library = library
        with Queue(self._device, stream, library) as queue:
            if out is None:
                out = result_like(q, layer.q, layer.out_shape, layer.q.dtype, queue)
                layer.out = view(out, "out")
            enqueue_layer(queue, self._state, self._workspace, layer)
            if queue.recorder is not None:
                self._graphs.add(queue.recorder)
        return out

    def check(self) -> None:
        """Waits for the device, and raises `StepError` if a row was bad since the last check."""
        self._check_open()
        if active.recorder is not None:
            raise RuntimeError("check() cannot be called while recording: nothing has run yet")
        rows = np.flatnonzero(Array.of(self._state.errors).numpy()).tolist()
        if rows:
            clear_now(self._state.errors)
            raise StepError(rows)

    def close(self) -> None:
        """Frees the memory, once no graph holds it. Our graphs that use it refuse to replay."""
        if not self._closed:
            self._closed = True
            for graph in self._graphs:
                graph.invalidate("a DecodeAttention that it recorded was closed")
            del self._state, self._updater, self._workspace

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self._closed:
            raise RuntimeError("this DecodeAttention is closed")
