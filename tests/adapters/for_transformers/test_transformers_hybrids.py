"""Hybrids on a `PagedCache`, whose recurrent states must never be out of step with its pages."""

import copy

import pytest

import stepgraph as sg

from support.bad_input import raises_naming
from support.causal_lms import (
    PagedCache,
    cached,
    frozen,  # noqa: F401
    logits,
    ours,
    prompts,
    transformers,
)
from support.families import tiny_model
from support.tensors import assert_close, seeded, torch  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore:`past_key_values` is deprecated")  # for `cache`

PAIR = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
FAMILIES = {
    **dict.fromkeys(("qwen3_5_text", "qwen3_next", "granitemoehybrid", "olmo_hybrid"), PAIR),
    "kimi_linear": PAIR,
    "nemotron_h": {},
    "deepseek_v3": {"num_hidden_layers": 1},  # no states, but Kimi-Linear's latent attention
    "falcon_h1": {"num_hidden_layers": 1},
    "lfm2": PAIR | {"layer_types": ["conv", "full_attention"]},
}
ENDS_WITH_STATE = {
    "num_hidden_layers": 4,
    "layer_types": ["conv", "full_attention", "conv", "conv"],
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def hybrid(family, device="cpu", **changes):
    return tiny_model(family, device, **FAMILIES[family] | changes)


def stepwise(model, cache, ids):
    return torch.cat([model(x, past_key_values=cache).logits for x in ids.split(1, 1)], 1)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_one_recording_serves_padded_batches_and_beams(device, family):
    model = hybrid(family, device)
    # On a GPU, some releases' `generate` would switch to this, but not for beams.
    model.config._experts_implementation = "batched_mm"
    attending, cache, graphs = ours(model), PagedCache(model.config, 4, 32), []
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    with cache.replaying(attending):
        for padding, beams in ([0, 3, 7], 1), ([2, 0], 2):
            cache.reset()
            inputs = prompts(device, padding, 9) | options | {"num_beams": beams}
            found = attending.generate(**inputs, past_key_values=cache).logits
            assert_close(torch.stack(found), torch.stack(model.generate(**inputs).logits), 1e-3)
            graphs.append(cache.graph)
    assert graphs[0] is graphs[1] is not None


@pytest.mark.slow
def test_replays_alternate_with_ordinary_passes_and_other_rows(device):
    model, ids = hybrid("qwen3_5_text", device), torch.randint(2, 96, (2, 12)).to(device)
    attending, cache, expected = ours(model), PagedCache(model.config, 3, 16), model(ids).logits
    with cache.replaying(attending):
        with torch.inference_mode():
            assert_close(stepwise(attending, cache, ids[:, :3]), expected[:, :3], 1e-3)
            found = attending(ids[:, 3:6], past_key_values=cache).logits
            assert_close(found, expected[:, 3:6], 1e-3)
        assert_close(stepwise(attending, cache, ids[:, 6:7]), expected[:, 6:7], 1e-3)
        other, rows = copy.deepcopy(cache), [1, 0, 1]
        cache.batch_select_indices(torch.tensor(rows))
        assert_close(stepwise(attending, cache, ids[rows, 7:9]), expected[rows, 7:9], 1e-3)
        first, attending.config.changed = cache.graph, True
        assert_close(stepwise(attending, cache, ids[rows, 9:11]), expected[rows, 9:11], 1e-3)
    assert None is not first is not cache.graph
    with torch.inference_mode():  # the library's layers have tensors that were made in it
        assert_close(stepwise(attending, cache, ids[rows, 11:]), expected[rows, 11:], 1e-3)
        assert_close(stepwise(attending, other, ids[:, 7:9]), expected[:, 7:9], 1e-3)


def test_a_step_that_cannot_be_recorded_advances_the_states_once():
    class Counting(torch.nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model, ids = ours(hybrid("lfm2")), torch.randint(2, 96, (2, 7))
    model.model.embedding_norm, cache = Counting(), PagedCache(model.config, 2, 8)
    model(ids[:, :4], past_key_values=cache)
    with cache.replaying(model), pytest.warns(UserWarning, match="not replayed"):
        found = stepwise(model, cache, ids[:, 4:])
    assert_close(found, model(ids).logits[:, 4:], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["paged", "replayed"])
def test_a_refused_call_changes_no_state(kind):
    model, ids = ours(hybrid("lfm2")), torch.randint(2, 96, (2, 24))
    expected, cache = model(ids).logits, PagedCache(model.config, 2, 20, page_size=4, pages=4)
    hiding = torch.ones(2, 7).index_fill(1, torch.tensor(5), 0)
    with cache.replaying(model if kind == "replayed" else ours(model)):
        model(ids[:, :5], past_key_values=cache)
        stepwise(model, cache, ids[:, 5:6])
        with raises_naming("max_length"):
            model(ids[:, 6:], past_key_values=cache)
        with pytest.raises(sg.OutOfPages):
            model(ids[:, 6:12], past_key_values=cache)
        with raises_naming("reset"):
            model(ids[:1, 6:7], past_key_values=cache)
        with raises_naming("attention_mask"):
            model(ids[:, 6:7], attention_mask=hiding, past_key_values=cache)
        with raises_naming("crop"):
            cache.crop(-1)
        cache.crop(0)
        assert_close(stepwise(model, cache, ids[:, 6:8]), expected[:, 6:8], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [0, 4])
@pytest.mark.parametrize("layer", [1, 3])
def test_an_interrupted_pass_needs_a_reset(layer, whole):
    """Neither shows in the pages: it ends before the attention layer, or after it."""
    model, ids = ours(hybrid("lfm2", **ENDS_WITH_STATE)), torch.randint(2, 96, (1, 7))
    cache = PagedCache(model.config, 1, 16)
    if whole:
        model(ids[:, :whole], past_key_values=cache)
    hook = model.model.layers[layer].register_forward_pre_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        model(ids[:, whole:6], past_key_values=cache)
    with cache.replaying(model):
        for x in ids[:, 6:], ids[:, 5:]:
            with pytest.raises(RuntimeError, match="reset"):
                model(x, past_key_values=cache)
        cache.reset()
        assert_close(stepwise(model, cache, ids), model(ids).logits, 1e-4)


def test_an_interrupted_replay_needs_a_reset(monkeypatch):
    model, ids = ours(hybrid("lfm2")), torch.randint(2, 96, (1, 3))
    cache = PagedCache(model.config, 1, 16)
    with cache.replaying(model):
        stepwise(model, cache, ids)
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(sg.Graph, "replay", lambda _: 1 / 0)
            stepwise(model, cache, ids)
        with pytest.raises(RuntimeError, match="reset"):
            stepwise(model, cache, ids)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["lfm2", "qwen3_5_text"])
def test_a_recorded_past_can_be_cropped_and_no_more(family):
    model, ids = ours(hybrid(family)), torch.randint(2, 96, (1, 10))
    cache, has_history = PagedCache(model.config, 1, 16), transformers.__version__[:5] != "5.17."
    with cache.replaying(model):
        model(ids[:, :5], past_key_values=cache)
        cache.activate_past_recording(**{"recurrent_states_to_keep": 2} if has_history else {})
        stepwise(model, cache, ids[:, 5:6])
        model(torch.cat((ids[:, 6:7], ids[:, :2]), 1), past_key_values=cache)
        with raises_naming("crop"):
            cache.crop(-5)
        assert cache.is_croppable == (has_history or family == "lfm2")
        if cache.is_croppable:
            cache.crop(-2)
            assert_close(stepwise(model, cache, ids[:, 7:]), model(ids).logits[:, 7:], 1e-4)
        with raises_naming("crop"):
            cache.crop(-4)


@pytest.mark.slow
def test_drafts_on_a_hybrid():
    model, ids = hybrid("lfm2", eos_token_id=None), torch.tensor([[5, 6, 7, 8] * 3])
    with cached(attending := ours(model), "paged") as keywords:
        found = attending.generate(ids, max_new_tokens=8, prompt_lookup_num_tokens=3, **keywords)
    assert torch.equal(found, model.generate(ids, max_new_tokens=8))


@pytest.mark.parametrize("family", ["lfm2", "deepseek_v3"])
def test_another_attention_implementation_is_refused(family):
    """A latent model gets tensors from the cache, which eager attention could take for all."""
    model = hybrid(family)
    with pytest.raises((AttributeError, ValueError), match="stepgraph"):
        logits(model, prompts(), torch.ones(3, 2), "paged")
