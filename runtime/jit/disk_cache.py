"""The disk cache of compiled kernels. Any number of processes may share it, and it is disposable.

An entry appears by atomic rename and starts with its own checksum, so a damaged one is a miss.
"""

import contextlib
import hashlib
import os
import re
import uuid
from pathlib import Path

from stepgraph.runtime.files import read_limited

SUFFIX = ".kernel"
_ENTRY_NAME = re.compile(r"\w*-\w+-[0-9a-f]{32}")  # kernel, architecture and digest
_CHECKSUM_BYTES = 32


def cache_folder() -> Path:
    if chosen := os.environ.get("STEPGRAPH_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "stepgraph")


def _checksum(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(key: str) -> bytes | None:
    try:
        stored = read_limited(cache_folder() / (key + SUFFIX))
    except (OSError, ValueError):
        return None
    payload = stored[_CHECKSUM_BYTES:]
    return payload if stored[:_CHECKSUM_BYTES] == _checksum(key, payload) else None


def write(key: str, payload: bytes) -> None:
    """Stores an entry if the folder allows it. Without one, the next process compiles again."""
    folder = cache_folder()
    partial = folder / f"{uuid.uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(_checksum(key, payload) + payload)
        partial.replace(folder / (key + SUFFIX))
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()


def entries() -> list[Path]:
    """The folder is the user's choice and may hold other files, which are left out."""
    paths = cache_folder().glob("*" + SUFFIX)
    return sorted(path for path in paths if _ENTRY_NAME.fullmatch(path.stem) and path.is_file())


def clear() -> int:
    """Removes the entries, and what killed writers left. Returns how many entries there were."""
    found = entries()
    for path in (*found, *cache_folder().glob("[0-9a-f]" * 32 + ".partial")):
        path.unlink(missing_ok=True)
    return len(found)
