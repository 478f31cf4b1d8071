"""Lowerings of convolution and of its backward formula."""

from collections.abc import Sequence
from typing import Any

from plait.ir import Type, Value
from plait.ops.constants import full
from plait.ops.convolution import Convolve, Role
from plait.ops.layout import broadcast_in_dim, reduce_sum
from plait.ops.slicing import Pad, narrow
from plait.tracing.aten.rules.registry import lowers


class _Convolution:
    """The input, kernel and output of one call, any of which can be found from the other two.

    A convolution maps a signal to a response. In a transposed one, the input has the response's
    role and the output has the signal's.
    """

    def __init__(
        self, x: Value, kernel: Value, y: Type, window: Sequence[Any], transposed: bool, groups: int
    ) -> None:
        rank = kernel.ndim - 2
        stride, padding, dilation = (tuple(n) * (rank // len(n)) for n in window)
        self.roles = [Role.SIGNAL, Role.KERNEL, Role.RESPONSE][:: -1 if transposed else 1]
        self.types = dict(zip(self.roles, (x.type, kernel.type, y)))
        sides = zip(self.types[Role.SIGNAL].shape[2:], kernel.shape[2:], stride, padding, dilation)
        # With a large output padding, the signal's response is longer than the given tensor.
        lengths = [(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap in sides]
        shape = (*self.types[Role.RESPONSE].shape[:2], *lengths)
        self.op = Convolve(Role.RESPONSE, shape, stride, padding, dilation, groups)

    def find(self, position: int, tensors: Sequence[Any]) -> Value:
        """Compute the input (0), the kernel (1) or the output (2) from the other two `tensors`."""
        role, known = self.roles[position], dict(zip(self.roles, tensors))
        like = self.types[role]
        if any(type.size == 0 for type in self.types.values()):
            return full(like, 0)
        if role is Role.RESPONSE:
            result = self.op.solve_for(role, self.op.shape, known)
            for dim, length in enumerate(like.shape):
                result = narrow(result, dim, 0, length)
            return result
        for dim, (given, length) in enumerate(zip(known[Role.RESPONSE].shape, self.op.shape)):
            known[Role.RESPONSE] = Pad(dim, 0, given, 1, length)(known[Role.RESPONSE])
        return self.op.solve_for(role, like.shape, known)


@lowers("convolution.default", "_convolution.default")
def _convolution(out: Type, x: Value, kernel: Value, bias: Value | None, *settings: Any) -> Value:
    *window, transposed, _, groups = settings[:6]
    y = _Convolution(x, kernel, out, window, transposed, groups).find(2, (x, kernel, None))
    return y if bias is None else y + broadcast_in_dim(bias, out.shape, (1,))


@lowers("convolution_backward.default")
def _backward(out: Type, grad: Value, x: Value, kernel: Value, _: Any, *settings: Any) -> Any:
    *window, transposed, _, groups, wanted = settings
    convolution = _Convolution(x, kernel, grad.type, window, transposed, groups)
    found = [convolution.find(position, (x, kernel, grad)) for position in (0, 1)]
    found.append(reduce_sum(grad, [0, *range(2, grad.ndim)]))
    return [y if flag else None for y, flag in zip(found, wanted)]
