"""Functions in every style that users write. Many rules are not the true derivative, on purpose."""

import functools

import numpy as np
import torch
from torch.autograd import Function
from torch.autograd.function import once_differentiable


class Surrogate(Function):
    @staticmethod
    def forward(ctx, x, sharpness):
        ctx.sharpness = sharpness
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        return cotangent * (ctx.sharpness * x).sigmoid(), None


class SavesOutput(Function):
    @staticmethod
    def forward(x, scale=2):
        return x.exp()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.scale = inputs[1]
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, cotangent):
        return ctx.scale * cotangent * ctx.saved_tensors[0], None


class SavesIntermediate(Function):
    """For autograd, what forward computed is a constant."""

    @staticmethod
    def forward(ctx, x):
        ctx.x, ctx.slope = x, x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.slope * ctx.x


class Reversal(Function):
    @staticmethod
    def forward(ctx, x, strength):
        ctx.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(ctx, cotangent):
        return -ctx.strength * cotangent, None


class Identity(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * ctx.saved_tensors[0].cos()


class Recursive(Function):
    @staticmethod
    def forward(ctx, x, level):
        ctx.level = level
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * (ctx.level + Recursive.apply(*ctx.saved_tensors, ctx.level + 1)), None


class Dirty(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.tanh_())
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * (2 - ctx.saved_tensors[0] ** 2)


class Several(Function):
    """Results of every kind, and a gradient that autograd must sum to its input's shape."""

    @staticmethod
    def forward(ctx, x, shift, unused):
        values, order = (x + shift).sort()
        size = x.abs()
        ctx.mark_non_differentiable(order, size)
        ctx.save_for_backward(x, order)
        return values, order, "sorted", size, x * x

    @staticmethod
    def backward(ctx, of_values, of_order, of_text, of_size, of_square):
        x, order = ctx.saved_tensors
        assert of_text is None
        placed = torch.zeros_like(x).scatter(0, order, of_values)
        return placed + 3 * x * of_square + of_size, 2 * placed, None


class Lazy(Function):
    """It tells a cotangent that is missing from one that is zero."""

    @staticmethod
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x)
        return x.sin(), x.cos()

    @staticmethod
    def backward(ctx, of_sine, of_cosine):
        (x,) = ctx.saved_tensors
        if of_cosine is None:
            return None if of_sine is None else of_sine * x
        return of_cosine * x.exp() + (0 if of_sine is None else of_sine * x)


class MaskedInPlace(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        result = torch.empty_like(x)
        torch.clamp(x, min=0, out=result)
        return result

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        slope = cotangent.clone()
        slope[x < 0] = 0
        return slope.mul_(x)


class Branching(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.sign = 1 if x.sum() > 0 else -1
        return ctx.sign * x

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        return ctx.sign * cotangent * (x.sin() if x[0] > 0 else x.cos())


class Recomputing(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.softmax(0)

    @staticmethod
    def backward(ctx, cotangent):
        (x,) = ctx.saved_tensors
        with torch.enable_grad():
            return torch.autograd.grad((2 * x).softmax(0), x, cotangent, create_graph=True)


class NumpySine(Function):
    @staticmethod
    def forward(ctx, x, phase):
        ctx.phase = phase
        ctx.save_for_backward(x)
        return torch.from_numpy(np.sin(x.detach().numpy() + phase))

    @staticmethod
    def backward(ctx, cotangent):
        return 2 * cotangent * NumpySine.apply(*ctx.saved_tensors, ctx.phase + 1), None


class NumpyForward(Function):
    @staticmethod
    def forward(x):
        return torch.from_numpy(np.cumsum(np.tanh(x.detach().numpy())))

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs, output)

    @staticmethod
    def backward(ctx, cotangent):
        x, y = ctx.saved_tensors
        return cotangent.flip(0) * x.cos() * y


class NumpyDirty(Function):
    @staticmethod
    def forward(ctx, x):
        array = x.detach().numpy()
        np.tanh(array, out=array)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x)
        return x

    backward = Dirty.backward


class NumpyBackward(Function):
    """Autograd sees only one of the two terms of its backward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, cotangent):
        hidden = ctx.saved_tensors[0].detach().numpy() * cotangent.detach().numpy()[::-1]
        return torch.from_numpy(hidden)


class HalfHidden(NumpyBackward):
    @staticmethod
    def backward(ctx, cotangent):
        return NumpyBackward.backward(ctx, cotangent) + cotangent


class Once(Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    @once_differentiable
    def backward(ctx, cotangent):
        return 3 * cotangent * ctx.saved_tensors[0]


class NumpyOnce(Once):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2)


class WritesOut(Once):
    @staticmethod
    def backward(ctx, cotangent):
        with torch.no_grad():
            return torch.mul(cotangent, ctx.saved_tensors[0], out=torch.empty_like(cotangent))


class SkipsZeros(Once):
    """Python reads the cotangent's value."""

    @staticmethod
    def backward(ctx, cotangent):
        slopes = [x * c if c != 0 else x * 0 for x, c in zip(ctx.saved_tensors[0], cotangent)]
        return torch.stack(slopes)


@functools.lru_cache
def off_diagonal(size):
    return ~torch.eye(size, dtype=torch.bool)


@functools.lru_cache
def all_but_two(size):
    mask = off_diagonal(size)
    return mask[:, None, :] & mask[None, :, :]


def _svd_with_sign(a):
    u, s, vh = torch.linalg.svd(a)
    return u, s, vh, torch.linalg.det(u).sign() * torch.linalg.det(vh).sign()


class Determinant(Function):
    """Smooth at singular matrices, because no singular value is ever divided by."""

    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        _, s, _, sign = _svd_with_sign(a)
        return sign * s.prod()

    @staticmethod
    def backward(ctx, cotangent):
        return cotangent * Cofactors.apply(*ctx.saved_tensors)


class Cofactors(Function):
    @staticmethod
    def forward(ctx, a):
        ctx.save_for_backward(a)
        u, s, vh, sign = _svd_with_sign(a)
        middle = torch.zeros(len(a), len(a))
        middle.diagonal().copy_(torch.where(off_diagonal(len(a)), s, 1).prod(-1))
        return sign * u @ middle @ vh

    @staticmethod
    def backward(ctx, cotangent):
        return CofactorSlopes.apply(*ctx.saved_tensors, cotangent)


class CofactorSlopes(Function):
    @staticmethod
    def forward(ctx, a, cotangent):
        u, s, vh, sign = _svd_with_sign(a)
        size, rotated = len(a), u.mT @ cotangent @ vh.mT
        pairs = torch.where(all_but_two(size), s, 1).prod(-1) * off_diagonal(size)
        middle = torch.empty(size, size)
        middle[:] = -rotated.mT * pairs
        for i in range(size):
            middle[i, i] = pairs[i] @ rotated.diagonal()
        return sign * u @ middle @ vh


def _several(x):
    values, order, text, size, square = Several.apply(x, x.prod(), x.detach().long())
    assert text == "sorted" and not size.requires_grad
    return values * size + square[order]


def _dirty_view(function, x):
    y = x.sin()
    function.apply(y[1:])
    return y


# Each maps a vector to one like it.
SMOOTH = {
    "old_style": lambda x: Surrogate.apply(x, 1.5),
    "saved_output": SavesOutput.apply,
    "attributes": SavesIntermediate.apply,
    "returns_a_view": lambda x: Reversal.apply(x, 0.5),
    "returns_its_input": Identity.apply,
    "recursive": lambda x: Recursive.apply(x, 0),
    "dirty": lambda x: Dirty.apply(2 * x),
    "dirty_view": functools.partial(_dirty_view, Dirty),
    "several_results": _several,
    "one_cotangent": lambda x: Lazy.apply(x)[1],
    "both_cotangents": lambda x: torch.mul(*Lazy.apply(x)),
    "writes": MaskedInPlace.apply,
    "branches": Branching.apply,
    "autograd_in_backward": Recomputing.apply,
    "numpy": lambda x: NumpySine.apply(x, 0),
    "numpy_forward": NumpyForward.apply,
    "numpy_dirty": functools.partial(_dirty_view, NumpyDirty),
}
FIRST_ORDER = {
    "numpy_backward": NumpyBackward.apply,
    "half_hidden": HalfHidden.apply,
    "once": Once.apply,
    "numpy_once": NumpyOnce.apply,
    "out_in_backward": WritesOut.apply,
    "reads_cotangent": SkipsZeros.apply,
}
