"""The reader of the versioned JSON files of benchmarks and profiles.

Every later release must open them. So a new field gets a default and leaves the version alone,
and a change of meaning raises the version and keeps a reader for the old one.
"""

import dataclasses
import functools
import types
import typing
from pathlib import Path
from typing import Any, TypeVar

from stepgraph.runtime.files import MAX_BULK_BYTES, read_object

Content = TypeVar("Content")

_hints = functools.cache(typing.get_type_hints)


def load_stored(path: Path, kind: type[Content], name: str, version: int) -> Content:
    """The dataclass `kind` from a file of the format `name`. Unknown fields are left out."""
    return from_stored(read_object(path, MAX_BULK_BYTES), path, kind, name, version)


def from_stored(
    content: dict[str, Any], path: Path, kind: type[Content], name: str, version: int
) -> Content:
    """As `load_stored`, of a file that has been read."""
    noun = name.replace("-", " ")
    if content.get("format") != name:
        raise ValueError(f"{path} is not a {noun} file")
    found = content.get("version")
    if type(found) is not int or found < 1:
        raise ValueError(f"{path}: version is missing or damaged: got {found!r:.60}")
    if found > version:
        raise ValueError(
            f"{path} has format version {found}, but this stepgraph reads version {version}: "
            "upgrade stepgraph to open it"
        )
    loaded: Content = _converted(content, kind, f"{path}: {kind.__name__.lower()}")
    return loaded


def _record(value: dict[str, Any], kind: Any, where: str) -> Any:
    fields = {}
    for each in dataclasses.fields(kind):
        if each.name in value or each.default is dataclasses.MISSING:
            hint = _hints(kind)[each.name]
            fields[each.name] = _converted(value.get(each.name), hint, f"{where}.{each.name}")
    return kind(**fields)


def _converted(value: Any, kind: Any, where: str) -> Any:
    """JSON's `value` as the annotated type `kind`."""
    origin, members = typing.get_origin(kind) or kind, typing.get_args(kind)
    if kind is Any:
        return value
    if origin is types.UnionType:
        return None if value is None else _converted(value, members[0], where)
    if origin in (tuple, list) and isinstance(value, list):
        if origin is list or members[-1] is ... or len(value) == len(members):
            return origin(_converted(x, members[0], f"{where}[{i}]") for i, x in enumerate(value))
    elif origin is dict and isinstance(value, dict):
        return {key: _converted(x, members[1], f"{where}[{key!r:.40}]") for key, x in value.items()}
    elif dataclasses.is_dataclass(kind) and isinstance(value, dict):
        return _record(value, kind, where)
    elif origin in (int, float):
        if type(value) in (int, origin) and abs(value) < 2**63:  # NaN fails this too
            return origin(value)
    elif type(value) is origin:
        return value
    raise ValueError(f"{where} is missing or damaged: got {value!r:.60}")
