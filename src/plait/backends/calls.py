"""The Python expression that runs one op, in the function that the ATen back end generates.

Symbolic sizes appear in it as arithmetic on the list `s` of the symbols' bound values. Those may be
`torch.SymInt`s, so the expression neither hashes nor compares them.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

from plait import _torch
from plait.ir.sizes import Symbolic, code_of, is_symbolic, resolved, symbols_in, tuple_code
from plait.ir.substitution import env_of, map_numbers, substitute, symbolic_numbers
from plait.ops.base import Backend, Primitive
from plait.ops.layout import Broadcast, Reshape
from plait.ops.markers import Marker
from plait.ops.opaque import Aten
from plait.ops.slicing import Slice
from plait.transforms.batching import Loop
from plait.transforms.control.base import Control

# Makes an object visible to the generated code, and returns its name there.
Namer = Callable[[Any], str]


class AnySize(Primitive):
    """An op whose `bind` gives a function for all sizes, which reads the bound values itself."""


def has_symbols(x: Any) -> bool:
    """Return whether a type, an op or a graph holds a size that can differ between calls."""
    return any(map(is_symbolic, symbolic_numbers(x)))


def symbols_of(x: Any) -> list[int]:
    """Return the positions of the symbols that a type, an op or a graph depends on."""
    return sorted(symbols_in(" ".join({code_of(resolved(n)) for n in symbolic_numbers(x)})))


def call_code(
    op: Any, operands: Sequence[str], nested: Backend, name: Namer, may_vary: bool
) -> str:
    """Return an expression that runs `op` on the variables named `operands`.

    `may_vary` says whether the graph has symbolic sizes. If not, `op` is not searched for any.
    """
    arguments = ", ".join(operands)
    if not may_vary or isinstance(op, Control | Loop | AnySize | Marker) or env_of(op) is None:
        return _view_code(op, arguments) or f"{name(op.bind(nested))}({arguments})"
    op = map_numbers(op, resolved)
    if not has_symbols(op.settings if isinstance(op, Aten) else op):
        return f"{name(op.bind(nested))}({arguments})"
    if op.subgraphs:
        return f"{name(_bound_for_each_size(op, nested))}(s)({arguments})"
    return _view_code(op, arguments) or f"{_constructor(op, name)}.run({arguments})"


def _view_code(op: Primitive, x: str) -> str | None:
    """Return the method calls of a common view, which cost less than a call of its `run`."""
    match op:
        case Reshape(shape):
            return f"{x}.reshape({tuple_code(shape)})"
        case Slice(dim, start, stop, step):
            return f"{x}[{':, ' * dim}{code_of(start)}:{code_of(stop)}:{code_of(step)}]"
        case Broadcast(shape, dims):
            if list(dims) != sorted(dims):
                x += f".permute({sorted(range(len(dims)), key=dims.__getitem__)})"
            if op.new_dims != tuple(range(len(op.new_dims))):
                x += f".view({tuple_code([n if d in dims else 1 for d, n in enumerate(shape)])})"
            return f"{x}.expand({tuple_code(shape)})" if op.new_dims else x
    return None


def _constructor(x: Any, name: Namer) -> str:
    """Return an expression with the value of `substitute(x, s)`, for an `x` with no graph in it."""
    if isinstance(x, Symbolic):
        return x.code
    if env_of(x) is None:
        return name(x)
    if isinstance(x, tuple | list):
        parts = ", ".join(_constructor(part, name) for part in x)
        return f"{name(getattr(x, '_make', type(x)))}([{parts}])"
    fields = [field.name for field in dataclasses.fields(x) if field.init]
    parts = ", ".join(f"{field}={_constructor(getattr(x, field), name)}" for field in fields)
    return f"{name(type(x))}({parts})"


def _bound_for_each_size(op: Primitive, nested: Backend) -> Callable[[Sequence[Any]], Any]:
    """Return a function from the symbols' values to `op`'s function. It keeps the latest few."""

    def bind(*values: Any) -> Any:
        with _torch.pristine_dispatcher():
            return substitute(op, values).bind(nested)

    cached = functools.lru_cache(maxsize=16)(bind)
    return lambda values: (bind if _torch.dispatch_mode_count() else cached)(*values)
