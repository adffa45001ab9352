"""Unsent rows stay until they are sent, the user discards them, or the server has long denied their run."""

import math
import os
import time

import mlflow
import pytest
from mlflow.exceptions import MlflowException
from mlflow.protos.databricks_pb2 import INVALID_PARAMETER_VALUE, UNAUTHENTICATED
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from mlflow_gradhealth import chunks, diagnose, history
from mlflow_gradhealth.export.spool import Spool
from mlflow_gradhealth.export.upload import deliver_abandoned
from mlflow_gradhealth.tracking.own_run import OwnRun
from mlflow_gradhealth.tracking.server import RunAddress, Server
from tests.faults.support import charted, chunk_names, spools
from tests.store.support import DAY, make_run, tables, training
from tests.support import gradhealth, mlp, record, train


def leave(address, nan_at=None):
    """A spool of three chunks, as a trainer that could send nothing leaves it."""
    spool = Spool.create(address if isinstance(address, RunAddress) else RunAddress(mlflow.get_tracking_uri(), address))
    for first in (0, 10, 20):
        rows = training(range(first, first + 10), began=1e9, nan_at=nan_at, ended=first == 20)
        rows["stream"][0]["metric_prefix"] = "gradhealth"
        spool.append(tables(**rows))
        spool.seal()
    spool.release()
    return spool


@pytest.fixture
def sync_after(monkeypatch):
    def sync(days):
        with monkeypatch.context() as later:
            later.setattr(time, "time", lambda: now() + days * DAY)
            return gradhealth("sync")

    now = time.time
    return sync


def refuse(monkeypatch, method, code):
    def refusal(*args, **kwargs):
        raise MlflowException("refused", code)

    monkeypatch.setattr(mlflow.MlflowClient, method, refusal)


@pytest.mark.parametrize("code", [UNAUTHENTICATED, INVALID_PARAMETER_VALUE])
def test_no_refusal_costs_a_spool(code, sync_after, monkeypatch):
    leave(OwnRun.planned(mlflow.get_tracking_uri(), "pending"))
    with monkeypatch.context() as expired:
        refuse(expired, "get_experiment", code)
        assert [sync_after(days).exit_code for days in (8, 400)] == [2, 2]
    assert gradhealth("sync").exit_code == 0
    assert len(history(mlflow.search_runs()["run_id"].item())) == 30


def test_the_days_count_from_the_answer_that_there_is_no_such_run(sync_after):
    leave("f" * 32)
    assert [(sync_after(days).exit_code, len(spools())) for days in (30, 36, 38)] == [(2, 1), (2, 1), (0, 0)]


def test_a_deleted_run_keeps_its_spool_until_it_is_restored(sync_after):
    leave(run_id := make_run("run", steps=0), nan_at=25)
    mlflow.delete_run(run_id)
    for days in (0, 400):
        result = sync_after(days)
        assert (result.exit_code, f"gradhealth gc --unsent {run_id}" in result.stderr) == (0, True)
    mlflow.MlflowClient().restore_run(run_id)
    assert gradhealth("sync").exit_code == 0
    assert (len(chunk_names(run_id)), spools(), diagnose(run_id).attrs["status"]) == (3, [], "critical")


def test_the_user_can_discard_one():
    leave("a" * 32), leave("b" * 32)
    assert "Would discard 3 unsent files" in gradhealth("gc", "--unsent", "a" * 32, "--dry-run").stdout
    assert len(spools()) == 2
    assert [gradhealth("gc", "--unsent", "a" * 32).exit_code for _ in range(2)] == [0, 2]
    assert len(spools()) == 1


def test_a_spool_of_a_later_version_is_left_as_it_is(monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(chunks, "FORMAT", chunks.FORMAT + 1)
        spool = leave(make_run("run", steps=0))
    result = gradhealth("sync")
    assert (result.exit_code, "Upgrade mlflow-gradhealth" in result.stderr, len(spool.unsent())) == (2, True, 3)


def test_a_segment_that_a_power_cut_damaged_shows_as_a_gap():
    spool = Spool.create(RunAddress(mlflow.get_tracking_uri(), run_id := make_run("run", steps=0)))
    for first in (0, 10, 20):
        spool.append(tables(**training(range(first, first + 10), began=1e9, ended=first == 20)))
    spool.release()
    (spool.folder / "00000002.segment").write_bytes(b"")
    assert (len(history(run_id)), diagnose(run_id).attrs["status"]) == (20, "unknown")


@pytest.mark.parametrize("made_for, synced_in", [(None, "other"), ("other", "default")])
def test_a_spool_goes_only_to_its_own_workspace(made_for, synced_in, workspace, empty_database, monkeypatch):
    def runs_in(name):
        monkeypatch.setenv("MLFLOW_WORKSPACE", name or "default")
        return len(mlflow.search_runs(search_all_experiments=True))

    (workspace / "shared.db").write_bytes(empty_database.read_bytes())
    monkeypatch.setenv("MLFLOW_ENABLE_WORKSPACES", "true")
    mlflow.set_tracking_uri(f"sqlite:///{workspace}/shared.db")
    mlflow.create_workspace("other")
    address = OwnRun.planned(mlflow.get_tracking_uri(), "pending")
    address.workspace, address.plan["experiment_name"] = made_for, "private"
    leave(address)
    runs_in(synced_in)
    assert gradhealth("sync").exit_code == 0
    assert (runs_in(made_for), runs_in(synced_in)) == (1, 0)


@pytest.mark.parametrize("refused", ["a NaN", "any metric"])
def test_the_record_never_waits_on_its_metrics(refused, monkeypatch):
    def picky(client, run_id, metrics=(), **others):
        if any(math.isnan(point.value) or refused == "any metric" for point in metrics):
            raise MlflowException("UNIQUE constraint failed")
        log_batch(client, run_id, metrics=metrics, **others)

    leave(run_id := make_run("run", steps=0), nan_at=5)
    log_batch = mlflow.MlflowClient.log_batch
    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", picky)
    assert gradhealth("sync").exit_code == 0
    assert (len(chunk_names(run_id)), spools()) == (3, [])
    assert charted(run_id, "gradhealth/lr") == (list(range(30)) if refused == "a NaN" else [])


def test_only_the_trainers_machine_can_judge_a_run_whose_uploads_are_refused(monkeypatch):
    def denied(*args, **kwargs):
        raise PermissionError("AccessDenied")

    monkeypatch.setattr(LocalArtifactRepository, "log_artifact", denied)
    with monkeypatch.context() as trainers_machine:
        trainers_machine.setattr(LocalArtifactRepository, "list_artifacts", denied)
        run_id = record(lambda: train(mlp()))
        assert diagnose(run_id).attrs["status"] == "healthy"
    monkeypatch.setenv("MLFLOW_GRADHEALTH_STORE_URI", f"sqlite:///{os.getcwd()}/team.db")
    monkeypatch.setenv("MLFLOW_GRADHEALTH_SPOOL_DIR", "elsewhere")
    assert diagnose(run_id).attrs["status"] == "unknown"
    assert "none of its chunks has arrived" in gradhealth("report", "run", "digest", "--format", "csv").stdout


def test_a_run_is_ended_only_after_its_rows_are_sent_whichever_spool_sorts_first(monkeypatch):
    address, had_at_the_end = OwnRun.planned(mlflow.get_tracking_uri(), "pending"), []
    leave(address)
    address.ending = ("FINISHED", 1)
    (ending := Spool.create(address)).release()
    ending.folder.rename(ending.folder.with_name("0"))
    monkeypatch.setattr(Server, "set_status", lambda _, run_id, *ending: had_at_the_end.append(chunk_names(run_id)))
    assert not list(deliver_abandoned(Server()))
    assert [len(names) for names in had_at_the_end] == [3]
