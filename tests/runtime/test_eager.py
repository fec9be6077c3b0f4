"""Eager calls on PyTorch tensors reuse earlier checks and launches. That must never show."""

import gc
import threading
import warnings
import weakref

import pytest

pytest.importorskip("torch")

import stepgraph as sg
from stepgraph.adapters import pytorch as ops
from stepgraph.runtime import eager

from support.bad_input import raises_naming
from support.commands import output
from support.tensors import (
    DIM,
    HEADS,
    KV_HEADS,
    PAGE_SIZE,
    Pages,
    assert_close,
    captured,
    integers,
    random,
    seeded,  # noqa: F401
    torch,
)


class Calls:
    """An object that has been called with tensors, and another for the general path."""

    def __init__(self, device):
        self.device, table = device, Pages(device, 3).table
        shape = {"query_heads": HEADS, "kv_heads": KV_HEADS, "head_dim": DIM}
        shape |= {"page_size": PAGE_SIZE, "max_batch": 4, "max_length": 64, "device": device}
        self.attention, self.general = (sg.DecodeAttention(**shape) for _ in range(2))
        for each in self.attention, self.general:
            each.update([3, 64, 20], table)
        self.arguments = self.fresh()
        for _ in range(2):
            self.verify()

    def fresh(self):
        pages, device = Pages(self.device, 3), self.device
        new_k, new_v = random(device, 2, 3, KV_HEADS, DIM)
        return {
            "q": random(device, 3, HEADS, DIM),
            "k_pages": pages.k,
            "v_pages": pages.v,
            "new_k": new_k,
            "new_v": new_v,
            "out": random(device, 3, HEADS, DIM),
            "lse": torch.randn(3, HEADS, device=device),
            "sinks": torch.nn.Parameter(torch.randn(HEADS, device=device)),
        }

    def verify(self, **changes):
        """It writes all that the general path does, which stepgraph's own arrays take."""
        given = self.arguments | changes
        copies = {name: x.clone() for name, x in given.items() if torch.is_tensor(x)}
        expected = self.general(**given | {name: sg.asarray(x) for name, x in copies.items()})
        out = self.attention(**given)
        assert torch.equal(out, torch.from_dlpack(expected))
        assert given["out"] is None or out is given["out"]
        assert all(torch.equal(given[name], copy) for name, copy in copies.items())
        return out


@pytest.fixture
def preparations(monkeypatch):
    made, real = [], eager._Prepared
    monkeypatch.setattr(eager, "_Prepared", lambda *a: made.append(None) or real(*a))
    return made


def test_other_tensors_of_one_signature_are_prepared_once(device, preparations):
    calls = Calls(device)
    for _ in range(3):
        calls.verify(**calls.fresh())
    assert len(preparations) == 1


def test_each_allocated_result_is_new(device):
    calls = Calls(device)
    first = calls.verify(out=None)
    kept = first.clone()
    calls.verify(out=None, q=-calls.arguments["q"])
    assert torch.equal(first, kept)


def test_arguments_that_shared_an_address_may_part(device, preparations):
    calls = Calls(device)
    new = calls.arguments["new_k"]
    for new_v in new, new, calls.arguments["new_v"]:
        calls.verify(new_v=new_v, scale=0.1, sinks=None)
    assert len(preparations) == 3


def test_a_tensor_changed_in_place_is_read_again(device):
    calls = Calls(device)
    q = calls.arguments["q"]
    q.data = random(device, 3, HEADS, DIM)
    calls.verify()
    q.as_strided_(q.shape, (DIM, 3 * DIM, 1))
    calls.verify()
    q.resize_(3, HEADS, 2 * DIM)
    with raises_naming("q"):
        calls.attention(**calls.arguments)


def test_an_unaligned_tensor_of_the_same_signature_takes_its_own_kernel(device):
    calls = Calls(device)
    expected = calls.verify().clone()
    for name in "out", "k_pages":
        like = calls.arguments[name]
        shifted = like.new_empty(like.numel() + 1)[1:].view(like.shape).copy_(like)
        assert_close(calls.attention(**calls.arguments | {name: shifted}), expected)


def test_numbers_are_read_again_and_old_signatures_are_dropped(device, preparations, monkeypatch):
    monkeypatch.setattr(eager, "_MAX_KEYS", 2)
    calls = Calls(device)
    for scale in 0.1, 0.2, 0.2, 0.3, 0.1:
        calls.verify(scale=scale)
    assert len(preparations) == 5


@pytest.mark.slow
def test_each_of_many_batch_sizes_is_prepared_once(device, preparations):
    shape = {"query_heads": HEADS, "kv_heads": KV_HEADS, "head_dim": DIM, "page_size": PAGE_SIZE}
    attention = sg.DecodeAttention(**shape, max_batch=256, max_length=64, device=device)
    pages, q = Pages(device, 1), random(device, 256, HEADS, DIM)
    attention.update([20], pages.table)
    expected = attention(q[:1], pages.k, pages.v)
    for rows in [*range(1, 257)] * 2:
        out = attention(q[:rows], pages.k, pages.v)
        assert torch.equal(out[:1], expected) and not out[1:].any()
    assert len(preparations) == 256


def test_signatures_may_alternate_and_old_ones_are_dropped(device, preparations, monkeypatch):
    monkeypatch.setattr(eager, "_MAX_SIGNATURES", 2)
    calls = Calls(device)
    usual = calls.arguments["q"]
    wide, wider = (random(device, 3, n * HEADS, DIM)[:, :HEADS] for n in (2, 3))
    for q in wide, usual, wide, wider, wide, usual:
        calls.verify(q=q)
    assert len(preparations) == 4


def test_a_pytorch_without_the_private_helpers_takes_the_general_path(preparations, monkeypatch):
    monkeypatch.setattr(eager, "_compilers_helpers", lambda: None)
    monkeypatch.setattr(eager, "_pickers", eager._pickers.__wrapped__)
    Calls("cpu")
    assert not preparations


def nested(x):
    with warnings.catch_warnings(action="ignore"):
        return torch.nested.as_nested_tensor(list(x))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("q", torch.Tensor.half),
        ("q", torch._neg_view),
        ("q", torch.Tensor.to_sparse),
        ("q", nested),
        ("q", lambda x: x.to("meta")),
        ("new_k", lambda x: x[:2]),
        ("new_v", lambda x: None),
        ("out", lambda x: x[:1].expand_as(x)),
        ("out", lambda x: 1.0),
        ("scale", lambda x: True),
        ("scale", lambda x: float("nan")),
    ],
)
@pytest.mark.slow
def test_a_good_call_does_not_excuse_a_bad_one(device, name, damage):
    calls = Calls(device)
    calls.arguments["scale"] = 1
    calls.verify()
    for _ in range(2):
        with raises_naming(name):
            calls.attention(**calls.arguments | {name: damage(calls.arguments[name])})
    calls.verify()


def test_a_result_may_not_come_to_overlap_an_input(device):
    calls, rows = Calls(device), random(device, 4, HEADS, DIM)
    expected = calls.verify(q=rows[:3]).clone()
    keys = calls.arguments["k_pages"]
    for changes in (
        {"q": rows[:3], "out": rows[1:]},
        {"q": rows[1:], "out": rows[:3]},
        {"out": keys.view(-1, HEADS, DIM)[-3:]},
        {"lse": calls.arguments["out"].view(torch.float32).view(-1, HEADS)[-3:]},
    ):
        for _ in range(2):
            with pytest.raises(ValueError, match="share no memory"):
                calls.attention(**calls.arguments | changes)
    for _ in range(2):
        q = rows[:3].clone()
        assert torch.equal(calls.attention(**calls.arguments | {"q": q, "out": q}), expected)
    with pytest.raises(ValueError, match="share no memory"):
        calls.attention(**calls.arguments | {"q": rows[:3], "out": rows[1:]})


@pytest.mark.slow
def test_no_tensor_is_kept_and_a_closed_object_refuses(device):
    calls = Calls(device)
    storage = weakref.ref(calls.arguments["q"].untyped_storage())
    calls.arguments = calls.fresh()
    gc.collect()
    assert storage() is None
    calls.attention.close()
    with pytest.raises(RuntimeError, match="closed"):
        calls.attention(**calls.arguments)


def test_a_recording_is_not_disturbed_by_eager_calls(device):
    calls = Calls(device)
    out = calls.arguments["out"]
    expected = out.clone()
    with sg.record(device) as graph:
        calls.attention(**calls.arguments)
    calls.verify(**calls.fresh())
    out.zero_()
    graph.replay()
    assert torch.equal(out, expected)


def general(function, *arguments, **keywords):
    """The same call on stepgraph's own views of the tensors, which is never cached."""
    views = [sg.asarray(x) if torch.is_tensor(x) else x for x in (*arguments, *keywords.values())]
    made = function(
        *views[: len(arguments)], **dict(zip(keywords, views[len(arguments) :], strict=True))
    )
    return [torch.from_dlpack(x) for x in (made if isinstance(made, tuple) else [made])]


@pytest.mark.parametrize("ragged", [False, True])
def test_prefill_attention_is_prepared_once(device, preparations, ragged):
    shape = {"query_heads": HEADS, "kv_heads": KV_HEADS, "head_dim": DIM, "page_size": PAGE_SIZE}
    limits = {"max_batch": 2, "max_length": 64, "max_tokens": 20, "device": device}
    attention, other = (sg.PrefillAttention(**shape, **limits) for _ in range(2))
    rows = (20,) if ragged else (2, 10)
    for step in range(4):
        pages, q = Pages(device, 2), random(device, *rows, HEADS, DIM)
        new = {name: random(device, *rows, KV_HEADS, DIM) for name in ("new_k", "new_v")}
        for each in attention, other:
            each.update([30 + step, 64], pages.table, [0, 3 + step, 20] if ragged else None)
        k, v = pages.k.clone(), pages.v.clone()
        assert torch.equal(attention(q, pages.k, pages.v, **new), *general(other, q, k, v, **new))
        assert torch.equal(pages.k, k) and torch.equal(pages.v, v)
    assert len(preparations) == 1
    attention.update([30, 64], pages.table, None if ragged else [0, 3, 20])
    for _ in range(2):
        with raises_naming("query_starts"):
            attention(q, pages.k, pages.v, **new)


def test_dense_attention_and_its_backward_are_prepared_once(device, preparations, monkeypatch):
    monkeypatch.setattr(eager, "_caches", eager._Caches())
    for _ in range(3):
        q, d_out = random(device, 2, 2, 10, HEADS, DIM)
        k, v = random(device, 2, 2, 30, KV_HEADS, DIM)
        sinks, dk = torch.randn(HEADS, device=device), torch.zeros_like(k)
        results = sg.dense_attention(q, k, v, sinks=sinks, return_lse=True)
        expected = general(sg.dense_attention, q, k, v, sinks=sinks, return_lse=True)
        assert len(results) == 2 and all(map(torch.equal, results, expected))
        found = sg.dense_attention_backward(d_out, q, k, v, *results, sinks=sinks, dk=dk)
        wanted = general(sg.dense_attention_backward, d_out, q, k, v, *results, sinks=sinks)
        assert found[1] is dk and len(found) == 4
        for ours, theirs in zip(found, wanted, strict=True):
            assert_close(ours, theirs, 1e-3, axes=None)  # atomic sums have no fixed order
    assert len(preparations) == 2
    with pytest.raises(ValueError, match="share no memory"):
        sg.dense_attention_backward(d_out, q, k, v, *results, sinks=sinks, dk=v)


@pytest.mark.parametrize("indices", ["device", "host"])
@pytest.mark.parametrize("name", ["decode", "prefill"])
def test_the_paged_functions_read_their_indices_each_time(device, name, indices):
    function, place = getattr(sg, name), device if indices == "device" else "cpu"
    for step in range(3):
        pages, q = Pages(device, 2), random(device, 2, 4, HEADS, DIM)
        arrays = q, pages.k, pages.v, pages.table.to(place), integers(place, [30 + step, 64])
        assert torch.equal(function(*arrays), *general(function, *arrays))
    if place == "cpu":
        with raises_naming("lengths"):
            function(*arrays[:4], integers(place, [30, 65]))


def test_the_benchmark_measures_it(device):
    assert output("bench", "step", "--device", device, "--only", "eager").count("eager:") == 4


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_it_follows_the_stream_of_each_call(explicit):
    calls, side = Calls("cuda"), torch.cuda.Stream()
    arguments = calls.arguments
    expected, q = arguments["out"].clone(), arguments["q"].clone()
    arguments["q"].zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(20_000_000)
        arguments["q"].copy_(q)
        if not explicit:
            calls.attention(**arguments)
    if explicit:
        calls.attention(**arguments, stream=side)
    torch.cuda.synchronize()
    assert torch.equal(arguments["out"], expected)


@pytest.mark.gpu
def test_calls_that_run_ahead_of_the_gpu_keep_their_own_tensors():
    calls = Calls("cuda")
    layers = [calls.fresh() for _ in range(64)]
    expected = [calls.verify(**layer).clone() for layer in layers]
    for layer in layers:
        layer["out"].zero_()
    torch.cuda._sleep(1_000_000_000)
    for layer in layers:
        calls.attention(**layer)
    assert not torch.cuda.current_stream().query()
    assert all(map(torch.equal, (layer["out"] for layer in layers), expected))


@pytest.mark.gpu
def test_a_signature_that_ran_eagerly_can_be_captured():
    calls = Calls("cuda")
    expected = calls.arguments["out"].clone()
    graph, out = captured(lambda: calls.attention(**calls.arguments))
    calls.verify(**calls.fresh())
    out.zero_()
    graph.replay()
    assert torch.equal(out, expected)


@pytest.mark.gpu
def test_a_tensor_on_the_host_is_refused():
    calls = Calls("cuda")
    with raises_naming("new_k"):
        calls.attention(**calls.arguments | {"new_k": calls.arguments["new_k"].cpu()})


def operator_inputs():
    pages = Pages("cuda", 3, columns=256)
    step = pages.table, integers("cuda", [4096, 1, 999])
    return random("cuda", 3, HEADS, DIM), pages.k, pages.v, *step


@pytest.mark.gpu
def test_the_decode_operator_on_two_threads_and_streams():
    inputs, found = [operator_inputs() for _ in range(2)], {}
    expected = [sg.decode(*each) for each in inputs]
    torch.cuda.synchronize()

    def work(index):
        with torch.cuda.stream(torch.cuda.Stream()):
            found[index] = [ops.decode(*inputs[index]) for _ in range(200)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    torch.cuda.synchronize()
    assert all(torch.equal(out, expected[index]) for index in range(2) for out in found[index])


@pytest.mark.gpu
def test_captured_layers_of_the_decode_operator_share_their_scratch(monkeypatch):
    inputs = operator_inputs()
    expected = sg.decode(*inputs)
    monkeypatch.delattr(sg.runtime.cuda.memory.Buffer, "_allocate")  # so none may be stepgraph's
    graph, outs = captured(lambda: [ops.decode(*inputs) for _ in range(64)])
    held = [
        each for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == graph.pool()
    ]
    assert 0 < sum(each["total_size"] for each in held) <= 22 << 20  # a small and a large segment
    graph.replay()
    assert all(torch.equal(out, expected) for out in outs)
