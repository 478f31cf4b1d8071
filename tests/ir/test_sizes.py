"""Symbolic sizes against the same arithmetic on ints."""

import math
import operator
import threading

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from plait.ir import Type, build_graph, check
from plait.ir.sizes import ShapeEnv, Symbolic, equal, hint, is_known_less, is_symbolic
from plait.ir.substitution import env_of, substitute
from plait.ops.layout import reduce_sum, reshape


def quotient(a, b):
    return a // b if b else a


def remainder(a, b):
    return a % b if b else a


def scaled(a, b):
    return math.floor(a * 0.75 + b / 3)


def chosen(a, b):
    return a + 1 if equal(a, b) else b * 2 if a < b else abs(a)


FUNCTIONS = [operator.add, operator.sub, operator.mul, quotient, remainder, min, scaled, chosen]
expressions = st.recursive(
    st.integers(-3, 4) | st.sampled_from(["n", "m", "k"]),
    lambda inner: st.tuples(st.sampled_from(FUNCTIONS), inner, inner),
    max_leaves=8,
)
bindings = st.lists(st.integers(2, 7), min_size=3, max_size=3)


def evaluate(expression, values):
    if isinstance(expression, tuple):
        return expression[0](*[evaluate(part, values) for part in expression[1:]])
    return values["nmk".index(expression)] if isinstance(expression, str) else expression


@settings(max_examples=200)
@given(expressions, bindings, st.lists(bindings, min_size=10, max_size=10))
def test_a_result_is_right_wherever_its_guards_hold(expression, first, others):
    env = ShapeEnv()
    result = evaluate(expression, [*map(env.symbol, first)])
    assert env.holds(first)
    for values in filter(env.holds, [first, *others]):
        got = result.at(values) if isinstance(result, Symbolic) else result
        assert got == evaluate(expression, values)


def test_arithmetic_has_one_form_and_needs_no_guard():
    env = ShapeEnv()
    n, m = env.symbol(10), env.symbol(7)
    assert (n + m) * (n - m) == n * n - m * m
    assert n * m * 6 // (2 * m) == 3 * n
    assert (n + 1) // 2 == (n - 1) // 2 + 1
    assert n - n == 0 and n * 4 % 2 == 0 and n != m and n != 10
    assert max(n, 1) is n and is_known_less(n, 2 * n + m) and not is_known_less(m, n)
    assert env.holds([2, 1000])


def test_a_guard_on_equality_joins_two_symbols():
    env = ShapeEnv()
    n, m = env.symbol(4), env.symbol(12)
    earlier = 2 * m
    assert equal(3 * n, m) and earlier == 6 * n
    assert equal(n % 2, 0) and n // 2 * 2 == n
    assert [env.holds(x) for x in ([6, 18], [6, 17], [5, 15])] == [True, False, False]


def test_an_int_fixes_only_the_symbol_that_it_came_from():
    env = ShapeEnv()
    n, m = env.symbol(4), env.symbol(12)
    assert len(range(n + 1)) == 5
    assert n == 4 and not is_symbolic(n) and is_symbolic(n * m)
    assert env.failure([4, 99]) is None
    assert "len(range(n + 1))" in env.failure([5, 12]) and "fixed size" in env.failure([5, 12])


def test_each_thread_has_its_own_binding():
    env = ShapeEnv()
    n, seen = env.symbol(4), []

    def rebind():
        env.bound.values = [9]
        seen.append(hint(2 * n))

    thread = threading.Thread(target=rebind)
    thread.start()
    thread.join()
    assert seen == [18] and hint(2 * n) == 8


def test_substitution_gives_the_graph_for_those_sizes():
    def graph_for(n):
        type = Type((n, 6), torch.float32, torch.device("cpu"))
        return build_graph(
            lambda x: [reduce_sum(reshape(x, (2 * n, 3)), [1]) * x.dtype.itemsize], [type]
        )

    env = ShapeEnv()
    symbolic = graph_for(env.symbol(4))
    check(fixed := substitute(symbolic, [9]))
    assert fixed == graph_for(9) and env_of(fixed) is None and env_of(symbolic) is env
