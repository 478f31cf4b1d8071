"""An object that stands for a function: under its name, as a method, and in a pickle."""

import functools
import operator
import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

from plait import _torch
from plait.tracing.core import trees

_MOST_DERIVED = 32

Factory = TypeVar("Factory", bound=Callable[..., Any])


class Wrapper:
    # The call that made it. A closure cannot be pickled, but can be made again.
    recipe: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None
    # The transforms made of a compiled function, so that `vmap(f)(x)` in a loop keeps its traces.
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
        # As a decorator it has taken the function's place, and like a function it goes by name.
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


def transform(factory: Factory) -> Factory:
    """Mark a public function that returns a `Wrapper`, so that the wrapper can be pickled."""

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
    """While Dynamo traces: `function(*args, **kwargs)`, which Dynamo does not look into."""
    from plait.api.fullgraph import as_one_call

    return as_one_call(lambda: function(*args, **kwargs))


def _for_dynamo(make: Callable[[], Any]) -> Callable[..., Any]:
    """A transformed function that Dynamo can hold: a closure, which makes it when it is called."""
    from plait.api.fullgraph import as_one_call, require_one_graph

    require_one_graph()
    return lambda *args, **kwargs: as_one_call(lambda: make()(*args, **kwargs))


def _options_key(factory: Any, *options: Any) -> Any:
    leaves, structure = trees.flatten(options)
    is_plain = all(type(leaf) in (int, bool, str) for leaf in leaves)
    return (factory, structure, repr(leaves)) if is_plain else None
