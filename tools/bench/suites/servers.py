"""The soak's stand-ins for a server. The host knows which tokens each sequence has had."""

import random
from collections import Counter
from typing import Any

import numpy as np

import stepgraph as sg
from stepgraph.runtime.arrays.dtypes import BFLOAT16, HostArray
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.results import WrongResult
from stepgraph.tools.measure.reference import TOLERANCES, worst_error

_LAYERS, _HEADS, _DIM, _PAGE_SIZE = 2, 4, 128, 16
_SHAPE: dict[str, Any] = {
    "query_heads": _HEADS,
    "kv_heads": 1,
    "head_dim": _DIM,
    "page_size": _PAGE_SIZE,
}
_TOKENS = 509  # a prime, so that it keeps in step with nothing else


class Server:
    """A token is, for each layer, its queries, its key and its value."""

    _attention: sg.Attention | sg.DecodeAttention

    def __init__(self, device: Device, pages: int, queries: int) -> None:
        self.steps, self.worst_error, self.counts = 0, 0.0, Counter[str]()
        self._random, self._pool = random.Random(0), sg.PagePool(pages, _PAGE_SIZE)
        self._histories: dict[int, list[int]] = {}  # by row: the tokens of its sequence
        shape = _TOKENS, _LAYERS, _HEADS + 2, _DIM
        self._vocabulary = np.random.default_rng(0).standard_normal(shape).astype(BFLOAT16)
        self._exact = self._vocabulary.astype(np.float64)
        cache = sg.empty((_LAYERS, 2, pages, _PAGE_SIZE, 1, _DIM), BFLOAT16, device).fill(np.nan)
        self._caches = [(layer[0], layer[1]) for layer in cache]
        self._out = sg.zeros((_LAYERS, queries, _HEADS, _DIM), BFLOAT16, device)

    def run(self, steps: int, steps_a_sample: int) -> None:
        for _ in range(steps):
            self._step()
            self.steps += 1
            if self.steps % steps_a_sample == 0:
                self.sample()

    def sample(self) -> None:
        try:
            self._attention.check()
        except sg.StepError as bad_rows:
            raise self._wrong(bad_rows) from None
        error = worst_error(self._out.numpy(), self._expected())
        if error > TOLERANCES[BFLOAT16]:
            raise self._wrong(f"an error of {error:.2%} against float64")
        self.worst_error = max(self.worst_error, error)
        self.counts["samples"] += 1

    def _step(self) -> None:
        raise NotImplementedError

    def _seen(self) -> dict[int, list[int]]:
        """For each of the last step's queries, the tokens that it saw."""
        raise NotImplementedError

    def _attend(self, tokens: sg.Array) -> None:
        for i, pages in enumerate(self._caches):
            q, k, v = tokens[:, i, :_HEADS], tokens[:, i, -2:-1], tokens[:, i, -1:]
            self._attention(q, *pages, out=self._out[i], new_k=k, new_v=v)

    def _wrong(self, reason: object) -> WrongResult:
        return WrongResult(f"Wrong result at replay {self.steps:,}, counting the warm-up: {reason}")

    def _expected(self) -> HostArray:
        """From the histories alone: it reads neither the cache nor the pool."""
        out = np.zeros(self._out.shape)
        keys, values = self._exact[:, :, -2:].transpose(2, 1, 0, 3)
        for query, history in self._seen().items():
            scores = self._exact[history[-1], :, :_HEADS] @ keys.transpose(0, 2, 1)
            weights = np.exp(scores / np.sqrt(_DIM)) * np.bincount(history, minlength=_TOKENS)
            out[:, query] = weights @ values / weights.sum(-1, keepdims=True)
        return out


class DecodeServer(Server):
    """Rows whose sequences come, fork and go.

    The graph reads a step's tokens from the front of a ring on the device and then turns the ring,
    so every step has new data at no cost to the host, and a lost replay shows.
    """

    _ROWS, _MAX_PROMPT = 4, 80
    _MAX_LENGTH = 256  # short enough for one wrong token to move a result by several tolerances

    def __init__(self, device: Device, steps_a_change: int) -> None:
        rows, self._steps_a_change = self._ROWS, steps_a_change
        # No spare pages, so that one that leaks soon shows.
        super().__init__(device, rows * self._MAX_LENGTH // _PAGE_SIZE, rows)
        self._rows: list[int | None] = [None] * rows
        self._lengths = np.zeros(rows, np.int32)
        self._tokens, ring, turned = (sg.asarray(self._vocabulary.copy(), device) for _ in range(3))
        self._attention = sg.DecodeAttention(
            **_SHAPE, max_batch=rows, max_length=self._MAX_LENGTH, device=device
        )
        with sg.record(device) as self._graph:
            self._attend(ring[:rows])
            turned[:-rows].copy_from(ring[rows:])
            turned[-rows:].copy_from(ring[:rows])
            ring.copy_from(turned)

    def _step(self) -> None:
        pool = self._pool
        if rows_changed := self.steps % self._steps_a_change == 0:
            self._change_rows()
        free_pages = pool.free_pages
        for row, history in self._histories.items():
            history.append((self.steps * self._ROWS + row) % _TOKENS)
            source, destination = pool.grow(row)
            if source.size:
                self.counts["pages copied"] += 1
                for k_pages, v_pages in self._caches:
                    sg.copy_slots(k_pages, v_pages, source, destination)
        if rows_changed or pool.free_pages != free_pages:
            self._lengths, table = pool.tables(self._rows)
            self._attention.update(self._lengths, table)
        else:
            self._lengths += np.sign(self._lengths)
            self._attention.update(self._lengths)
        self._graph.replay()

    def _seen(self) -> dict[int, list[int]]:
        return self._histories

    def _change_rows(self) -> None:
        chosen = self._random.randrange(self._ROWS)
        for row, history in list(self._histories.items()):
            if row == chosen or len(history) + self._steps_a_change > self._MAX_LENGTH:
                self._pool.free(row)
                del self._histories[row]
                self.counts["left"] += 1
        luck = self._random.random()
        if luck < 0.4 or not self._histories:
            self._join(chosen)
        elif luck < 0.8:
            parent = self._random.choice(list(self._histories))
            self._pool.fork(parent, chosen)
            self._histories[chosen] = self._histories[parent].copy()
            self.counts["forked"] += 1
        self._rows = [row if row in self._histories else None for row in range(self._ROWS)]

    def _join(self, row: int) -> None:
        length = self._random.randint(1, self._MAX_PROMPT)
        first = self._random.randrange(_TOKENS - length)
        self._pool.add(row, length)
        slots = self._pool.slots(row, 0, length)
        for i, (k_pages, v_pages) in enumerate(self._caches):
            prompt = self._tokens[first : first + length, i]
            sg.append(k_pages, v_pages, prompt[:, -2:-1], prompt[:, -1:], slots)
        self._histories[row] = list(range(first, first + length))
        self.counts["joined"] += 1


class MixedServer(Server):
    """Prompts' chunks, decodes and drafts, behind system prompts from the prefix cache."""

    _PROMPTS, _PROMPTS_HELD, _MAX_DRAFT = 12, 4, 4

    def __init__(self, device: Device) -> None:
        # A GPU reads a prefix only once if it is long, and many rows have it.
        sizes = (32, 6144, 240, 384, 0.85) if device.is_gpu else (4, 64, 16, 40, 0.5)
        self._max_rows, self._prompt_tokens, self._reply_tokens, self._chunk, self._popular = sizes
        self._reply_pages = self._max_rows * self._reply_tokens // _PAGE_SIZE
        pages = self._PROMPTS_HELD * self._prompt_tokens // _PAGE_SIZE + 2 * self._reply_pages
        queries = self._chunk + self._max_rows * self._MAX_DRAFT
        super().__init__(device, pages, queries)
        self._prompts = [self._draw(self._prompt_tokens) for _ in range(self._PROMPTS)]
        self._unread: dict[int, list[int]] = {}  # by row: what is left of its prompt
        self._published: set[int] = set()  # of the prompts, by index
        self._new = [0] * self._max_rows  # each row's queries in the last step
        self._tokens = sg.zeros((queries, *self._vocabulary.shape[1:]), BFLOAT16, device)
        self._attention = sg.Attention(
            **_SHAPE,
            max_batch=self._max_rows,
            max_length=self._prompt_tokens + self._reply_tokens,
            max_tokens=queries,
            device=device,
        )
        with sg.record(device) as self._graph:
            self._attend(self._tokens)

    def _draw(self, count: int) -> list[int]:
        return self._random.choices(range(_TOKENS), k=count)

    def _step(self) -> None:
        self._settle()
        empty = [row for row in range(self._max_rows) if row not in self._histories]
        if empty and not any(self._unread.values()):
            self._join(empty[0])
        tokens, room = list[int](), self._chunk
        for row in range(self._max_rows):
            new = []
            if row in self._histories:
                new, self._unread[row] = self._unread[row][:room], self._unread[row][room:]
                new = new or self._draw(self._random.choice([1, 1, self._MAX_DRAFT]))
                self._pool.grow(row, len(new))
                self._histories[row] += new
            self._new[row] = len(new)
            tokens += new
        self._tokens[: len(tokens)].copy_from(self._vocabulary[tokens])
        rows = (row if row in self._histories else None for row in range(self._max_rows))
        self._attention.update(*self._pool.tables(rows), np.cumsum([0, *self._new]))
        self._graph.replay()

    def _settle(self) -> None:
        """Publishes the prompts that the last step ended, rejects drafts, and frees full rows."""
        for row, history in list(self._histories.items()):
            if self._unread[row]:
                continue
            if len(history) - self._new[row] <= self._prompt_tokens:
                self._pool.publish(row, history[: self._prompt_tokens])
            else:
                del history[len(history) - self._random.randrange(self._new[row]) :]
                self._pool.truncate(row, len(history))
            if len(history) + self._MAX_DRAFT > self._prompt_tokens + self._reply_tokens:
                self._pool.free(row)
                del self._histories[row]

    def _join(self, row: int) -> None:
        index = self._random.randrange(self._PROMPTS) * (self._random.random() > self._popular)
        prompt = self._prompts[index] + self._draw(1)
        cached = self._pool.match(row, prompt)
        if self._pool.free_pages < (len(prompt) - cached) // _PAGE_SIZE + self._reply_pages:
            self._pool.free(row)
            return
        self._histories[row], self._unread[row] = prompt[:cached], prompt[cached:]
        missed = "evicted" if index in self._published else "new"
        self.counts[f"prompts {'found' if cached == self._prompt_tokens else missed}"] += 1
        self._published.add(index)

    def _seen(self) -> dict[int, list[int]]:
        rows = sorted(self._histories.items())
        ends = ((x, len(x) - back) for row, x in rows for back in reversed(range(self._new[row])))
        return {query: history[:end] for query, (history, end) in enumerate(ends)}
