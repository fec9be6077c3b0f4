"""8- and 4-bit weights, against transformers on the weights that they stand for."""

import json
from unittest import mock

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import stepgraph as sg
from stepgraph.engine.layers import projections

from support.checkpoints import our_logits, save_random
from support.commands import output, refusal
from support.family_checks import check_invariance, check_logits, run, tokens
from support.quantised import (
    SCHEMES,
    SIZES,
    compressed,
    is_projection,
    save,
    save_for_rounding,
    save_quantised,
)

pytestmark = pytest.mark.slow

DOWN = "model.layers.1.mlp.down_proj"
# Between them, every kind of block meets small weights.
FAMILIES = {
    "fp8-block": "qwen3_moe",
    "awq": "qwen2",
    "gptq": "qwen3",
    "gptq-v2": "mixtral",
    "compressed-int4": "gemma3_text",
    "mxfp4": "gpt_oss",
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_float32_gives_their_logits(scheme, tmp_path, monkeypatch):
    folder, reference, _ = save_quantised(FAMILIES.get(scheme, "llama"), scheme, tmp_path)
    check_logits(run(folder, "cpu", "float32", monkeypatch), "float32", reference)


@pytest.mark.parametrize("scheme", ["fp8-block", "gptq", "mxfp4"])
def test_bfloat16_is_as_close_to_float32_as_theirs_is(device, scheme, tmp_path, monkeypatch):
    folder, reference, _ = save_quantised(FAMILIES[scheme], scheme, tmp_path)
    check_logits(run(folder, device, "bfloat16", monkeypatch), "bfloat16", reference)


@pytest.mark.parametrize("scheme", ["fp8-block", "gptq", "compressed-int4"])
def test_a_step_of_many_rows_widens_the_layers_matrices(device, scheme, tmp_path, monkeypatch):
    monkeypatch.setattr(projections, "_WIDENED_ROWS", 40)
    launch = mock.Mock(wraps=projections.widen_launch)
    monkeypatch.setattr(projections, "widen_launch", launch)
    folder, reference, _ = save_quantised(FAMILIES[scheme], scheme, tmp_path)
    dtype = "float32" if device == "cpu" else "bfloat16"
    check_logits(run(folder, device, dtype, monkeypatch), dtype, reference)
    assert launch.called


def test_any_matrices_may_be_the_small_ones(device, tmp_path, monkeypatch):
    def chosen(name, tensor):
        return name == "lm_head.weight" or (is_projection(name, tensor) and "1.mlp" not in name)

    folder, reference, _ = save_quantised("qwen3", "gptq", tmp_path, chosen, vocab_size=304)
    check_logits(run(folder, device, "bfloat16", monkeypatch), "bfloat16", reference)


def test_small_weights_are_batch_invariant(device, tmp_path):
    check_invariance(save_quantised("qwen3", "gptq", tmp_path)[0], device)


@pytest.mark.parametrize("family", ["qwen2", "mixtral", "gpt_oss"])
def test_quantize_rounds_by_channel_at_load_and_at_an_update(family, torch, tmp_path, monkeypatch):
    folder, reference = save_for_rounding(family, tmp_path, torch)
    check_logits(run(folder, "cpu", "float32", monkeypatch, quantize="fp8"), "float32", reference)
    other = save_random(family, tmp_path, seed=1, **SIZES)
    fresh, model = (
        sg.Model.load(x, device="cpu", max_length=32, quantize="fp8") for x in (folder, other)
    )
    automatic = pytest.importorskip("transformers").AutoModelForCausalLM
    model.update_weights(automatic.from_pretrained(folder).state_dict())
    np.testing.assert_array_equal(*(our_logits(x, [tokens(5)], 2)[1] for x in (model, fresh)))


@pytest.mark.parametrize(("scheme", "bits"), [("fbgemm", 8), ("awq", 4)])
def test_they_stay_small(scheme, bits, tmp_path):
    folders = save_quantised("llama", scheme, tmp_path)[:2]
    layers = (sg.Model.load(x, device="cpu")._scheduler.decoder.weights.layers[0] for x in folders)
    small, wide = (sum(each.nbytes for each in layer.matrices.values()) for layer in layers)
    assert bits < 32 * small / wide < bits + 0.5


def test_groups_cannot_be_updated_and_nothing_is_written(tmp_path):
    model = sg.Model.load(save_quantised("llama", "awq", tmp_path)[0], device="cpu")
    expected = our_logits(model, [[5]], 1)[1]
    with pytest.raises(ValueError, match=r"down_proj\.weight cannot be updated"):
        model.update_weights(
            {"model.norm.weight": np.ones(160), f"{DOWN}.weight": np.ones((160, 224))}
        )
    np.testing.assert_array_equal(our_logits(model, [[5]], 1)[1], expected)


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        ({"quant_method": "mxfp4"}, "quant_method 'mxfp4' is not supported"),
        ("fp8", "must be an object"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128, 100]}, "weight_block_size 100"),
        ({"quant_method": "awq", "version": "gemv"}, "version 'gemv'"),
        ({"quant_method": "awq", "group_size": 16}, "group_size 16"),
        ({"quant_method": "gptq", "bits": 8}, "bits 8"),
        ({"quant_method": "gptq", "desc_act": True}, "desc_act True"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"bits": 8}}}, "dynamic is not supported"),
        (compressed("int-quantized", type="int", num_bits=8), "num_bits 8"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "num_bits 4"),
        (compressed("pack-quantized", **INT4, actorder="group"), "actorder 'group'"),
        (compressed("marlin-24", **INT4), "format 'marlin-24'"),
        (compressed("pack-quantized", **INT4) | {"transform_config": {"a": 1}}, "transform_config"),
    ],
)
def test_a_scheme_is_refused_before_the_weights_are_looked_for(config, message, tmp_path):
    settings = {"model_type": "llama", "quantization_config": config}
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ValueError, match=f"quantization_config.*{message}"):
        sg.Model.load(tmp_path, device="cpu")


@pytest.mark.parametrize(
    ("settings", "quantize", "message"),
    [
        ({}, "int4", "quantize must be 'fp8' or None, got 'int4'"),
        ({"quantization_config": {"quant_method": "fp8"}}, "fp8", "has a quantization_config"),
        ({"intermediate_size": 200}, "fp8", "intermediate_size 200 .* multiple of 32"),
        (
            {"intermediate_size": 200, "quantization_config": {"quant_method": "awq"}},
            None,
            "intermediate_size 200",
        ),
    ],
)
def test_so_is_quantize_or_a_size(settings, quantize, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama"} | settings))
    with pytest.raises(ValueError, match=message):
        sg.Model.load(tmp_path, device="cpu", quantize=quantize)


@pytest.mark.parametrize(
    ("scheme", "name", "value", "message"),
    [
        ("fbgemm", f"{DOWN}.weight", np.full((160, 224), np.nan, float8_e4m3fn), "holds NaN"),
        ("fbgemm", f"{DOWN}.weight_scale", np.ones(3, np.float32), r"has shape \(3,\)"),
        ("gptq", f"{DOWN}.g_idx", np.arange(224, dtype=np.int32) % 2, "reorders the groups"),
        ("gptq", f"{DOWN}.bias", np.ones(160, np.float16), "has no place"),
        (
            "mxfp4",
            "model.layers.0.mlp.experts.down_proj_scales",
            np.full((6, 160, 7), 255, np.uint8),
            "scales hold NaN",
        ),
    ],
)
def test_a_bad_tensor_is_named(scheme, name, value, message, tmp_path):
    folder, _, tensors = save_quantised(FAMILIES.get(scheme, "llama"), scheme, tmp_path)
    save(tensors | {name: value}, folder)
    with pytest.raises(ValueError, match=f"down_proj.*{message}"):
        sg.Model.load(folder, device="cpu")


def test_a_run_is_not_taken_up_with_other_small_weights(tmp_path):
    folder, reference, tensors = save_quantised("llama", "fbgemm", tmp_path)
    (source := tmp_path / "in.jsonl").write_text('{"prompt": [5, 6], "max_tokens": 1}')

    def flags(model):
        return "generate", model, "--device", "cpu", "--input", source, "--output", model / "out"

    output(*flags(reference), "--quantize", "fp8")
    assert "flag that changes a reply" in refusal(*flags(reference))
    output(*flags(folder))
    save(tensors | {f"{DOWN}.weight": tensors[f"{DOWN}.weight"][::-1]}, folder)
    assert "another model" in refusal(*flags(folder))
