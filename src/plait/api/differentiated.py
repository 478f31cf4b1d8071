"""Tracing of a call that will be differentiated, and the checks that all derivatives share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait.ir import Flags, Type, located
from plait.tracing.capture import Traced, capture
from plait.tracing.core import rows, subclasses, trees
from plait.tracing.core.inference_mode import autograd_enabled
from plait.tracing.core.trace import Traceable
from plait.tracing.core.tracer import require_static_shape

Argnums = int | tuple[int, ...]


def positions_of(argnums: Any, count: int) -> list[int]:
    """Check `argnums`, and return it as non-negative positions among `count` arguments."""
    if not isinstance(argnums, int | tuple):
        raise RuntimeError(located(f"argnums must be int or Tuple[int, ...], got {argnums!r}."))
    given = (argnums,) if isinstance(argnums, int) else argnums
    if not given:
        raise RuntimeError(located("argnums must be non-empty."))
    for argnum in given:
        if not isinstance(argnum, int):
            raise RuntimeError(located(f"Each argnum must be int, got {argnum!r}."))
        if not -count <= argnum < count:
            problem = f"Got argnum={argnum}, but only {count} positional inputs."
            raise RuntimeError(located(problem, "Pass what is differentiated by position."))
    positions = [argnum % count for argnum in given]
    if len(set(positions)) < len(positions):
        raise RuntimeError(located(f"argnums elements must be unique, got {argnums}."))
    return positions


def require_complex(name: str, side: str, types: Iterable[Type]) -> None:
    """Raise unless the "inputs" or "outputs" of a holomorphic derivative are all complex."""
    for position, type_ in enumerate(types):
        if not type_.dtype.is_complex:
            problem = (
                f"{name}: holomorphic=True requires all {side} to be complex, "
                f"but leaf {position} is real ({type_.dtype})."
            )
            advice = "Convert it with .cfloat() or .cdouble(), or leave out holomorphic=True."
            raise RuntimeError(located(problem, advice))


def sparse_holomorphic_error(name: str) -> RuntimeError:
    problem = f"{name}: holomorphic=True does not support sparse inputs or outputs."
    return RuntimeError(located(problem, "Convert them with .to_dense()."))


def with_classes(tensors: Iterable[Tensor], classes: Sequence[Any]) -> list[Tensor]:
    """Give each tensor the class and the attributes that `class_of` returned for another."""
    return [subclasses.with_class(y, *own) if own else y for y, own in zip(tensors, classes)]


class Differentiated:
    """One call of `func`, traced with respect to the arguments that `argnums` selects.

    `title` opens each error message. The graph's first results are the leaves of the output,
    and the tensors in `aux` follow, and then any among the attributes of the output's leaves.
    """

    def __init__(
        self,
        title: str,
        func: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Argnums,
        has_aux: bool,
        *,
        reverse: bool = True,
        forbids_draws: bool = False,
    ) -> None:
        self.title, self.has_aux = title, has_aux
        positions = positions_of(argnums, len(args))
        self.inputs, structure = trees.flatten_to_tensors(tuple(args[i] for i in positions))
        self.input_structure = structure[2][0] if isinstance(argnums, int) else structure
        self._check_inputs(structure, positions)

        def body(*tracers: Tensor) -> tuple[list[Tensor], Any]:
            filled = list(args)
            given = map(subclasses.like, self.inputs, tracers)
            for position, tree in zip(positions, trees.unflatten(structure, given)):
                filled[position] = tree
            output, aux = self._split_aux(func(*filled, **kwargs))
            leaves, shape = trees.flatten_to_tensors(output)
            self.output, outputs = (
                trees.Skeleton(leaves, shape),
                [y for y in leaves if isinstance(y, Tensor)],
            )
            extras, self.aux = trees.take_tensors(aux)
            attributes, self._classes = trees.take_tensors([*map(subclasses.class_of, outputs)])
            return [*map(subclasses.plain, outputs + extras + attributes)], None

        self.output_types = self._capture(body, reverse, forbids_draws)[: self.output.count]

    def _capture(self, body: Traceable, reverse: bool, forbids_draws: bool) -> list[Type]:
        """Trace `body` on the inputs, and return the types of its results."""
        with autograd_enabled() if reverse else torch.set_grad_enabled(torch.is_grad_enabled()):
            self.traced: Traced = capture(
                body,
                self.inputs,
                differentiated=reverse,
                is_forward=not reverse,
                forbids_draws=forbids_draws,
            )
        return self.traced.graph.output_types

    @property
    def wrt(self) -> Flags:
        """A flag for each input of the graph: whether it is differentiated."""
        return self.traced.input_flags([True] * len(self.inputs))

    @property
    def of(self) -> Flags:
        """A flag for each output of the graph: whether it is a leaf of the function's output."""
        return self.traced.output_flags([True] * self.output.count)

    def error(self, problem: str, advice: str = "") -> RuntimeError:
        return RuntimeError(located(f"{self.title}: {problem}", advice))

    def _check_inputs(self, structure: Any, positions: list[int]) -> None:
        counts = map(trees.count_leaves, structure[2])
        owners = [position for position, n in zip(positions, counts) for _ in range(n)]
        for leaf, position in zip(self.inputs, owners):
            if not isinstance(leaf, Tensor):
                problem = f"argument {position} must be Tensor to be differentiated, or hold only"
                problem += f" tensors, but has a {type(leaf).__name__}."
                raise ValueError(located(f"{self.title}: {problem}", "Leave it out of argnums."))
            require_static_shape(leaf)
            if not (leaf.is_floating_point() or leaf.is_complex()):
                raise self.error(
                    "only Tensors of floating point dtype (or complex) can be differentiated, "
                    f"but argument {position} has {leaf.dtype}.",
                    "Convert it with .float(), or leave it out of argnums.",
                )

    def _split_aux(self, result: Any) -> tuple[Any, Any]:
        if not self.has_aux:
            return result, None
        if not (isinstance(result, tuple) and len(result) == 2):
            raise self.error(
                "output of function f should be a tuple: (output, aux) if has_aux is True"
            )
        return result

    def require_tensor_outputs(self, differentiable: bool) -> None:
        if not self.output.leaves:
            raise self.error("Expected f to be a function that has non-empty output.")
        for leaf, is_tensor in zip(self.output.leaves, self.output.is_tensor):
            if not is_tensor:
                raise self.error(
                    f"expected f(*primals) to return only tensors, got {type(leaf)}.",
                    "Return other results as aux, with has_aux=True.",
                )
        for type_ in self.output_types:
            if differentiable and not type_.is_differentiable:
                raise self.error(
                    f"All outputs of f must be floating-point or complex, got {type_.dtype}.",
                    "Return other results as aux, with has_aux=True.",
                )

    def output_classes(self, results: Sequence[Tensor]) -> list[Any]:
        """Return the `class_of` each leaf of the output, given all the graph's `results`."""
        return self._classes.fill(results[self.output.count + self.aux.count :])

    def like_output(self, tensors: Sequence[Tensor], results: Sequence[Tensor]) -> Any:
        """Return the first of `tensors` in the output's structure, and with its classes."""
        return self.output.fill(with_classes(tensors, self.output_classes(results)))

    def like_inputs(self, gradients: Iterable[Tensor], leading: Sequence[int] = ()) -> Any:
        """Return the first of `gradients` in the inputs' structure, with autograd's classes.

        They have the `leading` axes in front of their inputs' own.
        """
        structure = self.input_structure
        if leading and structure is not None:
            structure = rows.with_leading_axes(trees.unflatten(structure, self.inputs), leading)
        return trees.unflatten(structure, map(subclasses.like_gradient, self.inputs, gradients))

    def with_aux(self, result: Any, aux_tensors: Sequence[Tensor]) -> Any:
        return (result, self.aux.fill(aux_tensors)) if self.has_aux else result
