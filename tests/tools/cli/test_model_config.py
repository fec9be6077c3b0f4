"""The shape that the commands read from a model's config.json and from flags."""

import json
import sys
from collections import Counter

import pytest

import stepgraph as sg
from stepgraph.tools.cli.shape_flags import shape_from_flags
from stepgraph.tools.shape import Shape

from support.commands import output, refusal

BASE = {"num_attention_heads": 32, "hidden_size": 4096, "num_hidden_layers": 4}
WINDOWED = BASE | {"sliding_window": 64}


def read(tmp_path, config, **flags):
    (tmp_path / "config.json").write_text(json.dumps(config))
    return shape_from_flags(tmp_path / "config.json", **flags)


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        (BASE, {"kv_heads": 32, "head_dim": 128, "dtype": "bfloat16", "windows": (None,) * 4}),
        (BASE | {"num_key_value_heads": 8, "head_dim": 64}, {"kv_heads": 8, "head_dim": 64}),
        (BASE | {"num_key_value_heads": None, "head_dim": None}, {"kv_heads": 32, "head_dim": 128}),
        (BASE | {"torch_dtype": "float16"}, {"dtype": "float16"}),
        ({"text_config": BASE, "dtype": "float32"}, {"query_heads": 32, "dtype": "float32"}),
        ({"n_head": 12, "n_embd": 768, "n_layer": 2}, {"query_heads": 12, "head_dim": 64}),
        (BASE | {"multi_query": True, "num_kv_heads": 32}, {"kv_heads": 1}),
        (BASE | {"attn_logit_softcapping": 50.0, "alibi": True}, {"soft_cap": 50, "alibi": True}),
        (BASE | {"v_head_dim": 64}, {"value_dim": 64}),
        (BASE | {"model_type": "own", "auto_map": {"AutoConfig": "a.B"}}, {"head_dim": 128}),
        ({"model_type": "own", "text_config": {"model_type": "mistral"}}, {"kv_heads": 8}),
        ({"model_type": "llava", "text_config": {"model_type": "gemma"}}, {"head_dim": 256}),
        ({"model_type": "mpt"}, {"alibi": True}),
        ({"model_type": "falcon"}, {"query_heads": 71, "kv_heads": 1}),
        ({"model_type": "dbrx", "attn_config": {"kv_n_heads": 8}}, {"kv_heads": 8}),
        (WINDOWED, {"windows": (64,) * 4}),
        (WINDOWED | {"use_sliding_window": False}, {"windows": (None,) * 4}),
        (WINDOWED | {"max_window_layers": 3}, {"windows": (None, None, None, 64)}),
        (WINDOWED | {"model_type": "gemma2"}, {"windows": (64, None, 64, None)}),
        (WINDOWED | {"sliding_window_pattern": 3}, {"windows": (64, 64, None, 64)}),
        (
            WINDOWED | {"layer_types": ["full_attention", "mamba", *["sliding_attention"] * 2]},
            {"windows": (None, 64, 64)},
        ),
    ],
)
def test_reads(tmp_path, config, fields):
    shape = read(tmp_path, config)
    assert {name: getattr(shape, name) for name in fields} == fields


def test_flags_override_the_file_and_the_defaults(tmp_path):
    shape = read(tmp_path, BASE | {"alibi": True}, kv_heads=2)
    assert (shape.kv_heads, shape.alibi, len(shape.windows)) == (2, True, 4)
    assert shape_from_flags(head_dim=64) == Shape(head_dim=64)


MIXED = {"model_type": "mimo_v2_flash", "num_hidden_layers": 3, "sliding_window": 32}
MIXED |= {"num_attention_heads": 4, "num_key_value_heads": 1, "head_dim": 24, "v_head_dim": 8}
MIXED |= {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
# Settings, and how many layers have each (query heads, KV heads, head size, window).
FAMILIES = {
    "mimo_v2_flash": ({"sliding_window": 64}, {(64, 4, 192, None): 9, (64, 8, 192, 64): 39}),
    "gemma4_text": ({}, {(8, 4, 256, 512): 25, (8, 4, 512, None): 5}),
    "laguna": (
        {"num_hidden_layers": 3, "num_attention_heads_per_layer": [48, 64, 64]},
        {(48, 8, 128, None): 1, (64, 8, 128, None): 2},
    ),
    "jamba": ({}, {(32, 8, 128, None): 4}),
    "bamba": ({"attn_layer_indices": [9, 18]}, {(32, 8, 128, None): 2}),
    "zamba2": ({}, {(32, 32, 160, None): 9}),
    "recurrent_gemma": ({}, {(10, 10, 256, 2048): 8}),
    "gpt_neo": ({}, {(16, 16, 128, None): 12, (16, 16, 128, 256): 12}),
    "jetmoe": ({}, {(32, 16, 128, None): 12}),
    "mllama_text_model": ({}, {(32, 8, 128, None): 32}),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_layer_has_its_own_shape(tmp_path, family):
    settings, wanted = FAMILIES[family]
    layers = read(tmp_path, {"model_type": family, **settings}).layers()
    assert Counter((x.query_heads, x.kv_heads, x.head_dim, *x.windows) for x in layers) == wanted


@pytest.mark.slow
@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"jetmoe", "mllama_text_model"}))
def test_they_are_the_shapes_of_transformers_projections(tmp_path, family, torch):
    from transformers import AutoConfig, AutoModel

    layers = read(tmp_path, {"model_type": family, **FAMILIES[family][0]}).layers()
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(tmp_path))
    theirs = [
        (x.q_proj.out_features, x.k_proj.out_features)
        for _, x in model.named_modules(remove_duplicate=False)
        if hasattr(x, "q_proj")
    ]
    assert [(x.query_heads * x.head_dim, x.kv_heads * x.head_dim) for x in layers] == theirs


def test_unlike_layers_are_profiled_in_their_order(device, tmp_path, monkeypatch):
    monkeypatch.setattr("stepgraph.tools.profiling.limits.read_bandwidth", lambda device: 1e11)
    read(tmp_path, MIXED)
    sizes = "--batch", 1, "--length", 48, "--layers", 4, "--replays", 1, "--device", device
    output("profile", "--config", tmp_path, *sizes, "--json", tmp_path / "p.json")
    found = sg.Profile.load(tmp_path / "p.json")
    assert "3 with 4/2 heads of 24/8, bfloat16, pages of 16; 1 with 4/1 heads" in found.title
    # 32 tokens of two KV heads or 48 of one, at 64 bytes each. Queries and results are under 1 KiB.
    assert [node.bytes >> 10 for node in found.nodes if node.kernel == "split"] == [4, 3, 4, 4]


@pytest.mark.slow
def test_inspect_shows_each_shape(tmp_path):
    read(tmp_path, MIXED)
    text = output("inspect", "--config", tmp_path, "--arch", "sm_90", "--ptx", tmp_path)
    assert "4/2 heads of 24/8" in text and "4/1 heads of 24/8" in text
    assert len({path.read_text() for path in tmp_path.glob("[12]/split.*.ptx")}) == 2


def test_a_command_for_one_shape_needs_flags_to_choose_it(tmp_path):
    assert not read(tmp_path, MIXED, kv_heads=2).unlike
    error = refusal("bench", "sweep", "--config", tmp_path, "--value-dim", 24)
    assert "the model's layers differ: 2 with 4/2 heads" in error


def test_without_transformers_the_settings_are_read_as_written(tmp_path, monkeypatch, capsys):
    written = {"model_type": "llama", "num_key_value_heads": 4, "head_dim": 64}
    (tmp_path / "config.json").write_text(json.dumps(BASE | written))
    expected = shape_from_flags(tmp_path)
    assert not capsys.readouterr().err
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert shape_from_flags(tmp_path) == expected
    assert "pip install transformers" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_takes_the_folder_and_files_that_windows_saved(tmp_path, encoding):
    text = json.dumps(BASE, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert shape_from_flags(tmp_path).kv_heads == 32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "line 1: not valid JSON"),
        (b'{\n"a": 1,\n}', "not valid JSON"),
        (b"\x80\xff\xfe", "not utf-8 text, at byte 0"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="nested"),
        ([1], "must hold a JSON object"),
        ({}, "there is no num_attention_heads"),
        (BASE | {"num_attention_heads": "32"}, "num_attention_heads must be a positive integer"),
        (BASE | {"num_key_value_heads": 0}, "num_key_value_heads must be a positive integer"),
        (BASE | {"num_hidden_layers": 10**12}, "num_hidden_layers must be at most"),
        (BASE | {"hidden_size": 100}, "no multiple of the 32 heads"),
        (BASE | {"model_type": "own", "swa_head_dim": 64}, "'swa_head_dim' may change a layer's"),
        (BASE | {"multi_query_group_num": 2}, "'multi_query_group_num' may change"),
        (BASE | {"attn_layer_period": 8}, "'attn_layer_period' may change"),
        ({"model_type": "gpt2", "n_layer": 10**12}, "num_hidden_layers must be at most"),
        ({"model_type": "bart", "is_encoder_decoder": False}, "has an encoder"),
        ({"model_type": "llama4_text"}, "layer_types has 'chunked_attention'"),
        (
            {"model_type": "gemma4_text", "global_head_dim": 1024},
            "in 5 of its 30 layers: head_dim must be a multiple of 8 up to 576",
        ),
        (BASE | {"kv_lora_rank": 512}, "latent attention"),
        (BASE | {"layer_types": ["full_attention"]}, "layer_types must be a list of the 4"),
        (BASE | {"layer_types": [[]] * 4}, "layer_types has []"),
        (BASE | {"layer_types": ["mamba"] * 4}, "no attention layer"),
        (BASE | {"attn_logit_softcapping": "x"}, "attn_logit_softcapping must be"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, content, message):
    path = tmp_path / "config.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    error = refusal("inspect", "--config", path)
    assert str(path) in error
    assert message in error


def test_a_missing_file_is_named(tmp_path):
    assert "config.json: No such file" in refusal("inspect", "--config", tmp_path)
