"""An outermost, uncompiled `grad` whose shapes keep changing, computed by PyTorch's autograd.

A new shape misses the caches of every pass, which then cost many times what a small function does.
Autograd needs no pass. It takes over only from a function whose trace showed that the two agree:
it has no side effects, and uses only operators for which autograd has the same derivatives.
"""

import functools
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch.tape import can_unpack_saved_tensors, function_of
from plait.api.differentiated import Differentiated
from plait.api.wrapper import Wrapper
from plait.ir import Type
from plait.ops.foreign import history, tracked
from plait.tracing.capture import Traced
from plait.tracing.core import subclasses, trees
from plait.tracing.core.generators import has_drawn_from_others
from plait.tracing.core.trace import Traceable, tracing
from plait.transforms.simplify import Composite, simplify

_MOST_GRAPHS = 3  # after this many different ones, autograd takes over
_MOST_FUNCTIONS = 256
_CLOSURE_DEPTH = 3
# PyTorch frees a tape that Python has walked recursively, which a long one cannot afford.
_LONGEST_TAPE = 5000

# The autograd nodes, without their endings, whose derivatives of every order exist and are right.
_ANY_ORDER = frozenset(
    """
    Abs Acos Add Addcdiv Addcmul Addmm Addmv Alias Amax Amin Asin Atan Atan2 AvgPool2D Baddbmm
    BinaryCrossEntropyWithLogits Bmm Cat Clamp ClampMax ClampMin Clone ConstantPadNd Convolution
    Copy CopySlices Cos Cosh Cumsum DiagEmbed Diagonal Div Dot Elu Embedding Erf Erfc Exp Expand
    Expm1 Flip Gather Gelu Hardtanh Index IndexAdd IndexPut IndexSelect LeakyRelu Lerp LinalgCross
    LinalgVectorNorm Log Log10 Log1P Log2 Logaddexp LogSigmoid LogSoftmax Logsumexp MaskedFill Max
    Maximum MaxPool2DWithIndices Mean Min Minimum Mm MseLoss Mul Mv Neg NllLoss Norm Permute Pow
    Reciprocal Relu Repeat ReshapeAlias Roll Round Rsqrt Rsub Scatter ScatterAdd Select Sigmoid Silu
    Sin Sinh Slice SmoothL1Loss Softmax Softplus Sort Split SplitWithSizes Sqrt Squeeze Stack Std
    Sub Sum T Tan Tanh ToCopy Topk Trace Transpose Tril Triu Unbind Unsqueeze UnsafeView Var View
    Where AccumulateGrad
    """.split()  # noqa: SIM905
)
# Those that will do for a gradient which nothing can differentiate again.
_FIRST_ORDER = _ANY_ORDER | {"NativeLayerNorm", "NativeGroupNorm", "NativeBatchNorm", "Cdist"}


class GradientHistory:
    """The graphs that one function has given, and whether autograd computes its gradients."""

    def __init__(self) -> None:
        self._graphs: set[int] = set()
        self._has_plain_tape = self._has_any_order = False
        self.uses_autograd: bool | None = None  # None until it is decided

    def watching(self, func: Callable[..., Any]) -> Callable[..., Any]:
        """Return `func`, such that it inspects its autograd graph if that may decide."""
        if self.uses_autograd is not None or len(self._graphs) < _MOST_GRAPHS - 1:
            return func

        def inspected(*args: Any, **kwargs: Any) -> Any:
            since, result = _torch.next_node_number(), func(*args, **kwargs)
            outputs = [y for y in trees.flatten_to_tensors(result)[0] if isinstance(y, Tensor)]
            if has_drawn_from_others():  # unseen in a run on real tensors, which may be repeated
                self.uses_autograd = False
            with _torch.without_torch_function():
                nodes = [*history(outputs, since)]
                self._has_plain_tape = _are_known(nodes, _FIRST_ORDER) and all(
                    map(can_unpack_saved_tensors, nodes)
                )
                self._has_any_order = _are_known(nodes, _ANY_ORDER)
            return result

        return inspected

    def note(self, traced: Traced) -> None:
        """Record a trace of the function that `watching` returned, before it runs."""
        if self.uses_autograd is None:
            self._graphs.add(hash(traced.graph))
            if len(self._graphs) >= _MOST_GRAPHS:
                is_tracked = torch.is_grad_enabled() and any(
                    x.requires_grad for x in traced.operands
                )
                is_enough = self._has_plain_tape and (self._has_any_order or not is_tracked)
                self.uses_autograd = is_enough and _is_plain(traced)


def history_of(func: Callable[..., Any], arguments: Iterable[Any]) -> GradientHistory | None:
    """Return the history of `func`, or None inside a transform or a mode, where it is traced."""
    if (
        tracing.trace is not None
        or any(_torch.tool_state())
        or _torch.dispatch_mode_count()
        or _torch.is_any_autocast_enabled()
        or _torch.is_inside_torch_transform()
        or _torch.has_saved_tensor_hooks()
        or torch.is_inference_mode_enabled()
        or torch.compiler.is_compiling()
        or torch.jit.is_tracing()
    ):
        return None
    return _history(tuple([_identity(x, _CLOSURE_DEPTH) for x in (func, *arguments)]))


@functools.lru_cache(maxsize=_MOST_FUNCTIONS)
def _history(key: Hashable) -> GradientHistory:
    return GradientHistory()


def _identity(x: Any, depth: int) -> Any:
    """Return a key that is equal for closures with the same code, over the same callables.

    A loop often makes a new lambda for each sample. The key keeps no callable alive.
    """
    if not callable(x):
        return x if type(x) in (str, bool) else type(x)
    parts: Sequence[Any]
    if depth and type(x) is types.FunctionType:
        head: Any = x.__code__
        parts = [*map(_contents, x.__closure__ or ()), *(x.__defaults__ or ())]
    elif depth and type(x) is types.MethodType:
        head, parts = type(x), [x.__func__, x.__self__]
    elif depth and type(x) is functools.partial:
        head, parts = type(x), [x.func, *x.args, *x.keywords.values()]
    elif depth and isinstance(x, Wrapper) and x.recipe:
        head, parts = x.recipe[0], x.recipe[1]
    else:
        try:
            return id(x), _Reference(x)
        except TypeError:
            return id(x)
    return head, *[_identity(part, depth - 1) for part in parts]


class _Reference(weakref.ref):
    """A weak reference that equals another only while both refer to one live object."""

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Reference) and self() is other() is not None


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _are_known(nodes: Iterable[Any], names: frozenset[str]) -> bool:
    return all(_name_of(kind) in names for kind in set(map(type, nodes)))


@functools.lru_cache(maxsize=1024)
def _name_of(kind: type) -> str:
    """Return the operator of a class of autograd nodes. plait's own count as an alias."""
    if issubclass(kind, torch.autograd.function.BackwardCFunction):
        is_own = any(x.__module__.startswith("plait.tracing.") for x in function_of(kind).__mro__)
        return "Alias" if is_own else ""
    return kind.__name__.partition("Backward")[0]


def _is_plain(traced: Traced) -> bool:
    """Return whether a trace did nothing that a run on real tensors would do differently."""
    ops = [node.op for node in traced.graph.nodes]
    return not (
        traced.has_effects
        or traced.is_single_use
        or any(not subclasses.is_plain(x) or x.is_inference() for x in traced.operands)
        or any(isinstance(op, Composite) and op.graph_rewrites for op in ops)
        or not all(node.op.autograd_agrees for node in simplify(traced.graph).nodes)
    )


class NeedsTrace(Exception):
    """This call is unlike the one that was traced, and autograd may not give the same answer."""


class TapedCall(Differentiated):
    """Like `Differentiated`, but the function runs on real tensors, and there is no `traced`."""

    def _capture(self, body: Traceable, reverse: bool, forbids_draws: bool) -> list[Type]:
        if not all(subclasses.is_plain(x) and x.layout == torch.strided for x in self.inputs):
            raise NeedsTrace
        self._since = _torch.next_node_number()
        with torch.enable_grad():
            self._leaves = [*map(tracked, self.inputs)]
            self._results = body(*self._leaves)[0]
        if _torch.next_node_number() - self._since > _LONGEST_TAPE:
            raise NeedsTrace
        return [Type.of(y) for y in self._results]

    def gradient(self, skip: int) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Return the results without the first `skip`, and the gradients of the first one."""
        output, own = self._results[0], set(map(id, self._leaves))
        unlinked: set[Any] = set()

        def is_linked(y: Tensor) -> bool:
            """Return whether autograd leads from `y` to a tensor of the caller's."""
            if not (torch.is_grad_enabled() and y.requires_grad) or y.grad_fn is None:
                return torch.is_grad_enabled() and y.requires_grad and id(y) not in own
            todo: list[Any] = [y.grad_fn]
            seen = set()
            while todo:
                if (node := todo.pop()) is None or node in seen or node in unlinked:
                    continue
                seen.add(node)
                leaf = getattr(node, "variable", None)
                if _torch.node_number(node) < self._since or not (leaf is None or id(leaf) in own):
                    return True
                todo += [edge for edge, _ in node.next_functions]
            unlinked.update(seen)
            return False

        is_recorded = is_linked(output)
        nodes = history([output], self._since)
        if output.layout != torch.strided or (is_recorded and not _are_known(nodes, _ANY_ORDER)):
            raise NeedsTrace
        try:
            found: Sequence[Tensor | None] = [None] * len(self._leaves)
            if output.requires_grad:
                found = torch.autograd.grad(
                    output,
                    self._leaves,
                    retain_graph=True,
                    create_graph=is_recorded,
                    allow_unused=True,
                )
        except RuntimeError as error:
            raise NeedsTrace from error
        dense = [x.new_zeros(x.shape) if g is None else g for x, g in zip(self.inputs, found)]
        gradients = [_own_copy(g if is_linked(g) else g.detach()) for g in dense]
        return [y if is_linked(y) else y.detach() for y in self._results[skip:]], gradients


def _own_copy(gradient: Tensor) -> Tensor:
    """Autograd may return one tensor twice, an expanded one or a sparse one."""
    return gradient.to_dense().clone(memory_format=torch.contiguous_format)
