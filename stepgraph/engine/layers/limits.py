"""A model's limits, and the sizes at which its steps are recorded.

A GEMM's shape is fixed in a recording, so a step takes the least size that holds it.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass

MAX_BATCH = 512
MAX_STEPS = 256  # of one run, whose tokens the device holds until the host takes them
MAX_CHUNK_TOKENS = 8192  # of a mixed step
_CHUNK_BYTES = 1_100_000_000  # of its activations
_ROW_SIZES = 1, 8, 32, 64, 96, 128, 160, 192, 256, 320, 384, MAX_BATCH
_TOKEN_SIZES = 64, 128, 256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 5120, 6144, 7168
_LEAST_GEMM_ROWS = 8


def _up_to(sizes: Sequence[int], largest: int) -> tuple[int, ...]:
    return (*(each for each in sizes if each < largest), largest)


def holding(sizes: Sequence[int], count: int) -> int:
    return sizes[bisect.bisect_left(sizes, count)]


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_length: int
    batch_invariant: bool = False

    @property
    def row_sizes(self) -> tuple[int, ...]:
        least = _LEAST_GEMM_ROWS if self.batch_invariant else 1
        return _up_to([x for x in _ROW_SIZES if x >= least], max(self.max_batch, least))

    def token_sizes(self, token_bytes: int) -> tuple[int, ...]:
        """The largest leaves room for a prompt beside a token of every row."""
        fitting = 1 << (_CHUNK_BYTES // token_bytes).bit_length() - 1
        largest = min(fitting, MAX_CHUNK_TOKENS, self.max_batch * self.max_length)
        return _up_to(_TOKEN_SIZES, max(largest, 2 * self.row_sizes[-1]))
