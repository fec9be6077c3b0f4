"""A context sharded over two real processes, which talk through gloo and may share one GPU."""

import subprocess
import sys
from pathlib import Path

from stepgraph.tools.bench.environment import child_environment


def test_two_ranks_decode_as_one(device, torch):
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    script = Path(__file__).with_name("ranks.py")
    done = subprocess.run(
        [sys.executable, *torchrun, "--nproc-per-node=2", script, device],
        capture_output=True,
        text=True,
        env=child_environment(GLOO_SOCKET_IFNAME="lo"),
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert all(f"rank {rank} passed" in done.stdout for rank in (0, 1))
