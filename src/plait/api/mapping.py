"""`vmap` and `chunk_vmap`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, get_args, overload

import torch
from torch import Tensor, nn

from plait.api.wrapper import F, transform
from plait.api.wrapping import check_chunk_size, name_of, transformed
from plait.ir import located
from plait.tracing.core import trees
from plait.tracing.core.trace import Sharding
from plait.tracing.core.tracer import require_static_shape
from plait.tracing.mapping import map_examples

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
        def one_example(*rows: Tensor) -> tuple[list[Tensor], _VmapResults]:
            tensors, results = _take_results(func, out_dims, func(*inputs.fill(rows), **kwargs))
            if reduce:  # a sum of small integers or of bools needs a wider dtype
                tensors = [y if s else y[None].sum(0) for y, s in zip(tensors, results.unbatched)]
            return tensors, results

        with divided() as sharding:
            inputs, reduce = _VmapArguments(func, in_dims, args), sharding and sharding.reduce
            size = inputs.batches[0].shape[0]
            tensors, results = map_examples(
                one_example, inputs.batches, randomness, chunk_for(size), sharding
            )
        if reduce:
            return results.skeleton.fill(
                y if is_unbatched else y.sum(0) if reduce == "sum" else y.sum(0) / size
                for y, is_unbatched in zip(tensors, results.unbatched)
            )
        return results.skeleton.fill(map(_placed, tensors, results.dims))

    return transformed(func, apply)


def check_randomness(randomness: Randomness) -> None:
    if randomness not in get_args(Randomness):
        allowed = "Only allowed values for randomness are 'error', 'different', or 'same'"
        raise RuntimeError(located(f"{allowed}. Got {randomness!r}."))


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
        self.trees: dict[int, tuple[list[Any], trees.Structure, list[int]]] = {}
        for position, arg in enumerate(args):
            dims = in_dims if isinstance(in_dims, int) else in_dims[position]
            if dims is not None:
                self.take(position, arg, dims)
        if not self.batches:
            raise self.error("Expected at least one Tensor to vmap over.")
        if len({batch.shape[0] for batch in self.batches}) > 1:
            sizes = [batch.shape[0] for batch in self.batches]
            raise self.error(
                f"Expected all tensors to have the same size in the mapped dimension, got {sizes}.",
                "Give in_dims None for an argument that all examples share.",
            )

    def take(self, position: int, arg: Any, prefix: Any) -> None:
        """Add the batched tensors of one argument, whose part of `in_dims` is `prefix`."""
        leaves, structure = trees.flatten(arg)
        dims = trees.broadcast_prefix(prefix, structure)
        if dims is None:
            raise self.mismatch()
        batched = []
        for i, (leaf, dim) in enumerate(zip(leaves, dims)):
            if dim is True or not isinstance(dim, int | None):
                problem = "in_dim must be either an integer dimension or None"
                raise self.error(f"Got in_dim={dim} for argument {position}, but {problem}.")
            if dim is None or (structure is not None and not isinstance(leaf, Tensor)):
                continue
            if not isinstance(leaf, Tensor):
                raise self.error(
                    f"Got in_dim={dim} for an input but the input is of type {type(leaf)}. "
                    "We cannot vmap over non-Tensor arguments.",
                    f"Use None as the in_dim of argument {position}.",
                )
            require_static_shape(leaf)
            if not -leaf.ndim <= dim < leaf.ndim:
                raise self.error(
                    f"Got in_dim={dim} for some input, but that input is a Tensor of "
                    f"dimensionality {leaf.ndim}.",
                    f"Choose an axis that argument {position} has, or None.",
                )
            self.batches.append(leaf.movedim(dim, 0) if dim else leaf)
            batched.append(i)
        self.trees[position] = leaves, structure, batched

    def fill(self, rows: Sequence[Tensor]) -> list[Any]:
        """Return the arguments for one example, with `rows` in place of the batched tensors."""
        args, rest = list(self.args), iter(rows)
        for position, (leaves, structure, batched) in self.trees.items():
            leaves = list(leaves)
            for i in batched:
                leaves[i] = next(rest)
            args[position] = trees.unflatten(structure, leaves)
        return args

    def error(self, problem: str, advice: str = "") -> ValueError:
        call = f"vmap({name_of(self.func)}, in_dims={self.in_dims}, ...)(<inputs>)"
        return ValueError(located(f"{call}: {problem}", advice))

    def mismatch(self) -> ValueError:
        structure = trees.describe(trees.flatten(self.args)[1])
        return self.error(f"in_dims is not compatible with the structure of `inputs`, {structure}.")


class _VmapResults(NamedTuple):
    """The result of one trace of the function, without its tensors."""

    skeleton: trees.Skeleton
    dims: list[int | None]  # the `out_dims` entry of each tensor

    @property
    def unbatched(self) -> list[bool]:
        return [dim is None for dim in self.dims]

    def agrees_with(self, other: "_VmapResults") -> bool:
        ours, theirs = self.skeleton, other.skeleton
        return (ours.structure, ours.leaves) == (theirs.structure, theirs.leaves)


def _take_results(func: Any, out_dims: Any, result: Any) -> tuple[list[Tensor], _VmapResults]:
    tensors, skeleton = trees.take_tensors(result)
    is_wrapped = skeleton.structure is None and type(out_dims) is tuple and len(out_dims) == 1
    dims = trees.broadcast_prefix(out_dims[0] if is_wrapped else out_dims, skeleton.structure)
    if dims is None:
        problem = (
            f"vmap({name_of(func)}, ..., out_dims={out_dims})(<inputs>): out_dims is not "
            f"compatible with the structure of `outputs`, {trees.describe(skeleton.structure)}."
        )
        raise ValueError(located(problem))
    dims = [dim for dim, is_tensor in zip(dims, skeleton.is_tensor) if is_tensor]
    for tensor, dim in zip(tensors, dims):
        if dim is not None and not -tensor.ndim - 1 <= dim <= tensor.ndim:
            problem = f"Dimension out of range: out_dim={dim} for shape {tuple(tensor.shape)}."
            raise IndexError(located(f"vmap({name_of(func)}, ...): {problem}"))
    return tensors, _VmapResults(skeleton, dims)


def _placed(batch: Tensor, dim: int | None) -> Tensor:
    return torch.movedim(batch, 0, dim) if dim else batch
