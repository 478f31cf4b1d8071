"""The nodes of PyTorch's autograd that stand for a program's call. Their derivatives are programs.

Usually a call is one node. But autograd follows every edge of a node: it calls the hooks of each
input, and frees the graph behind it. So if the results are linked to different inputs, each group
of results gets two nodes. The first collects the group's cotangents, and the second has the edges
to its inputs. Autograd runs later nodes first, so one backward pass usually serves all groups.

A call always saves its inputs. Saved intermediates are used only without `create_graph`: they have
no history, so a second derivative through them would be silently wrong. The vectors of `eigh` and
`svd` are saved and used in any case, since computing them again might change their signs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.ir import Flags
from plait.ir.sizes import ShapeEnv
from plait.tracing.core.trace import tracing
from plait.tracing.execute.backward_hooks import GradientWatcher, has_hooks, require_linear
from plait.tracing.execute.links import Group, Links, without_gradient
from plait.transforms.analysis import pick, unpick
from plait.transforms.derivatives import jvp_graph, vjp_graph

Gradients = list[Tensor | None]


def record(
    program: Any, links: Links, tensors: Sequence[Tensor], is_grad_enabled: bool
) -> Sequence[Tensor]:
    """Call a `Program` on `tensors`, and add the call to autograd's graph."""
    inputs, call = list(tensors), _RecordedProgram(program, links)
    # In a trace and in forward mode, an input that is not linked may still have a tangent.
    if tracing.trace is not None or _torch.has_dual_level():
        for i in links.copied:
            inputs[i] = inputs[i].clone()
        return _as_one_node(call, is_grad_enabled, *inputs)
    call.is_compiled = program.backend is not None and not _torch.dispatch_mode_count()
    small = links.small if call.is_compiled and not _torch.has_saved_tensor_hooks() else ()
    for i in links.copied:
        if i in small and (x := inputs[i]).is_leaf:
            call.listed[i] = x.tolist(), x.dtype, x if links.wrt[i] else None
        else:
            inputs[i] = inputs[i].clone()
    for i in links.unlinked:
        inputs[i] = inputs[i].detach()
    is_divided = bool(links.groups) and links.partial is None
    for i in links.partial or ():
        is_divided = is_divided or not tensors[i].is_leaf or _torch.has_gradient_hooks(tensors[i])
    results = _as_groups(call, inputs) if is_divided else _as_one_node(call, True, *inputs)
    if not links.aliased:
        return results
    return [_torch.alias_with_node(y) if i in links.aliased else y for i, y in enumerate(results)]


def _as_groups(call: "_RecordedProgram", inputs: Sequence[Tensor]) -> list[Tensor]:
    """Make the call, and give each group of results its two nodes."""
    groups, call.passes = call.links.groups, {}
    with torch.no_grad():
        results, residuals = call.forward(inputs, True)
    # Autograd has a thread for each device. With one device for all tokens, no group can hand on
    # its gradients while another is still computing them.
    device = next((y.device for y in results if not y.is_cpu), results[0].device)
    tokens = [_deliver(call, g, device, *[inputs[i] for i in g.inputs]) for g in groups]
    for group, token in zip(groups, tokens):
        reused = [results[i] if i in group.results else None for i in call.links.reused]
        saved = [*call.to_save(inputs, group), *reused, *residuals]
        for i, y in zip(group.results, _collect(call, group, results, saved, token)):
            results[i] = y
    return results


@dataclass
class _BackwardState:
    """What one backward pass has collected for a call with several groups, by position."""

    saved: dict[int, Tensor] = field(default_factory=dict)
    cotangents: dict[int, Tensor] = field(default_factory=dict)  # that are yet to be pulled back
    gradients: dict[int, Tensor] = field(default_factory=dict)  # that are yet to be delivered
    waiting: int = 0  # how many groups have collected, and not delivered


class _RecordedProgram:
    """One recorded call of a program."""

    # The results for which the residuals were saved, and the backward pass that takes them.
    expected: Flags | None = None
    runner: Any = None
    watcher: GradientWatcher | None = None
    is_compiled = False  # whether the forward pass runs compiled code
    factors = 0  # how many of the residuals are results of `eigh` or `svd`
    sizes: tuple[ShapeEnv, list[int]] | None = None  # if the program has symbols, their values
    passes: dict[int, _BackwardState]  # by their numbers, if the call has groups

    def __init__(self, program: Any, links: Links) -> None:
        self.program, self.links = program, links
        # The inputs that were copied to lists: the values, the dtype, and the leaf if it is linked.
        self.listed: dict[int, tuple[Any, torch.dtype, Tensor | None]] = {}

    def to_save(self, inputs: Sequence[Tensor], group: Group) -> list[Any]:
        """Return the inputs. Each unread one is replaced by an alias, which may be written to."""
        saved: list[Any] = list(inputs)
        for i in group.unread:
            trace = tracing.trace
            saved[i] = trace.wrap(trace.view_of(saved[i]).read()) if trace else saved[i].data
        for i in self.listed:
            saved[i] = None
        return saved

    def _restored(self, saved: Sequence[Any]) -> list[Tensor]:
        """Return `saved`, with a tensor for each input that was copied to a list."""
        tensors = list(saved)
        for i, (values, dtype, leaf) in self.listed.items():
            tensors[i] = old = torch.tensor(values, dtype=dtype, device="cpu")
            if leaf is not None and torch.is_grad_enabled():
                tensors[i] = leaf.clone()  # for its history
                tensors[i].data.copy_(old)
        return tensors

    def forward(
        self, inputs: Sequence[Tensor], is_grad_enabled: bool
    ) -> tuple[list[Tensor], Sequence[Tensor]]:
        """Return the results, and the residuals for the backward pass that is expected."""
        program, wrt = self.program, self.links.wrt
        if (trace := tracing.trace) is not None:
            return program.emit(trace, inputs, is_grad_enabled, self.links.paths), ()
        count = len(program.graph.outputs)
        if saving := program.saving_factors:
            program = saving[0]
            self.factors = len(program.graph.outputs) - count
        if not self.is_compiled:
            outputs = program.run(inputs)
        else:
            executable, floats = program.bound()
            if (of := executable.cotangents_expected(wrt)) is None:
                outputs = executable.run([*floats, *inputs])
            else:
                self.expected, (forward, self.runner) = of, executable.pair(wrt, of)
                outputs = executable.run([*floats, *inputs], forward)
        results, residuals = outputs[:count], outputs[count:]
        if (env := program.bound()[0].env) is not None:
            self.sizes = env, env.bound.values
        if any(map(_torch.is_view, results)):
            # Autograd refuses a later write to a result that is a view of an intermediate.
            is_recorded = _torch.is_making_fx()  # an exported program must keep its gradients
            return [y.clone() if is_recorded else y.detach() for y in results], residuals
        return list(results), residuals

    def backward(self, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> Gradients:
        """Return each input's gradient. `saved` holds inputs, reused results and residuals."""
        if self.sizes is not None:
            env = self.sizes[0]
            env.bound.values = self.sizes[1]
            # Deriving the backward pass for another call may have added guards that this one fails.
            is_valid = all(env.holds(env.bound.values, at) for at in (None, *env.from_data))
            if not is_valid or tracing.trace is not None:
                self.program = self.program.with_sizes(env.bound.values)
                self.sizes = self.expected = None
        program, wrt = self.program, self.links.wrt
        of = tuple(c is not None for c in cotangents)
        if not any(of):
            return [None] * len(wrt)
        if program.primal and program.primal.rule_state:
            program.primal.rule_state.warn_if_changed()
        gradients = unpick(self._pull_back(self._restored(saved), pick(cotangents, of), of), wrt)
        for i in without_gradient(program.graph, self.links.paths, wrt, of):
            gradients[i] = None
        return gradients

    def _pull_back(self, saved: Sequence[Tensor], seeds: list[Any], of: Flags) -> Sequence[Tensor]:
        program, wrt, reused = self.program, self.links.wrt, self.links.reused
        inputs, rest, factors = saved[: len(wrt)], saved[len(wrt) + len(reused) :], self.factors
        returning, taking = program.saving_factors if factors else (program, program)
        operands, flags = [*inputs, *rest[:factors]], wrt + (False,) * factors
        if self.watcher is not None and self.watcher.saw_this_pass():
            vjp = taking.derivative(vjp_graph, flags, of)
            require_linear(functools.partial(vjp, *operands), seeds)
        if _runs_compiled(program) and not torch.is_grad_enabled():
            (executable, floats), expected = returning.bound(), of + (False,) * factors
            if self.expected == expected:
                return executable.run([*floats, *inputs, *rest[factors:], *seeds], self.runner)
            executable.expected_backward[wrt] = expected
            if not factors:
                # The forward pass did not save what is needed. Run the pair that later calls will
                # use, so that no third graph is compiled.
                forward, backward = executable.pair(wrt, of)
                residuals = executable.run([*floats, *inputs], forward)[len(of) :]
                return executable.run([*floats, *inputs, *residuals, *seeds], backward)
        given = {i: y for i, y in zip(reused, saved[len(wrt) :]) if of[i]}
        vjp = taking.derivative(vjp_graph, flags, of, tuple(given))
        gradients = vjp(*operands, *seeds, *given.values())
        if torch.is_grad_enabled() and tracing.trace is None and has_hooks(program.graph):
            self.watcher = self.watcher or GradientWatcher()
            self.watcher.watch(gradients)
        return gradients


def _runs_compiled(program: Any) -> bool:
    """Return whether `program` has a back end, and no mode or forward-mode autograd is active."""
    is_observed = _torch.dispatch_mode_count() or _torch.has_dual_level()
    return program.backend is not None and not is_observed


class _ProgramFunction(torch.autograd.Function):
    """A whole call as one node."""

    @staticmethod
    def forward(ctx: Any, call: _RecordedProgram, is_grad_enabled: bool, *inputs: Tensor) -> Any:
        results, residuals = call.forward(inputs, is_grad_enabled)
        ctx.call = call
        ctx.set_materialize_grads(False)
        links, result = call.links, results.__getitem__
        saved = call.to_save(inputs, links.whole)
        ctx.save_for_backward(*saved, *map(result, links.reused), *residuals)
        if not call.is_compiled and _torch.has_dual_level():
            ctx.save_for_forward(*inputs)
        elif links.constants:
            ctx.mark_non_differentiable(*map(result, links.constants))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        return None, None, *ctx.call.backward(ctx.saved_tensors, cotangents)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        wrt = tuple(t is not None for t in tangents[2:])
        of = tuple(type.is_differentiable for type in ctx.call.program.graph.output_types)
        jvp = ctx.call.program.derivative(jvp_graph, wrt, of)
        return tuple(unpick(jvp(*ctx.saved_tensors, *pick(tangents[2:], wrt)), of))


class _CollectCotangents(torch.autograd.Function):
    """The node of a group's results. Its only edge leads to the group's `_DeliverGradients`."""

    @staticmethod
    def forward(
        ctx: Any, call: _RecordedProgram, group: Group, results: Any, saved: Any, token: Tensor
    ) -> Any:
        ctx.call, ctx.group = call, group
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*saved)
        return tuple(results[i] for i in group.results)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        saved = dict(enumerate(ctx.saved_tensors))
        state = ctx.call.passes.setdefault(_torch.backward_pass_number(), _BackwardState())
        # Another group's copy of an input that this one does not read may have a history.
        state.saved |= {
            i: x for i, x in saved.items() if x is not None and i not in ctx.group.unread
        }
        state.saved = saved | state.saved
        state.cotangents |= {i: c for i, c in zip(ctx.group.results, cotangents) if c is not None}
        state.waiting += 1
        return None, None, None, None, None


class _DeliverGradients(torch.autograd.Function):
    """The node with a group's edges. It pulls back all cotangents that were collected so far."""

    @staticmethod
    def forward(
        ctx: Any, call: _RecordedProgram, group: Group, device: torch.device, *inputs: Tensor
    ) -> Tensor:
        ctx.call, ctx.group = call, group
        ctx.set_materialize_grads(False)
        return torch.empty(0, device=device)

    @staticmethod
    def backward(ctx: Any, token: None) -> Any:
        call, number = ctx.call, _torch.backward_pass_number()
        state = call.passes[number]
        state.waiting -= 1
        if not state.waiting:
            del call.passes[number]
        if state.cotangents:
            cotangents = [state.cotangents.pop(i, None) for i in range(len(call.links.paths))]
            for i, new in enumerate(call.backward(list(state.saved.values()), cotangents)):
                if new is not None:
                    state.gradients[i] = state.gradients[i] + new if i in state.gradients else new
        return None, None, None, *[state.gradients.pop(i, None) for i in ctx.group.inputs]


_as_one_node = _torch.direct_apply(_ProgramFunction)
_collect = _torch.direct_apply(_CollectCotangents)
_deliver = _torch.direct_apply(_DeliverGradients)
