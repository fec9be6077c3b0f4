"""Problems with `key_ranges` or a `Score`, and the masks that people give as ranges."""

import numpy as np

import stepgraph as sg

from support.attention import reference
from support.attention.problems import Problem

# Each takes the queries' positions and the row's length, and gives `first` and `end`.
MASKS = {
    "chunks": lambda at, _: (at // 48 * 48, at + 1),
    "two-sided": lambda at, _: (at - 20, at + 31),
    "documents": lambda at, _: (at // 37 * 37, at // 37 * 37 + 37),
    "prefix": lambda at, _: (0 * at, np.maximum(at + 1, 45)),
    "image": lambda at, _: (at - 150, np.where((at >= 10) & (at < 60), 60, at + 1)),
    # Neighbours far apart, with keys between them that nobody sees, and queries that see nothing.
    "gaps": lambda at, n: (at % 3 * (n // 3), at % 3 * (n // 3) + at % 7 * (1 + n // 40)),
}


def ranges_for(problem, mask):
    """With q's token axes. Tokens that are no row's query get a range too."""
    ranges = np.full((np.prod(problem.q.shape[:-2]), 2), [0, 5], np.int32)
    for row, (queries, length) in enumerate(problem.rows):
        ranges[problem.tokens(row)] = np.stack(mask(np.arange(length - queries, length), length), 1)
    return ranges


class RangedProblem(Problem):
    """`mask` is one of `MASKS`, or None for a step without ranges."""

    def __init__(self, rows, variant, mask, *, unused=np.nan, **options):
        super().__init__(rows, variant, unused=None, **options)
        self.ranges = mask and ranges_for(self, mask)
        if unused is not None:
            self._poison_unseen(unused, "new_k" in self.options)

    def _poison_unseen(self, value, new_tokens):
        read, stored = np.zeros((2, *self.k_pages.shape[:2]), bool)
        for row, (queries, length) in enumerate(self.rows):
            (seen, visible, _), first_new = self.mask(row), max(length - queries, 0)
            read[self.locate(row, seen)] = True
            stored[self.locate(row, range(first_new, length))] = new_tokens
            self.table[row, : seen.min(initial=first_new) // self.variant.page_size] = -1
            self.d_out[self.tokens(row)][~visible.any(axis=1)] = value
        self.k_pages[stored | ~read] = self.v_pages[stored | ~read] = value

    def step(self):
        return super().step() | {"key_ranges": self.ranges}

    def mask(self, row):
        if self.ranges is None:
            return super().mask(row)
        (queries, length), tokens = self.rows[row], self.tokens(row)
        tree = self.options.get("tree_mask")
        tree = None if tree is None or queries > tree.shape[1] else tree[tokens, :queries]
        allowed, distance = reference.visibility(queries, length, tree is not None, None, tree)
        first, end = self.ranges[tokens].T[..., None]
        visible = allowed & (first <= np.arange(length)) & (np.arange(length) < end)
        seen = np.flatnonzero(visible.any(axis=0))
        return seen, visible[:, seen], distance[:, seen]


def _bent(s, row, head, q_pos, k_pos, data):
    bent = data[k_pos] + s + 0.25 * np.sin(s) * (1 + head % 3) - 0.01 * row * (q_pos - k_pos)
    return np.where((k_pos % 5 == 3) & (k_pos != q_pos), -np.inf, bent)


# It uses every argument, hides keys, and has a derivative that varies.
BENT = sg.Score(
    """k_pos % 5 == 3 && k_pos != q_pos ? -INFINITY  // a comment; with a semicolon
       : data[k_pos] + s + 0.25f * __sinf(s) * (1 + head % 3) - 0.01f * row * (q_pos - k_pos)""",
    cpu=_bent,
    derivative="1 + 0.25f * __cosf(s) * (1 + head % 3)",
)


class Scored:
    """A problem whose `score` is `BENT`, with a number for each key of the longest row."""

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, score=BENT, **options)
        data = np.random.default_rng(1).standard_normal(self.lengths.max())
        self.options["score_data"] = data.astype(np.float32)

    def score_options(self, row=None):
        if row is None:
            return super().score_options()
        (queries, length), (keys, *_) = self.rows[row], self.mask(row)
        positions = np.arange(length)
        if (tree := self.options.get("tree_mask")) is not None:
            own = tree[row] if self.padded else tree[self.tokens(row), :queries]
            positions[length - queries :] = length - queries + own.sum(axis=1) - 1
        new = np.arange(length - queries, length) if tree is None else positions[length - queries :]
        at = new[:, None], positions[keys], self.options["score_data"]
        return super().score_options(row) | {"rewrite": lambda s, head: _bent(s, row, head, *at)}


class ScoredProblem(Scored, Problem):
    pass


class ScoredRangedProblem(Scored, RangedProblem):
    pass
