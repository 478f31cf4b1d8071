"""Whole runs for `training.py`, in ordinary PyTorch. Sizes and numbers change from step to step.

A run builds a model, and returns its step, an endless iterator of the step's arguments, and the
tensors that the step updates. The step returns one number.
"""

import itertools
import math

import torch
from torch import nn
from torch.nn import functional as F


def perceptron(*widths, activation=nn.Tanh):
    layers = [nn.Linear(widths[0], widths[1])]
    for inputs, outputs in itertools.pairwise(widths[1:]):
        layers += [activation(), nn.Linear(inputs, outputs)]
    return nn.Sequential(*layers)


def derivative(y, x):
    return torch.autograd.grad(y, x, torch.ones_like(y), create_graph=True)[0]


def between(low, high):
    return int(torch.randint(low, high + 1, ()))


def classifier():
    """A 16-64-64-4 network under AdamW, with clipping, a one-cycle schedule and uneven batches."""
    net, teacher = perceptron(16, 64, 64, 4, activation=nn.GELU), torch.randn(16, 4)
    optimizer = torch.optim.AdamW(net.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=10_000)

    def step(x, labels):
        optimizer.zero_grad()
        loss = F.cross_entropy(net(x), labels)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    def batches():
        while True:
            x = torch.randn(between(32, 96), 16)
            yield x, (x @ teacher).argmax(1)
            schedule.step()

    return step, batches(), list(net.parameters())


def forces():
    """A potential of learnt densities, fitted to the forces on 60 to 140 atoms."""
    radial = perceptron(1, 32, 16, activation=nn.SiLU)
    readout = perceptron(16, 32, 1, activation=nn.SiLU)
    params = [*radial.parameters(), *readout.parameters()]
    optimizer = torch.optim.Adam(params, lr=2e-3, eps=1e-5)

    def step(positions, pairs, target):
        optimizer.zero_grad()
        positions = positions.detach().requires_grad_()
        r = (positions[pairs[:, 0]] - positions[pairs[:, 1]]).norm(dim=1, keepdim=True)
        shares = radial(r) * (1 - r).square()
        density = shares.new_zeros(len(positions), 16).index_add(0, pairs[:, 0], shares)
        loss = F.mse_loss(-derivative(readout(density), positions), target)
        loss.backward()
        optimizer.step()
        return loss.detach()

    def batches():
        while True:
            positions = 3 * torch.rand(between(60, 140), 3)
            apart = positions[:, None] - positions
            r = apart.norm(dim=2)
            repulsion = (apart * (1 - r).relu()[..., None]).sum(1)
            yield positions, ((r > 0) & (r < 1)).nonzero(), repulsion

    return step, batches(), params


def burgers():
    """A physics-informed network for Burgers' equation, on 1500 to 2500 new points at each step."""
    net = perceptron(2, 24, 24, 24, 1)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3, eps=1e-5)

    def step(points, viscosity):
        optimizer.zero_grad()
        points = points.detach().requires_grad_()
        t, x = points.unbind(1)
        u = t * (1 - x * x) * net(points)[:, 0] - torch.sin(math.pi * x)
        u_t, u_x = derivative(u, points).unbind(1)
        loss = (u_t + u * u_x - viscosity * derivative(u_x, points)[:, 1]).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    def batches():
        for count in itertools.count():
            t, x = torch.rand(2, between(1500, 2500))
            yield torch.stack([t, 2 * x - 1], 1), 0.01 + 0.1 * 0.99**count

    return step, batches(), list(net.parameters())


def langevin():
    """Five Langevin moves of 1024 particles in a learnt energy, at a falling temperature."""
    energy, particles = perceptron(4, 32, 32, 1).requires_grad_(False), torch.randn(1024, 4)

    def step(kicks, temperature):
        x = particles
        for kick in kicks:
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad(energy(x).sum() + x.square().sum() / 2, x)
            x = x.detach() - 0.05 * slope + (0.1 * temperature) ** 0.5 * kick
        particles.copy_(x)
        return particles.square().mean()

    batches = ((torch.randn(5, 1024, 4), 0.5 + 0.98**count) for count in itertools.count())
    return step, batches, [particles]


RUNS = {build.__name__: build for build in (classifier, forces, burgers, langevin)}
