"""PyTorch's control-flow operators: `torch.cond`, `while_loop`, `scan` and `map`."""

import contextlib
import contextvars
import importlib
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.utils._pytree

from plait._torch.dynamo import hidden_from_dynamo
from plait._torch.patching import TorchWith, redirect, with_globals

fx_cond = torch.ops.higher_order.cond
fx_while_loop = torch.ops.higher_order.while_loop
fx_scan = torch.ops.higher_order.scan
fx_map = torch.ops.higher_order.map_impl


def record_cond(pred: torch.Tensor, true_fn: Any, false_fn: Any, operands: Any) -> Any:
    """Call `fx_cond`, for `make_fx` or `torch.export` to record."""
    extra = _for_onnx()
    bodies = [_as_body(branch, len(extra)) for branch in (true_fn, false_fn)]
    return fx_cond(pred, *bodies, (*operands, *extra))


def record_while_loop(test: Any, step: Any, carries: Any, constants: Any) -> Any:
    """Call `fx_while_loop`, for `make_fx` or `torch.export` to record."""
    return fx_while_loop(test, _as_body(step, 0), tuple(carries), tuple(constants))


def record_scan(step: Any, carries: Any, stacks: Any, constants: Any) -> Any:
    """Call `fx_scan`, for `make_fx` or `torch.export` to record."""
    real, extra = (torch.Tensor, torch.nn.Parameter), _for_onnx()
    # It fails on a real tensor among fake ones. A view of one is fake.
    stacks, constants = (
        [x.view_as(x) if type(x) in real else x for x in given] for given in (stacks, constants)
    )
    return fx_scan(_as_body(step, len(extra)), carries, stacks, (*constants, *extra))


_is_in_body = contextvars.ContextVar("is_in_body", default=False)


def _as_body(function: Any, unused: int) -> Any:
    def body(*operands: Any) -> Any:
        token = _is_in_body.set(True)
        try:
            return tuple(function(*operands[: len(operands) - unused]))
        finally:
            _is_in_body.reset(token)

    return body


def _for_onnx() -> tuple[torch.Tensor, ...]:
    """Return further operands for a `cond` or a `scan`, which its bodies ignore.

    If a program has a `while_loop`, `torch.onnx.export` fails with "Opset mismatch" on any body
    that has other control flow and no `while_loop` of its own. So such a body gets an empty one.
    """
    if not (_is_in_body.get() and torch.compiler.is_exporting()):
        return ()
    never = torch.zeros((), dtype=torch.bool)
    return tuple(fx_while_loop(lambda x: x.clone(), lambda x: (~x,), (never,), ()))


def intercept_control_flow(applies: Callable[[], bool], stand_in: Callable[..., Any]) -> None:
    """Patch the operators, so that while `applies()` they call `stand_in(name, *arguments)`."""
    utils: Any = importlib.import_module("torch._higher_order_ops.utils")

    @hidden_from_dynamo
    def intercepted(fn: Any, args: Any) -> Any:
        return stand_in(*_original_call(fn, args))

    if (original := getattr(utils, "_hop_compile_and_call", None)) is None:
        return _intercept_compile(utils, applies, intercepted)

    def compile_and_call(fn: Any, args: Any, kwargs: Any = None) -> Any:
        return intercepted(fn, args) if applies() else original(fn, args, kwargs)

    utils._hop_compile_and_call = compile_and_call


def _intercept_compile(utils: Any, applies: Callable[[], bool], intercepted: Any) -> None:
    """Patch the operators of PyTorch 2.11, which call `torch.compile` in three places."""
    environment = utils.setup_compilation_env
    utils.setup_compilation_env = lambda: contextlib.nullcontext() if applies() else environment()
    without_dynamo = TorchWith(
        compile=lambda fn, **options: lambda *args: intercepted(fn, args),
        _dynamo=types.SimpleNamespace(is_dynamo_supported=lambda: True),
    )

    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        return with_globals(original, torch=without_dynamo)(*args, **kwargs)

    for function in torch.cond, torch.while_loop, utils._maybe_compile_and_run_fn:
        redirect(function, applies, call)


def _original_call(fn: Any, args: Any) -> tuple[Any, ...]:
    """Return the operator's name, and its arguments as they were before PyTorch flattened them."""
    unflatten = torch.utils._pytree.tree_unflatten
    match fn.__name__:
        case "_cond_op_wrapper":
            return "cond", *args
        case "_while_loop_op_wrapper":
            test, step = (inspect.getclosurevars(flat).nonlocals for flat in args[:2])
            carried, _ = unflatten(args[2], step["in_spec"])
            return "while_loop", test["cond_fn"], step["body_fn"], carried
        case "run_flattened_scan":
            given = args[0].keywords
            init, xs = unflatten(args[1], given["spec_init"]), unflatten(args[2], given["spec_xs"])
            return "scan", given["combine_fn"], init, xs
        case "run_flattened_map":
            given = inspect.getclosurevars(fn).nonlocals
            xs, rest = unflatten(args[1], given["xs_spec"]), unflatten(args[2], given["args_spec"])
            return "map", lambda x: args[0](x, *rest), xs
    return (fn.__name__,)
