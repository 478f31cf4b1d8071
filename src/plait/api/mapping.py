"""`vmap` and `chunk_vmap`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, get_args, overload

import torch
from torch import Tensor, nn

from plait.api.wrapper import F, transform
from plait.api.wrapping import check_chunk_size, name_of, transformed
from plait.ir import located, user_source, warn_once
from plait.ir.sizes import unwrap
from plait.tracing.core import rows, trees
from plait.tracing.core.trace import Sharding
from plait.tracing.core.tracer import require_static_shape
from plait.tracing.interop.eager_fallback import run_in_loop
from plait.tracing.mapping import DifferingResults, map_examples

Randomness = Literal["error", "different", "same"]


@overload
def vmap(
    func: nn.Module,
    in_dims: Any = ...,
    out_dims: Any = ...,
    randomness: Randomness = ...,
    *,
    chunk_size: int | None = ...,
) -> Callable[..., Any]: ...
@overload
def vmap(
    func: F,
    in_dims: Any = ...,
    out_dims: Any = ...,
    randomness: Randomness = ...,
    *,
    chunk_size: int | None = ...,
) -> F: ...
@transform
def vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Vectorize `func` over an axis of its arguments.

    The returned function gives what a loop over that axis and `torch.stack` would.

    Args:
        func: Takes one example. Keyword arguments are passed to it unbatched.
        in_dims: The axis to map over, for all arguments or as a tuple that is a prefix of their
            pytree. `None` gives every example the whole argument.
        out_dims: Where the batch axis goes in the results, in the same form. `None` returns a
            result that is the same for every example without a batch axis.
        randomness: What a random operation does: raise an `"error"`, draw the `"same"` numbers
            for all examples, or draw `"different"` ones.
        chunk_size: The most examples to work on at once. It bounds memory.

    Example:
        >>> rows, v = torch.tensor([[1.0, 2.0], [3.0, 4.0]]), torch.tensor([10.0, 1.0])
        >>> plait.vmap(torch.dot, in_dims=(0, None))(rows, v)
        tensor([12., 34.])
    """
    check_chunk_size("vmap", chunk_size)
    return make_vmap(func, in_dims, out_dims, randomness, lambda size: chunk_size)


@overload
def chunk_vmap(
    func: nn.Module,
    in_dims: Any = ...,
    out_dims: Any = ...,
    randomness: Randomness = ...,
    chunks: int = ...,
) -> Callable[..., Any]: ...
@overload
def chunk_vmap(
    func: F,
    in_dims: Any = ...,
    out_dims: Any = ...,
    randomness: Randomness = ...,
    chunks: int = ...,
) -> F: ...
@transform
def chunk_vmap(
    func: Callable[..., Any],
    in_dims: Any = 0,
    out_dims: Any = 0,
    randomness: Randomness = "error",
    chunks: int = 2,
) -> Callable[..., Any]:
    """Like `vmap`, but process the batch in at most `chunks` parts, one after another."""
    if not isinstance(chunks, int) or chunks <= 0:
        raise ValueError(located(f"chunk_vmap: chunks should be greater than 0, got {chunks!r}."))
    return make_vmap(func, in_dims, out_dims, randomness, lambda size: max(-(-size // chunks), 1))


def make_vmap(
    func: Callable[..., Any],
    in_dims: Any,
    out_dims: Any,
    randomness: Randomness,
    chunk_for: Callable[[int], int | None],
    divided: Callable[[], AbstractContextManager[Sharding | None]] = nullcontext,
) -> Callable[..., Any]:
    """Return the function that `vmap`, `chunk_vmap` and `distributed.vmap` make of `func`.

    `chunk_for` gives the chunk size for a batch size. `divided` makes a context for each call,
    which yields how the batch is divided among ranks, or None.
    """
    check_randomness(randomness)
    dims, _ = trees.flatten(out_dims)
    if not all(isinstance(dim, int) for dim in dims):
        problem = "`out_dims` must be an int, None or a python collection of ints"
        raise ValueError(located(f"vmap({name_of(func)}, out_dims={out_dims}): {problem}."))

    def apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def one_example(*slices: Tensor) -> tuple[list[Tensor], _VmapResults]:
            tensors, results = _take_results(func, out_dims, func(*inputs.fill(slices), **kwargs))
            if reduce:  # a sum of small integers or of bools needs a wider dtype
                tensors = [y if s else y[None].sum(0) for y, s in zip(tensors, results.unbatched)]
            return tensors, results

        with divided() as sharding:
            inputs = _VmapArguments(func, in_dims, args)
            reduce = sharding.reduce if sharding else None
            size = inputs.size
            if inputs.irregular is not None:
                outputs = _in_loop(func, inputs, kwargs, randomness)
                return _stacked(func, out_dims, outputs, reduce)
            try:
                tensors, results = map_examples(
                    one_example, inputs.batches, randomness, unwrap(chunk_for(size)), sharding
                )
            except DifferingResults as error:
                # Tensors of different classes, or with different attributes, can be stacked.
                if reduce or not (examples := vars(error).pop("examples", None)):
                    raise
                outputs = [own.fill(ys, size, [None] * len(own.dims)) for ys, own in examples]
                return _stacked(func, out_dims, outputs, None)
        if not reduce:
            return results.fill(tensors, size, results.dims)
        tensors = [
            y if is_unbatched else y.sum(0) if reduce == "sum" else y.sum(0) / size
            for y, is_unbatched in zip(tensors, results.unbatched)
        ]
        return results.fill(tensors, size, [None] * len(results.dims))

    return transformed(func, apply)


def check_randomness(randomness: Randomness) -> None:
    if randomness not in get_args(Randomness):
        allowed = "Only allowed values for randomness are 'error', 'different', or 'same'"
        raise RuntimeError(located(f"{allowed}. Got {randomness!r}."))


class _MappedLeaf(NamedTuple):
    """An array that is mapped over: leaf `number` of the argument at `position`."""

    position: int
    number: int
    dim: int
    size: int
    build: rows.RowBuilder


class _VmapArguments:
    """A call's arguments, split into batched tensors (`batches`, batch axis first) and the rest."""

    def __init__(self, func: Callable[..., Any], in_dims: Any, args: tuple[Any, ...]) -> None:
        self.func, self.in_dims, self.args = func, in_dims, args
        if not isinstance(in_dims, int | tuple):
            kind = type(in_dims).__name__
            raise self.error(
                f"expected `in_dims` to be int or a (potentially nested) tuple, not {kind}."
            )
        if not args:
            raise self.error("got no inputs.", "Pass the tensors to map over by position.")
        if isinstance(in_dims, tuple) and len(in_dims) != len(args):
            raise self.mismatch()
        self.batches: list[Tensor] = []
        self.trees: dict[int, tuple[list[Any], trees.Structure]] = {}
        self.mapped: list[_MappedLeaf] = []
        self.irregular: type | None = None  # the class of an array that only a loop can slice
        for position, arg in enumerate(args):
            dims = in_dims if isinstance(in_dims, int) else in_dims[position]
            if dims is not None:
                self.take(position, arg, dims)
        sizes = [leaf.size for leaf in self.mapped]
        if not sizes:
            raise self.error("Expected at least one Tensor to vmap over.")
        self.size = sizes[0]
        if any(size != self.size for size in sizes):
            raise self.error(
                f"Expected all tensors to have the same size in the mapped dimension, got {sizes}.",
                "Give in_dims None for an argument that all examples share.",
            )

    def take(self, position: int, arg: Any, prefix: Any) -> None:
        """Add the batched tensors of one argument, whose part of `in_dims` is `prefix`."""
        leaves, structure = trees.flatten_to_arrays(arg, prefix)
        leaves = list(map(rows.as_container, leaves))
        dims = trees.broadcast_prefix(prefix, structure)
        if dims is None:
            raise self.mismatch()
        for i, (leaf, dim) in enumerate(zip(leaves, dims)):
            if dim is True or not isinstance(dim, int | None):
                problem = "in_dim must be either an integer dimension or None"
                raise self.error(f"Got in_dim={dim} for argument {position}, but {problem}.")
            if dim is None or (structure is not None and not trees.is_array(leaf)):
                continue
            if not trees.is_array(leaf):
                raise self.error(
                    f"Got in_dim={dim} for an input but the input is of type {type(leaf)}. "
                    "We cannot vmap over non-Tensor arguments.",
                    f"Use None as the in_dim of argument {position}.",
                )
            if isinstance(leaf, Tensor):
                require_static_shape(leaf)
            if not -leaf.ndim <= dim < leaf.ndim:
                raise self.error(
                    f"Got in_dim={dim} for some input, but that input is a Tensor of "
                    f"dimensionality {leaf.ndim}.",
                    f"Choose an axis that argument {position} has, or None.",
                )
            try:
                batches, build = rows.split(leaf, dim)
            except rows.IrregularRows:
                batches, build, self.irregular = [], next, type(leaf)
            self.batches += batches
            self.mapped.append(_MappedLeaf(position, i, dim, leaf.shape[dim], build))
        self.trees[position] = leaves, structure

    def fill(self, slices: Sequence[Tensor]) -> list[Any]:
        """Return the arguments for one example, given its slice of each of `batches`."""
        rest = iter(slices)
        return self._with_rows([leaf.build(rest) for leaf in self.mapped])

    def example(self, index: int) -> list[Any]:
        """Return the arguments for the example at `index`, as a loop gets them."""
        arrays = [self.trees[leaf.position][0][leaf.number] for leaf in self.mapped]
        return self._with_rows(
            [rows.take_row(x, m.dim, index) for x, m in zip(arrays, self.mapped)]
        )

    def _with_rows(self, new: list[Any]) -> list[Any]:
        args = list(self.args)
        filled = {position: list(leaves) for position, (leaves, _) in self.trees.items()}
        for leaf, row in zip(self.mapped, new):
            filled[leaf.position][leaf.number] = row
        for position, (_, structure) in self.trees.items():
            args[position] = trees.unflatten(structure, filled[position])
        return args

    def error(self, problem: str, advice: str = "") -> ValueError:
        call = f"vmap({name_of(self.func)}, in_dims={self.in_dims}, ...)(<inputs>)"
        return ValueError(located(f"{call}: {problem}", advice))

    def mismatch(self) -> ValueError:
        structure = trees.describe(trees.flatten_to_tensors(self.args)[1])
        return self.error(f"in_dims is not compatible with the structure of `inputs`, {structure}.")


class _VmapResults(NamedTuple):
    """The result of one trace of the function, without its tensors."""

    structure: trees.Structure
    leaves: list[trees.Skeleton]
    dims: list[int | None]  # the `out_dims` entry of each leaf

    @property
    def unbatched(self) -> list[bool]:
        return [dim is None for dim, leaf in zip(self.dims, self.leaves) for _ in range(leaf.count)]

    def agrees_with(self, other: "_VmapResults") -> bool:
        pairs = zip(self.leaves, other.leaves)
        return self.structure == other.structure and all(a.is_like(b) for a, b in pairs)

    def fill(self, tensors: Sequence[Tensor], size: int, dims: Sequence[int | None]) -> Any:
        return trees.unflatten(self.structure, rows.stack_all(self.leaves, tensors, size, dims))


def _take_results(func: Any, out_dims: Any, result: Any) -> tuple[list[Tensor], _VmapResults]:
    leaves, structure, dims = _with_out_dims(func, out_dims, result)
    tensors, skeletons = rows.take_row_tensors(leaves)
    return tensors, _VmapResults(structure, skeletons, dims)


def _with_out_dims(func: Any, out_dims: Any, result: Any) -> tuple[list[Any], Any, list[Any]]:
    """Return the leaves and the structure of one example's result, and each leaf's `out_dims`."""
    leaves, structure = trees.flatten_to_arrays(result)
    is_wrapped = structure is None and type(out_dims) is tuple and len(out_dims) == 1
    dims = trees.broadcast_prefix(out_dims[0] if is_wrapped else out_dims, structure)
    if dims is None:
        problem = (
            f"vmap({name_of(func)}, ..., out_dims={out_dims})(<inputs>): out_dims is not "
            f"compatible with the structure of `outputs`, {trees.describe(structure)}."
        )
        raise ValueError(located(problem))
    for leaf, dim in zip(leaves, dims):
        if dim and trees.is_array(leaf) and not -leaf.ndim - 1 <= dim <= leaf.ndim:
            problem = f"Dimension out of range: out_dim={dim} for shape {tuple(leaf.shape)}."
            raise IndexError(located(f"vmap({name_of(func)}, ...): {problem}"))
    return leaves, structure, dims


def _in_loop(func: Any, inputs: _VmapArguments, kwargs: Any, randomness: Randomness) -> list[Any]:
    """Call `func` on each example in turn, and return the results."""
    assert inputs.irregular is not None
    name = inputs.irregular.__name__
    problem = f"vmap: the rows of a {name} are more than slices of its tensors, so it loops."
    advice = "The answer is right, but slow. Map over plain tensors, and wrap them inside."
    warn_once(problem, advice, user_source())
    indices: Any = range(inputs.size)
    return run_in_loop(lambda i: func(*inputs.example(i), **kwargs), [indices], randomness)


def _stacked(func: Any, out_dims: Any, outputs: list[Any], reduce: str | None) -> Any:
    """Combine the results of `_in_loop`."""

    def combined(dim: int | None, *column: Any) -> Any:
        if dim is not None and trees.is_array(column[0]):
            stack = torch.stack(column, 0 if reduce else dim)
            return stack if not reduce else stack.sum(0) if reduce == "sum" else stack.mean(0)
        is_same = torch.equal if isinstance(column[0], Tensor) else trees.are_equal
        if not all(y is column[0] or is_same(y, column[0]) for y in column):
            raise DifferingResults
        return column[0]

    leaves, structures, dims = zip(*[_with_out_dims(func, out_dims, y) for y in outputs])
    if any(structure != structures[0] for structure in structures):
        raise DifferingResults
    return trees.unflatten(structures[0], map(combined, dims[0], *leaves))
