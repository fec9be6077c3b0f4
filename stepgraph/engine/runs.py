"""Work in flight on the device. Making a run enqueues it, and `collect` gives out its results."""

import itertools
from collections.abc import Sequence

import numpy as np

from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.layers.prefiller import Prefiller
from stepgraph.engine.pages import Pages, Row
from stepgraph.kernels.model.launch import SAMPLING_PARAMS
from stepgraph.runtime.arrays.dtypes import HostArray


def _sampling_params(rows: Sequence[Row], lengths: list[int]) -> HostArray:
    params = np.frombuffer(bytearray().join(row.reply.sampling for row in rows), SAMPLING_PARAMS)
    params["first_length"] = lengths
    params["counts"] = [0 if row.counts is None else row.counts.pointer for row in rows]
    return params


class DecodeRun:
    """Up to `steps` decode steps, in a loop on the GPU that stops once `ends` rows have ended."""

    def __init__(
        self, decoder: Decoder, pages: Pages, rows: Sequence[Row], steps: int, ends: int
    ) -> None:
        self._decoder, self._rows = decoder, list(rows)
        tokens = [(row.reply.tokens or row.reply.prompt)[-1] for row in rows]
        lengths = [row.stored + 1 for row in rows]
        decoder.set_rows(tokens, lengths, _sampling_params(rows, lengths), pages.tables(rows), ends)
        decoder.run(steps)

    def collect(self) -> None:
        for row, sampled in zip(self._rows, self._decoder.collect(), strict=True):
            row.reply.take(*sampled)
            row.stored = row.reply.length - 1


class MixedRun:
    """One step in which each row stores its next `counts` tokens, and samples if it has no more."""

    def __init__(
        self,
        decoder: Decoder,
        prefiller: Prefiller,
        pages: Pages,
        rows: Sequence[Row],
        counts: Sequence[int],
    ) -> None:
        self._decoder, self._prefiller = decoder, prefiller
        spans = [(row, row.stored, row.stored + n) for row, n in zip(rows, counts, strict=True)]
        chunks = [row.reply.sequence(start, stop) for row, start, stop in spans]
        prefiller.store(chunks, [stop for *_, stop in spans], pages.tables(rows))

        # The GPU is busy from here on.
        self._sampling: list[Row] = []
        self._scoring: list[tuple[Row, range]] = []
        last_tokens, sources, targets = list[int](), list[int](), list[int]()
        for (row, _, stop), end in zip(spans, itertools.accumulate(counts), strict=True):
            row.stored = stop
            if stop == row.reply.length:
                self._sampling.append(row)
                last_tokens.append(end - 1)
            if positions := row.reply.unscored(stop):
                self._scoring.append((row, positions))
                sources += range(end - stop + positions.start, end - stop + positions.stop)
                targets += row.reply.prompt[positions.start + 1 : positions.stop + 1]
        if self._sampling:
            lengths = [row.stored for row in self._sampling]
            prefiller.sample(last_tokens, lengths, _sampling_params(self._sampling, lengths))
        if sources:
            prefiller.score(sources, targets)
        for row, start, stop in spans:
            if stop - start > 1:
                pages.publish(row)

    def collect(self) -> None:
        if self._scoring:
            scores = iter(self._prefiller.scores(sum(len(each) for _, each in self._scoring)))
            for row, positions in self._scoring:
                row.reply.take_scores(list(itertools.islice(scores, len(positions))))
        if self._sampling:
            for row, sampled in zip(self._sampling, self._decoder.sampler.results(1), strict=True):
                row.reply.take(*sampled)
