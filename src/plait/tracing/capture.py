"""Tracing one call of a function into a graph, and applying its side effects when that runs.

A graph is pure. A write to an outer tensor becomes an extra output, which is copied back. So does
each tracer that escaped, for example into a cache: it is turned into the real tensor. A new `.grad`
is an extra result, which is assigned.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait.backends import Choice
from plait.ir import Flags, Graph, Value, located
from plait.ir.memo import memoised
from plait.ir.sizes import resolved
from plait.ir.substitution import map_numbers
from plait.ops.callbacks import keeping_walked_nodes
from plait.ops.precision import FlagValues, current_flags
from plait.tracing import optimizers
from plait.tracing.core import gradients
from plait.tracing.core.generators import GeneratorStates, attempt_at_drawing
from plait.tracing.core.gradients import Gradients
from plait.tracing.core.interrupts import undone_if_interrupted
from plait.tracing.core.modes import Recording
from plait.tracing.core.real_tensors import NeedsRealTensors
from plait.tracing.core.scalar_index import require_traceable
from plait.tracing.core.shapes import SymbolicShapes
from plait.tracing.core.trace import Batch, ControlFlowBody, Trace, Traceable, TraceOptions, tracing
from plait.tracing.core.tracer import Layout, Tracer, materialize
from plait.tracing.delivery import Delivery, dense_order, in_order
from plait.tracing.duals import without_tangents
from plait.tracing.execute import concretization, exchanges
from plait.tracing.execute.program import Primal, Program
from plait.tracing.execute.staged import ResultRole, StagedProgram
from plait.tracing.history import (
    History,
    read_history,
    read_writes,
    require_one_stage,
    spent_results,
    without_early_gradients,
)
from plait.tracing.interop.eager_fallback import replayed, should_run_eagerly
from plait.tracing.interop.functions import intercept_functions
from plait.tracing.interop.rule_tracing import materialize_known
from plait.tracing.interop.tape import read_results
from plait.tracing.interop.torchscript import intercept_scripts
from plait.transforms.analysis import outputs_depending_on, pick
from plait.transforms.gradient_paths import mask_of
from plait.transforms.inputs_outputs import with_outputs
from plait.transforms.precision import with_precision
from plait.transforms.simplify import simplify


@dataclass
class Traced:
    """The result of tracing a function: its graph, and what is needed to run it.

    The graph takes `floats`, then `operands`: the arguments first, then what was captured. It
    returns the function's results, then the new values of the `written` operands, then the values
    of the `escaped` tracers. The other fields come from the trace's bindings and findings.
    """

    graph: Graph
    floats: tuple[float, ...]
    operands: list[Tensor]
    batched: Flags  # for each operand
    num_results: int  # with the new gradients
    written: dict[int, bool]  # by position, whether autograd recorded the write
    escaped: list[Tracer]  # tracers that the user's code still refers to
    static: Any  # the second result of the `Traceable`
    backend: Choice
    has_guards: bool
    depends_on_offsets: bool
    is_single_use: bool
    is_replay: bool  # whether the function needed real tensors, and has run on them
    draws: dict[int, Any]  # the `Draw` of each random operand, by position
    read_versions: list[tuple[Tensor, int]]
    guarded_state: list[Any]
    layouts: list[Layout | None]  # of the results
    history: History
    rule_state: Any  # see `interop.rule_state`
    gradients: Gradients
    optimizer_states: list[optimizers.SavedState]  # as they were before the trace
    surroundings: exchanges.Surroundings
    flags: FlagValues  # the global flags as they were before the trace

    @contextlib.contextmanager
    def undone_on_error(self) -> Iterator[None]:
        """Restore the optimizers' states if the block, which runs the graph, raises."""
        try:
            yield
        except BaseException:
            optimizers.restore(self.optimizer_states)
            raise

    @property
    def has_effects(self) -> bool:
        """Whether a call writes to a tensor, stores one or assigns a `.grad`."""
        return bool(self.written or self.escaped or self.gradients.assignments)

    def input_flags(self, operands: Sequence[bool]) -> Flags:
        """Return a flag for each input of the graph, given those for the first operands."""
        rest = len(self.operands) - len(operands)
        return (False,) * len(self.floats) + tuple(operands) + (False,) * rest

    def output_flags(self, results: Sequence[bool]) -> Flags:
        """Return a flag for each output of the graph, given those for the first results."""
        return tuple(results) + (False,) * (len(self.graph.outputs) - len(results))

    def program(self, graph: Graph, skip: int = 0) -> Program:
        """Return the program for `graph`: a transform of this one, less `skip` first outputs."""
        own = range(skip, len(self.graph.outputs))
        roles = {} if skip else self.history.roles
        reused = tuple(i for i, role in roles.items() if role.is_reused)
        primal = Primal(self.graph, own, self.history.unsaved, reused, self.rule_state)
        program = Program(graph, self.floats, self.backend, primal)
        if not roles:
            return program
        staged = StagedProgram(graph, self.floats, self.backend, primal, roles)
        if len(staged.stages) != 1 or not torch.is_grad_enabled():
            return staged
        unfrozen = self.history.unfrozen
        wrt = [x.requires_grad or i in unfrozen for i, x in enumerate(self.operands)]
        paths, required = program.paths(), mask_of(self.input_flags(wrt))
        is_one_node = all(role.is_ordinary and paths[i] & required for i, role in roles.items())
        return program if is_one_node else staged

    def link_escaped(self, positions: Sequence[int]) -> None:
        """Give the escaped tracers at these positions their places in autograd's graph."""
        start = self.num_results + len(self.written)
        outputs, roles = self.graph.outputs, dict(self.history.roles)
        taken = {*self.graph.inputs, *outputs[:start]}
        for i in positions:
            x = self.escaped[i]
            if x.requires_grad and outputs[start + i] not in taken:
                roles[start + i] = ResultRole(is_leaf=x.is_leaf)
        if len(roles) > len(self.history.roles):
            # No later call runs these stages, so compiling them would not pay.
            self.history, self.backend = self.history._replace(roles=roles), None

    def run(
        self, graph: Graph, extra: Sequence[Tensor] = (), skip: int = 0
    ) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Run `graph`, a transform of this one that may append inputs and outputs to it.

        `extra` are the appended inputs. This applies the side effects, and returns the function's
        results without the first `skip`, and the appended outputs.
        """
        if skip:
            graph = with_outputs(graph, (False,) * skip + (True,) * (len(graph.outputs) - skip))
        unfreeze(self.operands, self.history.unfrozen)
        is_recorded = self.history.is_recorded or any(x.requires_grad for x in self.escaped)
        with contextlib.nullcontext() if is_recorded or tracing.trace else torch.no_grad():
            outputs = self.program(graph, skip)(*clone_written(self.operands, self.written), *extra)
        results, own = self.num_results - skip, len(self.graph.outputs) - skip
        if self.gradients.continuations and not skip:
            self.delivery.continue_backward(self.operands, outputs)
        self.apply_effects(outputs[results:own])
        if skip:
            return outputs[:results], outputs[own:]
        return self.delivery.deliver(self.operands, outputs[:results]), outputs[own:]

    @property
    def delivery(self) -> Delivery:
        """What remains to be done with the results once the graph has run."""
        layouts, after = self.layouts, self.surroundings.after
        return Delivery(self.gradients, self.history, len(self.operands), layouts, after)

    def apply_effects(self, values: Sequence[Tensor]) -> None:
        """Write back the operands and materialize the escaped tracers, from the graph's outputs."""
        write_back(self.operands, self.written, values)
        for escaped, value in zip(self.escaped, values[len(self.written) :]):
            is_plain = not value.requires_grad and not isinstance(value, Tracer)
            order = dense_order(escaped.traced_view.layout) if is_plain else None
            materialize(escaped, in_order(value, order) if order else value)
        self.escaped = []


def unfreeze(operands: Sequence[Tensor], positions: Sequence[int]) -> None:
    """Make the operands at these positions require grad, as the function did."""
    for i in positions:
        operands[i].requires_grad_()


def clone_written(operands: Sequence[Tensor], written: dict[int, bool]) -> Sequence[Tensor]:
    """Return the operands, with clones of those to be overwritten, since autograd may save them."""
    if not written:
        return operands
    return [x.clone() if i in written else x for i, x in enumerate(operands)]


def write_back(operands: Sequence[Tensor], written: dict[int, bool], new: Sequence[Tensor]) -> None:
    """Copy the `new` values into the `written` operands. Autograd records what it recorded then."""
    for (i, is_recorded), value in zip(written.items(), new):
        with torch.set_grad_enabled(is_recorded and torch.is_grad_enabled()):
            if is_recorded or operands[i].requires_grad:
                operands[i].copy_(value)
            else:  # such as batch norm's statistics, which autograd may have saved
                _torch.write_untracked(operands[i], value)


@undone_if_interrupted
def capture(
    body: Traceable,
    arguments: Sequence[Tensor],
    *,
    batch: Batch | None = None,
    control_flow: ControlFlowBody | None = None,
    differentiated: bool = False,
    is_forward: bool = False,
    order: int = 1,
    is_reused: bool = False,
    forbids_draws: bool = False,
    shapes: SymbolicShapes | None = None,
) -> Traced:
    """Trace `body` on `arguments`, or with a `batch` on one row of each.

    If the arguments are `differentiated`, they require grad inside whatever they do outside.
    `is_forward` says that the graph will be differentiated in forward mode. With either, `order`
    is the number of derivatives that will be taken. `TraceOptions` describes the other options.

    `body` may run up to three times. Forward mode traces it again if it turns out to need
    autograd's tape. An outermost trace runs it eagerly if it needs real tensors, but under `vmap`
    that is left to the caller. It also traces again with fixed sizes, if its `shapes` failed.
    """
    if torch.jit.is_tracing():
        problem = "torch.jit.trace cannot record a transform."
        raise NotImplementedError(
            located(problem, "Give it the module that plait.make_fx returns.")
        )
    intercept_functions()
    intercept_scripts()
    order = order if differentiated or is_forward else 0
    options = TraceOptions(
        batch,
        control_flow,
        is_reused,
        order=order,
        is_forward=is_forward,
        arguments_require_grad=differentiated,
        forbids_draws=forbids_draws,
        shapes=shapes,
    )
    # A second attempt must draw the same random numbers. A `vmap` keeps its outcomes instead.
    if batch is not None or tracing.trace is not None:
        return _attempts(body, arguments, options, GeneratorStates())
    with attempt_at_drawing() as states:
        return _attempts(body, arguments, options, states)


def _attempts(
    body: Traceable, arguments: Sequence[Tensor], options: TraceOptions, states: GeneratorStates
) -> Traced:
    """Trace `body` until that succeeds. After each failure, rewind the generators to `states`."""
    parent, shapes = tracing.trace, options.shapes
    try:
        try:
            return _trace(first := Trace(parent, options), body, arguments)
        except Exception:
            if not first.findings.needs_tape:
                raise
        states.rewind()
        with torch.inference_mode(False), torch.enable_grad():
            with_tape = options._replace(arguments_require_grad=True)
            return _trace(Trace(parent, with_tape), body, arguments)
    except Exception as error:
        if shapes and shapes.may_explain(error) and not should_run_eagerly(error):
            shapes.fix(error)
            states.rewind()
            return _attempts(body, arguments, options, states)
        if options.batch is not None or not should_run_eagerly(error):
            raise
    if shapes is not None:
        shapes.fix()
    states.rewind()
    with without_tangents(options.is_forward):
        stand_in = replayed(body, arguments, bool(options.order), options.forbids_draws)
    options = options._replace(arguments_require_grad=False, is_replay=True)
    return _trace(Trace(parent, options), stand_in, arguments)


def _trace(trace: Trace, body: Traceable, arguments: Sequence[Tensor]) -> Traced:
    """Make one attempt at tracing `body`, and close `trace`."""
    if trace.options.batch is not None:
        trace.options.batch.draw_count = 0  # a second attempt reuses the outcomes
    try:
        trace.frame = sys._getframe()
        try:
            with keeping_walked_nodes(), Recording(trace):
                recorded = _record(trace, body, arguments)
        finally:
            _forget_traced_history(trace)
        if trace.findings.needs_tape:
            raise RuntimeError("the function must be traced again, with autograd watching")
        return _finish(trace, *recorded)
    except KeyboardInterrupt:
        optimizers.restore(optimizers.take_saved_states(trace))
        raise
    except Exception:
        optimizers.restore(optimizers.take_saved_states(trace))
        if trace.findings.has_guards and not trace.findings.needs_tape:
            # The guards are lost with the graph, and the caller may catch the error and go on.
            trace.mark_single_use()
        # Do not leave tracers without a value in a cache that the function filled.
        unknown = [
            x.value
            for i, x in enumerate(trace.bindings.operands)
            if i < len(arguments) or x.is_batched
        ]
        with contextlib.suppress(Exception):
            materialize_known(trace, unknown)
        raise
    finally:
        trace.close()


def _record(
    trace: Trace, body: Traceable, arguments: Sequence[Tensor]
) -> tuple[list[Value], list[Layout | None], History, Any, Gradients]:
    """Call `body` on tracers. Return its tensors' values, layouts and history, and the rest.

    This is a function of its own so that, once it returns, only the user's code can refer to a
    tracer.
    """
    since, trace.bindings.num_arguments = _torch.next_node_number(), len(arguments)
    tracers = [_argument_tracer(trace, x, trace.options.arguments_require_grad) for x in arguments]
    with gradients.recording(trace, tracers, partial(_argument_tracer, trace)) as recorder:
        results, static = body(*tracers)
        require_traceable(trace)
        new = recorder.new_gradients([*tracers, *results])
        results = [*results, *new]
        slots, detached = recorder.finish(tracers, results, len(new)), recorder.detached()
        counted, has_history = read_writes(trace, dict(enumerate(tracers)) | recorder.tracers())
    # Recording the call for a backward pass that can only raise would cost more than the step.
    spent = () if trace.parent else spent_results(results, recorder.released)
    results = [y.detach() if i in spent else y for i, y in enumerate(results)]
    layouts = [y.traced_view.layout if isinstance(y, Tracer) else None for y in results]
    plain = [trace.view_of(y).read() for y in results]
    history = read_history(trace, tracers, results, since)
    is_recorded = has_history or bool(history.roles or history.unfrozen)
    history = history._replace(
        detached=(*history.detached, *detached),
        spent=spent,
        counted=counted,
        flags=recorder.deferred_flags(is_recorded),
        is_recorded=is_recorded,
    )
    if recorder.has_unfrozen and is_recorded:
        raise NeedsRealTensors(gradients.UNFREEZING)
    if is_recorded and exchanges.has_exchanges(trace):
        exchanges.exchanges_of(trace).require_no_rerun()
    values = read_results(trace, tracers, results, since)
    if values != plain and history.roles:
        require_one_stage(trace, plain, history.roles)
    return values, layouts, history, static, slots


def _argument_tracer(
    trace: Trace, argument: Tensor, differentiated: bool = False, shape: Any = None
) -> Tensor:
    """Add `argument` as an operand, and return its tracer. `shape` gives it symbolic sizes."""
    with _torch.without_torch_function():
        view = trace.add_operand(argument, is_batched=trace.options.batch is not None, shape=shape)
        if not argument.requires_grad:
            tracer = Tracer.of(view)
            tracer.requires_grad = differentiated and view.layout.type.is_differentiable
            return tracer
        if shape is None and gradients.needs_own_leaf(view, argument):
            return Tracer.of(view).requires_grad_()
        with torch.enable_grad():
            return _link_history(view, argument)


class _LinkHistory(torch.autograd.Function):
    """Connects an argument's tracer to the argument's history, for `autograd.grad` to follow."""

    @staticmethod
    def forward(ctx: Any, view: Any, argument: Tensor) -> Tensor:
        ctx.trace = view.storage.trace
        ctx.set_materialize_grads(False)
        return Tracer.of(view)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor | None) -> Any:
        if cotangent is None:
            return None, None
        trace = ctx.trace
        # The history outside belongs to this call's arguments. But the leaves that `backward`
        # reaches are guarded.
        if not any(recorder.is_in_backward for recorder in gradients.recorders_of(trace)):
            trace.mark_single_use()
        if trace.options.batch is None:
            return None, cotangent
        # The argument is the whole batch, of which this example's cotangent is one row.
        rows = torch.arange(trace.options.batch.size, device=cotangent.device)
        is_own = rows == concretization.example_index(trace, cotangent.device)
        return None, torch.where(is_own.view(-1, *[1] * cotangent.ndim), cotangent, 0)


_link_history = _torch.direct_apply(_LinkHistory)


def _forget_traced_history(trace: Trace) -> None:
    """Detach each outer tensor to which a traced write gave a `grad_fn`, which holds tracers."""
    for operand in trace.bindings.operands:
        if operand.is_written and not operand.had_history and operand.tensor.grad_fn is not None:
            with _torch.without_torch_function(), _torch.no_dispatch():
                _torch.base_of(operand.tensor).detach_()


def _finish(
    trace: Trace,
    results: list[Value],
    layouts: list[Layout | None],
    history: History,
    static: Any,
    slots: Gradients,
) -> Traced:
    """Return the `Traced` for a trace, with its side effects as extra outputs of the graph."""
    operands = trace.bindings.operands
    written = {i: x.view.storage.is_recorded for i, x in enumerate(operands) if x.is_written}
    outputs = results + [operands[i].view.storage.value for i in written]
    inputs = [*trace.bindings.floats, *trace.inputs]
    batched = tuple([x.is_batched for x in operands])
    escaped = trace.live_tracers()
    kept = [tracer.traced_view.read() for tracer in escaped]
    if escaped and trace.options.batch is not None:
        # A tracer that differs between examples has no one value outside, so it stays a tracer.
        flags = (False,) * len(trace.bindings.floats) + batched
        unbatched = [not v for v in varying_outputs(Graph(inputs, trace.nodes, kept), flags)]
        escaped, kept = pick(escaped, unbatched), pick(kept, unbatched)
    if any(tracer.retains_grad for tracer in escaped):
        raise NeedsRealTensors("A tensor that retains its gradient and outlives the function")
    leaves = [results[i] for i, role in history.roles.items() if role.is_leaf]
    leaves += [operands[i].value for i in history.unfrozen]
    graph = Graph(inputs, without_early_gradients(trace, leaves), outputs + kept)
    if trace.shapes is not None and trace.shapes.env.version:
        graph = map_numbers(graph, resolved)
    if current_flags() != trace.flags:  # the function has left them changed
        graph = with_precision(graph, trace.flags)
    return Traced(
        graph,
        tuple(trace.bindings.floats.values()),
        [x.tensor for x in operands],
        batched,
        len(results),
        written,
        escaped,
        static,
        trace.findings.backend,
        trace.findings.has_guards,
        trace.findings.depends_on_offsets,
        # A guard may fail on one rank alone, which would then repeat the collectives before it.
        trace.findings.is_single_use
        or (trace.findings.has_guards and trace.findings.has_collectives),
        trace.options.is_replay,
        trace.bindings.draws,
        trace.findings.read_versions,
        trace.findings.guarded_state,
        layouts,
        history,
        trace.findings.rule_state,
        slots,
        optimizers.take_saved_states(trace),
        exchanges.surroundings_of(trace),
        trace.flags,
    )


@memoised
def varying_outputs(graph: Graph, batched: Flags) -> Flags:
    """Return which outputs depend on the `batched` inputs, once the graph is simplified."""
    return outputs_depending_on(simplify(graph), batched)
