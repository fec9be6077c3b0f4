"""Prompts and options, checked against a model. That needs no weights."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence, Sized
from typing import Any, NamedTuple

from stepgraph.engine.options import Options, checked_options, checked_tokens, plain
from stepgraph.engine.text.tokenizer import Text
from stepgraph.kernels.model.launch import MAX_STOP_TOKENS


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    options: Options
    last_length: int  # the most tokens of KV cache that it needs


def _token_row(tokens: Any) -> Any:
    """A tokenizer's tensors hold even one prompt as a batch, [1, tokens]."""
    tokens = plain(tokens)
    if not (isinstance(tokens, list) and tokens and isinstance(tokens[0], list)):
        return tokens
    if len(tokens) > 1:
        raise ValueError(f"prompt must be one row of token ids, got {len(tokens):,} rows")
    return tokens[0]


def listed_prompts(prompts: Any) -> list[Any]:
    """One prompt is refused: its characters, ids or messages would each pass for a prompt."""
    prompts = plain(prompts)
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        prompts = listed = list(prompts)
        if not (listed and isinstance(plain(listed[0]), int | Mapping)):
            return listed
    raise TypeError(
        f"prompts must be a list of prompts, even for one prompt or one chat, got {prompts!r:.60}"
    )


@dataclasses.dataclass(frozen=True)
class Encoder:
    text: Text
    vocab_size: int
    max_length: int

    def options(self, *, stop_tokens: Any = None, **keywords: Any) -> Options:
        options = checked_options(**keywords)
        if options.stop and self.text.tokenizer is None:
            raise ValueError("stop needs a tokenizer.json, which the model lacks: use stop_tokens")
        stops = self.text.stop_tokens if stop_tokens is None else plain(stop_tokens)
        stops = [stops] if isinstance(stops, int) else stops
        name = "the model's eos_token_id" if stop_tokens is None else "stop_tokens"
        stops = checked_tokens(stops, name, self.vocab_size, MAX_STOP_TOKENS)
        if len(stops) > MAX_STOP_TOKENS:
            raise ValueError(f"stop_tokens may hold up to {MAX_STOP_TOKENS} tokens, but has more")
        return dataclasses.replace(options, stop_tokens=stops)

    def encode(self, prompt: Any, options: Options) -> Prompt:
        prompt = _token_row(self._ids(prompt, options.template))
        tokens = checked_tokens(prompt, "prompt", self.vocab_size, self.max_length)
        if not tokens:
            raise ValueError("prompt has no tokens")
        if len(tokens) + min(options.max_tokens, 1) > self.max_length:
            count = f"{len(prompt):,}" if isinstance(prompt, Sized) else f"at least {len(tokens):,}"
            fault = "leaves no room for a reply" if options.max_tokens else "is too many"
            raise ValueError(
                f"prompt has {count} tokens, which {fault}: max_length is {self.max_length:,}"
            )
        # The reply's last token is never put in the KV cache.
        return Prompt(tokens, options, min(len(tokens) + options.max_tokens, self.max_length) - 1)

    def _ids(self, prompt: Any, template: Mapping[str, Any]) -> Any:
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            if not all(
                isinstance(each, Mapping) and isinstance(each.get("role"), str) for each in prompt
            ):
                raise ValueError('each message of prompt must be a mapping with a "role"')
            return self.text.encode_chat(prompt, self.max_length, template)
        if template:
            raise ValueError("template is for chat messages, but prompt is text or token ids")
        return self.text.encode(prompt, self.max_length) if isinstance(prompt, str) else prompt
