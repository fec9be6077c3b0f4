"""`stepgraph generate --input --output`: its two files, and runs that are taken up again."""

import fcntl
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

import stepgraph as sg
from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.loading.files import Checkpoint

from support.checkpoints import save_random, save_tokenizer
from support.commands import command, refusal

pytestmark = pytest.mark.slow

USER, SYSTEM = {"role": "user", "content": "b\u2028é"}, {"role": "system", "content": "c"}
LINES = [
    {"prompt": "b\u2028é", "id": "[bold]é", "max_tokens": 5},
    {"messages": [SYSTEM, USER], "prompt": None, "top_k": None},
    {"prompt": [5, 6], "seed": 0, "id": 7},
]
SOURCE, TARGET = Path("prompts.jsonl"), Path("replies.jsonl")
FILES = "--input", SOURCE, "--output", TARGET
SAMPLING = "--max-tokens", 2, "--temperature", 2, "--seed", 10
RUN = "generate", "model", *FILES, *SAMPLING, "--device", "cpu"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    save_tokenizer(folder := save_random("llama", tmp_path_factory.mktemp("llama")))
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}{{ m.content }}{% endfor %}{{ mark }}"
    )
    return folder


@pytest.fixture(autouse=True)
def files(original, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(original, "model")
    write(LINES)


def write(lines):
    SOURCE.write_text("".join(json.dumps(x, ensure_ascii=False) + "\n" for x in lines), "utf-8")


def replies(*flags):
    ran = command(*RUN, *flags)
    assert ran[:2] == (0, ""), ran.err
    return sorted(map(json.loads, TARGET.read_text().splitlines()), key=lambda x: x["index"])


def refused_intact(*flags):
    before = TARGET.read_bytes()
    message = refusal(*RUN, *flags)
    assert TARGET.read_bytes() == before
    return message


def test_each_reply_is_that_of_submit(device):
    model = sg.Model.load("model", device=device, dtype="float32")
    options = {"max_tokens": 2, "temperature": 2}
    expected = [
        model.submit([USER], **options | {"max_tokens": 5}, seed=10).wait(),
        model.submit([SYSTEM, USER], **options, seed=11).wait(),
        model.submit([5, 6], **options, seed=0).wait(),
    ]
    found = replies("--device", device, "--dtype", "float32", "--max-batch", 2)
    assert [(x["index"], x["id"]) for x in found] == [(0, "[bold]é"), (1, None), (2, 7)]
    assert [(x["text"], x["tokens"], x["reason"], x["prompt_length"]) for x in found] == [
        (x.text, x.tokens, x.reason, len(x.prompt_tokens)) for x in expected
    ]
    assert json.loads(TARGET.read_text().splitlines()[0])["index"] == 1  # which ended first


def test_log_probabilities_penalties_and_batch_invariance():
    write([{"prompt": [5, 6, 7], "max_tokens": 0}, {"prompt": [8, 9], "top_logprobs": 2}])
    options = {"prompt_logprobs": True, "min_p": 0.5, "repetition_penalty": 2, "temperature": 2}
    model = sg.Model.load("model", device="cpu", batch_invariant=True)
    scored = model.submit([5, 6, 7], max_tokens=0, **options).wait()
    made = model.submit([8, 9], max_tokens=2, top_logprobs=2, seed=11, **options).wait()
    flags = "--prompt-logprobs", "--min-p", 0.5, "--repetition-penalty", 2
    first, second = replies(*flags, "--batch-invariant", "--cache-tokens", 16)
    assert (first["prompt_logprobs"], "logprobs" in first) == (scored.prompt_logprobs, False)
    assert (second["tokens"], second["logprobs"]) == (made.tokens, made.logprobs)
    assert second["top_logprobs"] == json.loads(json.dumps(made.top_logprobs))
    assert "made with another" in refused_intact(*flags)
    assert "line 1: max_tokens must be at least 1, or 0 with" in refused_intact()
    assert "need --input" in refusal("generate", "model", "--prompt", "a", "--logprobs")
    write([{"prompt": [5] * 20}])
    assert "needs 21 tokens of cache, but --cache-tokens is 16" in refused_intact(
        "--cache-tokens", 16
    )


def test_system_raw_stop_and_template():
    write([{"prompt": "a"}, {"messages": [SYSTEM, USER], "template": {"mark": "aaaa"}}])
    assert [x["prompt_length"] for x in replies("--system", "bb")] == [3 + 2, 2 + 7 + 4]
    TARGET.unlink()
    write([{"prompt": "abc", "max_tokens": 9}])
    (whole,) = replies("--raw")
    TARGET.unlink()
    (cut,) = replies("--raw", "--stop", "never", "--stop", stop := whole["text"][-2:])
    assert (cut["prompt_length"], cut["reason"]) == (4, "stop")
    assert cut["text"] == whole["text"].partition(stop)[0]


def test_a_file_as_users_save_it():
    expected, clean = replies(), SOURCE.read_bytes()
    for saved in (
        b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n"),
        b"\n \t\n" + clean.replace(b"\n", b"\n\n"),
        clean.replace(b"\n", b"\r").rstrip(),
        clean.replace(b"\n", b"\n\xef\xbb\xbf"),  # files joined by cat
        "\n".join(json.dumps(x, sort_keys=True) for x in LINES).encode(),
    ):
        TARGET.unlink()
        SOURCE.write_bytes(saved)
        assert replies() == expected


def test_keys_that_are_not_read_are_named_as_text():
    write([{"prompt": "a", "max_token": 1, "[red]\x1b": 2}])
    assert "not read: 'max_token', '[red]\\x1b'." in command(*RUN).err


@pytest.mark.parametrize(
    ("line", "flags", "message"),
    [
        (b'{"prompt": "a"', (), "not valid JSON at column 15"),
        (b'{"prompt": "\xe9"}', (), "not utf-8 text"),
        (b'["a"]', (), "must hold a JSON object"),
        (b"[" * 100_000, (), "nested too deeply"),
        (b'{"prompt": "a", "prompt": "b"}', (), "'prompt' is given twice"),
        (b'{"text": "a"}', (), 'either "prompt" or "messages", but has [\'text\']'),
        (b'{"prompt": ""}', (), '"prompt" must hold text'),
        (b'{"messages": "a"}', (), '"messages" must be a list'),
        (b'{"messages": [{"content": "a"}]}', (), 'a mapping with a "role"'),
        (b'{"prompt": "a", "top_k": "5"}', (), "top_k must be an integer"),
        (b'{"prompt": "\\ud800"}', (), "not valid Unicode"),
        (b'{"prompt": [301]}', (), "must be from 0 to 300"),
        (b'{"prompt": "aaaaaaaa"}', ("--max-length", 8), "no room for a reply"),
        (b'{"prompt": [5]}', ("--system", "a"), "--system needs text or messages"),
        (b'{"prompt": [{"role": "user", "content": "a"}]}', ("--raw",), "which --raw turns off"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_before_the_weights_load(line, flags, message, monkeypatch):
    monkeypatch.delattr(Checkpoint, "read")
    SOURCE.write_bytes(b'{"prompt": "a"}\n\n' + line + b"\n")
    found = refusal(*RUN, *flags)
    assert found.startswith("stepgraph: prompts.jsonl, line 3: ")
    assert message in found
    assert not TARGET.exists()


def test_paths_and_flags_that_are_refused():
    before = SOURCE.read_bytes()
    Path("link").symlink_to(SOURCE), os.link(SOURCE, "hard"), os.mkfifo("pipe")
    for same in SOURCE, "link", "hard":
        assert "would overwrite --input" in refusal(*RUN, "--output", same)
    assert SOURCE.read_bytes() == before
    assert "--input must be a file" in refusal(*RUN, "--input", "pipe")
    assert "--output must be a file" in refusal(*RUN, "--output", "pipe")
    assert "missing: No such file" in refusal(*RUN, "--input", "missing")
    for flags in (), FILES[:2], FILES[2:], (*FILES, "--prompt", "a"):
        assert "either --prompt, or both" in refusal("generate", "model", *flags)
    assert "--max-batch is for" in refusal("generate", "model", "--prompt", "a", "--max-batch", 1)
    SOURCE.write_text("\n")
    assert "prompts.jsonl has no prompts" in refusal(*RUN)


def test_a_run_killed_anywhere_is_taken_up_again():
    expected, whole = replies(), TARGET.read_bytes()
    line = whole.index(b"\n") + 1
    for size in 0, 1, line - 9, line - 1, line, line + 40, len(whole) - 2, len(whole) - 1:
        TARGET.write_bytes(whole[:size])
        assert replies("--max-batch", 1) == expected, size
        assert TARGET.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])


def test_ctrl_c_keeps_the_replies_that_ended(monkeypatch):
    expected, run = replies(), Decoder.run
    TARGET.unlink()

    def run_until_a_reply_is_written(decoder, steps):
        if TARGET.read_bytes():
            raise KeyboardInterrupt
        run(decoder, steps)

    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "run", run_until_a_reply_is_written)
        assert command(*RUN, "--max-batch", 1).status == 130
    assert json.loads(TARGET.read_text()) == expected[0]
    assert replies() == expected
    monkeypatch.delattr(Checkpoint, "read")
    assert "has 3 of 3 replies" in command(*RUN).err


def test_the_output_of_another_job_is_left_intact():
    replies()
    TARGET.write_bytes(TARGET.read_bytes()[:-5])
    for flags in ("--seed", 11), ("--stop", "a"), ("--dtype", "bfloat16"), ("--max-length", 99):
        assert "made with another --system" in refused_intact(*flags)
    write(LINES[::-1])
    assert "replies to other prompts" in refused_intact()
    write(LINES)
    save_random("llama", Path("model"), seed=1)
    assert "replies of another model" in refused_intact()


def test_an_output_that_is_not_ours_or_is_damaged_is_left_intact():
    first, *_ = replies()
    line = json.dumps(first) + "\n"
    for content, message in (
        ("my notes", "line 1: not valid JSON"),
        ('{"prompt": "a"}\n', "line 1 is not a reply of stepgraph generate"),
        (line.replace(first["job"]["input"], "0")[:-9], "line 1: not valid JSON"),
        (line[:50] + "\n" + line, "line 1: not valid JSON"),
        (line * 2, "line 2 is a second reply with the index 0"),
        (json.dumps(first | {"index": 3}), "index is missing or damaged: got 3"),
        (json.dumps(first | {"version": 2}), "format version 2, but this stepgraph writes"),
    ):
        TARGET.write_text(content)
        assert message in refused_intact()
    with TARGET.open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run is writing" in refused_intact()


def test_an_input_that_changes_ends_the_run(monkeypatch):
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *x: write(LINES[1:]) or read(*x))
    ran = command(*RUN)
    assert (ran.status, TARGET.read_bytes()) == (2, b"")
    assert "prompts.jsonl was changed during the run" in ran.err


def test_logits_that_are_not_finite_are_written_and_reported(monkeypatch):
    read = Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda *x: read(*x) * np.nan)
    for _ in range(2):
        ran = command(*RUN)
        assert ran.status == 1
        assert '3 replies have the reason "error"' in ran.err


def test_a_terminal_shows_each_stage(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("rich.console.Console.is_terminal", True)
    shown = command(*RUN).err
    assert all(x in shown for x in ("Checking prompts", "Loading weights", "20/20", "3/3"))


def test_a_file_of_version_1_can_be_taken_up():
    """Never write this line again: users' files hold the same digests."""
    shutil.rmtree("model"), Path("model").mkdir()
    save_random("llama", Path("model"))
    write([{"prompt": [5, 6], "id": "a", "top_k": 3}, {"prompt": [7]}])
    TARGET.write_text(
        '{"format": "stepgraph-replies", "version": 1, "job": '
        '{"input": "fbe5a28c1484", "model": "bc0db0409895", "settings": "434eb38c5007"}, '
        '"index": 1, "id": null, "text": "", "tokens": [1, 2], "reason": "stop", '
        '"prompt_length": 1}\n'
    )
    new, old = replies()
    assert (new["id"], old["tokens"], [*new]) == ("a", [1, 2], [*old])
