"""stepgraph's entry point in vLLM, which every vLLM process calls as it starts.

It is installed as `_stepgraph_vllm`, because importing any part of `stepgraph` imports all of it.
vLLM imports the backend itself, and only if it is chosen.
"""

BACKEND = "stepgraph.adapters._vllm_backend.backend.ForModel"


def register() -> None:
    """Takes the name CUSTOM, unless another plugin has it. A later one takes it from us."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
    except ImportError:  # a vLLM too old for the backend must still start
        return
    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, BACKEND)
