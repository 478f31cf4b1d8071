"""Generated code that flattens or unflattens pytrees of one known structure.

A generic walk over the structure on every call would cost more than a small kernel does.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from plait.ir.sizes import SMALLEST
from plait.tracing.core import trees
from plait.tracing.numbers.calls import NumberCall, carrier_of
from plait.tracing.numbers.history import LARGEST_SIZE, NumberRole
from plait.tracing.numbers.replay import ReplayedSkeleton

_DEEPEST_LITERAL = 20  # Python's parser limits how brackets nest


class _Globals(dict[str, Any]):
    """The globals of a generated function."""

    def name(self, value: Any) -> str:
        self[name := f"c{len(self)}"] = value
        return name

    def function(self, parameter: str, lines: Sequence[str]) -> Callable[[Any], Any]:
        text = "\n ".join([f"def run({parameter}):", *lines])
        exec(compile(text, "<plait pattern>", "exec"), scope := dict(self))
        return scope.pop("run")


def matcher(
    leaves: Sequence[Any], structure: trees.Structure, numbers: NumberCall
) -> Callable[[Any], tuple[Any, ...] | None]:
    """Return a function that flattens a pytree like this one, or with no `structure` its leaves.

    That function returns the leaves at the positions of the tensors, without checking
    that they are tensors. It returns None if the structure or any other leaf differs. It treats
    the numbers as `numbers` does: it publishes those that are inputs, and appends any carriers.
    """
    scope = _Globals(flatten=trees.flatten, key_of=trees.key_of, carrier_of=carrier_of)
    lines: list[str] = []
    names: list[str] = []
    is_tensor = [isinstance(leaf, Tensor) for leaf in leaves]
    plain: list[str] = []  # a tensor that gains an attribute becomes a container

    def take_apart(name: str, structure: trees.Structure, is_flat: bool = False) -> None:
        if structure is None:
            if not is_flat and is_tensor[len(names)]:
                plain.append(f"{name}.__dict__")
            return names.append(name)
        kind, context, parts = structure
        if kind is type(None):
            return lines.append(f"if {name} is not None: return")
        if kind is tuple or kind is list:
            test, items = f"len({name}) != {len(parts)}", name
        elif kind is dict:
            test, items = f"tuple({name}) != {scope.name(context)}", f"{name}.values()"
        else:
            lines.append(f"leaves, structure = flatten({name})")
            test, items = f"structure != {scope.name(structure)}", "leaves"
            parts = [None] * trees.count_leaves(structure)
        if items != "leaves":
            test = f"type({name}) is not {kind.__name__} or {test}"
        children = [f"x{len(lines)}_{i}" for i in range(len(parts))]
        lines.extend([f"if {test}: return", f"[{', '.join(children)}] = {items}"])
        for child, part in zip(children, parts):
            take_apart(child, part, items == "leaves")

    if structure is None:
        names += [f"x{i}" for i in range(len(leaves))]
        lines.append(f"[{', '.join(names)}] = tree")
    else:
        take_apart("tree", structure)
    for i, (name, leaf) in enumerate(zip(names, leaves)):
        if (role := numbers.roles.get(i)) in (NumberRole.SIZE, NumberRole.STAND_IN):
            lines.append(f"if type({name}) is not {scope.name(type(leaf))}: return")
            lines += [f"if not {SMALLEST} <= {name} < {LARGEST_SIZE}: return"] * (
                role is NumberRole.SIZE
            )
        elif not isinstance(leaf, Tensor):
            test = f"key_of({name}) != {scope.name(trees.key_of(leaf))}"
            is_other = "" if isinstance(leaf, slice) else f"{name} is not {scope.name(leaf)} and "
            lines.append(f"if {is_other}{test}: return")
    if plain:
        lines += ["try:", f" if {' or '.join(plain)}: return", "except AttributeError: return"]
    tensors = "".join(f"{name}, " for name, x in zip(names, leaves) if isinstance(x, Tensor))
    tensors += "".join(f"carrier_of({names[i]}), " for i in numbers.with_role(NumberRole.SIZE))
    if numbers.positions:
        given = ", ".join(names[i] for i in numbers.positions)
        lines.append(f"{scope.name(numbers.history.call)}.arguments = [{given}]")
    return scope.function("tree", [*lines, f"return ({tensors})"])


def filler(skeleton: trees.Skeleton) -> Callable[[Sequence[Tensor]], Any]:
    """Return a faster equivalent of `skeleton.fill`."""
    scope, positions = _Globals(unflatten=trees.unflatten), iter(range(skeleton.count))
    terms = [
        f"tensors[{next(positions)}]" if is_tensor else scope.name(leaf)
        for leaf, is_tensor in zip(skeleton.leaves, skeleton.is_tensor)
    ]
    lines = []
    if isinstance(skeleton, ReplayedSkeleton):
        lines = [f"numbers = {scope.name(skeleton.replay.after)}(tensors)"]
        for i, position in enumerate(skeleton.positions):
            terms[position] = f"numbers[{i}]"
    leaves = iter(terms)

    def written(structure: trees.Structure, depth: int) -> str:
        if structure is None:
            return next(leaves)
        kind, context, parts = structure
        if kind not in (tuple, list, dict) or depth == _DEEPEST_LITERAL:
            own = [next(leaves) for _ in range(trees.count_leaves(structure))]
            return f"unflatten({scope.name(structure)}, [{', '.join(own)}])"
        items = [f"{written(part, depth + 1)}, " for part in parts]
        if kind is dict:
            return "{" + "".join(f"{scope.name(k)}: {x}" for k, x in zip(context, items)) + "}"
        return f"[{''.join(items)}]" if kind is list else f"({''.join(items)})"

    return scope.function("tensors", [*lines, f"return {written(skeleton.structure, 0)}"])
