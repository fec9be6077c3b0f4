"""FlashInfer's functions that store tokens in the KV cache. None reads from the GPU."""

import torch
from torch import Tensor

from stepgraph.adapters import _ops
from stepgraph.adapters._flashinfer.arguments import Cache, cache_pages, is_head_major
from stepgraph.adapters._flashinfer.page_lists import as_index, check_vector, count_rows
from stepgraph.adapters._numbers import number


def get_seq_lens(kv_indptr: Tensor, kv_last_page_len: Tensor, page_size: int) -> Tensor:
    """Each row's tokens."""
    check_vector(kv_last_page_len, "kv_last_page_len", count_rows(kv_indptr, "kv_indptr"))
    return (kv_indptr.diff() - 1).clamp_(min=0) * page_size + kv_last_page_len


def _as_result(values: Tensor, given: Tensor | None) -> Tensor:
    return values.int() if given is None else given.copy_(values)


def get_batch_indices_positions(
    append_indptr: Tensor,
    seq_lens: Tensor,
    nnz: int,
    batch_indices: Tensor | None = None,
    positions: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The row and the position of each of `nnz` new tokens, which are the last of their rows.

    A token that `append_indptr` leaves out is padding, and gets the row -1 and the position 0.
    """
    batch, nnz = count_rows(append_indptr, "append_indptr"), number(nnz, "nnz")
    device = append_indptr.device
    check_vector(seq_lens, "seq_lens", batch)
    if nnz < 0:
        raise ValueError(f"nnz must be at least 0, got {nnz}")
    for name, given in ("batch_indices", batch_indices), ("positions", positions):
        found = None if given is None else (tuple(given.shape), given.dtype, given.device)
        if found not in (None, ((nnz,), torch.int32, device)):
            raise ValueError(f"{name} must be {nnz} int32 entries on {device}, got {found}")
    tokens, starts = torch.arange(nnz, device=device), as_index(append_indptr).contiguous()
    ends = torch.searchsorted(starts, tokens, right=True)  # the row, plus 1
    shifts = torch.nn.functional.pad(as_index(seq_lens) - starts[1:], (1, 1))
    padding = (ends == 0) | (ends > batch)
    return (
        _as_result((ends - 1).masked_fill_(padding, -1), batch_indices),
        _as_result((tokens + shifts[ends]).masked_fill_(padding, 0), positions),
    )


def _slots(rows: Tensor, positions: Tensor, indices: Tensor, indptr: Tensor, size: int) -> Tensor:
    """Negative for a token that has no row, or no page in its row."""
    batch, count = indptr.shape[0] - 1, indices.shape[0]
    if not (batch and count):
        return torch.full_like(positions, -1)
    known = rows.clamp(0, batch - 1)
    entries = indptr[known] + positions // size
    listed = entries.clamp(0, count - 1)
    good = (known == rows) & (listed == entries) & (positions >= 0) & (entries < indptr[1:][known])
    slots = torch.add(positions % size, indices[listed].long(), alpha=size)
    return torch.where(good, slots, -1)


def append_paged_kv_cache(
    append_key: Tensor,
    append_value: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    paged_kv_cache: Cache,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
    kv_layout: str = "NHD",
) -> None:
    """Stores each token at a position of its row. One whose row is negative is padding.

    Any other token with no place in its row's pages raises on the CPU, and is skipped on a GPU.
    """
    tokens = {"append_key": append_key, "append_value": append_value}
    cache = cache_pages(paged_kv_cache, is_head_major(kv_layout))
    _append(tokens, cache, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)


def append_paged_mla_kv_cache(
    append_ckv: Tensor,
    append_kpe: Tensor,
    batch_indices: Tensor,
    positions: Tensor,
    ckv_cache: Tensor,
    kpe_cache: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    """The same for the latent and the rotary columns, which have no axis of heads."""
    _ops.check_axes("tokens, dim", append_ckv=append_ckv, append_kpe=append_kpe)
    _ops.check_axes("pages, page_size, dim", ckv_cache=ckv_cache, kpe_cache=kpe_cache)
    tokens = {"append_ckv": append_ckv[:, None], "append_kpe": append_kpe[:, None]}
    cache = ckv_cache[:, :, None], kpe_cache[:, :, None]
    _append(tokens, cache, batch_indices, positions, kv_indices, kv_indptr, kv_last_page_len)


def _append(
    tokens: dict[str, Tensor],
    cache: tuple[Tensor, Tensor],
    batch_indices: Tensor,
    positions: Tensor,
    kv_indices: Tensor,
    kv_indptr: Tensor,
    kv_last_page_len: Tensor,
) -> None:
    (k_pages, v_pages), (append_key, append_value) = cache, tokens.values()
    check_vector(kv_last_page_len, "kv_last_page_len", count_rows(kv_indptr, "kv_indptr"))
    check_vector(kv_indices, "kv_indices")
    check_vector(batch_indices, "batch_indices")
    check_vector(positions, "positions", count := batch_indices.shape[0])
    for (name, given), pages in zip(tokens.items(), cache, strict=True):
        if given.shape != (shape := (count, *pages.shape[2:])) or given.dtype != pages.dtype:
            raise ValueError(
                f"{name} must be {pages.dtype} of shape {shape}, to match batch_indices and "
                f"the cache, got {given.dtype} of shape {tuple(given.shape)}"
            )
    lists = {"batch_indices": batch_indices, "positions": positions}
    lists |= {"kv_indices": kv_indices, "kv_indptr": kv_indptr}
    for name, given in (tokens | lists).items():
        if given.device != k_pages.device:
            raise ValueError(f"{name} must be on {k_pages.device}, got {given.device}")
    rows, positions, indices, indptr = map(as_index, lists.values())
    slots = _slots(rows, positions, indices, indptr, k_pages.shape[1])
    if _ops.is_on_host(slots):
        for token in ((slots < 0) & (rows >= 0)).nonzero()[:1, 0].tolist():
            raise ValueError(
                f"batch_indices and positions put token {token} at position {positions[token]} of "
                f"row {rows[token]}, for which kv_indptr and kv_indices list no page"
            )
    if k_pages.dtype.itemsize == 1:  # `append` takes 16 bits, which hold FP8 exactly
        append_key, append_value = append_key.bfloat16(), append_value.bfloat16()
    _ops.APPEND(k_pages, v_pages, append_key, append_value, slots, None, None, None)
