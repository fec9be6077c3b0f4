"""Each row of the table of limits in docs/supported.md, at its limit and past it."""

import io
import itertools
import json
import sys

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.loading.architecture import read_architecture
from stepgraph.tools.bench.results import load_report
from stepgraph.tools.cli.lengths.file import read_lengths
from stepgraph.tools.cli.shape_flags import shape_from_flags

from support.checkpoints import SIZES, save_random, save_tokenizer
from support.commands import command, output, refusal

LEAST = {"query_heads": 1, "kv_heads": 1, "head_dim": 8, "max_batch": 1, "max_length": 1}
LEAST |= {"page_size": 1024, "dtype": "float32", "device": "cpu"}
SMALL = "--device", "cpu", "--query-heads", 1, "--kv-heads", 1, "--head-dim", 8
LLAMA = SIZES | {"model_type": "llama"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = save_random("llama", tmp_path_factory.mktemp("llama"))
    save_tokenizer(folder)
    (folder / "config.json").write_text(
        json.dumps(LLAMA | {"max_position_embeddings": 10**12, "tie_word_embeddings": True})
    )
    return folder


@pytest.mark.parametrize(
    ("name", "most"), [("max_batch", 2**20), ("max_length", 2**29), ("query_heads", 4096)]
)
def test_an_attention_object(name, most):
    with sg.DecodeAttention(**LEAST | {name: most}) as attention:
        attention.update([1], [[0]])
        pages = np.full((1, 1024, 1, 8), 3, np.float32)
        q = np.ones((1, most if name == "query_heads" else 1, 8), np.float32)
        assert (np.asarray(attention(q, pages, pages)) == 3).all()
    past = LEAST | {name: most + 1}
    with pytest.raises(ValueError, match=f"{name} must be from 1 to {most:,}"):
        sg.DecodeAttention(**past)
    with pytest.raises(ValueError, match=f"{name} must be from 1 to {most:,}"):
        sg.PrefillAttention(**past, max_tokens=1)


def test_the_queries_of_a_step():
    shape = LEAST | {"query_heads": 4096}
    sg.Attention(**shape, max_tokens=2**17).close()
    for make in sg.Attention, sg.Attention.workspace_size, sg.PrefillAttention:
        with pytest.raises(ValueError, match="times query_heads must be at most 536,870,912"):
            make(**shape, max_tokens=2**17 + 1)


def test_a_mixed_steps_queries_tree_and_ranges():
    attention = sg.Attention(**LEAST | {"max_length": 64}, max_tokens=64)
    q, pages = np.ones((65, 1, 8), np.float32), np.full((1, 1024, 1, 8), 3, np.float32)
    step, tree = ([64], [[0]], [0, 64]), np.ones((64, 65), bool)
    ranges = np.tile([-(2**63), 2**63 - 1], (65, 1))
    attention.update(*step, key_ranges=ranges[:64])
    assert np.allclose(attention(q[:64], pages, pages, tree_mask=tree[:, :64]), 3)
    with pytest.raises(ValueError, match="q has 65 tokens, but max_tokens is 64"):
        attention(q, pages, pages)
    with pytest.raises(ValueError, match="n from 1 to 64"):
        attention(q[:64], pages, pages, tree_mask=tree)
    with pytest.raises(ValueError, match="key_ranges has 65 tokens, but max_tokens is 64"):
        attention.update(*step, key_ranges=ranges)


def test_a_score():
    sg.Score("s".ljust(8192))
    with pytest.raises(ValueError, match="expression may have up to 8,192 characters"):
        sg.Score("s".ljust(8193))


def test_sparse_attention():
    def attend(lists, top, slots, slot=0):
        q = np.broadcast_to(np.ones(8, np.float32), (lists, 1, 8))
        pages = np.broadcast_to(np.full(8, 3, np.float32), (slots // 16, 16, 1, 8))
        return sg.sparse_attention(q, pages, pages, np.broadcast_to(slot, (lists, top)))

    assert (attend(1, 1, 2**32, 2**32 - 1) == 3).all()
    with pytest.raises(ValueError, match="at most 4,294,967,296 slots"):
        attend(1, 1, 2**32 + 16)
    for lists, top in (2**20 + 1, 1), (1, 2**29 + 1):
        with pytest.raises(ValueError, match="at most 1,048,576 lists and 536,870,912 entries"):
            attend(lists, top, 16)


def test_a_pool_and_its_batch():
    assert sg.PagePool(1, 16).batch(2**20).max_batch == 2**20
    with pytest.raises(ValueError, match=r"max_batch must be .*1,?048,?576"):
        sg.PagePool(1, 16).batch(2**20 + 1)
    with pytest.raises(ValueError, match=r"pages must be .*67,?108,?864"):
        sg.PagePool(2**26 + 1, 16)


def test_the_steps_to_follow():
    with sg.follow(10_000):
        pass
    with pytest.raises(ValueError, match="steps must be from 1 to 10,000"):
        sg.follow(10_001)
    assert "10000" in refusal("profile", "--steps", 10_001, __file__)


def test_the_table():
    shape = LEAST | {"max_batch": 2**20, "max_length": 2**20}
    assert sg.DecodeAttention.workspace_size(**shape) > 0
    with pytest.raises(ValueError, match="table, must be at most 1,073,741,824"):
        sg.DecodeAttention(**shape | {"max_length": 2**20 + 1})


@pytest.mark.parametrize(
    "words",
    [
        ("inspect",),
        ("cache", "fill", "--arch", "sm_90"),
        ("profile", "--device", "cpu"),
        ("bench", "sweep", "--device", "cpu"),
    ],
    ids=lambda words: words[0],
)
@pytest.mark.parametrize(
    ("flag", "most"),
    [("--query-heads", 4096), ("--head-dim", 576), ("--query-tokens", 16), ("--page-size", 2**29)],
)
@pytest.mark.slow
def test_the_shape_flags(words, flag, most):
    assert f"to {most:,}, got {most + 8}" in refusal(*words, flag, most + 8)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("bench", "sweep", "--batch", 2**20 + 1), "up to 1,048,576"),
        (("bench", "sweep", "--length", 2**29 + 1), "up to 536,870,912"),
        (("bench", "sweep", "--page-size", 2**29, "--length", 1), "raise --max-mb"),
        (("bench", "sweep", "--batch", "1024k", "--length", "1,32k", "--max-mb", "inf"), "table"),
        (("profile", "--batch", 2**20 + 1), "1048576"),
        (("profile", "--length", 2**29 + 1), "536,870,912"),
        (("profile", "--layers", 4097), "4096"),
    ],
)
@pytest.mark.slow
def test_the_size_flags(words, message):
    assert message in refusal(*words, *SMALL)


def test_a_batch_too_large_to_widen_has_the_other_columns(tmp_path, monkeypatch):
    monkeypatch.setattr("stepgraph.tools.bench.suites.decode.WIDE_LIMITS", {"max_length": 2**29})
    (tmp_path / "lengths").write_text("1 2 3")
    saved = "--json", tmp_path / "b.json"
    output("bench", "lengths", tmp_path / "lengths", *SMALL, "--page-size", 1, *saved)
    (result,) = load_report(tmp_path / "b.json").cases
    assert set(result.cells) == {"read", "ours", "chained", "append", "plan"}


@pytest.mark.slow
def test_the_lengths_in_a_file(tmp_path):
    (path := tmp_path / "lengths").write_text("7," * (2**20 - 1) + str(2**29))
    found = read_lengths(path)
    assert (len(found), found[0], found[-1]) == (2**20, 7, 2**29)
    for text in "7," * (2**20 + 2), json.dumps([7] * (2**20 + 1)):
        path.write_text(text)
        assert "up to 1,048,576 lengths" in refusal("bench", "lengths", path, *SMALL)
    path.write_text(str(2**29 + 1))
    assert "from 0 to 536,870,912" in refusal("profile", "--lengths", path, *SMALL)


@pytest.mark.parametrize("line", ["7\n", '{"length": 7}\n'])
def test_the_lines_of_a_lengths_file(tmp_path, monkeypatch, line):
    monkeypatch.setattr("stepgraph.tools.cli.lengths.values.MAX_BATCH", 50)
    (path := tmp_path / "lengths").write_text(line * 50)
    assert read_lengths(path) == [7] * 50
    for count, message in (51, "up to 50 lengths"), (2**20 + 1025, "limit of 1,049,600 lines"):
        path.write_text(line * count)
        with pytest.raises(ValueError, match=message):
            read_lengths(path)


@pytest.mark.slow
def test_a_file_of_the_largest_size_is_read_and_an_endless_one_is_not(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA).ljust(64 << 20))
    assert shape_from_flags(tmp_path).query_heads == 4
    assert "over the limit of 64 MiB" in refusal("inspect", "--config", "/dev/zero")


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("num_hidden_layers", 4096),
        ("num_attention_heads", 4096),
        ("head_dim", 256),
        ("hidden_size", 32768),
        ("intermediate_size", 262144),
        ("vocab_size", 327680),
    ],
)
def test_a_models_sizes(name, most):
    at = read_architecture(LLAMA | {name: most})
    assert most in (len(at.windows), *vars(at).values())
    with pytest.raises(ValueError, match=f"{name} .*({most}|{most:,})"):
        read_architecture(LLAMA | {name: most + 8})


@pytest.mark.parametrize(
    ("name", "most"), [("num_local_experts", 256), ("num_experts_per_tok", 32)]
)
def test_a_models_experts(name, most):
    config = SIZES | {"model_type": "mixtral", "num_local_experts": 256, "num_experts_per_tok": 2}
    experts = read_architecture(config | {name: most}).blocks.experts
    assert most in (experts.count, experts.top_k)
    with pytest.raises(ValueError, match=f"{most + 1} is not supported: it must be up to {most}"):
        read_architecture(config | {name: most + 1})


def test_a_models_rows_and_a_requests_options(folder):
    with pytest.raises(ValueError, match="max_batch must be from 1 to 512"):
        sg.Model.load(folder, device="cpu", max_batch=513)
    model = sg.Model.load(folder, device="cpu", max_length=16)
    request = model.submit([5], max_tokens=1, top_logprobs=20, stop_tokens=range(32))
    model.step(256)
    assert len(request.wait().top_logprobs[0]) == 20
    with pytest.raises(ValueError, match="top_logprobs must be from 0 to 20"):
        model.submit([5], top_logprobs=21)
    model.submit([5], stop=["a"] * 1024)
    with pytest.raises(ValueError, match="stop may hold up to 1,024 strings"):
        model.submit([5], stop=["a"] * 1025)
    with pytest.raises(ValueError, match="tokens must be from 1 to 256"):
        model.step(257)


@pytest.mark.slow
def test_a_line_of_a_prompts_file(folder, tmp_path):
    files = "--input", tmp_path / "prompts", "--output", tmp_path / "replies"
    generate, line = ("generate", folder, "--device", "cpu", "--max-tokens", 1), '{"prompt": [5]}'
    (tmp_path / "prompts").write_text(f"{line}\n{line.ljust(64 << 20)}\n")
    assert "line 2: over the limit of 64 MiB" in refusal(*generate, *files)
    (tmp_path / "prompts").write_text(f"{line}\n{line.ljust(64 << 20)}")
    assert command(*generate, *files)[0] == 0
    assert len((tmp_path / "replies").read_text().splitlines()) == 2


@pytest.mark.slow
def test_a_models_length_and_batch(folder):
    model = sg.Model.load(folder, device="cpu", max_length=2**24, cache_tokens=16)
    assert len(model.submit([5, 6], max_tokens=2, stop_tokens=[]).wait().tokens) == 2
    generate = "generate", folder, "--device", "cpu", "--max-tokens", 1, "--max-length"
    assert "from 2 to 16,777,216" in refusal(*generate, 2**24 + 1, "--prompt", "a")
    prompts = ["--raw", *["--prompt", "a"] * 512]
    one = output(*generate, 8, *prompts[:3])
    assert output(*generate, 8, *prompts) == "\n".join([one] * 512)
    assert "up to 512 times" in refusal(*generate, 8, *prompts, "--prompt", "a")


def test_a_cache_that_cannot_fit_is_refused_before_the_weights_are_looked_for(tmp_path):
    large = {"num_hidden_layers": 4096, "num_key_value_heads": 4, "max_position_embeddings": 2**24}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | large))
    with pytest.raises(MemoryError, match="536,870,912 tokens: lower max_length or max_batch"):
        sg.Model.load(tmp_path, device="cpu", max_batch=32, max_length=2**24)


def test_a_prompt(folder):
    model = sg.Model.load(folder, device="cpu", max_length=16)
    assert len(model.submit([5] * 15).wait().tokens) == 1
    for prompt, message in (
        ("a" * 1024, "has 1,025 tokens"),
        ("a" * 1025, "has 1,025 characters, over 64 for each token"),
        ([{"role": "user", "content": "a" * 1025}], "characters, over 64 for each token"),
        (itertools.repeat(5), "has at least 17 tokens"),
    ):
        with pytest.raises(ValueError, match=message):
            model.submit(prompt)
    with pytest.raises(ValueError, match="up to 32 tokens"):
        model.submit([5], stop_tokens=itertools.repeat(5))
    with pytest.raises(ValueError, match="temperature must be from 0"):
        model.submit([5], temperature=10**400)


@pytest.mark.slow
def test_standard_input(folder, monkeypatch):
    def generate(text, *prompts):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text), "utf-8"))
        return command("generate", folder, "--device", "cpu", "--max-tokens", 4, "--raw", *prompts)

    assert "over the limit of 67,108,864" in generate(b"a" * (2**26 + 1), "--prompt", "-").err
    assert "standard input, which is empty" in generate(b"", "--prompt", "-").err
    twice = generate(b"a b", *["--prompt", "-"] * 2)
    assert twice[:2] == (0, generate(b"", *["--prompt", "a b"] * 2).out)
