"""The ways in which people write a PyTorch loop."""

import math
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_  # before `autolog()`, as scripts do

from mlflow_gradhealth import history
from tests.pytorch.checks import (
    Reference,
    assert_true,
    batch,
    close_to,
    cross_entropy,
    layers_seen,
    loop,
    norm,
    unchanged,
)
from tests.support import mlp, warnings_of


def test_accumulation():
    def training(reference):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(4):
            total = 0
            for x, y in (batch(), batch(), batch()):
                loss = cross_entropy(model(x), y) / 3
                loss.backward()
                total += loss.item()
            reference.note(model, total)
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    run_id, reference = unchanged(training)
    assert assert_true(run_id, reference)["backward_passes"].tolist() == [3] * 4
    assert not history(run_id, "parameters")["carried_grad_norm"].fillna(0).any()


@pytest.mark.parametrize(
    "clip",
    [
        lambda model: clip_grad_norm_(model.parameters(), 0.05),
        lambda model: clip_grad_norm_(model.parameters(), 0.01, norm_type=math.inf),
        lambda model: clip_grad_norm_(parameters=model[4].weight, max_norm=0.01),
        lambda model: clip_grad_value_(model.parameters(), 0.001),
    ],
    ids=["norm", "largest", "one-tensor", "value"],
)
def test_the_norm_before_and_after_clipping(clip):
    after = Reference()

    def training(reference):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(6):
            x, y = batch()
            optimizer.zero_grad()
            cross_entropy(model(x), y).backward()
            reference.note(model)
            clip(model)
            after.note(model)
            optimizer.step()

    run_id, reference = unchanged(training)
    steps = history(run_id)
    assert steps["grad_norm"].tolist() == close_to(reference.totals)
    assert steps["clipped_grad_norm"].tolist() == close_to(after.totals[6:])
    assert (steps["clipped_grad_norm"] < 0.99 * steps["grad_norm"]).all()


@pytest.mark.parametrize("make", [partial(torch.optim.LBFGS, max_iter=4), torch.optim.Adam], ids=["lbfgs", "adam"])
def test_closures(make):
    def training(reference):
        model, (x, y) = mlp(), batch()
        optimizer = make(model.parameters(), lr=0.1)

        def closure():
            optimizer.zero_grad()
            loss = cross_entropy(model(x), y)
            loss.backward()
            if len(reference.norms) == step:
                reference.note(model, loss)
            return loss

        for step in range(4):
            optimizer.step(closure) if step % 2 else optimizer.step(closure=closure)

    run_id, reference = unchanged(training)
    assert_true(run_id, reference)
    assert not history(run_id, "parameters")["carried_grad_norm"].fillna(0).any()


def test_parameter_groups_and_an_optimizer_that_calls_its_parent():
    class Child(torch.optim.SGD):
        def step(self):
            return super().step()

    def training(reference):
        model = mlp()
        torch.optim.SGD(model.parameters())  # gives the parent's `step` its hooks too
        groups = [{"params": model[:4].parameters()}, {"params": model[4].parameters(), "lr": torch.tensor(0.5)}]
        loop(reference, model, Child(groups, 0.125))

    run_id, reference = unchanged(training)
    assert set(assert_true(run_id, reference)["lr"]) == {0.125}
    rows = history(run_id, "parameters", steps=2)
    assert rows["lr"].tolist() == [0.125] * 4 + [0.5] * 2
    assert rows["update_norm"].tolist() == close_to((rows["lr"] * rows["grad_norm"]).tolist(), rel=1e-3)


def test_a_gan_has_a_stream_for_each_optimizer():
    class Generator(nn.Sequential): ...

    class Critic(nn.Sequential): ...

    critics, scores = [], []

    def training(reference):
        generator, critic = Generator(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 64)), Critic(mlp(), nn.Linear(10, 1))
        optimizers = [torch.optim.Adam(model.parameters()) for model in (generator, critic)]
        critics.append(Reference())
        scores.clear()
        for _ in range(5):
            fake = generator(torch.randn(16, 4))
            real = critic(batch()[0])
            scores.append(real.mean().item())
            loss = nn.functional.softplus(-real).mean() + nn.functional.softplus(critic(fake.detach())).mean()
            optimizers[1].zero_grad()
            loss.backward()
            critics[-1].note(critic, loss)
            optimizers[1].step()
            loss = nn.functional.softplus(-critic(fake)).mean()
            optimizers[0].zero_grad()
            loss.backward()
            reference.note(generator, loss)
            optimizers[0].step()

    run_id, reference = unchanged(training, log_every_n_steps=1)
    assert_true(run_id, reference, model="Generator")
    assert_true(run_id, critics[-1], model="Critic")
    rows = history(run_id, "activations", layers="1")
    assert rows[rows["model"] == "Critic"]["mean"].tolist() == close_to(scores)
    assert rows[rows["model"] == "Generator"]["step"].tolist() == list(range(5))
    assert warnings_of(run_id).empty


def test_one_backward_pass_for_two_optimizers():
    def training(reference):
        model = mlp()
        optimizers = torch.optim.SGD(model[:4].parameters(), 0.1), torch.optim.Adam(model[4].parameters())
        for _ in range(4):
            x, y = batch()
            model.zero_grad()
            loss = cross_entropy(model(x), y)
            loss.backward()
            reference.note(model, loss)
            for optimizer in optimizers:
                optimizer.step()

    run_id, reference = unchanged(training)
    steps = history(run_id)
    assert steps["loss"].tolist() == close_to(reference.losses * 2)
    assert steps.groupby("step")["grad_norm"].agg(lambda norms: math.hypot(*norms)).tolist() == close_to(
        reference.totals
    )
    assert warnings_of(run_id).empty


@pytest.mark.parametrize("by_hand", [False, True])
def test_bare_parameters(by_hand):
    def training(reference):
        weight, bias = torch.randn(64, 10, requires_grad=True), torch.zeros(10, requires_grad=True)
        named = {"weight": weight, "bias": bias}
        optimizer = None if by_hand else torch.optim.SGD(named.items(), 0.1)
        for _ in range(5):
            x, y = batch()
            loss = cross_entropy(x @ weight + bias, y)
            loss.backward()
            reference.note(named, loss)
            if optimizer:
                optimizer.step()
            for parameter in named.values():
                if by_hand:
                    parameter.data -= 0.1 * parameter.grad
                parameter.grad = None

    run_id, reference = unchanged(training)
    steps = history(run_id) if by_hand else assert_true(run_id, reference)
    assert steps["grad_norm"].tolist() == close_to(reference.totals)
    rows = history(run_id, "parameters", steps=0)
    assert rows["update_norm"].tolist() == close_to((0.1 * rows["grad_norm"]).tolist(), rel=1e-3)


def test_sparse_gradients_sum_duplicate_indices():
    dense = []

    def training(reference):
        model = nn.Sequential(nn.Embedding(40, 10, sparse=True))
        optimizer = torch.optim.SparseAdam(model.parameters())
        loop(reference, model, optimizer, forward=lambda x: model((x * 16).long()).mean(1))
        dense.append(model[0].weight.grad.to_dense())
        assert not model[0].weight.grad.is_coalesced()

    run_id, reference = unchanged(training, log_every_n_steps=1)
    assert_true(run_id, reference)
    row = history(run_id, "parameters", steps=5).iloc[0]
    assert row["grad_zero_fraction"] == close_to(float((dense[1] == 0).double().mean()))
    assert row["grad_std"] == close_to(float(dense[1].std(correction=0)))


def test_tied_weights_count_once():
    def training(reference):
        model = nn.Sequential(nn.Embedding(17, 8), nn.Linear(8, 17, bias=False))
        model[1].weight = model[0].weight
        loop(reference, model, forward=lambda x: model((x * 16).long()).mean(1))

    run_id, reference = unchanged(training)
    assert_true(run_id, reference)
    assert set(history(run_id, "parameters")["parameter"]) == {"0.weight"}
    assert layers_seen(run_id) == ["0", "1"]


def test_optimizers_that_step_inside_the_backward_pass():
    def training(reference):
        model = nn.Linear(64, 10)
        reference.note(model)
        for parameter in model.parameters():
            optimizer = torch.optim.SGD([parameter], 0.1)

            def step(parameter, optimizer=optimizer):
                norms.append(norm(parameter.grad))
                optimizer.step()
                optimizer.zero_grad()

            parameter.register_post_accumulate_grad_hook(step)
        norms.clear()
        for _ in range(3):
            x, y = batch()
            cross_entropy(model(x), y).backward()

    norms = []
    run_id, _ = unchanged(training)
    assert sorted(history(run_id)["grad_norm"]) == close_to(sorted(norms))
    assert warnings_of(run_id).empty
