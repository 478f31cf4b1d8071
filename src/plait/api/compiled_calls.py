"""Converting a call of a compiled function to a cache key, a body to trace, and tensors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from plait.api import patterns
from plait.api.fresh_objects import ObjectHistory, Opened
from plait.api.sparse_calls import with_dense_parts
from plait.ir import user_source, warn_once
from plait.tracing.aten.sparse_tracers import is_sparse
from plait.tracing.core import trees
from plait.tracing.core.arguments import kinds_of
from plait.tracing.core.trace import Traceable
from plait.tracing.numbers.calls import NumberCall, replace_outer_tensors
from plait.tracing.numbers.history import NumberHistory

_CHANGED_ARGUMENT = (
    "compile: the function changes a container in its arguments, but has only a copy of that.",
    "The caller will not see the change. Return the new values, or update tensors in place.",
)


class CompiledCall:
    """One call of `fn`. With `is_forced`, it treats every object that it can as a fresh one."""

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Any,
        kwargs: Any,
        numbers: NumberHistory,
        objects: ObjectHistory,
        is_forced: bool = False,
    ) -> None:
        self.fn, self.has_kwargs = fn, bool(kwargs)
        tree, self.outer = (args, kwargs) if kwargs else args, numbers.outer_tensors.values()
        given, self.structure = trees.flatten((tree, self.outer) if self.outer else tree)
        self.opened = Opened(objects, given, is_forced)
        self.leaves, form = (
            self.opened.leaves,
            (self.structure, self.has_kwargs, self.opened.form, bool(self.outer)),
        )
        tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.tensors, self.repeats = _without_repeats(tensors)
        self.numbers = NumberCall(numbers, form, self.leaves)
        self._key: Any = form, kinds_of(self.tensors), self.repeats
        if len(tensors) < len(self.leaves):
            self._key = self._key, *self.numbers.keys(self.leaves)

    def for_cache(self) -> tuple[Any, Traceable, list[Tensor], list[Any]]:
        """Return the key, the body, the tensors, and the Python objects that the guards watch."""
        key, body, tensors = with_dense_parts(self._key, self._body, self.tensors)
        others = [leaf for leaf in self.leaves if not isinstance(leaf, Tensor)]
        roots = [self.fn, self.structure, *others, *self.opened.roots]
        return key, self.numbers.recorded(body, roots), tensors + self.numbers.carriers, roots

    def _body(self, *tracers: Tensor) -> tuple[Sequence[Tensor], trees.Skeleton]:
        each = iter([tracers[i] for i in self.repeats] if self.repeats else tracers)
        leaves = [next(each) if isinstance(x, Tensor) else x for x in self.leaves]
        frozen = [(i, x) for i, x in enumerate(tracers) if not x.requires_grad]
        result = self.opened.call(self._apply, self.numbers.given(leaves), self.numbers.watched)
        found = {i: x.grad for i, x in frozen if x.requires_grad and x.is_leaf}
        left = {i: grad for i, grad in found.items() if grad is not None}
        return trees.take_tensors(WithGradients(result, left) if left else result)

    def _apply(self, leaves: list[Any]) -> Any:
        filled = trees.unflatten(self.structure, leaves)
        if self.outer:
            replace_outer_tensors(self.outer, filled[1])
            filled = filled[0]
        given = trees.flatten(filled)[0]
        result = self.fn(*filled[0], **filled[1]) if self.has_kwargs else self.fn(*filled)
        if list(map(id, trees.flatten(filled)[0])) != list(map(id, given)):
            warn_once(*_CHANGED_ARGUMENT, user_source())
        return result

    def matcher(self) -> Callable[[Any], tuple[Any, ...] | None] | None:
        """Return a function that gives the tensors of a call like this one, and else None.

        There is none if the cache takes other tensors than the leaves.
        """
        if self.repeats or any(map(is_sparse, self.tensors)):
            return None
        match, outer = self._tree_matcher(), self.numbers.history.outer_tensors
        return (lambda tree: match((tree, outer.values()))) if self.outer else match

    def _tree_matcher(self) -> Callable[[Any], tuple[Any, ...] | None]:
        if self.opened.form is None:
            return patterns.matcher(self.leaves, self.structure, self.numbers)
        match = patterns.matcher(self.leaves, None, self.numbers)
        history, expected = self.opened.history, (self.structure, self.opened.form)

        def match_opened(tree: Any) -> tuple[Any, ...] | None:
            given, structure = trees.flatten(tree)
            opened = Opened(history, given)
            return match(opened.leaves) if (structure, opened.form) == expected else None

        return match_opened


class WithGradients(NamedTuple):
    """A result, and the `.grad` that the function left on arguments that it made require grad."""

    result: Any
    gradients: dict[int, Tensor]  # by position among the distinct tensor arguments

    def deliver(self, tensors: Sequence[Tensor]) -> Any:
        """Accumulate the gradients on the caller's `tensors`, and return the result."""
        for i, new in self.gradients.items():
            tensors[i].grad = new if (old := tensors[i].grad) is None else old + new
        return self.result


def _without_repeats(tensors: list[Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    """Return the distinct tensors, and if there are repeats, the position of each among those.

    A tensor that is passed twice gets one tracer, so that `a is b` holds as in eager code.
    """
    distinct = {id(x): x for x in tensors}
    if len(distinct) == len(tensors):
        return tensors, ()
    positions = {key: i for i, key in enumerate(distinct)}
    return list(distinct.values()), tuple([positions[id(x)] for x in tensors])
