"""vLLM's own command, kept on the loopback."""

import os
from pathlib import Path

from stepgraph.tools.bench.peers.jobs import LOOPBACK, meet_in_file

if __name__ in ("__main__", "__mp_main__"):  # the second is the engine's process
    os.environ.update(LOOPBACK)
    meet_in_file(Path.cwd())

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
