"""Models are found however they came to be, and a fault in any hook leaves the training as it was."""

import copy
import gc
import pickle
import sys

import pytest
import torch
from torch import nn

from mlflow_gradhealth import autolog, diagnose, history, scan
from mlflow_gradhealth.frameworks.pytorch import tensors
from tests.pytorch.checks import batch, cross_entropy, loop, unchanged
from tests.support import mlp, record, train

NAMES = {"body.weight", "body.bias", "head.weight", "head.bias"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(64, 8), nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.body(x))


def parts():
    return nn.ModuleDict({"body": nn.Linear(64, 8), "head": nn.Linear(8, 10)})


def train_parts(model, optimizer=None):
    """The root is never called, so no forward hook sees it."""
    train(lambda x: model.head(model.body(x)), optimizer or torch.optim.SGD(list(model.parameters()), 0.1), 3)


def names(run_id):
    return set(history(run_id, "parameters")["parameter"])


@pytest.mark.parametrize("make", [lambda _: parts(), copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_model_that_is_built_copied_or_unpickled(make):
    older = parts()

    def training():
        model = make(older)
        gc.freeze()
        train_parts(model)

    assert names(record(training)) == NAMES


def test_an_older_model_with_a_new_optimizer():
    model = parts()
    assert names(record(lambda: train_parts(model, torch.optim.SGD(model.parameters(), 0.1)))) == NAMES


def test_an_older_model_in_a_global_variable(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "MODEL", model := parts(), raising=False)
    assert names(record(lambda: train_parts(model))) == NAMES


def test_an_older_model_whose_forward_is_called_directly():
    optimizer = torch.optim.SGD((model := Net()).parameters(), 0.1)
    assert names(record(lambda: train(model.forward, optimizer, 3))) == NAMES


def test_an_older_optimizer_that_never_steps():
    model = Net()
    stepping, idle = (torch.optim.SGD(part.parameters(), 0.1) for part in (model.head, model.body))
    run_id = record(lambda: train(model, stepping, 30, before=lambda *_: idle.zero_grad()))
    assert "their optimizer never steps" in diagnose(run_id)["message"][0]


@pytest.mark.parametrize(
    "derive",
    [
        lambda model, x: torch.autograd.functional.jacobian(model, x, vectorize=True),
        lambda model, x: torch.autograd.functional.hessian(lambda x: model(x).pow(2).sum(), x, vectorize=True),
        lambda model, x: torch.autograd.grad(
            model(x.requires_grad_()), x, torch.eye(10)[:, None], is_grads_batched=True
        )[0],
    ],
)
def test_batched_gradients(derive):
    model, x = mlp(), batch(1)[0]
    expected = derive(model, x)
    autolog()
    assert torch.equal(derive(model, x), expected)


@pytest.mark.parametrize("broken", ["readable", "norms", "number", "floating", "picked"])
def test_a_fault_in_every_hook_that_reads_a_tensor(broken, monkeypatch, caplog):
    def training(reference):
        model, scaler = mlp(), torch.amp.GradScaler("cpu")
        loop(reference, model, steps=2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            x, y = batch()
            optimizer.zero_grad()
            scaler.scale(cross_entropy(model(x), y)).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            nn.utils.clip_grad_value_(model.parameters(), 0.001)
            scaler.step(optimizer)
            scaler.update()

    monkeypatch.delenv("MLFLOW_GRADHEALTH_STRICT")
    monkeypatch.setattr(tensors, broken, lambda *args: 1 / 0)
    unchanged(training)
    assert scan("test")["status"].tolist() != ["healthy"]
    assert len([record for record in caplog.records if "internal error" in record.message]) == 1
