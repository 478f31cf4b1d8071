"""Compiled training steps on CUDA, where optimizers and mixed precision take other paths."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from counting import Counting
from oracles import check
from torch import nn, optim

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1),
    "adam": partial(optim.Adam, lr=0.01),
    "fused": partial(optim.AdamW, lr=0.01, fused=True),
    "capturable": partial(optim.Adam, lr=0.01, capturable=True),
    "nadam": partial(optim.NAdam, lr=0.01),
}


def training(net, make_optimizer, is_mixed):
    optimizer = make_optimizer(net.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler("cuda", init_scale=64, enabled=is_mixed)

    def step(xs, labels):
        optimizer.zero_grad()
        with torch.autocast("cuda", enabled=is_mixed):
            loss = F.cross_entropy(net(xs), labels)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        return loss.detach()

    return step, scheduler


@pytest.mark.parametrize(
    ("name", "is_mixed"), [*((name, False) for name in OPTIMIZERS), ("sgd", True), ("fused", True)]
)
def test_a_compiled_step_matches_an_eager_one(name, is_mixed):
    layers = nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.2)
    ours = nn.Sequential(*layers, nn.Linear(8, 4)).float().cuda()
    theirs = copy.deepcopy(ours)
    (step, scheduler), eager = (training(x, OPTIMIZERS[name], is_mixed) for x in (ours, theirs))
    compiled, tol = Counting(step), 2e-2 if is_mixed else 1e-4
    for seed in range(7):
        batch = torch.randn(16, 3).float().cuda(), torch.randint(4, (16,)).cuda()
        losses = []
        for call, own in (compiled, scheduler), eager:
            torch.cuda.manual_seed(seed)
            losses.append(call(*batch))
            own.step()
        check(*losses, tol=tol)
    check(ours.state_dict(), theirs.state_dict(), tol=tol)
    assert compiled.runs() <= 4
