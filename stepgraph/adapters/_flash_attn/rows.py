"""Which tokens of a batch belong to which row, worked out on the device."""

from collections.abc import Callable, Iterator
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


def is_on_host(x: Tensor) -> bool:
    """Whether its values can be checked at no cost. Elsewhere, bad ones must give NaN."""
    return bool(x.is_cpu and not torch.compiler.is_compiling())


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


def windowed(
    attend: Callable[[Tensor, Any, Scores], Result],
    q: Tensor,
    ragged: Ragged | None,
    scores: Scores,
) -> Result:
    """Serves a two-sided window with one-sided ones, by dividing each row's queries in two.

    The last `right` queries see to the end of the row, so they need no limit on the right. Without
    them the others stand `right` positions later, where the causal mask is their limit.
    """
    right, window = scores.right, scores.window
    if not right:
        return attend(q, ragged, scores)
    late = scores._replace(right=0)
    early = late._replace(causal=True, window=None if window is None else window + right)
    if ragged is None:
        head, tail = attend(q[:, :-right], None, early), attend(q[:, -right:], None, late)
        return torch.cat((head[0], tail[0]), 1), torch.cat((head[1], tail[1]), 1)
    firsts, ends = ragged.bounds()
    cuts = torch.maximum(firsts, ends - right)
    parts = (ragged.using(firsts, cuts), early), (ragged.using(cuts, ends), late)
    return joined(attend(q, *part) for part in parts)
