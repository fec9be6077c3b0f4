"""The prompts of `stepgraph generate`, from its flags or from the lines of `--input`."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from stepgraph.engine.options import Options, checked_options
from stepgraph.engine.prompts import Encoder, Prompt
from stepgraph.runtime.files import naming
from stepgraph.tools.cli.json_lines import numbered_lines, parsed_object

_PROMPT_KEYS = "prompt", "messages"
_OPTIONS = tuple(each.name for each in dataclasses.fields(Options))


@dataclasses.dataclass(frozen=True)
class Flags:
    """What the command line says of every prompt."""

    system: str | None
    raw: bool
    options: Mapping[str, Any]  # keywords of `submit`
    batch_invariant: bool = False

    def prompt(self, given: Any, has_template: bool) -> Any:
        """As `submit` takes it. Text is a user's turn, unless it is to be continued."""
        if isinstance(given, str):
            if self.system is None and (self.raw or not has_template):
                return given
            given = [{"role": "user", "content": given}]
        if not isinstance(given[0], dict):
            if self.system is not None:
                raise ValueError("--system needs text or messages, but the prompt is token ids")
            return given
        if self.raw:
            raise ValueError("messages need the chat template, which --raw turns off")
        if self.system is None or given[0].get("role") == "system":
            return given
        return [{"role": "system", "content": self.system}, *given]


@contextmanager
def _naming_line(where: str) -> Iterator[None]:
    """In a file, a wrong type is bad input too."""
    with naming(where):
        try:
            yield
        except TypeError as error:
            raise ValueError(str(error)) from None


@dataclasses.dataclass(frozen=True)
class Line:
    where: str
    index: int  # among the prompts, from 0
    id: Any
    prompt: Any
    options: dict[str, Any]
    unread: list[str]  # its other keys

    def encoded(self, encoder: Encoder, flags: Flags) -> Prompt:
        with _naming_line(self.where):
            options = encoder.options(**{**flags.options, **self.options})
            options = options if "seed" in self.options else options.nth(self.index)
            return encoder.encode(flags.prompt(self.prompt, encoder.text.has_template), options)


def _checked_line(content: dict[str, Any], where: str, index: int) -> Line:
    """As far as it can be without the model. A null, as a table's empty cell, is left out."""
    given = {key: value for key, value in content.items() if value is not None}
    found = [key for key in _PROMPT_KEYS if key in given]
    if len(found) != 1:
        raise ValueError(f'it must have either "prompt" or "messages", but has {[*given]!r:.80}')
    prompt = given.pop(found[0])
    is_chat = isinstance(prompt, list) and all(isinstance(each, dict) for each in prompt)
    if found == ["messages"] and not (prompt and is_chat):
        raise ValueError(f'"messages" must be a list of one or more objects, got {prompt!r:.60}')
    if not (prompt and isinstance(prompt, str | list)):
        raise ValueError(f'"prompt" must hold text, token ids or messages, got {prompt!r:.60}')
    options = {key: given.pop(key) for key in _OPTIONS if key in given}
    # A flag may supply `prompt_logprobs`, which `max_tokens=0` needs. `encoded` checks that.
    alone = {"prompt_logprobs": options.get("max_tokens") == 0} | options
    checked_options(**{key: value for key, value in alone.items() if key != "stop_tokens"})
    return Line(where, index, given.pop("id", None), prompt, options, [*given])


class PromptsFile:
    """Each pass reads the file again, so that memory does not grow with it."""

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._opened_as = self._stamp()

    def __iter__(self) -> Iterator[Line]:
        index = 0
        for where, line in numbered_lines(self._file, self._path):
            self._check_unchanged()
            if (content := parsed_object(line, where)) is not None:
                with _naming_line(where):
                    checked = _checked_line(content, where, index)
                yield checked
                index += 1
        self._check_unchanged()

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    def _check_unchanged(self) -> None:
        if self._stamp() != self._opened_as:
            raise ValueError(f"{self._path} was changed during the run")
