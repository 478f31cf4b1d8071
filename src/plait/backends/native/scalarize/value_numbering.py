"""Finding expressions that are one polynomial in two spellings, by evaluating it at a random point.

Mixed derivatives commute, but the chain rule spells `∂x ∂y` and `∂y ∂x` with their sums and
products in different orders, so hash-consing does not merge them. A Hessian would then multiply
both by each layer's weights.

An expression's *fingerprint* is its value modulo a large prime, where whatever is not a sum, a
product or a constant has a random value (Gulwani and Necula's random interpretation). Unequal
polynomials of degree `d` get one fingerprint with a probability of at most `d / 2**64`. It is taken
twice, the second time with every minus sign dropped. So two expressions match only if they have the
same terms before any cancel: `(a + b) - b` does not match `a`, which it may be far from.

A sum of two values that are not themselves sums or products also has a random value. It is exact
where they cancel, so `(a - b) * c` must not give way to `a * c - b * c`, which is not.
"""

import math
import random

from plait.backends.native.kernel_ir import FLOATS
from plait.backends.native.scalarize.expr import SCALES, Expr, split_scale
from plait.backends.native.scalarize.opcodes import ADD, MUL, SCALE

_PRIME = 2**64 - 59

Fingerprint = tuple[int, int]


def _of_number(number: float) -> Fingerprint:
    numerator, denominator = number.as_integer_ratio()
    residue = numerator * pow(denominator, -1, _PRIME)
    return residue % _PRIME, abs(residue) % _PRIME


def _times(a: Fingerprint, b: Fingerprint) -> Fingerprint:
    return a[0] * b[0] % _PRIME, a[1] * b[1] % _PRIME


_OF_SCALE = {scale: _of_number(scale) for scale in sorted(SCALES)}


def _is_expanded(x: Expr) -> bool:
    """Return whether the fingerprint of `x` is made from those of its arguments."""
    if x.op is ADD:
        return any(split_scale(arg)[1].op in (ADD, MUL) for arg in x.args)
    return x.op in (MUL, SCALE)


class _Numbering:
    """The fingerprints of one kernel's expressions, and those that are multiples of one another."""

    def __init__(self) -> None:
        self.random = random.Random(0)
        self.fingerprints: dict[Expr, Fingerprint] = {}
        self.multiples: dict[int, list[Expr]] = {}
        self.representatives: dict[Expr, Expr] = {}

    def representative(self, x: Expr) -> Expr:
        if x not in self.representatives:
            self.representatives[x] = self._first_equal(x)
        return self.representatives[x]

    def _first_equal(self, x: Expr) -> Expr:
        own = self._fingerprint(x)
        ratio = own[0] * pow(own[1] or 1, -1, _PRIME)  # which a scale changes only in sign
        multiples = self.multiples.setdefault(ratio * ratio % _PRIME, [])
        for other in multiples:
            for scale, of_scale in _OF_SCALE.items():
                if _times(of_scale, self.fingerprints[other]) == own:
                    return x.builder.scale(scale, other)
        multiples.append(x)
        return x

    def _fingerprint(self, x: Expr) -> Fingerprint:
        known, stack = self.fingerprints, [x]  # a long sum is too deep for recursion
        while x not in known:
            node = stack[-1]
            args = node.args if _is_expanded(node) else ()
            if pending := [arg for arg in args if arg not in known]:
                stack += pending
            elif stack.pop() not in known:
                known[node] = self._evaluate(node, *[known[arg] for arg in args])
        return known[x]

    def _evaluate(self, x: Expr, *args: Fingerprint) -> Fingerprint:
        if x.op is ADD and args:
            return (args[0][0] + args[1][0]) % _PRIME, (args[0][1] + args[1][1]) % _PRIME
        if x.op is MUL:
            return _times(*args)
        if x.op is SCALE:
            return _times(_OF_SCALE[x.data], *args)
        if x.is_constant and x.data and math.isfinite(x.data):
            return _of_number(x.data)
        return self.random.randrange(_PRIME), self.random.randrange(_PRIME)


def representative(x: Expr) -> Expr:
    """Return the first expression passed here that equals `x` up to rounding, times a scale."""
    factor, base = split_scale(x)
    if base.op not in (ADD, MUL) or x.dtype not in FLOATS:
        return x
    numbering = x.builder.memoized("value numbering", _Numbering)
    return x.builder.scale(factor, numbering.representative(base))
