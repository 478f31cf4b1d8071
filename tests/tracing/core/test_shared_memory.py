"""Code that reaches a tensor's memory by another road gets the loop's answer."""

import copy
import ctypes
import pickle
import warnings

import numpy as np
import pytest
import torch
from oracles import check, derivative, loop

import plait


def read_storage(x):
    return x * x.detach().clone().untyped_storage().tolist()[6]


def pickled(x):
    return x * pickle.loads(pickle.dumps(x.detach() * 2))


def shallow_copy(x):
    y = x.detach() * 2
    copy.copy(y).add_(1)
    return x * y


def through_array(write):
    def function(x):
        y = x.detach().clone()
        write(y.numpy())
        return x * y

    return function


def by_pointer(array):
    ctypes.c_double.from_address(array.ctypes.data).value = 5.0


def array_sees_a_write(x):
    y = x.detach().clone()
    tail = y.numpy()[1:]
    y.mul_(3)
    return x * float(tail.sum())


def write_bits(x):
    y = x.detach().clone()
    y.view(torch.int64).bitwise_and_(0x7FFF << 48)
    return x * y


def write_to_source(x):
    a, b = torch.zeros(3), x.detach().clone()
    a.data = b
    b.add_(1)
    return x * a


def write_to_target(x):
    a, b = torch.zeros(3), x.detach().repeat(2, 1)
    a.data = b[1]
    a.add_(1)
    return x * b.sum(0)


SHARING = {
    "storage": read_storage,
    "pickle": pickled,
    "copy": shallow_copy,
    "np.dot": through_array(lambda a: np.dot(np.ones((3, 3)), a.copy(), out=a)),
    "memoryview": through_array(lambda a: memoryview(a).__setitem__(1, 7.0)),
    "np.add.at": through_array(lambda a: np.add.at(a, [0, 0], 1.0)),
    "pointer": through_array(by_pointer),
    "array sees a write": array_sees_a_write,
    "bits": write_bits,
    "data's source": write_to_source,
    "data's target": write_to_target,
}


@pytest.mark.filterwarnings("ignore:This needs real tensors", "ignore:.*Python reads a value")
@pytest.mark.parametrize("function", SHARING.values(), ids=SHARING)
def test_shared_memory_acts_as_in_a_loop(function):
    def total(x):
        return function(x).sum()

    compiled = plait.compile(function, "aten")
    for batch in torch.randn(2, 2, 3):
        check(plait.vmap(function)(batch), loop(function, batch))
        check(compiled(batch[0]), function(batch[0]))
        check(plait.vmap(plait.grad(total))(batch), loop(derivative(total), batch))


def test_a_write_that_no_other_object_could_see_stays_traced():
    def function(x):
        y, scale = x.clone(), torch.ones(3)
        size = float(scale.numpy().sum())
        scale.add_(size)
        for _ in range(2):
            y.data = y.data * scale
            y.add_(1)
        return y

    batch = torch.randn(2, 3)
    with warnings.catch_warnings(action="error"):
        check(plait.vmap(function)(batch), loop(function, batch))


def test_a_converted_array_is_a_copy_that_may_be_written():
    def function(x):
        array = np.asarray(torch.ones(3), dtype=np.float32)
        array[0] = 3
        return x * float(array.sum())

    with warnings.catch_warnings(action="error"):
        check(plait.vmap(function)(torch.ones(2)), torch.full((2,), 5.0))


@pytest.mark.filterwarnings("ignore:This needs real tensors")
def test_assigning_a_rows_data_leaves_the_batch():
    def function(x):
        x.data = 2 * x
        return x + 1

    batch = torch.ones(2, 3)
    check((plait.vmap(function)(batch), batch), (torch.full((2, 3), 3.0), torch.ones(2, 3)))


@pytest.mark.filterwarnings("ignore:This needs real tensors")
def test_two_arguments_share_their_data_after_the_call():
    a, b = torch.zeros(3), torch.ones(3)
    plait.compile(lambda a, b: setattr(a, "data", b))(a, b)
    b.add_(1)
    check(a, b)
