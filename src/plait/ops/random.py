"""The counter-based generator of loop bodies: SplitMix64 (Steele, Lea and Flood, 2014).

Number `i` of the stream for a key is a hash of `key + i * INCREMENT`, so any of them can be made
alone, in any order, and again in a backward pass. Threefry, which JAX uses, needs 32-bit rotations,
and would take about ten times as many calls on ATen.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from plait.ir import Type
from plait.ops.pointwise import Elementwise


def _signed(bits: int) -> int:
    return bits - 2**64 * (bits >> 63)


INCREMENT = _signed(0x9E3779B97F4A7C15)
# Each round is `z = (z ^ z >> shift) * factor`, with a logical shift.
ROUNDS = ((30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB)), (31, 1))


@dataclass(frozen=True)
class RandomBits(Elementwise):
    """Hash each int64 state to 64 random bits, and return their high and low halves as int32."""

    def infer(self, state: Type) -> list[Type]:
        return [state.with_dtype(torch.int32)] * 2

    def run(self, state: Tensor) -> tuple[Tensor, Tensor]:
        for shift, factor in ROUNDS:
            state = state ^ (state >> shift & 2 ** (64 - shift) - 1)
            state = state if factor == 1 else state * factor
        return (state >> 32).int(), state.int()

    def flops(self, *inputs: Type) -> int:
        return 10 * inputs[0].size
