"""`while_loop` and `scan`."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeVar

import torch
from torch import Tensor

from plait import _torch
from plait.api.bodies import (
    as_predicate,
    call_without_writes,
    common_types,
    fall_back,
    format_tree,
    mismatch_error,
    on_devices,
    require_functions,
    require_tuple,
    same_leaves,
    same_structure,
    take_tensors_like,
)
from plait.ir import Type, located, user_source
from plait.ir.sizes import is_symbolic, unwrap
from plait.tracing.bodies import (
    NeedsPython,
    VariesBetweenSteps,
    call_bodies,
    is_recording,
    placeholder,
    trace_body,
)
from plait.tracing.capture import Traced
from plait.tracing.core import rows, trees
from plait.tracing.core.trace import Traceable
from plait.tracing.rng.loops import draw_in_scan, draw_in_while_loop
from plait.transforms.analysis import pick
from plait.transforms.control.closure_conversion import STEPS, scan_graph, while_graph

T = TypeVar("T")


class _TreeType:
    """The structure, shapes and dtypes that a pytree must keep at every step of a loop.

    A scalar may start on the CPU, as a Python number does. Once on a GPU, it stays there.
    """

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
        elif (common := types if types == self.types else common_types(self.types, types)) is None:
            change = "shape or dtype"
        elif not same_leaves(skeleton, self.skeleton):
            change = "a value that is not a tensor"
        else:
            self.types = common
            return skeleton.fill(tensors if types is common else on_devices(tensors, common))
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

    def traced_by(self, trace: Callable[[], T | NeedsPython]) -> T | NeedsPython:
        """Return `trace()`, which is repeated if a step takes a scalar from the CPU to a GPU."""
        while isinstance(result := trace(), NeedsPython):
            tensors, skeleton = take_tensors_like(self.first, None, trees.flatten_to_tensors)
            if list(map(Type.of, tensors)) == self.types:
                break
            self.first = skeleton.fill(on_devices(tensors, self.types))
            self.tensors, self.traced = trees.take_tensors(self.first)
        return result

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


def _require_count(title: str, name: str, count: Any) -> None:
    """Raise unless `count` is a number of steps. That does not fix one that is symbolic."""
    is_int = isinstance(count, Integral | torch.SymInt) and not isinstance(count, bool)
    if not is_int or count < 0:
        got = count if is_int else "Tensor" if isinstance(count, Tensor) else type(count).__name__
        problem = f"{title}: {name} must be an int that is at least 0, or None, got {got}."
        raise RuntimeError(located(problem))


@_torch.hidden_from_dynamo
def while_loop(
    cond_fn: Callable[..., Any],
    body_fn: Callable[..., Any],
    carried: Sequence[Any],
    *,
    max_steps: int | None = None,
) -> tuple[Any, ...]:
    """Run `while cond_fn(*carried): carried = body_fn(*carried)`, and return the last tuple.

    Under `vmap` each example has its own trip count. The loop can be differentiated in both modes,
    to any order.

    Args:
        cond_fn: Returns a bool, or a tensor with one element.
        body_fn: Returns a tuple with the structure, shapes and dtypes of `carried`. Both functions
            may close over tensors and modules, but must not write to their arguments.
        carried: A tuple of tensors or containers of them. Python numbers become tensors.
        max_steps: The most times that `body_fn` may run. If `cond_fn` still holds after that, for
            any example, a `RuntimeError` is raised.

    Example:
        >>> def halvings(x):
        ...     return plait.while_loop(lambda x, n: x > 1, lambda x, n: (x / 2, n + 1), (x, 0))[1]
        >>> plait.vmap(halvings)(torch.tensor([1.0, 8.0, 100.0]))
        tensor([0, 3, 7])
    """
    title = "while_loop"
    require_functions(title, {"cond_fn": cond_fn, "body_fn": body_fn})
    require_tuple(title, "the carried values", carried)
    if max_steps is not None:
        _require_count(title, "max_steps", max_steps)
    carry = _Carry(title, tuple(carried))

    def test(*values: Any) -> bool | Tensor:
        return as_predicate(title, "the result of cond_fn", cond_fn(*values))

    def step(*values: Any) -> tuple[Any, ...]:
        result = body_fn(*values)
        return carry.checked(tuple(result) if isinstance(result, tuple | list) else (result,))

    def in_python() -> Any:
        values, steps = carry.first, 0
        while call_without_writes(title, test, *values):
            if max_steps is not None and steps >= max_steps:
                raise RuntimeError(_unfinished_message(max_steps))
            values, steps = call_without_writes(title, step, *values), steps + 1
        return values

    if not is_recording():
        return in_python()
    if max_steps is None:
        last = carry.traced_by(partial(_traced_while, carry, test, step))
    else:
        last = carry.traced_by(partial(_traced_bounded_while, carry, test, step, max_steps))
    if isinstance(last, NeedsPython):
        return fall_back(title, last, in_python)
    return carry.traced.fill(last)


def _trace_while_bodies(
    carried: Sequence[Tensor], *bodies: Traceable
) -> list[Traced] | NeedsPython:
    """Trace the condition and the step of a while loop, which take `(step number, *carried)`."""
    arguments, traces = [placeholder(STEPS, False), *carried], []
    for body in bodies:
        traced = trace_body("while_loop", body, arguments, draw_in_while_loop)
        if isinstance(traced, NeedsPython):
            return traced
        traces.append(traced)
    return traces


def _traced_while(
    carry: _Carry, test: Callable[..., Any], step: Callable[..., Any]
) -> Sequence[Tensor] | NeedsPython:
    """Record a while loop, and return the tensors of its last carry."""
    traces = _trace_while_bodies(
        carry.placeholders(),
        lambda _, *tensors: ([_as_tensor(test(*carry.traced.fill(tensors)))], None),
        lambda _, *tensors: (carry.tensors_of(step(*carry.traced.fill(tensors))), None),
    )
    if isinstance(traces, NeedsPython):
        return traces
    return call_bodies(while_graph, carry.tensors, traces, 1 + len(carry.tensors))


def _traced_bounded_while(
    carry: _Carry, test: Callable[..., Any], step: Callable[..., Any], max_steps: int
) -> Sequence[Tensor] | NeedsPython:
    """Like `_traced_while`, with a check that the loop ends within `max_steps`.

    A check inside the loop would keep it out of kernels. So the loop carries the latest result of
    `test`, and that is checked afterwards.
    """

    def tested(values: Any) -> Tensor:
        # On the CPU, a failed check raises. On a GPU it would be a device-side assertion.
        return _as_tensor(call_without_writes("while_loop", test, *values)).cpu()

    def step_and_test(steps: Tensor, is_running: Tensor, *tensors: Tensor) -> Any:
        values = step(*carry.traced.fill(tensors))
        return [tested(values), *carry.tensors_of(values)], None

    traces = _trace_while_bodies(
        [placeholder(STEPS._replace(dtype=torch.bool), False), *carry.placeholders()],
        lambda steps, is_running, *_: ([is_running & (steps < max_steps)], None),
        step_and_test,
    )
    if isinstance(traces, NeedsPython):
        return traces
    first = [tested(carry.first), *carry.tensors]
    is_running, *last = call_bodies(while_graph, first, traces, 1 + len(first))
    _torch.aten_operator("_assert_async.msg")(~is_running, _unfinished_message(max_steps))
    return last


def _unfinished_message(max_steps: int) -> str:
    # Formatting a symbolic number would fix it, and each of its values would need a trace.
    limit = f"max_steps={max_steps}" if type(max_steps) is int else "max_steps"
    problem = f"while_loop: the loop has reached {limit}, and cond_fn is still true."
    return located(problem, "Raise max_steps, or look for a value that never meets the condition.")


@_torch.hidden_from_dynamo
def scan(
    fn: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    dim: int = 0,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Run `carry, y = fn(carry, x)` for each slice `x` of `xs`, and return `(carry, ys)`.

    Under a transform `fn` is traced once, so compile time does not grow with the length.

    Args:
        fn: May close over tensors and modules, but must not write to its arguments.
        init: The first carry: a tensor or a container. Python numbers become tensors. Every carry
            must have its structure, shapes and dtypes.
        xs: A tensor, or a container of tensors of one length along `dim`. With None, `fn` gets
            None at each step.
        length: The number of steps. It is needed if `xs` has no tensor, and must else be theirs.
        dim: The axis to slice, and the axis on which the `ys` are stacked, in the order of `xs`.
        reverse: Whether to go from the last slice to the first.

    Example:
        >>> plait.scan(lambda total, x: (total + x, total), 0.0, torch.tensor([1.0, 2.0, 3.0]))
        (tensor(6.), tensor([0., 1., 3.]))
        >>> plait.scan(lambda power, _: (2 * power, power), 1, length=4)
        (tensor(16), tensor([1, 2, 4, 8]))
    """
    title = "scan"
    require_functions(title, {"fn": fn})
    carry, (leaves, sliced) = _Carry(title, init), trees.flatten_to_arrays(xs, dim)
    length = _length_of(list(filter(trees.is_array, leaves)), dim, length)
    count = len(carry.tensors)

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
        every_row = list(zip(*columns)) if columns else [()] * length
        for row in every_row[:: -1 if reverse else 1]:
            value, y = call_without_writes(title, lambda c, x: step(c, x.__getitem__), value, row)
            y_type = y_type or _TreeType("scan: the result y", y)
            ys, structure = trees.flatten_to_arrays(y_type.checked(y))
            steps.append(ys)
        if y_type is None:
            problem = "scan: the length is 0 and fn cannot be traced, so ys have no known shapes."
            raise RuntimeError(located(problem, "Skip the scan where xs is empty."))
        ys = [
            _stacked(y, dim_of(y[0])) if trees.is_array(y[0]) else y[0]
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
    draw = partial(draw_in_scan, length)
    traced = carry.traced_by(lambda: trace_body(title, body, carry.placeholders() + slices, draw))
    if isinstance(traced, NeedsPython):
        return fall_back(title, traced, in_python)
    own = [*carry.tensors, *stacks, *pick(traced.operands, traced.batched)]
    assemble = partial(scan_graph, count, length, bool(reverse))
    results = call_bodies(assemble, own, [traced], count + len(slices))
    structure, skeletons, dims = traced.static
    ys = rows.stack_all(skeletons, results[count:], length, dims)
    return carry.traced.fill(results[:count]), trees.unflatten(structure, ys)


def _stacked(steps: Sequence[Any], dim: int) -> Tensor:
    """Stack a scan's results, of which the first few may be scalars that were still on the CPU."""
    if isinstance(steps[0], Tensor) and steps[0].device != steps[-1].device:
        device = steps[-1].device if steps[0].is_cpu else steps[0].device
        steps = [y.to(device) for y in steps]
    return torch.stack(tuple(steps), dim)


def _row_type(stack: Type) -> Type:
    return stack.with_shape(stack.shape[1:])


def _length_of(stacks: Sequence[Any], dim: int, length: Any) -> int:
    """Return the number of steps of a scan over `stacks`, given its option `length`."""
    if length is not None:
        _require_count("scan", "length", length)
    if stacks:
        found = common_length("scan", stacks, dim, "Close over what all steps share.")
        if length is not None and length != found:
            problem = f"scan: length={length} differs from that of xs along dim={dim}, {found}."
            raise RuntimeError(located(problem, "Leave out length, or slice xs."))
        return unwrap(found)
    if length is None:
        problem = "scan: xs must hold at least one tensor, or length must be given."
        raise RuntimeError(located(problem, "For n steps without input, pass length=n."))
    if not isinstance(dim, int):
        raise RuntimeError(located(f"scan: dim must be an int, got {dim!r}."))
    return unwrap(length) if is_symbolic(unwrap(length)) else operator.index(length)


def common_length(title: str, arrays: Sequence[Any], dim: int, advice: str) -> int:
    """Return the length along `dim` of the arrays in `xs`. If they differ, raise with `advice`."""
    shapes = [list(x.shape) for x in arrays]
    if not isinstance(dim, int) or not all(-len(shape) <= dim < len(shape) for shape in shapes):
        raise RuntimeError(located(f"{title}: dim={dim!r} is no axis of xs, of shapes {shapes}."))
    if any(shape[dim] != shapes[0][dim] for shape in shapes):
        problem = f"{title}: the tensors in xs must have one length along dim={dim}, got {shapes}."
        raise RuntimeError(located(problem, advice))
    return shapes[0][dim]
