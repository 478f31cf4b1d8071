"""Differentially private training (DP-SGD) on scikit-learn's handwritten digits, beside Opacus.

DP-SGD clips the gradient of each example, sums them and adds noise. Two copies of one network
are trained on the same batches with the same noise, one by plait and one by Opacus, so they should
stay equal. The noise is seeded only for this comparison. Reproducible noise gives no privacy.
"""

import argparse
import copy
import time

import matplotlib.pyplot as plt
import torch
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.grad_sample import wrap_model
from opacus.optimizers import DPOptimizer
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from tqdm import trange

import plait

BATCH, CLIP, RATE, DELTA, HELD_OUT = 256, 1.0, 0.5, 1e-5, 360


def make_network():
    return nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.Tanh(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16 * 3 * 3, 32),
        nn.Tanh(),
        nn.Linear(32, 10),
    )


def plait_step(net, noise, generator):
    """Return a function that trains `net` on one batch and returns its summed clipped gradients."""
    params = {name: param.detach() for name, param in net.named_parameters()}
    optimizer = torch.optim.SGD(net.parameters(), RATE)

    def loss(params, image, label):
        return cross_entropy(plait.functional_call(net, params, image[None])[0], label)

    def clipped(image, label):
        grads = plait.grad(loss)(params, image, label).values()
        norm = sum(grad.square().sum() for grad in grads).sqrt()
        return [grad * (CLIP / (norm + 1e-6)).clamp(max=1) for grad in grads]

    @plait.compile
    def step(images, labels):
        sums = [grads.sum(0) for grads in plait.vmap(clipped)(images, labels)]
        for param, total in zip(net.parameters(), sums):
            jitter = torch.normal(0, noise * CLIP, total.shape, generator=generator)
            param.grad = (total + jitter) / BATCH
        optimizer.step()
        return sums

    return step


def opacus_step(net, noise, generator, mode):
    """Return a function like that of `plait_step`, implemented with Opacus."""
    model = wrap_model(net, mode)
    optimizer = DPOptimizer(
        torch.optim.SGD(net.parameters(), RATE),
        noise_multiplier=noise,
        max_grad_norm=CLIP,
        expected_batch_size=BATCH,
        generator=generator,
    )

    def step(images, labels):
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
        return [param.summed_grad for param in net.parameters()]

    return step


def clocks():
    """Return the wall-clock time and the CPU time, in seconds."""
    return torch.tensor([time.perf_counter(), time.process_time()], dtype=torch.float64)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epsilon", type=float, default=4.0)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--opacus-mode", choices=["ew", "hooks", "functorch"], default="ew")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", default="private_training.png", help="where to save the plot")
    args = parser.parse_args(argv)

    torch.manual_seed(args.seed)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.get_default_dtype())[:, None] / 8 - 0.6
    labels = torch.tensor(digits.target)
    test, train = torch.randperm(len(labels)).tensor_split([HELD_OUT])
    share, accountant = BATCH / len(train), RDPAccountant()
    noise = get_noise_multiplier(
        target_epsilon=args.epsilon, target_delta=DELTA, sample_rate=share, steps=args.steps
    )

    nets = {"plait": (net := make_network()), "Opacus": copy.deepcopy(net)}
    ours, theirs = (torch.Generator().manual_seed(args.seed + 1) for _ in nets)
    steps = {
        "plait": plait_step(nets["plait"], noise, ours),
        "Opacus": opacus_step(nets["Opacus"], noise, theirs, args.opacus_mode),
    }
    seconds, accuracy = {name: [] for name in nets}, {name: [] for name in nets}
    difference = 0.0
    for _ in trange(args.steps, desc="training"):
        chosen, sums = train[torch.rand(len(train)) < share], []
        batch = images[chosen], labels[chosen]
        for name, step in steps.items():
            start = clocks()
            grads = step(*batch)
            seconds[name].append(clocks() - start)
            sums.append(nn.utils.parameters_to_vector(grad.flatten() for grad in grads))
            with torch.no_grad():
                right = nets[name](images[test]).argmax(1) == labels[test]
            accuracy[name].append(right.double().mean().item())
        difference = max(difference, ((sums[0] - sums[1]).norm() / sums[1].norm()).item())
        accountant.step(noise_multiplier=noise, sample_rate=share)

    epsilon = accountant.get_epsilon(DELTA)
    figure, axes = plt.subplots(layout="constrained")
    axes.set(xlabel="step", ylabel="test accuracy", title=f"DP-SGD on digits, ε = {epsilon:.2f}")
    print(f"ε = {epsilon:.2f} at δ = {DELTA}, with noise multiplier {noise:.2f}")
    print(f"Largest relative difference between the clipped gradients: {difference:.1e}")
    print(f"{'':8}{'accuracy':>10}{'median step (wall, CPU)':>26}{'all steps (wall, CPU)':>24}")
    for name, line in zip(nets, ["-", "--"]):
        axes.plot(accuracy[name], line, label=name)
        times = torch.stack(seconds[name])
        timing = "{:12.2f} ms{:8.2f} ms{:13.1f} s{:7.1f} s".format(
            *1e3 * times.median(0).values, *times.sum(0)
        )
        print(f"{name:8}{accuracy[name][-1]:10.1%}{timing}")
    axes.legend()
    figure.savefig(args.plot)
    return difference, epsilon, {name: curve[-1] for name, curve in accuracy.items()}


if __name__ == "__main__":
    main()
