"""The mask policy on the host and the CPU device: mask.cuh and tree.cuh."""

from typing import Any

import numpy as np

from stepgraph.kernels.attention.geometry import MAX_LENGTH
from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.dtypes import HostArray
from stepgraph.runtime.jit.structs import read_struct

Mask = read_struct(KERNELS / "attention/mask.cuh", "Mask")


def make_mask(window: int, causal: bool = True) -> Any:
    return Mask(min_distance=0 if causal else -MAX_LENGTH, window=window)


def sees(mask: Any, distance: HostArray) -> Any:
    return (distance >= mask.min_distance) & (distance < mask.window)


def key_range(mask: Any, position: Any, length: Any) -> tuple[Any, Any]:
    """The first key that a query sees, and the end of them. It takes numbers or arrays."""
    end = np.minimum(position - mask.min_distance + 1, length)
    return np.maximum(position - mask.window + 1, 0), end


def tree_positions(tree: HostArray, length: int, keys: HostArray) -> tuple[HostArray, HostArray]:
    """Of a row's last tokens, whose square `tree` says which see each other, and of `keys`."""
    origin = length - len(tree)
    tree = tree & (origin + np.arange(len(tree)) >= 0)
    positions = max(origin, 0) + tree.sum(1) - tree.diagonal()
    return positions, np.where(keys < origin, keys, positions[np.maximum(keys - origin, 0)])


def tree_visibility(
    tree: HostArray, length: int, window: int, keys: HostArray
) -> tuple[HostArray, HostArray]:
    """Whether each of a row's last tokens sees each of `keys`, and how far back that is."""
    origin = length - len(tree)
    live = origin + np.arange(len(tree)) >= 0
    new = np.maximum(keys - origin, 0)
    distance = np.subtract.outer(*tree_positions(tree, length, keys))
    return ((keys < origin) | tree[:, new]) & (distance < window) & live[:, None], distance
