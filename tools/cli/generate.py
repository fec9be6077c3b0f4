"""`stepgraph generate`: its flags, and replies that stream to the terminal."""

import re
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import stepgraph as sg
from stepgraph.engine.layers.decoder import Decoder
from stepgraph.engine.layers.limits import MAX_BATCH
from stepgraph.engine.loading.loader import Loader
from stepgraph.engine.options import checked_options
from stepgraph.runtime.files import MAX_BYTES, decoded
from stepgraph.tools.cli.generate_batch import generate_batch, load, note
from stepgraph.tools.cli.options import DeviceOption, choose_device
from stepgraph.tools.cli.prompts_file import Flags
from stepgraph.tools.text import printable

_DEFAULT_BATCH = 32
_CONTROL_CODE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # which a terminal would obey


def _show(text: str) -> None:
    print(_CONTROL_CODE.sub(lambda code: printable(code[0]), text), end="", flush=True)


def _standard_input() -> str:
    raw = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
    if len(raw) > MAX_BYTES:
        raise ValueError(f"standard input is over the limit of {MAX_BYTES:,} bytes")
    if not (text := decoded(raw, "standard input")):
        raise ValueError("--prompt - reads standard input, which is empty")
    return text


def _unmarked(argument: str) -> str:
    """An argument has a byte-order mark when it is "$(cat file)"."""
    return argument.removeprefix("\ufeff")


def _bytes_read(decoder: Decoder, requests: list[sg.Request]) -> int:
    """By every step but the first, given that all the requests began together."""
    lengths = (len(x.prompt_tokens) + n for x in requests for n in range(1, len(x.tokens)))
    weights, itemsize = decoder.weights, decoder.kv_cache.dtype.itemsize
    cache = sum(map(weights.architecture.cache_elements, lengths)) * itemsize
    return cache + weights.step_bytes * (max(len(each.tokens) for each in requests) - 1)


def _run(model: sg.Model, requests: list[sg.Request]) -> None:
    scheduler, start = model._open(), time.perf_counter()
    decoder = scheduler.decoder
    while model.step(1) and scheduler.has_prompts:
        pass
    decoder.stream.synchronize()
    first = time.perf_counter()
    for index, request in enumerate(requests):
        _show("\n" * (index > 0))
        for text in request:
            _show(text)
        _show("\n")
    seconds = time.perf_counter() - first
    read = sum(len(each.prompt_tokens) for each in requests)
    note(f"\nPrompt  {read:,} tokens, and the first of the reply, in {first - start:.3f} s")
    if more := sum(len(each.tokens) - 1 for each in requests):
        gigabytes = _bytes_read(decoder, requests) / 1e9
        rate = f"{more / seconds:,.1f} tokens/s, {gigabytes / seconds:,.1f}"
        note(f"Reply   {more:,} more tokens in {seconds:.3f} s: {rate} GB/s of weights and cache")
    if any(each.reason == "length" for each in requests):
        note("A reply was cut off by --max-tokens or --max-length.")


def _stream(name: str, read_settings: Callable[[], Loader], given: list[str], flags: Flags) -> None:
    if len(given) > MAX_BATCH:
        raise ValueError(
            f"--prompt may be given up to {MAX_BATCH} times, got {len(given)}: --input takes more"
        )
    piped = _standard_input() if "-" in given else ""
    texts = [piped if each == "-" else _unmarked(each) for each in given]
    loader, options = read_settings(), checked_options(**flags.options)
    with load(loader, name, flags, len(texts)) as model:
        requests = [
            model.submit(
                flags.prompt(text, loader.encoder.text.has_template),
                **{**flags.options, "seed": options.nth(index).seed},
            )
            for index, text in enumerate(texts)
        ]
        try:
            _run(model, requests)
        except FloatingPointError as error:
            raise ValueError(f"{name}: {error}") from None


def generate(
    model: Annotated[str, Argument(help="A folder, or a name on Hugging Face.")],
    prompt: Annotated[
        list[str] | None,
        Option(help=f"Repeat it for a batch of up to {MAX_BATCH}. - reads standard input."),
    ] = None,
    source: Annotated[
        Path | None, Option("--input", help='JSON Lines, each with a "prompt" or "messages".')
    ] = None,
    target: Annotated[
        Path | None, Option("--output", help="For the replies to --input. A later run resumes it.")
    ] = None,
    system: Annotated[str | None, Option(help="A system message for the chat template.")] = None,
    raw: Annotated[
        bool, Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    max_tokens: Annotated[int, Option(min=0, help="The most that a reply may have.")] = 256,
    temperature: Annotated[float, Option(help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, Option(help="Draw among this many tokens. 0 or -1 is all.")] = 0,
    top_p: Annotated[float, Option(help="Draw among the likeliest, up to this share.")] = 1.0,
    min_p: Annotated[
        float | None, Option(help="Draw among tokens at least this share as likely as the best.")
    ] = None,
    repetition_penalty: Annotated[
        float | None, Option(help="Above 1, weakens the tokens of the prompt and the reply.")
    ] = None,
    presence_penalty: Annotated[
        float | None, Option(help="Taken from the logit of each token that the reply has.")
    ] = None,
    frequency_penalty: Annotated[
        float | None, Option(help="Taken from a token's logit for each time the reply has it.")
    ] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Write each token's log-probability to --output.")
    ] = False,
    top_logprobs: Annotated[
        int | None, Option(help="Also write those of this many likeliest tokens.")
    ] = None,
    prompt_logprobs: Annotated[
        bool, Option("--prompt-logprobs", help="Write those of the prompt. --max-tokens may be 0.")
    ] = False,
    seed: Annotated[int | None, Option(help="Prompt n takes this plus n. Default: random.")] = None,
    stop: Annotated[
        list[str] | None,
        Option(help="Text that ends a reply, and is left out. May be repeated."),
    ] = None,
    max_batch: Annotated[
        int | None,
        Option(
            min=1, max=MAX_BATCH, help=f"Of --input's prompts at once. Default: {_DEFAULT_BATCH}."
        ),
    ] = None,
    cache_tokens: Annotated[
        int | None,
        Option(min=1, help="For --input. Default: room for --max-batch of the longest."),
    ] = None,
    max_length: Annotated[
        int | None, Option(help="Of a prompt with its reply. Default: 8192, or the model's limit.")
    ] = None,
    dtype: Annotated[
        str | None, Option(help="bfloat16 or float32. Default: bfloat16, or float32 on the CPU.")
    ] = None,
    kv_dtype: Annotated[
        str | None, Option(help="float8_e4m3fn halves the KV cache. Default: --dtype.")
    ] = None,
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Make each reply the same in any batch.")
    ] = False,
    revision: Annotated[
        str | None, Option(help="A branch, tag or commit of a name on Hugging Face.")
    ] = None,
    device: DeviceOption = None,
) -> None:
    """Generate text with a Llama, Mistral, Qwen2 or Qwen3 model."""
    options: dict[str, Any] = {"temperature": temperature, "top_k": top_k, "top_p": top_p}
    options |= {"max_tokens": max_tokens, "seed": seed, "stop": stop or []}
    optional = {
        "min_p": min_p,
        "repetition_penalty": repetition_penalty,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "logprobs": logprobs or None,
        "top_logprobs": top_logprobs,
        "prompt_logprobs": prompt_logprobs or None,
    }
    options |= {name: value for name, value in optional.items() if value is not None}
    checked_options(**options)  # before a download that may take minutes
    if raw and system is not None:
        raise ValueError("--system needs the chat template, which --raw turns off")
    flags = Flags(system and _unmarked(system), raw, options, batch_invariant)

    def read_settings() -> Loader:
        with redirect_stdout(sys.stderr):
            place = choose_device(device)
        return Loader(
            model,
            device=place,
            dtype=dtype,
            max_length=max_length,
            revision=revision,
            kv_dtype=kv_dtype,
        )

    if source and target and not prompt:
        rows = max_batch or _DEFAULT_BATCH
        generate_batch(model, read_settings, source, target, flags, rows, cache_tokens)
    elif not prompt or source or target:
        raise ValueError("give either --prompt, or both --input and --output")
    elif max_batch or cache_tokens:
        flag = "--max-batch" if max_batch else "--cache-tokens"
        raise ValueError(f"{flag} is for --input: every --prompt runs at once")
    elif logprobs or top_logprobs or prompt_logprobs:
        raise ValueError("log-probabilities are written to --output, so they need --input")
    else:
        _stream(model, read_settings, prompt, flags)
