"""The back end that calls one PyTorch kernel for each node, from a generated Python function."""

import functools
import re
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import torch

from plait import _torch
from plait.backends.aten_fusions import with_fused_activations
from plait.backends.batch_minor import with_batch_minor_layouts
from plait.backends.calls import call_code, has_symbols
from plait.backends.donation import are_unobserved, donations
from plait.backends.recordable import for_dispatch_modes
from plait.backends.selects import with_branchless_selects
from plait.ir import Graph, Node, Source, Value, located, prune
from plait.ir.sizes import SCOPE, resolved
from plait.ir.source import is_library_file
from plait.ir.substitution import env_of, map_numbers
from plait.ops.base import Backend, Runner
from plait.ops.layout import Broadcast, Copy
from plait.ops.pointwise import Pointwise
from plait.transforms.control.sampling_ahead import with_draws_ahead
from plait.transforms.rewrites.checks import without_implied_checks

# Constants of up to this many elements are folded.
_LARGEST_FOLDED_CONSTANT = 4096
# Matches the source line that `located` puts in a message.
_LOCATED = re.compile(r"\n  \S.*:\d+(: |$)", re.MULTILINE)


def build(graph: Graph, nested: Backend | None = None) -> Runner:
    """Return a function that runs a flat graph, and frees each value after its last use.

    If grad mode is on, autograd records the ATen calls. Subgraphs are compiled by `nested`, which
    is this back end by default. If the graph has symbolic sizes, the caller must have bound them.
    """
    graph = without_implied_checks(graph)
    unfolded = for_dispatch_modes(graph, lambda flat: _generate(flat, nested or build, None))
    faster = with_batch_minor_layouts(graph if nested else with_draws_ahead(graph))
    faster = with_branchless_selects(with_fused_activations(faster))
    return _generate(faster, nested or build, unfolded)


def _generate(graph: Graph, nested: Backend, unfolded: Callable[[], Runner] | None) -> Runner:
    """Generate and compile the Python function for `graph`.

    If `unfolded` is given, small constants are folded: computed here, and reused by every call. A
    dispatch mode, such as that of `make_fx` or of fake tensors, must see every tensor being
    created. So under one the function defers to `unfolded()`, which returns a version without
    folding. That version is of the graph as it was given, and reuses no buffer.
    """
    scope: dict[str, Any] = {"unfolded": unfolded, "in_dispatch_mode": _torch.dispatch_mode_count}
    scope |= SCOPE
    names = {x: f"x{i}" for i, x in enumerate(graph.inputs)}
    nodes: list[Node] = []
    env = env_of(graph)
    # A CUDA graph's capture would record the constants' kernels, and not run them.
    folds = unfolded is not None and not _torch.is_capturing()

    def name(thing: Any) -> str:
        scope[key := f"op{len(scope)}"] = thing
        return key

    for node in _with_implicit_broadcasts(graph):
        names.update({y: f"v{len(names) + i}" for i, y in enumerate(node.outputs)})
        if folds and _is_small_constant(node, names, scope):
            kernel = (map_numbers(node.op, resolved) if env else node.op).bind(nested)
            # A tensor made in inference mode could not be saved for a later backward.
            with torch.inference_mode(False):
                scope[names[node.outputs[0]]] = kernel(*[scope[names[x]] for x in node.inputs])
        else:
            nodes.append(node)

    last_use = {x: i for i, node in enumerate(nodes) for x in (*node.outputs, *node.inputs)}
    kept = {*graph.outputs, *(x for x in last_use if names[x] in scope)}
    lines = [f"def run({_listed(graph.inputs, names)}):"]
    if unfolded:
        lines.append(f" if in_dispatch_mode(): return unfolded()({_listed(graph.inputs, names)})")
    if env:
        lines.append(f" s = {name(env.bound)}.values")
    donated = donations(nodes, graph.outputs) if unfolded else {}
    if donated:
        lines.append(f" reuses = {name(are_unobserved)}({_listed(graph.inputs, names)})")
    lines.append(" try:")
    sources: dict[int, Source | None] = {}  # by line number in the generated code
    for i, node in enumerate(nodes):
        target = _listed(node.outputs, names)
        if _returns_a_sequence(node):
            target = f"[{target}]"
        operands = [names[x] for x in node.inputs]
        if node.outputs and (buffer := donated.get(node.outputs[0])):
            operands.append(f"out={names[buffer]} if reuses else None")
            call = f"{name(node.op.kernel)}({', '.join(operands)})"
        else:
            call = call_code(node.op, operands, nested, name, bool(env))
        lines.append(f"  {target} = {call}")
        sources[len(lines)] = node.source
        touched = dict.fromkeys((*node.inputs, *node.outputs))
        if dead := [x for x in touched if last_use[x] == i and x not in kept]:
            lines.append(f"  del {_listed(dead, names)}")
    lines.append(f"  return ({''.join(names[y] + ',' for y in graph.outputs)})")
    lines += [" except (RuntimeError, IndexError) as error:", "  locate(error)", "  raise"]
    scope["locate"] = functools.partial(_add_source_line, sources)
    exec(compile("\n".join(lines), "<plait aten>", "exec"), scope)
    return scope["run"]


def _add_source_line(sources: dict[int, Source | None], error: Exception) -> None:
    """Add the failing node's source line to the message of an error that a kernel raised.

    The traceback lacks that line, because the graph runs after the user's function has returned. An
    error from the user's own code, or one that already names a line, is left unchanged.
    """
    (_, line), *inner = traceback.walk_tb(error.__traceback__)
    in_library = all(is_library_file(frame.f_code.co_filename) for frame, _ in inner)
    match error.args, sources.get(line):
        case (str(message),), Source() as source if in_library and not _LOCATED.search(message):
            error.args = (located(message, source=source),)


def _listed(values: Sequence[Value], names: dict[Value, str]) -> str:
    return ", ".join(names[value] for value in values)


def _returns_a_sequence(node: Node) -> bool:
    if isinstance(node.op, Pointwise):  # its `infer` would reject implicitly broadcast operands
        return False
    return isinstance(node.op.infer(*[x.type for x in node.inputs]), list)


def _is_small_constant(node: Node, names: dict[Value, str], scope: dict[str, Any]) -> bool:
    """Return whether to fold `node`, given the constants that are in `scope` already."""
    if (
        node.op.has_effects
        or isinstance(node.op, Copy)
        or not all(names[x] in scope for x in node.inputs)
    ):
        return False
    if _returns_a_sequence(node) or not node.op.autograd_agrees or has_symbols(node.op):
        return False
    # The node may lie behind a guard, or in a branch that is never taken.
    is_on_device = node.outputs[0].type.device.type != "cpu"
    if is_on_device and node.inputs and node.op.may_raise(*node.input_types):
        return False
    size = resolved(node.outputs[0].type.size)
    return isinstance(node.op, Broadcast) or size <= _LARGEST_FOLDED_CONSTANT


def _with_implicit_broadcasts(graph: Graph) -> Sequence[Node]:
    """Return the nodes, without the broadcasts of leading axes that feed pointwise ops.

    ATen's kernels add those axes themselves, which saves a call and reaches their fast path for
    scalars. The nodes are then ill-typed, and fit only for `_generate`.
    """
    leading = {
        node.outputs[0]: node.inputs[0]
        for node in graph.nodes
        if isinstance(node.op, Broadcast)
        and node.op.dims == tuple(range(len(node.op.new_dims), len(node.op.shape)))
    }
    nodes = []
    for node in graph.nodes:
        if isinstance(node.op, Pointwise) and not all(x in leading for x in node.inputs):
            node = node._replace(inputs=tuple(leading.get(x, x) for x in node.inputs))
        nodes.append(node)
    return prune(Graph(graph.inputs, nodes, graph.outputs)).nodes
