"""Seeded random graphs of primitives, in which the batch may be any axis, or none."""

import math
import random

import torch

from plait.ir import Builder, Type
from plait.ops import indexing, layout, linalg, pointwise, reductions, slicing
from plait.ops.constants import Basis, full, positions, zeros
from plait.ops.contraction import contract

_LARGEST = 60_000  # elements in a value
_SHORT, _LONG = (1, 2, 3, 4, 5), (13, 16, 21, 40)


class _Generator:
    def __init__(self, seed, dtype, long, device="cpu"):
        self.random, self.dtype, self.device = (
            random.Random(seed),
            dtype,
            torch.empty(0, device=device).device,
        )
        self.source = torch.Generator().manual_seed(seed)
        self.builder, self.tensors, self.values = Builder(), [], []
        self.batch = self.random.choice([2, 7, 8, 19, 33, 64, 70])
        self.lengths = [*self.random.sample(_SHORT, 2), *self.random.sample(_LONG, 2)]
        self.long = long
        self.batch = 19 if long else self.batch

    def given(self, tensor):
        if tensor.ndim > 1 and self.random.random() < 0.2:
            tensor = tensor.mT.contiguous().mT
        self.tensors.append(tensor := tensor.to(self.device))
        return self.builder.input(Type.of(tensor))

    def fresh(self, shape):
        return self.given(torch.randn(tuple(shape), generator=self.source, dtype=self.dtype))

    def pick(self):
        return self.random.choice(self.values[-3:] if self.random.random() < 0.7 else self.values)

    def dim(self, x):
        """Mostly an axis other than the batch."""
        others = [d for d, n in enumerate(x.shape) if n != self.batch]
        return self.random.choice(
            others if others and self.random.random() < 0.9 else range(x.ndim)
        )

    def like(self, x):
        """Another value, or a new input, broadcast to the shape of `x`."""
        for other in self.random.sample(self.values, len(self.values)):
            free, dims = self.random.sample(range(x.ndim), x.ndim), []
            for length in other.shape:
                dims.append(next((d for d in free if x.shape[d] == length and d not in dims), None))
            if None not in dims and self.random.random() < 0.7:
                return layout.broadcast_in_dim(other, x.shape, dims)
        dims = [d for d in range(x.ndim) if self.random.random() < 0.6]
        return layout.broadcast_in_dim(self.fresh(x.shape[d] for d in dims), x.shape, dims)

    def window(self, length):
        start = self.random.randrange(length)
        return start, self.random.randint(start + 1, length), self.random.choice([1, 1, 2, 3])

    def indices(self, shape, length):
        if self.random.random() < 0.3 and shape and shape[-1] <= length:
            return positions(Type(tuple(shape), torch.int64, self.device), -1)
        dims = [d for d in range(len(shape)) if self.random.random() < 0.7]
        small = torch.randint(-length, length, [shape[d] for d in dims], generator=self.source)
        return layout.broadcast_in_dim(self.given(small), shape, dims)

    # Each `step_` method makes a new value from `x`, which has at least one axis.

    def step_unary(self, x):
        p = pointwise
        if self.random.random() < 0.3:
            return self.random.choice([p.log, p.sqrt, p.rsqrt, p.Power(-3), p.Power(1.5)])(
                x * x + 1
            )
        return self.random.choice([p.tanh, p.sin, p.cos, p.sigmoid, p.erf, p.relu, p.absolute])(x)

    def step_binary(self, x):
        p = pointwise
        return self.random.choice([p.add, p.sub, p.mul, p.mul, p.maximum])(x, self.like(x))

    def step_scaled(self, x):
        return x * self.random.choice([-1, 2, 0.25, -0.3]) + self.like(x) * self.random.choice(
            [1, -2]
        )

    def step_select(self, x):
        other = self.random.choice([zeros(x.type), full(x.type, 0.5), self.like(x)])
        test = pointwise.lt(self.fresh(x.shape), 0.2)
        return pointwise.where(test, x, other) / (pointwise.cast(test, x.dtype) + 1)

    def step_outer(self, x):
        other = self.pick()
        shared = [
            (d, other.shape.index(n))
            for d, n in enumerate(x.shape)
            if n == self.batch and n in other.shape
        ][:1]
        right = [next((d for d, e in shared if e == i), -1 - i) for i in range(other.ndim)]
        result = [*range(x.ndim), *[label for label in right if label < 0]]
        shape = [*x.shape, *[n for n, label in zip(other.shape, right) if label < 0]]
        wide = layout.broadcast_in_dim(other, shape, map(result.index, right))
        return layout.broadcast_in_dim(x, shape, range(x.ndim)) * wide

    def step_weights(self, x):
        dim, length = self.dim(x), self.random.choice(self.lengths)
        right, shape = [dim, "new"], [x.shape[dim], length]
        if self.random.random() < 0.5:
            right, shape = right[::-1], shape[::-1]
        if dim > 0 and self.random.random() < 0.25:
            right, shape = [0, *right], [x.shape[0], *shape]
        result = ["new" if d == dim else d for d in range(x.ndim)]
        return contract(x, range(x.ndim), self.fresh(shape), right, result) * x.shape[dim] ** -0.5

    def step_contract(self, x):
        other, right = self.pick(), []
        for i, length in enumerate(other.shape):
            matches = [d for d, n in enumerate(x.shape) if n == length and d not in right]
            is_shared = matches and (length == self.batch or self.random.random() < 0.6)
            right.append(self.random.choice(matches) if is_shared else -1 - i)
        summed = [d for d in range(x.ndim) if d in right and self.random.random() < 0.5]
        result = [label for label in dict.fromkeys([*range(x.ndim), *right]) if label not in summed]
        size = math.prod(x.shape[d] for d in summed)
        return contract(x, range(x.ndim), other, right, result) / size

    def step_reduce(self, x):
        dims = tuple(sorted({self.dim(x), self.dim(x)}))
        if self.random.random() < 0.3:
            return reductions.Extremum(dims, self.random.random() < 0.5)(x)
        return layout.reduce_sum(x, dims) / math.prod(x.shape[d] for d in dims)

    def step_batch_sum(self, x):
        return layout.reduce_sum(x, [d for d, n in enumerate(x.shape) if n == self.batch]) * 0.1

    def step_argmax(self, x):
        noise = self.fresh(x.shape)
        return pointwise.cast(reductions.ArgExtremum(self.dim(x), True)(x + noise), x.dtype)

    def step_cumsum(self, x):
        return reductions.Cumsum(self.dim(x), self.random.random() < 0.5)(x) * 0.25

    def step_permute(self, x):
        return layout.permute(x, self.random.sample(range(x.ndim), x.ndim))

    def step_reshape(self, x):
        dim = self.dim(x)
        if dim + 1 < x.ndim and self.random.random() < 0.6:
            middle, end = [x.shape[dim] * x.shape[dim + 1]], dim + 2
        else:
            part = self.random.choice([n for n in range(1, 21) if x.shape[dim] % n == 0])
            middle, end = [part, x.shape[dim] // part], dim + 1
        return layout.reshape(x, [*x.shape[:dim], *middle, *x.shape[end:]])

    def step_slice(self, x):
        dim = self.dim(x)
        window = self.window(x.shape[dim])
        part = slicing.Slice(dim, *window)(x)
        choice = self.random.randrange(4)
        if choice == 0:
            return slicing.Pad(dim, *window, x.shape[dim])(part)
        return slicing.Update(dim, *window)(x, self.like(part)) if choice == 1 else part

    def step_concat(self, x):
        dim = self.dim(x)
        pieces = [
            x,
            self.like(x),
            slicing.narrow(x * 3, dim, 0, self.random.randint(1, x.shape[dim])),
        ]
        return slicing.concat(self.random.sample(pieces, self.random.randint(2, 3)), dim)

    def step_flip(self, x):
        return layout.Flip((self.dim(x),))(x)

    def step_diagonal(self, x):
        square = layout.Embed()(x)
        square = square + self.like(square)
        return layout.Diagonal()(square) if self.random.random() < 0.5 else square

    def step_basis(self, x):
        dim = self.dim(x)
        seeds = Basis(x.shape[dim], x.dtype, x.type.device)()
        shape = (*x.shape, x.shape[dim])
        return layout.broadcast_in_dim(seeds, shape, (dim, x.ndim)) * layout.broadcast_new_dims(
            x, shape, (x.ndim,)
        )

    def step_index(self, x):
        dim = self.dim(x)
        shape = [*x.shape[:dim], *self.random.sample(self.lengths, self.random.randint(0, 1))]
        index = self.indices(shape, x.shape[dim])
        picked = indexing.Gather(dim)(x, index)
        choice = self.random.randrange(3)
        if choice == 0:
            return indexing.ScatterAdd(dim, x.shape)(picked, index)
        # Duplicates write equal values, so it does not matter which of them wins.
        return indexing.Scatter(dim)(x, picked * 2, index) if choice == 1 else picked

    def step_matrix(self, x):
        b = layout.broadcast_new_dims(x, (*x.shape, 2), (x.ndim,))
        n, stack = x.shape[-1], range(x.ndim - 1)
        if n > 21:
            return x
        v = pointwise.tanh(x)
        a = contract(v, [*stack, "i"], v, [*stack, "j"], [*stack, "i", "j"]) + layout.Embed()(
            v * v + 1
        )
        choice = self.random.randrange(6)
        if choice == 0:
            return linalg.Cholesky().emit(a)[0]
        if choice == 1:
            return linalg.TriangularSolve(self.random.random() < 0.5)(a, b)
        a = layout.Flip((x.ndim,))(a)
        if choice == 2:
            return pointwise.mul(*linalg.Slogdet().emit(a))
        return linalg.Solve().emit(a, b)[0] if choice == 3 else linalg.inverse(a)

    def graph(self):
        steps = [getattr(self, name) for name in dir(self) if name.startswith("step_")]
        steps += [self.step_binary, self.step_weights, self.step_contract, self.step_outer]
        with self.builder:
            for _ in range(2):
                shape = self.random.sample(self.lengths, self.random.randint(0, 2))
                shape.insert(self.random.choice([0, 0, 0, len(shape)]), self.batch)
                shape = [self.batch, 13, self.random.choice([13, 16])] if self.long else shape
                self.values.append(self.fresh(shape))
            for _ in range(self.random.randint(3, 14)):
                x = self.pick()
                if x.ndim and (y := self.random.choice(steps)(x)).type.size <= _LARGEST:
                    self.values.append(y)
            outputs = dict.fromkeys([self.values[-1], self.pick(), self.pick()])
            return self.builder.finish([layout.Copy()(y) for y in outputs])


def random_graph(seed, dtype=torch.float64, long=False, device="cpu"):
    """A graph and its inputs. If `long`, each example starts as a matrix whose axes are loops."""
    generator = _Generator(seed, dtype, long, device)
    return generator.graph(), generator.tensors
