"""Numbers that callers hold as tensors or NumPy scalars, as other libraries' bindings allow."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAIN = {int, float, bool, str, torch.dtype, type(None)}


def are_plain(values: tuple[Any, ...]) -> bool:
    """Whether none of them is an array, or anything else that may change."""
    return _PLAIN.issuperset(map(type, values))


def can_read(tensor: Tensor) -> bool:
    """A capture cannot wait for the device, and would keep the value for every replay."""
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_readable(tensor: Tensor, name: str) -> None:
    if not can_read(tensor):
        raise ValueError(f"{name} is read on the host, so in a capture it cannot be on the GPU")


def number(value: Any, name: str) -> Any:
    """The Python number in a tensor or array of one element. Other values pass as they are."""
    if type(value) in _PLAIN or not isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value
    if any(size != 1 for size in value.shape):
        raise ValueError(f"{name} must be one number, got shape {tuple(value.shape)}")
    if isinstance(value, Tensor):
        check_readable(value, name)
    return value.item()
