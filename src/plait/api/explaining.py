"""`explain`."""

from collections import Counter
from collections.abc import Callable, Iterator
from textwrap import indent
from typing import Any

import torch

from plait import backends
from plait.api.compiling import Compiled, CompiledModule
from plait.ir import Flags, Graph, Node, Op, Source
from plait.jit.entry import memory_order_program
from plait.ops.base import Primitive, Runner
from plait.ops.contraction import Contract
from plait.tracing.capture import capture
from plait.tracing.core.modes import untraced
from plait.tracing.execute.executables import Executable
from plait.tracing.execute.program import Program
from plait.transforms.analysis import outputs_with_gradient
from plait.transforms.batching import Loop
from plait.transforms.inputs_outputs import with_outputs


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """Return a report of what `compile(fn)` does with these arguments, for a person to read.

    It shows the graph, which parts become kernels, what runs on ATen or in a loop and why, and,
    if `fn` is compiled already, why its latest calls were traced. If the results require grad, it
    shows the forward and backward passes too. The Python in `fn` runs once, but its writes to
    tensors are not applied.

    Example:
        >>> report = plait.explain(plait.vmap(lambda x: x.sin().sum()), torch.ones(1000, 3))
        >>> "Native kernel" in report
        True
    """
    fn = fn.compiled if isinstance(fn, CompiledModule) else fn
    compiled = fn if isinstance(fn, Compiled) else Compiled(fn, "auto", check=False)
    _, body, tensors, _ = compiled.prepare(args, kwargs)
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with torch.random.fork_rng(list(gpus), device_type="cuda"):
        traced = capture(body, tensors, is_reused=True)
    own = traced.output_flags([True] * (traced.num_results + len(traced.written)))
    program = Program(with_outputs(traced.graph, own), traced.floats, compiled.backend)
    if direct := memory_order_program(program, traced):
        program = direct.program
    if traced.escaped:  # escaped tracers need values
        traced.backend, traced.written = None, {}
        traced.num_results = sum(own)
        traced.run(traced.graph, skip=traced.num_results)
    executable, _ = program.bound()
    wrt = tuple(torch.is_grad_enabled() and x.requires_grad for x in traced.operands)
    with untraced():
        lines = [*_described(executable.graph, compiled.backend), *_training(executable, wrt)]
    if traced.is_single_use:
        lines += ["", "This trace holds for one call only, so each call runs its Python, on ATen."]
    elif traced.has_guards:
        lines += ["", "Python reads values from tensors, so a call with other values traces again."]
    if latest := compiled.traces.monitor.tally.latest:
        lines += ["", "The latest traces were made because:"]
        lines += [f"  {reason.text}{_at(source)}" for reason, source in latest.values()]
    return "\n".join(lines)


def _at(source: Source | None) -> str:
    return f"\n      {source}" if source else ""


def _described(graph: Graph, backend: backends.Choice) -> list[str]:
    graph = backends.optimize(graph)
    return [str(graph), "", *_plan(graph, backends.resolve(graph, backend or "aten"))]


def _training(executable: Executable, wrt: Flags) -> Iterator[str]:
    """Yield the report's lines on the residuals and the backward pass, if there can be one."""
    graph, backend, inputs = executable.graph, executable.backend, executable.input_flags(wrt)
    of = executable.cotangents_expected(wrt) or outputs_with_gradient(graph, inputs)
    if not any(of) or not isinstance(backend, str):
        return
    try:
        forward, backward = backends.training_graphs(graph, inputs, of)
    except (NotImplementedError, RuntimeError) as error:  # the call itself needs no derivative
        yield from ("", f"A backward pass would fail: {error}")
        return
    saved = [y.type for y in forward.outputs[len(of) :]]
    size = sum(type.size * type.dtype.itemsize for type in saved)
    what = f"{size:,} bytes: {', '.join(map(str, saved))}" if saved else "nothing"
    yield from ("", f"Once there has been a backward pass, a call saves its inputs and {what}.")
    if saved:
        yield from _described(forward, backend)[2:]
    yield from ("", "The backward pass:", *_described(backward, backend))


def _plan(graph: Graph, backend: Any) -> Iterator[str]:
    """Yield the report's lines on how `backend` runs each part of `graph`."""
    if backend != "native":
        yield f"It runs on {backend if isinstance(backend, str) else 'a compiler of your own'}."
        yield from _loops(graph.nodes)
        return
    from plait.backends.native import backend as native
    from plait.backends.native.partition.plan import Kernel

    for number, part in enumerate(native.parts(graph), 1):
        nodes = part.graph.nodes
        if isinstance(part, Kernel):
            yield f"{number}. Native kernel: {len(nodes)} ops, with {part.batch} along the lanes."
            yield from (
                f"      {source}" for source in dict.fromkeys(n.source for n in nodes) if source
            )
            continue
        products = sum(isinstance(node.op, Contract) for node in nodes)
        yield f"{number}. ATen: {len(nodes)} ops, of which {products} are BLAS calls."
        for (name, reason, source), count in Counter(part.reasons).items():
            yield f"    {name}{f' ({count} times)' if count > 1 else ''}: {reason}{_at(source)}"
        yield from _loops(nodes)
        for node in nodes:
            for body in _bodies(node.op):
                yield f"    {node.op.name} runs this graph inside it:{_at(node.source)}"
                yield from (indent(line, " " * 8) for line in _plan(body, backend))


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
