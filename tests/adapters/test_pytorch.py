"""The PyTorch operators: their registration, gradients, compilation and capture."""

import pytest

pytest.importorskip("torch")

import stepgraph as sg
from stepgraph.adapters import flash_attn, vllm
from stepgraph.adapters import pytorch as ops

from support.bad_input import raises_naming
from support.latent import attend_latent, gathered, records, top_slots
from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    Pages,
    assert_close,
    assert_gradients_close,
    assert_logs_close,
    attend,
    attend_rows,
    captured,
    integers,
    random,
    seeded,  # noqa: F401
    slopes,
    torch,
)

LENGTHS, STARTS = [5, 40], [0, 5, 24]


class Inputs:
    def __init__(self, device):
        self.pages = pages = Pages(device, 2)
        self.cache = pages.k, pages.v
        self.step = pages.table, integers(device, LENGTHS)
        self.starts = integers(device, STARTS)
        self.q, self.prompt = random(device, 2, HEADS, DIM), random(device, 24, HEADS, DIM)
        self.k, self.v = (random(device, 24, KV_HEADS, DIM) for _ in "kv")
        self.sinks = random(device, HEADS, dtype=torch.float32)
        self.slots = torch.arange(24, device=device)
        self.top = top_slots(pages.k, 2, 40)

    def learning(self):
        for each in self.prompt, self.k, self.v, self.sinks, *self.cache:
            each.requires_grad_()
        return self


def classic_decode(x):
    keys = x.pages.k.unflatten(3, (-1, 8)).permute(0, 2, 3, 1, 4).contiguous()
    cache = keys, x.pages.v.permute(0, 2, 3, 1).contiguous()
    out = torch.empty_like(x.q)
    vllm.paged_attention_v1(out, x.q, *cache, KV_HEADS, 0.1, *x.step, 16, 64, None, "auto", 1, 1)
    return out


def unpaged_decode(x, **keywords):
    return flash_attn.flash_attn_with_kvcache(x.q[:, None], *x.cache, cache_seqlens=9, **keywords)


def merged(x):
    results = [ops.decode(q, *x.cache, *x.step, return_lse=True) for q in (x.q, -x.q)]
    return ops.merge_states(*zip(*results, strict=True))[0]


CALLS = {
    "decode": lambda x: ops.decode(x.q, *x.cache, *x.step, window=9, sinks=x.sinks),
    "decode_append": lambda x: ops.decode(x.q, *x.cache, *x.step, new_k=x.k[:2], new_v=x.v[:2]),
    "decode_into": classic_decode,
    "prefill": lambda x: ops.prefill(x.prompt, *x.cache, *x.step, x.starts, sinks=x.sinks),
    "prefill_append": lambda x: ops.prefill(
        x.prompt, *x.cache, *x.step, x.starts, new_k=x.k, new_v=x.v
    ),
    "dense_attention": lambda x: ops.dense_attention(x.prompt[None], x.k[None], x.v[None]),
    "append": lambda x: ops.append(*x.cache, x.k, x.v, x.slots),
    "merge_states": merged,
    "sparse_attention": lambda x: ops.sparse_attention(x.q, *x.cache, x.top, sinks=x.sinks),
    "kv_cache": unpaged_decode,
    "kv_cache_append": lambda x: unpaged_decode(x, k=x.k[:2, None], v=x.v[:2, None]),
}
DIFFERENTIABLE = "prefill", "dense_attention"


class Spy(torch.utils._python_dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        self.calls[operator] = arguments
        return operator(*arguments, **keywords or {})


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CALLS, *(f"{each}_backward" for each in DIFFERENTIABLE)])
def test_opcheck(device, name):
    inputs, forward = Inputs(device), name.removesuffix("_backward")
    with Spy() as spy:
        out = CALLS[forward](inputs.learning() if forward in DIFFERENTIABLE else inputs)
        if forward != name:
            out.sum().backward()
    operator = getattr(torch.ops.stepgraph, name).default
    arguments = spy.calls[operator]
    if forward != name:
        arguments = [x.detach() if torch.is_tensor(x) else x for x in arguments]
    assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def latent_calls(q, pages, table, lengths, new, slots, **options):
    """Each operator that takes pages, with no values of their own. `new` has one token a row."""
    step, starts = (table, lengths), torch.arange(len(q) + 1, device=q.device)
    ops.append(pages, None, new, None, slots[:, 0], kv_dtype=options.get("kv_dtype"))
    return [
        ops.decode(q, pages, None, *step, new_k=new, **options),
        ops.decode(q, pages, None, *step, share_prefixes=True, **options),
        ops.prefill(q, pages, None, *step, starts, new_k=-new, **options),
        ops.sparse_attention(q, pages, None, slots, **options),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"value_dim": 512}, {"kv_dtype": "fp8_ds_mla"}], ids=str)
def test_latent_heads_compiled_whole(options):
    cache, q, new = (random("cpu", *x, 576) for x in [(4, 16, 1), (2, 16), (2, 1)])
    pages = cache.clone() if "value_dim" in options else records(cache)[0]
    step = integers("cpu", [[0, 1], [0, 2]]), integers("cpu", [20, 32])
    slots = integers("cpu", [[48, 3, 19], [49, -1, 47]])
    compiled = torch.compile(latent_calls, fullgraph=True, backend=backend("cpu"))
    found = compiled(q, pages, *step, new, slots, **options)

    def expected(stored, lists):
        cache.flatten(0, 1)[[48, 49, 19, 47]] = torch.cat([new, stored])
        real = cache if "value_dim" in options else records(cache)[1]
        return attend_latent(q[:, None], gathered(real, lists))[0][:, 0]

    rows = torch.tensor([[*range(20), *[-1] * 12], [*range(16), *range(32, 48)]])
    wanted = [*[expected(new, rows)] * 2, expected(-new, rows), expected(-new, slots)]
    for ours, theirs in zip(found, wanted, strict=True):
        assert_close(ours, theirs)


def test_latent_keys_also_get_the_gradient_of_the_values():
    q, k = (random("cpu", 2, 9, heads, DIM).requires_grad_() for heads in (HEADS, 1))
    out, (expected, _) = (
        ops.dense_attention(q, k, None, value_dim=64),
        attend_rows(q, k, k[..., :64]),
    )
    assert_close(out, expected)
    assert_gradients_close(out, expected, (q, k))


def test_decode_is_the_function_of_that_name(device):
    x = Inputs(device)
    cache = [each.to(torch.float8_e4m3fn).view(torch.uint8) for each in x.cache]
    options = {"window": 20, "scale": 0.05, "sinks": x.sinks, "k_scale": 0.5, "v_scale": 2}
    options |= {"kv_dtype": torch.float8_e4m3fn, "partition_tokens": 16, "return_lse": True}
    options["query_counts"] = integers(device, [0, 1])
    ours, plain = (each.decode(x.q, *cache, *x.step, **options) for each in (ops, sg))
    assert all(map(torch.equal, ours, plain))
    with raises_naming("k_scale"):
        ops.decode(x.q, *cache, *x.step, **options | {"k_scale": -1.0})
    with raises_naming("new_v"):
        ops.decode(x.q, *x.cache, *x.step, new_k=x.k[:2])


def test_fp8_scales_reach_append_and_prefill():
    x, scales = Inputs("cpu"), {"k_scale": 0.25, "v_scale": torch.tensor(0.5)}
    cache = [torch.zeros_like(each, dtype=torch.float8_e4m3fn) for each in x.cache]
    ops.append(*cache, x.k[:20], x.v[:20], x.slots[:20], **scales)
    step = integers("cpu", [[0, 1]]), integers("cpu", [24]), integers("cpu", [0, 4])
    out = ops.prefill(x.prompt[:4], *cache, *step, new_k=x.k[20:], new_v=x.v[20:], **scales)
    pairs = zip((x.k, x.v), (0.25, 0.5), strict=True)
    stored = ((new / scale).to(torch.float8_e4m3fn).float() * scale for new, scale in pairs)
    assert_close(out, attend(x.prompt[:4], *stored)[0])


def test_prefill_gradients(device):
    x = Inputs(device).learning()
    options = {"sinks": x.sinks, "window": 30, "scale": 0.05}
    out, lse = ops.prefill(x.prompt, *x.cache, *x.step, x.starts, return_lse=True, **options)
    rows = zip(x.prompt.split([5, 19]), *x.pages.rows(LENGTHS), strict=True)
    outs, lses = zip(*(attend(*row, **options) for row in rows), strict=True)
    assert_close(out, torch.cat(outs))
    assert_logs_close(lse, torch.cat(lses).detach())
    assert not lse.requires_grad
    assert_gradients_close(out, torch.cat(outs), (x.prompt, *x.cache, x.sinks))


def test_dense_gradients_through_transposed_views(device):
    sizes = (HEADS, 20), (KV_HEADS, 33), (KV_HEADS, 33)
    leaves = [random(device, 2, *size, DIM).requires_grad_() for size in sizes]
    sinks = random(device, HEADS).requires_grad_()
    views = [each.transpose(1, 2) for each in leaves]
    out = ops.dense_attention(*views, sinks=sinks)
    expected, _ = attend_rows(*views, sinks=sinks)
    assert_close(out, expected)
    assert_gradients_close(out, expected, (*leaves, sinks))


def test_a_gradient_that_is_not_computed_raises():
    x = Inputs("cpu").learning()
    with pytest.raises(RuntimeError, match="no autograd formula"):
        CALLS["decode"](x).sum().backward()
    with raises_naming("alibi_slopes"):
        ops.prefill(
            x.prompt, *x.cache, *x.step, x.starts, alibi_slopes=slopes("cpu").requires_grad_()
        )


def test_autograd_notices_a_store_into_pages_that_it_saved():
    x = Inputs("cpu")
    x.prompt.requires_grad_()
    out = CALLS["prefill"](x)
    CALLS["append"](x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def everything(x):
    outs = [call(x) for call in CALLS.values()]
    return [out for out in outs if out is not None]


def assert_same_run(outs, inputs, expected_inputs):
    expected = [*everything(expected_inputs), *expected_inputs.cache]
    assert all(map(torch.equal, [*outs, *inputs.cache], expected))


def twins(device):
    for _ in range(2):
        torch.manual_seed(1)
        yield Inputs(device)


def backend(device):
    """Inductor would need a C++ compiler for the CPU."""
    return "aot_eager" if device == "cpu" else "inductor"


@pytest.mark.slow
def test_compiled_whole(device):
    ours, eager = twins(device)
    compiled = torch.compile(everything, fullgraph=True, backend=backend(device))
    assert_same_run(compiled(ours), ours, eager)


@pytest.mark.slow
def test_compiled_training_with_changing_sizes(device):
    def attention(q, k, v):
        return flash_attn.flash_attn_func(q, k, v, causal=True, window_size=(11, 0))

    compiled = torch.compile(attention, fullgraph=True, dynamic=True, backend=backend(device))
    for tokens in 19, 45:
        leaves = [random(device, 2, tokens, n, DIM) for n in (HEADS, KV_HEADS, KV_HEADS)]
        leaves = [each.requires_grad_() for each in leaves]
        assert_gradients_close(compiled(*leaves), attend_rows(*leaves, window=12)[0], leaves)


@pytest.mark.gpu
def test_captured_by_pytorch_and_read_again():
    ours, eager = twins("cuda")
    graph, outs = captured(lambda: everything(ours))
    for lengths in [64, 19], LENGTHS:
        for each in ours, eager:
            each.step[1].copy_(torch.tensor(lengths))
            each.q.neg_()
        graph.replay()
        assert_same_run(outs, ours, eager)


@pytest.mark.gpu
def test_a_captured_backward():
    leaves = [random("cuda", 2, 40, n, DIM).requires_grad_() for n in (HEADS, KV_HEADS, KV_HEADS)]
    d_out = random("cuda", 2, 40, HEADS, DIM)
    graph, found = captured(
        lambda: torch.autograd.grad(ops.dense_attention(*leaves), leaves, d_out)
    )
    for _ in range(2):
        d_out.normal_()
        graph.replay()
        wanted = torch.autograd.grad(attend_rows(*leaves)[0], leaves, d_out.cpu().double())
        for ours, theirs in zip(found, wanted, strict=True):
            assert_close(ours, theirs, 2e-2, axes=None)
