"""Reads the attention's shape from a Hugging Face `config.json`."""

from pathlib import Path
from typing import Any

from stepgraph.graphs.model.config import attention_fields, reading


def read_config(path: Path) -> dict[str, Any]:
    """Fields of a `Shape`, from the file or from the folder that holds it."""
    with reading(path / "config.json" if path.is_dir() else path) as config:
        return attention_fields(config)
