"""The rows' state on the device, from which sample.cu makes their tokens, and its results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.kernels.model.launch import (
    ALTERNATIVE,
    MAX_ALTERNATIVES,
    SAMPLING_PARAMS,
    sample_launch,
)
from stepgraph.runtime.arrays.array import Array, empty, zeros
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32, HostArray
from stepgraph.runtime.cuda.memory import round_up
from stepgraph.runtime.cuda.streams import Stream
from stepgraph.runtime.launch import Launch

_PARAMS_WORDS = SAMPLING_PARAMS.itemsize // 4
_HEADER_WORDS = 4  # the countdown and its flag, padded to 16 bytes


class Sampled(NamedTuple):
    """What one row made in a run. Lists that no row asked for are empty."""

    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]


class Sampler:
    """For up to `rows` rows and `steps` steps. The host sets all of it anew for each run."""

    def __init__(self, weights: ModelWeights, rows: int, steps: int, stream: Stream) -> None:
        device, self._stream = weights.device, stream
        pitch = round_up(weights.architecture.vocab_size, 4)
        self.logits = empty((rows, pitch), FLOAT32, device).fill(-np.inf, stream=stream)
        # One array, so that one copy sets it: the header, three vectors, then the parameters.
        self._stride = round_up(rows, 4)
        self._params_at = _HEADER_WORDS + 3 * self._stride
        self._state = state = zeros(self._params_at + rows * _PARAMS_WORDS, INT32, device)
        self.ended = state[1:2]
        self.lengths, self.tokens, self.sources = state[_HEADER_WORDS : self._params_at].reshape(
            3, -1
        )
        self._history = zeros((1 + steps, rows), INT32, device)  # after each row's count of steps
        self._logprobs = zeros((steps, rows), FLOAT32, device)
        self._alternatives = empty((steps, rows, 2 * MAX_ALTERNATIVES), INT32, device)
        self._params = np.zeros(0, SAMPLING_PARAMS)

    def launch(self, rows: int) -> Launch:
        return sample_launch(
            self.logits[:rows],
            self._history[1:],
            sampling=self._state[self._params_at :],
            lengths=self.lengths,
            tokens=self.tokens,
            made=self._history[0],
            logprobs=self._logprobs,
            alternatives=self._alternatives,
            countdown=self._state[:1],
            ended=self.ended,
        )

    def counts(self, prompt: Sequence[int], reply: Sequence[int]) -> Array:
        """The `counts` of a row that has penalties."""
        pitch = self.logits.shape[1]
        host = 2 * np.bincount(np.array(reply, INT32), minlength=pitch).astype(INT32)
        host[np.array(prompt)] |= 1
        counts = empty((2, pitch), INT32, self.logits.place)
        counts[0].copy_from(host, stream=self._stream)
        return counts

    def set_rows(
        self,
        params: HostArray,
        lengths: Sequence[int] | HostArray,
        *,
        tokens: Sequence[int] | HostArray | int = 0,
        sources: Sequence[int] | HostArray | int = 0,
        countdown: int = 0,
    ) -> None:
        """Later rows are empty. `sources` are the rows' tokens in a mixed step. `ended` is set once
        `countdown` rows have retired.
        """
        host = np.zeros(self._params_at + len(params) * _PARAMS_WORDS, INT32)
        host[0], host[self._params_at :] = countdown, params.view(INT32)
        vectors = host[_HEADER_WORDS : self._params_at].reshape(3, -1)[:, : len(params)]
        vectors[0], vectors[1], vectors[2] = lengths, tokens, sources
        self._state[: len(host)].copy_from(host, stream=self._stream)
        self._params = params

    def logprobs(self, steps: int) -> HostArray:
        """Waits, and returns them as [step, row]."""
        return self._logprobs[:steps].numpy()

    def results(self, steps: int) -> list[Sampled]:
        """Waits for a run of `steps`, and returns what each row made."""
        params, rows = self._params, len(self._params)
        history = self._history[: 1 + steps].numpy()[:, :rows].T.tolist()
        results = [Sampled(each[1 : 1 + each[0]], [], []) for each in history]
        if params["scored"].any():
            for result, values in zip(results, self.logprobs(steps).T.tolist(), strict=False):
                result.logprobs.extend(values[: len(result.tokens)])
        if len(wanting := np.flatnonzero(params["alternatives"])):
            ranked = self._alternatives[:steps].numpy().view(ALTERNATIVE)
            for row in wanting:
                own = ranked[: len(results[row].tokens), row, : params["alternatives"][row]]
                dicts = ({token: x for token, x in each if token >= 0} for each in own.tolist())
                results[row].top_logprobs.extend(dicts)
        return results
