"""`Request`: the caller's handle on one prompt and its reply so far."""

from collections.abc import Callable, Iterator
from typing import Self

from stepgraph.engine.reply import Reply


class Request:
    """Made by `Model.submit`. Iterating over it runs the model, and yields the reply's text.

    It is cancelled once nothing refers to it or to one of its lists. Log-probabilities that were
    not asked for are None.
    """

    def __init__(self, reply: Reply, step: Callable[..., object]) -> None:
        self.prompt_tokens = reply.prompt
        self.tokens = reply.tokens  # this reference keeps the reply wanted
        self.logprobs = reply.logprobs if reply.options.scored else None
        self.top_logprobs = reply.top_logprobs if reply.options.top_logprobs else None
        self.prompt_logprobs = reply.prompt_logprobs if reply.options.prompt_logprobs else None
        self._reply, self._step = reply, step

    @property
    def reason(self) -> str | None:
        """None until it ends, then "stop", "length", "cancelled" or "error"."""
        return self._reply.reason

    @property
    def text(self) -> str:
        """The reply so far, without special tokens, the stop token or the stop string."""
        return "".join(self._reply.pieces())

    def __iter__(self) -> Iterator[str]:
        given = 0
        while True:
            ended, pieces = self._has_ended(), self._reply.pieces(given)
            given += len(pieces)
            if pieces:
                yield "".join(pieces)
            elif ended:
                return
            else:
                self._step()

    def wait(self) -> Self:
        """Runs the model until this request has ended."""
        while not self._has_ended():
            self._step(streams=False)
        return self

    def cancel(self) -> None:
        """Ends it with the tokens so far. Its row and pages are freed by the next step."""
        self._reply.cancel()

    def _has_ended(self) -> bool:
        if (reason := self.reason) == "error":
            scoring = self._reply.unscored(len(self.prompt_tokens))
            place = "the prompt" if scoring else f"the reply's token {len(self.tokens)}"
            raise FloatingPointError(
                f"the logits of {place} were not finite: the weights may be damaged"
            )
        return reason is not None
