"""The symbolic layouts of a trace's operands."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from plait import _torch
from plait.ir.exported_sizes import active_env
from plait.ir.sizes import ShapeEnv, fixed, hint, unwrap
from plait.ir.substitution import env_of, map_numbers
from plait.tracing.core.symints import SYMBOLIC_TYPES
from plait.tracing.core.tracer import Layout, Tracer

# The attribute that marks an error which a kernel raised for the bound sizes.
RAISED_FOR_REAL_SIZES = "_plait_raised_for_real_sizes"


class SymbolicShapes:
    """The symbols of an outermost trace and of those inside it, and which operands have them."""

    def __init__(
        self,
        env: ShapeEnv | None = None,
        *,
        counts: dict[Hashable, int | None] | None = None,
        counts_vary: bool = False,
    ) -> None:
        self.env = env or ShapeEnv()
        # The sizes that the data decided in the function's earlier traces, with None for those that
        # have changed. Without this record, none of them gets a symbol.
        self.counts = counts
        self._counts_vary = counts_vary  # whether they get one before they have changed
        self.len_callers: dict[int, dict[str, Any]] = {}  # see `lengths`
        self._is_fixed = False
        self._visits: Counter[Hashable] = Counter()

    def layout_of(self, tensor: Tensor, position: int | None) -> Layout:
        """Return the layout in the traces of a real tensor, with its position if an argument."""
        return Layout.of(tensor)

    def may_explain(self, error: Exception) -> bool:
        """Return whether a trace that raised `error` might succeed with fixed sizes."""
        if self._is_fixed or not self.env.symbols or hasattr(error, RAISED_FOR_REAL_SIZES):
            return False
        return isinstance(error, TypeError | AssertionError) or not _torch.is_users_raise(error)

    def fix(self, error: Exception | None = None) -> None:
        """Make every size fixed, for another attempt at the trace that raised `error`."""
        self.counts, self._is_fixed = None, True
        for index in range(len(self.env.symbols)):
            self.env.fix(index)

    def has_varied(self, line: Hashable, count: int) -> bool:
        """Record a size that the data decided at this line. Return whether it needs a symbol."""
        assert self.counts is not None
        self._visits[line] += 1
        key = line, self._visits[line]
        if self.counts.setdefault(key, count) != count:
            self.counts[key] = None
        return self._counts_vary or self.counts[key] is None


def exported_shapes() -> SymbolicShapes | None:
    """Return the symbols for an outermost trace, if `torch.export` or `make_fx` provides them."""
    env = active_env()
    return None if env is None else SymbolicShapes(env)


def with_fixed_sizes(x: Any) -> Any:
    """Return a symbolic size as a number, or a view of a tracer that has no symbolic sizes.

    This guards that they keep their values. Anything else is returned as it is.
    """
    if not isinstance(x, Tracer):
        return fixed(unwrap(x)) if type(x) in SYMBOLIC_TYPES else x
    view = x.traced_view
    if env_of((view.layout, view.offset)) is None:
        return x
    layout, _ = map_numbers((view.layout, view.offset), fixed)
    return x.view(layout.type.shape)


def with_shape(layout: Layout, shape: Sequence[Any]) -> Layout:
    """Return a real layout with the symbolic `shape` that it has in this call."""
    strides, type = symbolic_strides(shape, layout.strides), layout.type.with_shape(shape)
    if None in strides:
        return Layout.contiguous(type)
    return layout._replace(type=type, strides=tuple(strides))


def symbolic_strides(shape: Sequence[Any], strides: Sequence[int]) -> list[Any]:
    """Return real `strides` as products of the sizes in `shape`, with None where one is none."""
    found: list[Any] = [None] * len(shape)
    known: dict[int, Any] = {0: 0, 1: 1}
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], shape[dim] == 1)):
        stride = found[dim] = known.get(strides[dim])
        if stride is not None and hint(shape[dim]) > 1:
            known[strides[dim] * hint(shape[dim])] = stride * shape[dim]
        elif stride is None and hint(shape[dim]) <= 1:
            found[dim] = strides[dim]  # it addresses nothing
    return found
