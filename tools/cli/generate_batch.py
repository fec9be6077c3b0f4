"""`stepgraph generate --input --output`: any number of prompts, in a run that can be resumed."""

import hashlib
import json
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import typer

import stepgraph as sg
from stepgraph.engine.layers.kv_cache import PAGE_SIZE
from stepgraph.engine.loading.loader import Loader
from stepgraph.engine.progress import counting
from stepgraph.engine.prompts import Encoder
from stepgraph.runtime.cuda.memory import round_up
from stepgraph.tools.cli.options import check_output
from stepgraph.tools.cli.prompts_file import Flags, PromptsFile
from stepgraph.tools.cli.replies_file import RepliesFile
from stepgraph.tools.text import printable

_UNREAD_KEYS_SHOWN = 8


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def load(
    loader: Loader, name: str, flags: Flags, max_batch: int, cache_tokens: int | None = None
) -> sg.Model:
    start, invariant = time.perf_counter(), flags.batch_invariant
    model = sg.Model._from_loader(loader, max_batch, cache_tokens, invariant, progress=True)
    where = f"{loader.device.properties.name} in {loader.dtype}"
    note(f"Loaded {printable(name)} on the {where}, in {time.perf_counter() - start:.1f} s.\n")
    return model


def _check_paths(source: Path, target: Path) -> None:
    for flag, path in ("--input", source), ("--output", target):
        if path.exists() and not path.is_file():
            raise ValueError(f"{flag} must be a file that can be read again, but {path} is not")
    if target.exists() and target.samefile(source):
        raise ValueError(f"--output {target} would overwrite --input {source}")
    check_output(target, "--output")


def _canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _survey(prompts: PromptsFile) -> tuple[int, str]:
    """Their number, and a digest that is the same however the file was saved."""
    count, digest, unread = 0, hashlib.sha256(), dict[str, None]()
    for line in prompts:
        count += 1
        digest.update(_canonical([line.id, line.prompt, line.options]))
        if len(unread) < _UNREAD_KEYS_SHOWN:
            unread |= dict.fromkeys(line.unread)
    if unread:
        names = ", ".join(f"{key!r:.40}" for key in [*unread][:_UNREAD_KEYS_SHOWN])
        note(f"These keys of --input are not read: {names}.")
    return count, digest.hexdigest()


def _settings_digest(flags: Flags, loader: Loader) -> str:
    settings = {"system": flags.system, "raw": flags.raw, **flags.options}
    settings |= {"max_length": loader.encoder.max_length, "dtype": loader.dtype.name}
    # Only where they are set, so that a file written without them keeps its digest.
    if loader.kv_dtype != loader.dtype:
        settings["kv_dtype"] = loader.kv_dtype.name
    if flags.batch_invariant:
        settings["batch_invariant"] = True
    return hashlib.sha256(_canonical(settings)).hexdigest()


def _longest(prompts: PromptsFile, count: int, encoder: Encoder, flags: Flags) -> int:
    """The most KV cache that a prompt needs, in tokens. It checks each against the model."""
    longest = 1
    with counting("Checking prompts", count, transient=True) as advance:
        for line in prompts:
            longest = max(longest, line.encoded(encoder, flags).last_length)
            advance()
    return longest


def _answer(
    model: sg.Model, prompts: PromptsFile, count: int, flags: Flags, replies: RepliesFile
) -> None:
    left = (line for line in prompts if line.index not in replies)
    batch = ((line, line.encoded(model._encoder, flags)) for line in left)
    start, before, tokens, cut_off = time.perf_counter(), replies.count, 0, 0
    with (
        counting("Replies", count, done=before) as advance,
        closing(model._as_ended(batch)) as requests,
    ):
        for line, request in requests:
            replies.add(line.index, line.id, request)
            tokens += len(request.tokens)
            cut_off += request.reason == "length" and bool(request.tokens)
            advance()
    seconds = time.perf_counter() - start
    made = f"{replies.count - before:,} replies of {tokens:,} tokens"
    note(f"Wrote {made} in {seconds:.1f} s: {tokens / seconds:,.1f} tokens/s.")
    if cut_off:
        note(f"{cut_off:,} were cut off by --max-tokens or --max-length.")


def generate_batch(
    name: str,
    read_settings: Callable[[], Loader],
    source: Path,
    target: Path,
    flags: Flags,
    max_batch: int,
    cache_tokens: int | None,
) -> None:
    """The checks that need least come first, and all of them before the weights load."""
    _check_paths(source, target)
    with source.open("rb") as source_file:
        count, digest = _survey(prompts := PromptsFile(source, source_file))
        if not count:
            raise ValueError(f"{source} has no prompts")
        loader = read_settings()
        loader.encoder.options(**flags.options)  # so that no line takes the blame for a flag
        longest = _longest(prompts, count, loader.encoder, flags)
        if cache_tokens is not None and longest > round_up(cache_tokens, PAGE_SIZE):
            raise ValueError(
                f"a prompt with its reply needs {longest:,} tokens of cache, but --cache-tokens is "
                f"{cache_tokens:,}"
            )
        job = {"input": digest, "settings": _settings_digest(flags, loader)}
        job["model"] = loader.checkpoint.fingerprint()
        with target.open("a+b") as target_file:
            replies = RepliesFile(target, target_file, job, count)
            if replies.count:
                note(f"{printable(str(target))} has {replies.count:,} of {count:,} replies.")
            if rows := min(max_batch, count - replies.count):
                room = cache_tokens or rows * round_up(longest, PAGE_SIZE)
                with load(loader, name, flags, rows, room) as model:
                    _answer(model, prompts, count, flags, replies)
    if replies.errors:
        note(f'{replies.errors:,} replies have the reason "error": their logits were not finite.')
        raise typer.Exit(1)
