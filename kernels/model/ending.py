"""What becomes of a product's sums: the struct of ending.cuh."""

import enum
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stepgraph.runtime.strided import Strided
from stepgraph.runtime.structs import read_struct

FOLDER = Path(__file__).parent
EndingStruct = read_struct(FOLDER / "ending.cuh", "Ending")
SQUARE_PARTS = 128


class Then(enum.IntEnum):
    STORE = 0  # as float32
    ROTATE = 1  # bias, head norm and RoPE
    ACTIVATE = 2  # SiLU of the gate, times up
    ADD = 3  # to the residual


@dataclass(frozen=True)
class Ending:
    """All arrays are dense. ending.cuh gives their shapes."""

    then: Then
    out: Strided
    residual: Strided | None = None
    squares: Strided | None = None
    vector: Strided | None = None
    head_gains: Strided | None = None
    turns: Strided | None = None
    rotated: int = 0
    hidden: int = 1
    epsilon: float = 0.0

    @property
    def arrays(self) -> dict[str, Strided]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Strided)}

    def struct(self, features: int) -> Any:
        return EndingStruct(
            features=features,
            pitch=self.out.shape[1],
            head_dim=0 if self.turns is None else self.turns.shape[1],
            rotated=self.rotated,
            hidden=self.hidden,
            epsilon=self.epsilon,
            **{name: array.pointer for name, array in self.arrays.items()},
        )
