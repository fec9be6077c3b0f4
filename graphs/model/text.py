"""Between text and tokens: the tokenizer, the chat template, and the tokens that end a reply."""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from stepgraph.graphs.model.config import reading
from stepgraph.graphs.model.files import extra

# Some templates mark the assistant's turns for training with a block tag that Jinja lacks.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_CONTEXT_TOKENS = 8  # of the prompt, so that a reply's first word keeps its space


def _settings(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    with reading(path) as content:
        return content


def _template(folder: Path, settings: dict[str, Any]) -> Any:
    if (file := folder / "chat_template.jinja").exists():
        return file.read_text("utf-8")
    given = settings.get("chat_template")
    if isinstance(given, list):
        named = (each for each in given if isinstance(each, dict) and each.get("name") == "default")
        return next(named, {}).get("template")
    return given


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


class Text:
    """A folder with no tokenizer.json still serves prompts that are token ids."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "tokenizer.json"
        self._tokenizer = self._load_tokenizer() if self._file.exists() else None
        settings = _settings(folder / "special_tokens_map.json")
        settings |= _settings(folder / "tokenizer_config.json")
        self._template = _template(folder, settings)
        self._special = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in settings.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        files = "generation_config.json", "config.json"
        ends = (_settings(folder / name).get("eos_token_id") for name in files)
        end: Any = next((each for each in ends if each is not None), [])
        self.stop_tokens = end if isinstance(end, list) else [end]

    def _load_tokenizer(self) -> Any:
        library = extra("tokenizers")
        if not library.__version__.startswith("0."):
            raise ImportError(
                f"tokenizers {library.__version__} is not supported: pip install 'tokenizers<1'"
            )
        try:
            tokenizer = library.Tokenizer.from_file(str(self._file))
        except Exception as error:  # it raises nothing narrower
            raise ValueError(f"{self._file} is not a tokenizer: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @property
    def has_template(self) -> bool:
        return isinstance(self._template, str)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise ValueError(f"there is no {self._file}, so the prompt must be token ids")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"prompt is not valid Unicode at character {error.start}") from None
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        if not self.has_template:
            raise ValueError("the model has no chat template, so the prompt must be text or ids")
        environment = extra("jinja2.sandbox").ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        source = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], self._template
        )
        try:
            text = environment.from_string(source).render(
                self._special,
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                raise_exception=_refuse,
                strftime_now=lambda layout: datetime.datetime.now().strftime(layout),
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(f"the model's chat template failed: {error}") from None
        return self.encode(text, add_special_tokens=False)

    def reader(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Gives the text that each next token adds: none until a character is complete."""
        if self._tokenizer is None:
            return lambda token: ""
        start = extra("tokenizers.decoders").DecodeStream
        context = list(prompt[-_CONTEXT_TOKENS:])
        whole = not self._tokenizer.decode(context).endswith("\ufffd")
        stream = start(context if whole else [], skip_special_tokens=True)

        def read(token: int) -> str:
            nonlocal stream
            try:
                return stream.step(self._tokenizer, token) or ""
            except Exception:  # a stray byte changed how the characters before it decode
                stream = start([], skip_special_tokens=True)
                return "\ufffd" + (stream.step(self._tokenizer, token) or "")

        return read
