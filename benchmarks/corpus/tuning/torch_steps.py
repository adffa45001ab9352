"""Faults of step size, clipping and decay in PyTorch."""

import torch
from torch import nn
from torch.nn import functional as F

from .. import broken
from .data import digits, surface
from .loops_torch import Transformer, adam, batches, cnn, descend, evaluate, fit, mlp, sgd


@broken("lr-too-high")
def adam_kills_relus(seed: int, fault: bool) -> float:
    """Adam at 0.3 switches most ReLUs off for good."""
    torch.manual_seed(seed)
    model = mlp(64, 64, 64, 10)
    return fit(model, adam(model, 0.3 if fault else 2e-3), digits(), seed)


@broken("lr-too-low")
def rate_far_too_low(seed: int, fault: bool) -> float:
    """A transformer is trained from scratch with Adam at 1e-6."""
    torch.manual_seed(seed)
    model = Transformer()
    return fit(model, adam(model, 1e-6 if fault else 3e-3), digits(8, 8), seed, 200)


@broken("lr-too-low")
def epoch_schedule_stepped_per_batch(seed: int, fault: bool) -> float:
    """A schedule that should halve the rate every 3 epochs does so every 3 batches."""
    torch.manual_seed(seed)
    model, data = mlp(64, 64, 10), digits()
    optimizer = sgd(model)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5)
    for step, (x, y) in enumerate(batches(data, seed, 10 * 46), 1):
        descend(optimizer, F.cross_entropy(model(x), y))
        if fault or step % 46 == 0:
            schedule.step()
    return evaluate(model, data)


@broken("over-clipped")
def clipped_while_scaled(seed: int, fault: bool) -> float:
    """Under SGD, gradients are clipped before the loss scaler has unscaled them."""
    torch.manual_seed(seed)
    model, data = cnn(), digits(1, 8, 8)
    optimizer, scaler = sgd(model, 0.03), torch.amp.GradScaler("cpu")
    for x, y in batches(data, seed, 200):
        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        if not fault:
            scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        scaler.step(optimizer)
        scaler.update()
    return evaluate(model, data)


@broken("weight-collapse")
def strong_weight_decay(seed: int, fault: bool) -> float:
    """A weight decay of 0.3 under SGD drives the weights to zero."""
    torch.manual_seed(seed)
    model = mlp(64, 64, 32, 10)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.3 if fault else 1e-4)
    return fit(model, optimizer, digits(), seed, 600)


@broken("gradient-spike")
def one_corrupt_batch(seed: int, fault: bool) -> float:
    """One batch holds a missing-value code as a target, and Adam's second moments never recover."""
    torch.manual_seed(seed)
    model, data = mlp(8, 32, 32, 1, activation=nn.GELU), surface()
    optimizer = adam(model)
    for step, (x, y) in enumerate(batches(data, seed, 700)):
        if fault and step == 60:
            y[0] = -999999.0
        descend(optimizer, F.mse_loss(model(x), y))
    return evaluate(model, data)
