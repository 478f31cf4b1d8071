"""Ground states by variational Monte Carlo, with a neural network inside a determinant.

    python examples/monte_carlo.py helium
    python examples/monte_carlo.py helium --adam 0.03
    torchrun --nproc-per-node 2 examples/monte_carlo.py lithium

The physics is written for one walker, which is one sample of the positions of all particles. plait
takes the Laplacian and the parameter gradient, batches them over the walkers, and compiles each
step of training as a whole. Everything is in atomic units.
"""

import argparse
from dataclasses import dataclass
from functools import partial

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector
from tqdm import trange

import plait
import plait.distributed


@dataclass(frozen=True)
class System:
    spins: tuple[int, ...]
    dimensions: int
    charge: int  # of the nucleus; 0 means free particles in a harmonic trap
    exact: float


SYSTEMS = {
    "trap": System((1, 1, 1, 1), dimensions=1, charge=0, exact=4**2 / 2),
    "helium": System((1, -1), dimensions=3, charge=2, exact=-2.903724),
    "lithium": System((1, 1, -1), dimensions=3, charge=3, exact=-7.478060),
}


def separations(x):
    """Return the matrix of pair distances. Its diagonal is 1, as sqrt has no derivative at 0."""
    return ((x[:, None] - x).square().sum(-1) + torch.eye(len(x))).sqrt()


def rounded(r):
    """Return a distance with slope 1 far away and 0 at 0, so that features of it add no cusp."""
    return r * r / (1 + r)


class Wavefunction(nn.Module):
    """log|ψ|, where ψ is a determinant of orbitals that each depend on all the particles."""

    def __init__(self, system, width=16, pair_width=8):
        super().__init__()
        self.charge = system.charge
        self.register_buffer("spins", torch.tensor(system.spins, dtype=torch.get_default_dtype()))
        self.pair = nn.Linear(4, pair_width)
        self.first = nn.Linear(3 + pair_width, width)
        self.second = nn.Linear(width, width)
        self.orbitals = nn.Linear(width, len(system.spins))
        # Start from the envelopes alone. Random orbitals have spurious nodes, which training is
        # slow to remove.
        nn.init.zeros_(self.orbitals.weight)
        nn.init.ones_(self.orbitals.bias)
        if system.charge:
            shell = (self.spins[:, None] == self.spins).tril().sum(1)
            self.log_decay = nn.Parameter((system.charge / shell**2).log())
        else:
            # Trained centres would merge, and the determinant would lose its precision.
            self.register_buffer("centres", torch.linspace(-1, 1, len(system.spins)))

    def envelopes(self, x, r):
        """Return each orbital's decay: exponential around a nucleus, or Gaussian in the trap."""
        if self.charge:
            return torch.exp(-rounded(r)[:, None] * self.log_decay.exp())
        return torch.exp(-(x - self.centres).square() / 2)

    def forward(self, x):
        r, apart, others = x.norm(dim=1), separations(x), 1 - torch.eye(len(x))
        alike = (self.spins[:, None] == self.spins).to(x.dtype)
        place = rounded(r) if self.charge else x[:, 0]
        pairs = torch.broadcast_tensors(rounded(apart), place[:, None], place, alike)
        felt = (self.pair(torch.stack(pairs, -1)).tanh() * others[..., None]).sum(1)
        own = torch.stack([place, torch.log1p(r * r), self.spins], -1)
        h = self.first(torch.cat([own, felt], 1)).tanh()
        h = h + self.second(h).tanh()
        # Orbital j has the spin of particle j, so `alike` leaves one block for each spin.
        matrix = self.orbitals(h) * self.envelopes(x, r) * alike
        log_psi = torch.linalg.slogdet(matrix)[1]
        if not self.charge:
            return log_psi
        # Kato's cusps cancel the infinities of the Coulomb energy where two charges meet.
        repulsion = (others * (2 - alike) / 8 * apart / (1 + apart)).sum()
        return log_psi + repulsion - self.charge * (r / (1 + r)).sum()


def potential(system, x):
    if not system.charge:
        return x.square().sum() / 2
    return (1 / separations(x)).triu(1).sum() - system.charge * (1 / x.norm(dim=1)).sum()


def local_energy(system, net, x):
    """Return Hψ/ψ at `x`. It is the same everywhere if ψ is exact."""
    _, slope, curvature = plait.value_grad_laplacian(net)(x)
    return potential(system, x) - (curvature + slope.square().sum()) / 2


def score(net, x):
    """Return the gradient of log|ψ| with respect to all the parameters, as one vector."""
    grads = plait.grad(plait.functional_call, 1)(net, dict(net.named_parameters()), x)
    return parameters_to_vector(grads.values())


def metropolis(net, x, moves=10):
    """Return the walker after `moves` Metropolis steps, whose stationary distribution is ψ²."""

    def move(state, stride):
        x, log_psi = state
        trial = x + stride * torch.randn_like(x)
        trial_log_psi = net(trial)
        accept = torch.rand(()).log() < 2 * (trial_log_psi - log_psi)
        return (torch.where(accept, trial, x), torch.where(accept, trial_log_psi, log_psi)), None

    # A random step size for each particle and move suits both inner and outer shells.
    strides = 0.05 * 30 ** torch.rand(moves, len(x), 1)
    (x, _), _ = plait.scan(move, (x, net(x)), strides)
    return x


def deviations(energies):
    """Return the local energies less their mean, clipped: walkers near a node give outliers."""
    spread = 5 * (energies - energies.median()).abs().mean()
    energies = energies.clamp(energies.median() - spread, energies.median() + spread)
    return energies - energies.mean()


def reconfiguration(scores, energies, previous, damping=1e-4, momentum=0.9):
    """Return the stochastic reconfiguration update, which approximates a step in imaginary time.

    It is a natural gradient, whose metric is the covariance of the scores. Conjugate gradients need
    only products with that matrix. They solve for a correction to `momentum * previous`.
    """
    scores, guess = (scores - scores.mean(0)).double(), momentum * previous
    force = (-deviations(energies) - scores @ guess.double()) @ scores / len(scores)

    def metric(v):
        return scores @ v @ scores / len(scores) + damping * v

    return guess + plait.linear_solve(metric, force, method="cg", tol=1e-3).to(guess.dtype)


def by_reconfiguration(params):
    """Return a function that updates `params`, given the scores, energies and a decay factor."""
    change = torch.zeros_like(parameters_to_vector(params))

    def update(scores, energies, decay):
        change.copy_(reconfiguration(scores, energies, change))
        step = (0.2 / change.norm()).clamp(max=0.15 * decay) * change  # its norm is at most 0.2
        for param, own in zip(params, plait.tree.ravel(params)[1](step)):
            param.add_(own)

    return update


def by_adam(rate, params):
    """Like `by_reconfiguration`, for Adam on the gradient of the energy."""
    optimizer = torch.optim.Adam(params)

    def update(scores, energies, decay):
        gradient = 2 * deviations(energies) @ scores / len(scores)
        for param, own in zip(params, plait.tree.ravel(params)[1](gradient)):
            param.grad = own
        optimizer.param_groups[0]["lr"] = rate * decay
        optimizer.step()

    return update


def smoothed(series, window=20):
    """Return the median of each `window` steps in a row."""
    return series.unfold(0, min(window, len(series)), 1).median(1).values


def steps_to_match(variances, other):
    """Return after how many steps `variances` are as low as the `other` run's ever get, or None."""
    is_lower = (smoothed(variances) <= smoothed(other).min()).tolist()
    return len(variances) - len(is_lower) + 1 + is_lower.index(True) if any(is_lower) else None


def blocked_error(series):
    """Return the standard error of the mean of an autocorrelated series, by blocking.

    Repeatedly averaging neighbouring pairs raises the naive error until the blocks are independent.
    The result is the largest error over the block sizes that leave at least 32 blocks.
    """
    errors = [series.std() / len(series) ** 0.5]
    while len(series) >= 64:
        series = series[: len(series) // 2 * 2].view(-1, 2).mean(1)
        errors.append(series.std() / len(series) ** 0.5)
    return max(errors).item()


def over_walkers(fn, *fixed):
    """Batch `fn` over the walkers and compile it. Under torchrun each process computes a shard."""
    return plait.compile(plait.distributed.vmap(partial(fn, *fixed), randomness="different"))


def solve(system, optimizer, steps, walkers, measurements, quiet):
    """Train a wavefunction.

    Return the local energy's mean and variance at each step, and then its means in a later run.
    """
    net = Wavefunction(system).requires_grad_(False)
    walk, scores = over_walkers(metropolis, net), over_walkers(score, net)
    energies = over_walkers(local_energy, system, net)
    update = optimizer(list(net.parameters()))

    def equilibrated():
        """Return the walkers of a new Markov chain, after a burn-in."""
        x = torch.randn(walkers, len(system.spins), system.dimensions)
        for _ in range(100):
            x = walk(x)
        return x

    @plait.compile
    def train(x, decay):
        x = walk(x)
        local = energies(x)
        update(scores(x), local, decay)
        return x, torch.stack([local.mean(), local.var()])

    x, training = equilibrated(), []
    for step in trange(steps, desc="training", disable=quiet):
        x, moments = train(x, 1 / (1 + 4 * step / steps))
        training.append(moments)
    x, measured = equilibrated(), []
    for _ in trange(measurements, desc="measuring", disable=quiet):
        x = walk(x)
        measured.append(energies(x).double().mean())
    return *torch.stack(training).T, torch.stack(measured)


def plot(name, training, energy, error, path):
    figure, axes = plt.subplots(layout="constrained")
    excess = 1e3 * (training - SYSTEMS[name].exact)
    axes.plot(excess, ".", markersize=2, label="training")
    final = 1e3 * (energy - SYSTEMS[name].exact)
    axes.errorbar(len(training), final, 1e3 * error, fmt="o", label="new run after training")
    axes.axhline(0, color="black", linewidth=0.8, label="exact")
    axes.set_yscale("symlog", linthresh=10)
    axes.set(xlabel="step", ylabel="energy above the exact one (mHa)", title=name)
    axes.legend()
    figure.savefig(path)


def print_comparison(system, variances, adam_variances, adam_measured):
    """Compare by the variance of the local energy, a less noisy measure than its mean."""
    difference, error = adam_measured.mean() - system.exact, blocked_error(adam_measured)
    ours, theirs = (smoothed(x).min() for x in (variances, adam_variances))
    print(f"with Adam   {1e3 * difference:10.3f} ± {1e3 * error:.3f} mHa")
    print(f"variance    {ours:10.1e} Ha², and with Adam {theirs:.1e}")
    if steps := steps_to_match(variances, adam_variances):
        print(f"Reconfiguration takes {steps} steps to reach Adam's best of {len(variances)}.")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--steps", type=int, default=1000, help="steps of training")
    parser.add_argument("--measurements", type=int, default=2048, help="steps after training")
    parser.add_argument("--walkers", type=int, default=256)
    parser.add_argument("--adam", type=float, metavar="RATE", help="also train by Adam, to compare")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="monte_carlo.png", help="where to save the plot")
    args = parser.parse_args(argv)

    if dist.is_torchelastic_launched():
        dist.init_process_group("gloo")
    quiet = dist.is_initialized() and dist.get_rank() > 0
    system = SYSTEMS[args.system]

    def run(optimizer):
        torch.manual_seed(args.seed)
        return solve(system, optimizer, args.steps, args.walkers, args.measurements, quiet)

    training, variances, measured = run(by_reconfiguration)
    adam = run(partial(by_adam, args.adam)) if args.adam else None
    if dist.is_initialized():
        dist.destroy_process_group()
    if quiet:
        return None

    energy, error = measured.mean().item(), blocked_error(measured)
    plot(args.system, training, energy, error, args.plot)
    print(f"energy      {energy:10.6f} ± {error:.6f} Ha")
    print(f"exact       {system.exact:10.6f} Ha")
    print(f"difference  {1e3 * (energy - system.exact):10.3f} ± {1e3 * error:.3f} mHa")
    if adam:
        print_comparison(system, variances, *adam[1:])
    return energy, error


if __name__ == "__main__":
    main()
