"""Families of `transformers` with caches of their own kind: the library's logits, or a refusal."""

import contextlib

import pytest

from support.bad_input import raises_naming
from support.causal_lms import (
    PagedCache,
    frozen,  # noqa: F401
    logits,
    ours,
    prompts,
    small_model,
    transformers,
)
from support.tensors import assert_close, seeded, torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`

SHARING = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "vocab_size_per_layer_input": 96,
    "hidden_size_per_layer_input": 8,
}
FAMILIES = {
    "gemma3n_text": SHARING,
    "gemma4_text": SHARING | {"global_head_dim": 512},
    "moshi": {"sliding_window": 5, "ffn_dim": 64},
    "llama": {"sliding_window": 5},  # which only the library's cache reads
    "mistral": {"sliding_window": 5},
    "cohere2": {"sliding_window": 5},
    "gpt_neox": {"head_dim": 16},
    "phi3": {"sliding_window": 5},
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["dynamic", "paged", "replayed"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generate_gives_the_librarys_logits(family, kind):
    model, following = small_model(family, **FAMILIES[family]), torch.randint(2, 96, (3, 7))
    inputs = prompts(padding=[0, 3, 9], tokens=10)
    expected = logits(model, inputs, following)
    assert_close(logits(ours(model), inputs, following, kind), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("replayed", [False, True])
@pytest.mark.filterwarnings("ignore:.*cannot be captured")  # older releases copy from the host
@torch.no_grad()
def test_layers_that_share_keys_store_them_once(device, replayed):
    model, ids = small_model("gemma3n_text", device, **SHARING), torch.randint(2, 96, (1, 16))
    attending, ids = ours(model), ids.to(device)
    keywords = {"past_key_values": (cache := PagedCache(model.config, 1, 16))}
    with cache.replaying(attending) if replayed else contextlib.nullcontext():
        found = [attending(ids[:, :10], **keywords).logits]
        assert (cache.get_seq_length(), len(cache)) == (10, 2)
        found += [attending(x, **keywords).logits for x in ids[:, 10:].split([1, 1, 3, 1], 1)]
    assert cache.get_seq_length() == 16
    assert_close(torch.cat(found, 1), model(ids).logits, 1e-3)


@torch.no_grad()
def test_a_window_that_only_the_cache_knows_refuses_several_tokens_past_it():
    """The library gives those the same first key, which is no sliding window."""
    model, ids = small_model("moshi", **FAMILIES["moshi"]), torch.randint(2, 96, (1, 12))
    attending, cache = ours(model), PagedCache(model.config, 1, 16)
    theirs = transformers.DynamicCache(config=model.config)
    for x in ids[:, :4], ids[:, 4:9], ids[:, 9:10], ids[:, 10:11]:
        mask = torch.ones(1, theirs.get_seq_length() + x.shape[1])  # 5.17's is not causal without
        expected = model(x, attention_mask=mask, past_key_values=theirs).logits
        assert_close(attending(x, past_key_values=cache).logits, expected, 1e-4)
        if (length := cache.get_seq_length()) > 4:
            with raises_naming("sliding_window"):
                attending(ids[:, :2], past_key_values=cache)
            cache.crop(length - cache.get_seq_length())


@torch.no_grad()
def test_a_layer_that_stores_twice_raises():
    model = ours(small_model("llama", num_hidden_layers=3))
    model.model.layers[2] = model.model.layers[1]
    with raises_naming("twice"):
        model(torch.tensor([[3, 4]]), past_key_values=PagedCache(model.config, 1, 8))


@torch.no_grad()
def test_a_model_may_lack_its_first_layer():
    model, ids = ours(small_model("llama", num_hidden_layers=3)), torch.randint(2, 96, (1, 6))
    del model.model.layers[0]
    cache, expected = PagedCache(model.config, 1, 8), model(ids, use_cache=False).logits
    found = [model(x, past_key_values=cache).logits for x in ids.split([4, 1, 1], 1)]
    assert_close(torch.cat(found, 1), expected, 1e-4)


@torch.no_grad()
def test_a_model_that_works_on_its_keys_raises_whatever_the_config():
    model, cache = ours(small_model("diffllama")), PagedCache(small_model("llama").config, 3, 32)
    with pytest.raises((AttributeError, ValueError), match="PagedCache"):
        model(**prompts(), past_key_values=cache)
