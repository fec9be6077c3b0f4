"""Latent heads and heads of 512 on a `PagedCache`, at the sizes that the real models have."""

import copy

import pytest

from support.bad_input import raises_naming
from support.causal_lms import PagedCache, frozen, logits, ours, prompts  # noqa: F401
from support.families import tiny_model
from support.tensors import assert_close, seeded, torch  # noqa: F401

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated"),  # for `cache`
]

GLM = {"num_attention_heads": 20, "num_key_value_heads": 20, "num_hidden_layers": 1}
GLM |= {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 192, "v_head_dim": 256}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def numbers_a_token(cache):
    """In the first layer's memory."""
    k, v = cache._paged.pages()[0]
    sizes = {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in (k, v)}
    return sum(sizes.values()) // (k.element_size() * k.shape[0] * k.shape[1])


@pytest.mark.parametrize(
    ("family", "sizes"), [("glm4_moe_lite", GLM), ("gemma4_text", {})], ids=["glm", "gemma4"]
)
def test_float16_is_as_near_to_float32_as_eager_attention_is(device, family, sizes):
    model, following = tiny_model(family, device, **sizes), torch.randint(2, 96, (3, 4))
    inputs = prompts(device, padding=[0, 3, 9], tokens=10)
    expected = logits(model, inputs, following)
    eager = logits(model.half(), inputs, following)
    found = logits(ours(model), inputs, following, "paged")
    assert (found - expected).norm() < 2 * (eager - expected).norm()


def test_gemma_4_takes_text_but_not_image_tokens_that_see_each_other():
    model, ids = tiny_model("gemma4_unified"), torch.tensor([[3, 4, 5]])
    attending, types = ours(model), torch.zeros_like(ids)
    assert_close(attending(ids, mm_token_type_ids=types).logits, model(ids).logits, 1e-4)
    with raises_naming("image blocks"):
        attending(ids, mm_token_type_ids=types + 1)


class Doubled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


CHANGES = {
    "plain": lambda linear: None,
    "hook": lambda linear: linear.register_forward_hook(lambda _, x, out: 2 * out),
    "subclass": lambda linear: setattr(linear, "__class__", Doubled),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_pages_hold_the_latents_if_their_projection_is_only_its_weight(change):
    model, ids = tiny_model("glm4_moe_lite", **GLM), torch.randint(2, 96, (2, 9))
    CHANGES[change](model.model.layers[0].self_attn.kv_b_proj)
    attending, cache = ours(model), PagedCache(model.config, 2, 16)
    found = [attending(ids[:, :5], past_key_values=cache).logits]
    cache = copy.deepcopy(cache)
    found += [attending(x, past_key_values=cache).logits for x in ids[:, 5:].split([1, 3], 1)]
    assert_close(torch.cat(found, 1), model(ids).logits, 1e-4)
    assert numbers_a_token(cache) == (576 if change == "plain" else 20 * (256 + 256))


def test_cached_latents_cannot_serve_a_projection_that_has_changed_its_kind():
    model, ids = ours(tiny_model("deepseek_v3", num_hidden_layers=1)), torch.tensor([[3, 4]])
    model(ids, past_key_values=(cache := PagedCache(model.config, 1, 8)))
    CHANGES["hook"](model.model.layers[0].self_attn.kv_b_proj)
    with raises_naming("reset"):
        model(ids, past_key_values=cache)
