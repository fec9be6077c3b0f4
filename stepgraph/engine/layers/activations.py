"""The arrays that pass between the kernels of a forward pass."""

from dataclasses import dataclass

from stepgraph.engine.loading.weights import ModelWeights
from stepgraph.kernels.grouped.routing import TILE_WORDS
from stepgraph.kernels.model.epilogue import SQUARE_PARTS
from stepgraph.runtime.arrays.array import Array, zeros
from stepgraph.runtime.arrays.dtypes import FLOAT32, INT32
from stepgraph.runtime.cuda.memory import round_up


@dataclass(frozen=True)
class Activations:
    """Each has a row for every token of a pass. One that a model does not use has one column."""

    residual: Array
    normed: Array  # the residual times the next RMSNorm's weight; see epilogue.cuh
    squares: Array  # partial sums of the residual's squares, for that norm
    cos_sin: Array  # of RoPE
    sliding_cos_sin: Array  # of a second RoPE
    qkv: Array
    attended: Array
    intermediate: Array
    sums: Array  # of a projection whose epilogue is a kernel of its own
    router_logits: Array
    choices: Array  # this and the rest: see route.cu
    shares: Array
    order: Array
    tiles: Array

    @classmethod
    def allocate(cls, weights: ModelWeights, rows: int) -> "Activations":
        model, dtype, device = weights.architecture, weights.dtype, weights.device
        experts, blocks = model.blocks.experts, model.blocks
        count, top_k, width = (
            (experts.count, experts.top_k, experts.width) if experts else (0, 0, 0)
        )
        terms = max(top_k, blocks.post_norms or weights.has_small)
        heads = model.qkv_width if weights.has_small and blocks.qk_norm else 0
        widths = {
            "residual": (model.hidden_size, FLOAT32),
            "normed": (model.hidden_size, dtype),
            "squares": (SQUARE_PARTS, FLOAT32),
            "cos_sin": (model.head_dim, FLOAT32),
            "sliding_cos_sin": (model.head_dim * (len(model.ropes) - 1), FLOAT32),
            "qkv": (model.qkv_width, dtype),
            "attended": (model.query_width, dtype),
            "intermediate": (max(model.intermediate_size, top_k * width), dtype),
            "sums": (max(terms * model.hidden_size, heads), FLOAT32),
            "router_logits": (round_up(count, 2), FLOAT32),
            "choices": (top_k, INT32),
            "shares": (top_k, FLOAT32),
            "order": (top_k, INT32),
            "tiles": (top_k * TILE_WORDS, INT32),
        }
        return cls(
            **{name: zeros((rows, n or 1), kind, device) for name, (n, kind) in widths.items()}
        )

    @property
    def angles(self) -> tuple[Array, Array]:
        """By the index of a RoPE."""
        return self.cos_sin, self.sliding_cos_sin

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in vars(self).values())

    def first(self, rows: int) -> "Activations":
        return Activations(**{name: array[:rows] for name, array in vars(self).items()})


def narrowed(buffer: Array, rows: int, width: int) -> Array:
    """A dense array in the first of its memory."""
    return buffer.reshape(-1)[: rows * width].reshape(rows, width)
