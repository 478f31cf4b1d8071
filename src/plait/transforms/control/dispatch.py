"""Running each branch of a batched `switch` on only the examples that take it.

That costs a gather and a scatter, and keeps the branches out of the surrounding kernel. It pays
where running every branch on every example would waste much more arithmetic than that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from plait import _torch
from plait.ir import Flags, Graph
from plait.ir.sizes import SMALLEST, ShapeEnv, estimate, hint
from plait.ir.substitution import env_of, substitute
from plait.ops.base import Backend, Runner
from plait.transforms.analysis import dependents, pick
from plait.transforms.batching import batch_graph
from plait.transforms.control.base import simplified_body
from plait.transforms.inputs_outputs import with_own_outputs

_LEAST_SAVING = 10_000_000  # in floating-point operations, for the whole batch
_FLOPS_PER_ELEMENT = 16  # that take as long as gathering or scattering it
_MOST_VARIANTS = 8


def pays_to_dispatch(branches: Sequence[Graph], batched: Flags, size: int) -> bool:
    """Return whether to `dispatch` these branches, for so many examples."""
    first = branches[0]
    types = [*pick(first.input_types, batched), *first.output_types]
    if any(type.device.type != "cpu" for type in types):
        return False  # counting the examples would wait for the device
    if (env := env_of(tuple(branches))) is not None and (env.from_data or env.is_exported):
        return False  # a branch's own copies of those symbols would not be bound
    flops = [_flops_per_example(branch, batched) for branch in branches]
    copied = sum(estimate(type.size) for type in types)
    saving = sum(flops) - max(flops) - _FLOPS_PER_ELEMENT * copied
    return saving * estimate(size) > _LEAST_SAVING


def _flops_per_example(graph: Graph, batched: Flags) -> int:
    varying = dependents(graph, batched)
    nodes = [node for node in graph.nodes if not varying.isdisjoint(node.inputs)]
    return sum(estimate(node.op.flops(*node.input_types) or 0) for node in nodes)


def dispatch(
    branches: Sequence[Graph], batched: Flags, backend: Backend, masked: Callable[[], Runner]
) -> Callable[..., Sequence[Tensor]]:
    """Return a function of a batched index and the operands, of which some are `batched`.

    `masked` builds one that reads no value, for when `make_fx` records the call.
    """
    runners = [_BranchRunner(simplified_body(branch), batched, backend) for branch in branches]

    @functools.cache
    def on_all_examples() -> Runner:
        with _torch.pristine_dispatcher():
            return masked()

    def run(index: Tensor, *operands: Tensor) -> Sequence[Tensor]:
        if _torch.are_values_hidden() or len(index) < SMALLEST:
            return on_all_examples()(index, *operands)
        results: list[Tensor] = []
        for position, runner in enumerate(runners):
            rows = (index == position).nonzero().view(-1)
            if len(rows) == len(index):
                return runner(len(rows), operands)
            if not len(rows):
                continue
            rows = rows.repeat(SMALLEST) if len(rows) < SMALLEST else rows
            own = [x.index_select(0, rows) if flag else x for x, flag in zip(operands, batched)]
            parts = runner(len(rows), own)
            results = results or [y.new_empty((len(index), *y.shape[1:])) for y in parts]
            for result, part in zip(results, parts):
                result.index_copy_(0, rows, part)
        return results

    return run


class _BranchRunner:
    """One branch for any number of examples, which is built when an example first takes it.

    That number is a symbol. It gets a `ShapeEnv` of its own, with copies of the graph's symbols.
    """

    def __init__(self, graph: Graph, batched: Flags, backend: Backend) -> None:
        self.graph, self.batched, self.backend = graph, batched, backend
        self.outer = env_of(graph)
        self.variants: list[tuple[ShapeEnv, Runner]] = []

    def __call__(self, count: int, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        given = [hint(n) for n in self.outer.symbols] if self.outer else []
        values = [*given, count]
        for env, runner in self.variants:
            if len(env.symbols) == len(values) and env.holds(values):
                env.bound.values = values
                return runner(*operands)
        env = ShapeEnv()
        sizes: list[Any] = [env.symbol(value) for value in values]
        graph = batch_graph(substitute(self.graph, sizes), self.batched, sizes[-1])
        with _torch.pristine_dispatcher():
            runner = self.backend(with_own_outputs(simplified_body(graph)))
        self.variants = [(env, runner), *self.variants][:_MOST_VARIANTS]
        return runner(*operands)
