"""A model's folder and its tensors. Only JSON, Jinja and safetensors are opened."""

import glob
import hashlib
import importlib
import json
import logging
import math
import os
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stepgraph.runtime.arrays.dtypes import FLOAT8, UINT8, HostArray
from stepgraph.runtime.files import MAX_BULK_BYTES, naming, read_limited, read_object

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TEMPLATES = "additional_chat_templates/*.jinja"
TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer.[0-9]*.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.jinja", _TEMPLATES),
)
_SETTINGS = "config.json", "generation_config.json", *TOKENIZER_FILES
_FLOATS = "BF16", "F16", "F32"
_FP8 = "F8_E4M3"
_SMALL = _FP8, "I32", "U8"  # the types that hold small weights


class Stored(NamedTuple):
    """What a tensor must be. One number may have any number of axes."""

    shape: tuple[int, ...]
    types: tuple[str, ...] = _FLOATS


def files_like(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """With any links to nothing, which a glob would pass over."""
    paths = *folder.iterdir(), *folder.glob(_TEMPLATES)
    return sorted(path for path in paths if any(map(path.match, patterns)))


def extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}: pip install 'stepgraph[generate]'") from None


def import_transformers() -> Any:
    """Without its notice that PyTorch is missing, which is no fault here."""

    def wanted(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    (logger := logging.getLogger("transformers")).addFilter(wanted)
    try:
        library = extra("transformers")
    finally:
        logger.removeFilter(wanted)
    if int(library.__version__.split(".")[0]) < 5:
        raise ImportError(
            f"transformers {library.__version__} is too old: pip install 'stepgraph[generate]'"
        )
    return library


def _download(name: str, patterns: Iterable[str], revision: str | None = None) -> Path:
    download = extra("huggingface_hub").snapshot_download
    try:
        return Path(download(name, allow_patterns=list(patterns), revision=revision))
    except Exception as error:  # its HTTP library's errors have no common base
        reason = " ".join(str(error).split())
        raise OSError(f"{name} is not a folder, and could not be downloaded: {reason}") from None


class Source:
    """A folder, or one revision of a Hugging Face name, whose weights are fetched last."""

    def __init__(self, model: str | os.PathLike[str], revision: str | None) -> None:
        if revision is not None and not (isinstance(revision, str) and revision):
            raise ValueError(f"revision must be a branch, a tag or a commit, got {revision!r:.60}")
        self.folder, self._name = Path(os.path.expanduser(model)), None
        if self.folder.is_dir():
            if revision is not None:
                raise ValueError(f"revision is for a Hugging Face name, but {model} is a folder")
            return
        if self.folder.exists():
            raise ValueError(
                f"model must be a folder or a Hugging Face name, but {model} is a file"
            )
        if not isinstance(model, str) or model.startswith((".", "/", "~")):
            raise FileNotFoundError(f"there is no folder {model}")
        self.folder, self._name = _download(model, _SETTINGS, revision), model

    def checkpoint(self) -> "Checkpoint":
        folder = self.folder
        if self._name is not None:
            commit = folder.name  # the cache names each snapshot for its commit
            folder = _download(self._name, (_WHOLE, _INDEX), commit)
            if (folder / _INDEX).exists() and not (folder / _WHOLE).exists():
                shards = set(_read_index(folder / _INDEX).values())
                folder = _download(self._name, map(glob.escape, shards), commit)
        return Checkpoint(folder)


def full_name(stored: str) -> str:
    """A base model's tensors are saved without the prefix that they have under a head."""
    bare = stored.removeprefix("model.")
    return bare if bare.startswith("lm_head.") else f"model.{bare}"


def is_derived(name: str) -> bool:
    """Older files store RoPE's frequencies, which follow from the settings."""
    return "inv_freq" in name


class Checkpoint:
    """The tensors of one file, or of the shards that an index lists.

    It reads every header at once, so that a bad last shard does not show only after minutes.
    """

    def __init__(self, folder: Path) -> None:
        self._folder, self._safetensors = folder, extra("safetensors")
        if os.path.lexists(folder / _WHOLE):
            with self._opened(_WHOLE) as file:
                self._files = dict.fromkeys(file.keys(), _WHOLE)
        elif os.path.lexists(folder / _INDEX):
            self._files = _read_index(folder / _INDEX)
        else:
            raise FileNotFoundError(
                f"{folder} has neither {_WHOLE} nor {_INDEX}. Weights in other formats are not read"
            )
        self._stored = {full_name(name): name for name in self._files}
        self._stored |= {name: name for name in self._stored if name in self._files}
        self._headers: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._starts: dict[str, int] = {}
        for shard in dict.fromkeys(self._files.values()):
            with self._opened(shard) as file:
                for name in (name for name, holder in self._files.items() if holder == shard):
                    header = file.get_slice(name)
                    self._headers[name] = header.get_dtype(), tuple(header.get_shape())

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    @contextmanager
    def _opened(self, shard: str) -> Iterator[Any]:
        path = self._folder / shard
        path.open("rb").close()  # safetensors' own errors give neither the file nor the cause
        try:
            with self._safetensors.safe_open(path, framework="numpy") as file:
                yield file
        except self._safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete: {error}") from None

    def check(self, tensors: Mapping[str, Stored], harmless: Container[str]) -> None:
        """That it has these tensors, and no other that a layer would need."""
        for name, (shape, types) in tensors.items():
            if name not in self:
                raise ValueError(f"{self._folder} has no tensor {name}, which config.json implies")
            dtype, found = self._headers[self._stored[name]]
            with naming(self._folder / self._files[self._stored[name]]):
                if dtype not in types:
                    raise ValueError(f"{name} is {dtype}, but must be one of {', '.join(types)}")
                if found != shape and {*found, *shape} != {1}:
                    raise ValueError(f"{name} has shape {found}, but config.json implies {shape}")
        for name in self._stored:
            known = name in tensors or name in harmless or is_derived(name)
            if name.startswith("model.layers.") and not known:
                raise ValueError(
                    f"{self._folder} has a tensor {name!r:.80}, for which config.json has no place"
                )

    def read(self, name: str) -> HostArray:
        name = self._stored[name]
        dtype, shape = self._headers[name]
        if dtype == _FP8:
            tensor = self._bytes(name, math.prod(shape)).reshape(shape).view(FLOAT8)
            finite = (tensor.view(UINT8) & 127).max(initial=0) < 127
        else:
            with self._opened(self._files[name]) as file:
                tensor = file.get_tensor(name)
            finite = dtype not in _FLOATS or is_finite(tensor)
        if not finite:
            raise ValueError(f"{self._folder / self._files[name]}: {name} holds NaN or infinity")
        return tensor

    def _bytes(self, name: str, count: int) -> HostArray:
        """A tensor's first. safetensors has checked the header, but gives NumPy no FP8."""
        path = self._folder / self._files[name]
        if name not in self._starts:
            with path.open("rb") as file:
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
                own = (key for key in header if self._files.get(key) == self._files[name])
                self._starts |= {key: file.tell() + header[key]["data_offsets"][0] for key in own}
        return np.fromfile(path, UINT8, count, offset=self._starts[name])

    def fingerprint(self) -> str:
        """Of the folder's settings and each tensor's first row, which fine-tuning changes.

        Stored replies hold it, so a later release must give the same.
        """
        digest = hashlib.sha256()
        for path in files_like(self._folder, _SETTINGS):
            digest.update(read_limited(path, MAX_BULK_BYTES))
        for _, name in sorted(self._stored.items()):
            dtype, shape = self._headers[name]
            if dtype in _FLOATS and shape and all(shape):
                with self._opened(self._files[name]) as file:
                    tensor = file.get_slice(name)
                    digest.update((tensor[:1] if shape[1:] else tensor[:]).tobytes())
            elif dtype in _SMALL and shape[1:] and full_name(name).startswith("model.layers."):
                digest.update(self._bytes(name, math.prod(shape[1:])).tobytes())
        return digest.hexdigest()


def is_finite(tensor: HostArray) -> bool:
    """By its bits, which for 16-bit types is many times quicker than `np.isfinite`."""
    return all(
        tensor.view(bits).max() < np.array(infinity, tensor.dtype).view(bits)
        for infinity, bits in ((np.inf, f"i{tensor.itemsize}"), (-np.inf, f"u{tensor.itemsize}"))
    )


def _read_index(path: Path) -> dict[str, str]:
    files = read_object(path).get("weight_map")
    with naming(path):
        if not isinstance(files, dict):
            raise ValueError("weight_map must be an object")
        for file in files.values():
            if not isinstance(file, str) or Path(file).name != file or not file.isprintable():
                raise ValueError(f"weight_map must name files of the same folder, got {file!r:.60}")
    return files
