"""A damaged file gives the command's usual result, or a refusal that names it."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest

from stepgraph.runtime.files import MAX_BULK_BYTES, MAX_BYTES

from support.checkpoints import save_random, save_tokenizer
from support.commands import command, output, places

STORED = Path(__file__).parents[2] / "stored"
SHARD, INDEX = "model-1.safetensors", "model.safetensors.index.json"
GENERATE = "generate", ".", "--prompt", "a b", "--max-tokens", 3, "--device", "cpu"
SMALL = "--device", "cpu", "--query-heads", 2, "--kv-heads", 1, "--head-dim", 8
# Each file, a command that reads it, and the most bytes that it may have.
READERS = {
    "config.json": (GENERATE, MAX_BYTES),
    "generation_config.json": (GENERATE, MAX_BYTES),
    "tokenizer_config.json": (GENERATE, MAX_BYTES),
    "special_tokens_map.json": (GENERATE, MAX_BYTES),
    "tokenizer.json": (GENERATE, MAX_BULK_BYTES),
    INDEX: (GENERATE, MAX_BYTES),
    SHARD: (GENERATE, None),
    "lengths.json": (("bench", "lengths", "lengths.json", *SMALL), MAX_BYTES),
    "bench-v1.json": (("bench", "show", "bench-v1.json"), MAX_BULK_BYTES),
    "profile-v1.json": (("profile", "--load", "profile-v1.json"), MAX_BULK_BYTES),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = save_random("llama", tmp_path_factory.mktemp("llama"), shards=2)
    save_tokenizer(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    (folder / "lengths.json").write_text('{"lengths": [5, 40]}')
    for name in "bench-v1.json", "profile-v1.json":
        shutil.copy(STORED / name, folder)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(original, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(original, tmp_path / "copy"))


def refused(name):
    ran = command(*READERS[name][0])
    assert ran.status == 2, ran.out
    return ran.err.splitlines()[-1]


def rewritten(change):
    return lambda path: path.write_bytes(change(path.read_bytes()))


def replaced(make):
    return lambda path: (path.unlink(), make(path))


DAMAGE = {
    "empty": rewritten(lambda raw: b""),
    "cut short": rewritten(lambda raw: raw[:-3]),
    "zeroed": rewritten(lambda raw: bytes(len(raw))),
    "inverted": rewritten(lambda raw: bytes(255 - each for each in raw[:4096])),
    "a web page": rewritten(lambda raw: b"<!DOCTYPE html>\n<title>Not found</title>\n"),
    "a Git LFS pointer": rewritten(lambda raw: b"version git-lfs/spec/v1\noid sha256:ab\n"),
    "nested": rewritten(lambda raw: b'{"model":' * 100_000),
    "a long number": rewritten(lambda raw: b'{"a": %s}' % (b"9" * 10_000)),
    "another type": rewritten(lambda raw: b"[null]"),
    "a folder": replaced(Path.mkdir),
    "a link to nothing": replaced(lambda path: path.symlink_to("gone")),
    "a link to itself": replaced(lambda path: path.symlink_to(path.name)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", READERS)
def test_a_file_that_is_wholly_damaged_is_named(name, original):
    for kind, damage in DAMAGE.items():
        damage(path := Path(name))
        assert name in refused(name), kind
        path.rmdir() if kind == "a folder" else path.unlink()
        shutil.copy(original / name, path)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, (_, most) in READERS.items() if most])
def test_a_file_past_its_limit(name):
    with open(name, "r+b") as file:
        file.truncate(READERS[name][1] + 1)
    assert f"{name} is over the limit of {READERS[name][1] >> 20} MiB" in refused(name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("config.json", "rope_parameters"),
        ("generation_config.json", "eos_token_id"),
        (INDEX, "weight_map"),
        ("lengths.json", "lengths"),
        ("bench-v1.json", "cases"),
    ],
)
def test_a_key_with_two_values(name, key):
    text = Path(name).read_text()
    Path(name).write_text(text.replace("{", f'{{"{key}": [1],', 1))
    assert f"{name}: '{key}' is given twice" in refused(name)
    Path(name).write_text(text.replace("{", f'{{"{key}": {json.dumps(json.loads(text)[key])},', 1))
    assert command(*READERS[name][0]).status == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer_config.json"])
def test_a_wrong_value_is_refused_or_changes_nothing(name):
    expected, content = output(*GENERATE), json.loads(Path(name).read_text())
    for owner, key in list(places(content)):
        right = owner[key]
        # Any text is a right value for a special token, which transformers then adds.
        mistyped = False if key == "bos_token" else "false"
        for owner[key] in mistyped, float("nan"), 10**30:
            Path(name).write_text(json.dumps(content))
            ran = command(*GENERATE)
            assert ran.status == 2 or ran[:2] == (0, expected), (key, owner[key])
        owner[key] = right


@pytest.mark.slow
def test_a_flipped_bit_in_a_header_is_refused_or_changes_nothing():
    expected, raw, draw = output(*GENERATE), Path(SHARD).read_bytes(), random.Random(0)
    for place in draw.sample(range(8 + int.from_bytes(raw[:8], "little")), 24):
        damaged = bytearray(raw)
        damaged[place] ^= 1 << draw.randrange(8)
        Path(SHARD).write_bytes(damaged)
        ran = command(*GENERATE)
        assert ran.status == 2 or ran[:2] == (0, expected), place


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_weights_that_are_not_finite(dtype):
    files = pytest.importorskip("safetensors.numpy")
    tensors = files.load_file(SHARD)
    tensors["model.norm.weight"] = gain = tensors["model.norm.weight"].astype(dtype)
    for gain[7] in np.nan, -np.nan, np.inf, -np.inf:
        files.save_file(tensors, SHARD)
        assert f"{SHARD}: model.norm.weight holds NaN or infinity" in refused(SHARD)


def test_a_missing_shard_shows_before_any_weight_is_read(monkeypatch):
    monkeypatch.delattr("stepgraph.engine.loading.files.Checkpoint.read")
    Path(SHARD).unlink()
    assert f"{SHARD}: No such file" in refused(SHARD)


def test_a_tokenizer_that_fails_only_in_use():
    content = json.loads(Path("tokenizer.json").read_text())
    content["post_processor"]["special_tokens"] = {}
    Path("tokenizer.json").write_text(json.dumps(content))
    ran = command(*GENERATE, "--raw")
    assert (ran.status, ran.out) == (2, "")
    assert "tokenizer.json is not a working tokenizer" in ran.err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "never reads the messages"),
        (b"{{ bos_token }}\n", "never reads the messages"),
        ("{{ messages }}".encode("utf-16"), "chat_template.jinja: not utf-8 text"),
    ],
)
@pytest.mark.slow
def test_a_damaged_chat_template(content, message):
    Path("chat_template.jinja").write_bytes(content)
    assert message in refused("tokenizer_config.json")


def test_a_byte_order_mark_changes_nothing():
    expected = output(*GENERATE)
    template = json.loads(Path("tokenizer_config.json").read_text())["chat_template"]
    Path("chat_template.jinja").write_text(template)
    for path in *Path().glob("*.json"), Path("chat_template.jinja"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig")
    assert output(*GENERATE) == expected
