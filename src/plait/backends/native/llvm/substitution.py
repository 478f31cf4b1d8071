"""Writing forward and back substitution as loops."""

from plait.backends.native.llvm.text import LlvmValue
from plait.backends.native.llvm.vectors import LaneArray
from plait.backends.native.scalarize.substitution import SubstitutionRoutine
from plait.backends.native.target import Target


def write_substitution(
    routine: SubstitutionRoutine,
    target: Target,
    _: LaneArray,
    x: LaneArray,
    a: LaneArray,
    b: LaneArray,
) -> None:
    """Solve one row after another, for as many columns at a time as the registers hold."""
    code, n, columns = x.code, routine.n, routine.columns
    width = -(-columns // -(-columns // target.accumulators))

    def ordered(step: LlvmValue) -> LlvmValue:
        return code.sub(n - 1, step) if routine.upper else step

    with code.for_range(columns, step=width) as left, code.for_range(n) as step:
        # The last tile overlaps the one before it, so no remainder loop is needed.
        first, i = code.smin(left, columns - width), ordered(step)
        factors, tile = a.advanced(i, n), x.advanced(first)
        given, row = b.advanced(first).advanced(i, columns), tile.advanced(i, columns)
        for j in range(width):
            row[j] = given[j]
        with code.if_then(code.compare("sgt", step, 0)):
            totals = [row[j] for j in range(width)]
            with code.loop(step, carried=[(y.kind, y.text) for y in totals]) as loop:
                k = ordered(loop.index)
                factor, solved = factors[k], tile.advanced(k, columns)
                totals = [factor.holding(y) - factor * solved[j] for j, y in enumerate(loop.values)]
                loop.values = [y.text for y in totals]
            for j, total in enumerate(totals):
                row[j] = total
        if not routine.unit_diagonal and columns == 1:
            row[0] /= factors[i]
        elif not routine.unit_diagonal:
            reciprocal = 1 / factors[i]
            for j in range(width):
                row[j] *= reciprocal
