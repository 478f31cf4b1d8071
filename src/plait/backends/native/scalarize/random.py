"""The scalarization rule for `RandomBits`."""

import numpy as np

from plait.backends.native.kernel_ir import I32, Instruction
from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import LSHR, XOR
from plait.backends.native.scalarize.registry import scalarizes
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor, map_elements
from plait.ops.random import ROUNDS, RandomBits


def _hashed(state: Expr) -> Expr:
    for shift, factor in ROUNDS:
        state = state.apply(XOR, state.apply(LSHR, shift)) * factor
    return state


@scalarizes(RandomBits)
def scalarize_random_bits(
    space: IndexSpace, instruction: Instruction, state: ScalarizedTensor
) -> tuple[np.ndarray, np.ndarray]:
    bits, cast = map_elements(_hashed, state.array), space.builder.cast
    return (
        map_elements(lambda x: cast(x.apply(LSHR, 32), I32), bits),
        map_elements(lambda x: cast(x, I32), bits),
    )
