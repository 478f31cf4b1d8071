"""Where expected values come from: Python loops, autograd and finite differences, never plait."""

import torch
from torch.autograd.functional import jacobian


def check(got, want, tol=1e-7):
    torch.testing.assert_close(got, want, rtol=tol, atol=tol, equal_nan=True)


def loop(fn, *batches):
    return torch.stack([fn(*example) for example in zip(*batches, strict=True)])


def derivative(fn, order=1):
    """The derivative of a function of one tensor, by autograd. New axes come last."""
    if order == 0:
        return fn
    return lambda x: jacobian(derivative(fn, order - 1), x, create_graph=True)


def finite_difference(fn, x, direction, step=1e-3):
    """The derivative along `direction`, with an error of the order of `step ** 4`."""
    near, far = (fn(x + h * direction) - fn(x - h * direction) for h in (step, 2 * step))
    return (8 * near - far) / (12 * step)


def weight_grads(scalar, module):
    return torch.autograd.grad(scalar, list(module.parameters()), materialize_grads=True)


def peak_bytes(fn):
    """The most that the CPU allocator hands out during a call, once caches are warm."""
    fn()
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        fn()
    held = peak = 0
    for event in sorted(profile.kineto_results.events(), key=lambda event: event.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    return peak
