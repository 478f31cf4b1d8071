"""The scalarization rule for the matrix exponential. `llvm/exponential.py` has the algorithm."""

from dataclasses import dataclass

from plait.backends.native.kernel_ir import Instruction
from plait.backends.native.scalarize.registry import SizeLimit, scalarizes
from plait.backends.native.scalarize.stacks import StackRoutine, run_routine, stacked, unstacked
from plait.backends.native.scalarize.tensors import IndexSpace, ScalarizedTensor
from plait.ir import Node
from plait.ops.exponential import MatrixExp

POWERS = 4  # of the matrix, in which its Taylor polynomial is evaluated
TYPICAL_PRODUCTS = 9
_MOST_ELEMENTS = 2**13  # in a matrix and all its derivatives


@dataclass(frozen=True)
class ExponentialRoutine(StackRoutine):
    """Compute `MatrixExp` of matrices with `n` rows, and 1 or 2 `parts` if real or complex.

    An item of the operand holds the matrix, and then its `directions`.
    """

    n: int
    parts: int
    directions: int

    @property
    def operand_sizes(self) -> tuple[int, ...]:
        return (self.result_size * (1 + self.directions),)

    @property
    def result_size(self) -> int:
        return self.parts * self.n**2

    @property
    def workspace(self) -> int:
        return (POWERS + 2) * self.result_size << self.directions

    @property
    def item_instructions(self) -> int:
        product = self.parts**2 * 3**self.directions * self.n**3
        return TYPICAL_PRODUCTS * product + 4 * self.workspace


def _elements(node: Node) -> int:
    return node.inputs[0].shape[-1] ** 2 * 2 ** (node.op.in_parts + len(node.inputs) - 1)


@scalarizes(
    MatrixExp,
    attributes=lambda op: (op.in_parts,),
    limit=SizeLimit(_elements, _MOST_ELEMENTS, "the matrices of a block would not fit the cache"),
)
def scalarize_matrix_exp(
    space: IndexSpace, instruction: Instruction, *matrices: ScalarizedTensor
) -> ScalarizedTensor:
    (in_parts,), axes = instruction.attributes, matrices[0].axes
    rank, n = 2 + in_parts, space.extent(axes[-1])
    routine = ExponentialRoutine(space.size(axes[:-rank]), n, 1 + in_parts, len(matrices) - 1)
    return unstacked(space, run_routine(routine, stacked(space, matrices, rank)), axes, rank)
