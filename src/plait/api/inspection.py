"""`make_fx`, `functionalize` and `debug_unwrap`, which show what a function computes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, overload

from torch import Tensor, nn
from torch.fx import GraphModule

from plait import _torch, backends
from plait.api.wrapper import F, P, transform
from plait.api.wrapping import transformed
from plait.ir import located
from plait.tracing.capture import capture
from plait.tracing.core import trees
from plait.tracing.core.trace import tracing
from plait.tracing.core.tracer import Tracer, escaped_error
from plait.tracing.execute.concretization import evaluate


def make_fx(
    f: Callable[P, Any], decomposition_table: Mapping[Any, Any] | None = None, **options: Any
) -> Callable[P, GraphModule]:
    """Return a function that calls `f` and returns the ATen operators that ran, as a `GraphModule`.

    Transforms inside `f` appear as the operators that they compute with. The options are those
    of PyTorch's `make_fx`. With `tracing_mode="symbolic"`, the module takes other sizes too.

    Example:
        >>> module = plait.make_fx(plait.grad(torch.sin))(torch.tensor(1.0))
        >>> "aten.cos" in module.code
        True
    """
    from torch.fx.experimental import proxy_tensor  # it takes a second to import

    return proxy_tensor.make_fx(f, decomposition_table, **options)


@overload
def functionalize(func: nn.Module, *, remove: str = ...) -> Callable[..., Any]: ...
@overload
def functionalize(func: F, *, remove: str = ...) -> F: ...
@transform
def functionalize(func: Callable[..., Any], *, remove: str = "mutations") -> Callable[..., Any]:
    """Return a function that computes `func` without in-place operators, as `make_fx` will show.

    A write to an argument or to a captured tensor becomes one `copy_` at the end. With
    `remove="mutations_and_views"` each view becomes a copy too.

    Example:
        >>> pure = plait.functionalize(lambda x: x.clone().add_(1))
        >>> code = plait.make_fx(pure)(torch.ones(2)).code
        >>> "aten.add." in code, "aten.add_." in code
        (True, False)
    """
    if remove not in backends.FUNCTIONALIZING:
        problem = f"functionalize(f, remove='mutations'): received invalid argument {remove=}."
        raise RuntimeError(located(problem, "Choose 'mutations' or 'mutations_and_views'."))

    def apply(func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def body() -> tuple[Sequence[Tensor], trees.Skeleton]:
            return trees.take_tensors(func(*args, **kwargs))

        traced = capture(body, ())
        traced.backend = remove
        results, _ = traced.run(traced.graph)
        return traced.static.fill(results)

    return transformed(func, apply)


@_torch.hidden_from_dynamo
def debug_unwrap(tensor: Tensor, *, recurse: bool = True) -> Tensor:
    """Return the plain tensor behind one inside a transform, for debugging. Do not compute with it.

    Under `vmap` it holds every example, along a leading axis for each level. With
    `recurse=False`, an argument of the transformed function gives the tensor that was passed in.

    Example:
        >>> def show(x):
        ...     print(x.shape, plait.debug_unwrap(x).shape)
        ...     return x
        >>> _ = plait.vmap(show)(torch.ones(5, 3))
        torch.Size([3]) torch.Size([5, 3])
    """
    if not isinstance(tensor, Tracer):
        return tensor
    view, trace = tensor.traced_view, tensor.traced_view.storage.trace
    if tracing.trace is None or trace not in tracing.trace.lineage():
        raise escaped_error()
    trace.mark_single_use()
    given = next((x for x in trace.bindings.operands if x.view is view and not x.is_written), None)
    if given is None:
        return evaluate(trace, tensor).tensor
    return debug_unwrap(given.tensor) if recurse else given.tensor
