"""The base class of transformed functions, and the decorator of the transforms that make them."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from torch.compiler import is_dynamo_compiling

from plait import _torch
from plait.tracing.core import trees

_MOST_DERIVED = 32

# A transform that keeps the whole signature maps `F` to `F`. Unlike a `ParamSpec`, that keeps every
# overload of a function such as `torch.sum` under mypy. Since only `compile` makes a module of a
# module, the others have an overload for `nn.Module` that returns a plain callable.
F = TypeVar("F", bound=Callable[..., Any])
# A derivative keeps the parameters `P`. It returns `Any`, because the structure of its result
# depends on the values of `argnums` and `has_aux`.
P = ParamSpec("P")


class Wrapper:
    """A callable that keeps the wrapped function's name, binds as a method, and can be pickled."""

    # The call that made this wrapper. Unpickling repeats it, since closures cannot be pickled.
    recipe: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None
    # The cached transforms of a compiled function, so that `vmap(f)(x)` in a loop reuses traces.
    derived: dict[Any, Any] | None = None

    def __init__(self, func: Callable[..., Any]) -> None:
        functools.update_wrapper(self, func, updated=())  # type: ignore[arg-type]
        vars(self).setdefault("__name__", type(func).__name__)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)  # type: ignore[arg-type]

    def __repr__(self) -> str:
        name = vars(self).get("__qualname__", vars(self)["__name__"])
        return f"<plait.{self.recipe[0].__name__ if self.recipe else 'transform'} of {name}>"

    def __reduce__(self) -> Any:
        # A decorator has bound the function's name to this wrapper, so pickle it by that name.
        name = vars(self).get("__qualname__", "")
        try:
            if operator.attrgetter(name)(sys.modules.get(self.__module__)) is self:
                return name
        except AttributeError:
            pass
        if self.recipe is None:
            raise TypeError(f"cannot pickle {self!r}")
        return _remake, self.recipe


def _remake(factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return factory(*args, **kwargs)


def transform(factory: F) -> F:
    """Decorate a public function that returns a `Wrapper`.

    The decorator records the call, so that the wrapper can be pickled. It also caches the
    transforms of a compiled function, and defers the call while Dynamo traces.
    """

    @functools.wraps(factory)
    @_torch.never_compiled
    def make(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return _for_dynamo(lambda: make(*args, **kwargs))
        derived = args[0].derived if args and isinstance(args[0], Wrapper) else None
        key = None if derived is None else _options_key(factory, args[1:], kwargs)
        if derived and key in derived:
            return derived[key]
        made = factory(*args, **kwargs)
        if isinstance(made, Wrapper):
            made.recipe = make, args, kwargs
        if derived is not None and key is not None:
            if len(derived) >= _MOST_DERIVED:
                derived.clear()
            derived[key] = made
        return made

    return make  # type: ignore[return-value]


def in_dynamo_graph(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Add `function(*args, **kwargs)` to the graph that Dynamo is tracing, as one opaque call."""
    from plait.api.fullgraph import as_one_call

    return as_one_call(lambda: function(*args, **kwargs))


def _for_dynamo(make: Callable[[], Any]) -> Callable[..., Any]:
    """Return a closure that calls `make()(*args, **kwargs)`, since Dynamo can trace a closure."""
    from plait.api.fullgraph import as_one_call, require_one_graph

    require_one_graph()
    return lambda *args, **kwargs: as_one_call(lambda: make()(*args, **kwargs))


def _options_key(factory: Any, *options: Any) -> Any:
    """Return a cache key for a transform and its options, or None if one is not a plain value."""
    leaves, structure = trees.flatten(options)
    is_plain = all(type(leaf) in (int, bool, str) for leaf in leaves)
    return (factory, structure, repr(leaves)) if is_plain else None
