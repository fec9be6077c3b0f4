"""The per-step shortcut past `Queue`, whose generality costs a fifth of a step's host time."""

from stepgraph.runtime.device import Device
from stepgraph.runtime.driver import cu
from stepgraph.runtime.libraries import Library
from stepgraph.runtime.queue import active
from stepgraph.runtime.streams import stream_handle

_current_context, _is_capturing = cu.cuCtxGetCurrent, cu.cuStreamIsCapturing


def direct_stream(device: Device, stream: object, library: Library) -> int | None:
    """The stream that a `Queue` would choose, if work can go straight to it, else None.

    It can when the device's context is current and nothing is being recorded or captured.
    """
    if active.recorder is not None:
        return None
    if not device.is_gpu:
        return 0 if stream is None else stream_handle(stream)
    if int(_current_context()[1]) != device.context_address:
        return None
    handle = library.current_stream(device) if stream is None else stream_handle(stream)
    failed, capturing = _is_capturing(handle)
    return None if failed or capturing else handle
