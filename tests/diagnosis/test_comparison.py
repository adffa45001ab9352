"""Verdicts against baselines, and how baselines are chosen."""

import json
from functools import partial

import mlflow
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from mlflow_gradhealth import GradHealthError, compare, diagnose, scan
from mlflow_gradhealth.analytics import regression
from mlflow_gradhealth.analytics.reader import Reader
from tests.support import gradhealth, mlp, record, train


def run(seed=0, *, lr=0.01, std=None, steps=120, build=mlp, name=None, optimizer=None, options=None, **how):
    def training():
        model = build(seed)
        for parameter in model.parameters():
            if std and parameter.ndim > 1:
                nn.init.normal_(parameter, std=std)
        mlflow.log_params({"lr": lr, "data": "digits"})
        train(model, optimizer and optimizer(model), steps, lr=lr, **how)

    return record(training, name, silent=True, **(options or {}))


def regressions(result):
    found = result.findings[result.findings["rule"].str.endswith("-regression")]
    return {row.rule: row.severity for row in found.itertuples()}


def warned(result):
    return {rule for rule, severity in regressions(result).items() if severity != "info"}


def test_each_change_is_told_from_the_other():
    baselines = [run(seed) for seed in range(3)]
    assert compare(run(3), baselines).findings.empty
    assert warned(compare(run(4, lr=1e-4), baselines)) == {"lr-regression"}
    assert warned(compare(run(5, std=2.0), baselines)) == {"init-regression"}
    assert warned(compare(run(6, lr=1e-4, std=2.0), baselines)) == {"lr-regression", "init-regression"}
    assert regressions(compare(run(7, lr=0.016), baselines)) == {"lr-regression": "info"}
    smoothed = run(8, loss_of=partial(F.cross_entropy, label_smoothing=0.3))
    assert regressions(compare(smoothed, baselines)) == {"gradient-regression": "info"}


def test_a_schedule_that_goes_wrong_has_its_ratio_onset_and_checkpoints(workspace):
    def schedule(step, optimizer, x):
        optimizer.param_groups[0]["lr"] = 0.5 if step >= 80 else 0.01
        if step % 30 == 0:
            torch.save(dict(enumerate(optimizer.param_groups[0]["params"])), f"{step}.pt")

    run(0)
    run_id = run(1, before=schedule)
    first = diagnose(run_id).iloc[0]
    assert (first.rule, first.step) == ("lr-regression", 80)
    assert "rose to 0.5, 50x the 0.01" in first.message
    assert (first.last_good_checkpoint, first.first_bad_checkpoint) == (f"{workspace}/60.pt", f"{workspace}/90.pt")
    assert mlflow.get_run(run_id).data.tags["gradhealth.finding"] == "lr-regression"


def test_a_summed_loss_under_sgd_is_a_larger_step():
    def sgd(model):
        return torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    baseline = run(0, optimizer=sgd)
    result = compare(run(1, optimizer=sgd, loss_of=partial(F.cross_entropy, reduction="sum")), baseline)
    assert warned(result) == {"lr-regression"}
    assert "summed and not averaged" in result.findings["message"][0]
    assert result.params.empty


def test_one_parameter_group_is_named():
    def groups(first, model):
        return torch.optim.Adam(
            [{"params": model[2:].parameters()}, {"params": model[0].parameters(), "lr": first}], 0.01
        )

    result = compare(run(1, optimizer=partial(groups, 2.0)), run(0, optimizer=partial(groups, 0.01)))
    assert (result.findings["rule"][0], result.findings["layer"][0]) == ("lr-regression", "0")


def test_layers_are_aligned_when_wrapped_and_shifted():
    def rebuilt(seed):
        model = mlp(seed)
        model.insert(2, nn.Dropout(0.01))
        return nn.Sequential(model)

    result = compare(run(1, build=rebuilt, steps=90), run(0))
    assert list(result.findings["message"]) == []
    assert dict(zip(result.layers["layer"], result.layers["baseline_layer"], strict=True)) == {
        "0.0": "0",
        "0.3": "2",
        "0.5": "4",
    }


def test_a_validation_loss_that_both_logged_decides():
    def validated(value, step, optimizer, x):
        if step % 40 == 39:
            mlflow.log_metric("val_loss", value, step=step)

    baseline = run(0, before=partial(validated, 0.5))
    result = compare(run(1, lr=1e-3, before=partial(validated, 0.5)), baseline)
    assert regressions(result) == {"lr-regression": "info"}
    assert "validation loss (val_loss)" in result.findings["message"][0]
    assert "training loss" in compare(run(2, lr=1e-3), baseline).findings["message"][0]


def test_baselines_are_given_else_tagged_else_the_latest_healthy_ones():
    first = run(0, steps=30)
    assert compare(first).baselines == []
    assert "No baseline" in repr(compare(first))
    later = [run(seed, steps=30) for seed in (1, 2, 3)]
    run(4, steps=30, lr=30.0)
    run(5, steps=30, build=lambda seed: nn.Linear(64, 10))
    last = run(6, steps=30)
    assert compare(last).baselines == later
    mlflow.MlflowClient().set_tag(first, "gradhealth.baseline", "true")
    assert compare(last).baselines == [first]
    assert compare(last, later[0]).baselines == later[:1]
    assert compare(run(7, steps=30, options={"baseline": later[1]})).baselines == later[1:2]
    for itself in (last, [last, last]):
        with pytest.raises(GradHealthError, match="its own baseline"):
            compare(last, itself)


def test_scan_judges_a_sweep_alike_in_any_order_and_names_registered_versions(workspace):
    verdicts = []
    for name, rates in (("up", (1e-4, 0.007, 0.01, 2.0)), ("down", (2.0, 0.01, 0.007, 1e-4))):
        mlflow.set_experiment(name)
        ids = {rate: run(lr=rate, name=str(rate)) for rate in rates}
        verdicts.append(scan(name).set_index("run_name")["finding"].to_dict())
    assert (
        verdicts[0] == verdicts[1] == {"0.0001": "lr-regression", "0.007": None, "0.01": None, "2.0": "lr-regression"}
    )
    client = mlflow.MlflowClient()
    client.create_registered_model("digits")
    client.create_model_version("digits", str(workspace), run_id=ids[2.0])
    said = gradhealth("scan", "down").stdout
    assert "Registered from this run: models:/digits/1" in said
    assert "Healthy runs had peak learning rates of 0.007, 0.01." in said


def test_a_scan_after_a_sync_works_out_no_comparison(monkeypatch):
    mlflow.set_experiment("synced")
    run(lr=1e-4), run(lr=0.01)
    assert gradhealth("sync").exit_code == 0
    monkeypatch.delattr(regression, "judge")
    assert scan("synced")["finding"].tolist() == ["lr-regression", None]


def test_a_scan_goes_through_the_list_of_runs_no_more_often_as_it_grows(monkeypatch):
    mlflow.set_experiment("growing")
    listed, asked, passes = Reader.runs, [], []
    monkeypatch.setattr(Reader, "runs", lambda *args: asked.append(args) or listed(*args))
    for size in (2, 4):
        run(steps=25), run(steps=25)
        asked.clear()
        assert len(scan("growing")) == size
        passes.append(len(asked))
    assert passes[0] == passes[1]


def test_the_gate_and_what_compare_shows():
    baseline = run(0)
    blind = gradhealth("compare", baseline, "--fail-on", "warning")
    assert (blind.exit_code, "there is no baseline" in blind.stderr) == (2, True)
    assert gradhealth("compare", run(1), "--fail-on", "warning").exit_code == 0
    bad = run(2, lr=1e-4, name="<b>[red]bad")
    result = gradhealth("compare", bad, "--baseline", baseline, "--fail-on", "warning", "--format", "json")
    assert (result.exit_code, json.loads(result.stdout)[0]["rule"]) == (1, "lr-regression")
    shown = compare(bad)
    assert shown.params.to_numpy().tolist() == [["lr", "0.0001", "0.01"]]
    assert "<b>[red]bad" in repr(shown)
    assert "&lt;b&gt;[red]bad" in shown._repr_html_()
