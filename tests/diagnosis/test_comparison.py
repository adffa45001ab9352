"""Verdicts against baselines, on real training."""

import json
from functools import partial

import mlflow
import torch
from torch import nn
from torch.nn import functional as F

from mlflow_gradhealth import compare, diagnose, history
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
    assert "rose from 0.01 to 0.5 (50x) at step 80" in first.message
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


def test_scan_names_the_registered_versions_of_a_flagged_run(workspace):
    run(lr=0.01)
    client = mlflow.MlflowClient()
    client.create_registered_model("digits")
    client.create_model_version("digits", str(workspace), run_id=run(lr=2.0))
    said = gradhealth("scan", "test").stdout
    assert "Registered from this run: models:/digits/1" in said
    assert "Healthy runs had peak learning rates of 0.01." in said


def test_the_weight_decay_is_compared_too_and_undoing_what_is_named_repairs_the_run():
    def adam(lr, decay):
        return lambda model: torch.optim.Adam(model.parameters(), lr, weight_decay=decay)

    run(0, optimizer=adam(0.005, 1e-4))
    found = compare(run(1, optimizer=adam(0.015, 0.1))).findings.set_index("rule").loc["config-regression"]
    assert "weight decay from 0.0001 to 0.1 and the peak learning rate from 0.005 to 0.015" in found.message
    assert found.severity != "info"
    assert compare(run(1, optimizer=adam(0.015, 1e-4))).status == "healthy"


def test_a_plateau_schedulers_cuts_are_noticed():
    def training(metrics):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        for metric in metrics:
            train(model, optimizer, 15)
            scheduler.step(metric)

    record(partial(training, [4, 3, 2, 1, 0]), silent=True)
    cut = record(partial(training, [4, 4, 4, 4, 4]), silent=True)
    assert history(cut)["lr"].min() < 1e-4
    assert "lr-regression" not in regressions(compare(cut))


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
