"""The thread's dispatcher state: its stacks of modes, its dispatch keys and its flags."""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.utils._mode_utils
import torch.utils._python_dispatch

from plait._torch.autograd import (
    is_multithreaded_backward,
    set_multithreaded_backward,
    suspend_saved_tensor_hooks,
)
from plait._torch.dynamo import dynamo_pause

_C: Any = torch._C
_forward_ad = torch.autograd.forward_ad

no_dispatch = torch.utils._mode_utils.no_dispatch
without_torch_function = _C.DisableTorchFunction
push_dispatch_mode = _C._push_on_torch_dispatch_stack
push_function_mode = _C._push_on_torch_function_stack
pop_function_mode = _C._pop_torch_function_stack
function_mode_count = _C._len_torch_function_stack
dispatch_mode_count = _C._len_torch_dispatch_stack

is_inside_torch_transform = _C._are_functorch_transforms_active
autocast_off = _C._DisableAutocast
_excluded_keys = _C._dispatch_tls_local_exclude_set


def _autocast_key(device: str) -> int:
    """Return the bit that the thread's excluded dispatch keys have while its autocast is off."""
    before = _excluded_keys().raw_repr()
    torch.set_autocast_enabled(device, not torch.is_autocast_enabled(device))
    after = _excluded_keys().raw_repr()
    torch.set_autocast_enabled(device, not torch.is_autocast_enabled(device))
    return before ^ after


_AUTOCAST_KEYS = {device: _autocast_key(device) for device in _C._autocast_supported_devices()}
_NO_AUTOCAST = sum(_AUTOCAST_KEYS.values())


def autocast_dtypes() -> tuple[tuple[str, torch.dtype], ...]:
    """Return each type of device for which autocast is on, with the dtype that it casts to."""
    if (off := _excluded_keys().raw_repr() & _NO_AUTOCAST) == _NO_AUTOCAST:
        return ()
    return tuple(
        [(x, torch.get_autocast_dtype(x)) for x, key in _AUTOCAST_KEYS.items() if key & ~off]
    )


# PyTorch's own test is faster, but overlooks two kinds of device.
_has_overlooked = getattr(torch.accelerator.current_accelerator(), "type", "") in ("mps", "maia")
is_any_autocast_enabled = autocast_dtypes if _has_overlooked else _C._is_any_autocast_enabled


class DispatchMode(torch.utils._python_dispatch.TorchDispatchMode):
    """A `TorchDispatchMode` that does not import Dynamo when it sees its first operator.

    A subclass must mark its `__torch_dispatch__` with `hidden_from_dynamo` instead.
    """

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def pop_dispatch_mode() -> Any:
    """Remove the innermost dispatch mode, and return it."""
    return _C._pop_torch_dispatch_stack(None)


def dispatch_modes() -> list[Any]:
    """Return the active dispatch modes, outermost first."""
    return [_C._get_dispatch_stack_at(i) for i in range(_C._len_torch_dispatch_stack())]


def function_modes() -> list[Any]:
    """Return the active function modes, outermost first."""
    return [_C._get_function_stack_at(i) for i in range(_C._len_torch_function_stack())]


def insert_function_mode(mode: Any) -> None:
    """Put `mode` under the user's function modes, so that they see each call before it does."""
    above = _pop_user_modes()
    for each in mode, *above:
        push_function_mode(each)


def remove_function_mode() -> None:
    """Undo `insert_function_mode`."""
    above = _pop_user_modes()
    pop_function_mode()
    for each in above:
        push_function_mode(each)


def _pop_user_modes() -> list[Any]:
    """Remove the innermost function modes that are the user's, and return them, outermost first."""
    popped: list[Any] = []
    while has_user_function_mode():
        popped.insert(0, pop_function_mode())
    return popped


def has_user_function_mode() -> bool:
    """Return whether the innermost function mode is neither PyTorch's nor plait's."""
    if not (count := function_mode_count()):
        return False
    module = type(_C._get_function_stack_at(count - 1)).__module__
    return not module.startswith(("torch.", "plait."))


class _Hidden(threading.local):
    modes: Sequence[Any] = ()


_hidden = _Hidden()


class _Paused(threading.local):
    recorder: Any = None  # the mode of `make_fx` or `torch.export`, while tracing keeps it away


paused = _Paused()


@contextlib.contextmanager
def user_function_modes_off() -> Iterator[None]:
    """Run a block without the user's function modes."""
    outer, _hidden.modes = _hidden.modes, _pop_user_modes()
    try:
        yield
    finally:
        for mode in _hidden.modes:
            push_function_mode(mode)
        _hidden.modes = outer


@contextlib.contextmanager
def user_function_modes_on() -> Iterator[None]:
    """Run a block with the modes that the enclosing `user_function_modes_off` removed, if any."""
    modes, _hidden.modes = _hidden.modes, ()
    for mode in modes:
        push_function_mode(mode)
    try:
        yield
    finally:
        for _ in modes:
            pop_function_mode()
        _hidden.modes = modes


def detects_nan() -> bool:
    """Return whether anomaly mode is on, with its check for NaN."""
    return torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled()


def nan_detection_off() -> contextlib.AbstractContextManager[Any]:
    """Return a context without anomaly mode. All threads share it, so it is left alone if off."""
    return torch.autograd.set_detect_anomaly(False) if detects_nan() else contextlib.nullcontext()


def tool_state() -> tuple[bool, bool, bool]:
    """Return whether each of anomaly mode, a dual level and a user's function mode is active."""
    return (
        torch.is_anomaly_enabled() and detects_nan(),
        _forward_ad._current_level >= 0,
        function_mode_count() > 0 and has_user_function_mode(),
    )


def _dispatch_keys() -> tuple[Any, Any]:
    return _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()


@functools.cache
def _default_dispatch_keys() -> tuple[Any, Any]:
    """Return the included and the excluded dispatch keys of a new thread.

    It starts none to find out, which Python 3.12 may refuse once the main thread has ended.
    """
    included = _C.DispatchKeySet(_C.DispatchKey.BackendSelect).add(_C.DispatchKey.ADInplaceOrView)
    with _C._ForceDispatchKeyGuard(included, included - included), autocast_off():
        return _dispatch_keys()


@contextlib.contextmanager
def pristine_dispatcher() -> Iterator[None]:
    """Run a block as a new thread would: with autograd, and no modes, autocast or inference mode.

    Inside the handler of a dispatch mode, autograd is otherwise off, whatever the grad mode says.
    """
    dispatch = [pop_dispatch_mode() for _ in range(dispatch_mode_count())]
    function = [pop_function_mode() for _ in range(_C._len_torch_function_stack())]
    has_threads = is_multithreaded_backward()
    try:
        with _C._InferenceMode(False), _C._ForceDispatchKeyGuard(*_default_dispatch_keys()):
            set_multithreaded_backward(has_threads)  # the first guard sets it, and restores it
            yield
    finally:
        for mode in reversed(function):
            push_function_mode(mode)
        for mode in reversed(dispatch):
            push_dispatch_mode(mode)


# The getter and the setter of each flag.
_THREAD_FLAGS = {
    torch.is_grad_enabled: _C._set_grad_enabled,
    _C._is_fwd_grad_enabled: _C._set_fwd_grad_enabled,
    torch.is_autocast_cache_enabled: torch.set_autocast_cache_enabled,
    is_multithreaded_backward: set_multithreaded_backward,
    _C._get_torch_function_state: _C._set_torch_function_state,
}


def thread_state() -> tuple[Any, ...]:
    """Return all of this thread's PyTorch settings that tracing changes."""
    hooks_off = suspend_saved_tensor_hooks(False)
    suspend_saved_tensor_hooks(hooks_off)
    flags, is_paused = [read() for read in _THREAD_FLAGS], dynamo_pause.is_held()
    modes = dispatch_modes(), function_modes(), paused.recorder
    return _dispatch_keys(), modes, hooks_off, flags, is_paused


def restore_thread_state(state: tuple[Any, ...]) -> None:
    """Put back the settings that `thread_state` returned."""
    keys, (dispatch, function, paused.recorder), hooks_off, flags, is_paused = state
    while dispatch_mode_count():
        pop_dispatch_mode()
    while _C._len_torch_function_stack():
        pop_function_mode()
    for mode in dispatch:
        push_dispatch_mode(mode)
    for mode in function:
        push_function_mode(mode)
    suspend_saved_tensor_hooks(hooks_off)
    for setter, flag in zip(_THREAD_FLAGS.values(), flags):
        setter(flag)
    # Only a guard can set the keys, and it undoes that on exit. The second guard saves the keys
    # that the first one set, so exiting it last leaves them in place.
    guards = [_C._ForceDispatchKeyGuard(*keys) for _ in range(2)]
    for guard in guards:
        guard.__enter__()
    for guard in guards:
        guard.__exit__(None, None, None)
    if not is_paused:
        dynamo_pause.end()
