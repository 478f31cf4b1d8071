"""The collectives of `torch.distributed` inside a transform.

Each is replaced by PyTorch code around one of two primitives, `AllSum` and `AllGather`, which have
batching and derivative rules.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from plait import _torch
from plait.ir import Type, build_graph, located
from plait.ops.collectives import AllGather, AllSum, Collective, Ranks, concretizing
from plait.tracing.core.modes import (
    Handler,
    before_first_trace,
    chooses_handler,
    overrides,
    untraced,
)
from plait.tracing.core.trace import Trace, tracing
from plait.tracing.execute.exchanges import exchanges_of
from plait.tracing.execute.program import Program
from plait.tracing.interop.custom_ops import stand_ins


def check_not_sharded(trace: Trace | None, what: str) -> None:
    """Raise if `trace` is inside a `distributed.vmap`. `what` opens the message."""
    if trace and any(
        level.options.batch and level.options.batch.sharding for level in trace.lineage()
    ):
        problem = f"{what} cannot stand inside distributed.vmap: each rank has other examples."
        raise RuntimeError(located(problem, "Move it outside, or use plait.vmap for one of them."))


def _apply(kind: type[Collective], ranks: Ranks, x: Tensor) -> Tensor:
    """Record one collective primitive. Its label lets the ranks check that they are in step."""
    trace = tracing.trace
    assert trace is not None
    check_not_sharded(trace, "A collective")
    is_plain = trace.parent is None and trace.options.is_reused and not x.requires_grad
    is_plain = is_plain and not (_torch.has_dual_level() or torch.compiler.is_compiling())
    for level in () if is_plain else trace.lineage():
        level.findings.has_collectives = True
        if level.options.batch and (level.options.batch.is_split):
            problem = "vmap: a collective needs the whole batch, but a value has split it."
            error = RuntimeError(located(problem, "Use torch.where for the choice."))
            ranks.announce(error)
            raise error
    trace.findings.collective_count += 1
    op = kind(
        ranks,
        f"collective {trace.findings.collective_count}"
        + " of a backward" * (trace.options.order < 0),
    )
    if is_plain:  # no transform can reach it, so a rank may read its result while it traces
        value = trace.view_of(x).read()
        (result,) = exchanges_of(trace).emit(
            trace, _RunCollective(op), [value], op.result_types([value])
        )
        return trace.wrap(result)
    return Program(build_graph(op.emit, [Type.of(x)]), (), None)(x)[0]


@dataclass(frozen=True)
class _RunCollective:
    """A collective as the action of an exchange."""

    op: Collective

    def __call__(self, x: Tensor) -> list[Tensor]:
        with concretizing(False):  # it runs once, so it pairs with either kind of run
            return [self.op.run(x)]


def _tied_to_arguments(x: Tensor) -> Tensor:
    """Return `x`, with a false dependence on an input of every enclosing transform.

    One rank sends what it has computed, and the others pass an empty buffer. The dependence makes
    that batched and differentiated on every rank, so that their graphs are the same.
    """
    assert tracing.trace is not None
    never = torch.tensor(False, device=x.device)
    for level in tracing.trace.lineage():
        values = [
            y.value for y in level.bindings.operands if y.is_batched == bool(level.options.batch)
        ]
        values = sorted(values, key=lambda y: not y.type.is_differentiable)
        for value in values[:1]:
            x = torch.where(never, torch.real(level.wrap(value).sum()).to(x), x)
    return x


def _from_rank(x: Tensor, source: int, group: Any) -> Tensor:
    """Return the `x` of rank `source` on every rank."""
    return gathered(_tied_to_arguments(x), group)[source].clone()


def gathered(x: Tensor, group: Any) -> Tensor:
    """Return the `x` of every rank in `group`, stacked along a new first axis."""
    return _apply(AllGather, Ranks.of(group), x)


_COMBINE: dict[str, Callable[[Tensor, int], Tensor]] = {
    "max": torch.amax,
    "min": torch.amin,
    "product": torch.prod,
}


def _reduced(x: Tensor, how: Any, group: Any) -> Tensor:
    name = how if isinstance(how, str) else getattr(how, "op", how).name
    name = name.lower()
    if name in _COMBINE:
        return _COMBINE[name](gathered(x, group), 0).to(x.dtype)
    if name not in ("sum", "avg"):
        raise _unsupported_error(f"The reduction {name!r}")
    ranks = Ranks.of(group)
    total = _apply(AllSum, ranks, x)
    return total if name == "sum" else total / ranks.count


def _unsupported_error(what: str) -> NotImplementedError:
    return NotImplementedError(
        located(f"{what} is not supported inside a transform.", "Call it outside the function.")
    )


def _own_part(whole: Tensor, group: Any) -> Tensor:
    """Split `whole` along axis 0 among the ranks, and return this rank's part."""
    return whole.unflatten(0, (dist.get_world_size(group), -1))[dist.get_rank(group)]


def _in_group(group: Any, rank: int | None, group_rank: int | None) -> int:
    """Return a rank within `group`, which the caller gave either as that or as a global rank."""
    if group_rank is not None:
        return group_rank
    return (rank or 0) if group is None else dist.get_group_rank(group, rank or 0)


def _copy_rows(targets: Sequence[Tensor], rows: Tensor) -> None:
    for target, row in zip(targets, rows.unbind(), strict=True):
        target.copy_(row)


# Replacements for the functions of the same names, which write their results in place. PyTorch
# passes every option by name.


def all_reduce(x: Tensor, *, op: Any, group: Any) -> None:
    x.copy_(_reduced(x, op, group))


def reduce(x: Tensor, *, dst: Any, op: Any, group: Any, group_dst: Any) -> None:
    # Selecting in the graph, and not in Python, keeps the backward pass the same on all ranks.
    receives = dist.get_rank(group) == _in_group(group, dst, group_dst)
    x.copy_(torch.where(torch.tensor(receives, device=x.device), _reduced(x, op, group), x))


def broadcast(x: Tensor, *, src: Any, group: Any, group_src: Any) -> None:
    x.copy_(_from_rank(x, _in_group(group, src, group_src), group))


def all_gather(targets: Sequence[Tensor], x: Tensor, *, group: Any) -> None:
    _copy_rows(targets, gathered(x, group))


def all_gather_single(target: Tensor, x: Tensor, *, group: Any) -> None:
    target.copy_(gathered(x, group).reshape(target.shape))


def gather(x: Tensor, *, gather_list: Any, dst: Any, group: Any, group_dst: Any) -> None:
    rows = gathered(x, group)
    if gather_list:
        _copy_rows(gather_list, rows)


def scatter(x: Tensor, *, scatter_list: Any, src: Any, group: Any, group_src: Any) -> None:
    whole = torch.stack(scatter_list or [torch.zeros_like(x)] * dist.get_world_size(group))
    x.copy_(_from_rank(whole, _in_group(group, src, group_src), group)[dist.get_rank(group)])


def reduce_scatter(target: Tensor, parts: Sequence[Tensor], *, op: Any, group: Any) -> None:
    reduce_scatter_single(target, torch.stack(list(parts)), op=op, group=group)


def reduce_scatter_single(target: Tensor, x: Tensor, *, op: Any, group: Any) -> None:
    target.copy_(_own_part(_reduced(x, op, group), group).reshape(target.shape))


def all_to_all(targets: Sequence[Tensor], parts: Sequence[Tensor], *, group: Any) -> None:
    _copy_rows(targets, gathered(torch.stack(list(parts)), group)[:, dist.get_rank(group)])


def all_to_all_single(target: Tensor, x: Tensor, *, group: Any, **split_sizes: Any) -> None:
    if any(len(set(sizes or ())) > 1 for sizes in split_sizes.values()):
        raise _unsupported_error("all_to_all_single with uneven splits")
    target.copy_(torch.cat([_own_part(row, group) for row in gathered(x, group)]))


class _FinishedWork:
    """The handle of an asynchronous call. In a graph there is nothing to wait for."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def _call(
    stand_in: Callable[..., None], trace: Trace, _: Any, *args: Any, **options: Any
) -> _FinishedWork | None:
    """Call a replacement as `torch.distributed` would call the original, with its `async_op`."""
    is_async = options.pop("async_op")
    if dist.get_rank(options["group"]) >= 0:  # PyTorch ignores a call from outside the group
        stand_in(*args, **options)
    return _FinishedWork() if is_async else None


def _refuse(trace: Trace, function: Any, *args: Any, **options: Any) -> None:
    raise _unsupported_error(f"torch.distributed.{function.__name__}")


@chooses_handler
def _choose_c10d_handler(op: Any) -> Handler | None:
    """Handle the `c10d` operators that no override caught. Only a barrier is supported."""
    name = _torch.operator_name(op)

    def handler(trace: Trace, op: Any, args: Any, kwargs: Any) -> Any:
        if name != "c10d::barrier":
            raise _unsupported_error(name)
        trace.mark_single_use()
        with untraced():
            return op(torch.empty(args[0].shape, device=args[0].device), *args[1:], **kwargs)

    return handler if name.startswith("c10d::") else None


def _override(name: str, override: Handler) -> None:
    function = _torch.collective(name)
    overrides(function)(override)
    before_first_trace(
        lambda: _torch.add_function_hook(function, lambda: tracing.trace is not None)
    )


if dist.is_available():
    for _stand_in in (
        *(all_reduce, reduce, broadcast, all_gather, all_gather_single, gather, scatter),
        *(reduce_scatter, reduce_scatter_single, all_to_all, all_to_all_single),
    ):
        _override(_stand_in.__name__, functools.partial(_call, _stand_in))
    for _name in "send", "recv", "isend", "irecv":
        _override(_name, _refuse)


# The functional collectives, which return their results and name their group.


def _functional(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Adapt `function` to take the name of its group, as its last argument."""
    return lambda *args: function(*args[:-1], _torch.process_group(args[-1]))


def _exchanged(x: Tensor, received: list[int], sent: list[int], group: Any) -> Tensor:
    result = torch.zeros_like(x)
    all_to_all_single(result, x, group=group, received=received, sent=sent)
    return result


_FUNCTIONAL = {
    "all_reduce": _functional(_reduced),
    "broadcast": _functional(_from_rank),
    "all_gather_into_tensor": _functional(
        lambda x, _, group: gathered(x, group).reshape(-1, *x.shape[1:])
    ),
    "reduce_scatter_tensor": _functional(
        lambda x, how, _, group: _own_part(_reduced(x, how, group), group).clone()
    ),
    "all_to_all_single": _functional(_exchanged),
    "wait_tensor": lambda x: x,
    "_wrap_tensor_autograd": lambda x: x,
}
for _library in "_c10d_functional", "_c10d_functional_autograd":
    stand_ins.update({f"{_library}::{name}": f for name, f in _FUNCTIONAL.items()})
