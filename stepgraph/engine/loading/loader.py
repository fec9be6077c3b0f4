"""The steps of `Model.load`. A command checks its input between the settings and the weights."""

import functools
import os
from typing import Any

from stepgraph.engine.layers.kv_cache import PAGE_SIZE, KvCache, allocate_kv_cache
from stepgraph.engine.loading.architecture import check_quantizable, read_model
from stepgraph.engine.loading.files import Checkpoint, Source
from stepgraph.engine.loading.reading import load_weights
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.engine.options import plain
from stepgraph.engine.prompts import Encoder
from stepgraph.engine.text.tokenizer import Text
from stepgraph.kernels.attention.kv_format import get_kv_dtype
from stepgraph.runtime.arrays.dtypes import BFLOAT16, FLOAT32, get_dtype
from stepgraph.runtime.cuda.device import get_device
from stepgraph.runtime.cuda.memory import ceil_div
from stepgraph.runtime.scalars import checked_integer

_DEFAULT_MAX_LENGTH = 8192


class Loader:
    """Reads the settings and the tokenizer, so a model is refused before its weights download."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        device: object,
        dtype: Any,
        max_length: int | None,
        revision: str | None,
        kv_dtype: Any = None,
        quantize: str | None = None,
    ) -> None:
        if quantize is not None and not (isinstance(quantize, str) and quantize == "fp8"):
            raise ValueError(f"quantize must be 'fp8' or None, got {quantize!r:.60}")
        self.quantize = quantize
        self.device = get_device(device)
        default = BFLOAT16 if self.device.is_gpu else FLOAT32
        self.dtype = get_dtype(default if dtype is None else dtype, among=(BFLOAT16, FLOAT32))
        self.kv_dtype = get_kv_dtype(kv_dtype, self.dtype, plain=True)
        self._source = Source(model, revision)
        config, self._architecture = read_model(self._source.folder / "config.json")
        if quantize:
            if self._architecture.scheme is not None:
                raise ValueError(
                    f"quantize is for unquantised weights, but {model} has a quantization_config"
                )
            check_quantizable(self._architecture)
        config.name_or_path = model  # AutoTokenizer knows some models' tokenizers by their name
        positions = self._architecture.max_positions
        if max_length is None:
            max_length = min(positions, _DEFAULT_MAX_LENGTH)
        max_length = checked_integer(plain(max_length), "max_length", 2, positions)
        text = Text(self._source.folder, config)
        self.encoder = Encoder(text, self._architecture.vocab_size, max_length)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        return self._source.checkpoint()

    def kv_cache(self, max_batch: int, cache_tokens: int | None) -> KvCache:
        pages = max_batch * ceil_div(self.encoder.max_length, PAGE_SIZE)
        if cache_tokens is not None:
            pages = min(pages, ceil_div(cache_tokens, PAGE_SIZE))
        return allocate_kv_cache(self._architecture, pages, max_batch, self.kv_dtype, self.device)

    def weights(self, *, progress: bool) -> ModelWeights:
        return load_weights(
            self._architecture,
            self.checkpoint,
            self.dtype,
            self.device,
            quantize=bool(self.quantize),
            progress=progress,
        )
