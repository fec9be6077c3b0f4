"""`Score`: the user's expression, its checks, and the C++ that it becomes."""

import functools
import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from stepgraph.runtime.jit.compiler import Source, compile_source
from stepgraph.runtime.jit.toolchain import CompileError
from stepgraph.runtime.operation import Constant

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_STRAY = re.compile(r"/\*|[;{}#\"\\]|<%|%>|%:|[^\t\n\r -~]")
_MAX_CHARACTERS = 8192  # the search for comments is quadratic in unclosed ones
_PARAMETERS = "float s, int row, int head, int q_pos, int k_pos, const float* data"


def _check_expression(text: object, name: str) -> None:
    """That it cannot end the statement that it is put in, or hide the rest of that."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a C++ expression in a str, got {type(text).__name__}")
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{name} may have up to {_MAX_CHARACTERS:,} characters, got {len(text):,}")

    def refuse(reason: str) -> ValueError:
        return ValueError(f"{name} must be one C++ expression, but {text!r} {reason}")

    code, closers = _COMMENT.sub(" ", text), list[str]()
    if stray := _STRAY.search(code) or re.search(r"[\\\0]", text):
        raise refuse(f"has {stray[0]!r}")
    if not code.strip():
        raise refuse("is empty")
    for mark in re.findall(r"[][(),]", code):
        if mark in "([":
            closers.append(")" if mark == "(" else "]")
        elif mark == "," and not closers:
            raise refuse("has a comma outside any call")
        elif mark != "," and (not closers or closers.pop() != mark):
            raise refuse(f"has a {mark!r} that closes nothing")
    if closers:
        raise refuse(f"lacks a {closers[-1]!r}")


@dataclass(frozen=True)
class Score(Constant):
    """A C++ float `expression` that replaces each score. -INFINITY hides the key.

    It may use `s` (the score after scale, cap and ALiBi), `row`, `head`, `q_pos`, `k_pos` and
    `data` (a `const float*` to `score_data`). `cpu` is the same on NumPy arrays, with those six
    arguments. A backward pass needs the `derivative` by `s`: an expression, or a `Score`.
    """

    expression: str
    _: KW_ONLY
    cpu: Callable[..., Any] | None = None
    derivative: "str | Score | None" = None

    def __post_init__(self) -> None:
        _check_expression(self.expression, "expression")
        if self.derivative is not None and not isinstance(self.derivative, Score):
            _check_expression(self.derivative, "derivative")
        if self.cpu is not None and not callable(self.cpu):
            raise TypeError(f"cpu must be a function, got {type(self.cpu).__name__}")


def derivative_of(score: Score) -> str | None:
    given = score.derivative
    return given.expression if isinstance(given, Score) else given


def reads_data(score: Score) -> bool:
    texts = score.expression, derivative_of(score) or ""
    return any(re.search(r"\bdata\b", _COMMENT.sub(" ", each)) for each in texts)


def score_source(score: Score) -> str:
    """Defines `struct UserScore`. An error in it names the user's own line."""
    parameters = re.sub(r"(\w+)(,|$)", r"const \1\2", _PARAMETERS)
    parts = {"expression": score.expression, "derivative": derivative_of(score) or "1"}
    functions = "".join(
        f'static float {name}({parameters}) {{ return (\n#line 1 "Score.{name}"\n{text}\n); }}\n'
        for name, text in parts.items()
    )
    infinity = "#ifndef INFINITY\n#define INFINITY __int_as_float(0x7f800000)\n#endif\n"
    return f'{infinity}struct UserScore {{\n{functions}}};\n#line 1 "Config"\n'


@functools.lru_cache(maxsize=256)
def check_compiles(score: Score, architecture: str) -> None:
    """Alone, which takes a moment, and leaves the kernels' templates out of the error."""
    text = f"{score_source(score)}__global__ void probe() {{}}\n"
    try:
        compile_source(Source(text, "probe", name="Score"), architecture, "ptx")
    except CompileError as error:
        derivative = f" with derivative {x!r}" if (x := derivative_of(score)) else ""
        log = str(error).partition("\n")[2]
        message = f"Score({score.expression!r}){derivative} did not compile:\n{log}"
        raise CompileError(message) from None
