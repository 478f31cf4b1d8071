"""List scheduling of a loop body, for low register pressure, reused loads and hidden latency.

Depth-first order keeps few values live, but runs one dependency chain at a time, and loads an
operand again for each chain that uses it. So it is only the fallback. At each step the candidates
are the next instruction in depth-first order, and the ready users of values that are probably still
in registers. While registers are to spare, the scheduler prefers a candidate whose operands have
had time to finish and need no load. Otherwise it takes the one that adds the fewest live values.

For the two chains `a1, a2, a3` and `b1, b2, b3` that start from the same loaded value, it gives
`a1, b1, a2, b2, a3, b3`. LLVM's own scheduler is turned off, so this is the order that runs.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import ADD, MUL, REDUCE_SUM, SCALE, UNFUSED

_LATENCY = 8  # in instructions: two start in each cycle, and take four cycles
_CANDIDATES_PER_VALUE = 8  # bounds the search where a value has many users


class _MachineInstruction:
    """An expression, with any product and negation that fuse into it as one FMA."""

    __slots__ = ("is_done", "nodes", "position", "ready_at", "sources", "waiting")

    def __init__(self, nodes: list[Expr], sources: list[Expr], position: int) -> None:
        self.nodes, self.sources, self.position = nodes, sources, position
        self.waiting = 0  # how many of its sources are yet to be computed
        self.ready_at = 0  # the clock at which the latest of them will have finished
        self.is_done = False


def list_schedule(
    nodes: list[Expr],
    registers: int,
    uses: Mapping[Expr, int],
    operands: Callable[[Expr], Sequence[Expr]],
) -> list[Expr]:
    """Return `nodes`, which are given in depth-first order, in a better order.

    `uses` counts each expression's users in the whole kernel, and `operands` gives its arguments.
    """
    instructions = _machine_instructions(nodes, uses, operands)
    computed = {instruction.nodes[-1] for instruction in instructions}
    users: dict[Expr, list[_MachineInstruction]] = {}
    for instruction in instructions:
        for x in instruction.sources:
            users.setdefault(x, []).append(instruction)
            instruction.waiting += x in computed
    remaining = {x: len(found) for x, found in users.items()}
    ready = {x: {i: None for i in found if not i.waiting} for x, found in users.items()}
    recent: dict[Expr, None] = {}  # the values that registers may still hold, oldest first
    live = clock = fallback = 0
    order: list[Expr] = []

    def priority(instruction: _MachineInstruction) -> tuple[float, int, int]:
        """Return a penalty, the position to break ties, and the change in live values."""
        grows, loads = int(instruction.nodes[-1] in users), 0.0
        for x in instruction.sources:
            loads += x not in recent
            if remaining[x] == 1:
                grows -= x in computed
                loads -= 0.3  # the last use of a loaded value frees its register
        if live + grows > registers - 3:
            penalty = 100.0 * grows + 50 * (grows > 0 and instruction.position != fallback)
        else:
            penalty = 2 * (instruction.ready_at > clock) + 0.6 * loads + grows
        return penalty, instruction.position, grows

    for clock in range(len(instructions)):
        while instructions[fallback].is_done:
            fallback += 1
        candidates = {instructions[fallback]}
        for x in recent:
            candidates.update(islice(ready[x], _CANDIDATES_PER_VALUE))
        _, position, grows = min(map(priority, candidates))
        chosen, live = instructions[position], live + grows
        chosen.is_done = True
        order += chosen.nodes
        result = chosen.nodes[-1]
        for x in chosen.sources:
            remaining[x] -= 1
            del ready[x][chosen]
            recent.pop(x, None)
            if remaining[x]:
                recent[x] = None
        if result in users:
            recent[result] = None
        while len(recent) > registers:
            del recent[next(iter(recent))]
        for user in users.get(result, ()):
            user.waiting -= 1
            user.ready_at = clock + _LATENCY
            if not user.waiting:
                for x in user.sources:
                    ready[x][user] = None
    return order


def _machine_instructions(
    nodes: list[Expr], uses: Mapping[Expr, int], operands: Callable[[Expr], Sequence[Expr]]
) -> list[_MachineInstruction]:
    """Group `nodes` into instructions. An addition absorbs one product with no other user."""
    here = set(nodes)
    parts: dict[Expr, list[Expr]] = {}
    for x in nodes:
        if (x.op is ADD and x.data is not UNFUSED) or x.op is REDUCE_SUM:
            for arg in sorted(operands(x), key=lambda arg: -arg.id):
                part = [arg]
                if arg.op is SCALE and arg.data == -1 and uses[arg] == 1:
                    part.insert(0, arg.args[0])
                if part[0].op in (MUL, SCALE) and uses[part[0]] == 1 and here.issuperset(part):
                    parts[x] = part
                    break
    absorbed = {x for part in parts.values() for x in part}
    instructions: list[_MachineInstruction] = []
    for x in nodes:
        if x not in absorbed:
            own = [*parts.get(x, ()), x]
            sources = {arg: None for node in own for arg in operands(node) if arg not in own}
            instructions.append(_MachineInstruction(own, list(sources), len(instructions)))
    return instructions
