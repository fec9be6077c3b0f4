"""The KV cache's memory. Layers with the same sliding window share their page ids."""

from dataclasses import dataclass

from stepgraph.engine.layers.limits import MAX_CHUNK_TOKENS, MAX_STEPS
from stepgraph.engine.loading.architecture import Architecture
from stepgraph.runtime.arrays.array import Array, empty
from stepgraph.runtime.arrays.dtypes import DType
from stepgraph.runtime.cuda.device import Device
from stepgraph.runtime.cuda.memory import ceil_div

PAGE_SIZE = 16

Window = int | None


def window_pages(window: int) -> int:
    """The most pages that one query sees."""
    return ceil_div(window, PAGE_SIZE) + 1


@dataclass(frozen=True)
class KvCache:
    layers: tuple[Array, ...]  # each [2, pages, PAGE_SIZE, kv_heads, head_dim]
    pages: dict[Window, int]

    @property
    def dtype(self) -> DType:
        return self.layers[0].dtype

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.layers)


def allocate_kv_cache(
    model: Architecture, pages: int, max_batch: int, dtype: DType, device: Device
) -> KvCache:
    """Layers with a window get no more of `pages` than `max_batch` rows can hold at once."""
    counts: dict[Window, int] = dict.fromkeys(model.windows, pages)
    for window in filter(None, model.windows):
        held = max_batch * window_pages(window + MAX_STEPS) + MAX_CHUNK_TOKENS // PAGE_SIZE
        counts[window] = min(pages, held)
    page = PAGE_SIZE, model.kv_heads, model.head_dim
    try:
        groups = {
            window: iter(empty((model.windows.count(window), 2, count, *page), dtype, device))
            for window, count in counts.items()
        }
    except MemoryError as error:
        raise MemoryError(
            f"{error} for a cache of {pages * PAGE_SIZE:,} tokens: lower max_length or max_batch, "
            "or set cache_tokens"
        ) from None
    return KvCache(tuple(next(groups[window]) for window in model.windows), counts)
