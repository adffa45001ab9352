"""The tracking server is down, hangs or is slow."""

import threading
import time
from pathlib import Path

import mlflow
import pytest

import mlflow_gradhealth
from mlflow_gradhealth.export import upload
from mlflow_gradhealth.export.spool import Spool
from mlflow_gradhealth.tracking.server import Server
from tests.faults.support import assert_every_row_once, chunk_names, only_run, runs, spools, stored, sync, until

outages = pytest.mark.parametrize("outage", ["down", "hang"])


@outages
def test_an_outage_part_way_loses_nothing_and_holds_up_neither_training_nor_the_store(proxy, trainer, outage):
    process = trainer("""
        autolog()
        with mlflow.start_run(run_name="a") as run:
            tell(run=run.info.run_id)
            job.train(20)
            flush()
            pause("sent")
            for _ in range(3):
                job.train(10)
                spooled()
            server.PROBE_SECONDS = 0.5
            flush()
            flush()
            server.PROBE_SECONDS = 200
            pause("in the outage")
            job.train(10)
        tell(state=job.state())
    """)
    process.told("sent")
    run_id = process.told("run")
    getattr(proxy, outage)()
    process.go("sent")
    process.told("in the outage")
    assert len(stored(run_id)) == 50
    sent = len(proxy.requests)
    proxy.up()
    until(lambda: any(request.startswith("PUT") for request in proxy.requests[sent:]), "an upload, unasked")
    process.go("in the outage")

    process.ends_unharmed(warnings=1)
    assert "cannot be sent" in process.warnings[0]
    assert "still to be sent" not in process.stderr
    assert_every_row_once(run_id)
    assert only_run().data.tags["gradhealth.status"] == "healthy"
    assert not spools()


@outages
def test_a_script_with_no_run_trains_through_an_outage_at_the_start(proxy, trainer, outage):
    getattr(proxy, outage)()
    process = trainer("""
        fluent.START_PROBE_SECONDS = 0.5
        autolog()
        job.train(30)
        spooled()
        pause("trained")
        until(mlflow.active_run)
        job.train(30)
        tell(state=job.state())
        mlflow.log_metric("accuracy", 0.5)
    """)
    process.told("trained")
    if outage == "down":
        process.told("warning")
    returned = time.time()
    proxy.up()
    process.go("trained")

    process.ends_unharmed(warnings=len(process.ends().warnings[:1]))
    run = only_run()
    assert (run.info.status, run.info.run_name, run.data.metrics["accuracy"]) == ("FINISHED", "trainer", 0.5)
    assert run.info.start_time / 1000 < returned
    assert run.data.tags["gradhealth.status"] == "healthy"
    assert_every_row_once(run.info.run_id)
    assert not spools()


@outages
def test_sync_makes_the_run_of_a_script_that_never_reached_the_server(proxy, trainer, outage):
    getattr(proxy, outage)()
    process = trainer("""
        fluent.START_PROBE_SECONDS = server.PROBE_SECONDS = 0.5
        autolog()
        job.train(60)
        tell(state=job.state())
    """).ends_unharmed(warnings=1)
    said = process.warnings[0] + process.stderr
    assert "still to be sent" in said
    assert "gradhealth sync" in said
    assert "60 steps, no fault found" in process.stderr  # that much needs no server
    assert "healthy" not in process.stderr

    proxy.up()
    assert not runs()
    sync()
    sync()
    run = only_run()
    assert (run.info.status, run.data.tags["gradhealth.status"]) == ("FINISHED", "healthy")
    assert_every_row_once(run.info.run_id)
    assert not spools()


@outages
def test_the_exit_gives_up_on_a_server_that_went_away_and_says_what_is_left(proxy, trainer, outage):
    process = trainer("""
        autolog()
        job.train(30)
        flush()
        pause("sent")
        server.PROBE_SECONDS = 0.5
        job.train(30)
        flush()
        tell(state=job.state())
    """)
    process.told("sent")
    run_id = only_run().info.run_id
    getattr(proxy, outage)()
    process.go("sent")
    process.ends_unharmed(warnings=1)
    assert f"of the record of run {run_id} are still to be sent" in process.stderr

    proxy.up()
    assert only_run().info.status == "RUNNING"
    sync()
    assert only_run().info.status == "FINISHED"
    assert_every_row_once(run_id)
    assert not spools()


def test_the_exit_is_bounded_when_the_server_shows_life_and_does_no_work(proxy, trainer):
    process = trainer("""
        autolog()
        job.train(30)
        flush()
        pause("sent")
        server.Server.answers = lambda self: True
        uploader.WAIT_SECONDS, fluent.END_SECONDS = 4, 0.5
        job.train(30)
        spooled()
        tell(state=job.state())
    """)
    process.told("sent")
    proxy.hang()
    process.go("sent")
    process.ends()
    assert "still to be sent" in process.stdout + process.stderr
    proxy.up()
    sync()
    assert_every_row_once(only_run().info.run_id)


def test_a_tracking_database_that_is_down_costs_one_warning(proxy, trainer):
    proxy.down()
    uri = f"postgresql+psycopg://user:secret@127.0.0.1:{proxy.port}/mlflow"
    process = trainer("autolog(); job.train(60); tell(state=job.state())", MLFLOW_TRACKING_URI=uri)
    process.ends_unharmed(warnings=1)
    assert "does not answer" in process.warnings[0]
    assert "secret" not in process.stdout + process.stderr + "".join(map(Path.read_text, spools()[0].glob("*.json")))


def test_a_run_whose_creation_was_never_answered_is_not_made_twice(proxy, trainer):
    proxy.lose_answer_to = b"/runs/create"
    process = trainer("""
        autolog()
        job.train(60)
        tell(state=job.state())
    """).ends()
    assert proxy.lose_answer_to is None
    assert len(process.warnings) == 0
    assert_every_row_once(only_run().info.run_id)


def test_weights_that_were_saved_before_the_run_had_an_id_are_linked(proxy, trainer):
    proxy.down()
    trainer("""
        autolog(save_on_failure=True)
        job.train(10)
        job.inputs[:] = float("nan")
        job.train(3)
    """).ends()
    proxy.up()
    sync()
    run_id = only_run().info.run_id
    (row,) = mlflow_gradhealth.checkpoints(run_id).itertuples()
    assert (row.uri, row.verified) == (f"runs:/{run_id}/gradhealth/checkpoints/step-10.pt", True)
    assert row.status != "deleted"


def test_a_slow_server_is_never_waited_for_in_a_step(proxy, trainer):
    proxy.delay = 0.1
    process = trainer("""
        import sys, threading

        waits, uploads, main = [], [], threading.get_ident()

        def audit(event, arguments):
            if event == "http.client.send" and b"PUT /" in str(arguments[1]).encode()[:9]:
                uploads.append(event)
            if threading.get_ident() == main and event.startswith(("socket.", "http.", "sqlite3.", "open")):
                waits.append(event)

        def profile(frame, event, argument):
            if event == "call" and frame.f_code.co_name == "wait":
                waits.append(frame.f_code.co_qualname)

        autolog(log_every_n_steps=1)
        with mlflow.start_run(run_name="a"):
            job.train(5)
            sys.addaudithook(audit)
            sys.setprofile(profile)
            for count in (1, 2):
                job.train(20)
                until(lambda: len(uploads) >= count)
            job.train(15)
            sys.setprofile(None)
            tell(waits=waits)
        tell(state=job.state())
    """).ends_unharmed()
    assert process.told("waits") == []
    assert_every_row_once(only_run().info.run_id)


def test_retries_on_our_threads_draw_nothing_from_the_trainings_generator(proxy, trainer):
    proxy.down()
    process = trainer(
        """
        background.on_our_thread = bool  # so that MLflow's own retries run, with their jitter
        autolog()
        job.train(30)
        until(warned)
        flush()
        job.train(30)
        tell(state=job.state())
        """,
        MLFLOW_HTTP_REQUEST_MAX_RETRIES=3,
        MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR=0,
        MLFLOW_HTTP_REQUEST_BACKOFF_JITTER=0.01,
    ).ends()
    assert sum("Retrying" in warning for warning in process.warnings) >= 3
    process.ends_unharmed(warnings=len(process.warnings))


def test_the_next_trainer_on_the_machine_sends_what_the_last_one_left(proxy, trainer):
    proxy.down()
    trainer("autolog(); job.train(60)").ends()
    proxy.up()
    process = trainer("autolog(); job.train(5); pause('training')")
    until(lambda: [run.info.status for run in runs()] == ["FINISHED", "RUNNING"], "the first run")
    process.go("training")
    assert not process.ends().warnings
    assert len(mlflow_gradhealth.history(runs()[0].info.run_id)) == 60
    assert not spools()


def test_a_run_is_not_ended_while_a_reader_holds_its_unsent_rows(proxy, trainer, monkeypatch):
    proxy.down()
    trainer("autolog(); job.train(60)").ends()
    proxy.up()
    server = Server(proxy.url)
    (rows,) = (spool for spool in Spool.on_disk(server.uri) if spool.unsent())
    assert rows.claim()
    with monkeypatch.context() as patch:
        patch.setattr(upload, "CLAIM_SECONDS", 0.2)
        assert not list(upload.deliver_abandoned(server))
    assert not runs()

    threading.Timer(0.3, rows.release).start()
    assert not list(upload.deliver_abandoned(server))
    assert only_run().info.status == "FINISHED"
    assert not spools()
    assert len(mlflow_gradhealth.history(only_run().info.run_id)) == 60


def test_a_run_that_is_deleted_meanwhile_gets_one_warning_and_its_rows_when_it_is_restored(server, trainer):
    process = trainer("""
        autolog()
        job.train(20)
        flush()
        pause("sent")
        for _ in range(2):
            job.train(20)
            flush()
        tell(state=job.state())
    """)
    process.told("sent")
    run_id = only_run().info.run_id
    before = chunk_names(run_id)
    mlflow.delete_run(run_id)
    process.go("sent")
    process.ends_unharmed(warnings=1)
    assert "deleted" in process.warnings[0]
    assert chunk_names(run_id) == before
    assert len(stored(run_id)) == 60
    mlflow.MlflowClient().restore_run(run_id)
    sync()
    assert_every_row_once(run_id)
    assert not spools()


def test_a_run_that_is_restored_in_time_gets_all_its_rows(server, trainer):
    process = trainer("""
        autolog()
        job.train(20)
        pause("started")
        job.train(20)
        flush()
        pause("refused")
        job.train(20)
        tell(state=job.state())
    """)
    process.told("started")
    run_id = only_run().info.run_id
    mlflow.delete_run(run_id)
    process.go("started")
    process.told("refused")
    mlflow.MlflowClient().restore_run(run_id)
    process.go("refused")
    process.ends_unharmed(warnings=1)
    assert_every_row_once(run_id)


def test_sync_gives_up_only_on_a_run_that_cannot_exist(proxy, workspace, trainer, monkeypatch):
    source = "writer.FIRST_UPLOAD_SECONDS = 999; autolog(); job.train(5); spooled(); os._exit(0)"
    mlflow.delete_experiment(deleted := mlflow.create_experiment(f"{workspace.name} deleted"))
    trainer(source, MLFLOW_RUN_ID="0" * 32).ends()
    trainer(source, MLFLOW_EXPERIMENT_ID=deleted).ends()
    assert (sync(code=2).output.count("said so for 7 days"), len(spools())) == (1, 2)
    monkeypatch.setattr(upload, "KEPT_DAYS", 0)
    sync(code=2)
    assert len(spools()) == 1
    mlflow.MlflowClient().restore_experiment(deleted)
    sync()
    assert not spools()


def test_charts_and_tags_do_not_depend_on_the_artifact_store(workspace, trainer):
    (workspace / "artifacts").touch()  # no folder can be made there
    process = trainer("""
        autolog()
        job.train(30)
        flush()
        job.train(30)
        tell(state=job.state())
    """).ends_unharmed(warnings=1)
    assert "still to be sent" in process.stderr
    assert only_run().data.tags["gradhealth.status"] == "healthy"
    assert "gradhealth/grad_norm" in only_run().data.metrics

    (workspace / "artifacts").unlink()
    sync()
    assert_every_row_once(only_run().info.run_id)
