"""A projection's epilogue: the struct of epilogue.cuh."""

from dataclasses import dataclass
from typing import Any

from stepgraph.kernels.common.operands import KERNELS
from stepgraph.runtime.arrays.strided import Strided
from stepgraph.runtime.bindings import bind
from stepgraph.runtime.jit.structs import read_constant, read_enum, read_struct

EpilogueStruct = read_struct(KERNELS / "model/epilogue.cuh", "Epilogue")
EpilogueKind: Any = read_enum(KERNELS / "model/epilogue.cuh", "EpilogueKind")
SQUARE_PARTS = read_constant(KERNELS / "model/epilogue.cuh", "kSquareParts")


@dataclass(frozen=True)
class Epilogue:
    """All arrays are dense. epilogue.cuh gives their shapes."""

    kind: EpilogueKind
    out: Strided
    residual: Strided | None = None
    squares: Strided | None = None
    vector: Strided | None = None
    head_norm_weights: Strided | None = None
    cos_sin: Strided | None = None
    rotated: int = 0
    hidden: int = 1
    epsilon: float = 0.0
    bias: Strided | None = None

    def struct(self, features: int) -> Any:
        fields = {name: each for name, each in vars(self).items() if name != "kind"}
        fields["head_dim"] = 0 if self.cos_sin is None else self.cos_sin.shape[1]
        return bind(EpilogueStruct, features=features, pitch=self.out.shape[1], **fields)
