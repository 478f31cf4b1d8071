"""One call of each transform, on a 3 by 3 matrix of any device."""

import torch
from torch import nn

import plait


def energy(x):
    y = torch.cat([x[x.argmax(0)[0]][None], x[1:].softmax(0) * 0.5]).triu() + x.cumsum(0)
    y[0, 1] = x.amax()
    return torch.linalg.slogdet(y @ x)[1] + y.relu().norm()


def field(x):
    return (x.roll(1, 0) * x).tanh() + x.flip(1)


def halved(x):
    return plait.while_loop(lambda y: y.norm() > 1, lambda y: (y / 2,), (x,))[0].sum()


def branching(x):
    return plait.cond(x.sum() > 0, energy, torch.sum, (x,))


LAYER = nn.Linear(3, 3, device="meta")


def with_weight(x):
    state = {"weight": x, "bias": x[0]}
    return plait.functional_call(LAYER, state, x).tanh().sum()


def written(x):
    return x.clone().mul_(2).view(-1)


TRANSFORMS = {
    "vmap": plait.vmap(torch.sin, chunk_size=2),
    "chunk_vmap": plait.chunk_vmap(torch.sin),
    "grad": plait.grad(energy),
    "grad_and_value": plait.grad_and_value(energy),
    "jacrev": plait.jacrev(energy, chunk_size=2),
    "jacfwd": plait.jacfwd(energy),
    "hessian": plait.hessian(energy),
    "jvp": lambda x: plait.jvp(energy, (x,), (x,)),
    "vjp": lambda x: plait.vjp(energy, x)[1](x.sum()),
    "linearize": lambda x: plait.linearize(energy, x)[1](x),
    "hvp": lambda x: plait.hvp(energy, (x,), (x,)),
    "laplacian": plait.laplacian(energy),
    "value_grad_laplacian": plait.value_grad_laplacian(energy),
    "hessdiag": plait.hessdiag(energy),
    "jacdiag": plait.jacdiag(field),
    "divergence": plait.divergence(field),
    "sparse_jacobian": lambda x: plait.sparse_jacobian(field)(x).values(),
    "sparse_hessian": lambda x: plait.sparse_hessian(lambda x: field(x).sum())(x).values(),
    "scan": plait.grad(lambda x: plait.scan(lambda c, y: (c * y, c), x[0], x)[1].sum()),
    "functional_call": plait.grad(with_weight),
    "functionalize": plait.functionalize(written),
    "rearrange": lambda x: plait.rearrange(x, "a b -> (b a)"),
    "compile": plait.compile(plait.grad(energy)),
}
# These read values, which `meta` tensors do not have.
CONTROL = {
    "cond": plait.grad(branching),
    "switch": lambda x: plait.switch(x[0].argmax(), [torch.sin, torch.cos, field], (x,)),
    "while_loop": plait.grad(halved),
}
ALL = TRANSFORMS | CONTROL


def leaves(result):
    return list(result) if isinstance(result, tuple) else [result]
