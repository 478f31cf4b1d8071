"""A physics-informed network that solves a Poisson problem on the unit square.

The network is given only the source term inside the square and the values on its boundary. It is
trained by Levenberg-Marquardt, which needs the parameter gradient of the residual at every point.
That is a third derivative, `vmap(grad(laplacian))`.
"""

import argparse
from math import pi

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import trange

import plait


def solution(points):
    x, y = points.unbind(-1)
    return torch.sin(pi * x) * torch.sin(2 * pi * y) + x * y * y


def source(points):
    """Return -∇² of the solution, in closed form."""
    x, y = points.unbind(-1)
    return 5 * pi**2 * torch.sin(pi * x) * torch.sin(2 * pi * y) - 2 * x


def make_residuals(net, inside, edge):
    """Return a function from parameters to all the residuals and their Jacobian."""

    def u(params, point):
        return plait.functional_call(net, params, 2 * point - 1)[0]

    def equation(params, point):
        return plait.laplacian(u, argnums=1)(params, point) + source(point)

    def boundary(params, point):
        return 30 * (u(params, point) - solution(point))  # scaled to match `equation`

    def rows(residual, params, points):
        grads, values = plait.vmap(plait.grad_and_value(residual), (None, 0))(params, points)
        return values, torch.cat([grad.flatten(1) for grad in grads.values()], 1)

    def residuals(params):
        blocks = rows(equation, params, inside), rows(boundary, params, edge)
        return tuple(torch.cat(parts) for parts in zip(*blocks))

    return residuals


def train(net, steps):
    """Fit `net`, and return the mean square residual after each step."""
    inside = torch.quasirandom.SobolEngine(2, scramble=True).draw(512)
    t = torch.linspace(0, 1, 33)[:-1]
    sides = [(t, 0 * t), (1 + 0 * t, t), (1 - t, 1 + 0 * t), (0 * t, 1 - t)]
    residuals = make_residuals(net, inside, torch.cat([torch.stack(side, 1) for side in sides]))

    params = dict(net.named_parameters())

    @plait.compile
    def step(values, jacobian, damping):
        """Try a damped Gauss-Newton step, and keep it if it lowers the residual."""
        curvature = jacobian.T @ jacobian + damping * torch.eye(jacobian.shape[1])
        change = torch.linalg.solve(curvature, values @ jacobian)
        changes = change.split([param.numel() for param in params.values()])
        trial = {name: p - own.view_as(p) for (name, p), own in zip(params.items(), changes)}
        new_values, new_jacobian = residuals(trial)
        is_better = new_values.norm() < values.norm()
        for name, param in params.items():
            param.copy_(torch.where(is_better, trial[name], param))
        kept, undone = (new_values, new_jacobian, damping / 3), (values, jacobian, damping * 4)
        return [torch.where(is_better, a, b) for a, b in zip(kept, undone)]

    (values, jacobian), damping, losses = residuals(params), torch.tensor(1e3), []
    for _ in (bar := trange(steps, desc="training")):
        values, jacobian, damping = step(values, jacobian, damping)
        losses.append(values.square().mean().item())
        bar.set_postfix(loss=f"{losses[-1]:.1e}", refresh=False)
    return losses


def plot(losses, found, exact, path):
    figure, (curve, *maps) = plt.subplots(1, 3, figsize=(13, 3.6), layout="constrained")
    curve.semilogy(losses)
    curve.set(xlabel="step", title="mean square residual")
    for axes, title, field in zip(maps, ["network", "network - exact"], [found, found - exact]):
        limit = field.abs().max()
        style = {"origin": "lower", "extent": (0, 1, 0, 1), "cmap": "RdBu_r"}
        figure.colorbar(axes.imshow(field.T.numpy(), vmin=-limit, vmax=limit, **style))
        axes.set(xlabel="x", ylabel="y", title=title)
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="poisson.png", help="where to save the plot")
    args = parser.parse_args(argv)

    torch.set_default_dtype(torch.float64)
    torch.manual_seed(args.seed)
    net = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 1))
    losses = train(net.requires_grad_(False), args.steps)

    ticks = torch.linspace(0, 1, 201)
    grid = torch.stack(torch.meshgrid(ticks, ticks, indexing="ij"), -1)
    found, exact = net(2 * grid - 1)[..., 0], solution(grid)
    error = ((found - exact).norm() / exact.norm()).item()
    plot(losses, found, exact, args.plot)
    print(f"Relative L2 error against the closed form, on a 201 x 201 grid: {error:.1e}")
    return error


if __name__ == "__main__":
    main()
