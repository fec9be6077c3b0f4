"""`Reply`: what the scheduler holds of a request. The caller alone holds the `Request`."""

import math
import sys
import threading
from collections.abc import Callable, Sequence

from stepgraph.engine.options import Options
from stepgraph.engine.text.detokenizer import Detokenizer
from stepgraph.engine.text.reply_text import ReplyText

_OWN_REFERENCES = 2  # to a list of results: the attribute, and getrefcount's argument


class Reply:
    """Wherever Ctrl-C lands, the results and `reason` agree, and the text follows from them."""

    def __init__(
        self,
        prompt: tuple[int, ...],
        options: Options,
        last_length: int,
        new_detokenizer: Callable[[], Detokenizer | None],
    ) -> None:
        self.prompt, self.last_length = prompt, last_length
        self.sampling = options.sampling_params(last_length).tobytes()
        self.penalised = options.penalised
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.prompt_logprobs: list[float] = []
        self.reason: str | None = None if last_length else "length"  # one token has no score
        self.options, self._new_detokenizer = options, new_detokenizer
        self._text: ReplyText | None = self._new_text()
        self._lock = threading.RLock()  # over the tokens, the reason and the text

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def known(self) -> int:
        """How many of its tokens so far belong in the KV cache."""
        return min(len(self.prompt) + len(self.tokens), self.last_length)

    @property
    def reusable(self) -> int:
        """How many may come from the prefix cache: those before the first whose logits it needs."""
        return len(self.prompt_logprobs) if self.unscored(self.length) else self.length - 1

    def sequence(self, start: int, stop: int) -> tuple[int, ...]:
        """Of the prompt and the reply as one."""
        size = len(self.prompt)
        return (*self.prompt[start:stop], *self.tokens[max(start - size, 0) : max(stop - size, 0)])

    def unscored(self, stop: int) -> range:
        """The positions before `stop` whose logits must still score the prompt's next token."""
        end = min(stop, len(self.prompt) - 1) if self.options.prompt_logprobs else 0
        return range(len(self.prompt_logprobs), end)

    def is_wanted(self) -> bool:
        """Whether it is open and someone can still see it. If no one can, it is cancelled.

        A `Request` holds the lists of results, but a caller may also keep one alone, and a list
        takes no weak reference.
        """
        count = sys.getrefcount
        if count(self.tokens) <= _OWN_REFERENCES:
            others = count(self.logprobs), count(self.top_logprobs), count(self.prompt_logprobs)
            if max(others) <= _OWN_REFERENCES:
                self.cancel()
        return self.reason is None

    def cancel(self) -> None:
        with self._lock:
            self.reason = self.reason or "cancelled"

    def take_scores(self, new: list[float]) -> None:
        """The log-probabilities of the prompt's next tokens."""
        with self._lock:
            if self.reason is not None:
                return
            before, reason = len(self.prompt_logprobs), None
            if any(map(math.isnan, new)):
                new, reason = [], "error"
            elif not self.options.max_tokens and before + len(new) == self.last_length:
                reason = "length"
            self.prompt_logprobs[before:], self.reason = new, reason

    def take(
        self, new: list[int], scores: Sequence[float] = (), ranked: Sequence[dict[int, float]] = ()
    ) -> None:
        """A run's tokens. The device ends a row by the rule of sample.cu, and knows no strings."""
        with self._lock:
            if self.reason is not None or not new:
                return
            before, reason, text = len(self.tokens), None, self._text
            if new[-1] < 0:
                new, reason = new[:-1], "error"
            elif new[-1] in self.options.stop_tokens:
                reason = "stop"
            elif self.length + len(new) > self.last_length:
                reason = "length"
            if self.options.stop:  # other text is left for later, while the GPU runs
                (text := self._borrow_text()).read(new)
                if text.stopped:
                    new, reason = new[: text.tokens_read - before], "stop"
            scores = scores[: len(new)] if self.options.scored else []
            ranked = ranked[: len(new)]
            tokens, logprobs, top, at = self.tokens, self.logprobs, self.top_logprobs, before
            tokens[at:], logprobs[at:], top[at:], self.reason = new, scores, ranked, reason
            self._text = text

    def pieces(self, start: int = 0) -> list[str]:
        with self._lock:
            text = self._borrow_text()
            if self.reason is not None:
                text.finish()
            self._text = text
            return text.pieces[start:]

    def _new_text(self) -> ReplyText:
        return ReplyText(self._new_detokenizer(), self.options.stop, self.options.stop_tokens)

    def _borrow_text(self) -> ReplyText:
        """That of all the tokens. If an interrupt keeps it from being put back, it is made anew."""
        text, self._text = self._text or self._new_text(), None
        text.read(self.tokens[text.tokens_read :])
        return text
