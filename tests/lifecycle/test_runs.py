"""Which run the record goes to, and when it can be read."""

import gc
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import mlflow
import pytest
from mlflow import start_run

import mlflow_gradhealth
from mlflow_gradhealth.export import writer
from tests.faults.script import Job
from tests.faults.support import assert_every_row_once, only_run, runs, spools, stored, until


@pytest.fixture
def job(monkeypatch):
    monkeypatch.setattr(writer, "FIRST_UPLOAD_SECONDS", 999)  # so that only the run's end can have sent the rows
    mlflow_gradhealth.autolog(silent=True)
    return Job()


def _summary():
    return [(run.info.status, len(stored(run.info.run_id))) for run in runs()]


def _in_a_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_a_script_with_no_run_gets_one_at_its_first_step_and_bare_calls_land_in_it(job):
    assert not runs()
    job.train(1)
    run_id = mlflow.active_run().info.run_id
    job.train(59)
    mlflow.log_metric("accuracy", 0.5)
    mlflow.log_param("width", 16)
    mlflow.end_run()
    run = only_run()
    assert (run.info.run_id, run.info.status) == (run_id, "FINISHED")
    assert (run.data.metrics["accuracy"], run.data.params) == (0.5, {"width": "16"})
    assert "mlflow.source.name" in run.data.tags
    assert_every_row_once(run_id)
    assert not spools()


def test_our_run_draws_nothing_from_the_trainings_generator():
    bare = Job()
    bare.train(5)
    expected = bare.state(), random.random()
    mlflow_gradhealth.autolog(silent=True)
    job = Job()
    job.train(5)
    mlflow_gradhealth.autolog(disable=True)
    assert (job.state(), random.random()) == expected
    assert _summary() == [("FINISHED", 5)]
    assert mlflow.last_active_run().info.run_id == only_run().info.run_id


@pytest.mark.parametrize("nested", [False, True])
def test_a_later_start_run_ends_ours_and_starts_a_fresh_one(job, nested):
    job.train(5)
    with start_run(nested=nested) as theirs:  # imported by name, before `autolog()`
        assert _summary() == [("FINISHED", 5), ("RUNNING", 0)]
        job.train(7)
    assert mlflow.active_run() is None
    assert _summary() == [("FINISHED", 5), ("FINISHED", 7)]
    assert "mlflow.parentRunId" not in theirs.data.tags


def test_start_run_does_not_raise_when_our_run_was_deleted_or_ended_behind_our_back(job):
    job.train(5)
    mlflow.delete_run(mlflow.active_run().info.run_id)
    with mlflow.start_run():
        job.train(6)
    job.train(7)
    mlflow.MlflowClient().set_terminated(mlflow.active_run().info.run_id)
    with mlflow.start_run():
        job.train(8)
    assert _summary() == [("FINISHED", 6), ("FINISHED", 7), ("FINISHED", 8)]
    assert len(spools()) == 1  # the deleted run may be restored


def test_the_scripts_own_mistake_still_raises(job):
    with mlflow.start_run():
        job.train(1)
        with pytest.raises(Exception, match="already active"):
            mlflow.start_run()


def test_the_record_follows_nested_runs(job):
    with mlflow.start_run():
        job.train(3)
        with mlflow.start_run(nested=True):
            job.train(5)
        job.train(4)
    assert _summary() == [("FINISHED", 7), ("FINISHED", 5)]


def test_a_run_that_ends_by_an_exception_is_readable_at_once(job):
    with pytest.raises(ZeroDivisionError), mlflow.start_run():
        job.train(60)
        raise ZeroDivisionError
    assert only_run().info.status == "FAILED"
    assert only_run().data.tags["gradhealth.status"] == "healthy"
    assert_every_row_once(only_run().info.run_id)


def test_flush_makes_a_run_readable_while_it_goes_on(job):
    job.train(20)
    mlflow_gradhealth.flush()
    assert only_run().info.status == "RUNNING"
    assert_every_row_once(only_run().info.run_id, steps=20)


def test_the_run_that_the_environment_names_is_used_and_left_for_the_script(job, monkeypatch):
    run_id = mlflow.MlflowClient().create_run(os.environ["MLFLOW_EXPERIMENT_ID"]).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    job.train(5)
    with mlflow.start_run() as run:
        assert only_run().info.status == "RUNNING"
        job.train(6)
    assert run.info.run_id == run_id
    assert _summary() == [("FINISHED", 11)]


def test_the_experiment_that_the_environment_names_is_made(job, monkeypatch):
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_ID")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "new")
    job.train(5)
    assert mlflow.get_experiment(mlflow.active_run().info.experiment_id).name == "new"


def test_a_run_that_cannot_be_made_costs_one_warning_and_does_not_get_in_the_way(job, caplog):
    mlflow.delete_experiment(os.environ["MLFLOW_EXPERIMENT_ID"])
    job.train(5)
    mlflow_gradhealth.flush()
    mlflow.set_experiment("other")
    mlflow.log_metric("accuracy", 0.5)
    job.train(6)
    mlflow.end_run()
    assert _summary() == [("FINISHED", 6)]
    (warning,) = [record.getMessage() for record in caplog.records if record.name == "mlflow_gradhealth"]
    assert "'active' state" in warning


def test_threads_share_our_run(job):
    _in_a_thread(lambda: job.train(5))
    mlflow.log_metric("on the main thread", 1)
    job.train(5)
    _in_a_thread(lambda: mlflow.log_metric("on another", 1))
    with mlflow.start_run():
        _in_a_thread(lambda: job.train(3))
    assert _summary() == [("FINISHED", 10), ("FINISHED", 3)]
    assert {"on the main thread", "on another"} <= set(runs()[0].data.metrics)


def test_a_helper_thread_with_a_run_of_its_own_leaves_ours_alone(job):
    def helper():
        with mlflow.start_run():
            mlflow.log_metric("accuracy", 0.5)

    job.train(5)
    _in_a_thread(helper)
    job.train(5)
    mlflow.end_run()
    assert _summary() == [("FINISHED", 10), ("FINISHED", 0)]


def test_a_bare_call_after_a_change_of_server_goes_to_the_new_one(job, workspace, shared_server):
    job.train(5)
    client, ours = mlflow.MlflowClient(), mlflow.active_run().info.run_id
    mlflow.set_tracking_uri(shared_server)
    mlflow.set_experiment(workspace.name)
    mlflow.log_metric("accuracy", 0.5)
    assert only_run().data.metrics == {"accuracy": 0.5}
    assert client.get_run(ours).info.status == "FINISHED"


def test_runs_leave_no_thread_and_no_recording_behind(job):
    def writers():
        gc.collect()
        return sum(type(thing) is writer.Writer for thing in gc.get_objects())

    threads, before = set(threading.enumerate()), writers()
    for _ in range(3):
        with mlflow.start_run():
            job.train(2)
    until(lambda: not any(thread.name.startswith("gradhealth") for thread in set(threading.enumerate()) - threads))
    assert writers() <= before + 1  # the optimizer knows its last one


def test_disable_takes_our_patches_off_mlflow():
    owners = (mlflow.MlflowClient, mlflow.tracking.fluent)
    before = [{name: value for name, value in vars(owner).items() if callable(value)} for owner in owners]
    mlflow_gradhealth.autolog()
    mlflow_gradhealth.autolog(disable=True)
    assert [{name: vars(owner)[name] for name in was} for owner, was in zip(owners, before, strict=True)] == before
