"""`Options`: the keywords of `Model.submit`, checked."""

import dataclasses
import itertools
import numbers
import secrets
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Self, cast

import numpy as np

from stepgraph.kernels.model.launch import MAX_ALTERNATIVES, SAMPLING_PARAMS
from stepgraph.runtime.arrays.array import asarray
from stepgraph.runtime.arrays.dtypes import HostArray
from stepgraph.runtime.scalars import checked_flag, checked_integer

_MIN_TEMPERATURE, _MAX_TEMPERATURE = 1e-6, 1e6  # below the minimum, sampling is greedy
_SEEDS = 2**63
_MIN_REPETITION, _MAX_REPETITION = 1e-6, 1e6
_MAX_PENALTY = 2
_MAX_STOP_STRINGS = 1024  # each token of a reply is compared with each, while all rows wait


def plain(value: Any) -> Any:
    """Any library's array or scalar as Python's lists and numbers. Anything else as it is."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "__dlpack__") or hasattr(value, "__cuda_array_interface__"):
        return asarray(value).numpy().tolist()
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def checked_tokens(tokens: Any, name: str, vocab_size: int, limit: int) -> tuple[int, ...]:
    """Stops one past `limit`, which is enough for the caller to refuse them."""
    if not isinstance(tokens, Iterable) or isinstance(tokens, str | bytes):
        raise TypeError(f"{name} must be a list of token ids, got {type(tokens).__name__}")
    first = tuple(itertools.islice(tokens, limit + 1))
    if set(map(type, first)) == {int} and min(first) >= 0 and max(first) < vocab_size:
        return first  # a check of each in Python would take as long as its prefill
    return tuple(checked_integer(plain(x), f"a token of {name}", 0, vocab_size - 1) for x in first)


def _checked_real(value: Any, name: str, limit: float, least: float = 0) -> float:
    value = plain(value)
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, got {value!r:.60}")
    if not least <= cast(float, value) <= limit:
        raise ValueError(f"{name} must be from {least:g} to {limit:,.0f}, got {value}")
    return float(value)


def _checked_penalty(value: Any, name: str) -> float:
    return _checked_real(value, name, _MAX_PENALTY, -_MAX_PENALTY)


def _checked_stop(stop: Any) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, Collection) or not all(isinstance(each, str) for each in strings):
        raise TypeError(
            f"stop must be a string or a list of strings, got {stop!r:.60}. Ids go in stop_tokens"
        )
    if len(strings) > _MAX_STOP_STRINGS:
        raise ValueError(f"stop may hold up to {_MAX_STOP_STRINGS:,} strings, got {len(strings):,}")
    if not all(strings):
        raise ValueError("stop holds an empty string, which would end every reply at once")
    return tuple(strings)


def _checked_template(template: Any) -> dict[str, Any]:
    template = {} if template is None else template
    if not isinstance(template, Mapping) or not all(isinstance(key, str) for key in template):
        raise TypeError(
            f"template must map the chat template's variables to values, got {template!r:.60}"
        )
    return dict(template)


@dataclasses.dataclass(frozen=True)
class Options:
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    seed: int | None
    stop: tuple[str, ...]
    template: dict[str, Any]
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logprobs: bool
    top_logprobs: int
    prompt_logprobs: bool
    stop_tokens: tuple[int, ...] = ()  # which only a model can check

    @property
    def scored(self) -> bool:
        """Whether the reply's tokens get log-probabilities."""
        return self.logprobs or self.top_logprobs > 0

    @property
    def penalised(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)

    def nth(self, index: int) -> Self:
        """Those of a batch's request `index`, which takes the seed plus that."""
        if self.seed is None:
            return self
        return dataclasses.replace(self, seed=(self.seed + index) % _SEEDS)

    def sampling_params(self, last_length: int) -> HostArray:
        """sample.cu's SamplingParams."""
        params = np.zeros((), SAMPLING_PARAMS)
        params["seed"] = secrets.randbelow(_SEEDS) if self.seed is None else self.seed
        params["temperature"] = self.temperature if self.temperature >= _MIN_TEMPERATURE else 0
        for name in "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty":
            params[name] = getattr(self, name)
        params["scored"], params["alternatives"] = self.scored, self.top_logprobs
        params["top_p"] = max(self.top_p, 1e-30)  # the best token always stays
        params["last_length"], params["stop_tokens"] = last_length, -1
        params["stop_tokens"][: len(self.stop_tokens)] = self.stop_tokens
        return params


def checked_options(
    *,
    max_tokens: Any = 256,
    temperature: Any = 0.0,
    top_k: Any = 0,
    top_p: Any = 1.0,
    seed: Any = None,
    stop: Any = (),
    template: Any = None,
    min_p: Any = 0.0,
    repetition_penalty: Any = 1.0,
    presence_penalty: Any = 0.0,
    frequency_penalty: Any = 0.0,
    logprobs: Any = False,
    top_logprobs: Any = 0,
    prompt_logprobs: Any = False,
    **others: Any,
) -> Options:
    """With the defaults of `Model.submit`, for those who pass on only some of its keywords."""
    if others:
        names = ", ".join(each.name for each in dataclasses.fields(Options))
        raise TypeError(f"there is no option {next(iter(others))!r}: the options are {names}")
    prompt_logprobs = checked_flag(plain(prompt_logprobs), "prompt_logprobs")
    if type(max_tokens := plain(max_tokens)) is int and not max_tokens and not prompt_logprobs:
        raise ValueError("max_tokens must be at least 1, or 0 with prompt_logprobs=True, got 0")
    return Options(
        max_tokens=checked_integer(max_tokens, "max_tokens", 0 if prompt_logprobs else 1),
        temperature=_checked_real(temperature, "temperature", _MAX_TEMPERATURE),
        top_k=max(checked_integer(plain(top_k), "top_k", -1, 2**31 - 1), 0),
        top_p=_checked_real(top_p, "top_p", 1),
        seed=None if seed is None else checked_integer(plain(seed), "seed", 0, _SEEDS - 1),
        stop=_checked_stop(stop),
        template=_checked_template(template),
        min_p=_checked_real(min_p, "min_p", 1),
        repetition_penalty=_checked_real(
            repetition_penalty, "repetition_penalty", _MAX_REPETITION, _MIN_REPETITION
        ),
        presence_penalty=_checked_penalty(presence_penalty, "presence_penalty"),
        frequency_penalty=_checked_penalty(frequency_penalty, "frequency_penalty"),
        logprobs=checked_flag(plain(logprobs), "logprobs"),
        top_logprobs=checked_integer(plain(top_logprobs), "top_logprobs", 0, MAX_ALTERNATIVES),
        prompt_logprobs=prompt_logprobs,
    )
