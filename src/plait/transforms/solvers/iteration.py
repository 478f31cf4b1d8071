"""What iterative solvers are written with: a loop on named values, norms and scalar broadcasts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from plait.ir import Graph, Value, current_builder, inline
from plait.ops import pointwise as p
from plait.ops.constants import full
from plait.ops.contraction import contract
from plait.ops.convergence import Failure
from plait.ops.layout import expand, reduce_sum, reshape
from plait.ops.linalg import Solve
from plait.ops.reductions import Extremum
from plait.ops.slicing import concat, narrow, resized
from plait.transforms.analysis import partial_eval
from plait.transforms.control.while_loop import While
from plait.transforms.simplify import Simplifier, build_flat

State = TypeVar("State", bound=tuple[Any, ...])
# Emits a function of one vector. It may read any value of the enclosing graphs.
VectorFunction = Callable[[Value], Value]


class Solution(NamedTuple):
    """The result of a solver, with the scalars that `CheckSolve` takes."""

    x: Value
    failure: Value  # a `Failure`, or 0
    residual: Value  # its norm


def iterate(step: Callable[[State, Value], tuple[State, Value]], first: State, go: Value) -> State:
    """Emit `while go: state, go = step(state, count)`, and return the last state.

    A state is a named tuple of values or of such tuples, and `count` is the number of earlier
    steps. `step` may read values of the enclosing graphs, and must make `go` false in a finite
    number of steps. The loop is not for differentiating.
    """
    carries = [go, counter(go, 0), *_flattened(first)]
    source = current_builder().source
    with Simplifier() as builder:
        builder.source = source
        _, count, *values = [builder.input(x.type) for x in carries]
        state, goes_on = step(_like(first, iter(values)), count)
        body = builder.finish([goes_on, count + 1, *_flattened(state)])
    defined = {y for node in body.nodes for y in node.outputs}.union(body.inputs)
    read = [x for node in body.nodes for x in node.inputs] + list(body.outputs)
    closure = [x for x in dict.fromkeys(read) if x not in defined]
    # Batching turns the body into a branch, out of which a back end could not always hoist.
    invariants, rest = partial_eval(
        Graph([*body.inputs, *closure], body.nodes, body.outputs),
        [True] * len(carries) + [False] * len(closure),
        [True] * len(carries),
    )
    flat = build_flat(lambda *xs: inline(rest, xs), rest.input_types)
    loop = While(flat, len(carries), 0, is_finite=True)
    return _like(first, iter(loop.emit(*carries, *inline(invariants, closure))[2:]))


def _flattened(state: Any) -> list[Value]:
    return [state] if isinstance(state, Value) else [x for part in state for x in _flattened(part)]


def _like(state: Any, values: Iterator[Value]) -> Any:
    """Return `state` with the next of `values` in the place of each of its own."""
    if isinstance(state, Value):
        return next(values)
    return state._make([_like(part, values) for part in state])


def applied(graph: Graph, closure: Sequence[Value]) -> VectorFunction:
    """Return the function of the first input of `graph`, whose other inputs are `closure`."""
    return lambda x: inline(graph, [x, *closure])[0]


def scalar(like: Value, number: float) -> Value:
    """Emit a number with the dtype and the device of `like`."""
    return full(like.type.with_shape(()), number)


def counter(like: Value, number: int) -> Value:
    """Emit an integer on the device of `like`. It has 32 bits, to take one lane of a register."""
    return full(like.type.with_shape(()).with_dtype(torch.int32), number)


def truth(like: Value) -> Value:
    """Emit true on the device of `like`."""
    return full(like.type.with_shape(()).with_dtype(torch.bool), True)


def times(factor: Value, x: Value) -> Value:
    return expand(factor, x.shape) * x


def over(x: Value, divisor: Value) -> Value:
    """Emit `x` divided by a scalar, or `x` if that is zero."""
    return x / expand(p.where(p.eq(divisor, 0), 1, divisor), x.shape)


def choose(condition: Value, a: Value, b: Value) -> Value:
    """Emit `a` if the scalar `condition` is true, and else `b`."""
    return p.where(expand(condition, a.shape), a, b)


def pushed(item: Value, items: Value, dim: int = 0) -> Value:
    """Emit `items` with `item` put first along `dim`, and without its last one."""
    first = reshape(item, resized(items.type, dim, 1).shape)
    if items.shape[dim] == 1:
        return first
    return concat([first, narrow(items, dim, 0, items.shape[dim] - 1)], dim)


def dot(a: Value, b: Value) -> Value:
    return contract(a, "i", b, "i", "")


def matvec(matrix: Value, x: Value) -> Value:
    return contract(matrix, "ij", x, "j", "i")


def vecmat(x: Value, matrix: Value) -> Value:
    return contract(x, "i", matrix, "ij", "j")


def solved(matrix: Value, b: Value) -> Value:
    """Emit the solution of a dense system, which is not finite if the matrix has a zero pivot."""
    if b.shape == (1,):  # LAPACK is slow on a batch of these
        return b / reshape(matrix, b.shape)
    return reshape(Solve().emit(matrix, reshape(b, (*b.shape, 1)))[0], b.shape)


def norm(x: Value) -> Value:
    return p.sqrt(dot(x, x))


def max_norm(x: Value) -> Value:
    """Emit the largest magnitude in a vector, which is NaN if an element is."""
    return Extremum((0,), largest=True)(p.absolute(x))


def is_finite(size: Value) -> Value:
    """Emit whether a value that is not negative is finite."""
    return p.lt(size, torch.inf)


def all_of(first: Value, *rest: Value) -> Value:
    return p.bitwise_and(first, all_of(*rest)) if rest else first


def any_of(first: Value, *rest: Value) -> Value:
    return p.bitwise_or(first, any_of(*rest)) if rest else first


def failure(has_converged: Value, *cases: tuple[Value, Failure], otherwise: Failure) -> Value:
    """Emit 0 if `has_converged`, and else the code of the first case whose condition is true."""
    code = counter(has_converged, otherwise)
    for condition, number in reversed([(has_converged, 0), *cases]):
        code = p.where(condition, int(number), code)
    return code


def excess(magnitudes: Value, tolerances: Value) -> Value:
    """Emit by how much `magnitudes` exceed their `tolerances` in all. It is NaN if one is."""
    return reduce_sum(p.relu(magnitudes - tolerances))
