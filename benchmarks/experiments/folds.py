"""Cross-validation in separate runs, where a plateau scheduler cuts the rate at other times in each fold."""

import math

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from .common import Experiment, Record, Task, log
from .torch_loops import evaluate, train_epoch

SCANNER_NOISE = (0.15, 0.1, 0.3, 0.2, 0.35, 0.1)  # each fold holds out the digits of one scanner
EPOCHS = 25


def train(lr: float, fold: int) -> float:
    images, y = map(torch.from_numpy, load_digits(return_X_y=True))
    torch.manual_seed(0)
    scanner = torch.randperm(len(y)) % len(SCANNER_NOISE)
    x = images.float() / 16 + torch.randn(images.shape) * torch.tensor(SCANNER_NOISE)[scanner, None]
    held = scanner == fold
    torch.manual_seed(fold)
    model = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 10))
    optimizer = torch.optim.AdamW(model.parameters(), lr)
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.2, patience=2)
    for epoch in range(EPOCHS):
        train_epoch(model, optimizer, F.cross_entropy, x[~held], y[~held], 64)
        error = evaluate(model, F.cross_entropy, x[held], y[held])
        scheduler.step(error)
        log("val/loss", error, epoch)
    return error


def separate(record: Record) -> Experiment:
    runs = [record(f"scanners/fold-{fold}", train, {"lr": 1e-2}, fold=fold) for fold in range(len(SCANNER_NOISE))]
    orders = {"in turn": runs, "easiest first": sorted(runs, key=lambda run: run.error)}
    return Experiment(orders, Task(math.log(10), 0.2), same_data=False)
