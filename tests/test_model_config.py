"""The shape that the commands read from a model's config.json and from flags."""

import json

import pytest
from commands import refusal

from stepgraph.tools.shape import Shape, shape_from_flags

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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_takes_the_folder_and_files_that_windows_saved(tmp_path, encoding):
    text = json.dumps(BASE, indent=1).replace("\n", "\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert shape_from_flags(tmp_path).kv_heads == 32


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
