"""`gradhealth sync`."""

from pathlib import Path

import mlflow
import pyarrow.parquet as pq
import pytest
from mlflow.exceptions import MlflowException

from mlflow_gradhealth import chunks
from mlflow_gradhealth.tracking.server import Server
from mlflow_gradhealth.views.publishing import publish
from tests import postgres
from tests.servers import free_port
from tests.store.support import DAY, contents, everything, make_run, run_names, select, tables, training, upload
from tests.support import gradhealth, mlp, record, train


def tags(run_id):
    found = mlflow.get_run(run_id).data.tags
    return found.get("gradhealth.status"), found.get("gradhealth.finding")


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or original(*given))
    return calls


def test_a_deleted_store_comes_back_the_same_on_either_database(workspace, monkeypatch):
    def poison(step, optimizer, x):
        if step == 10:
            x[0, 0] = float("nan")

    record(lambda: train(mlp()), "healthy")
    record(lambda: train(mlp(), before=poison), "broken")
    make_run("elsewhere", experiment="other", nan_at=15, saves=[10, 20])
    assert gradhealth("sync").exit_code == 0
    before = contents()
    assert all(before.values()) and run_names() == {"healthy", "broken", "elsewhere"}
    (workspace / "gradhealth.db").unlink()
    assert "Synced 3 runs (2 critical, 1 healthy)" in gradhealth("sync").output
    assert contents() == before
    with postgres.database() as uri:
        monkeypatch.setenv("MLFLOW_GRADHEALTH_STORE_URI", uri)
        assert gradhealth("sync").exit_code == 0
        after = contents()
    assert {view: set(rows) for view, rows in after.items()} == {view: set(rows) for view, rows in before.items()}


def test_only_what_is_new_is_fetched(store, monkeypatch):
    make_run("done")
    running = make_run("running", ended=False)
    foreign = make_run("not ours", steps=0)
    assert "2 new or changed" in gradhealth("sync").output
    before = everything()
    downloads, listings = spy(monkeypatch, Server, "download"), spy(monkeypatch, Server, "files")
    assert "0 new or changed." in gradhealth("sync").output
    assert everything() == before and not downloads
    assert foreign not in {call[1] for call in listings} and tags(foreign) == (None, None)
    upload(running, "0002", training(range(30, 50), began=before["gradhealth_stream_rows"][0][3], nan_at=40))
    assert "1 new or changed" in gradhealth("sync").output
    assert [call[2] for call in downloads] == [f"{chunks.FOLDER}/0002.parquet"]
    found = select("SELECT run_name, rule, step FROM gradhealth_findings ORDER BY position")
    assert found == [("running", "non-finite", 40), ("running", "gradient-regression", 40)]
    assert run_names() == {"done", "running"}


def test_a_record_that_arrives_after_the_run_ended_is_found(store):
    run_id = make_run("late", steps=0)
    gradhealth("sync")
    upload(run_id, "0001", training(range(30), began=0))
    mlflow.log_metric("gradhealth/grad_norm", 1.0, run_id=run_id)
    gradhealth("sync")
    assert select("SELECT run_name, status FROM gradhealth_runs") == [("late", "healthy")]


def test_experiments_and_dates_are_chosen(store):
    make_run("old", age=30 * DAY, steps=5, state="FAILED")  # or it would be fetched as a possible baseline
    make_run("new", steps=5)
    other = make_run("other", experiment="other", steps=5)
    make_run("third", experiment="third", steps=5)
    gradhealth("sync", "--experiment", "test", "--since", "7d")
    assert run_names() == {"new"}
    gradhealth("sync", "--since", "2001-02-03", "--until", "2 weeks")
    assert run_names() == {"new", "old"}
    gradhealth("sync", "--run", other)
    assert run_names() == {"new", "old", "other"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--experiment nope", "no experiment"),
        ("--run nope", "no run 'nope'"),
        ("--since 01/02/2026", "2026-01-31"),
        ("--since 3months", "30d"),
        ("--since 1d --until 2d", "later than"),
    ],
)
def test_a_mistake_is_one_line(arguments, cause):
    result = gradhealth("sync", *arguments.split())
    assert result.exit_code == 2 and cause in result.stderr and result.stderr.count("\n") == 1


def test_a_run_whose_trainer_died_gets_its_tags_and_report(store, published):
    run_id = make_run("killed", ended=False, nan_at=15)
    assert "1 tagged anew" in gradhealth("sync").output
    assert tags(run_id) == ("critical", "non-finite")
    assert published == [run_id]


def test_that_report_tells_of_the_finding(monkeypatch):
    monkeypatch.setattr("mlflow_gradhealth.views.publishing.publish", publish)  # the real one
    run_id = make_run("killed", ended=False, nan_at=15)
    gradhealth("sync")
    assert "non-finite" in mlflow.artifacts.load_text(f"runs:/{run_id}/gradhealth/report.html")


def test_a_report_is_made_once_if_the_tags_were_right(published):
    run_id = make_run("killed", ended=False, nan_at=15)
    Server().set_tags(run_id, {"gradhealth.status": "critical", "gradhealth.finding": "non-finite"})
    for _ in range(2):
        assert "tagged" not in gradhealth("sync").output
    assert published == [run_id]


def test_one_sync_repairs_a_tag_before_later_runs_choose_their_baselines(store):
    earlier, later = make_run("earlier", age=200), make_run("later", age=100)
    Server().set_tags(earlier, {"gradhealth.status": "warning", "gradhealth.finding": "lr-regression"})
    gradhealth("sync")
    assert tags(earlier) == tags(later) == ("healthy", "")
    assert select("SELECT baselines FROM gradhealth_runs ORDER BY start_time") == [(None,), (earlier,)]


def test_a_live_trainers_alarm_is_not_taken_back():
    run_id = make_run("training", ended=False)
    Server().set_tags(run_id, {"gradhealth.status": "critical", "gradhealth.finding": "non-finite"})
    assert gradhealth("sync").exit_code == 0 and tags(run_id) == ("critical", "non-finite")


def test_the_right_to_read_is_enough(store, monkeypatch):
    def refuse(*_):
        raise MlflowException("Permission denied", error_code=mlflow.protos.databricks_pb2.PERMISSION_DENIED)

    run_id = make_run("broken", nan_at=15)
    monkeypatch.setattr(Server, "set_tags", refuse)
    result = gradhealth("sync")
    assert (result.exit_code, result.stderr, tags(run_id)) == (0, "", (None, None))
    assert select("SELECT status FROM gradhealth_runs") == [("critical",)]


def test_a_newer_chunk_is_refused_and_one_bad_run_stops_no_other(store, workspace):
    newer, garbled = make_run("newer", age=300), make_run("garbled", age=200, steps=0)
    make_run("fine", age=100, nan_at=15)
    chunks.write(tables(**training(range(30, 50), began=0, nan_at=40)), file := workspace / "0002.parquet")
    pq.write_table(pq.read_table(file).replace_schema_metadata({"gradhealth.format": "99"}), file)
    mlflow.log_artifact(str(file), chunks.FOLDER, run_id=newer)
    Server().set_tags(newer, {"gradhealth.status": "critical", "gradhealth.finding": "non-finite"})
    rows = training(range(30), began=0)
    rows["stream"][0]["options"] = "no JSON"
    upload(garbled, "0001", rows)
    result = gradhealth("sync")
    assert result.exit_code == 2 and garbled in result.stderr
    assert "0002.parquet has format 99" in result.stderr and "Upgrade mlflow-gradhealth" in result.stderr
    assert select("SELECT MAX(step) FROM gradhealth_steps WHERE run_id = :id", id=newer) == [(29,)]
    assert tags(newer) == ("critical", "non-finite")  # from rows that this version cannot read
    assert select("SELECT run_name FROM gradhealth_findings") == [("fine",)]
    assert next(Path(workspace, "artifacts", newer).rglob("0002.parquet")).read_bytes() == file.read_bytes()


def test_the_views_follow_deletion_restoring_and_renaming(store):
    client, run_id = mlflow.MlflowClient(), make_run("first", steps=5)
    other = client.get_run(make_run("second", experiment="other", steps=5)).info.experiment_id
    gradhealth("sync")
    client.delete_run(run_id)
    client.delete_experiment(other)
    gradhealth("sync")
    assert not any(contents().values())
    client.restore_run(run_id)
    client.update_run(run_id, name="renamed")
    client.restore_experiment(other)
    client.rename_experiment(other, "better")
    gradhealth("sync")
    found = select("SELECT DISTINCT run_name, experiment_name FROM gradhealth_steps ORDER BY 1")
    assert found == [("renamed", "test"), ("second", "better")]


def test_without_a_server_nothing_is_changed(store):
    make_run("run", steps=5)
    gradhealth("sync")
    before = everything()
    mlflow.set_tracking_uri(f"http://me:hunter2@127.0.0.1:{free_port()}")
    for command in ("sync", "gc"):
        result = gradhealth(command)
        assert result.exit_code == 2 and "does not answer" in result.stderr and "hunter2" not in result.output
    assert everything() == before
