"""Any family's `config.json` through transformers' AutoConfig, and checks of its values."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from stepgraph.engine.loading.files import import_transformers

MAX_LAYERS = 4096
MAX_INTERMEDIATE = 1 << 18
# transformers refuses odd values in these, though none of them describes a layer.
_IGNORED = (
    *("dtype", "torch_dtype", "auto_map", "use_cache", "initializer_range", "attention_dropout"),
    *("bos_token_id", "pad_token_id", "id2label", "num_labels", "pretraining_tp"),
)


def _as_declared(settings: dict[str, Any], classes: Any) -> dict[str, Any]:
    """transformers takes neither 1 for true nor 1 for 1.0, though files have both."""
    family, found = str(settings.get("model_type")), {}
    declared = classes[family] if family in classes else None  # noqa: SIM401 (get() is not lazy)
    for name, value in settings.items():
        kind = type(getattr(declared, name, None))
        if isinstance(value, dict):
            value = _as_declared(value, classes)
        elif name == "num_hidden_layers" and isinstance(value, int) and value > MAX_LAYERS:
            # transformers makes lists of this length before it checks anything.
            raise ValueError(f"{name} must be at most {MAX_LAYERS}, got {value}")
        elif kind is bool and value in (0, 1):
            value = bool(value)
        elif kind is float and type(value) is int and abs(value) < 2**53:
            value = float(value)
        if name not in _IGNORED:
            found[name] = value
    return found


def parse_config(settings: dict[str, Any]) -> Any:
    """transformers' config object for a family that it knows. No code of a model's runs."""
    transformers = import_transformers()
    settings = _as_declared(settings, transformers.CONFIG_MAPPING)
    # Some of AutoConfig's rules apply only to a file, which must be plain UTF-8.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # each family checks its settings in its own way
            raise ValueError(f"transformers refuses it: {' '.join(str(error).split())}") from None


def count(config: dict[str, Any], *names: str) -> int | None:
    """The value of the first of `names` that is given."""
    for name in names:
        value = config.get(name)
        if value is not None:
            if type(value) is not int or value < 1:
                raise ValueError(f"{name} must be a positive integer, got {value!r:.60}")
            return value
    return None


def required(config: dict[str, Any], *names: str) -> int:
    if (value := count(config, *names)) is None:
        raise ValueError(f"there is no {names[0]}. Is this a language model's config.json?")
    return value


def size(config: dict[str, Any], name: str, limit: int, multiple: int = 1) -> int:
    if (value := required(config, name)) % multiple or value > limit:
        kind = f"a multiple of {multiple} " * (multiple > 1)
        raise ValueError(f"{name} {value} is not supported: it must be {kind}up to {limit:,}")
    return value


def refuse_others(settings: dict[str, Any], supported: Mapping[str, tuple[Any, ...]]) -> None:
    """A setting may also be null, or left out."""
    for name, only in supported.items():
        if settings.get(name) not in (None, *only):
            remedy = f": only {only[0]!r} is" if only else ""
            raise ValueError(f"{name} {settings[name]!r:.60} is not supported{remedy}")


def flag(config: dict[str, Any], name: str, default: bool = False) -> bool:
    value = config.get(name)
    if value not in (None, True, False):
        raise ValueError(f"{name} must be true or false, got {value!r:.60}")
    return default if value is None else bool(value)


def positive(settings: dict[str, Any], name: str, default: float | None = None) -> float:
    value: Any = settings.get(name, default)
    if type(value) not in (int, float) or not 1e-15 <= value <= 1e15:
        raise ValueError(f"{name} must be a positive number from 1e-15 to 1e15, got {value!r:.60}")
    return float(value)
