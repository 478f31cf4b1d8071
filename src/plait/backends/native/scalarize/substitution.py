"""The routine that solves triangular systems which are too large to unroll."""

from dataclasses import dataclass

from plait.backends.native.scalarize.stacks import StackRoutine


@dataclass(frozen=True)
class SubstitutionRoutine(StackRoutine):
    """Solve `a @ x = b`, where `b` is `n` by `columns`, reading only one triangle of `a`."""

    n: int
    columns: int
    upper: bool
    unit_diagonal: bool

    @property
    def operand_sizes(self) -> tuple[int, ...]:
        return self.n * self.n, self.result_size

    @property
    def result_size(self) -> int:
        return self.n * self.columns

    @property
    def item_instructions(self) -> int:
        return self.result_size * self.n
