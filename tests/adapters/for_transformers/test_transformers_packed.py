"""Packed sequences and continuous batching, against each sequence alone under eager attention."""

from unittest.mock import patch

import pytest

from support.bad_input import raises_naming
from support.causal_lms import OLDEST, PagedCache, ours, prompts, small_model, transformers
from support.families import tiny_model
from support.tensors import assert_close, seeded, torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`

LENGTHS = [11, 1, 2, 3, 9, 2]  # two rows of 14


def packing(way, device="cpu"):
    positions = torch.cat([torch.arange(n) for n in LENGTHS]).view(2, 14).to(device)
    if way == "position_ids":
        return {"position_ids": positions, "use_cache": False}
    starts = torch.tensor([0, *LENGTHS], device=device).cumsum(0).int()
    bounds = {"cu_seq_lens_q": starts, "cu_seq_lens_k": starts}
    return bounds | {"position_ids": positions, "max_length_q": 11, "max_length_k": 11}


def assert_trains_alike(model, ids, keywords):
    attending, alone = ours(model).train(), ids.flatten().split(LENGTHS)
    found = attending(ids, **keywords).logits.flatten(0, 1)
    expected = torch.cat([model.train()(x[None], use_cache=False).logits[0] for x in alone])
    assert_close(found, expected, 1e-4)
    for each in found, expected:
        each.square().mean().backward()
    for weight, reference in zip(attending.parameters(), model.parameters(), strict=True):
        assert_close(weight.grad.flatten(), reference.grad.flatten(), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "way"),
    [
        ("gemma2", "position_ids"),
        ("gemma2", "cu_seq_lens"),
        ("gpt_oss", "cu_seq_lens"),
        *[("gpt_oss", "position_ids")] * (not OLDEST),  # 5.17 makes its mask without them
    ],
)
def test_packed_training(device, family, way):
    ids = torch.randint(2, 96, (2, 14)).to(device)
    assert_trains_alike(small_model(family, device), ids, packing(way, device))


@pytest.fixture
def prefill():
    from stepgraph.adapters import pytorch

    with patch.object(pytorch, "prefill", wraps=pytorch.prefill) as watched:
        yield watched


@pytest.mark.slow
def test_a_table_too_large_for_one_call(monkeypatch, prefill):
    monkeypatch.setattr("stepgraph.adapters._transformers.packed._SMALL_TABLE", 0)
    monkeypatch.setattr("stepgraph.adapters._transformers.packed._ENTRIES_PER_KEY", 1)
    assert_trains_alike(
        small_model("gemma2"), torch.randint(2, 96, (2, 14)), packing("position_ids")
    )
    assert max(call.args[3].numel() for call in prefill.call_args_list) <= 28


@pytest.mark.slow
@pytest.mark.parametrize("way", ["packed", "padded"])
def test_chunks_with_gradients(way):
    """Releases differ in where a packed sequence's chunks begin, so this is the library's mask."""
    model, inputs = tiny_model("llama4_text"), prompts(padding=[0, 3], tokens=14)
    real = inputs["attention_mask"].bool()
    if way == "packed":
        inputs = {"input_ids": inputs["input_ids"]} | packing("position_ids")
    results = []
    for each in ours(model), model:
        found, weight = each(**inputs).logits[real], each.model.embed_tokens.weight
        results.append((found, *torch.autograd.grad(found.square().mean(), weight)))
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected, 1e-4, axes=None)


@torch.no_grad()
def test_bounds_that_cannot_be_honoured_raise():
    model, ids = ours(tiny_model("llama4_text")), torch.randint(2, 96, (2, 14))
    with raises_naming("max_length_k"):
        model(ids, **packing("cu_seq_lens"))
    model = ours(tiny_model("llama"))
    for change in (
        {"cu_seq_lens_k": None},
        {"attention_mask": prompts(padding=[0, 3], tokens=14)["attention_mask"]},
        {"past_key_values": PagedCache(model.config, 2, 16)},
        {"past_key_values": model(ids).past_key_values},
    ):
        with raises_naming("cu_seq_lens_q"):
            model(ids, **packing("cu_seq_lens") | change)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_oss"])
def test_generate_batch(device, family, prefill):
    """A step has room for 16 tokens, so prompts come in chunks beside other requests' decodes."""
    model = small_model(family, device, **{"sliding_window": 8} if family == "mistral" else {})
    attending, inputs = ours(model), [torch.randint(2, 96, (n,)).tolist() for n in (5, 27, 1, 12)]
    options = {"max_new_tokens": 6, "do_sample": False}
    results = attending.generate_batch(
        inputs,
        transformers.GenerationConfig(**options, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(num_blocks=16, max_batch_tokens=16),
        progress_bar=False,
    )
    assert prefill.called
    found = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
    for ids in inputs:
        expected = model.generate(torch.tensor([ids], device=device), **options)
        assert found[tuple(ids)] == expected[0, len(ids) :].tolist()
