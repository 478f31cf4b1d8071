"""`explain`."""

from collections import Counter
from collections.abc import Callable, Iterator
from textwrap import indent
from typing import Any

import torch

from plait import backends
from plait.api.compiling import Compiled, CompiledModule
from plait.ir import Graph, Node, Op, Source
from plait.ops.base import Primitive, Runner
from plait.ops.contraction import Contract
from plait.tracing.capture import capture
from plait.tracing.executables import bind
from plait.tracing.modes import untraced
from plait.transforms.batching import Loop
from plait.transforms.finishing import with_outputs


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> str:
    """What `compile(fn)` does with these arguments, as text for a person to read.

    It shows the graph, which parts become kernels, what runs on ATen or in a loop and why, and,
    if `fn` is compiled already, why its latest calls were traced. The Python in `fn` runs once,
    but its writes to tensors are not made.
    """
    fn = fn.compiled if isinstance(fn, CompiledModule) else fn
    compiled = fn if isinstance(fn, Compiled) else Compiled(fn, "auto", check=False)
    _, body, tensors, _ = compiled.prepare(args, kwargs)
    with torch.random.fork_rng(devices=[]):
        traced = capture(body, tensors, is_reused=True)
    own = traced.output_flags([True] * (traced.results + len(traced.written)))
    program = with_outputs(traced.graph, own)
    if traced.survivors:  # tensors that the Python kept need their values
        traced.backend, traced.written = None, {}
        traced.results = sum(own)
        traced.run(traced.graph, skip=traced.results)
    graph = backends.for_values(bind(program, traced.numbers, compiled.backend)[0].graph)
    with untraced():
        lines = [str(graph), "", *_plan(graph, backends.resolve(graph, compiled.backend or "aten"))]
    if traced.is_single_use:
        lines += ["", "This trace holds for one call only, so each call runs its Python, on ATen."]
    elif traced.has_guards:
        lines += ["", "Python reads values from tensors, so a call with other values traces again."]
    if compiled.traces.history:
        lines += ["", "The latest traces were made because:"]
        lines += [f"  {reason}{_at(source)}" for reason, source in compiled.traces.history]
    return "\n".join(lines)


def _at(source: Source | None) -> str:
    return f"\n      {source}" if source else ""


def _plan(graph: Graph, backend: Any) -> Iterator[str]:
    if backend != "native":
        yield f"It runs on {backend if isinstance(backend, str) else 'a compiler of your own'}."
        yield from _loops(graph.nodes)
        return
    from plait.backends import native

    for number, part in enumerate(native.parts(graph), 1):
        nodes = part.graph.nodes
        if isinstance(part, native.Kernel):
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
    """The graphs that a loop or a branch hands to the back end."""
    bodies: list[Graph] = []

    def note(body: Graph) -> Runner:
        bodies.append(body)
        return lambda *inputs: inputs  # it never runs

    if isinstance(op, Primitive):
        op.bind(note)
    return bodies


def _loops(nodes: tuple[Node, ...]) -> Iterator[str]:
    for op, _, _, source in nodes:
        if isinstance(op, Loop):
            is_fallback = op.chunk == 1 and len(op.body.nodes) == 1
            why = (
                f"{op.body.nodes[0].op.name} has no batching rule" if is_fallback else "chunk_size"
            )
            yield f"    A loop over {op.size} examples, {op.chunk} at a time: {why}{_at(source)}"
