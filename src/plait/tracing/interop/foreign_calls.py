"""Recording a call of code that cannot be traced as one `Foreign` node."""

import contextlib
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait import _torch
from plait.ir import Type, build_graph, located, user_source, warn_once
from plait.ir.errors import ConcretizationError, stems_from
from plait.ir.sizes import fixed, hint, unwrap
from plait.ir.substitution import env_of, map_numbers
from plait.ops.foreign import Callback, Foreign
from plait.tracing.core import subclasses
from plait.tracing.core.generators import (
    AnyGenerator,
    GeneratorStates,
    default_generators,
    generator_key,
    restored,
)
from plait.tracing.core.modes import untraced
from plait.tracing.core.real_tensors import NeedsRealTensors, local_fallback, needs_real_tensors
from plait.tracing.core.shapes import with_fixed_sizes
from plait.tracing.core.symints import for_torch
from plait.tracing.core.trace import Trace
from plait.tracing.core.tracer import EscapedTracerError
from plait.tracing.core.trees import Skeleton, key_of, take_call_tensors
from plait.tracing.execute.concretization import evaluate
from plait.tracing.execute.program import Program
from plait.tracing.rng.eager_draws import DrawWatcher

_MAX_TRIALS = 64


def _argument_key(leaf: Any) -> Hashable:
    # A bound method is compared by identity, so each new one gets its rules traced again.
    return id(leaf) if isinstance(leaf, MethodType) else key_of(leaf)


class Invocation(Callback):
    """The call `function(*args, **kwargs)`, as a function of the tensors among its arguments.

    It returns the tensors in the result, and then the new values of the `written` inputs. If it
    `is_random` it takes a seed as its last input, so that its derivatives get the same numbers.
    That seeds the default generators, and the `generators` of the user's that it draws from.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        arguments: Skeleton,
        has_jvp: bool = False,
        written: tuple[int, ...] = (),
        is_random: bool = False,
        generators: Sequence[AnyGenerator] = (),
    ) -> None:
        self.function, self.name, self.arguments, self.has_jvp = function, name, arguments, has_jvp
        self.written, self.is_random, self.source = written, is_random, user_source()
        arguments.leaves = [*map(with_fixed_sizes, arguments.leaves)]  # it runs on real tensors
        leaves = tuple(zip(arguments.is_tensor, map(_argument_key, arguments.leaves)))
        self.generators, self.device = generators, _torch.default_device()
        self._key = (
            function,
            leaves,
            written,
            is_random,
            self.device,
            *map(generator_key, generators),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Invocation) or self._key != other._key:
            return False
        return self.arguments.structure == other.arguments.structure

    def call(self, inputs: Sequence[Tensor]) -> tuple[Any, list[Tensor]]:
        """Call the function on copies of `inputs`. Return its result, and the copies."""
        copies = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
        args, kwargs = self.arguments.fill(copies)
        # A trial call and a backward pass run without the user's default device.
        with self.device or contextlib.nullcontext():
            return self.function(*args, **kwargs), copies

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        if self.is_random:
            with _generators_restored(inputs, self.generators, seed=int(inputs[-1])):
                result, copies = self.call(inputs[:-1])
        else:
            has_drawn = _draw_detector(inputs)
            result, copies = self.call(inputs)
            if has_drawn():
                problem = f"{self.name} draws random numbers, and plait must run it a second time."
                advice = "Draw them outside it, and pass them in."
                raise RuntimeError(located(problem, advice, self.source))
        tensors, _ = take_call_tensors(result)
        if _trials and (trial := _trials.pop(self, None)):
            _compare_with_trial(self, trial, inputs, tensors)
        return [*map(subclasses.plain, tensors + [copies[i] for i in self.written])]


# The checksums of the inputs and the results of recent trial calls that have not been repeated.
_trials: dict[Invocation, tuple[Tensor, Tensor]] = {}


def _checksum(tensors: Sequence[Tensor]) -> Tensor:
    """Return a number for each tensor, which depends on its elements and on their order."""
    flat = [subclasses.plain(x).detach().to_dense().flatten().abs().float() for x in tensors]
    sums = [x @ torch.linspace(1, 2, len(x), dtype=x.dtype, device=x.device) for x in flat]
    return torch.tensor([float(x) for x in sums], device="cpu")


def _compare_with_trial(
    callback: Invocation,
    trial: tuple[Tensor, Tensor],
    inputs: Sequence[Tensor],
    results: Sequence[Tensor],
) -> None:
    """Warn if a call on the inputs of the trial call has given other results."""
    with untraced():
        pairs = zip(trial, (_checksum(inputs), _checksum(results)))
        same_inputs, same_results = (
            a.shape == b.shape and torch.allclose(a, b, tolerance, 0, equal_nan=True)
            for (a, b), tolerance in zip(pairs, (0, 1e-4))
        )
    if same_inputs and not same_results:
        problem = (
            f"{callback.name} gave other results when plait called it again on the same inputs, so "
            "its values and derivatives may differ from a loop's."
        )
        advice = "Keep its state or its random numbers outside it, and pass them in."
        warn_once(problem, advice, callback.source)


def _python_states() -> tuple[Any, ...]:
    return np.random.get_state(), random.getstate()


def _fingerprint(states: tuple[Any, ...]) -> Hashable:
    return states[0][1].tobytes(), states[0][2:], states[1]


def _draw_detector(inputs: Sequence[Tensor]) -> Callable[[], bool]:
    """Return a function that tells whether a later call on `inputs` used a default generator."""
    states = GeneratorStates(default_generators({x.device for x in inputs}))
    before = _fingerprint(_python_states())
    return lambda: any(states.changed()) or before != _fingerprint(_python_states())


@contextlib.contextmanager
def _generators_restored(
    inputs: Sequence[Tensor], own: Sequence[AnyGenerator], seed: int | None = None
) -> Iterator[None]:
    """Restore the `own` generators and the defaults, also NumPy's and Python's, after a block.

    The block is a call on `inputs`, and a `seed` seeds them all for it.
    """
    states = _python_states()
    if seed is not None:
        np.random.seed(seed)
        random.seed(seed)
    try:
        with restored([*default_generators({x.device for x in inputs}), *own], seed):
            yield
    finally:
        np.random.set_state(states[0])
        random.setstate(states[1])


def _trial(callback: Invocation, samples: Sequence[Tensor]) -> tuple[Any, list[Tensor], list[Any]]:
    """Return what `callback.call` does, and the generators other than the defaults that it used."""

    def watched() -> tuple[Any, list[Tensor], dict[Hashable, AnyGenerator]]:
        watcher = DrawWatcher(None)
        with watcher.watching():
            result, copies = callback.call(samples)
        others = {generator_key(x): x for x in watcher.starts}
        for x in default_generators({x.device for x in samples}):
            others.pop(generator_key(x), None)
        watcher.starts.rewind(others)
        return result, copies, others

    result, copies, others = watched()
    if others:  # one that the call makes for itself gives it the same numbers each time
        others = {key: x for key, x in watched()[2].items() if key in others}
    return result, copies, [*others.values()]


@contextlib.contextmanager
def try_tracing(trace: Trace, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Try to trace a call on `tensors`. If it needs real tensors, undo its writes and go on.

    The error is suppressed, so the code after the block can record a foreign node instead.
    """
    storages = [
        view.storage
        for view in [*map(trace.view_of, tensors), *(x.view for x in trace.bindings.operands)]
    ]
    values, known = [storage.value for storage in storages], len(trace.bindings.operands)
    try:
        with local_fallback():
            yield
    except Exception as error:
        if not needs_real_tensors(error):
            raise
        for storage, value in zip(storages, values):
            storage.value = value
        for operand in trace.bindings.operands[known:]:
            operand.view.storage.value = operand.value


def call_foreign(trace: Trace, callback: Invocation, tensors: Sequence[Tensor]) -> Any:
    """Record a call as one node, with its writes to `tensors`, and return its traced result.

    The call first runs on the first example, to find out what it returns, writes and draws.
    """
    samples, are_real = _trial_inputs(trace, tensors)
    with untraced(), torch.no_grad(), _generators_restored(samples, ()):
        has_drawn = _draw_detector(samples)
        try:
            result, copies, generators = _trial(callback, samples)
        except Exception as error:
            if stems_from(error, EscapedTracerError):  # it closes over a tracer
                raise NeedsRealTensors(callback.name) from error
            if are_real:
                raise
            raise ConcretizationError from error
        is_random = bool(generators) or has_drawn()
        written = tuple(i for i, pair in enumerate(zip(samples, copies)) if _is_changed(*pair))
        found, tree = take_call_tensors(result)
        types = tuple(map(Type.of, found + [copies[i] for i in written]))
    if env_of([*map(Type.of, tensors)]) is not None:
        types = _symbolic_types(callback, [*map(Type.of, tensors)], types, written)
    serves_other_values = not are_real or any(
        x.options.batch or x.options.is_reused for x in trace.lineage()
    )
    if tree.has_objects and serves_other_values:
        raise NeedsRealTensors(f"{callback.name}, which returns more than tensors,")
    operands = [*tensors, _seed(*generators[:1])] if is_random else tensors
    traits = callback.has_jvp, written, is_random, generators
    callback = Invocation(callback.function, callback.name, callback.arguments, *traits)
    if are_real and not is_random and not any(x.is_meta for x in samples):
        if len(_trials) >= _MAX_TRIALS:
            _trials.clear()
        with untraced():
            _trials[callback] = _checksum(samples), _checksum(found)
    graph = build_graph(Foreign(callback, types).emit, map(Type.of, operands))
    outputs = list(Program(graph, (), None)(*[x.clone() if written else x for x in operands]))
    for i, new in zip(written, outputs[len(found) :]):
        is_parameter = tensors[i].is_leaf and tensors[i].requires_grad
        with torch.set_grad_enabled(torch.is_grad_enabled() and not is_parameter):
            tensors[i].copy_(new)
    # As in eager code, an input that is written and returned is returned as the same object.
    for i in written:
        outputs[: len(found)] = [
            tensors[i] if y is copies[i] else z for y, z in zip(found, outputs)
        ]
    return tree.fill(outputs)


def _seed(generator: Any = None) -> Tensor:
    """Draw the seed of a call, from the user's own generator if it has one."""
    if generator is None:
        return torch.randint(1 << 31, (), device="cpu")
    return torch.randint(1 << 31, (), generator=generator, device=generator.device)


def _symbolic_types(
    callback: Invocation, operands: list[Type], real: tuple[Type, ...], written: Sequence[int]
) -> tuple[Type, ...]:
    """Return the types of a call's results for all sizes, or else fix the sizes of its operands.

    `real` has the types in the trial call. A custom operator's fake implementation gives the rest.
    """
    shapes: list[Any] = [()] * (len(real) - len(written))  # a scalar stays one
    if isinstance(callback.function, _torch.OpOverload | _torch.OpOverloadPacket):
        with contextlib.suppress(Exception), untraced(), _torch.symbolic_meta_functions():
            blanks = [
                torch.empty([*map(for_torch, x.shape)], dtype=x.dtype, device="meta")
                for x in operands
            ]
            args, kwargs = callback.arguments.fill(blanks)
            results, _ = take_call_tensors(callback.function(*args, **kwargs))
            shapes = [tuple(map(unwrap, y.shape)) for y in results]
    shapes += [operands[i].shape for i in written]
    if map_numbers(shapes, hint) != [type.shape for type in real]:
        map_numbers(operands, fixed)
        return real
    return tuple(map(Type.with_shape, real, shapes))


def _is_changed(sample: Tensor, copy: Tensor) -> bool:
    if _torch.version_of(copy) > 0:
        return True
    return not ((sample == copy) | (sample.isnan() & copy.isnan())).all()


def _trial_inputs(trace: Trace, tensors: Sequence[Tensor]) -> tuple[list[Tensor], bool]:
    """Return values of `tensors` for a trial call, and whether they are real.

    They are those of the first example, or random ones if the tensors depend on placeholders.
    """
    with contextlib.suppress(ConcretizationError, IndexError):
        rows = [evaluate(trace, x) for x in tensors]
        with untraced():
            return [x[(0,) * len(levels)] for x, levels in rows], True
    types = list(map(Type.of, tensors))
    with untraced():
        generator = torch.Generator().manual_seed(0)
        made_up = [
            torch.rand([*map(hint, type.shape)], generator=generator, device="cpu")
            for type in types
        ]
        return [x.to(type.device, type.dtype) for x, type in zip(made_up, types)], False
