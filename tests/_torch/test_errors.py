"""Each error text in `_torch.errors` is provoked for real, so a reworded message fails a test."""

import ctypes
import struct

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from plait import _torch
from plait._torch import errors

pytestmark = pytest.mark.filterwarnings("ignore:.*(nested tensors|torch.jit)")


class Dataless(torch.Tensor):
    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise KeyError("hidden")


def dataless():
    return _torch.make_wrapper_subclass(Dataless, (3,))


def read_only():
    array = np.ones(3)
    array.flags.writeable = False
    return array


def leaf():
    return torch.ones(3, requires_grad=True)


def take_forbidden_pointer():
    x = dataless()
    _torch.forbid_data_pointer(x)
    x.data_ptr()


def read_freed_storage():
    x = torch.ones(())
    x.untyped_storage().resize_(0)
    x.item()


def sine(x):
    return x.sin()


def recompute_less():
    depths = iter([2, 1])

    def changing(x):
        for _ in range(next(depths)):
            x = x.sin()
        return x

    checkpoint(changing, leaf(), use_reentrant=False).sum().backward()


class Missing:
    def __get__(self, instance, owner):
        raise AttributeError("missing")


class Refused(torch.autograd.Function):
    clear_saved_tensors_on_access = Missing()

    @staticmethod
    def forward(ctx, x):
        return x * 2


MISSING_DATA, FORBIDDEN_WRITE = _torch.is_missing_data_error, _torch.is_forbidden_write_error
# For each known error: the predicate that should recognise it, and the ways to provoke it.
CASES = {
    "DATA_POINTER": (
        MISSING_DATA,
        take_forbidden_pointer,
        lambda: torch.eye(2).to_sparse().data_ptr(),
    ),
    "UNALLOCATED_DATA": (MISSING_DATA, read_freed_storage),
    "SUBCLASS_REFUSED": (MISSING_DATA, lambda: dataless().numpy(), lambda: dataless().tolist()),
    "READ_ONLY_ARRAY": (
        MISSING_DATA,
        lambda: read_only().__setitem__(0, 2),
        lambda: np.negative(1.0, out=read_only()),
        lambda: read_only().sort(),
        lambda: read_only().byteswap(inplace=True),
        lambda: np.put(read_only(), 0, 2),
        lambda: np.fill_diagonal(read_only()[None], 2),
        lambda: np.random.default_rng(0).shuffle(read_only()),  # raised by Cython
        lambda: np.dot(np.eye(len(read_only())), read_only(), out=read_only()),
        lambda: np.random.default_rng(0).random(out=read_only()),
    ),
    "READ_ONLY_BUFFER": (
        MISSING_DATA,
        lambda: memoryview(read_only()).__setitem__(0, 2.0),
        lambda: struct.pack_into("d", read_only(), 0, 2.0),
        lambda: ctypes.c_double.from_buffer(read_only()),
    ),
    "TORCHSCRIPT_FAILURE": (MISSING_DATA, lambda: torch.jit.script(sine)(dataless())),
    "CHECKPOINT_MISMATCH": (MISSING_DATA, recompute_less),
    "UNINITIALIZED_PARAMETER": (MISSING_DATA, lambda: torch.nn.LazyLinear(2).weight.sin()),
    "NESTED_SIZES": (
        MISSING_DATA,
        lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]).shape,
    ),
    "UNINTERCEPTED_APPLY": (MISSING_DATA, lambda: Refused.apply(leaf())),
    "OUT_ARGUMENT": (
        FORBIDDEN_WRITE,
        lambda: torch.sin(leaf(), out=torch.empty(3)),
        lambda: torch.matmul(leaf(), leaf(), out=torch.empty(())),
    ),
    "WRITE_TO_LEAF": (FORBIDDEN_WRITE, lambda: leaf().mul_(2), lambda: leaf()[:1].mul_(2)),
    "NUMPY_REFUSED": (
        _torch.is_numpy_conversion_error,
        lambda: leaf().numpy(),
        lambda: np.asarray(leaf()),
        lambda: torch.ones(2, dtype=torch.complex64).conj().numpy(),
        lambda: dataless().numpy(),
    ),
    "UNUSED_INPUT": (
        _torch.is_unused_input_error,
        lambda: torch.autograd.grad(leaf().sum(), leaf()),
    ),
    "DIVISION_BY_ZERO": (_torch.is_value_dependent_error, lambda: torch.tensor(1) // 0),
}
PROVOKED = [
    pytest.param(name, predicate, provoke, id=f"{name}-{i}")
    for name, (predicate, *ways) in CASES.items()
    for i, provoke in enumerate(ways)
]


def error_from(function, *args):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as caught:
        function(*args)
    return caught.value


def throw(error):
    raise error


def throw_into_generator(error):
    (_ for _ in ()).throw(error)


def fail_check(error):
    check = torch._check_value if isinstance(error, ValueError) else torch._check
    check(False, lambda: str(error))


def test_every_known_error_is_provoked():
    known = {name for name, x in vars(errors).items() if isinstance(x, errors.KnownError)}
    assert known == set(CASES)


@pytest.mark.parametrize(("name", "predicate", "provoke"), PROVOKED)
def test_the_real_error_is_recognised(name, predicate, provoke):
    error = error_from(provoke)
    assert getattr(errors, name).matches(error), str(error)
    assert predicate(error)


@pytest.mark.parametrize("how", [throw, throw_into_generator, fail_check])
@pytest.mark.parametrize(("name", "predicate", "provoke"), PROVOKED)
def test_the_same_type_and_text_from_other_code_is_not(name, predicate, provoke, how):
    real = error_from(provoke)
    copy = error_from(how, type(real)(str(real)))
    assert str(real) in str(copy)
    assert not predicate(copy)


@pytest.mark.parametrize("quotes", [True, False])
def test_a_wrapped_error_is_recognised_if_it_is_quoted(quotes):
    def wrapping():
        try:
            read_only().sort()
        except ValueError as error:
            raise RuntimeError(f"in layer 3: {error}" if quotes else "bad input") from error

    assert _torch.is_missing_data_error(error_from(wrapping)) == quotes


def test_an_error_that_is_its_own_cause_ends_the_search():
    error = ValueError("config is read-only")
    error.__cause__ = error
    assert list(_torch.with_quoted_causes(error)) == [error]


def test_other_native_errors_are_not_recognised():
    assert not MISSING_DATA(error_from(torch.add, torch.ones(2), torch.ones(3)))
    assert not MISSING_DATA(error_from(float, "this array is read-only"))


def test_a_failed_factorisation_depends_on_values():
    assert _torch.is_value_dependent_error(error_from(torch.linalg.cholesky, -torch.eye(2)))
