"""A KV cache on a device, in each layout that callers use."""

import numpy as np

from support.arrays import assert_same_bits, put

LAYOUTS = ("token_major", "head_major", "joint", "side_by_side", "unaligned", "classic")


def arrange(k, v, layout):
    """The dense buffers in which `layout` keeps token-major pages. Padding is NaN."""
    if v is None:
        return arrange(k, k, layout)[:1]
    pages, size, heads, dim = k.shape

    def padded(x, before, width):
        wide = np.full((pages, size, heads, width), np.nan, x.dtype)
        wide[..., before : before + x.shape[3]] = x
        return wide

    match layout:
        case "token_major":
            return [k, v]
        case "head_major":
            return [k.transpose(0, 2, 1, 3), v.transpose(0, 2, 1, 3)]
        case "joint":
            return [np.stack([padded(x, 0, max(dim, v.shape[3])) for x in (k, v)], axis=1)]
        case "side_by_side":
            return [np.concatenate([k, v], axis=3)]
        case "unaligned":
            return [padded(x, 1, x.shape[3] + 1) for x in (k, v)]
        case "classic":
            packed = k.reshape(pages, size, heads, -1, 16 // k.itemsize)
            return [packed.transpose(0, 2, 3, 1, 4), v.transpose(0, 2, 3, 1)]
    raise ValueError(layout)


class Cache:
    """Pages on a device in some layout. `k` and `v` are the views that a caller would pass."""

    def __init__(self, k, v, device, layout="token_major", library="stepgraph"):
        self.layout = layout
        self.buffers = [put(x, device, library) for x in arrange(k, v, layout)]
        first, last = self.buffers[0], self.buffers[-1]
        match layout:
            case "head_major":
                axes = (1, 2) if library == "torch" else (0, 2, 1, 3)
                self.k, self.v = first.transpose(*axes), last.transpose(*axes)
            case "joint":
                self.k, self.v = first[:, 0, :, :, : k.shape[3]], first[:, 1, :, :, : v.shape[3]]
            case "side_by_side":
                self.k, self.v = first[:, :, :, : k.shape[3]], first[:, :, :, k.shape[3] :]
            case "unaligned":
                self.k, self.v = first[:, :, :, 1:], last[:, :, :, 1:]
            case _:
                self.k, self.v = first, last
        if v is None:  # latent values
            self.v = None

    def assert_holds(self, k, v):
        """Every byte, padding included, is what these token-major pages would give."""
        for buffer, expected in zip(self.buffers, arrange(k, v, self.layout), strict=True):
            assert_same_bits(buffer, expected)
