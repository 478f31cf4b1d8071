"""The order of instructions within a loop body: few live values, reused loads, hidden latency.

Depth-first order keeps few values alive, but runs one long chain at a time and loads each operand
again. So it is only the fallback. First choice goes to an instruction whose operands were just
used, if it frees a register or one is to spare.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import islice

from plait.backends.native.scalarize.expr import Expr
from plait.backends.native.scalarize.opcodes import ADD, MUL, REDUCE_SUM, SCALE

_LATENCY = 8  # in instructions: two start in each cycle, and take four cycles
_CANDIDATES_PER_VALUE = 8


class _MachineInstruction:
    """A node, with the products and scalings that the processor does as part of it."""

    __slots__ = ("is_done", "nodes", "position", "ready_at", "sources", "waiting")

    def __init__(self, nodes: list[Expr], sources: list[Expr], position: int) -> None:
        self.nodes, self.sources, self.position = nodes, sources, position
        self.waiting = self.ready_at = 0
        self.is_done = False


def list_schedule(
    nodes: list[Expr],
    registers: int,
    uses: Mapping[Expr, int],
    operands: Callable[[Expr], Sequence[Expr]],
) -> list[Expr]:
    """`nodes`, given depth first, in a better order. `uses` counts users in the whole kernel."""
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
        """How bad a choice it is, its position, and how many more values it leaves alive."""
        grows, loads = int(instruction.nodes[-1] in users), 0.0
        for x in instruction.sources:
            loads += x not in recent
            if remaining[x] == 1:
                grows -= x in computed
                loads -= 0.3  # a loaded value's last use makes room for the next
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
    here = set(nodes)
    parts: dict[Expr, list[Expr]] = {}
    for x in nodes:
        if x.op is ADD or x.op is REDUCE_SUM:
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
