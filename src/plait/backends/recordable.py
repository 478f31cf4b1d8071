"""Forms of ops that `make_fx` and `torch.export` can record, for all values and all sizes.

They record the ATen calls that a graph makes. An op whose Python branches on a value or a size, or
loops over one, would leave only the path that it took. Its form here has no such Python: control
flow becomes PyTorch's own `cond`, `while_loop` and `scan`, which ONNX has too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plait import _torch
from plait._torch import control_flow
from plait.backends.calls import AnySize, has_symbols
from plait.ir import Graph, Node, Type, located
from plait.ir.exported_sizes import ExportedEnv, active_env
from plait.ir.sizes import SMALLEST, code_of, hint, is_symbolic, resolved, symbols_in
from plait.ir.substitution import env_of, symbolic_numbers
from plait.ops.base import Backend, Runner
from plait.ops.checks import Require
from plait.ops.contraction import Contract
from plait.ops.indexing import ScatterAdd
from plait.ops.opaque import Aten
from plait.ops.pointwise import where
from plait.ops.sizes import BindSize
from plait.transforms.analysis import pick
from plait.transforms.batching import Loop, batch_graph
from plait.transforms.control.base import simplified_body
from plait.transforms.control.scan import Scan, own_copies
from plait.transforms.control.switch import Switch
from plait.transforms.control.while_loop import Replay, While
from plait.transforms.inputs_outputs import with_own_outputs

_Function = Callable[..., Sequence[Tensor]]


def for_dispatch_modes(graph: Graph, build: Callable[[Graph], Runner]) -> Callable[[], Runner]:
    """Return a function that gives the runner of a flat graph for the active dispatch modes."""

    @functools.cache
    def built(is_recorded: bool, is_exported: bool) -> Runner:
        def runner() -> Runner:
            with _torch.pristine_dispatcher():
                return build(_recordable(graph, is_exported) if is_recorded else graph)

        if not isinstance(env := env_of(graph), ExportedEnv):
            return runner()
        with env.building():
            run = runner()

        def with_pytorchs_symbols(*inputs: Tensor) -> Any:
            with env.recording():
                return run(*inputs)

        return with_pytorchs_symbols

    return lambda: built(_torch.are_values_hidden(), torch.compiler.is_exporting())


def _recordable(graph: Graph, is_exported: bool) -> Graph:
    """Return a flat graph with the same values, whose ATen calls depend on no value or size.

    If it `is_exported` it must also suit ONNX. If not, it is for a compiler that may know nothing
    but ATen, so a scan of a fixed length is unrolled.
    """

    def replaced(node: Node) -> Node:
        form = _form_of(node, is_exported)
        return node._replace(op=_Recorded(node.op, form)) if form else node

    return Graph(graph.inputs, map(replaced, _with_nonzero_sizes(graph.nodes)), graph.outputs)


def _with_nonzero_sizes(nodes: Sequence[Node]) -> list[Node]:
    """Merge each `BindSize` with the search for a mask's elements that follows it, if one does.

    The recorded program then has one `nonzero`, and Python reads no value from a tensor.
    """
    merged = list(nodes)
    for at, node in enumerate(nodes):
        if not (isinstance(node.op, BindSize) and node.op.env.is_exported):
            continue
        later = {y for other in nodes[at:] for y in other.outputs}
        for i, search in enumerate(nodes[at:], at):
            if _is_nonzero(search.op) and search.outputs[0].shape[0] == node.op.size:
                if search.inputs[0] not in later:
                    merged[at] = search._replace(op=_Recorded(search.op, _nonzero))
                    merged[i] = node
                break
    return merged


def _is_nonzero(op: Any) -> bool:
    return isinstance(op, Aten) and op.operator is torch.ops.aten.nonzero_static.default


def _form_of(node: Node, is_exported: bool) -> Callable[[Any, Backend], Any] | None:
    match node.op:
        case Switch():
            return _cond
        case While():
            return _while_loop
        case Scan(length=length) if length != 0 and (is_exported or is_symbolic(length)):
            return _scan
        case Replay():
            return _replay
        case Loop(size=size) if is_symbolic(size):
            return _chunked
        case Aten() if is_exported and _is_nonzero(node.op):
            return _nonzero
        case Contract() if has_symbols(node.input_types):
            return _einsum
        case BindSize(env=ExportedEnv()):
            return _bind_count
        case ScatterAdd() if is_exported or has_symbols((node.op, node.input_types)):
            return _scatter_add
    if is_exported and node.op is where and node.outputs[0].dtype == torch.bool:
        return _logical_select
    return None


@dataclass(frozen=True)
class _Recorded(AnySize):
    """`op`, run by the function that `form(op, backend)` returns."""

    op: Any
    form: Callable[[Any, Backend], Any]

    @property
    def has_effects(self) -> bool:
        return self.op.has_effects

    def infer(self, *inputs: Type) -> Any:
        return self.op.infer(*inputs)

    def bind(self, backend: Backend) -> Any:
        return self.form(self.op, backend)


def _einsum(op: Contract, backend: Backend) -> Callable[..., Tensor]:
    equation = op.attributes()["axes"]
    return functools.partial(op.multiply, functools.partial(torch.einsum, equation))


def _bind_count(op: Any, backend: Backend) -> Callable[..., tuple[()]]:
    def run(count: Tensor) -> tuple[()]:
        if op.index in op.env.unbound:
            op.env.bind_count(op.index, count.item())
        return ()

    return run


def _nonzero(op: Aten, backend: Backend) -> _Function:
    """Find the nonzero elements with `nonzero`, since ONNX has no `nonzero_static`."""
    settings: Any = op.settings
    count, fill = op.results[0].shape[0], settings.in_schema_order([None])[-1]
    env = env_of(count)

    def run(x: Tensor) -> list[Tensor]:
        found = x.nonzero()
        if isinstance(env, ExportedEnv) and (index := env.unbound_index(count)) is not None:
            env.bind_count(index, found.shape[0])
            return [found]
        size = hint(count)
        padded = torch.cat([found, found.new_full((size, x.ndim), fill)])
        return [padded.index_select(0, torch.arange(size, device=x.device))]

    return run


def _logical_select(op: Any, backend: Backend) -> Callable[..., Tensor]:
    """Select between booleans, for which ONNX Runtime has no `Where`."""
    return lambda mask, a, b: (mask & a) | (~mask & b)


def _scatter_add(op: ScatterAdd, backend: Backend) -> Callable[..., Tensor]:
    """Add up rows with `scatter_add`.

    `index_put` would become `ScatterND`, in which ONNX Runtime's threads race on a repeated index.
    """

    def run(picked: Tensor, *indices: Tensor) -> Tensor:
        shape, rank = [*map(hint, op.shape)], op.batch_rank
        batch, indexed = shape[:rank], shape[rank : rank + len(indices)]
        rest, picks = shape[rank + len(indices) :], indices[0].shape[rank:]
        position: Any = None
        for index, length in zip(indices, indexed):
            is_inside = (index >= -length) & (index < length)
            Require("index is out of bounds", waits=False).run(is_inside)
            index = index.where(index >= 0, index + length)
            position = index if position is None else position * length + index
        leading = (*batch, math.prod(picks))
        rows = picked.reshape(*leading, *rest)
        position = position.reshape(*leading, *[1] * len(rest)).expand_as(rows)
        table = picked.new_zeros(*batch, math.prod(indexed), *rest)
        return table.scatter_add(rank, position, rows).reshape(shape)

    return run


def _closed(op: Any, body: _Function) -> tuple[_Function, list[Any]]:
    """Return `body` with the sizes that `op` uses as its last arguments, and those sizes.

    The body of one of PyTorch's operators is a graph of its own, which cannot close over them.
    """
    if (env := env_of(op)) is None:
        return body, []
    outer = env.bound.values
    used = {i for number in symbolic_numbers(op) for i in symbols_in(code_of(resolved(number)))}
    passed = [i for i in sorted(used) if isinstance(outer[i], torch.SymInt)]

    def run(*inputs: Any) -> Sequence[Tensor]:
        count, before = len(inputs) - len(passed), env.bound.values
        inner = dict(zip(passed, inputs[count:]))
        env.bound.values = [inner.get(i, n) for i, n in enumerate(outer)]
        try:
            return body(*inputs[:count])
        finally:
            env.bound.values = before

    return run, [outer[i] for i in passed]


def _cond(op: Switch, backend: Backend) -> _Function:
    branches = [backend(with_own_outputs(simplified_body(branch))) for branch in op.branches]

    def choose(first: int, index: Tensor, *operands: Tensor) -> Sequence[Tensor]:
        """Run the branch at `index`, given that it is none before `first`."""
        if first == len(branches) - 1:
            return own_copies(branches[first](*operands))
        this, sizes = _closed(op, lambda _, *xs: own_copies(branches[first](*xs)))
        later, _ = _closed(op, lambda *xs: choose(first + 1, *xs))
        is_later = index if index.dtype == torch.bool else index > first
        return control_flow.record_cond(is_later, later, this, (index, *operands, *sizes))

    return lambda *inputs: choose(0, *inputs)


def _while_loop(op: While, backend: Backend) -> _Function:
    prepare, step = map(backend, op.hoist_invariants())

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        carries, _, constants = op.grouped(inputs)
        body, sizes = _closed(op, lambda *xs: own_copies(step(*xs)))
        first, rest = own_copies(carries), (*prepare(*constants), *sizes)
        return control_flow.record_while_loop(lambda goes_on, *_: goes_on.any(), body, first, rest)

    return run


def _scan(op: Scan, backend: Backend) -> _Function:
    prepare, step = map(backend, op.hoist_invariants())

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        carries, slices, constants = op.grouped(inputs)
        count = op.carries
        # PyTorch's operator takes its length from a slice, and runs only forwards.
        stacks = [x.flip(0) if op.reverse else x for x in slices] or [torch.arange(hint(op.length))]
        body, sizes = _closed(
            op, lambda *xs: own_copies(step(*xs[: count + op.slices], *xs[count + len(stacks) :]))
        )
        rest = (*prepare(*constants), *sizes)
        results = control_flow.record_scan(body, own_copies(carries), stacks, rest)
        return [*results[:count], *[y.flip(0) if op.reverse else y for y in results[count:]]]

    return run


def _replay(op: Replay, backend: Backend) -> _Function:
    """Run the loop again as a scan, whose length is a size that the data decides."""

    def run(steps: Tensor, *inputs: Tensor) -> Sequence[Tensor]:
        if (env := active_env()) is None:
            problem = "make_fx needs symbolic sizes to record reverse mode through a while_loop."
            raise NotImplementedError(located(problem, "Pass tracing_mode='symbolic'."))
        index, length = len(env.symbols), env.new_count()
        with env.building(), _torch.pristine_dispatcher():
            scan = backend(op.as_scan(length))
        with env.recording():
            env.bind_count(index, steps.max().clamp(min=SMALLEST).item(), SMALLEST)
            return scan(steps, *inputs)

    return run


def _chunked(op: Loop, backend: Backend) -> _Function:
    """Scan over the chunks. The last one is filled up with copies of the last example."""
    step = backend(batch_graph(op.body, op.batched, op.chunk) if op.chunk != 1 else op.body)
    sum_types = pick(op.body.output_types, op.summed)
    is_stacked = [not flag for flag in op.summed]

    def on_chunk(*arguments: Tensor) -> list[Tensor]:
        sums, (start, *inputs) = arguments[: len(sum_types)], arguments[len(sum_types) :]
        rows, last = start + torch.arange(hint(op.chunk)), hint(op.size) - 1
        parts = [
            x.index_select(0, rows.clamp(max=last).to(x.device)) if is_batched else x
            for x, is_batched in zip(inputs, op.batched)
        ]
        results: Sequence[Tensor]
        if op.chunk != 1:
            results = step(*parts)
        else:
            results = [
                y[None] for y in step(*[x[0] if b else x for x, b in zip(parts, op.batched)])
            ]
        masked = [
            y.where((rows <= last).to(y.device).view(-1, *[1] * (y.ndim - 1)), 0)
            for y in pick(results, op.summed)
        ]
        return own_copies(
            [*[a + b.sum(0) for a, b in zip(sums, masked)], *pick(results, is_stacked)]
        )

    def run(*inputs: Tensor) -> list[Tensor]:
        size, chunk, (body, sizes) = hint(op.size), hint(op.chunk), _closed(op, on_chunk)
        zeros = [
            torch.zeros([*map(hint, t.shape)], dtype=t.dtype, device=t.device) for t in sum_types
        ]
        # A spare chunk keeps PyTorch from guarding that there is more than one.
        starts = chunk * torch.arange((size - 1) // chunk + 2)
        found = control_flow.record_scan(body, zeros, [starts], (*inputs, *sizes))
        sums, stacks, rows = iter(found), iter(found[len(zeros) :]), torch.arange(size)
        return [
            next(sums) if is_summed else next(stacks)[rows // chunk, rows % chunk]
            for is_summed in op.summed
        ]

    return run
