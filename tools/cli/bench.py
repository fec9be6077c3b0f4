"""The subcommands of `stepgraph bench`."""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from stepgraph.engine.layers import limits
from stepgraph.kernels.attention.geometry import MAX_BATCH
from stepgraph.runtime.cuda.device import Device
from stepgraph.tools.bench.peers.decode import PEERS, Peer
from stepgraph.tools.bench.peers.prefill import BACKWARD_PEERS, FORWARD_PEERS
from stepgraph.tools.bench.peers.runner import find_peers
from stepgraph.tools.bench.peers.serve import SERVING_PEERS
from stepgraph.tools.bench.report.plot import draw
from stepgraph.tools.bench.report.tables import render
from stepgraph.tools.bench.results import (
    ATTENTION_COLUMNS,
    BACKWARD,
    DECODE_COLUMNS,
    PREFILL,
    Pass,
    load_report,
)
from stepgraph.tools.bench.suites import (
    decode,
    jobs,
    masks,
    prefill,
    profiler,
    replay,
    serve,
    soak,
    step,
    sweep,
)
from stepgraph.tools.bench.suites.model import CPU_LOADS, GPU_LOADS, load_case, run_models
from stepgraph.tools.bench.suites.models import MODELS
from stepgraph.tools.cli.bench_session import (
    DEFAULT_TOLERANCE,
    CompareOption,
    Groups,
    JsonOption,
    PlotOption,
    RunFlags,
    Session,
    ToleranceOption,
    check_plot,
    check_tolerance,
    conclude,
)
from stepgraph.tools.cli.lengths.file import read_lengths
from stepgraph.tools.cli.options import DeviceOption, flag_group
from stepgraph.tools.cli.shape_flags import with_shape_flags
from stepgraph.tools.measure.cases import CASES, SERVING, Case, select, shrunk_prompt
from stepgraph.tools.shape import Shape

app = typer.Typer(help="Measure speed and memory.", rich_markup_mode=None)
with_run_and_plot_flags = flag_group("flags", RunFlags)
with_run_flags = flag_group("flags", RunFlags, omit="plot")


def _peer_help(known: Collection[str]) -> str:
    return f"Only this peer; repeatable. One of {', '.join(known)}. Default: all installed."


CaseOption = Annotated[
    list[str] | None, Option(help="A case's name, or a glob; repeatable. Default: all.")
]
PeerOption = Annotated[list[str] | None, Option(help=_peer_help(PEERS))]
NoPeersOption = Annotated[bool, Option("--no-peers", help="Time no other library.")]
TimeoutOption = Annotated[float, Option(help="Seconds that the peers may take to compile.")]
_PEER_TIMEOUT = 300.0
WindowOption = Annotated[int | None, Option(help="A sliding window. Default: the model's.")]
LimitOption = Annotated[
    float | None, Option(help="The most KV cache a layer may have. Default: 2200, or 64 on a CPU.")
]


def _peers(
    names: list[str] | None, no_peers: bool, device: Device, known: Mapping[str, Peer] = PEERS
) -> list[Peer]:
    if names and no_peers:
        raise ValueError("--peer and --no-peers contradict each other")
    return [] if no_peers else find_peers(names or [], device, known)


def _megabytes(given: float | None, device: Device) -> float:
    return given if given is not None else 2200 if device.is_gpu else 64


def _checked_timeout(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise ValueError(f"--peer-timeout must be a positive number of seconds, got {seconds}")
    return seconds


def _run_decode(
    session: Session,
    cases: Sequence[Case],
    columns: Sequence[str],
    peers: Sequence[Peer],
    timeout: float,
) -> None:
    session.run(decode.run_cases(cases, session.device, columns, peers, _checked_timeout(timeout)))


@app.command("decode")
@with_run_and_plot_flags
def bench_decode(
    flags: RunFlags,
    case: CaseOption = None,
    peer: PeerOption = None,
    no_peers: NoPeersOption = False,
    peer_timeout: TimeoutOption = _PEER_TIMEOUT,
) -> None:
    """Time the standard cases beside a plain read and the installed peers."""
    cases, session = select(CASES.values(), case or []), Session("decode", flags)
    if not session.device.is_gpu:
        print("On the CPU, each case keeps its heads and options, with fewer and shorter rows.")
        cases = [each.shrunk() for each in cases]
    peers = _peers(peer, no_peers, session.device)
    _run_decode(session, cases, DECODE_COLUMNS + ATTENTION_COLUMNS, peers, peer_timeout)


@app.command("serve")
@with_run_flags
def bench_serve(
    flags: RunFlags,
    case: CaseOption = None,
    peer: Annotated[list[str] | None, Option(help=_peer_help(SERVING_PEERS))] = None,
    no_peers: NoPeersOption = False,
    peer_timeout: TimeoutOption = _PEER_TIMEOUT,
) -> None:
    """Time steps that mix decodes, drafts and prompts, beside the installed peers."""
    cases, session = select(SERVING, case or []), Session("serve", flags)
    peers = _peers(peer, no_peers, session.device, SERVING_PEERS)
    if not session.device.is_gpu:
        print("On the CPU, each case keeps its heads and options, with fewer and shorter rows.")
        cases = [each.shrunk() for each in cases]
    session.run(serve.run_cases(cases, session.device, peers, _checked_timeout(peer_timeout)))


@app.command("sweep")
@with_shape_flags
@with_run_and_plot_flags
def bench_sweep(
    flags: RunFlags,
    shape: Shape,
    batch: Annotated[str | None, Option(help="Rows, as in 1,3,64. Default: 1 to 256.")] = None,
    length: Annotated[str | None, Option(help="Tokens, as in 300,4k. Default: 64 to 128k.")] = None,
    window: WindowOption = None,
    max_mb: LimitOption = None,
    peer: Annotated[
        list[str] | None, Option(help=f"Also time this peer; repeatable: {', '.join(PEERS)}.")
    ] = None,
    peer_timeout: TimeoutOption = _PEER_TIMEOUT,
) -> None:
    """Time every pair of a batch and a length beside a plain read."""
    base, session = sweep.case_for(shape, window), Session("sweep", flags)
    usual = sweep.GPU_SIZES if session.device.is_gpu else sweep.CPU_SIZES
    batches = sweep.parse_sizes(usual[0] if batch is None else batch, "--batch", MAX_BATCH)
    lengths = sweep.parse_sizes(usual[1] if length is None else length, "--length")
    pairs, limit = sweep.grid(base, batches, lengths), _megabytes(max_mb, session.device)
    cases = [each for each in pairs if sweep.cache_megabytes(each) <= limit]
    if not cases:
        raise ValueError(f"every pair has more than {limit:g} MB of KV cache: raise --max-mb")
    if len(cases) < len(pairs):
        print(f"{len(pairs) - len(cases)} of {len(pairs)} pairs are over --max-mb {limit:g}.")
    _run_decode(
        session, cases, decode.BRIEF_COLUMNS, _peers(peer, not peer, session.device), peer_timeout
    )


@app.command("lengths")
@with_shape_flags
@with_run_and_plot_flags
def bench_lengths(
    flags: RunFlags,
    shape: Shape,
    file: Annotated[Path, Argument(help="Text, CSV or JSON with a length for each sequence.")],
    column: Annotated[
        str | None, Option(help="The name, or number from 1, of the column or key to read.")
    ] = None,
    batch: Annotated[
        int | None, Option(min=1, help="Cut the file into batches of this many. Default: one.")
    ] = None,
    window: WindowOption = None,
    max_mb: LimitOption = None,
    peer: PeerOption = None,
    no_peers: NoPeersOption = False,
    peer_timeout: TimeoutOption = _PEER_TIMEOUT,
) -> None:
    """Time a batch with your own sequence lengths."""
    found = read_lengths(file, column)
    if flags.json is not None and flags.json.exists() and flags.json.samefile(file):
        raise ValueError(f"--json would overwrite the lengths in {file}")
    cases = sweep.batches_of(sweep.case_for(shape, window), found, batch)
    session = Session("lengths", flags)
    largest, limit = max(map(sweep.cache_megabytes, cases)), _megabytes(max_mb, session.device)
    if not largest <= limit:
        raise ValueError(
            f"a batch has {largest:,.0f} MB of KV cache, over --max-mb {limit:g}: raise that, or "
            "make smaller batches with --batch"
        )
    print(f"Read {len(found):,} lengths, {min(found):,} to {max(found):,}, {sum(found):,} in all.")
    peers = _peers(peer, no_peers, session.device)
    _run_decode(session, cases, DECODE_COLUMNS, peers, peer_timeout)


def _add_pass(which: Pass, known: Mapping[str, Peer], summary: str) -> None:
    @app.command(which.name, help=summary)
    @with_run_and_plot_flags
    def run(
        flags: RunFlags,
        case: CaseOption = None,
        peer: Annotated[list[str] | None, Option(help=_peer_help(known))] = None,
        no_peers: NoPeersOption = False,
        memory: Annotated[bool, Option(help="Also count the extra memory.")] = True,
    ) -> None:
        cases, session = select(which.cases, case or []), Session(which.name, flags)
        peers = _peers(peer, no_peers, session.device, known)
        if not session.device.is_gpu:
            print("On the CPU, each case keeps its heads, with fewer and shorter rows.")
            cases = [shrunk_prompt(each) for each in cases]
        session.run(prefill.run_pass(which, cases, session.device, peers, memory=memory))


_add_pass(PREFILL, FORWARD_PEERS, "Time causal paged prefill beside the installed peers.")
_add_pass(BACKWARD, BACKWARD_PEERS, "Time its backward pass beside the installed peers.")


def _checked(option: str, names: Sequence[str], known: Collection[str]) -> Sequence[str]:
    for name in names:
        if name not in known:
            raise ValueError(f"{option} must be one of {', '.join(known)}, got {name!r}")
    return names


def _run_groups(kind: str, flags: RunFlags, groups: Groups, only: list[str] | None) -> None:
    names = _checked("--only", only or list(groups), groups)
    Session(kind, flags).run_groups({name: groups[name] for name in names})


@app.command("step")
@with_run_flags
def bench_step(
    flags: RunFlags,
    only: Annotated[
        list[str] | None, Option(help=f"One of {', '.join(step.GROUPS)}; repeatable. Default: all.")
    ] = None,
) -> None:
    """Measure the host time of a step and of eager calls, the plan, the workspace and start-up."""
    _run_groups("step", flags, step.GROUPS, only)


@app.command("masks")
@with_run_flags
def bench_masks(
    flags: RunFlags,
    only: Annotated[
        list[str] | None,
        Option(help=f"One of {', '.join(masks.GROUPS)}; repeatable. Default: all."),
    ] = None,
) -> None:
    """Time key_ranges and a Score beside the built-in masks and soft cap."""
    _run_groups("masks", flags, masks.GROUPS, only)


@app.command("replay")
@with_run_flags
def bench_replay(
    flags: RunFlags,
    only: Annotated[
        list[str] | None,
        Option(help="One of host, memory, loop-time, loop-bits; repeatable. Default: all."),
    ] = None,
    replays: Annotated[
        int | None, Option(min=1, help="For memory. Default: 100,000, or 100 on a CPU.")
    ] = None,
    steps: Annotated[
        int | None, Option(min=1, help="Of a loop. Default: 256, or a few on a CPU.")
    ] = None,
) -> None:
    """Measure a replay's host time and memory with named arguments, and the loop on the GPU."""
    groups: Groups = {
        "host": replay.host_time,
        "memory": functools.partial(replay.memory, replays),
        "loop-time": functools.partial(replay.loop_time, steps),
        "loop-bits": functools.partial(replay.loop_bits, steps),
    }
    _run_groups("replay", flags, groups, only)


ModelOption = Annotated[
    list[str] | None,
    Option(help=f"One of {', '.join(MODELS)}; repeatable. Default: 1b and 8b, or tiny on a CPU."),
]


def _models(names: list[str] | None, device: Device) -> Sequence[str]:
    return _checked("--model", names or (["1b", "8b"] if device.is_gpu else ["tiny"]), MODELS)


@app.command("model")
@with_run_flags
def bench_model(
    flags: RunFlags,
    model: ModelOption = None,
    load: Annotated[
        list[str] | None,
        Option(help=f"Rows x tokens; repeatable. Default on a GPU: {', '.join(GPU_LOADS)}."),
    ] = None,
    no_baseline: Annotated[
        bool, Option("--no-baseline", help="Leave out PyTorch and FlashInfer.")
    ] = False,
) -> None:
    """Time a whole decode step, with random weights, beside a PyTorch graph."""
    session = Session("model", flags)
    loads = GPU_LOADS if session.device.is_gpu else CPU_LOADS
    cases = {
        name: [load_case(name, each) for each in load or loads]
        for name in _models(model, session.device)
    }
    session.run(run_models(cases, session.device, baseline=not no_baseline))


@app.command("jobs")
@with_run_flags
def bench_jobs(
    flags: RunFlags,
    model: ModelOption = None,
    job: Annotated[
        list[str] | None, Option(help=f"One of {', '.join(jobs.JOBS)}; repeatable. Default: all.")
    ] = None,
    max_batch: Annotated[int, Option(min=1, max=limits.MAX_BATCH, help="Of both engines.")] = 256,
    cache_tokens: Annotated[
        int | None, Option(help="Of both engines' KV cache. Default: room for every running row.")
    ] = None,
    batch_invariant: Annotated[
        bool, Option("--batch-invariant", help="Load stepgraph's model with it.")
    ] = False,
    backend: Annotated[
        bool, Option("--backend", help="Also time vLLM on stepgraph's attention backend.")
    ] = False,
    no_peers: NoPeersOption = False,
) -> None:
    """Time whole generation jobs, with random weights, beside vLLM."""
    names, session = _checked("--job", job or list(jobs.JOBS), jobs.JOBS), Session("jobs", flags)
    if not (device := session.device).is_gpu:
        print("On the CPU, each job has fewer and shorter requests.")
    session.run(
        jobs.run_jobs(
            _models(model, device),
            names,
            device,
            max_batch=max_batch,
            cache_tokens=cache_tokens,
            batch_invariant=batch_invariant,
            peers=not no_peers,
            backend=backend,
        )
    )


@app.command("soak")
@with_run_flags
def bench_soak(
    flags: RunFlags,
    replays: Annotated[
        int | None, Option(min=1, help="After the warm-up. Default: 1,000,000, or 400 on a CPU.")
    ] = None,
) -> None:
    """Replay one step for long while rows join, fork and leave; check its results and memory."""
    session = Session("soak", flags)
    session.run(soak.soak(replays or (1_000_000 if session.device.is_gpu else 400), session.device))


@app.command("profile")
def bench_profile(
    save: Annotated[
        Path | None, Option(help="Write the step's profile, report and trace into this folder.")
    ] = None,
    device: DeviceOption = None,
    json: JsonOption = None,
) -> None:
    """Check the profiler against an unprofiled step and a kernel that spins for 50 us."""
    if save is not None:
        save.mkdir(parents=True, exist_ok=True)
    # The unprofiled step comes first, before CUPTI has been loaded.
    timeline = functools.partial(profiler.timeline_error, save)
    session = Session("profile", RunFlags(device, json))
    session.run_groups({"timeline": timeline, "spin": profiler.spin_error})


@app.command("follow")
def bench_follow(device: DeviceOption = None, json: JsonOption = None) -> None:
    """Measure how much `stepgraph profile --steps` slows a loop."""
    Session("follow", RunFlags(device, json)).run_groups({"follow": profiler.follow_slowdown})


@app.command()
def show(
    file: Annotated[Path, Argument(help="A file saved with --json.")],
    plot: PlotOption = None,
    compare: CompareOption = None,
    tolerance: ToleranceOption = DEFAULT_TOLERANCE,
) -> None:
    """Print, draw or compare a saved result. It needs no GPU."""
    check_tolerance(tolerance)
    check_plot(plot)
    report, old = load_report(file), None if compare is None else load_report(compare)
    try:
        print(render(report))
    finally:
        if plot is not None:
            draw(report, plot)
    conclude(report, old, tolerance)
