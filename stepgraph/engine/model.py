"""`Model`: a language model that generates text."""

import functools
import itertools
import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, Self, TypeVar

from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.layers.kv_cache import PAGE_SIZE, KvCache, window_pages
from stepgraph.engine.layers.limits import MAX_BATCH, MAX_STEPS, Limits
from stepgraph.engine.layers.prefiller import Prefiller
from stepgraph.engine.loading.loader import Loader
from stepgraph.engine.loading.update import checked_writes
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.engine.options import plain
from stepgraph.engine.progress import counting
from stepgraph.engine.prompts import Encoder, Prompt, listed_prompts
from stepgraph.engine.reply import Reply
from stepgraph.engine.request import Request
from stepgraph.engine.scheduler import Scheduler
from stepgraph.engine.text.tokenizer import Text
from stepgraph.graphs.capture.graph import Graph
from stepgraph.runtime.scalars import checked_flag, checked_integer

Key = TypeVar("Key")
AnyPrompt = str | Sequence[int] | Sequence[Mapping[str, Any]]

_GPU_STEPS = 16  # of a run: a few words of text, and long beside the host's work between two
_LONG_RUN_BYTES = 300 << 30  # of weights, in a run whose text no one reads: 0.1 s on an H100


class Model:
    """A language model with its KV cache and its recorded steps. Make one with `load`."""

    def __init__(
        self, weights: ModelWeights, text: Text, kv_cache: KvCache, limits: Limits
    ) -> None:
        decoder = Decoder(weights, kv_cache, limits)
        prefiller = Prefiller(decoder)
        if weights.device.is_gpu:  # the CPU records each size on first use, which costs it little
            prefiller.record_all()
            for size in decoder.sizes:
                decoder.step(size)
        self._scheduler: Scheduler | None = Scheduler(decoder, prefiller)
        self._encoder = Encoder(text, weights.architecture.vocab_size, limits.max_length)
        self._steps = self._long_steps = 1
        if weights.device.is_gpu:
            longest = min(_LONG_RUN_BYTES // weights.step_bytes, MAX_STEPS)
            self._steps, self._long_steps = _GPU_STEPS, max(longest, _GPU_STEPS)
        # A thread that steps in a loop would always win `_lock` back. So `submit` and `close` hold
        # `_turnstile` while they wait, and each step passes through it first.
        self._lock, self._turnstile = threading.RLock(), threading.RLock()

    @classmethod
    def load(
        cls,
        model: str | os.PathLike[str],
        *,
        device: object = "cuda",
        dtype: Any = None,
        max_batch: int = 1,
        max_length: int | None = None,
        cache_tokens: int | None = None,
        revision: str | None = None,
        kv_dtype: Any = None,
        batch_invariant: bool = False,
        quantize: str | None = None,
    ) -> Self:
        """Reads a folder, or downloads a Hugging Face name, then compiles and records the steps.

        `dtype` is bfloat16 (a GPU's default) or float32 (the CPU's). `max_length` bounds a prompt
        with its reply. The KV cache holds `cache_tokens`, by default `max_batch * max_length`.
        `revision` is a name's branch, tag or commit. `kv_dtype` may be either FP8 type. With
        `batch_invariant`, a request's results depend only on its prompt, settings and seed.
        `quantize="fp8"` rounds the layers' matrices to FP8 as they load.
        """
        max_batch = checked_integer(plain(max_batch), "max_batch", 1, MAX_BATCH)
        invariant = checked_flag(plain(batch_invariant), "batch_invariant")
        if cache_tokens is not None:
            cache_tokens = checked_integer(plain(cache_tokens), "cache_tokens", 1)
        loader = Loader(
            model,
            device=device,
            dtype=dtype,
            max_length=max_length,
            revision=revision,
            kv_dtype=kv_dtype,
            quantize=quantize,
        )
        return cls._from_loader(loader, max_batch, cache_tokens, invariant, progress=False)

    @classmethod
    def _from_loader(
        cls,
        loader: Loader,
        max_batch: int,
        cache_tokens: int | None,
        invariant: bool,
        *,
        progress: bool,
    ) -> Self:
        kv_cache = loader.kv_cache(max_batch, cache_tokens)
        weights, encoder = loader.weights(progress=progress), loader.encoder
        return cls(
            weights, encoder.text, kv_cache, Limits(max_batch, encoder.max_length, invariant)
        )

    @property
    def graph(self) -> Graph:
        """A full batch's decode step, to look at. Only the model may replay or close it."""
        with self._turnstile, self._lock:
            return self._open().decoder.graph

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None if the model has no tokenizer.json."""
        return self._encoder.text.tokenizer

    def submit(
        self,
        prompt: AnyPrompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        stop_tokens: int | Iterable[int] | None = None,
        stop: str | Sequence[str] | None = (),
        template: Mapping[str, Any] | None = None,
        min_p: float = 0.0,
        repetition_penalty: float = 1.0,
        presence_penalty: float = 0.0,
        frequency_penalty: float = 0.0,
        logprobs: bool = False,
        top_logprobs: int = 0,
        prompt_logprobs: bool = False,
    ) -> Request:
        """Queues a request and returns at once. It runs once it has a row and pages.

        `prompt` is text to continue, token ids, or chat messages with "role" and "content".
        `stop_tokens` replaces the model's end tokens, and a string of `stop` ends the reply too.
        `template` has further variables for the chat template. Log-probabilities are the model's
        own, before penalties, temperature and cuts. With `prompt_logprobs`, `max_tokens` may be 0.
        """
        options = self._encoder.options(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop_tokens=stop_tokens,
            stop=stop,
            template=template,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
            logprobs=logprobs,
            top_logprobs=top_logprobs,
            prompt_logprobs=prompt_logprobs,
        )
        return self._enqueue(self._fitting(self._encoder.encode(prompt, options)))

    def generate(
        self, prompts: Iterable[AnyPrompt], *, n: int = 1, progress: bool = False, **options: Any
    ) -> list[Request]:
        """Checks all the prompts, runs them, and returns the ended requests in order.

        Each prompt has `n` requests, side by side. `options` are the keywords of `submit`, and
        request i takes the seed plus i. If it raises, none of its requests stays open.
        """
        n, progress = checked_integer(plain(n), "n", 1), checked_flag(progress, "progress")
        self._open()
        shared, checked = self._encoder.options(**options), []
        for index, prompt in enumerate(listed_prompts(prompts)):
            try:
                checked.append(self._fitting(self._encoder.encode(prompt, shared)))
            except (TypeError, ValueError) as error:
                kind = TypeError if isinstance(error, TypeError) else ValueError
                raise kind(f"prompts[{index}]: {error}") from None
        total, ended = n * len(checked), {}
        batch = ((i, checked[i // n]._replace(options=shared.nth(i))) for i in range(total))
        with (
            counting("Replies", total, shown=progress) as advance,
            closing(self._as_ended(batch)) as requests,
        ):
            for index, request in requests:
                try:
                    ended[index] = request.wait()
                except FloatingPointError as error:
                    raise FloatingPointError(f"prompts[{index // n}]: {error}") from None
                advance()
        return [ended[index] for index in range(total)]

    def step(self, tokens: int | None = None) -> bool:
        """Advances every running request by up to `tokens`, and lets waiting ones join.

        Returns whether there is more to do. On a GPU it leaves those steps running, and their
        tokens arrive with the next call.
        """
        steps = self._steps if tokens is None else plain(tokens)
        steps = checked_integer(steps, "tokens", 1, MAX_STEPS)
        self._open()
        return self._advance(steps)

    def update_weights(self, tensors: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> None:
        """Replaces some or all weights in place, by the checkpoint's names, and waits for that.

        All are checked before any is written. Open requests go on with the new weights, and keep
        the KV cache that the old ones made. The prefix cache is emptied.
        """
        writes = checked_writes(self._open().decoder.weights, tensors)
        with self._turnstile, self._lock:
            scheduler = self._open()
            scheduler.retire_weights()
            for write in writes:
                write.run(scheduler.decoder.stream)

    def close(self) -> None:
        """Cancels the requests that have not ended, and frees the weights and the KV cache."""
        with self._turnstile, self._lock:
            if (scheduler := self._scheduler) is None:
                return
            for reply in *(row.reply for row in scheduler.rows), *scheduler.waiting:
                reply.cancel()
            self._scheduler = None
        scheduler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> Scheduler:
        if self._scheduler is None:
            raise RuntimeError("this Model is closed")
        return self._scheduler

    def _advance(self, steps: int | None = None, *, streams: bool = True) -> bool:
        """If another thread has just closed the model, every request has ended."""
        with self._turnstile:
            pass
        with self._lock:
            if (scheduler := self._scheduler) is None:
                return False
            short = steps or self._steps
            return scheduler.step(short if streams else self._long_steps, short)

    def _fitting(self, prompt: Prompt) -> Prompt:
        for window, pages in self._open().decoder.kv_cache.pages.items():
            seen = window_pages(window) * PAGE_SIZE if window else prompt.last_length
            if (needed := min(prompt.last_length, seen)) > pages * PAGE_SIZE:
                raise ValueError(
                    f"the prompt and max_tokens need {needed:,} tokens of cache, but "
                    f"cache_tokens is {pages * PAGE_SIZE:,}"
                )
        return prompt

    def _enqueue(self, prompt: Prompt) -> Request:
        reply = Reply(*prompt, functools.partial(self._encoder.text.detokenizer, prompt.tokens))
        request = Request(reply, self._advance)
        with self._turnstile, self._lock:
            self._open().add(reply)
        return request

    def _as_ended(
        self, prompts: Iterable[tuple[Key, Prompt]]
    ) -> Generator[tuple[Key, Request], None, None]:
        """Yields requests as they end, and holds few at a time. Closing it cancels those."""
        unread, most = iter(prompts), 2 * self._open().max_batch  # a step may refill every row
        held: dict[Request, Key] = {}
        try:
            while True:
                for key, prompt in itertools.islice(unread, most - len(held)):
                    held[self._enqueue(prompt)] = key
                if not held:
                    return
                self._advance(streams=False)
                for request in [each for each in held if each.reason]:
                    yield held.pop(request), request
        finally:
            for request in held:
                request.cancel()
