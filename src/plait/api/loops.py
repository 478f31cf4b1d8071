"""`while_loop` and `scan`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.api.bodies import (
    as_predicate,
    call_without_writes,
    fall_back,
    format_tree,
    mismatch_error,
    require_functions,
    require_tuple,
    same_leaves,
    same_structure,
    take_tensors_like,
)
from plait.ir import Type, located, user_source
from plait.ir.sizes import unwrap
from plait.tracing.bodies import (
    NeedsPython,
    VariesBetweenSteps,
    call_bodies,
    is_recording,
    placeholder,
    trace_body,
)
from plait.tracing.core import rows, trees
from plait.tracing.rng.loops import draw_in_scan, draw_in_while_loop
from plait.transforms.analysis import pick
from plait.transforms.control.closure_conversion import STEPS, scan_graph, while_graph


class _TreeType:
    """The structure, shapes and dtypes that a pytree must keep at every step of a loop."""

    def __init__(self, subject: str, tree: Any) -> None:
        self.subject = subject
        tensors, self.skeleton = take_tensors_like(tree, None, trees.flatten_to_tensors)
        self.types = list(map(Type.of, tensors))

    def checked(self, tree: Any) -> Any:
        """Return `tree` with its dicts in this type's order, or raise if it has another type."""
        like = self.skeleton.structure
        tensors, skeleton = take_tensors_like(tree, like, trees.flatten_to_tensors)
        types = list(map(Type.of, tensors))
        if not same_structure(skeleton, self.skeleton):
            change = "structure"
        elif types != self.types:
            change = "shape or dtype"
        elif not same_leaves(skeleton, self.skeleton):
            change = "a value that is not a tensor"
        else:
            return skeleton.fill(tensors)
        sides = {
            "before": format_tree(self.skeleton, self.types),
            "after": format_tree(skeleton, types),
        }
        raise mismatch_error(f"{self.subject} changes in {change} in a step.", sides)


class _Carry(_TreeType):
    """A loop's first carry. Python numbers become tensors, so that a step can change them."""

    def __init__(self, title: str, tree: Any) -> None:
        self.first = _with_tensors_for_numbers(tree)
        super().__init__(f"{title}: the carry", self.first)
        # What a graph carries. That includes the tensors among a tensor's attributes.
        self.tensors, self.traced = trees.take_tensors(self.first)

    def checked(self, tree: Any) -> Any:
        return super().checked(_with_tensors_for_numbers(tree))

    def tensors_of(self, tree: Any) -> list[Tensor]:
        """Return what a graph carries for a step's result, if one trace can serve all steps."""
        tensors, skeleton = trees.take_tensors(tree)
        is_typed_alike = list(map(Type.of, tensors)) == list(map(Type.of, self.tensors))
        if not (is_typed_alike and skeleton.is_like(self.traced)):
            raise VariesBetweenSteps("changes the class or the attributes of a carried tensor")
        return tensors

    def placeholders(self) -> list[Tensor]:
        # A carry may come to require grad only in a later step.
        return [placeholder(Type.of(x), torch.is_grad_enabled()) for x in self.tensors]


def _as_tensor(leaf: Any) -> Any:
    return torch.full((), leaf) if type(leaf) in (bool, int, float, complex) else leaf


def _with_tensors_for_numbers(tree: Any) -> Any:
    leaves, structure = trees.flatten_to_tensors(tree)
    return trees.unflatten(structure, map(_as_tensor, leaves))


@_torch.hidden_from_dynamo
def while_loop(
    cond_fn: Callable[..., Any], body_fn: Callable[..., Any], carried: Sequence[Any]
) -> tuple[Any, ...]:
    """Run `while cond_fn(*carried): carried = body_fn(*carried)`, and return the last tuple.

    Under `vmap` each example has its own trip count. The loop can be differentiated in both modes,
    to any order.

    Args:
        cond_fn: Returns a bool, or a tensor with one element.
        body_fn: Returns a tuple with the structure, shapes and dtypes of `carried`. Both functions
            may close over tensors and modules, but must not write to their arguments.
        carried: A tuple of tensors or containers of them. Python numbers become tensors.

    Example:
        >>> def halvings(x):
        ...     return plait.while_loop(lambda x, n: x > 1, lambda x, n: (x / 2, n + 1), (x, 0))[1]
        >>> plait.vmap(halvings)(torch.tensor([1.0, 8.0, 100.0]))
        tensor([0, 3, 7])
    """
    title = "while_loop"
    require_functions(title, {"cond_fn": cond_fn, "body_fn": body_fn})
    require_tuple(title, "the carried values", carried)
    carry = _Carry(title, tuple(carried))

    def test(*values: Any) -> bool | Tensor:
        return as_predicate(title, "the result of cond_fn", cond_fn(*values))

    def step(*values: Any) -> tuple[Any, ...]:
        result = body_fn(*values)
        return carry.checked(tuple(result) if isinstance(result, tuple | list) else (result,))

    def in_python() -> Any:
        values = carry.first
        while call_without_writes(title, test, *values):
            values = call_without_writes(title, step, *values)
        return values

    if not is_recording():
        return in_python()
    arguments, traces = [placeholder(STEPS, False), *carry.placeholders()], []
    for body in (
        lambda _, *tensors: ([_as_tensor(test(*carry.traced.fill(tensors)))], None),
        lambda _, *tensors: (carry.tensors_of(step(*carry.traced.fill(tensors))), None),
    ):
        traced = trace_body(title, body, arguments, draw_in_while_loop)
        if isinstance(traced, NeedsPython):
            return fall_back(title, traced, in_python)
        traces.append(traced)
    return carry.traced.fill(call_bodies(while_graph, carry.tensors, traces, len(arguments)))


@_torch.hidden_from_dynamo
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any,
    *,
    dim: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` for each slice `x` of `xs`, and return `(carry, ys)`.

    Under a transform `fn` is traced once, so compile time does not grow with the length.

    Args:
        fn: May close over tensors and modules, but must not write to its arguments.
        init: The first carry: a tensor or a container. Python numbers become tensors. Every carry
            must have its structure, shapes and dtypes.
        xs: A tensor, or a container of tensors of one length along `dim`.
        dim: The axis to slice, and the axis on which the `ys` are stacked, in the order of `xs`.
        reverse: Whether to go from the last slice to the first.

    Example:
        >>> plait.scan(lambda total, x: (total + x, total), 0.0, torch.tensor([1.0, 2.0, 3.0]))
        (tensor(6.), tensor([0., 1., 3.]))
    """
    title = "scan"
    require_functions(title, {"fn": fn})
    carry, (leaves, sliced) = _Carry(title, init), trees.flatten_to_arrays(xs, dim)
    length, count = _length_of(list(filter(trees.is_array, leaves)), dim), len(carry.tensors)

    def step(value: Any, row: Callable[[int], Any]) -> tuple[Any, Any]:
        given = [row(i) if trees.is_array(x) else x for i, x in enumerate(leaves)]
        result = fn(value, trees.unflatten(sliced, given))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            got = trees.describe(trees.flatten_to_tensors(result)[1])
            problem = f"scan: fn must return a pair (carry, y), got {got}."
            raise RuntimeError(located(problem, "Return None for a y that you do not need."))
        return carry.checked(result[0]), result[1]

    def dim_of(y: Any) -> int:
        # As in PyTorch, a result with too few axes to be stacked on `dim` is stacked in front.
        return dim if trees.is_array(y) and -y.ndim - 1 <= dim <= y.ndim else 0

    def in_python() -> tuple[Any, Any]:
        value, steps, y_type = carry.first, [], None
        columns = [
            rows.take_all_rows(x, dim) if trees.is_array(x) else [x] * length for x in leaves
        ]
        for row in list(zip(*columns))[:: -1 if reverse else 1]:
            value, y = call_without_writes(title, lambda c, x: step(c, x.__getitem__), value, row)
            y_type = y_type or _TreeType("scan: the result y", y)
            ys, structure = trees.flatten_to_arrays(y_type.checked(y))
            steps.append(ys)
        if y_type is None:
            problem = "scan: xs is empty and fn cannot be traced, so the shapes of ys are unknown."
            raise RuntimeError(located(problem, "Skip the scan where xs is empty."))
        ys = [
            torch.stack(y, dim_of(y[0])) if trees.is_array(y[0]) else y[0]
            for y in zip(*steps[:: -1 if reverse else 1])
        ]
        return value, trees.unflatten(structure, ys)

    def body(*tracers: Tensor) -> tuple[list[Tensor], Any]:
        rest = iter(tracers[count:])
        value, y = step(carry.traced.fill(tracers[:count]), lambda i: parts[i][1](rest))
        ys, structure = trees.flatten_to_arrays(y)
        tensors, skeletons = rows.take_row_tensors(ys)
        return carry.tensors_of(value) + tensors, (structure, skeletons, list(map(dim_of, ys)))

    if not is_recording() and length:
        return in_python()
    try:
        parts = {i: rows.split(x, dim) for i, x in enumerate(leaves) if trees.is_array(x)}
    except rows.IrregularRows:
        reason = NeedsPython("gets rows that are more than slices of tensors", user_source())
        return fall_back(title, reason, in_python)
    stacks = [x for batches, _ in parts.values() for x in batches]
    slices = [placeholder(_row_type(Type.of(x)), x.requires_grad) for x in stacks]
    arguments = carry.placeholders() + slices
    traced = trace_body(title, body, arguments, partial(draw_in_scan, length))
    if isinstance(traced, NeedsPython):
        return fall_back(title, traced, in_python)
    own = [*carry.tensors, *stacks, *pick(traced.operands, traced.batched)]
    assemble = partial(scan_graph, count, length, bool(reverse))
    results = call_bodies(assemble, own, [traced], len(arguments))
    structure, skeletons, dims = traced.static
    ys = rows.stack_all(skeletons, results[count:], length, dims)
    return carry.traced.fill(results[:count]), trees.unflatten(structure, ys)


def _row_type(stack: Type) -> Type:
    return stack.with_shape(stack.shape[1:])


def _length_of(stacks: Sequence[Any], dim: int) -> int:
    if not stacks:
        problem = "scan: xs must hold at least one tensor."
        raise RuntimeError(located(problem, "For n steps without input, pass torch.arange(n)."))
    shapes = [list(x.shape) for x in stacks]
    if not isinstance(dim, int) or not all(-len(shape) <= dim < len(shape) for shape in shapes):
        raise RuntimeError(located(f"scan: dim={dim!r} is no axis of xs, of shapes {shapes}."))
    if any(shape[dim] != shapes[0][dim] for shape in shapes):
        problem = f"scan: the tensors in xs must have one length along dim={dim}, got {shapes}."
        raise RuntimeError(located(problem, "Close over what all steps share."))
    return unwrap(shapes[0][dim])
