"""Runs with more than one training in them: resumed ones, several processes, folds, and a GAN."""

import mlflow
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mlflow_gradhealth import checkpoints, compare, diagnose, history, scan, sweep
from mlflow_gradhealth.records import ACTIVATIONS, INPUT
from tests.diagnosis import experiments
from tests.store.support import select
from tests.support import mlp, record, train


def state_of(model, optimizer):
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}


def first_attempt(steps, after=lambda model, optimizer: None, **how):
    def training():
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        train(model, optimizer, steps, **how)
        torch.save(state_of(model, optimizer), "first.pt")
        after(model, optimizer)

    return record(training, silent=True)


def resume(run_id, steps, lr, **how):
    with mlflow.start_run(run_id):
        model, state = mlp(7), torch.load("first.pt")
        optimizer = torch.optim.Adam(model.parameters())
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        optimizer.param_groups[0]["lr"] = lr
        losses = train(model, optimizer, steps, **how)
        torch.save(state_of(model, optimizer), "second.pt")
    return losses


def test_a_resumed_run_is_judged_by_the_steps_that_led_to_its_final_weights(workspace):
    baseline = record(lambda: train(mlp(1), steps=60), silent=True)

    def ruin(model, optimizer):
        train(model, optimizer, 20, before=lambda step, optimizer, x: x.fill_(float("nan")))

    run_id = first_attempt(60, ruin)
    losses = resume(run_id, 90, 0.005)
    result = compare(run_id)
    assert (result.status, result.baselines) == ("healthy", [baseline])
    assert result.layers["init_std"].tolist() == pytest.approx(result.layers["baseline_init_std"].tolist(), rel=0.1)
    abandoned = result.findings.set_index("rule").loc["non-finite"]
    assert (abandoned.severity, abandoned.step, abandoned.attempt) == ("info", 60, 0)
    row = scan("test").iloc[1]
    assert (row.steps, row.peak_lr) == (150, 0.01)
    assert min(losses[-15:]) < row.final_loss < max(losses[-15:])
    slow = compare(record(lambda: train(mlp(2), steps=150, lr=5e-4), silent=True))
    assert (slow.baselines, slow.findings["rule"].tolist()) == ([run_id], ["lr-regression"])
    assert sweep("test")["checkpoint"][0] == str(workspace / "second.pt")


def test_a_fault_before_the_resume_counts_and_spoils_the_later_checkpoints():
    def unscaled(step, optimizer, x):
        x *= 255

    run_id = first_attempt(30, before=unscaled)
    resume(run_id, 30, 0.01, before=unscaled)
    found = diagnose(run_id).iloc[0]
    assert (found.rule, found.severity, found.step, found.last_good_checkpoint) == ("input-scale", "warning", 0, None)
    assert set(checkpoints(run_id)["status"]) == {"bad"}


def test_two_processes_that_train_at_once_are_not_attempts_of_each_other():
    experiment = experiments.Experiment()
    broken = (
        experiments.record().broken(40).alter(ACTIVATIONS, INPUT, at=40, state="nan").with_stream(host="a", process=1)
    )
    for began, status, labels in (
        (10, "critical", {(0, "Net"), (0, "Net#2")}),
        (70, "healthy", {(0, "Net"), (1, "Net")}),
    ):
        run_id = experiment.begin()
        experiments.upload(run_id, broken, experiments.record(began=began).with_stream(host="a", process=2))
        assert diagnose(experiment.end(run_id, 200)).attrs["status"] == status
        assert set(history(run_id)[["attempt", "model"]].itertuples(index=False, name=None)) == labels
        assert set(select("SELECT attempt, model FROM gradhealth_steps WHERE run_id = :id", id=run_id)) == labels


def test_each_fold_is_compared_by_its_own_validation_loss_and_the_row_shows_the_flagged_one():
    def folds(*rates):
        for fold, lr in enumerate(rates):
            model = mlp(fold)
            optimizer = torch.optim.Adam(model.parameters(), lr)
            for epoch in range(3):
                mlflow.log_metric("val_loss", sum(train(model, optimizer, 30)[-10:]) / 10, step=epoch)

    record(lambda: folds(0.01), silent=True)
    run_id = record(lambda: folds(0.01, 0.001, 0.01), silent=True)
    (found,) = diagnose(run_id).itertuples()
    steps = history(run_id)
    assert (found.rule, set(steps["lr"][steps["model"] == found.model])) == ("lr-regression", {0.001})
    assert "validation loss" in found.message
    row = scan("test").iloc[1]
    assert (row.peak_lr, row.final_loss > 1) == (0.001, True)


def test_a_gans_nan_is_the_generators_and_each_model_has_its_own_checkpoints(workspace):
    def gan():
        torch.manual_seed(0)
        generator = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
        critic = nn.Sequential(nn.Linear(2, 24), nn.ReLU(), nn.Linear(24, 1))
        makes, judges = (torch.optim.Adam(model.parameters(), 1e-3) for model in (generator, critic))
        for step in range(50):
            fake = generator(torch.randn(32, 4))
            judges.zero_grad()
            (F.softplus(critic(fake.detach())) + F.softplus(-critic(torch.randn(32, 2) + 2))).mean().backward()
            judges.step()
            makes.zero_grad()
            F.softplus(-critic(fake + (fake * 0).sqrt() if step == 35 else fake)).mean().backward()
            makes.step()
            if step % 20 == 19:
                torch.save(generator.state_dict(), f"generator-{step + 1}.pt")
                torch.save(critic.state_dict(), f"critic-{step + 1}.pt")

    found = diagnose(record(gan, silent=True))
    columns = ["model", "step", "last_good_checkpoint", "first_bad_checkpoint"]
    assert found[columns].to_numpy().tolist() == [
        [name, step, f"{workspace}/{name}-20.pt", f"{workspace}/{name}-40.pt"]
        for name, step in (("generator", 35), ("critic", 36))
    ]


def test_a_parent_gets_its_status_when_it_ends(capsys):
    def children():
        for lr in (0.01, 2e-3):
            with mlflow.start_run(nested=True):
                train(mlp(), steps=60, lr=lr)

    parent = record(children)
    assert "It sums up 2 child runs: 1 warning, 1 healthy." in capsys.readouterr().err
    tags = mlflow.get_run(parent).data.tags
    assert (tags["gradhealth.status"], tags["gradhealth.finding"]) == ("warning", "lr-regression")
    assert diagnose(parent).attrs["status"] == "warning"
