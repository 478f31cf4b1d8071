"""Recognising the errors of PyTorch and NumPy after which plait takes a fallback.

These errors are plain `RuntimeError`s and `ValueError`s, so only their text tells them apart. The
user's code may raise an error with any text, so where an error was raised must match too: in native
code, or in the one file of PyTorch's that has the message. A `raise` in other code never matches.
"""

import dis
import linecache
import os
import re
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple

import torch

from plait._torch.functions import MISSED_APPLY

_TORCH = os.path.dirname(torch.__file__) + os.sep
_PLAIT = os.path.dirname(os.path.dirname(__file__)) + os.sep
# The instructions at which Python code raises, and those at which `generator.throw` does.
_RAISING = {dis.opmap[name] for name in ("RAISE_VARARGS", "RERAISE")}
_SUSPENDING = {dis.opmap[name] for name in ("RETURN_GENERATOR", "YIELD_VALUE")}
# C++ that turns a Python exception into a `RuntimeError` lists its frames, innermost first.
_QUOTED_FRAME = re.compile(r"\n\nAt:\n  (.+)\((\d+)\): ")


class KnownError(NamedTuple):
    """An error of PyTorch or NumPy: its type, a regex for its message, and where it is raised."""

    kind: type[Exception]
    text: str
    file: str | None = None  # within PyTorch's package, or None for native code

    def matches(self, error: BaseException) -> bool:
        """Return whether `error` is this error, or only passes it on with more words."""
        return any(map(self._is_instance, with_quoted_causes(error)))

    def _is_instance(self, error: BaseException) -> bool:
        if not isinstance(error, self.kind) or not re.search(self.text, str(error)):
            return False
        if (origin := _innermost(error.__traceback__)) is None:
            return False
        if self.file is not None:
            return origin.tb_frame.f_code.co_filename == os.path.normpath(_TORCH + self.file)
        return not _is_raise(origin) and not _quotes_users_raise(error)


def _innermost(entry: TracebackType | None) -> TracebackType | None:
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def _is_raise(entry: TracebackType) -> bool:
    """Return whether Python code raised at this entry, and not native code that it had called."""
    opcodes, at = entry.tb_frame.f_code.co_code[::2], entry.tb_lasti // 2
    # From Python 3.13, `generator.throw` raises one instruction after the suspension.
    is_thrown = not _SUSPENDING.isdisjoint(opcodes[max(at - 1, 0) : at + 1])
    return is_thrown or not _RAISING.isdisjoint(opcodes[at : at + 1])


def _quotes_users_raise(error: BaseException) -> bool:
    """Return whether C++, such as TorchScript, made `error` from one that the user raised."""
    frame = _QUOTED_FRAME.search(str(error))
    if frame is None or frame[1].startswith((_TORCH, _PLAIT)):
        return False
    return bool(re.match(r"[^#]*\b(raise|assert)\b", linecache.getline(frame[1], int(frame[2]))))


def with_quoted_causes(error: BaseException) -> Iterator[BaseException]:
    """Yield `error`, and then each cause of which the error before it quotes the first line.

    Libraries add context with `raise RuntimeError(f"in layer 3: {error}") from error`.
    """
    seen: set[int] = set()
    while id(error) not in seen:
        seen.add(id(error))
        yield error
        cause = error.__cause__ or error.__context__
        if cause is None or not isinstance(error, RuntimeError | ValueError):
            return
        if not any(quote in str(error) for quote in (str(cause).partition("\n")[0], repr(cause))):
            return
        error = cause


# What code raises when it is given a tensor without data, and would not raise for a real one.
DATA_POINTER = KnownError(RuntimeError, "Cannot access data pointer of ")
UNALLOCATED_DATA = KnownError(RuntimeError, "but its data is not allocated yet")
SUBCLASS_REFUSED = KnownError(RuntimeError, " is not supported for tensor subclasses")
# A write to the array that `numpy()` returns for a tracer.
READ_ONLY_ARRAY = KnownError(
    ValueError,
    r"\b(array|base|destination|output)\b.* is read-only$|^output array is not acceptable"
    r"|^Supplied output array .*writ|^output array must be .*writ",
)
READ_ONLY_BUFFER = KnownError(
    TypeError,
    "^cannot modify read-only memory|must be read-write|^underlying buffer is not writable",
)
# TorchScript drops the type and the text of an error from a dispatch mode. A real run shows it.
TORCHSCRIPT_FAILURE = KnownError(RuntimeError, "operation failed in the TorchScript interpreter")
# A backward pass through a checkpoint that was made outside the trace.
CHECKPOINT_MISMATCH = KnownError(RuntimeError, "saved during recomputation", "utils/checkpoint.py")
# The first call of a lazy module.
UNINITIALIZED_PARAMETER = KnownError(
    ValueError, "^Attempted to use an uninitialized parameter", "nn/parameter.py"
)
NESTED_SIZES = KnownError(RuntimeError, "NestedTensorImpl doesn't support sizes")
UNINTERCEPTED_APPLY = KnownError(RuntimeError, MISSED_APPLY)

OUT_ARGUMENT = KnownError(RuntimeError, r"functions with out=\.\.\. arguments don't support")
WRITE_TO_LEAF = KnownError(RuntimeError, "requires grad (is being|has been) used in an in-place")
NUMPY_REFUSED = KnownError(RuntimeError, r"Can't call numpy\(\) on |\.numpy\(\) is not supported")
UNUSED_INPUT = KnownError(RuntimeError, "appears to not have been used in the graph")
DIVISION_BY_ZERO = KnownError(RuntimeError, "^ZeroDivisionError")

_NEED_DATA = (
    *(DATA_POINTER, UNALLOCATED_DATA, SUBCLASS_REFUSED, READ_ONLY_ARRAY, TORCHSCRIPT_FAILURE),
    *(CHECKPOINT_MISMATCH, UNINITIALIZED_PARAMETER, NESTED_SIZES, UNINTERCEPTED_APPLY),
    READ_ONLY_BUFFER,
)


def is_missing_data_error(error: BaseException) -> bool:
    """Return whether PyTorch or NumPy raised `error` for code that may work on real tensors."""
    return any(known.matches(error) for known in _NEED_DATA)


def is_forbidden_write_error(error: BaseException) -> bool:
    """Return whether autograd refused a write that it would allow under `no_grad`."""
    return OUT_ARGUMENT.matches(error) or WRITE_TO_LEAF.matches(error)


def is_numpy_conversion_error(error: BaseException) -> bool:
    """Return whether `Tensor.numpy` refused a tensor, as it does one that requires grad."""
    return NUMPY_REFUSED.matches(error)


def is_unused_input_error(error: BaseException) -> bool:
    """Return whether `autograd.grad` found that no output depends on one of its inputs."""
    return UNUSED_INPUT.matches(error)


def is_value_dependent_error(error: BaseException) -> bool:
    """Return whether a kernel failed because of its operands' values, and not their types."""
    return isinstance(error, torch.linalg.LinAlgError) or DIVISION_BY_ZERO.matches(error)


def needs_fixed_sizes(error: BaseException) -> bool:
    """Return whether `error` says that some code takes no symbolic sizes."""
    return bool(
        re.search(r"symbolic (size|shape|int)|Sym(Int|Float|Bool)|Size(Int|Float)", str(error))
    )


def is_users_raise(error: BaseException) -> bool:
    """Return whether a `raise` or `assert` outside PyTorch and plait made `error`."""
    if (origin := _innermost(error.__traceback__)) is None:
        return False
    is_users = not origin.tb_frame.f_code.co_filename.startswith((_TORCH, _PLAIT))
    return (is_users and _is_raise(origin)) or _quotes_users_raise(error)
