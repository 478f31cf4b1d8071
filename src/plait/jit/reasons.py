"""Why a call needs a new trace, in the user's terms: the argument or object, and the cure."""

import enum
import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from plait import _torch
from plait.ir import Source
from plait.tracing.core import trees


class Cause(enum.Enum):
    """A kind of reason for a trace. Its value is the cure, for when it keeps recurring."""

    SET_UP = ""  # a function's first traces, which do not recur
    STRUCTURE = "Give the argument the same keys, length and classes on every call."
    OBJECT = "Make the object once, outside the loop, or pass the tensors that it holds."
    VALUE = "Use the value outside the compiled function, or pass it as a tensor."
    TENSOR_TYPE = "Convert the tensor before the call, so that it is alike on every call."
    NUMBER = (
        "Pass it as a tensor, and do not let Python read it, as float(), range() and formatting do."
    )
    SHAPE = (
        "The code fixes this size, as a Python loop over it does, or dynamic=False. "
        "Use plait.scan or plait.vmap for the loop, or pad to a few sizes."
    )
    MODE = "Call the function in the same modes, or enter them inside it."
    STATE = "Keep what changes in a tensor and update that in place, or pass it as an argument."
    TENSOR_VALUE = "torch.where, plait.cond and plait.while_loop need no new trace."
    PATH = "With torch.where, plait.cond and plait.while_loop, all examples take one path."
    SINGLE_USE = "Compile only the parts that do the same on every call, such as the loss."
    FALLBACK = "plait.explain shows the trace. Compile only the parts that can be reused."
    NESTING = "Sizes are symbolic only in an outermost compile, so put it around the transform."


class Reason(NamedTuple):
    """Why one call needed a trace."""

    cause: Cause
    text: str  # a clause that can follow "because"
    subject: str = ""  # what changed. Traces are counted for each subject.
    source: Source | None = None  # the line to blame, if that is not the call


FIRST_CALL = Reason(Cause.SET_UP, "it is the first call")
AFTER_SET_UP = Reason(Cause.SET_UP, "the call before it may have been setting up state")
NESTED = Reason(Cause.SET_UP, "it is part of another compiled function")
NEW_MODE = Reason(Cause.MODE, "the grad mode, autocast, the default dtype or another mode is new")
NEW_OUTER_BATCH = Reason(Cause.NESTING, "the uncompiled vmap around it has a new batch size")
_UNNAMED = Reason(Cause.STRUCTURE, "its inputs have a new form, or share tensors in a new way")


def value_read_at(source: Source | None, is_path: bool) -> Reason:
    """Return the reason for a call on which Python would read another value from a tensor.

    With no `source`, the value is a size. `is_path` says that it is one of a `vmap`'s examples.
    """
    if source is None:
        return Reason(Cause.SHAPE, "Python reads a size that the data decides, and it has changed")
    if is_path:
        return Reason(Cause.PATH, "an example takes a new path through the Python", "", source)
    return Reason(Cause.TENSOR_VALUE, "Python reads a value that changes", str(source), source)


def state_change(text: str) -> Reason:
    """Return the reason for a failed guard, from a clause that starts with what changed."""
    return Reason(Cause.STATE, text, text.partition(" went from ")[0])


class UserCall(NamedTuple):
    """A call as the user made it."""

    fn: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # For an object that the cache treats as a container, its parts, each with a step such as `.x`.
    parts_of: Callable[[Any], list[tuple[str, Any]] | None] = lambda item: None

    def named_arguments(self) -> Iterator[tuple[str, Any]]:
        """Yield each argument with the name of its parameter."""
        names, rest = _positional_names(self.fn)
        for i, value in enumerate(self.args):
            yield names[i] if i < len(names) else f"{rest}[{i - len(names)}]", value
        yield from self.kwargs.items()

    def named_leaves(self) -> Iterator[tuple[str, Any]]:
        """Yield each leaf of the arguments with its path, such as `batch["x"]`."""
        return ((path, x) for path, structure, x in self._nodes() if structure is None)

    def facts(self) -> "Facts":
        """Return what a trace may depend on in these arguments. It keeps none of them alive."""
        facts: Facts = {}
        for path, structure, leaf in self._nodes():
            if structure is None:
                facts.update(_facts_of_leaf(f"`{path}`", leaf))
            else:
                form = trees.describe((*structure[:2], (None,) * len(structure[2])))
                facts[f"`{path}`"] = _Fact(Cause.STRUCTURE, form, _shortened(form))
        return facts

    def _nodes(self) -> Iterator[tuple[str, trees.Structure, Any]]:
        opened: set[int] = set()
        return (node for each in self.named_arguments() for node in self._visit(*each, opened))

    def _visit(
        self, name: str, value: Any, opened: set[int]
    ) -> Iterator[tuple[str, trees.Structure, Any]]:
        leaves, whole = trees.flatten(value)
        for path, structure, leaf in _nodes(name, whole, iter(leaves)):
            if (parts := None if structure else self.parts_of(leaf)) is None:
                yield path, structure, leaf
            elif id(leaf) not in opened:
                opened.add(id(leaf))
                for step, part in parts:
                    yield from self._visit(path + step, part, opened)


class _Fact(NamedTuple):
    cause: Cause  # of a trace for which this has changed
    key: Any
    text: str


Facts = dict[str, _Fact]  # by subject, such as "the shape of `x`"


def innermost(fn: Any) -> Any:
    """Return the user's function inside any transforms, decorators and modules."""
    fn = inspect.unwrap(fn)
    return innermost(fn.forward) if isinstance(fn, nn.Module) else fn


def _positional_names(fn: Callable[..., Any]) -> tuple[list[str], str]:
    """Return the names of the positional parameters, and that of the tuple of further ones."""
    try:
        inner = inspect.unwrap(fn)
        parameters = inspect.signature(
            inner.forward if isinstance(inner, nn.Module) else fn
        ).parameters
    except (TypeError, ValueError):  # a builtin
        return [], "args"
    names = [x.name for x in parameters.values() if x.kind < x.VAR_POSITIONAL]
    return names, next((x.name for x in parameters.values() if x.kind is x.VAR_POSITIONAL), "args")


def _nodes(
    path: str, structure: trees.Structure, leaves: Iterator[Any]
) -> Iterator[tuple[str, trees.Structure, Any]]:
    """Yield the path, the structure and any leaf of each node of a tree, parents first."""
    yield path, structure, next(leaves) if structure is None else None
    if structure is not None:
        for step, child in zip(_steps(*structure), structure[2]):
            yield from _nodes(path + step, child, leaves)


def _steps(kind: Any, context: Any, children: tuple[Any, ...]) -> list[str]:
    """Return the Python that selects each child of a container, such as `.x` or `[0]`."""
    if isinstance(kind, type) and issubclass(kind, Tensor):
        return ["", *[f".<attribute {i}>" for i in range(1, len(children))]]
    names = getattr(context, "value", context)
    names = getattr(names, "_fields", names)  # a named tuple's context is its class
    if not isinstance(names, tuple | list) or len(names) != len(children):
        return [f"[{i}]" for i in range(len(children))]
    if hasattr(kind, "keys"):
        return [f'["{x}"]' if isinstance(x, str) else f"[{x!r}]" for x in names]
    return [f".{x}" for x in names]


def _facts_of_leaf(name: str, leaf: Any) -> Iterator[tuple[str, _Fact]]:
    if isinstance(leaf, Tensor):
        yield name, _Fact(Cause.STRUCTURE, Tensor, "a tensor")
        with _torch.without_torch_function():
            parts = {x: getattr(leaf, x) for x in ("dtype", "device", "requires_grad")}
            shape, strides = (
                tuple(leaf.shape),
                leaf.stride() if leaf.layout is torch.strided else (),
            )
        for part, value in parts.items():
            yield f"the {part} of {name}", _Fact(Cause.TENSOR_TYPE, value, str(value))
        yield f"the shape of {name}", _Fact(Cause.SHAPE, str(shape), str(shape))
        yield f"the strides of {name}", _Fact(Cause.TENSOR_TYPE, str(strides), str(strides))
    elif isinstance(leaf, int | float | complex) and not isinstance(leaf, bool):
        yield name, _Fact(Cause.NUMBER, repr(leaf), repr(leaf))
    elif (key := trees.key_of(leaf)) == id(leaf) or inspect.ismethod(leaf):
        yield name, _Fact(Cause.OBJECT, key, type(leaf).__name__)
    else:
        yield name, _Fact(Cause.VALUE, key, reprlib.repr(leaf))


def _shortened(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:40]}...{text[-17:]}"


def _changes(old: Facts, new: Facts) -> list[Reason]:
    """Return what differs between two calls, starting with what surely needs a trace.

    A size or a number that differs may be symbolic, so those come last.
    """
    found = [
        Reason(Cause.STRUCTURE, f"{subject} has another form, or is left out", subject)
        for subject in {**old, **new}
        if subject[1:-1].isidentifier() and (subject in old) != (subject in new)
    ]
    for subject, fact in new.items():
        if (before := old.get(subject, fact)).key == fact.key:
            continue
        shape = subject.replace("the strides", "the shape", 1)
        if shape != subject and old[shape] != new[shape]:
            continue  # the strides follow from the shape
        is_replaced = before.cause is fact.cause is Cause.OBJECT
        change = (
            f"is another {fact.text}" if is_replaced else f"went from {before.text} to {fact.text}"
        )
        found.append(Reason(fact.cause, f"{subject} {change}", subject))
    return sorted(found, key=lambda reason: list(Cause).index(reason.cause))


def difference(earlier: Iterable[Facts], facts: Facts) -> Reason:
    """Return what sets a call's `facts` apart from the most similar of the `earlier` calls."""

    def distance(changes: list[Reason]) -> tuple[int, int]:
        return sum(x.cause not in (Cause.NUMBER, Cause.SHAPE) for x in changes), len(changes)

    changes = min((_changes(old, facts) for old in earlier), key=distance, default=[])
    if not changes:
        return _UNNAMED
    first, *rest = changes
    unsure = first.cause in (Cause.NUMBER, Cause.SHAPE)
    others = [x.text for x in rest if unsure or x.cause is first.cause][:2]
    return first._replace(text=", and ".join([first.text, *others]))


def number_change(old: Facts, new: Facts) -> Reason:
    """Return the reason for a call whose numbers fail a guard, though the key leaves them open."""
    changes = [x for x in _changes(old, new) if x.cause is Cause.NUMBER]
    text = ", and ".join(x.text for x in changes[:3]) or "a number among the arguments changed"
    return Reason(Cause.NUMBER, f"{text}, and the code depends on that value", "a number")


def size_change(failure: str, old: Facts, new: Facts) -> Reason:
    """Return the reason for a call that fails a guard on symbolic sizes, as `failure` describes."""
    changes = [x.text for x in _changes(old, new) if x.cause is Cause.SHAPE]
    return Reason(Cause.SHAPE, ", and ".join([*changes[:2], failure]), failure)
