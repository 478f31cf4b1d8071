"""`explain`."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from textwrap import indent
from typing import Any

import torch
from torch import Tensor

from plait import backends
from plait.api.compiling import Compiled, CompiledModule
from plait.backends.events import duration
from plait.backends.timing import Part, measure
from plait.ir import Flags, Graph, Node, Op, Source
from plait.ir.sizes import hint, is_symbolic, resolved
from plait.ir.substitution import map_numbers
from plait.jit.entry import memory_order_program
from plait.jit.limits import obstacle_to_reuse
from plait.jit.monitor import Monitor
from plait.jit.reasons import UserCall
from plait.jit.shapes import ArgumentShapes
from plait.ops.base import Primitive, Runner
from plait.ops.contraction import Contract
from plait.ops.printing import holding_output
from plait.tracing.capture import Traced
from plait.tracing.core.modes import untraced
from plait.tracing.core.real_tensors import needs_real_tensors
from plait.tracing.core.scalar_index import require_traceable
from plait.tracing.core.subclasses import real_operands
from plait.tracing.core.trace import Traceable, tracing
from plait.tracing.core.tracer import Tracer
from plait.tracing.execute.executables import Executable
from plait.tracing.execute.program import Program
from plait.tracing.guards.conditions import NUMBERS
from plait.tracing.guards.rollback import rolled_back
from plait.tracing.guards.snapshot import WatchedCall
from plait.tracing.numbers.replay import NumberArgument, NumberReplay
from plait.transforms.analysis import outputs_with_gradient
from plait.transforms.batching import Loop
from plait.transforms.inputs_outputs import with_outputs


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Return a report of what `compile(fn)` does with these arguments, for a person to read.

    It starts with a summary: if `fn` is compiled already, how often it was traced and why, and
    which sizes and numbers are symbolic. Then come the parts, each with its measured time: the
    kernels, and what runs on ATen or in a loop and why. If the results require grad, the backward
    pass follows. The graph comes last.

    The Python in `fn` runs once. Its writes to tensors are not applied, and its changes to Python
    state and to the random generators are undone. So a training step takes no step.

    Example:
        >>> report = plait.explain(plait.vmap(lambda x: x.sin().sum()), torch.ones(1000, 3))
        >>> "Native kernel" in report
        True
    """
    fn = fn.compiled if isinstance(fn, CompiledModule) else fn
    compiled = fn if isinstance(fn, Compiled) else Compiled(fn, "auto", check=False)
    lines = [*_history(compiled.traces.monitor)]
    with rolled_back([compiled.fn, args, kwargs]), holding_output():
        prepared = compiled.prepare(args, kwargs)
        _, body, tensors, roots = prepared.for_cache()
        leaves = [*UserCall(compiled.fn, args, kwargs, prepared.opened.parts_of).named_leaves()]
        call = WatchedCall(roots, {})
        try:
            traced, found, shapes = compiled.traces.capture(_never_eager(body), tensors, call)
        except _Untraceable as error:
            return "\n".join([*lines, f"It runs as eager code, so there is no graph. {error}"])
        lines += _symbols(leaves, tensors, shapes, found.snapshot.numbers)
        if obstacle := obstacle_to_reuse(traced, found, call.codes):
            lines.append(
                f"This trace holds for one call only, and runs on ATen: {obstacle.problem}."
            )
        elif traced.has_guards:
            lines.append(
                "Python reads values from tensors, so a call with other values traces again."
            )
        _materialize_escaped(traced)
        with untraced():
            lines += _program(traced, "aten" if obstacle else compiled.backend)
    return "\n".join(lines)


class _Untraceable(Exception):
    """The function needs real tensors."""


def _never_eager(body: Traceable) -> Traceable:
    """Return a body that raises where `capture` would run it on real tensors, and write to them."""

    def traced_only(*tracers: Tensor) -> tuple[Sequence[Tensor], Any]:
        trace = tracing.trace
        assert trace is not None
        try:
            results = body(*tracers)
            require_traceable(trace)
        except Exception as error:
            if needs_real_tensors(error):
                raise _Untraceable(str(error).partition("\n")[0]) from None
            raise
        return results

    return traced_only


def _at(source: Source | None) -> str:
    return f"\n      {source}" if source else ""


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _history(monitor: Monitor) -> Iterator[str]:
    """Yield the report's lines on the calls so far."""
    tally = monitor.tally
    if not tally.calls:
        yield f"`{monitor.name}` has had no compiled call yet."
        return
    yield (
        f"`{monitor.name}` was traced {_counted(tally.traces.total(), 'time')} in "
        f"{_counted(tally.calls, 'call')}. Tracing took {duration(tally.trace_seconds)}, and "
        f"compiling {duration(tally.compile_seconds)}."
    )
    shown = None
    for subject, count in tally.traces.items():
        reason, source = tally.latest[subject]
        yield f"  {_counted(count, 'time')}, because {reason.text}{_at(source) * (source != shown)}"
        shown = source
    if tally.uncompiled:
        yield f"{_counted(tally.uncompiled, 'call')} ran uncompiled, since tracing did not pay."


def _symbols(
    leaves: list[tuple[str, Any]],
    tensors: Sequence[Tensor],
    shapes: ArgumentShapes | None,
    replay: NumberReplay | None,
) -> Iterator[str]:
    """Yield the report's lines on what can change without a new trace, given the named `leaves`."""
    names = [*{id(leaf): path for path, leaf in leaves if isinstance(leaf, Tensor)}.values()]
    given = [(path, leaf) for path, leaf in leaves if type(leaf) in NUMBERS]
    sizes, numbers = [], []
    for i, layout in shapes.layouts.items() if shapes else ():
        if not any(map(is_symbolic, shape := layout.type.shape)):
            continue
        if i < len(names):
            sizes.append(f"`{names[i]}` {list(map(resolved, shape))}")
        else:  # it carries an int
            numbers += [path for path, x in given if type(x) is int and x == len(tensors[i])]
    for source in replay.free_inputs if replay else ():
        numbers.append(
            given[source.position][0] if isinstance(source, NumberArgument) else source.name
        )
    yield f"Symbolic sizes: {', '.join(sizes) or 'none'}."
    yield f"Symbolic numbers: {', '.join(f'`{x}`' for x in dict.fromkeys(numbers)) or 'none'}."
    for source in dict.fromkeys(shapes.env.guards.values()) if shapes else ():
        if source is not None:
            yield f"  This line fixes or compares sizes:{_at(source)}"


def _materialize_escaped(traced: Traced) -> None:
    """Give values to the tracers that the function left in a cache, and apply no other effect."""
    if traced.escaped:
        kept = [
            i >= len(traced.graph.outputs) - len(traced.escaped)
            for i in range(len(traced.graph.outputs))
        ]
        program = Program(with_outputs(traced.graph, tuple(kept), False), traced.floats, None)
        replace(traced, written={}).apply_effects(program(*traced.operands))


def _program(traced: Traced, backend: backends.Choice) -> Iterator[str]:
    """Yield the report's lines on the parts of the call and its backward pass, then the graphs."""
    own = traced.output_flags([True] * (traced.num_results + len(traced.written)))
    program = Program(with_outputs(traced.graph, own), traced.floats, backend)
    operands = traced.operands
    if direct := memory_order_program(program, traced):
        program, operands = direct.program, direct.reordered(operands)
    executable, floats = program.bound()
    is_real = not any(isinstance(x, Tracer) or x.is_meta for x in operands)
    inputs = [*floats, *real_operands(operands)] if is_real else None
    yield from ("", "The call:")
    yield from _described(executable.graph, backend, inputs)[0]
    is_recorded = torch.is_grad_enabled() and traced.history.is_recorded
    wrt = tuple(is_recorded and x.requires_grad for x in traced.operands)
    yield from _training(executable, wrt, inputs)
    yield from ("", "The graph:", str(backends.optimize(executable.graph)))


def _training(executable: Executable, wrt: Flags, inputs: list[Tensor] | None) -> Iterator[str]:
    """Yield the report's lines on the residuals and the backward pass, if there can be one."""
    graph, backend, flags = executable.graph, executable.backend, executable.input_flags(wrt)
    of = executable.cotangents_expected(wrt) or outputs_with_gradient(graph, flags)
    if not any(of) or not isinstance(backend, str):
        return
    try:
        forward, backward = backends.training_graphs(graph, flags, of)
    except (NotImplementedError, RuntimeError) as error:  # the call itself needs no derivative
        yield from ("", f"A backward pass would fail: {error}")
        return
    saved = [map_numbers(y.type, hint) for y in forward.outputs[len(of) :]]
    size = sum(type.size * type.dtype.itemsize for type in saved)
    what = f"{size:,} bytes: {', '.join(map(str, saved))}" if saved else "nothing"
    yield from ("", f"Once there has been a backward pass, a call saves its inputs and {what}.")
    lines, results = _described(forward, backend, inputs)
    yield from lines if saved else ()
    given = None
    if inputs is not None and results is not None:
        cotangents = [torch.ones_like(y) for y, flag in zip(results, of) if flag]
        given = [*inputs, *results[len(of) :], *cotangents]
    yield from ("", "The backward pass:", *_described(backward, backend, given)[0])
    yield from ("", "The graph of the backward pass:", str(backends.optimize(backward)))


def _described(
    graph: Graph, backend: backends.Choice, inputs: Sequence[Tensor] | None
) -> tuple[list[str], Sequence[Tensor] | None]:
    """Return the report's lines on the parts of `graph`, and its results if it could be run."""
    if any(node.op.is_awaited and node.outputs for node in graph.nodes):
        inputs = None  # a collective would wait for the other ranks
    try:
        with torch.no_grad():
            parts, results = measure(graph, backend, inputs)
    except Exception as error:
        if inputs is None:
            raise
        problem = f"It could not be timed, since it raises: {str(error).partition(chr(10))[0]}"
        return [problem, *_described(graph, backend, None)[0]], None
    lines = [line for number, part in enumerate(parts, 1) for line in _part(number, part)]
    if results is not None and len(parts) > 1:
        total = sum(part.seconds or 0 for part in parts)
        lines.insert(
            0, f"Its {len(parts)} parts take {duration(total)}, when each is called alone."
        )
    return lines, results


def _part(number: int, part: Part) -> Iterator[str]:
    """Yield the report's lines on one part."""
    nodes, backend = part.graph.nodes, part.backend
    time = "" if part.seconds is None else f" It takes {duration(part.seconds)}."
    if part.native is None:
        name = backend if isinstance(backend, str) else "a compiler of your own"
        yield f"It runs on {name}.{time}"
        yield from _loops(nodes)
        return
    if hasattr(part.native, "batch"):
        lanes = f"with {part.native.batch} along the lanes"
        if grid := getattr(part.native.kernel_ir, "shape", None):
            lanes = f"in one pass over a grid of {' x '.join(map(str, grid))}"
        yield f"{number}. Native kernel: {_counted(len(nodes), 'op')}, {lanes}.{time}"
        yield from (f"      {x}" for x in dict.fromkeys(node.source for node in nodes) if x)
        return
    products = sum(isinstance(node.op, Contract) for node in nodes)
    yield f"{number}. ATen: {_counted(len(nodes), 'op')}, of which {products} are BLAS calls.{time}"
    for (name, reason, source), count in Counter(part.native.reasons).items():
        yield f"    {name}{f' ({count} times)' if count > 1 else ''}: {reason}{_at(source)}"
    yield from _loops(nodes)
    for node in nodes:
        for body in _bodies(node.op):
            yield f"    {node.op.name} runs this graph inside it:{_at(node.source)}"
            yield from (indent(line, " " * 8) for line in _described(body, backend, None)[0])


def _bodies(op: Op) -> list[Graph]:
    """Return the subgraphs that a loop or a branch has the back end compile."""
    bodies: list[Graph] = []

    def note(body: Graph) -> Runner:
        bodies.append(body)
        return lambda *inputs: inputs  # it never runs

    if isinstance(op, Primitive):
        op.bind(note)
    return bodies


def _loops(nodes: tuple[Node, ...]) -> Iterator[str]:
    """Yield a line for each node that loops over a batch, with the reason."""
    for op, _, _, source in nodes:
        if isinstance(op, Loop):
            is_fallback = op.chunk == 1 and len(op.body.nodes) == 1
            why = (
                f"{op.body.nodes[0].op.name} has no batching rule" if is_fallback else "chunk_size"
            )
            yield f"    A loop over {op.size} examples, {op.chunk} at a time: {why}{_at(source)}"
