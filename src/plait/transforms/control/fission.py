"""Loop fission: splitting a loop into parts that run one after another.

Each function returns a graph with the loop's values, which is for a back end and must not be
differentiated.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

from plait.ir import Graph, Type, Value, inline, prune
from plait.ops.layout import reshape
from plait.ops.slicing import concat, narrow
from plait.transforms.analysis import dependents, is_free, partial_eval, pick, unpick
from plait.transforms.batching import batch_graph
from plait.transforms.control.base import inputs_read, with_inputs
from plait.transforms.control.scan import Recurrence, Scan
from plait.transforms.control.switch import without_small_branches
from plait.transforms.simplify import build_flat


def operand_types(loop: Recurrence) -> list[Type]:
    """Return the types of a loop's operands, in which the slices are stacked."""
    carries, slices, constants = loop.grouped(loop.body.input_types)
    length = loop.length if isinstance(loop, Scan) else 0
    return [*carries, *[x.with_shape((length, *x.shape)) for x in slices], *constants]


def with_invariants_first(loop: Recurrence) -> Graph:
    """Compute what is the same in each step before the loop, and make small branches selects.

    The invariants are computed even if the loop has no steps.
    """
    once, step = loop.hoist_invariants()
    changing, rest = loop.carries + loop.slices, replace(loop, body=without_small_branches(step))
    return build_flat(
        lambda *xs: rest.emit(*xs[:changing], *inline(once, xs[changing:])), operand_types(loop)
    )


def with_prologue(scan: Scan, late_inputs: Sequence[bool], late_outputs: Sequence[bool]) -> Graph:
    """Return two scans, of which the first computes all that needs none of the `late_inputs`.

    The second gives the `late_outputs`. No other output may depend on a late input, and a carry
    must be flagged alike in both.
    """
    early_inputs, early_outputs = ([not x for x in flags] for flags in (late_inputs, late_outputs))
    first, second = partial_eval(scan.body, late_inputs, late_outputs)
    carries, slices, _ = map(sum, scan.grouped(late_inputs))
    own, known = sum(early_outputs), scan.carries - carries
    # A residual is a slice of the second scan, unless it is one of the constants.
    given = dict(zip(first.inputs[known:], range(known, len(first.inputs))))
    constants = set(scan.grouped(scan.body.inputs)[2])
    residuals = first.outputs[own:]
    stacked = [x for x in residuals if x not in given]
    prologue = replace(
        scan,
        body=Graph(first.inputs, first.nodes, [*first.outputs[:own], *stacked]),
        carries=known,
        slices=scan.slices - slices,
    )
    sliced = [x for x in residuals if x not in constants]
    late = pick(scan.body.inputs, late_inputs)
    inputs = [*late[: carries + slices], *sliced, *late[carries + slices :]]
    inputs += [x for x in residuals if x in constants]
    body = Graph(inputs, second.nodes, second.outputs)
    main = replace(scan, body=body, carries=carries, slices=slices + len(sliced))

    def in_turn(*operands: Value) -> list[Value]:
        early: Sequence[Value] = pick(operands, early_inputs)
        if known or first.has_effects or not prologue.slices:
            early = prologue.emit(*early)
        else:  # its steps are independent
            flags = tuple(x not in constants for x in first.inputs)
            early = inline(batch_graph(prologue.body, flags, scan.length), early)
        values = dict(zip(scan.body.inputs, operands)) | dict(zip(stacked, early[own:]))
        found = unpick(main.emit(*[values[x] for x in inputs]), late_outputs)
        return [a or b for a, b in zip(found, unpick(early[:own], early_outputs))]  # type: ignore[misc]

    return build_flat(in_turn, operand_types(scan))


def with_epilogue(scan: Scan, moved: Collection[Value]) -> Graph:
    """Compute the `moved` values of the body after the loop, for all the steps at once.

    They must include all that depends on them, and no carry, and their nodes must have no effects.
    """
    body, count = scan.body, scan.carries
    constants = scan.grouped(body.inputs)[2]
    changing = dependents(body, [x not in constants for x in body.inputs])
    is_moved = [y in moved for y in body.outputs]
    nodes = [
        node
        for node in body.nodes
        if is_free(node) or any(y in moved or y not in changing for y in node.outputs)
    ]
    defined = {y for node in nodes for y in node.outputs}.union(body.inputs[count:])
    stacked = [*{x: None for node in nodes for x in node.inputs if x not in defined}]
    after = Graph([*stacked, *body.inputs[count:]], nodes, pick(body.outputs, is_moved))
    after = prune(after, effects=False)
    read = inputs_read(after)
    stacked, after = pick(stacked, read), with_inputs(after, read)
    kept = [y for y in body.outputs if y not in moved]
    loop = replace(scan, body=prune(body, [*kept, *stacked]))
    steps = batch_graph(after, tuple(x not in constants for x in after.inputs), scan.length)

    def in_turn(*operands: Value) -> list[Value]:
        found = loop.emit(*operands)
        values = dict(zip(body.inputs, operands)) | dict(zip(stacked, found[len(kept) :]))
        late, early = iter(inline(steps, [values[x] for x in after.inputs])), iter(found)
        return [next(late if flag else early) for flag in is_moved]

    return build_flat(in_turn, operand_types(scan))


def strip_mined(scan: Scan, steps: int) -> Graph:
    """Return a scan over scans of about this many `steps`, and one for the steps that are left."""
    steps = next((n for n in range(steps, steps // 2, -1) if scan.length % n == 0), steps)
    pieces, left = divmod(scan.length, steps)
    inner, count = replace(scan, length=steps, is_segment=True), scan.carries
    outer = replace(inner, body=build_flat(inner.emit, operand_types(inner)), length=pieces)
    # The steps that are left run last, so a reversed scan has them in front.
    start, rest = (left, 0) if scan.reverse else (0, pieces * steps)

    def in_pieces(*operands: Value) -> list[Value]:
        carries, slices, constants = scan.grouped(operands)
        whole = [narrow(x, 0, start, pieces * steps) for x in slices]
        split = [reshape(x, (pieces, steps, *x.shape[1:])) for x in whole]
        found = outer.emit(*carries, *split, *constants)
        stacks = [reshape(y, (pieces * steps, *y.shape[2:])) for y in found[count:]]
        if left:
            rows = [narrow(x, 0, rest, left) for x in slices]
            found = replace(inner, length=left).emit(*found[:count], *rows, *constants)
            pairs = zip(found[count:], stacks) if scan.reverse else zip(stacks, found[count:])
            stacks = [concat(pair, 0) for pair in pairs]
        return [*found[:count], *stacks]

    return build_flat(in_pieces, operand_types(scan))
