"""Time per-example gradients of ResNet-18 and distilgpt2 under plait and torch.func.

The script needs `transformers`. The weights are random, which does not affect the time. plait's
results, compiled and not, are first checked against a loop with autograd.

    python benchmarks/models.py [resnet18 | distilgpt2] [--batch N] [--repeats N]
"""

import argparse
import time

import torch
import torch.nn.functional as F
import transformers

import plait


def resnet18(size):
    config = transformers.ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10
    )

    def loss(call, image, label):
        return F.cross_entropy(call(image[None]).logits, label[None])

    batch = torch.randn(size, 3, 64, 64), torch.randint(10, (size,))
    return transformers.ResNetForImageClassification(config), loss, batch


def distilgpt2(size):
    config = transformers.GPT2Config(n_layer=6, use_cache=False)

    def loss(call, tokens):
        return F.cross_entropy(call(tokens[None]).logits[0, :-1], tokens[1:])

    return transformers.GPT2LMHeadModel(config), loss, (torch.randint(50257, (size, 32)),)


MODELS = {"resnet18": (resnet18, 8), "distilgpt2": (distilgpt2, 2)}


def per_example_gradients(library, model, loss, batch, finish=lambda fn: fn):
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def one(weights, *example):
        return loss(lambda x: library.functional_call(model, weights, (x,)), *example)

    mapped = finish(library.vmap(library.grad(one), (None, *[0] * len(batch))))
    return lambda: mapped(weights, *batch)


def check(got, model, loss, batch):
    for i, example in enumerate(zip(*batch)):
        want = torch.autograd.grad(loss(model, *example), list(model.parameters()))
        for a, b in zip(got.values(), want, strict=True):
            assert (a[i] - b).norm() <= 1e-3 * b.norm() + 1e-6


def seconds(fn):
    """Return the CPU time of one call, which other processes disturb less than wall-clock time."""
    start = time.process_time()
    fn()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    for name in [options.model] if options.model else MODELS:
        torch.manual_seed(0)
        build, size = MODELS[name]
        model, loss, batch = build(options.batch or size)
        ours, theirs = (
            per_example_gradients(x, model.eval(), loss, batch) for x in (plait, torch.func)
        )
        compiled = per_example_gradients(plait, model, loss, batch, plait.compile)
        check(ours(), model, loss, batch)
        check(compiled(), model, loss, batch)
        theirs()
        rounds = [list(map(seconds, (ours, compiled, theirs))) for _ in range(options.repeats)]
        a, b, c = map(min, zip(*rounds))
        times = f"plait {a:.3f} s, plait.compile {b:.3f} s, torch.func {c:.3f} s"
        print(f"{name} x {len(batch[0])}: {times}")


if __name__ == "__main__":
    main()
