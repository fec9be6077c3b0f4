"""Continuous batching: which requests run, and how far, first come first served."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.layers.kv_cache import PAGE_SIZE
from stepgraph.engine.layers.prefiller import Prefiller
from stepgraph.engine.pages import Pages, Row
from stepgraph.engine.reply import Reply
from stepgraph.engine.runs import DecodeRun, MixedRun
from stepgraph.runtime.cuda.memory import ceil_div

# While requests wait, a run stops once one row in this many has ended. Each stop idles the GPU.
_REFILL_SHARE = 16


class Scheduler:
    """Rows take pages as they grow. When there are none, the youngest goes back to the queue.

    The device keeps nothing between runs but the KV cache and the penalties' counts. So wherever
    Ctrl-C ends a step, the next can start over from the requests' tokens.
    """

    def __init__(self, decoder: Decoder, prefiller: Prefiller) -> None:
        self.decoder, self.prefiller = decoder, prefiller
        self.max_batch = decoder.limits.max_batch
        self.pages = Pages(decoder.kv_cache.pages, self.max_batch)
        self.waiting: deque[Reply] = deque()
        self.rows: list[Row] = []  # oldest first
        self._sweep_at = self.max_batch  # a length of `waiting`
        self._run: DecodeRun | MixedRun | None = None  # in flight
        self._intact = True

    @property
    def has_prompts(self) -> bool:
        """Whether some prompt is not yet enqueued whole."""
        return bool(self.waiting) or any(x.stored < len(x.reply.prompt) for x in self.rows)

    def add(self, reply: Reply) -> None:
        """A step looks only at the queue's head. The rest is swept here, each time it doubles."""
        if len(self.waiting) >= self._sweep_at:
            self.waiting = deque(filter(Reply.is_wanted, self.waiting))
            self._sweep_at = 2 * len(self.waiting) + self.max_batch
        self.waiting.append(reply)

    def step(self, steps: int, stop_steps: int) -> bool:
        """Mixed steps while there are prompts, then a loop for the rest of `steps`.

        Only the host sees a stop string, so a loop with one has at most `stop_steps`. On a GPU it
        returns with the last of them in flight, so the caller's work overlaps that.
        """
        with self._changing():
            for left in range(steps, 0, -1):
                self._collect()
                counts = self._admit(self._continue())
                if not self.rows:
                    break
                if all(row.stored == row.reply.length - 1 for row in self.rows):
                    stops = any(row.reply.options.stop for row in self.rows)
                    self._decode(min(left, stop_steps) if stops else left)
                    break
                self._run = MixedRun(self.decoder, self.prefiller, self.pages, self.rows, counts)
                if left > 1:  # the next step's prompts get their pages while the GPU is busy
                    self._admit([max(row.reply.known - row.stored, 1) for row in self.rows])
            if not self.decoder.weights.device.is_gpu:
                self._collect()
        return bool(self.rows or self.waiting)

    def retire_weights(self) -> None:
        """Hands out all that the present weights have made, and empties the prefix cache."""
        with self._changing():
            self._collect()
            self._forget()

    def close(self) -> None:
        self.decoder.close()
        self.prefiller.close()

    @contextmanager
    def _changing(self) -> Iterator[None]:
        if not self._intact:
            self.decoder.cancel()
            self.waiting = deque(dict.fromkeys([*(x.reply for x in self.rows), *self.waiting]))
            self.rows, self._run = [], None
            self.pages = Pages(self.decoder.kv_cache.pages, self.max_batch)
        self._intact = False
        yield
        self._intact = True

    def _forget(self) -> None:
        for row in self.rows:
            row.publishable = False
        self.pages.forget()

    def _collect(self) -> None:
        """Waits for the run in flight, hands out its results, and frees the rows that ended."""
        if self._run is not None:
            self._run.collect()
            self._run = None
        kept = []
        for row in self.rows:
            if row.reply.is_wanted():
                self.pages.slide(row)
                kept.append(row)
                continue
            if row.reply.reason == "error":  # pages that it published may hold NaN
                self._forget()
            self._release(row)
        self.rows = kept

    def _release(self, row: Row) -> None:
        self.pages.publish(row)
        self.pages.release(row)

    def _continue(self) -> list[int]:
        """Finds pages for each running row's next tokens, and returns how many those are."""
        rows, pages, counts = self.rows, self.pages, list[int]()
        spare = self.prefiller.max_tokens - len(rows)  # beyond a token for each
        while len(counts) < len(rows):
            row = rows[len(counts)]
            count = min(row.reply.known - row.stored, 1 + spare)
            if row.stored + count > row.reserved:
                if not (count := min(count, pages.room(row))):
                    self.waiting.appendleft(rows[-1].reply)
                    self._release(rows.pop())
                    continue
                pages.reserve([(row, row.stored + count)])
            counts.append(count)
            spare -= count - 1
        return counts

    def _admit(self, counts: list[int]) -> list[int]:
        """Lets requests join while there are rows, pages and tokens of the step for them.

        `counts` has the running rows' tokens in the step, and is returned with the new rows'.
        One whose next page this step computes for another row is passed over, and finds that page
        in the prefix cache a step later.
        """
        rows, pages, waiting = self.rows, self.pages, self.waiting
        if not waiting:
            return counts
        budget, passed = self.prefiller.max_tokens - sum(counts), 0
        coming = {_next_page(row) for row, n in zip(rows, counts, strict=True) if n >= PAGE_SIZE}
        growing = sum(row.reserved < row.reply.last_length for row in rows)
        while budget > 0 and passed < len(waiting) and len(rows) + passed < self.max_batch:
            if not (reply := waiting[passed]).is_wanted():
                del waiting[passed]
                continue
            pages.start(row := Row(reply), reply.sequence(0, reply.reusable))
            if row.stored + PAGE_SIZE <= reply.reusable and _next_page(row) in coming:
                pages.release(row)
                passed += 1
                continue
            # A page to spare for each row that will grow, or a step soon would preempt this one.
            if rows and not pages.can_take(row, reply.known, growing):
                pages.release(row)
                break
            count = min(reply.known - row.stored, budget, pages.room(row))
            pages.reserve([(row, row.stored + count)])
            if reply.penalised:
                row.counts = self.decoder.sampler.counts(reply.prompt, reply.tokens)
            if count >= PAGE_SIZE:
                coming.add(_next_page(row))
            rows.append(row)
            del waiting[passed]
            counts.append(count)
            budget -= count
            growing += row.reserved < reply.last_length
        return counts

    def _decode(self, steps: int) -> None:
        """Every row has a page for the first step. The run is as long as the free pages allow."""
        rows, pages = self.rows, self.pages

        def reach(row: Row) -> int:
            return min(row.stored + steps, row.reply.last_length)

        if pages.free < len(rows) * ceil_div(steps, PAGE_SIZE):
            while sum(pages.missing(row, reach(row)) for row in rows) > pages.free:
                steps //= 2
        pages.reserve([(row, reach(row)) for row in rows if row.stored + steps > row.reserved])
        ends = max(len(rows) // _REFILL_SHARE, 1) if self.waiting else len(rows)
        self._run = DecodeRun(self.decoder, pages, rows, steps, ends)


def _next_page(row: Row) -> tuple[int, ...]:
    """Its tokens up to the end of the first page that it has not filled."""
    return row.reply.sequence(0, (row.stored // PAGE_SIZE + 1) * PAGE_SIZE)
