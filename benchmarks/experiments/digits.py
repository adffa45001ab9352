"""A sweep of a CNN on noisy digits, with SGD and a validation loss for each epoch."""

import math

import torch
from torch import nn
from torch.nn import functional as F

from ..regressions.common import digits
from .common import Experiment, Record, Task, log
from .sweeps import rates_and_scales
from .torch_loops import evaluate, scaled, train_epoch

EPOCHS = 8


def cnn() -> nn.Module:
    return nn.Sequential(
        nn.Unflatten(1, (1, 8)),
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(8, 16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(144, 32),
        nn.ReLU(),
        nn.Linear(32, 10),
    )


def train(lr: float, init_scale: float, seed: int) -> float:
    x, y, x_val, y_val = map(torch.from_numpy, digits(0.2))
    torch.manual_seed(seed)
    model = scaled(cnn(), init_scale)
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for epoch in range(EPOCHS):
        train_epoch(model, optimizer, F.cross_entropy, x, y, 32)
        scheduler.step()
        error = evaluate(model, F.cross_entropy, x_val, y_val)
        log("val_loss", error, epoch)
    return error


def sweep(record: Record) -> Experiment:
    rates, scales = (1e-4, 1e-3, 1e-2, 3e-2, 6e-2, 3e-1, 3.0), (0.02, 0.5, 2.5, 30)
    return rates_and_scales(record, "cnn", train, Task(math.log(10), 0.2), rates, 3e-2, scales)
