"""A quantised `PagedCache`, against the library's own cache of the same rounded values."""

import pytest

from support.arrays import FP8
from support.causal_lms import PagedCache, RoundingCache, ours, small_model, transformers
from support.families import tiny_model
from support.tensors import seeded, torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`


def logits(model, cache, ids):
    """A prompt longer than the window's pages, then steps of two beams that share its pages."""
    found = [model(ids[:1, :70], past_key_values=cache).logits[0]]
    cache.batch_repeat_interleave(2)
    found += [model(x, past_key_values=cache).logits[:, 0] for x in ids[:, 70:].split(1, 1)]
    return torch.cat(found).float()


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", [FP8, "int8", "float8_e5m2", "nvfp4"])
def test_scales_follow_their_tokens(kv_dtype):
    # With one layer, both caches are given the same bits.
    model = small_model("mistral", num_hidden_layers=1, sliding_window=6).half()
    ids, cache = torch.randint(2, 96, (2, 73)), PagedCache(model.config, 2, 96, kv_dtype=kv_dtype)
    with torch.no_grad():
        expected = logits(model, RoundingCache(kv_dtype), ids)
        unrounded = logits(model, transformers.DynamicCache(), ids)
        found = logits(ours(model), cache, ids)
    assert (found - expected).norm() < (unrounded - expected).norm() / 4


@pytest.mark.slow
def test_latent_values_are_quantised_with_their_keys():
    model = ours(tiny_model("deepseek_v3", num_hidden_layers=1).half())
    ids = torch.randint(2, 96, (2, 73))

    def run(kv_dtype):
        with torch.no_grad():
            return logits(model, PagedCache(model.config, 2, 96, kv_dtype=kv_dtype), ids)

    plain = run(None)
    assert 0 < (run("int8") - plain).norm() < 0.02 * plain.norm()
    with pytest.raises(ValueError, match="cannot hold latent values"):
        run("nvfp4")


def test_a_type_that_is_no_format_is_refused():
    with pytest.raises(ValueError, match=r"kv_dtype must be .* or nvfp4, got 'int4'"):
        PagedCache(transformers.LlamaConfig(), 1, 16, kv_dtype="int4")
