"""Which weights each projection prefetches. The sizes were tuned on an H100."""

from stepgraph.engine.layers.limits import MAX_BATCH
from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.kernels.grouped.formats import Matrix
from stepgraph.kernels.model.gemv import MAX_ROWS
from stepgraph.kernels.model.prefetch import Prefetch

_MIB = 1 << 20
# With few rows, memory idles around attention, and for longer while experts are chosen.
_FEW_ROWS = {"qkv": 4 * _MIB, "output": 4 * _MIB, "routed": 8 * _MIB}
# A GEMM's epilogue is a kernel of its own, during which it idles too.
_MANY_ROWS = {"qkv": 0, "output": 8 * _MIB, "gate_up": 8 * _MIB, "down": 8 * _MIB, "routed": 0}
_NEXT = {"qkv": "output", "output": "gate_up", "gate_up": "down"}


def prefetch_after(weights: ModelWeights, layer: int, name: str, rows: int) -> Prefetch | None:
    """Experts are not known in time, so the projection before them takes the next layer's QKV."""
    if name == "output" and weights.layers[layer].router is not None:
        name = "routed"
    size = (_FEW_ROWS if rows <= MAX_ROWS else _MANY_ROWS).get(name)
    layer += name not in _NEXT
    if not size or rows > MAX_BATCH or layer == len(weights.layers):
        return None
    following = weights.layers[layer].matrices[_NEXT.get(name, "qkv")]
    if isinstance(following, Matrix):
        return Prefetch.of_spans(following.values, size)
    return (Prefetch.of_spans if rows <= MAX_ROWS else Prefetch.of_rows)(following, size)
