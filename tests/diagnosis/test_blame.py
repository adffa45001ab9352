"""What counts as worse, and which change it is put down to."""

import mlflow
import pytest

from mlflow_gradhealth import GradHealthError, autolog, compare, diagnose, scan
from mlflow_gradhealth.analytics.fetching import thinned
from mlflow_gradhealth.records import PARAMETERS, STEPS, Event
from tests.diagnosis.experiments import Experiment, record, upload
from tests.support import gradhealth


def said(run_id, *args, **options):
    return {row.rule: row.severity for row in compare(run_id, *args, **options).findings.itertuples()}


def first(run_id):
    return diagnose(run_id).iloc[0]


def add(experiment, altered):
    upload(run_id := experiment.begin(), altered(record(0.9, began=experiment.now)))
    return experiment.end(run_id, 60)


def test_each_change_is_told_from_the_others():
    experiment = Experiment()
    baseline = experiment.add()

    def worse(loss=0.9, **how):
        return said(experiment.add(loss, **how), baseline)

    assert worse(lr=1e-3) == {"lr-regression": "warning"}
    assert worse(scale=0.3) == {"init-regression": "warning"}
    assert worse(batch=256) == {"config-regression": "warning"}
    assert worse(lr=1e-3, scale=0.2) == {"lr-regression": "warning", "init-regression": "warning"}
    assert worse(lr=1e-4, batch=48) == {"lr-regression": "warning", "config-regression": "info"}
    assert worse(lr=0.03, batch=256) == {"config-regression": "warning"}
    assert worse(dropout=0.3) == {"config-regression": "info"}
    assert worse() == {"gradient-regression": "info"}
    assert worse(0.3, lr=0.02) == {"lr-regression": "info"}
    assert worse(0.32) == {}
    faded = add(experiment, lambda run: run.alter(PARAMETERS, "fc1.weight", grad_norm=0.01))
    assert said(faded, baseline) == {"gradient-regression": "warning"}


def test_a_slightly_higher_loss_is_said_to_be_within_the_margin():
    experiment = Experiment()
    experiment.add()
    assert "That is within the margin of" in first(experiment.add(0.33, lr=0.02))["message"]


def test_a_message_gives_the_peak_rates_the_direction_and_the_first_commit():
    experiment = Experiment()

    def commit(name):
        return {"mlflow.source.git.commit": name * 40}

    baselines = [experiment.add(lr=lr, tags=commit("a")) for lr in (0.02, 0.04)]
    experiment.add(0.9, lr=0.001, name="monday", tags=commit("b"))
    run_id = experiment.add(0.9, lr=0.001, tags=commit("c"))
    assert "It first shows at commit bbbbbbbbbb, in run monday; the last baseline ran at aaaa" in first(run_id).message
    found = compare(run_id, baselines).findings.iloc[0]
    assert "The peak learning rate is 0.001, 20x lower than the baselines' 0.02 and 0.04." in found.message
    assert found.advice == "raise the peak learning rate to 0.02."
    several = first(experiment.add(0.9, lr=0.12, batch=256))
    assert "the batch size from 32 to 256 and the peak learning rate from 0.04 to 0.12" in several.message


def test_the_cuts_of_a_plateau_scheduler_are_no_change():
    experiment = Experiment()

    def cut_at(step, loss):
        run = record(loss, began=experiment.now, steps=100).alter(STEPS, since=step, lr=0.001)
        upload(run_id := experiment.begin(), run.event(Event.PLATEAU, 10, value=0.1, text="2"))
        return experiment.end(run_id, 100)

    cut_at(90, 0.3)
    assert said(cut_at(20, 0.9)) == {"gradient-regression": "info"}


def test_the_margin_goes_by_progress_and_not_by_the_size_of_the_loss():
    experiment = Experiment()
    for final in (1.5, 1.52, 1.55):
        experiment.add(1.5, metrics={"val_loss": [1.9, 1.6, final, final]})
    run_id = experiment.add(1.5, lr=0.1, metrics={"val_loss": [2.0, 1.8, 1.7, 1.7]})
    assert "validation loss (val_loss) is 1.7, against 1.5 to 1.55" in first(run_id).message
    assert (first(run_id).severity, said(run_id, tolerance=0.2)) == ("warning", {"lr-regression": "info"})


def test_a_huge_first_loss_does_not_widen_the_margin():
    experiment = Experiment()

    def run(loss, lr):
        upload(
            run_id := experiment.begin(),
            record(loss, lr=lr, steps=200, began=experiment.now).alter(STEPS, until=3, loss=200.0),
        )
        return experiment.end(run_id, 200)

    run(0.3, 0.01)
    assert said(run(0.9, 1e-3))["lr-regression"] == "warning"


def test_the_users_metric_from_the_call_the_record_or_the_experiment():
    experiment = Experiment()
    experiment.add(metrics={"score": [10, 40, 50, 50]})
    lower = {"lr": 0.003, "metrics": {"score": [10, 20, 20, 20]}}
    run_id = experiment.add(**lower, state="FAILED")
    assert compare(run_id).status == compare(run_id, metric="score", mode="min").status == "healthy"
    assert compare(run_id, metric="score", mode="max").status == "warning"
    assert gradhealth("compare", run_id, "--metric", "score", "--mode", "max", "--fail-on", "warning").exit_code == 1
    assert compare(run_id, metric="score", mode="max", tolerance=31).status == "healthy"
    assert first(experiment.add(**lower, options={"metric": "score", "mode": "max"})).rule == "lr-regression"
    Experiment(metric="score", mode=" MAX ")
    assert scan("test")["status"].tolist() == ["healthy", "warning", "warning"]
    Experiment(tolerance="31")
    assert set(scan("test")["status"]) == {"healthy"}
    Experiment(tolerance="0,5")
    assert "gradhealth.tolerance must be a number from 0, not '0,5'" in scan("test")["message"][0]


def test_a_metric_that_was_never_logged_is_an_error_that_lists_the_others():
    experiment = Experiment()
    metrics = {"accuracy": [0.9], "score": [1.0]}
    with pytest.raises(GradHealthError, match=r"never logged the metric 'acc'\. Its metrics are accuracy, score\."):
        compare(run_id := experiment.add(metrics=metrics), metric="acc")
    with pytest.raises(GradHealthError, match="whether more of 'score' is better"):
        compare(run_id, metric="score")
    mistyped = experiment.add(metrics=metrics, options={"metric": "acc"})
    assert diagnose(mistyped).attrs["status"] == "unknown"
    result = gradhealth("compare", mistyped)
    assert (result.exit_code, "accuracy, score" in result.stderr) == (2, True)


@pytest.mark.parametrize("options", [{"metric": ""}, {"mode": "best"}, {"tolerance": -1}, {"tolerance": "1"}], ids=str)
def test_a_wrong_option_is_refused(options):
    with pytest.raises(GradHealthError, match=f"{next(iter(options))} must be"):
        autolog(**options)


@pytest.mark.parametrize("count", [1, 400, 401, 1002, 5003])
def test_thinning_keeps_the_last_point_of_a_metric_and_of_each_fold(count):
    points = [(fold * count + step, step, 0.0) for fold in range(2) for step in range(count)]
    kept = thinned(points)
    assert {points[count - 1], points[-1]} <= set(kept)
    assert len(kept) <= 403


def test_a_policy_is_compared_only_by_a_metric():
    experiment = Experiment()

    def policy(loss, lr, returns):
        run = record(loss, lr=lr, began=experiment.now).event(Event.REINFORCEMENT, text="policy")
        upload(run_id := experiment.begin(), run)
        for step, value in enumerate(returns):
            mlflow.MlflowClient().log_metric(run_id, "return", value, int(run.stream["time"] + 20 * step) * 1000, step)
        return experiment.end(run_id, 60)

    policy(0.1, 0.01, [20, 90, 200, 200])
    slow = compare(policy(9.0, 1e-4, [20, 21, 22, 22]))
    assert slow.status == "healthy"
    assert "Name a metric that does, with metric=" in slow.findings.attrs["notes"][0]
    assert said(slow.run_id, metric="return") == {"lr-regression": "critical"}


def test_in_a_search_only_a_lone_change_is_a_regression_and_the_parent_sums_up():
    experiment = Experiment()
    parent = experiment.begin("search")
    child = {"tags": {"mlflow.parentRunId": parent}}
    experiment.add(**child), experiment.add(0.9, lr=1e-3, dropout=0.1, **child), experiment.add(0.9, batch=512, **child)
    assert set(scan("test")["status"]) == {"healthy"}
    assert gradhealth("scan", "test", "--fail-on", "warning").exit_code == 0
    assert gradhealth("compare", parent, "--fail-on", "warning").exit_code == 0
    lone = experiment.add(0.9, lr=1e-3, name="lone", **child)
    experiment.end(parent, 0)
    found = diagnose(parent)
    assert (found.attrs["status"], found["run_id"].tolist()) == ("warning", [lone])
    assert "It sums up 4 child runs: 1 warning, 3 healthy." in found.attrs["notes"][0]
    for _ in range(2):
        assert gradhealth("sync").exit_code == 0
        scanned = scan("test").set_index("run_id")["status"][parent]
        assert mlflow.get_run(parent).data.tags["gradhealth.status"] == scanned == "warning"
