"""An Optuna search over rate, weight decay and dropout, whose trials are children of one run."""

import math

import optuna
import torch
from torch import nn
from torch.nn import functional as F

from ..regressions.common import digits
from .common import Experiment, Record, Task, log
from .torch_loops import evaluate, train_epoch

TRIALS, EPOCHS = 25, 8


def train(lr: float, weight_decay: float, dropout: float, seed: int) -> float:
    x, y, x_val, y_val = map(torch.from_numpy, digits(0.2))
    torch.manual_seed(seed)
    hidden = [layer for _ in range(2) for layer in (nn.Linear(64, 64), nn.ReLU(), nn.Dropout(dropout))]
    model = nn.Sequential(nn.Flatten(), *hidden, nn.Linear(64, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay)
    for epoch in range(EPOCHS):
        train_epoch(model, optimizer, F.cross_entropy, x, y, 32)
        error = evaluate(model, F.cross_entropy, x_val, y_val)
        log("valid_loss", error, epoch)
    return error


def trials(record: Record) -> Experiment:
    runs = []

    def objective(trial: optuna.Trial) -> float:
        settings = {
            "lr": trial.suggest_float("lr", 1e-5, 0.3, log=True),
            "weight_decay": trial.suggest_float("weight_decay", 1e-6, 1e-2, log=True),
            "dropout": trial.suggest_float("dropout", 0.0, 0.6),
        }
        runs.append(record(f"search/trial-{trial.number}", train, settings, seed=trial.number))
        return runs[-1].error

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0)).optimize(objective, TRIALS)
    return Experiment({"in turn": runs}, Task(math.log(10), 0.2), nested=True)
