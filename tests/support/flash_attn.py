"""FlashAttention's inputs and masks, and its version 3 where installed. It needs PyTorch."""

import importlib.util
import itertools
import math

import pytest

from stepgraph.adapters import flash_attn

from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    assert_close,
    assert_logs_close,
    attend,
    integers,
    random,
    torch,
)

MASKS = pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {"causal": False}),
        ({"causal": True, "softmax_scale": 0.05}, {"scale": 0.05}),
        ({"causal": True, "window_size": (7, 7)}, {"window": 8}),
        ({"window_size": (0, 0)}, {"window": 1}),
        ({"window_size": (9, -1)}, {"causal": False, "window": 10}),
    ],
    ids=["full", "causal", "window", "self", "left"],
)
# Tests that need it are defined only where it is, since --require-gpu would fail a skip.
REAL = next(filter(importlib.util.find_spec, ("flash_attn_interface", "fa3_fwd_interface")), "")


def qkv(device, queries, keys, dim=DIM):
    """`queries` and `keys` are the axes before the heads."""
    return random(device, *queries, HEADS, dim), *random(device, 2, *keys, KV_HEADS, dim)


def starts(device, counts):
    return integers(device, [0, *itertools.accumulate(counts)])


def attend_window(q, k, v, left, right, slopes=None):
    """One row under a window of two sides, by PyTorch's own attention with the whole mask."""
    ahead = torch.arange(len(k)) - torch.arange(len(k) - len(q), len(k))[:, None]
    seen = (ahead <= right) & (-ahead <= (math.inf if left < 0 else left))
    q, k, v = (x.cpu().double().transpose(0, 1) for x in (q, k, v))
    k, v = (x.repeat_interleave(len(q) // len(x), 0) for x in (k, v))
    bias = (
        0 * ahead.double()
        if slopes is None
        else -slopes.cpu().double()[:, None, None] * ahead.abs()
    )
    bias = bias.masked_fill(~seen, -math.inf)
    out = torch.nn.functional.scaled_dot_product_attention(q, k, v, bias)
    scores = q @ k.mT * q.shape[-1] ** -0.5 + bias
    return out.transpose(0, 1), scores.logsumexp(2).T


def attend_ragged(queries, keys, values, reference=attend, **options):
    """`(out, lse)` of rows laid end to end, with `lse` as [heads, tokens]."""
    results = [reference(*row, **options) for row in zip(queries, keys, values, strict=True)]
    out, lse = (torch.cat(each) for each in zip(*results, strict=True))
    return out, lse.T.detach()


def assert_results(found, expected):
    assert_close(found[0], expected[0])
    assert_logs_close(found[1], expected[1])


def rotate(x, angles, interleaved):
    """As a product of complex numbers. `angles` is [tokens, pairs]."""
    pairs = torch.arange(angles.shape[1])
    real, imaginary = (2 * pairs, 2 * pairs + 1) if interleaved else (pairs, pairs + len(pairs))
    result = x.cpu().double()
    turn = torch.polar(torch.ones_like(angles), angles)[:, None]
    turned = torch.complex(result[..., real], result[..., imaginary]) * turn
    result[..., real], result[..., imaginary] = turned.real, turned.imag
    return result.to(x)


def assert_agree(call, adapter=flash_attn):
    ours = call(adapter)
    try:
        theirs = call(importlib.import_module(REAL))
    except RuntimeError as error:  # fa3-fwd has no windows and no pages; vLLM's fork has both
        if "build does not support" not in str(error):
            raise
        pytest.xfail(str(error))
    assert_results(ours, (theirs[0], theirs[1].cpu()))
