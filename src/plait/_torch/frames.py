"""Reading the frame that Dynamo is compiling, and adding a call to its graph.

This module imports Dynamo, which is slow. Only code that Dynamo is already tracing imports it.
"""

import functools
import types
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._dynamo import exc, guards, source, variables
from torch._dynamo.variables import builder

_Variable = Any  # a `VariableTracker`, which is Dynamo's symbolic stand-in for a Python value


def on_call(function: Callable[..., Any], handler: Callable[..., _Variable]) -> None:
    """Make Dynamo trace each call of `function` by calling `handler(frame, *variables)`."""

    def build(maker: Any, value: Any) -> _Variable:
        call = functools.partial(handler, DynamoFrame(maker.tx))
        return variables.LambdaVariable(call, source=maker.source)

    builder.VariableBuilder._id_dispatch()[id(function)] = build


class DynamoFrame:
    """The frame that Dynamo is compiling, with its graph and its guards."""

    def __init__(self, translator: Any) -> None:
        self.output = translator.output

    def refuse(self, reason: str) -> NoReturn:
        """Break the graph, which under `fullgraph=True` is an error."""
        exc.unimplemented(
            gb_type="plait transform outside the graph",
            context="",
            explanation=f"torch.compile cannot put this transform in its graph: {reason}",
            hints=["Leave out fullgraph=True, or use plait.compile."],
        )

    def require_one_graph(self) -> _Variable:
        """Break the graph unless `fullgraph=True` was given. Returns the variable for None."""
        if not self.output.root_tx.one_graph:
            self.refuse("it runs between graphs.")
        return self.build(None)

    def is_real_state_current(self) -> bool:
        """Return whether real objects and modes are in the state that the traced code expects.

        Dynamo defers changes to Python objects until after its graph, and only simulates entering a
        function mode.
        """
        effects = self.output.side_effects
        is_changed = any(
            isinstance(x.mutation_type, _EXISTING) and effects.is_modified(x)
            for x in effects.id_to_variable.values()
        )
        return not is_changed and not self.output.root_tx.symbolic_torch_function_state.mode_stack

    def guard(self, holds: Callable[[], bool]) -> None:
        """Add a guard, so that the compiled code is used only while `holds()` is true."""

        def install(maker: Any, guard: Any) -> None:
            text = ["the Python state that a plait transform reads is unchanged"]
            maker.guard_manager.root.add_lambda_guard(lambda _: holds(), text, None)

        guards.install_guard(source.GlobalStateSource().make_guard(install))

    def value_of(self, origin: Any) -> Any:
        """Return the real object at a variable's source."""
        root = self.output.root_tx
        return origin.get_value({"G": root.f_globals, "L": root.f_locals}, {}, {})

    def inputs_for(self, tensors: list[Tensor]) -> list[_Variable]:
        """Add real tensors as inputs of the graph, so that each call reads them and tracks them.

        Returns their variables.
        """
        held = source.GlobalSource(self.output.install_global_by_id("__plait", tensors))
        return [
            builder.VariableBuilder(self.output.current_tx, source.GetItemSource(held, i))(x)
            for i, x in enumerate(tensors)
        ]

    def placeholder(self, variable: _Variable) -> Tensor:
        """Return a fake tensor like the variable's. This specialises the graph on its sizes."""
        like = variable.as_proxy().node.meta["example_value"]
        if like.layout != torch.strided or variable.class_type not in (Tensor, torch.nn.Parameter):
            self.refuse("it reads a sparse tensor, or one of a subclass.")
        shape, strides = [*map(int, like.shape)], [*map(int, like.stride())]
        with self.output.fake_mode:
            made = torch.empty_strided(shape, strides, dtype=like.dtype, device=like.device)
        return made.requires_grad_(like.requires_grad)

    def call(self, run: Callable[..., Sequence[Tensor]], inputs: list[_Variable]) -> list[Any]:
        """Add `run(*inputs)` to the graph as one node, and return its results' variables.

        Dynamo does not trace into `run`, but its back end does.
        """
        proxies = tuple(x.as_proxy() for x in inputs)
        proxy = self.output.create_proxy("call_function", run, proxies, {})
        results: _Variable = builder.wrap_fx_proxy(self.output.current_tx, proxy)
        return list(results.items)

    def build(self, tree: Any) -> _Variable:
        """Return the variable for a tree of constants and variables."""
        return builder.SourcelessBuilder.create(self.output.current_tx, tree)


_EXISTING = variables.base.AttributeMutationExisting, variables.base.ValueMutationExisting
_SEQUENCES = variables.TupleVariable, variables.ListVariable


class Rebuilder:
    """Turns Dynamo's variables into real objects, and installs guards on their sources.

    Containers, and functions that were defined in the frame, are copied, with a fake tensor in
    place of each tensor. Rebuilders that share the `placeholders` table use the same fake tensors.
    Any other object is the user's own, not a copy.
    """

    def __init__(
        self, frame: DynamoFrame, placeholders: dict[int, tuple[_Variable, Tensor]]
    ) -> None:
        self.frame, self.placeholders = frame, placeholders
        self.made: dict[int, Any] = {}

    def __call__(self, variable: _Variable) -> Any:
        variable = variable.realize()
        if id(variable) not in self.made:
            self.made[id(variable)] = self._make(variable)
        return self.made[id(variable)]

    def _make(self, variable: _Variable) -> Any:
        kind = type(variable)
        if kind is variables.TensorVariable:
            if id(variable) not in self.placeholders:
                self.placeholders[id(variable)] = variable, self.frame.placeholder(variable)
            return self.placeholders[id(variable)][1]
        if kind is variables.SymNodeVariable:
            return variable.evaluate_expr()
        if kind is variables.ConstantVariable:
            return variable.value
        if isinstance(variable, _SEQUENCES):
            self._guard(variable, guards.GuardBuilder.SEQUENCE_LENGTH)
            return variable.python_type()([*map(self, variable.items)])
        if kind is variables.ConstDictVariable and variable.python_type() is dict:
            self._guard(variable, guards.GuardBuilder.DICT_KEYS_MATCH)
            if variable.source:
                self.frame.output.guard_on_key_order.add(variable.source)
            return {self(key.vt): self(item) for key, item in variable.items.items()}
        if kind is variables.NestedUserFunctionVariable:
            return self._function(variable)
        if kind is variables.UserMethodVariable:
            return self._method(variable)
        if variable.source is not None:
            self._guard(variable, guards.GuardBuilder.ID_MATCH)
            return self.frame.value_of(variable.source)
        if kind is variables.FunctoolsPartialVariable:
            keywords = {name: self(x) for name, x in variable.keywords.items()}
            return functools.partial(self(variable.func), *map(self, variable.args), **keywords)
        if not variable.is_python_constant():
            name = variable.python_type_name()
            self.frame.refuse(f"it reads a {name} that was made in the compiled function.")
        return variable.as_python_constant()

    def _guard(self, variable: _Variable, check: Any) -> None:
        if variable.source is not None:
            guards.install_guard(variable.source.make_guard(check))

    def _method(self, variable: _Variable) -> Any:
        if variable.source is not None:
            function = source.AttrSource(variable.source, "__func__")
            guards.install_guard(function.make_guard(guards.GuardBuilder.ID_MATCH))
        return types.MethodType(variable.fn, self(variable.obj))

    def _function(self, variable: _Variable) -> Any:
        closure = variable.closure.items if variable.closure else ()
        cells = [self.made.setdefault(id(cell), types.CellType()) for cell in closure]
        code = variable.code.as_python_constant()
        made = types.FunctionType(code, variable.f_globals, closure=tuple(cells))
        self.made[id(variable)] = made  # it may be in its own closure
        for cell, held in zip(cells, closure):
            cell.cell_contents = self(self.frame.output.side_effects.load_cell(held))
        made.__defaults__ = self(variable.defaults) if variable.defaults else None
        made.__kwdefaults__ = self(variable.kwdefaults) if variable.kwdefaults else None
        return made
