"""Whole steps of many kinds, written in ordinary PyTorch, for `training.py --runs steps.py`.

A run builds its model, and returns `step`, a generator of its arguments, and its state.
"""

import copy
import itertools
import math

import torch
import torch.nn.functional as F
from torch import nn

RUNS = {}


def run(build):
    RUNS[build.__name__] = build
    return build


def network(*widths, activation=nn.Tanh):
    layers = [m for a, b in itertools.pairwise(widths) for m in (nn.Linear(a, b), activation())]
    return nn.Sequential(*layers[:-1])


def between(low, high):
    return int(torch.randint(low, high, ()))


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.detach()


@run
def transformer():
    """A causal language model, with changing sequence lengths, clipping and a warm-up."""
    table, positions, head = nn.Embedding(50, 32), nn.Embedding(64, 32), nn.Linear(32, 50)
    layer = nn.TransformerEncoderLayer(32, 4, 64, dropout=0.0, batch_first=True, norm_first=True)
    encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    model = nn.ModuleList([table, positions, encoder, head])
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-5)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda count: min(1, (count + 1) / 200))

    def step(tokens):
        length = tokens.shape[1] - 1
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        h = table(tokens[:, :-1]) + positions(torch.arange(length))
        logits = head(encoder(h, mask=mask, is_causal=True))
        loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.detach()

    def batches():
        while True:
            yield (torch.randint(3, (8, between(12, 40))).cumsum(1) % 50,)
            schedule.step()

    return step, batches(), list(model.parameters())


@run
def set_attention():
    """Attention written by hand, over padded sets of changing sizes."""
    project, readout = nn.Linear(6, 48), network(16, 32, 1)
    model = nn.ModuleList([project, readout])
    optimizer = torch.optim.RAdam(model.parameters(), lr=1e-3, eps=1e-5)

    def step(batch):
        q, k, v = project(batch["points"]).chunk(3, -1)
        scores = (q @ k.mT / math.sqrt(16)).masked_fill(~batch["mask"][:, None], -math.inf)
        pooled = (scores.softmax(-1) @ v * batch["mask"][..., None]).sum(1)
        return descend(optimizer, F.smooth_l1_loss(readout(pooled)[:, 0], batch["target"]))

    def batches():
        while True:
            points = torch.randn(16, size := between(8, 24), 6)
            mask = torch.arange(size) < torch.randint(1, size + 1, (16, 1))
            yield ({"points": points, "mask": mask, "target": (points[..., 0] * mask).sum(1)},)

    return step, batches(), list(model.parameters())


@run
def lstm():
    """`nn.LSTM`, with truncated backpropagation: the state is carried from step to step."""
    cell, head = nn.LSTM(4, 32, batch_first=True), nn.Linear(32, 1)
    model = nn.ModuleList([cell, head])
    optimizer = torch.optim.RMSprop(model.parameters(), lr=1e-3, eps=1e-5)
    carried = torch.zeros(2, 1, 16, 32)

    def step(x):
        out, state = cell(x, tuple(carried.clone()))
        loss = descend(optimizer, F.mse_loss(head(out)[..., 0], x[..., 0].cumsum(1)))
        carried.copy_(torch.stack(state).detach())
        return loss

    return step, ((torch.randn(16, 12, 4),) for _ in itertools.count()), [*model.parameters()]


@run
def gru():
    """A Python loop over a `GRUCell`, with a changing batch size and scheduled sampling."""
    cell, head = nn.GRUCell(2, 24), nn.Linear(24, 2)
    model = nn.ModuleList([cell, head])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, eps=1e-5)

    def step(path, forcing):
        h, guess, loss = path.new_zeros(path.shape[1], 24), path[0], 0
        for now, following in itertools.pairwise(path):
            h = cell(forcing * now + (1 - forcing) * guess, h)
            guess = head(h)
            loss = loss + (guess - following).square().mean()
        return descend(optimizer, loss)

    def batches():
        for count in itertools.count():
            yield 0.3 * torch.randn(9, between(24, 40), 2).cumsum(0), 0.99**count

    return step, batches(), list(model.parameters())


@run
def ragged_recurrence():
    """`nn.GRU` on sequences of changing lengths, which fix the number of its steps."""
    cell, head = nn.GRU(4, 16), nn.Linear(16, 1)
    model = nn.ModuleList([cell, head])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-5)

    def step(x):
        return descend(optimizer, F.mse_loss(head(cell(x)[1][0]), x[..., :1].mean(0)))

    batches = ((torch.randn(between(3, 30), 8, 4),) for _ in itertools.count())
    return step, batches, list(model.parameters())


@run
def convolution():
    """A classifier with batch norm, dropout, label smoothing and a one-cycle schedule."""
    net = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3, padding=1, bias=False), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16, 4)),
    )
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=10_000)
    images, labels = torch.randn(200, 1, 16, 16), torch.randint(4, (200,))

    def step(x, y):
        return descend(optimizer, F.cross_entropy(net(x), y, label_smoothing=0.1))

    def batches():
        for x, y in itertools.cycle(zip(images.split(32), labels.split(32))):
            yield x * (1 + y.view(-1, 1, 1, 1)), y
            schedule.step()

    return step, batches(), [*net.parameters(), net[1].running_mean, net[5].running_var]


@run
def hamiltonian():
    """Hamiltonian Monte Carlo on a logistic regression, with a step size that decays."""
    features, chains = torch.randn(100, 8), torch.zeros(64, 8)
    signs = features[:, 0].sign()

    def potential(w):
        w = w.detach().requires_grad_()
        energy = F.softplus(-signs * (w @ features.T)).sum(-1) + w.square().sum(-1) / 2
        return energy.detach(), torch.autograd.grad(energy.sum(), w)[0]

    def step(size):
        w, momentum = chains, torch.randn_like(chains)
        energy, slope = potential(w)
        before = energy + momentum.square().sum(-1) / 2
        for _ in range(5):
            momentum = momentum - size / 2 * slope
            w = w + size * momentum
            energy, slope = potential(w)
            momentum = momentum - size / 2 * slope
        after = energy + momentum.square().sum(-1) / 2
        accept = torch.rand(len(w)).log() < before - after
        chains[accept] = w[accept]
        return energy.mean()

    return step, ((0.05 + 0.05 * 0.99**count,) for count in itertools.count()), [chains]


@run
def langevin():
    """Stochastic gradient Langevin dynamics, with the update written by hand."""
    net = network(4, 32, 1)

    def step(x, rate):
        net.zero_grad()
        loss = (net(x)[:, 0] - x[:, 0].sin()).square().mean()
        loss.backward()
        with torch.no_grad():
            for p in net.parameters():
                p.add_(p.grad, alpha=-rate).add_(torch.randn_like(p), alpha=(2e-4 * rate) ** 0.5)
        return loss.detach()

    batches = ((torch.randn(64, 4), 0.05 / (1 + count) ** 0.3) for count in itertools.count())
    return step, batches, list(net.parameters())


@run
def adversarial():
    """A Wasserstein GAN with a gradient penalty. The generator moves on every third step."""
    generator, critic = network(4, 32, 2), network(2, 32, 32, 1, activation=nn.Softplus)
    optimizers = [
        torch.optim.Adam(net.parameters(), lr=1e-3, betas=(0.5, 0.9), eps=1e-5)
        for net in (generator, critic)
    ]

    def step(real, moves_generator):
        fake = generator(torch.randn(len(real), 4))
        between = torch.lerp(real, fake.detach(), torch.rand(len(real), 1)).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        penalty = (slope.norm(dim=1) - 1).square().mean()
        gap = critic(fake.detach()).mean() - critic(real).mean()
        loss = descend(optimizers[1], gap + 10 * penalty)
        if moves_generator:
            descend(optimizers[0], -critic(fake).mean())
        return loss

    batches = ((torch.randn(128, 2) + 2, count % 3 == 2) for count in itertools.count())
    return step, batches, [*generator.parameters(), *critic.parameters()]


@run
def autoencoder():
    """A variational autoencoder from `torch.distributions`, with annealing and a weight average."""
    encoder, decoder = network(20, 64, 8), network(4, 64, 20)
    model = nn.ModuleList([encoder, decoder])
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-5)
    prior = torch.distributions.Normal(0.0, 1.0)

    def step(x, beta):
        mean, log_scale = encoder(x).chunk(2, -1)
        posterior = torch.distributions.Normal(mean, log_scale.exp())
        likelihood = torch.distributions.Bernoulli(logits=decoder(posterior.rsample()))
        divergence = torch.distributions.kl_divergence(posterior, prior).sum(-1)
        loss = descend(optimizer, (beta * divergence - likelihood.log_prob(x).sum(-1)).mean())
        for slow, fast in zip(average.parameters(), model.parameters()):
            slow.lerp_(fast.detach(), 0.01)
        return loss

    batches = ((torch.rand(64, 20).round(), min(1.0, count / 200)) for count in itertools.count())
    return step, batches, [*model.parameters(), *average.parameters()]


@run
def embeddings():
    """Matrix factorisation with negative sampling, on a changing number of pairs."""
    users, items = nn.Embedding(500, 16), nn.Embedding(800, 16)
    model = nn.ModuleList([users, items])
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05, lr_decay=1e-3, eps=1e-5)

    def step(user, liked):
        others = items(torch.randint(800, (len(user), 4)))
        margins = ((items(liked)[:, None] - others) * users(user)[:, None]).sum(-1)
        return descend(optimizer, -F.logsigmoid(margins).mean())

    def batches():
        while True:
            user = torch.randint(500, (between(200, 300),))
            yield user, (7 * user + torch.randint_like(user, 5)) % 800

    return step, batches(), list(model.parameters())


@run
def policy_gradient():
    """A clipped policy gradient with a value baseline, on episodes of changing lengths."""
    policy, value = network(6, 32, 3), network(6, 32, 1)
    model = nn.ModuleList([policy, value])
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, eps=1e-5)

    def step(states, actions, returns, clip):
        choice = torch.distributions.Categorical(logits=policy(states))
        error = returns - value(states)[:, 0]
        advantage = ((error - error.mean()) / (error.std() + 1e-6)).detach()
        ratio = 3 * choice.log_prob(actions).exp()
        gain = torch.min(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)
        return descend(optimizer, (error.square() - gain - 0.01 * choice.entropy()).mean())

    def batches():
        for count in itertools.count():
            states = torch.randn(between(50, 200), 6)
            actions = torch.randint(3, states.shape[:1])
            yield states, actions, states[:, 0] * actions, 0.1 + 0.2 * 0.99**count

    return step, batches(), list(model.parameters())


@run
def private_descent():
    """DP-SGD on Poisson-sampled batches, with per-example norms from each layer's activations."""
    layers = nn.ModuleList([nn.Linear(10, 32), nn.Linear(32, 32), nn.Linear(32, 2)])
    optimizer, xs = torch.optim.SGD(layers.parameters(), lr=0.1), torch.randn(2000, 10)

    def step(x, y):
        inputs, outputs = [x], []
        for layer in layers:
            outputs.append(layer(inputs[-1]))
            inputs.append(outputs[-1].tanh())
        losses = F.cross_entropy(outputs[-1], y, reduction="none")
        slopes = torch.autograd.grad(losses.sum(), outputs, retain_graph=True)
        squares = [(a.square().sum(1) + 1) * b.square().sum(1) for a, b in zip(inputs, slopes)]
        optimizer.zero_grad()
        (losses * sum(squares).detach().rsqrt().clamp(max=1)).sum().backward()
        for p in layers.parameters():
            p.grad = (p.grad + torch.randn_like(p)) / 100
        optimizer.step()
        return losses.mean().detach()

    def batches():
        while True:
            x = xs[torch.rand(len(xs)) < 0.05]
            yield x, (x[:, 0] > 0).long()

    return step, batches(), list(layers.parameters())


@run
def neural_ode():
    """A vector field that is fitted through four steps of Runge-Kutta, over a growing horizon."""
    field = network(2, 32, 2)
    optimizer = torch.optim.NAdam(field.parameters(), lr=3e-3, eps=1e-5)

    def step(y, horizon):
        dt, target = horizon / 4, y * math.exp(-horizon)
        for _ in range(4):
            a = field(y)
            b = field(y + dt / 2 * a)
            c = field(y + dt / 2 * b)
            y = y + dt / 6 * (a + 2 * b + 2 * c + field(y + dt * c))
        return descend(optimizer, (y - target).square().mean())

    batches = ((torch.randn(128, 2), 1 - 0.5 * 0.99**count) for count in itertools.count())
    return step, batches, list(field.parameters())


@run
def diffusion():
    """Denoising with a noise schedule, which accumulates gradients over two calls."""
    net, kept = network(3, 64, 64, 2, activation=nn.SiLU), torch.linspace(0.999, 0.9, 50).cumprod(0)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-3, eps=1e-5, fused=True)

    def step(x, count):
        time, noise = torch.randint(50, (len(x), 1)), torch.randn_like(x)
        noisy = kept[time].sqrt() * x + (1 - kept[time]).sqrt() * noise
        loss = F.mse_loss(net(torch.cat([noisy, time / 50], 1)), noise)
        (loss / 2).backward()
        if count % 2:
            optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    batches = ((torch.randn(128, 2).sign(), count) for count in itertools.count())
    return step, batches, list(net.parameters())


@run
def gaussian_process():
    """The marginal likelihood of a Gaussian process, on a changing number of points."""
    logs = nn.Parameter(torch.zeros(3))
    optimizer = torch.optim.Adam([logs], lr=0.01)

    def step(x, y):
        length, scale, noise = logs.exp()
        kernel = scale * (-((x[:, None] - x) / length).square() / 2).exp()
        factor = torch.linalg.cholesky(kernel + noise * torch.eye(len(x)))
        fit = y @ torch.cholesky_solve(y[:, None], factor)[:, 0]
        return descend(optimizer, (fit / 2 + factor.diagonal().log().sum()) / len(x) + 1)

    def batches():
        while True:
            x = 3 * torch.randn(between(40, 60))
            yield x, x.sin() + 0.3 * torch.randn_like(x)

    return step, batches(), [logs]


@run
def line_search():
    """L-BFGS with a line search, whose Python reads values at every turn."""
    net = network(3, 16, 1)
    optimizer = torch.optim.LBFGS(
        net.parameters(), max_iter=2, history_size=5, line_search_fn="strong_wolfe"
    )

    def step(x):
        def closure():
            optimizer.zero_grad()
            loss = (net(x)[:, 0] - (3 * x).sin().sum(1)).square().mean()
            loss.backward()
            return loss

        return optimizer.step(closure).detach()

    return step, itertools.repeat((torch.randn(256, 3),)), list(net.parameters())
