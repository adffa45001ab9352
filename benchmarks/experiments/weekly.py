"""A job that trains afresh each week, on data that grows, drifts and gets harder."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, StepLR

from .common import Experiment, Record, Task, log
from .torch_loops import evaluate, train_epoch

WEEKS, EPOCHS = 12, 6
COSINE_FROM = 5  # harmless, and it stays
SLIPS = {3: {"batch_size": 1024}, 9: {"lr": 1e-4}}  # harmful, and each is reverted the week after


def arrivals(week: int, rows: int, seed: int) -> tuple[Tensor, Tensor]:
    """The target turns slowly from one feature to another, and its noise grows. Its variance is about 1."""
    rng = np.random.default_rng([week, seed])
    x, turn = rng.normal(size=(rows, 8)), 0.05 * week
    signal = np.cos(turn) * x[:, 0] + np.sin(turn) * x[:, 1] + x[:, 2] * x[:, 3] + np.sin(2 * x[:, 4])
    y = signal / 1.7 + rng.normal(0, 0.25 + 0.015 * week, rows)
    return torch.tensor(x).float(), torch.tensor(y).float()[:, None]


def train(lr: float, batch_size: int, schedule: str, week: int) -> float:
    so_far = [arrivals(past, 200 if past else 2000, 0) for past in range(week + 1)]
    x, y = map(torch.cat, zip(*so_far, strict=True))
    x_val, y_val = arrivals(week, 3000, 1)
    torch.manual_seed(week)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.Adam(model.parameters(), lr)
    scheduler = CosineAnnealingLR(optimizer, EPOCHS) if schedule == "cosine" else StepLR(optimizer, 4, 0.2)
    for epoch in range(EPOCHS):
        train_epoch(model, optimizer, F.mse_loss, x, y, batch_size)
        scheduler.step()
        error = evaluate(model, F.mse_loss, x_val, y_val)
        log("validation_loss", error, epoch + 1)
    return error


def job(record: Record) -> Experiment:
    runs = []
    for week in range(WEEKS):
        settings = {"lr": 1e-2, "batch_size": 32, "schedule": "cosine" if week >= COSINE_FROM else "step"}
        runs.append(record(f"weekly/week-{week}", train, settings | SLIPS.get(week, {}), week=week))
    return Experiment({"in turn": runs}, Task(1.0, 0.1), same_data=False)
