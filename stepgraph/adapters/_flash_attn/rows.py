"""Which tokens of a batch belong to which row, worked out on the device."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from stepgraph.adapters._flash_attn.scores import Scores

Result = tuple[Tensor, Tensor]  # out and lse


class Ragged(NamedTuple):
    """Rows of queries laid end to end."""

    starts: Tensor
    longest: Any  # max_seqlen_q, as it was given
    used: tuple[Tensor, Tensor] | None = None  # where each row's queries begin and end, with gaps

    def bounds(self) -> tuple[Tensor, Tensor]:
        return (self.starts[:-1], self.starts[1:]) if self.used is None else self.used

    def using(self, firsts: Tensor, ends: Tensor) -> "Ragged":
        return Ragged(self.starts, self.longest, (firsts, ends))

    def step(self, *by_row: Any) -> tuple[Any, ...]:
        """`query_starts`, and the arrays with an entry a row. A gap becomes a row of zeros.

        Such a row has no keys, so its queries get 0.
        """
        if self.used is None:
            return self.starts, *by_row
        inner = torch.stack(self.used, 1).flatten()
        spread = (None if x is None else _between_zeros(x) for x in by_row)
        return torch.cat((self.starts[:1], inner, self.starts[-1:])), *spread

    def scores(self, scores: Scores) -> Scores:
        """For the rows of `step`."""
        return scores if self.used is None else scores.with_rows(_between_zeros)


def _between_zeros(x: Tensor) -> Tensor:
    others = (0, 0) * (x.ndim - 1)
    return pad(pad(x[:, None], (*others, 0, 1)).flatten(0, 1), (*others, 1, 0))


def check_rows(batch: int, **arrays: Tensor | None) -> None:
    for name, array in arrays.items():
        if array is not None and array.shape != (batch,):
            raise ValueError(f"{name} must have shape ({batch},), got {tuple(array.shape)}")


def check_starts(**arrays: Tensor | None) -> None:
    given = {name: x for name, x in arrays.items() if x is not None}
    shapes = [x.shape for x in given.values()]
    if any(len(shape) != 1 or not shape[0] or shape != shapes[0] for shape in shapes):
        raise ValueError(
            f"{' and '.join(given)} must have shape [batch + 1], got "
            f"{' and '.join(str(tuple(shape)) for shape in shapes)}"
        )


def batch_of(q: Tensor, ragged: Ragged | None) -> Any:
    return q.shape[0] if ragged is None else ragged.starts.shape[0] - 1


def places(x: Tensor, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's row and its index there, which broadcast over the axes of `x` before the heads.

    A token that no row has gets the nearest row, and an index outside it.
    """
    indices = torch.arange(x.shape[-3], device=x.device)
    if starts is None:
        return torch.arange(x.shape[0], device=x.device)[:, None], indices[None]
    rows = torch.searchsorted(starts[1:-1].long().contiguous(), indices, right=True)
    return rows, indices - starts[rows]


def joined(parts: Iterator[Result]) -> Result:
    """From calls that each served other queries, and had the rest in gaps."""
    out, lse = next(parts)
    for part, part_lse in parts:
        out, lse = out + part, torch.maximum(lse, part_lse)
    return out, lse


def window_ranges(q: Tensor, ragged: Ragged | None, lengths: Any, scores: Scores) -> Tensor | None:
    """The `key_ranges` of a two-sided window. For an even q, `lengths` may be one number."""
    if not scores.right:
        return None
    tokens = torch.arange(q.shape[-3], device=q.device)
    if ragged is not None:
        # One more row serves the tokens of a batch that has none.
        positions = tokens + pad(lengths - ragged.bounds()[1], (0, 1))[places(q, ragged.starts)[0]]
    else:
        positions = tokens + (
            (lengths[:, None] if isinstance(lengths, Tensor) else lengths) - q.shape[1]
        )
    first = (
        torch.zeros_like(positions) if scores.window is None else positions - (scores.window - 1)
    )
    return torch.stack((first, positions + (scores.right + 1)), -1).expand(*q.shape[:-2], 2)
