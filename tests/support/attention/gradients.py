"""Gradients of dense float64 attention, in NumPy. It imports nothing from stepgraph.

A gradient is a sum whose terms may cancel: that of a query with one key is exactly 0, whatever its
terms' rounding. So each vector's error is measured against its own size or, if that is larger, the
size that its terms would give with random signs. Where it has no terms, only zeros will do.
"""

from typing import NamedTuple

import numpy as np

TOLERANCES = {"bfloat16": 2e-2, "float16": 4e-3, "float32": 1e-4}
MIN_WEIGHT = 2.0**-14  # below this, float16 holds a weight with fewer bits


class Gradient(NamedTuple):
    value: np.ndarray  # [..., dim]
    usual_size: np.ndarray  # [...]

    def at(self, index):
        return Gradient(self.value[index], self.usual_size[index])

    def assert_matches(self, actual, name, dtype=None):
        tolerance = TOLERANCES[(dtype or actual.dtype).name]
        assert actual.shape == self.value.shape, name
        error = np.linalg.norm(actual.astype(np.float64) - self.value, axis=-1)
        size = np.maximum(np.linalg.norm(self.value, axis=-1), self.usual_size)
        wrong = ~(error <= tolerance * size)
        if wrong.any():
            first = tuple(np.argwhere(wrong)[0].tolist())
            raise AssertionError(
                f"{name}: {wrong.sum()} of {wrong.size} vectors are off by more than {tolerance}; "
                f"at {first} the error is {error[first]:.3g} and the size {size[first]:.3g}"
            )


class Gradients:
    """`out`, `dq`, `dk`, `dv` and `d_sinks` of a `Problem`. The last is [heads, 1], or None."""

    def __init__(self, problem):
        options = problem.score_options()
        self._scale = problem.q.shape[-1] ** -0.5 if options["scale"] is None else options["scale"]
        self._cap = options["soft_cap"]
        sinks = (
            np.full(problem.q.shape[1], -np.inf) if options["sinks"] is None else options["sinks"]
        )
        arrays = problem.q, problem.k_pages, problem.v_pages, sinks[:, None]
        self._inputs, self._sums = arrays, [np.zeros(x.shape) for x in arrays]
        self._squares = [np.zeros(x.shape[:-1]) for x in arrays]
        self.out = np.zeros(problem.d_out.shape)
        for row in range(len(problem.lengths)):
            self._add_row(problem, row)
        self.dq, self.dk, self.dv, d_sinks = (
            Gradient(value, np.sqrt(squares))
            for value, squares in zip(self._sums, self._squares, strict=True)
        )
        self.d_sinks = None if options["sinks"] is None else d_sinks

    def _add_row(self, problem, row):
        seen, visible, distance = problem.mask(row)
        options = problem.score_options(row)
        live = visible.any(axis=1)  # a softmax over nothing has no gradient
        if not live.any():
            return
        tokens = np.arange(len(problem.q))[problem.tokens(row)][live]
        slots, visible = problem.locate(row, seen), visible[live]
        places = tokens, slots, slots, ...
        q, k, v, sinks = (x[at] for x, at in zip(self._inputs, places, strict=True))
        heads, kv_heads = q.shape[1], k.shape[1]
        q, k, v, d_out = (  # [head, token, dim]
            x.astype(np.float64).swapaxes(0, 1).repeat(heads // x.shape[1], axis=0)
            for x in (q, k, v, problem.d_out[tokens])
        )

        scores, slope = self._scale * q @ k.mT, self._scale  # slope: of a score by its q . k
        if self._cap is not None:
            squashed = np.tanh(scores / self._cap)
            scores, slope = self._cap * squashed, slope * (1 - squashed**2)
        if (slopes := options["alibi_slopes"]) is not None:
            scores = scores - slopes.astype(np.float64)[:, None, None] * distance[live]
        if rewrite := options.get("rewrite"):  # a step along the imaginary axis differentiates it
            every = np.zeros((heads, *distance.shape), complex)
            every[:, live] = scores + 1e-20j
            moved = np.stack([rewrite(x, head)[live] for head, x in enumerate(every)])
            scores, slope = moved.real, slope * moved.imag * 1e20
            visible = visible & ~np.isneginf(scores).all(axis=0)
        # A sink is one more column, whose value is zero.
        column = np.broadcast_to(sinks.astype(np.float64)[:, None], (heads, len(tokens), 1))
        scores = np.concatenate((np.where(visible, scores, -np.inf), column), axis=2)
        weights = np.exp(scores - scores.max(axis=2, keepdims=True))
        weights /= weights.sum(axis=2, keepdims=True)
        out = weights[..., :-1] @ v

        d_weights = np.pad(d_out @ v.mT, ((0, 0), (0, 0), (0, 1)))
        d_scores = weights * (d_weights - (weights * d_weights).sum(axis=2, keepdims=True))
        d_products = d_scores[..., :-1] * slope
        dk, dv = (
            x.reshape(kv_heads, -1, *x.shape[1:]).sum(1).swapaxes(0, 1)
            for x in (d_products.mT @ q, weights[..., :-1].mT @ d_out)
        )
        gradients = (d_products @ k).swapaxes(0, 1), dk, dv, d_scores[..., -1:].sum(1)
        for total, place, gradient in zip(self._sums, places, gradients, strict=True):
            np.add.at(total, place, gradient)
        self.out[tokens] = out.swapaxes(0, 1)
        squares = (np.square(x).sum(2) for x in (q, k, v, out, d_out))
        self._add_sizes(tokens, slots, weights, visible, *squares)

    def _add_sizes(self, tokens, slots, weights, visible, q, k, v, out, d_out):
        """The last five are squared norms, as [head, token]."""
        of_q, of_k, of_v, of_sinks = self._squares
        dim, kv_heads = self.out.shape[2], of_k.shape[2]
        terms = np.maximum(weights, MIN_WEIGHT) ** 2 * d_out[:, :, None]
        of_sinks += (terms[..., -1] * out).sum(1) / dim
        terms = terms[..., :-1] * visible
        of_scores = terms * v[:, None] * self._scale**2 / dim
        of_q[tokens] = np.einsum("hij,hj->ih", of_scores, k)
        for total, by_head in (of_k, np.einsum("hij,hi->hj", of_scores, q)), (of_v, terms.sum(1)):
            grouped = by_head.reshape(kv_heads, len(q) // kv_heads, len(slots[0]))
            total[slots] += grouped.sum(1).T

    def assert_matches(self, dq, dk, dv, d_sinks=None):
        """Host arrays, with the pages token-major."""
        self.dq.assert_matches(dq, "dq")
        self.dk.assert_matches(dk, "dk")
        self.dv.assert_matches(dv, "dv")
        assert (d_sinks is None) == (self.d_sinks is None)
        if d_sinks is not None:  # it is as accurate as the `out` that it was computed from
            self.d_sinks.assert_matches(d_sinks[:, None], "d_sinks", dq.dtype)
