"""The subcommands of `stepgraph bench`."""

import math
from collections.abc import Sequence
from typing import Annotated

import typer
from typer import Option

from stepgraph.runtime.device import Device
from stepgraph.tools.bench.cases import Case, select
from stepgraph.tools.bench.decode import run_cases
from stepgraph.tools.bench.ours import COLUMNS
from stepgraph.tools.bench.peer_runs import find_peers
from stepgraph.tools.bench.peers import PEERS
from stepgraph.tools.bench.session import (
    DEFAULT_TOLERANCE,
    CompareOption,
    DeviceOption,
    JsonOption,
    Session,
    ToleranceOption,
    choose_device,
    progress_bar,
    run_groups,
)
from stepgraph.tools.bench.step import GROUPS

app = typer.Typer(help="Measure speed and memory.", rich_markup_mode=None)

PeerOption = Annotated[
    list[str] | None,
    Option(help=f"Only this peer; repeatable. One of {', '.join(PEERS)}. Default: all installed."),
]
NoPeersOption = Annotated[bool, Option("--no-peers", help="Time only the read and stepgraph.")]
TimeoutOption = Annotated[float, Option(help="Seconds that the peers may take to compile.")]
_PEER_TIMEOUT = 300.0


def _run(
    session: Session,
    cases: Sequence[Case],
    device: Device,
    columns: Sequence[str],
    names: list[str] | None,
    no_peers: bool,
    timeout: float,
) -> None:
    if names and no_peers:
        raise ValueError("--peer and --no-peers contradict each other")
    if not 0 < timeout < math.inf:
        raise ValueError(f"--peer-timeout must be a positive number of seconds, got {timeout}")
    peers = [] if no_peers else find_peers(names or [], device)
    with session, progress_bar(len(cases)) as bar:
        for result in run_cases(cases, device, columns, peers, timeout, bar.announce):
            session.add(result)
            bar.advance()


@app.command()
def decode(
    case: Annotated[
        list[str] | None, Option(help="A case's name, or a glob; repeatable. Default: all.")
    ] = None,
    peer: PeerOption = None,
    no_peers: NoPeersOption = False,
    peer_timeout: TimeoutOption = _PEER_TIMEOUT,
    device: DeviceOption = None,
    json: JsonOption = None,
    compare: CompareOption = None,
    tolerance: ToleranceOption = DEFAULT_TOLERANCE,
) -> None:
    """Time the standard cases beside a plain read and the installed peers."""
    cases, place = select(case or []), choose_device(device)
    session = Session("decode", place, json, compare, tolerance)
    if not place.is_gpu:
        print("On the CPU, each case keeps its heads and options, with fewer and shorter rows.")
        cases = [each.shrunk() for each in cases]
    _run(session, cases, place, COLUMNS, peer, no_peers, peer_timeout)
    session.conclude()


@app.command()
def step(
    only: Annotated[
        list[str] | None, Option(help=f"One of {', '.join(GROUPS)}; repeatable. Default: all.")
    ] = None,
    device: DeviceOption = None,
    json: JsonOption = None,
    compare: CompareOption = None,
    tolerance: ToleranceOption = DEFAULT_TOLERANCE,
) -> None:
    """Measure a step's host time and plan, the workspace, and start-up."""
    for name in only or []:
        if name not in GROUPS:
            raise ValueError(f"--only must be one of {', '.join(GROUPS)}, got {name!r}")
    groups = {name: GROUPS[name] for name in only or GROUPS}
    run_groups("step", groups, device, json, compare, tolerance)
