"""Making a scan's random numbers for many steps at once, for the ATen back end.

A sample takes about 30 pointwise ops. In a kernel they are cheap, but on ATen each is a call, and
those would take most of a small step's time.
"""

from collections.abc import Sequence
from dataclasses import replace

from plait.ir import Builder, Graph, Op, Value, inline, prune, rebuilt
from plait.ir.substitution import env_of
from plait.ops.constants import Nullary
from plait.ops.layout import Broadcast, reshape
from plait.ops.pointwise import Elementwise
from plait.ops.random import RandomBits
from plait.ops.slicing import concat, narrow
from plait.transforms.batching import batch_graph
from plait.transforms.control.scan import Scan
from plait.transforms.simplify import build_flat

_BLOCK_ELEMENTS = 2**15  # in the samples of a block of steps, whose temporaries then stay cached


def with_draws_ahead(graph: Graph) -> Graph:
    """Return `graph` with each scan that draws few numbers a step cut into blocks of steps."""
    has_draws = any(_block_length(node.op) > 1 for node in graph.nodes)
    return rebuilt(graph, _Blocking()) if has_draws else graph


class _Blocking(Builder):
    def emit(self, op: Op, inputs: tuple[Value, ...]) -> tuple[Value, ...]:
        if isinstance(op, Scan) and (length := _block_length(op)) > 1:
            return tuple(_in_blocks(op, inputs, length))
        return super().emit(op, inputs)


def _block_length(op: Op) -> int:
    """Return for how many steps `op` should draw at once, or 0 if it is no scan that draws."""
    if not isinstance(op, Scan) or not (samples := _samples(op)) or env_of([op, op.body]):
        return 0
    return min(op.length, _BLOCK_ELEMENTS // max(1, *[x.type.size for x in samples]))


def _samples(loop: Scan) -> list[Value]:
    """Return the body's pointwise functions of random bits that need no carry."""
    known, samples = set(loop.body.inputs[loop.carries :]), dict[Value, None]()
    for op, inputs, outputs, _ in loop.body.nodes:
        is_random = isinstance(op, RandomBits) or any(x in samples for x in inputs)
        kinds = Elementwise if is_random else Elementwise | Broadcast | Nullary
        is_safe = isinstance(op, kinds) and not op.may_raise(*[x.type for x in inputs])
        if is_safe and not op.has_effects and known.issuperset(inputs):
            known.update(outputs)
            samples.update(dict.fromkeys(outputs if is_random else ()))
    return list(samples) if loop.slices else []


def _in_blocks(loop: Scan, inputs: Sequence[Value], length: int) -> list[Value]:
    """Emit `loop` as a scan over blocks of `length` steps, and one block of the steps left over."""
    body, count, samples = loop.body, loop.carries, _samples(loop)
    nodes = [node for node in body.nodes if not any(y in samples for y in node.outputs)]
    read = {x for node in nodes for x in node.inputs}.union(body.outputs)
    samples, end = [x for x in samples if x in read], count + loop.slices
    draw = prune(Graph(body.inputs[count:], body.nodes, samples), effects=False)
    step = prune(Graph([*body.inputs[:end], *samples, *body.inputs[end:]], nodes, body.outputs))

    def block(*values: Value) -> Sequence[Value]:
        carries, slices, constants = loop.grouped(values)
        steps, flags = slices[0].shape[0], (True,) * len(slices) + (False,) * len(constants)
        drawn = inline(batch_graph(draw, flags, steps), [*slices, *constants])
        inner = replace(loop, body=step, slices=loop.slices + len(drawn), length=steps)
        return inner.emit(*carries, *slices, *drawn, *constants)

    carries, slices, constants = loop.grouped(inputs)
    blocks, left = divmod(loop.length, length)
    start = left if loop.reverse else 0
    split = [
        reshape(narrow(x, 0, start, blocks * length), (blocks, length, *x.shape[1:]))
        for x in slices
    ]
    rows = [x.type.with_shape(x.shape[1:]) for x in split]
    types = [*[x.type for x in carries], *rows, *[x.type for x in constants]]
    outer = replace(loop, body=build_flat(block, types), length=blocks)
    found: Sequence[Value] = outer.emit(*carries, *split, *constants)
    stacks = [reshape(y, (blocks * length, *y.shape[2:])) for y in found[count:]]
    if left:
        rest = [narrow(x, 0, 0 if loop.reverse else blocks * length, left) for x in slices]
        found = block(*found[:count], *rest, *constants)
        stacks = [
            concat(pair[:: -1 if loop.reverse else 1], 0) for pair in zip(stacks, found[count:])
        ]
    return [*found[:count], *stacks]
