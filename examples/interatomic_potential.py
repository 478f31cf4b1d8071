"""A graph network that learns an interatomic potential from the forces in small molecules.

The molecules have 4 to 16 atoms of three elements, and their forces come from a known potential.
The network sees only those forces, so its loss holds a gradient. Every batch has another number of
atoms and of edges. The training step is ordinary PyTorch, with `plait.compile` around it.
"""

import argparse
import time
from typing import NamedTuple

import matplotlib.pyplot as plt
import torch
from torch import nn
from tqdm import trange

import plait

CUTOFF, BATCH, TRAINING, HELD_OUT = 3.0, 12, 1000, 100
RADII, DEPTHS = (0.5, 0.6, 0.7), (0.6, 1.0, 1.4)  # of each element


class Atoms(NamedTuple):
    """One molecule, or several as one graph. An edge joins two atoms within the cutoff."""

    species: torch.Tensor
    positions: torch.Tensor
    edges: torch.Tensor  # a row of senders and a row of receivers


def envelope(r):
    """Return a factor that falls smoothly from 1 to 0 at the cutoff."""
    return (1 - (r / CUTOFF).square()).square()


def true_energy(species, positions, edges):
    """Return the Gupta energy: atoms repel in pairs, and each is bound by all its neighbours."""
    senders, receivers = edges
    radii, depths = torch.tensor(RADII)[species], torch.tensor(DEPTHS)[species]
    r = (positions[senders] - positions[receivers]).norm(dim=-1)
    strain, weight = r / (radii[senders] + radii[receivers]) - 1, depths[senders] * envelope(r)
    density = torch.zeros(len(species)).index_add(0, receivers, weight * (-3 * strain).exp())
    return (0.1 * weight * (-6 * strain).exp()).sum() - (density + 0.01).sqrt().sum()


def forces(energy, atoms, create_graph=False):
    positions = atoms.positions.detach().requires_grad_()
    total = energy(atoms.species, positions, atoms.edges)
    return -torch.autograd.grad(total, positions, create_graph=create_graph)[0]


def random_molecule():
    """Return the atoms nearest to a random point in a cubic lattice, with random displacements."""
    count, ticks = int(torch.randint(4, 17, ())), torch.arange(-2.0, 3.0)
    sites = torch.cartesian_prod(ticks, ticks, ticks)
    nearest = (sites - torch.rand(3)).norm(dim=1).argsort()[:count]
    positions = 1.3 * sites[nearest] + 0.4 * torch.rand(count, 3)
    near = (torch.cdist(positions, positions) < CUTOFF).fill_diagonal_(False)
    return Atoms(torch.randint(len(RADII), (count,)), positions, near.nonzero().T)


def joined(molecules):
    """Return the molecules as one graph, with no edges between them."""
    species, positions, edges = zip(*molecules)
    starts = torch.tensor([0, *map(len, species)]).cumsum(0)
    edges = [own + start for own, start in zip(edges, starts)]
    return Atoms(torch.cat(species), torch.cat(positions), torch.cat(edges, 1))


def perceptron(inputs, hidden, outputs):
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


class Potential(nn.Module):
    """The total energy, by continuous-filter convolutions as in SchNet."""

    def __init__(self, width=32, gaussians=16, rounds=2):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, CUTOFF, gaussians))
        self.embedding = nn.Embedding(len(RADII), width)
        self.filters = nn.ModuleList(perceptron(gaussians, width, width) for _ in range(rounds))
        self.updates = nn.ModuleList(perceptron(width, width, width) for _ in range(rounds))
        self.readout = perceptron(width, width, 1)

    def forward(self, species, positions, edges):
        senders, receivers = edges
        r = (positions[senders] - positions[receivers]).norm(dim=-1, keepdim=True)
        basis, h = (-10 * (r - self.centres).square()).exp(), self.embedding(species)
        for filter_, update in zip(self.filters, self.updates):
            messages = h[senders] * filter_(basis) * envelope(r)
            h = h + update(torch.zeros_like(h).index_add(0, receivers, messages))
        return self.readout(h).sum()


def train(net, molecules, steps, wrap):
    """Fit `net` to the true forces. Return the loss and the seconds of each step."""
    optimizer = torch.optim.AdamW(net.parameters(), lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @wrap
    def step(atoms, target):
        optimizer.zero_grad()
        loss = (forces(net, atoms, create_graph=True) - target).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    losses, seconds = [], []
    for _ in (bar := trange(steps, desc="training")):
        atoms = joined([molecules[i] for i in torch.randperm(len(molecules))[:BATCH]])
        target = forces(true_energy, atoms)
        start = time.perf_counter()
        losses.append(step(atoms, target).item())
        seconds.append(time.perf_counter() - start)
        schedule.step()
        bar.set_postfix(loss=f"{losses[-1]:.1e}", atoms=len(target), refresh=False)
    return losses, torch.tensor(seconds)


def plot(losses, found, exact, path):
    figure, (curve, parity) = plt.subplots(1, 2, figsize=(9, 4), layout="constrained")
    curve.semilogy(losses)
    curve.set(xlabel="step", title="mean square error of the forces")
    parity.axline((0, 0), slope=1, color="black", linewidth=0.8)
    parity.plot(exact.flatten(), found.flatten(), ".", markersize=2)
    parity.set(xlabel="true force", ylabel="predicted force", title="held-out molecules")
    parity.set_aspect("equal")
    figure.savefig(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--eager", action="store_true", help="do not compile the step")
    parser.add_argument(
        "--plot", default="interatomic_potential.png", help="where to save the plot"
    )
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    net, molecules = Potential(), [random_molecule() for _ in range(HELD_OUT + TRAINING)]
    wrap = (lambda step: step) if args.eager else plait.compile
    losses, seconds = train(net, molecules[HELD_OUT:], args.steps, wrap)

    held_out = joined(molecules[:HELD_OUT])
    found, exact = forces(net, held_out), forces(true_energy, held_out)
    error = ((found - exact).norm() / exact.norm()).item()
    plot(losses, found, exact, args.plot)
    print(f"Median step: {1e3 * seconds.median():.1f} ms. All steps: {seconds.sum():.1f} s")
    print(f"Relative error of the forces in {HELD_OUT} held-out molecules: {error:.1%}")
    return error, losses


if __name__ == "__main__":
    main()
