"""`transformers`' attention mask, as a rule and each row's real tokens instead of a matrix."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NoReturn, Self

import torch
import transformers
from torch import Tensor
from transformers import masking_utils
from transformers.utils.import_utils import is_tracing

from stepgraph.adapters._ops import check_axes
from stepgraph.adapters._transformers.families import ATTENTION, layer_kinds
from stepgraph.adapters._transformers.packed import Segments

# The library builds a mask from closures, which these tell apart. 5.17 remaps no positions.
_CONJUNCTION = masking_utils.and_masks().__code__
_UNION = masking_utils.or_masks().__code__
_BLOCKS = masking_utils.blockwise_overlay(None).__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, None).__code__
_PACKED = masking_utils.packed_sequence_mask_function(None).__code__
_REMAP = getattr(masking_utils, "remap_positions_for_packed_sequence", None)
_REPOSITIONED = _REMAP and _REMAP(None, None).__code__
_KNOWN = _CONJUNCTION, _UNION, _BLOCKS, _WINDOW, _CHUNKS, _PACKED, _REPOSITIONED
# There, an assistant's sliding cache also hands over keys from before those of its mask.
_GIVES_OLDER_KEYS = transformers.__version__.startswith("5.17.")
_OTHER_MASK = (
    'attn_implementation="stepgraph" takes causal, sliding, chunked and full masks, with padding '
    "or packed sequences. This call needs another, such as a two-sided window or image blocks"
)


class Placeholder:
    """In place of a tensor. A model that does more than hand it on is told what to do instead."""

    refusal: ClassVar[str]  # with a {} for the use

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(self.refusal.format(f".{name}"))

    def __getitem__(self, _: Any) -> Any:
        raise ValueError(self.refusal.format("indexing"))

    @classmethod
    def __torch_function__(cls, function: Any, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(cls.refusal.format(function.__name__))  # operators swallow a TypeError


@dataclass
class Mask(Placeholder):
    """Made once a forward pass, for all layers of one kind. `real` is None with no padding."""

    ndim: ClassVar[int] = 4  # `transformers` then takes it for a finished mask
    refusal: ClassVar[str] = (
        'the model uses {} on its attention mask, which for "stepgraph" is no matrix: it needs '
        "another attn_implementation"
    )

    causal: bool
    window: int | None = None
    chunk: int | None = None
    keys: int | None = None  # how many it was made for, if the result depends on that
    older: int = 0  # how many more the library's cache may put in front, which no query sees
    given: Tensor | None = None  # the caller's `attention_mask`, which covers cached tokens too
    real: Tensor | None = None  # [batch, keys], False for padding
    lengths: Tensor | None = None  # [batch], the real keys
    key_order: Tensor | None = None  # [batch, keys]: where the real keys are, then the others
    query_order: Tensor | None = None  # [batch, queries]: the padding, then the real queries
    segments: Segments | None = None  # packed sequences or chunks, in place of the last three
    expanded: Callable[[Tensor, Tensor], Any] | None = None  # hands keys to a latent PagedCache

    def __getitem__(self, index: Any) -> Any:
        """`[:, :, -n:, :]` only. Gemma 4's shared layers skip the queries that give no logits."""
        whole, last = slice(None), None
        if isinstance(index, tuple) and len(index) == 4 and isinstance(index[2], slice):
            last = index[2].start
        if (
            not isinstance(last, int)
            or last > 0
            or index != (whole, whole, slice(last, None), whole)
        ):
            return super().__getitem__(index)
        order = self.query_order
        if order is not None:  # a permutation's inverse has each query's rank
            order = order.argsort(1)[:, last:].argsort(1)
        return replace(
            self, query_order=order, segments=self.segments and self.segments.last(-last)
        )


class Offset(int):
    """A cache's length, which reaches `make_mask` as it is. Nothing else of the cache does."""

    on_mask: Callable[[int, int, Mask], None]  # takes the rows, their new tokens and the mask

    def __new__(cls, positions: int, on_mask: Callable[[int, int, Mask], None]) -> Self:
        offset = super().__new__(cls, positions)
        offset.on_mask = on_mask
        return offset


@torch.compiler.disable  # type: ignore[untyped-decorator]  # tracing cannot look into closures
def _terms(function: Any) -> dict[str, Any]:
    """What the closures of a mask hold, by their names, with "causal" for its innermost rule."""
    if function is masking_utils.causal_mask_function:
        return {"causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {"causal": False}
    code = getattr(function, "__code__", None)
    if code is None or code not in _KNOWN:
        raise ValueError(_OTHER_MASK)
    held = (cell.cell_contents for cell in function.__closure__)
    terms = dict(zip(code.co_freevars, held, strict=True))
    if code is _UNION:  # only of a rule and blocks, which `make_mask` must find empty
        others = terms["mask_functions"][1:]
        if [getattr(each, "__code__", None) for each in others] != [_BLOCKS]:
            raise ValueError(_OTHER_MASK)
    parts = (
        [terms.pop("mask_function")] if code is _REPOSITIONED else terms.pop("mask_functions", ())
    )
    for part in map(_terms, parts):
        if part.keys() & terms.keys():
            raise ValueError(_OTHER_MASK)
        terms |= part
    return terms


def _rule(function: Any) -> tuple[Mask, dict[str, Any]]:
    if function is masking_utils.causal_mask_function:  # these two trace with no break
        return Mask(causal=True), {}
    if function is masking_utils.bidirectional_mask_function:
        return Mask(causal=False), {}
    terms = _terms(function)
    window, chunk = terms.get("sliding_window"), terms.get("chunk_size")
    if "causal" not in terms or ((window or chunk) and not terms["causal"]) or (window and chunk):
        raise ValueError(_OTHER_MASK)
    return Mask(terms["causal"], window, chunk), terms


def _labels(terms: dict[str, Any], keys: range, device: torch.device) -> list[Tensor]:
    """For `Segments`: each key's packed sequence and chunk, where there are several."""
    labels = [terms["packed_sequence_mask"]] if "packed_sequence_mask" in terms else []
    if "chunk_size" in terms and (labels or keys.stop > terms["chunk_size"]):
        positions = terms.get("position_ids")
        if positions is None:
            positions = torch.arange(keys.start, keys.stop, device=device)
        labels.append((positions - terms["left_padding"][:, None]) // terms["chunk_size"])
    return labels


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: Tensor | int,
    kv_offset: int,
    mask_function: Any,
    attention_mask: Any,
    device: torch.device,
    config: Any = None,
    **_: Any,
) -> Mask:
    """The offsets are the positions of the first query and key in `attention_mask`."""
    if isinstance(attention_mask, Mask):  # with a static cache, `generate` has made it already
        return attention_mask
    mask, terms = _rule(mask_function)
    # Gemma 4 names blocks of image tokens even for text. A lone query has none ahead of it.
    if q_length > 1 and "block_sequence_ids" in terms and (terms["block_sequence_ids"] >= 0).any():
        raise ValueError(_OTHER_MASK)
    mask.keys, mask.given = kv_length if mask.causal else None, attention_mask
    if _GIVES_OLDER_KEYS and kv_offset and config is not None:
        mask.older = kv_offset if ATTENTION.issuperset(layer_kinds(config)) else 0
    first = q_offset - kv_offset
    real = None
    if attention_mask is not None:
        check_axes("batch, tokens", attention_mask=attention_mask)
        real = masking_utils.prepare_padding_mask(attention_mask, kv_length, kv_offset)
        real = real[:, kv_offset : kv_offset + kv_length]
        if not is_tracing(real) and real.all():
            real = None
    if mask.causal and (isinstance(first, Tensor) or first + q_length != kv_length):
        written = torch.arange(kv_length, device=device) < first + q_length  # a static cache
        real = written.expand(batch_size, -1) if real is None else real & written
    if isinstance(q_offset, Offset):
        q_offset.on_mask(batch_size, q_length, mask)
    if terms and (labels := _labels(terms, range(kv_offset, kv_offset + kv_length), device)):
        queries = first + torch.arange(q_length, device=device)
        mask.keys, mask.real, mask.segments = kv_length, real, Segments(labels, real, queries)
        return mask
    if real is None:
        return mask
    mask.keys, mask.real, mask.lengths = kv_length, real, real.sum(1)
    mask.key_order = real.to(torch.uint8).argsort(dim=1, descending=True, stable=True)
    if mask.causal and q_length > 1:
        queries = real[:, first + torch.arange(q_length, device=device)]
        mask.query_order = queries.to(torch.uint8).argsort(dim=1, stable=True)
    return mask
