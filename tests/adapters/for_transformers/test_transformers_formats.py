"""A quantised `PagedCache`, against the library's own cache of the same rounded values."""

import numpy as np
import pytest

from support.arrays import FP8
from support.attention.formats import dequantise, quantise
from support.causal_lms import PagedCache, ours, small_model, transformers
from support.tensors import seeded, torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`


class RoundingCache(transformers.DynamicCache):
    def __init__(self, kv_dtype):
        super().__init__()
        self.kv_dtype = kv_dtype

    def rounded(self, x):
        stored = quantise(self.kv_dtype, x.cpu().numpy(), np.float32(1))
        return torch.from_numpy(dequantise(self.kv_dtype, *stored, 1)).to(x)

    def update(self, k, v, *others, **keywords):
        return super().update(self.rounded(k), self.rounded(v), *others, **keywords)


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


def test_a_type_that_is_no_format_is_refused():
    with pytest.raises(ValueError, match=r"kv_dtype must be .* or nvfp4, got 'int4'"):
        PagedCache(transformers.LlamaConfig(), 1, 16, kv_dtype="int4")
