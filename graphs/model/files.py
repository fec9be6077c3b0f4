"""Finds a model's folder and reads its tensors. Only JSON, Jinja and safetensors are opened."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stepgraph.graphs.model.config import reading
from stepgraph.runtime.dtypes import HostArray

_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
SETTINGS = ("*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja")
WEIGHTS = (_WHOLE, _INDEX, "model-*.safetensors")
_FLOATS = "BF16", "F16", "F32"


def extra(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"{error}: pip install 'stepgraph[generate]'") from None


def find_folder(model: str | os.PathLike[str], patterns: tuple[str, ...]) -> Path:
    """`model` if that is a folder, else Hugging Face's cache of it, with `patterns` downloaded."""
    path = Path(model).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"model must be a folder or a Hugging Face name, but {model} is a file")
    if not isinstance(model, str) or model.startswith((".", "/", "~")):
        raise FileNotFoundError(f"there is no folder {model}")
    download = extra("huggingface_hub").snapshot_download
    try:
        return Path(download(model, allow_patterns=list(patterns)))
    except Exception as error:  # its HTTP library's errors have no common base
        reason = " ".join(str(error).split())
        raise OSError(f"{model} is not a folder, and could not be downloaded: {reason}") from None


class Checkpoint:
    """The tensors of one file, or of the shards that an index lists."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._safetensors = folder, extra("safetensors")
        if (folder / _WHOLE).exists():
            with self._opened(folder / _WHOLE) as file:
                self._files = dict.fromkeys(file.keys(), _WHOLE)
        elif (folder / _INDEX).exists():
            with reading(folder / _INDEX) as index:
                self._files = _checked_map(index.get("weight_map"))
        else:
            raise FileNotFoundError(
                f"{folder} has neither {_WHOLE} nor {_INDEX}. Weights in other formats are not read"
            )

    def __contains__(self, name: str) -> bool:
        return name in self._files

    @contextmanager
    def _opened(self, path: Path) -> Iterator[Any]:
        try:
            with self._safetensors.safe_open(path, framework="numpy") as file:
                yield file
        except self._safetensors.SafetensorError as error:
            raise ValueError(f"{path} is damaged or incomplete: {error}") from None

    def read(self, name: str, shape: tuple[int, ...]) -> HostArray:
        if name not in self._files:
            raise ValueError(f"{self._folder} has no tensor {name}, which its config.json implies")
        with self._opened(self._folder / self._files[name]) as file:
            header = file.get_slice(name)
            if (dtype := header.get_dtype()) not in _FLOATS:
                raise ValueError(f"{name} is {dtype}, but only {', '.join(_FLOATS)} are supported")
            if (found := tuple(header.get_shape())) != shape:
                raise ValueError(f"{name} has shape {found}, but config.json implies {shape}")
            tensor: HostArray = file.get_tensor(name)
        return tensor


def _checked_map(files: Any) -> dict[str, str]:
    if not isinstance(files, dict):
        raise ValueError("weight_map must be an object")
    for file in files.values():
        if not isinstance(file, str) or Path(file).name != file:
            raise ValueError(f"weight_map must name files of the same folder, got {file!r:.60}")
    return files
