"""Calling a sequence of kernels on tensors, from a generated Python function."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor

from plait import _torch
from plait._torch import kernels as private
from plait._torch.profiler import profiler_event
from plait.backends.native.cpu import memory
from plait.backends.native.cpu.sequences import KernelSequence
from plait.backends.native.cpu.threads import available_threads
from plait.backends.native.launching import LayoutCheck, event_name, on_aten
from plait.backends.native.partition.plan import Kernel
from plait.backends.native.target import Target
from plait.ir import Value
from plait.ir.sizes import SCOPE
from plait.ops.base import Runner


def launcher(
    kernels: Sequence[Kernel], inputs: Sequence[Value], outputs: Sequence[Value], target: Target
) -> Runner:
    """Return a function from the tensors for `inputs` to new contiguous ones for `outputs`.

    It runs the kernels in one native call. Values that only pass between them never become tensors.
    """
    sequence = KernelSequence(kernels, inputs, outputs, target)
    layout = LayoutCheck([x.type for x in inputs])
    in_turn = partial(_in_turn, kernels, inputs, outputs)
    scope: dict[str, Any] = {
        **SCOPE,
        "bound": sequence.env and sequence.env.bound,
        "layout": layout,
        "prepared": sequence.prepared,
        "run": sequence.team.run,
        "pack": struct.Struct(f"{1 + len(inputs) + len(outputs)}Q").pack,
        "scratch": memory.scratch,
        "available_threads": available_threads,
        "profiler": private.profiler_state,
        # ATen runs for tensors that are not plain memory, and after a bailout, to raise its error.
        "fallback": cache(lambda: in_turn(on_aten)),
        "profiled": cache(lambda: in_turn(partial(_as_event, target=target))),
    }
    xs, ys = (
        [f"{letter}{i}" for i in range(len(values))]
        for letter, values in zip("xy", (inputs, outputs))
    )
    given, results = ("".join(name + ", " for name in names) for names in (xs, ys))
    lines = [
        *["s = bound.values"] * bool(sequence.env),
        f"if not ({' and '.join([f'layout.matches({given})', *layout.size_tests(xs)])}):",
        f" if (plain := layout.in_plain_memory(({given}))) is None: return fallback()({given})",
        f" [{given}] = plain",
        *[f"{y} = {memory.allocation_code(value.type, scope)}" for y, value in zip(ys, outputs)],
        f"addresses = ({''.join(name + '.data_ptr(), ' for name in xs + ys)})",
        f"call = prepared(available_threads(), {', '.join(f's[{i}]' for i in sequence.symbols)})",
        f"if call is None or 0 in addresses: return fallback()({given})",
        "head, threads, size = call",
        "memory, holder = scratch(size)",
        "bailout = run(head + pack(memory, *addresses), threads)",
        f"return fallback()({given}) if bailout else ({results})",
    ]
    is_profiled = f"if profiler.{private.IS_PROFILING} and watched: return profiled()({given})"
    code = "\n ".join([f"def launch({given}watched=True):", is_profiled, *lines])
    exec(compile(code, "<plait kernel>", "exec"), scope)
    return scope["launch"]


def _in_turn(
    kernels: Sequence[Kernel],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    build: Callable[[Kernel], Runner],
) -> Runner:
    """Return a function that calls `build(kernel)` for one kernel after another."""
    with _torch.pristine_dispatcher():
        runners = list(map(build, kernels))

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        known = dict(zip(inputs, tensors))
        for kernel, runner in zip(kernels, runners):
            operands = [known[x] for x in dict.fromkeys(kernel.graph.inputs)]
            known.update(zip(kernel.graph.outputs, runner(*operands)))
        return tuple(known[y] for y in outputs)

    return run


def _as_event(kernel: Kernel, target: Target) -> Runner:
    """Return a function that runs a kernel as an event of `torch.profiler`."""
    graph, name = kernel.graph, event_name(kernel)
    launch: Any = launcher([kernel], [*dict.fromkeys(graph.inputs)], graph.outputs, target)

    def run(*tensors: Tensor) -> tuple[Tensor, ...]:
        with profiler_event(name):
            return launch(*tensors, watched=False)

    return run
