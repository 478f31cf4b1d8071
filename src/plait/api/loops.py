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
from plait.ir import Type, located
from plait.tracing.bodies import (
    NeedsPython,
    call_bodies,
    draw_in_scan,
    is_recording,
    placeholder,
    trace_body,
)
from plait.tracing.core import trees
from plait.tracing.core.trace import tracing
from plait.tracing.rng.while_loops import draw_in_while_loop
from plait.transforms.analysis import pick
from plait.transforms.control.closure_conversion import STEPS, scan_graph, while_graph


class _TreeType:
    """The structure, shapes and dtypes that a pytree must keep at every step of a loop."""

    def __init__(self, subject: str, tree: Any) -> None:
        self.subject = subject
        self.first, self.skeleton = trees.take_tensors(tree)
        self.types = list(map(Type.of, self.first))

    def tensors_of(self, tree: Any) -> list[Tensor]:
        """Return the tensors of `tree`, or raise if it does not have this type."""
        tensors, skeleton = take_tensors_like(tree, self.skeleton.structure)
        types = list(map(Type.of, tensors))
        if not same_structure(skeleton, self.skeleton):
            change = "structure"
        elif types != self.types:
            change = "shape or dtype"
        elif not same_leaves(skeleton, self.skeleton):
            change = "a value that is not a tensor"
        else:
            return tensors
        sides = {
            "before": format_tree(self.skeleton, self.types),
            "after": format_tree(skeleton, types),
        }
        raise mismatch_error(f"{self.subject} changes in {change} in a step.", sides)


class _Carry(_TreeType):
    """The type of a loop's carry. Python numbers become tensors, so that a step can change them."""

    def __init__(self, title: str, tree: Any) -> None:
        super().__init__(f"{title}: the carry", _with_tensors_for_numbers(tree))

    def tensors_of(self, tree: Any) -> list[Tensor]:
        return super().tensors_of(_with_tensors_for_numbers(tree))

    def placeholders(self) -> list[Tensor]:
        # A carry may come to require grad only in a later step.
        return [placeholder(type, torch.is_grad_enabled()) for type in self.types]


def _as_tensor(leaf: Any) -> Any:
    return torch.full((), leaf) if type(leaf) in (bool, int, float, complex) else leaf


def _with_tensors_for_numbers(tree: Any) -> Any:
    leaves, structure = trees.flatten(tree)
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

    def test(*tensors: Tensor) -> bool | Tensor:
        return as_predicate(title, "the result of cond_fn", cond_fn(*carry.skeleton.fill(tensors)))

    def step(*tensors: Tensor) -> list[Tensor]:
        result = body_fn(*carry.skeleton.fill(tensors))
        return carry.tensors_of(tuple(result) if isinstance(result, tuple | list) else (result,))

    def in_python() -> Any:
        tensors = carry.first
        while call_without_writes(title, test, *tensors):
            tensors = call_without_writes(title, step, *tensors)
        return carry.skeleton.fill(tensors)

    if not is_recording():
        return in_python()
    arguments, traces = [placeholder(STEPS, False), *carry.placeholders()], []
    for body in (
        lambda _, *tensors: ([_as_tensor(test(*tensors))], None),
        lambda _, *tensors: (step(*tensors), None),
    ):
        traced = trace_body(title, body, arguments, draw_in_while_loop)
        if isinstance(traced, NeedsPython):
            return fall_back(title, traced, in_python)
        traces.append(traced)
    return carry.skeleton.fill(call_bodies(while_graph, carry.first, traces, len(arguments)))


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
    carry, (stacks, sliced) = _Carry(title, init), trees.take_tensors(xs)
    length, count = _length_of(stacks, dim), len(carry.types)
    stacks = [x.movedim(dim, 0) for x in stacks] if dim else stacks

    def step(*tensors: Tensor) -> tuple[list[Tensor], Any]:
        result = fn(carry.skeleton.fill(tensors[:count]), sliced.fill(tensors[count:]))
        if not (isinstance(result, tuple | list) and len(result) == 2):
            got = trees.describe(trees.flatten(result)[1])
            problem = f"scan: fn must return a pair (carry, y), got {got}."
            raise RuntimeError(located(problem, "Return None for a y that you do not need."))
        return carry.tensors_of(result[0]), result[1]

    def finish(tensors: Sequence[Tensor], results: trees.Skeleton) -> tuple[Any, Any]:
        # As in PyTorch, a result with too few axes to be stacked on `dim` is stacked in front.
        ys = [y.movedim(0, dim) if dim and -y.ndim <= dim < y.ndim else y for y in tensors[count:]]
        return carry.skeleton.fill(tensors[:count]), results.fill(ys)

    def in_python() -> tuple[Any, Any]:
        tensors, rows, y_type = carry.first, [], None
        for row in list(zip(*[x.unbind() for x in stacks]))[:: -1 if reverse else 1]:
            tensors, y = call_without_writes(title, step, *tensors, *row)
            y_type = y_type or _TreeType("scan: the result y", y)
            rows.append(y_type.tensors_of(y))
        if y_type is None:
            problem = "scan: xs is empty and fn cannot be traced, so the shapes of ys are unknown."
            raise RuntimeError(located(problem, "Skip the scan where xs is empty."))
        ys = map(torch.stack, zip(*rows[:: -1 if reverse else 1]))
        return finish([*tensors, *ys], y_type.skeleton)

    def body(*tracers: Tensor) -> tuple[list[Tensor], trees.Skeleton]:
        tensors, y = step(*tracers)
        ys, skeleton = trees.take_tensors(y)
        return tensors + ys, skeleton

    if tracing.trace is None and length:
        return in_python()
    rows = [placeholder(Type.of(x).with_shape(x.shape[1:]), x.requires_grad) for x in stacks]
    arguments = carry.placeholders() + rows
    traced = trace_body(title, body, arguments, partial(draw_in_scan, length))
    if isinstance(traced, NeedsPython):
        return fall_back(title, traced, in_python)
    own = [*carry.first, *stacks, *pick(traced.operands, traced.batched)]
    assemble = partial(scan_graph, count, length, bool(reverse))
    return finish(call_bodies(assemble, own, [traced], len(arguments)), traced.static)


def _length_of(stacks: Sequence[Tensor], dim: int) -> int:
    if not stacks:
        problem = "scan: xs must hold at least one tensor."
        raise RuntimeError(located(problem, "For n steps without input, pass torch.arange(n)."))
    shapes = [list(x.shape) for x in stacks]
    if not isinstance(dim, int) or not all(-len(shape) <= dim < len(shape) for shape in shapes):
        raise RuntimeError(located(f"scan: dim={dim!r} is no axis of xs, of shapes {shapes}."))
    if len({shape[dim] for shape in shapes}) > 1:
        problem = f"scan: the tensors in xs must have one length along dim={dim}, got {shapes}."
        raise RuntimeError(located(problem, "Close over what all steps share."))
    return shapes[0][dim]
