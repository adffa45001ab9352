"""Small real trainings for the pages to show."""

from collections import OrderedDict
from types import SimpleNamespace

import mlflow
import torch
from torch import nn

from tests.support import mlp, record, train

ONSET = 60
HOSTILE_RUN = "<script>alert(1)</script> [x](javascript:alert(2)) **b** | <img src=x onerror=alert(3)>"
HOSTILE_LAYER = "<img src=x onerror=alert(4)><b>$x$</b>"


def healthy(seed, name=None, **options):
    def training():
        mlflow.log_param("schedule", "constant")
        train(mlp(seed), steps=90)

    return record(training, name or f"baseline-{seed}", silent=True, **options)


def rate_jumps(name="rate-jumps", **options):
    model = mlp(7)

    def before(step, optimizer, x):
        optimizer.param_groups[0]["lr"] = 0.01 if step < ONSET else 2.0
        if step and step % 25 == 0:
            torch.save(model.state_dict(), f"step={step}.pt")
            mlflow.log_artifact(f"step={step}.pt", "checkpoints")

    def training():
        mlflow.log_param("schedule", "<b>jumps</b>")
        train(model, steps=90, before=before)

    return record(training, name, silent=True, **options)


class Detach(nn.Module):
    def forward(self, x):
        return x.detach()


def hostile():
    """Its first layer gets no gradient, and from step 20 its input holds a NaN."""
    torch.manual_seed(0)
    layers = {HOSTILE_LAYER: nn.Linear(64, 16), "cut": Detach(), "head": nn.Linear(16, 10)}

    def before(step, optimizer, x):
        if step >= 20:
            x[0, 0] = float("nan")

    return record(lambda: train(nn.Sequential(OrderedDict(layers)), steps=25, before=before), HOSTILE_RUN, silent=True)


def experiment(name):
    experiment_id = mlflow.set_experiment(name).experiment_id
    baselines = [healthy(1), healthy(2)]
    return SimpleNamespace(experiment=experiment_id, baselines=baselines, flagged=rate_jumps(), hostile=hostile())
