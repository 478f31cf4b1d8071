"""Differentially private training (DP-SGD) on scikit-learn's handwritten digits, beside Opacus.

DP-SGD clips the gradient of each example, sums them and adds noise. Two copies of one network
are trained on the same batches with the same noise, one by plait and one by Opacus, so they should
stay the same. A seed is for comparing them: noise that can be repeated gives no privacy.
"""

import argparse
import copy
import statistics
import time

import matplotlib.pyplot as plt
import torch
from opacus import GradSampleModule
from opacus.accountants import RDPAccountant
from opacus.accountants.utils import get_noise_multiplier
from opacus.optimizers import DPOptimizer
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, pad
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
    """A function that trains `net` on one batch, and returns the sums of clipped gradients."""
    params = {name: param.detach() for name, param in net.named_parameters()}

    def loss(params, image, label):
        return cross_entropy(plait.functional_call(net, params, image[None])[0], label)

    def clipped(image, label, weight):
        grads = plait.grad(loss)(params, image, label).values()
        norm = sum(grad.square().sum() for grad in grads).sqrt()
        return [grad * (weight * (CLIP / (norm + 1e-6)).clamp(max=1)) for grad in grads]

    @plait.compile
    def clipped_sums(images, labels, weights):
        return [grads.sum(0) for grads in plait.vmap(clipped)(images, labels, weights)]

    def step(images, labels):
        # Batches vary in size. Examples of weight 0 round it up, so few shapes are compiled.
        batch, extra = (images, labels, torch.ones(len(labels))), -len(labels) % 32
        sums = clipped_sums(*(pad(x, (0, 0) * (x.ndim - 1) + (0, extra)) for x in batch))
        for param, total in zip(params.values(), sums):
            noisy = torch.normal(total, noise * CLIP, generator=generator)
            param.sub_(noisy, alpha=RATE / BATCH)
        return sums

    return step


def opacus_step(net, noise, generator):
    """The same, by Opacus."""
    model = GradSampleModule(net)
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


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--epsilon", type=float, default=4.0)
    parser.add_argument("--steps", type=int, default=300)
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
    steps = {
        name: make(nets[name], noise, torch.Generator().manual_seed(args.seed + 1))
        for name, make in [("plait", plait_step), ("Opacus", opacus_step)]
    }
    seconds, accuracy = {name: [] for name in nets}, {name: [] for name in nets}
    difference = 0.0
    for _ in trange(args.steps, desc="training"):
        chosen, sums = train[torch.rand(len(train)) < share], []
        batch = images[chosen], labels[chosen]
        for name, step in steps.items():
            start = time.perf_counter()
            grads = step(*batch)
            seconds[name].append(time.perf_counter() - start)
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
    print(f"{'':8}{'accuracy':>10}{'median step':>14}{'all steps':>12}")
    for name, line in zip(nets, ["-", "--"]):
        axes.plot(accuracy[name], line, label=name)
        timing = f"{1e3 * statistics.median(seconds[name]):11.2f} ms{sum(seconds[name]):10.1f} s"
        print(f"{name:8}{accuracy[name][-1]:10.1%}{timing}")
    axes.legend()
    figure.savefig(args.plot)
    return difference, epsilon, {name: curve[-1] for name, curve in accuracy.items()}


if __name__ == "__main__":
    main()
