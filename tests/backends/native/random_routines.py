"""Seeded random graphs that mix sorts, exponentials and QR with the steps of `random_graphs`.

`PYTHONPATH=tests python -m backends.native.random_routines START STOP` checks a range of seeds.
"""

import sys

import torch
from backends.native.harness import TARGETS, assert_matches_aten
from backends.native.random_graphs import _Generator

from plait.backends.native.partition import cost
from plait.ops import layout, pointwise
from plait.ops.exponential import MatrixExp
from plait.ops.order import KthValue, Median, Put, Sort, Take, TopK
from plait.ops.qr import Qr


class _RoutineGenerator(_Generator):
    def _ranking(self, x):
        dim, flag = self.dim(x), self.random.random() < 0.5
        k = self.random.randint(1, x.shape[dim])
        return self.random.choice(
            [Sort(dim, flag), TopK(dim, k, flag), KthValue(dim, k), Median(dim, flag)]
        )

    def _matrices(self, x, columns):
        """Matrices with the last axis of `x` as their rows, and elements between -1 and 1."""
        wide = layout.broadcast_new_dims(x, (*x.shape, columns), (x.ndim,))
        return pointwise.tanh(wide + self.like(wide))

    def step_rank(self, x):
        return self._ranking(x).emit(x)[0]

    def step_move(self, x):
        # Rounding could reorder computed values, so the indices come from an input.
        op = self._ranking(x)
        indices = op.emit(self.fresh(x.shape))[1]
        taken = Take(op.dim)(x, indices)
        return self.random.choice([taken, Put(op.dim, x.shape[op.dim])(taken, indices)])

    def step_exponential(self, x):
        if (n := x.shape[-1]) > 16:
            return self.step_rank(x)
        return MatrixExp()(
            *[self._matrices(x, n) * (3 / n) for _ in range(self.random.randint(1, 3))]
        )

    def step_factorise(self, x):
        if x.shape[-1] > 21:
            return self.step_rank(x)
        a = self._matrices(x, self.random.choice([1, 2, 5, 13]))
        # A heavy diagonal keeps rounding from changing a sign.
        a += pointwise.identity_matrices(a.type) * max(8, *a.shape[-2:])
        return self.random.choice(Qr(self.random.random() < 0.3).emit(a))

    def graph(self):
        """Make about half of the steps routines."""
        own = [name for name in vars(_RoutineGenerator) if name.startswith("step_")]
        for name in own:
            vars(self).update({f"{name}{i}": getattr(self, name) for i in range(4)})
        return super().graph()


def random_routines(seed, dtype, device="cpu"):
    """Return a graph and its inputs."""
    generator = _RoutineGenerator(seed, dtype, False, device)
    return generator.graph(), generator.tensors


def check_seed(seed):
    dtype, tolerance = (torch.float32, 3e-3) if seed % 2 else (torch.float64, 1e-8)
    target = list(TARGETS.values())[seed % 3]
    assert_matches_aten(*random_routines(seed, dtype), target, tolerance)


if __name__ == "__main__":
    cost.ATEN_CALL = 1e9  # so that even tiny graphs become kernels
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, end=" ", flush=True)
        check_seed(seed)
