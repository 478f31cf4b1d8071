"""Generated code that repeats, on a later call, what a trace did with Python numbers.

One function runs before the graph. It reads the inputs, computes the early expressions and checks
the guards on them. Another runs after the graph. It computes the late expressions, makes the
changes to Python state in their order, and returns the numbers among the results.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from plait.tracing.core import trees
from plait.tracing.guards.conditions import MISSING, Difference, is_same
from plait.tracing.guards.places import Scope, StatePlace
from plait.tracing.numbers.expressions import Expression, Recorder, late_ancestors


class Template(NamedTuple):
    """A tree whose leaves are expressions, stored tensors and constants."""

    structure: trees.Structure
    leaves: list[Any]

    @property
    def is_symbolic(self) -> bool:
        """Whether it may differ from call to call."""
        return self.has_tensors or any(type(x) is Expression for x in self.leaves)

    @property
    def has_tensors(self) -> bool:
        return any(type(x) is StoredTensor for x in self.leaves)


class StoredTensor(NamedTuple):
    """A tensor that the function leaves in Python state."""

    identity: int  # the `id` of its tracer


class Effect(NamedTuple):
    """A change to Python state: `function(owner, value)`, or with no scope `function(value)`."""

    function: Callable[..., Any]
    scope: Scope | None
    value: Template


class NumberArgument(NamedTuple):
    """The source of an input: its position among the numbers in the arguments."""

    position: int


def late_expressions(effects: Iterable[Effect], results: Iterable[Any]) -> list[Expression]:
    """Return the late expressions that these effects and results need, operands first."""
    leaves = [leaf for effect in effects for leaf in effect.value.leaves]
    return late_ancestors([*leaves, *results], lambda x: False)


class NumberReplay:
    """The Python side of a cache entry. `build` generates its code, once all guards are known.

    `positions` says which of the graph's results is each late input or stored tracer, by its `id`.
    """

    def __init__(
        self,
        recorder: Recorder,
        effects: list[Effect],
        results: list[Any],
        positions: dict[int, int],
    ) -> None:
        self._parts: Any = recorder, effects, results, positions
        self._call = recorder.call

    def build(self, caller: Any) -> None:
        """Generate the code. The numbers among a call's arguments will be in `caller.arguments`."""
        (recorder, effects, results, positions), self._parts = self._parts, None
        writer = _Writer(caller, self._call, positions)
        for x in recorder.early:
            writer.compute_early(x)
        self._before = writer.function_before([x.scope for x in effects if x.scope])
        self.after = writer.function_after(effects, results)
        self._names = writer.names
        # The `NumberArgument` or `StatePlace` of each number that may change, for `explain`.
        free = [x.source for x in recorder.early if not (x.function or x.is_pinned)]
        self.free_inputs = [x if isinstance(x, NumberArgument) else x.bare() for x in free]

    def holds(self) -> bool:
        """Return whether the guards hold. If they do, the call's inputs are ready."""
        try:
            return self._before() is None
        except Exception:  # the new trace raises it again, where the function may catch it
            return False

    def difference(self) -> Difference | None:
        """Return the input for which a guard fails, if one does."""
        try:
            failed = self._before()
        except Exception:
            return Difference("a number", MISSING, MISSING)
        if failed is None:
            return None
        name, old = self._names[failed[0]]
        return Difference(name, old, failed[1])


class _Writer:
    def __init__(self, caller: Any, call: Any, positions: dict[int, int]) -> None:
        self.positions = positions
        self.scope = {"caller": caller, "call": call, "same": is_same, "unflatten": trees.unflatten}
        self.lines: list[str] = []
        self.variables: dict[Any, str] = {}  # of the expressions, and the scopes that are looked up
        self.early: list[str] = []
        self.inputs: dict[Expression, Expression] = {}  # one that each expression depends on
        self.names: list[tuple[str, Any]] = []  # for each guard, an input's name and its value

    def term(self, x: Any) -> str:
        if isinstance(x, Expression):
            return self.variables.get(x) or self.term(x.value)
        if type(x) is StoredTensor:
            return f"tensors[{self.positions[x.identity]}]"
        self.scope[name := f"c{len(self.scope)}"] = x
        return name

    def guard(self, test: str, name: str, old: Any, variable: str) -> None:
        self.lines.append(f"if {test}: return {len(self.names)}, {variable}")
        self.names.append((name, old))

    def owner(self, scope: Scope) -> str:
        """Return the variable for a container. One that is only written to may be replaced."""
        if scope not in self.variables:
            own = self.variables[scope] = self.term(scope.owner)
            found = [self.read(parent) for parent in scope.parents]
            if len(found) == 1 and not scope.is_read:
                own = self.variables[scope] = f"o{len(self.lines)}"
                self.lines.append(f"{own} = {found.pop()}")
                test = f"type({own}) is not {self.term(type(scope.owner))}"
                self.guard(test, scope.name, scope.owner, own)
            for each in found:
                self.guard(f"{each} is not {own}", scope.name, scope.owner, each)
        return self.variables[scope]

    def read(self, place: StatePlace) -> str:
        return f"{self.term(place.reader())}({self.owner(place.scope)})"

    def compute_early(self, x: Expression) -> None:
        if x.function is not None:
            code = self.call(x)
            self.inputs[x] = self.inputs[next(y for y in x.operands if type(y) is Expression)]
        else:
            is_argument = isinstance(x.source, NumberArgument)
            code = f"caller.arguments[{x.source.position}]" if is_argument else self.read(x.source)
            self.inputs[x] = x
        own = self.variables[x] = f"v{len(self.early)}"
        self.early.append(own)
        self.lines.append(f"{own} = {code}")
        origin = self.inputs[x]
        name = origin.source.name if isinstance(origin.source, StatePlace) else ""
        test = f"type({own}) is not {self.term(x.kind)}"
        if x.is_pinned:
            value = self.term(x.value)
            test = f"{own} is not {value} and not same({own}, {value})"
        self.guard(test, name, origin.value, self.variables[origin])

    def call(self, x: Expression) -> str:
        return f"{self.term(x.function)}({', '.join(map(self.term, x.operands))})"

    def function_before(self, scopes: Sequence[Scope]) -> Callable[[], Any]:
        self.early += [self.owner(x) for x in dict.fromkeys(scopes) if self.owner(x)[0] == "o"]
        return self.function("", [*self.lines, f"call.values = [{', '.join(self.early)}]"])

    def function_after(self, effects: Sequence[Effect], results: Sequence[Any]) -> Any:
        lines = [f"[{', '.join(self.early)}] = call.values"]
        for x in late_expressions(effects, results):
            code = (
                f"tensors[{self.positions[id(x)]}].item()" if x.function is None else self.call(x)
            )
            self.variables[x] = f"w{len(lines)}"
            lines.append(f"{self.variables[x]} = {code}")
        for function, scope, (structure, leaves) in effects:
            value = ", ".join(map(self.term, leaves))
            value = f"unflatten({self.term(structure)}, [{value}])" if structure else value
            lines.append(
                f"{self.term(function)}({f'{self.owner(scope)}, ' if scope else ''}{value})"
            )
        return self.function("tensors", [*lines, f"return [{', '.join(map(self.term, results))}]"])

    def function(self, parameter: str, lines: Sequence[str]) -> Any:
        text = "\n ".join([f"def run({parameter}):", *lines])
        exec(compile(text, "<plait numbers>", "exec"), scope := dict(self.scope))
        return scope.pop("run")


class ReplayedSkeleton(trees.Skeleton):
    """A result with numbers at `positions` among its leaves. Filling it finishes the call."""

    def __init__(
        self, plain: trees.Skeleton, positions: Sequence[int], replay: NumberReplay
    ) -> None:
        vars(self).update(vars(plain))
        self.positions, self.replay = positions, replay

    def fill(self, tensors: Any) -> Any:
        numbers = self.replay.after(tensors)
        rest: Iterator[Tensor] = iter(tensors)
        leaves = [next(rest) if flag else leaf for leaf, flag in zip(self.leaves, self.is_tensor)]
        for i, number in zip(self.positions, numbers):
            leaves[i] = number
        return trees.unflatten(self.structure, leaves)
