"""Time the sum of clipped per-example gradients beside each of Opacus's modes."""

import argparse
import copy
import statistics
import time
import warnings

import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import plait

BATCH, LIMIT = 128, 1.0


class MeanOfWords(nn.Module):
    def forward(self, words):
        return words.mean(1)


def convolutional():
    net = nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )
    return net, torch.randn(BATCH, 1, 28, 28)


def embedding():
    net = nn.Sequential(
        nn.Embedding(10_000, 64), MeanOfWords(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    return net, torch.randint(10_000, (BATCH, 32))


def with_plait(net, inputs, labels):
    def loss(params, x, label):
        return F.cross_entropy(plait.functional_call(net, params, x[None]), label[None])

    def clipped(params, x, label):
        grads = plait.grad(loss)(params, x, label).values()
        norm = torch.stack([g.norm() for g in grads]).norm()
        return [g * (LIMIT / (norm + 1e-6)).clamp(max=1) for g in grads]

    step = plait.compile(lambda *args: [g.sum(0) for g in plait.vmap(clipped, (None, 0, 0))(*args)])
    params = {name: param.detach() for name, param in net.named_parameters()}
    return lambda: step(params, inputs, labels)


def with_opacus(net, inputs, labels, mode):
    criterion = nn.CrossEntropyLoss()
    net, optimizer, *rest = PrivacyEngine().make_private(
        module=net,
        optimizer=torch.optim.SGD(net.parameters(), lr=0),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(inputs, labels), BATCH),
        noise_multiplier=0,
        max_grad_norm=LIMIT,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    criterion = rest[0] if mode == "ghost" else criterion

    def step():
        optimizer.zero_grad()
        criterion(net(inputs), labels).backward()
        optimizer.accumulate() if mode == "ghost" else optimizer.clip_and_accumulate()
        return [param.summed_grad for param in net.parameters()]

    return step


def milliseconds(step, clock):
    times = []
    while len(times) < 3 or sum(times) < 1:
        start = clock()
        step()
        times.append(clock() - start)
    return 1e3 * statistics.median(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    clock = time.process_time if parser.parse_args().cpu_time else time.perf_counter
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
    for model in convolutional, embedding:
        torch.manual_seed(0)
        (net, inputs), labels = model(), torch.randint(10, (BATCH,))
        steps = {"plait.compile": with_plait(net, inputs, labels)}
        for mode in "hooks", "ew", "ghost":
            steps[f"Opacus {mode}"] = with_opacus(copy.deepcopy(net), inputs, labels, mode)
        want = [g.clone() for g in steps["Opacus hooks"]()]
        for name, step in steps.items():
            error = max((a - b).abs().max() / b.abs().max() for a, b in zip(step(), want))
            print(
                f"{model.__name__:15}{name:15}{milliseconds(step, clock):8.2f} ms  off {error:.0e}"
            )


if __name__ == "__main__":
    main()
