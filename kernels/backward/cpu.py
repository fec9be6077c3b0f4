"""CPU kernels of pre_post.cu and gradients.cu, in float32 and natural units."""

from typing import Any

import numpy as np

from stepgraph.kernels.attention import softmax
from stepgraph.kernels.attention.block_table import slots_of
from stepgraph.kernels.attention.call import Variant
from stepgraph.kernels.attention.cpu import Tokens, load_row
from stepgraph.kernels.attention.kv_format import PagesAt
from stepgraph.kernels.attention.score import scores_of
from stepgraph.kernels.common.cpu import read_vector
from stepgraph.kernels.common.operands import KINDS
from stepgraph.kernels.prefill.cpu import query_rows, spare_tokens, tiles_of, totals_of
from stepgraph.runtime.arrays.dtypes import FLOAT32, HostArray
from stepgraph.runtime.arrays.strided import numpy_at


def _stats(args: Any, tokens: Tokens) -> HostArray:
    """`lse` and `delta`, each [token, head, 1]. The order in memory is the CPU kernels' own."""
    shape = 2, args.tokens, args.query_heads, 1
    return numpy_at(args.stats, shape, FLOAT32)[:, tokens.start : tokens.start + tokens.size]


def _sums(args: Any, which: int, dim: int) -> HostArray:
    shape = args.page_count, args.page_size, args.kv_heads, dim
    return numpy_at(args.sums[which], shape, FLOAT32)


def _by_key(weights: HostArray, rows: HostArray, kv_heads: int) -> HostArray:
    """Sums [token, head, key] times [token, head, dim] over a KV head's queries."""
    tokens, heads, _ = rows.shape
    shape = tokens, kv_heads, heads // kv_heads
    left, right = (each.reshape(*shape, each.shape[2]) for each in (weights, rows))
    summed: HostArray = np.einsum("thgk,thgd->khd", left, right.astype(FLOAT32), optimize=True)
    return summed


def prepare_backward(variant: Variant, args: Any) -> None:
    heads = args.query_heads
    spare, broken = spare_tokens(args)
    spare.of(args.dq.out, heads, variant.head_dim, variant.dtype)[...] = np.nan if broken else 0
    for tokens, _, _ in query_rows(args):
        out, d_out = (
            tokens.of(rows, heads, variant.value_dim, variant.dtype).astype(FLOAT32)
            for rows in (args.results.out, args.d_out)
        )
        lse, delta = _stats(args, tokens)
        lse[...] = tokens.of(args.results.lse, heads, 1, FLOAT32)
        delta[...] = np.where(out == 0, 0, out * d_out).sum(-1, keepdims=True)


def gradients(variant: Variant, holds_keys: bool, first: bool, second: bool, args: Any) -> None:
    heads = args.query_heads
    for tokens, span, bad in query_rows(args):
        if bad:
            tokens.of(args.dq.out, heads, variant.head_dim, variant.dtype)[...] = np.nan
            continue
        keys, values = load_row(variant, args, tokens.row, span.begin, span.length)
        dk, dv = (np.zeros_like(each.swapaxes(0, 1)) for each in (keys, values))
        for tile in tiles_of(args, tokens.row, span):
            q = tile.tokens.of(args.q, heads, variant.head_dim, variant.dtype)
            d_out = tile.tokens.of(args.d_out, heads, variant.value_dim, variant.dtype)
            lse, delta = _stats(args, tile.tokens)
            blind = ~np.reshape(
                tile.pairs.seen.any(1), (-1, 1, 1)
            )  # such queries may hold anything
            q, d_out = (np.where(blind, 0, each.astype(FLOAT32)) for each in (q, d_out))
            products = softmax.by_head(q, keys[:, tile.keys].swapaxes(1, 2))
            scores, derivative = scores_of(variant.score, args.score, products, tile.pairs)
            seen = tile.pairs.seen[:, None] & (scores != -np.inf)
            p = np.where(seen, np.exp(scores - lse), 0)
            d_p = softmax.by_head(d_out, values[:, tile.keys].swapaxes(1, 2))
            d_products = np.where(seen, args.score.scale * p * (d_p - delta) * derivative, 0)
            if holds_keys:
                dk[tile.keys] += _by_key(d_products, q, args.kv_heads)
                dv[tile.keys] += _by_key(p, d_out, args.kv_heads)
            else:
                dq = tile.tokens.of(args.dq.out, heads, variant.head_dim, variant.dtype)
                dq[...] = softmax.by_head(d_products, keys[:, tile.keys])
        slots = slots_of(args.plan, tokens.row, span.begin, span.length, args.page_size)
        for which, (wanted, sums) in enumerate(((first, dk), (second, dv))):
            if holds_keys and wanted:
                np.add.at(_sums(args, which, sums.shape[2]), slots, sums)


def conclude_backward(variant: Variant, args: Any) -> None:
    heads = args.query_heads
    slots = np.divmod(np.arange(args.page_count * args.page_size), max(args.page_size, 1))
    for which, dim in enumerate((variant.head_dim, variant.value_dim)):
        sums = _sums(args, which, dim)
        d_pages = PagesAt(args.d_pages[which], sums.shape, variant.dtype, args.k_scale)
        d_pages.store(slots, sums[slots])
    if (target := args.d_sinks).data:
        totals = totals_of(args)
        lse, delta = _stats(args, Tokens(0, 0, totals.tokens))[..., 0]
        shares = np.exp(read_vector(args.results.sinks, heads, FLOAT32) - lse)
        total = -np.where(delta == 0, 0, shares * delta).sum(0)
        d_sinks = numpy_at(target.data, (heads,), KINDS[target.kind], (target.stride,))
        d_sinks[...] = np.nan if totals.broken else total
