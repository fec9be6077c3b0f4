"""Between text and tokens: the tokenizer, the chat template, and the tokens that end a reply."""

import datetime
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from stepgraph.graphs.model.files import extra
from stepgraph.kernels.geometry import MAX_LENGTH
from stepgraph.kernels.model.rows import MOST_STOP_TOKENS
from stepgraph.runtime.files import MOST_BULK_BYTES, naming, read_limited, read_object

# Some templates mark the assistant's turns for training with a block tag that Jinja lacks.
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_CONTEXT_TOKENS = 8  # of the prompt, so that a reply's first word keeps its space
_SPECIAL_TOKENS = [f"{each}_token" for each in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
# Real text has about 4. Counting them is quick, whereas encoding takes a second a megabyte.
MOST_CHARACTERS_A_TOKEN = 64


def _settings(path: Path) -> dict[str, Any]:
    """A link to nothing, as in a download that was cut short, is not a file left out."""
    return read_object(path) if os.path.lexists(path) else {}


def _template(folder: Path) -> Any:
    """A bad one is refused only in use, since plain prompts do not need it."""
    if os.path.lexists(path := folder / "chat_template.jinja"):
        raw = read_limited(path)
        with naming(path):
            return raw.decode("utf-8-sig")
    given = _settings(folder / "tokenizer_config.json").get("chat_template")
    if isinstance(given, list):
        named = (each for each in given if isinstance(each, dict) and each.get("name") == "default")
        return next(named, {}).get("template") or given
    return given


def _special_tokens(path: Path) -> dict[str, str]:
    found = {}
    for name, value in _settings(path).items():
        text = value.get("content") if isinstance(value, dict) else value
        if name.endswith("_token") and isinstance(text, str):
            found[name] = text
        elif name in _SPECIAL_TOKENS and value is not None:
            raise ValueError(f"{path}: {name} must be text, got {value!r:.60}")
    return found


def _stop_tokens(folder: Path) -> list[int]:
    for path in folder / "generation_config.json", folder / "config.json":
        if (given := _settings(path).get("eos_token_id")) is not None:
            tokens = given if isinstance(given, list) else [given]
            if len(tokens) > MOST_STOP_TOKENS or any(type(each) is not int for each in tokens):
                raise ValueError(
                    f"{path}: eos_token_id must be up to {MOST_STOP_TOKENS} token ids, "
                    f"got {given!r:.60}"
                )
            return tokens
    return []


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})


class Text:
    """A folder with no tokenizer.json still serves prompts that are token ids."""

    def __init__(self, folder: Path) -> None:
        self._file = folder / "tokenizer.json"
        self._tokenizer = self._load_tokenizer() if os.path.lexists(self._file) else None
        self._template = _template(folder)
        self._special = _special_tokens(folder / "special_tokens_map.json")
        self._special |= _special_tokens(folder / "tokenizer_config.json")
        self.stop_tokens = _stop_tokens(folder)

    @contextmanager
    def _tokenizing(self) -> Iterator[None]:
        """Some damage shows only in use, as a plain Exception or as a panic, which is not one."""
        try:
            yield
        except (KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            raise ValueError(f"{self._file} is not a working tokenizer: {error}") from None

    def _load_tokenizer(self) -> Any:
        library = extra("tokenizers")
        if not library.__version__.startswith("0."):
            raise ImportError(
                f"tokenizers {library.__version__} is not supported: pip install 'tokenizers<1'"
            )
        raw = read_limited(self._file, MOST_BULK_BYTES)
        with self._tokenizing():
            tokenizer = library.Tokenizer.from_str(raw.decode("utf-8-sig"))
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    @property
    def has_template(self) -> bool:
        return self._template is not None

    def encode(self, text: str, max_length: int = MAX_LENGTH, *, special: bool = True) -> list[int]:
        if self._tokenizer is None:
            raise ValueError(f"there is no {self._file}, so the prompt must be token ids")
        if len(text) > MOST_CHARACTERS_A_TOKEN * max_length:
            raise ValueError(
                f"prompt has {len(text):,} characters, over {MOST_CHARACTERS_A_TOKEN} for each "
                f"token of max_length, which is {max_length:,}"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"prompt is not valid Unicode at character {error.start}") from None
        with self._tokenizing():
            return list(self._tokenizer.encode(text, add_special_tokens=special).ids)

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], max_length: int = MAX_LENGTH
    ) -> list[int]:
        if self._template is None:
            raise ValueError("the model has no chat template, so the prompt must be text or ids")
        if not isinstance(self._template, str):
            raise ValueError(f"the model's chat_template must be text, got {self._template!r:.60}")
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
        if "messages" not in source:
            raise ValueError(f"the model's chat template never reads the messages: {source!r:.60}")
        return self.encode(text, max_length, special=False)

    def reader(self, prompt: Sequence[int]) -> Callable[[int], str]:
        """Gives the text that each next token adds: none until a character is complete."""
        if self._tokenizer is None:
            return lambda token: ""
        start = extra("tokenizers.decoders").DecodeStream
        context = list(prompt[-_CONTEXT_TOKENS:])
        with self._tokenizing():
            whole = not self._tokenizer.decode(context).endswith("\ufffd")
        stream = start(context if whole else [], skip_special_tokens=True)

        def read(token: int) -> str:
            nonlocal stream
            with self._tokenizing():
                try:
                    return stream.step(self._tokenizer, token) or ""
                except Exception:  # a stray byte changed how the characters before it decode
                    stream = start([], skip_special_tokens=True)
                    return "\ufffd" + (stream.step(self._tokenizer, token) or "")

        return read
