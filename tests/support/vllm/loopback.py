"""Keeps vLLM on the loopback. As a script, it is vLLM's own command."""

import os

LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",  # or it finds its address by opening a socket to the outside
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "VLLM_NO_USAGE_STATS": "1",
}


def meet_in_file(folder):
    """The ranks' TCP store would listen on every address."""
    from vllm.v1.executor import multiproc_executor, uniproc_executor

    for executor in uniproc_executor, multiproc_executor:
        executor.get_distributed_init_method = lambda *_: f"file://{folder}/store"


if __name__ in ("__main__", "__mp_main__"):  # the second is the engine's process
    os.environ.update(LOOPBACK)
    meet_in_file(os.getcwd())

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    main()
