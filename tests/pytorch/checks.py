"""Runs a training with and without `autolog()`, and holds the record against what the training itself measured."""

import math
import random

import mlflow
import numpy as np
import pytest
import torch
from torch import nn

import mlflow_gradhealth
from mlflow_gradhealth import history
from tests.support import digits

cross_entropy = nn.functional.cross_entropy


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def batch(size=16):
    inputs, targets = digits()
    rows = torch.randint(len(inputs), (size,))
    return inputs[rows], targets[rows]


def norm(tensor):
    dense = tensor.detach().to_dense()
    return float(dense.to(torch.complex128 if dense.is_complex() else torch.float64).abs().square().sum().sqrt())


class Reference:
    """What a training notes about itself, the slow and obvious way."""

    def __init__(self):
        self.losses, self.norms, self.weights = [], [], []

    def note(self, model, loss=None, scale=1.0):
        named = model.items() if isinstance(model, dict) else model.named_parameters()
        named = [(name.replace("_orig_mod.", ""), parameter) for name, parameter in named if parameter.requires_grad]
        self.norms.append({name: norm(p.grad) / scale for name, p in named if p.grad is not None})
        self.losses.append(None if loss is None else float(loss.detach() if torch.is_tensor(loss) else loss))
        self._model = model

    def close(self):
        model, self._model = self._model, None
        self.weights = list((model if isinstance(model, dict) else model.state_dict()).values())
        self.random = (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
        self.random += tuple(state.tolist() for state in torch.cuda.get_rng_state_all())
        return self

    @property
    def totals(self):
        return [math.hypot(*norms.values()) for norms in self.norms]


def bits(tensor):
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).tolist()


def assert_identical(bare, watched):
    assert repr(bare.losses) == repr(watched.losses)
    assert [bits(tensor) for tensor in bare.weights] == [bits(tensor) for tensor in watched.weights]
    assert bare.random == watched.random


def observed(training):
    seed()
    reference = Reference()
    training(reference)
    return reference.close()


def unchanged(training, **options):
    """Call `training(reference)` bare, then recorded, and require the same bits. Gives the run and the reference."""
    mlflow_gradhealth.autolog(disable=True)
    bare = observed(training)
    mlflow_gradhealth.autolog(**options)
    with mlflow.start_run(run_name="run") as run:
        watched = observed(training)
    assert_identical(bare, watched)
    return run.info.run_id, watched


def close_to(expected, rel=1e-4):
    return pytest.approx(expected, rel=rel, abs=1e-12, nan_ok=True)


def assert_true(run_id, reference, rel=1e-4, clipped=False, **stream):
    """The steps, losses, total norms and each parameter's norm are those of the reference."""
    steps, parameters = (history(run_id, kind) for kind in ("steps", "parameters"))
    for column, value in stream.items():
        steps, parameters = steps[steps[column] == value], parameters[parameters[column] == value]
    assert steps["step"].tolist() == list(range(len(reference.norms)))
    assert steps["grad_norm"].tolist() == close_to(reference.totals, rel)
    if None not in reference.losses:
        assert steps["loss"].tolist() == close_to(reference.losses, rel)
    parameters = parameters[~parameters["grad_state"].isin(["none", "frozen"])]
    assert 0 in set(parameters["step"])
    for step, rows in parameters.groupby("step"):
        # A parameter's row has the gradient that the optimizer was given.
        factor = steps["clipped_grad_norm"].iloc[step] / reference.totals[step] if clipped else 1
        expected = {name: value * factor for name, value in reference.norms[step].items()}
        assert dict(zip(rows["parameter"], rows["grad_norm"], strict=True)) == close_to(expected, rel)
    return steps


def loop(reference, model, optimizer=None, steps=6, forward=None):
    """A plain loop on digits. `forward(x)` gives the logits."""
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        x, y = batch()
        loss = cross_entropy((forward or model)(x), y)
        optimizer.zero_grad()
        loss.backward()
        reference.note(model, loss)
        optimizer.step()
    return model


def layers_seen(run_id, step=0):
    return history(run_id, "activations", steps=step)["layer"].tolist()


def said(caplog):
    return [entry.getMessage() for entry in caplog.records if entry.name == "mlflow_gradhealth"]
