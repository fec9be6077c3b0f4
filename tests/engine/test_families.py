"""Gemma 3 and the families with experts, against transformers."""

import numpy as np
import pytest

import stepgraph as sg

from support.checkpoints import OTHER_FAMILIES, edit, libraries, our_logits, save_random
from support.family_checks import STEPS, check_invariance, check_logits, run, tokens

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_float32_gives_their_logits(family, tmp_path, monkeypatch):
    folder = save_random(family, tmp_path, shards=2)
    check_logits(run(folder, "cpu", "float32", monkeypatch), "float32", folder)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_bfloat16_is_as_close_to_float32_as_theirs_is(device, family, tmp_path, monkeypatch):
    folder = save_random(family, tmp_path)
    check_logits(run(folder, device, "bfloat16", monkeypatch), "bfloat16", folder)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_moe", {"norm_topk_prob": True, "mlp_only_layers": [0]}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [0], "num_experts_per_tok": 7}),
        ("mixtral", {"num_local_experts": 1, "num_experts_per_tok": 1}),
        ("gemma3_text", {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}),
    ],
)
def test_other_settings_mean_what_they_do_to_them(family, changes, tmp_path, monkeypatch):
    folder = save_random(family, tmp_path, **changes)
    if "decoder_sparse_step" in changes:
        edit(folder / "config.json", mlp_only_layers=[])
    check_logits(run(folder, "cpu", "float32", monkeypatch), "float32", folder)


def test_experts_are_batch_invariant(device, tmp_path):
    check_invariance(save_random("qwen3_moe", tmp_path), device)


@pytest.mark.parametrize("family", OTHER_FAMILIES)
def test_weights_as_transformers_holds_them_load_and_update(family, tmp_path):
    (old := tmp_path / "old").mkdir()
    automatic = libraries()[1].AutoModelForCausalLM
    theirs = automatic.from_pretrained(save_random(family, tmp_path), dtype="float32")
    theirs.save_pretrained(tmp_path / "saved", save_original_format=False)
    models = [
        sg.Model.load(each, device="cpu", max_length=64)
        for each in (tmp_path, tmp_path / "saved", save_random(family, old, seed=1))
    ]
    models[-1].update_weights(theirs.state_dict())
    expected, *others = (our_logits(each, [tokens(9)], STEPS)[1] for each in models)
    np.testing.assert_array_equal(others, [expected] * 2)


def test_the_floor_counts_the_experts_that_live_rows_chose(tmp_path):
    model = sg.Model.load(save_random("qwen3_moe", tmp_path), device="cpu", max_batch=2)
    decoder = model._scheduler.decoder
    decoder.sizes = (2,)  # so that one of a step's rows is empty
    model.submit([5], max_tokens=3, stop_tokens=[]).wait()
    costs = {each.name: each._recorded.launch.cost() for each in model.graph.nodes}
    gate_up, down = costs["layer1/gate_up/grouped"], costs["layer0/down/grouped"]
    assert gate_up.bytes == 2 * down.bytes == 3 * 2 * 96 * 136 * 4
    products = (each for name, each in costs.items() if name.endswith(("product", "grouped")))
    assert decoder.weights.step_bytes == sum(each.bytes for each in products)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_local_experts": 257}, "num_local_experts 257 is not supported"),
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok 5 .* up to 4"),
        ("qwen3_moe", {"moe_intermediate_size": 100}, "moe_intermediate_size 100"),
        ("gpt_oss", {"swiglu_limit": 0}, "swiglu_limit must be a positive number"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping 30.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"hidden_activation": "gelu"}, "hidden_activation 'gelu'"),
    ],
)
def test_a_setting_is_refused_before_the_weights_are_looked_for(family, changes, message, tmp_path):
    edit(save_random(family, tmp_path) / "config.json", **changes)
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=message):
        sg.Model.load(tmp_path, device="cpu")
