"""The side store is down, hangs, is locked or is crowded."""

import contextlib
import sqlite3

import mlflow
import pytest
import sqlalchemy as sa

from mlflow_gradhealth.store import open_store
from tests import postgres
from tests.faults.proxy import Proxy
from tests.faults.support import (
    assert_every_row_once,
    charted,
    only_run,
    runs,
    spools,
    stored,
    sync,
    until,
    uploaded,
)


@pytest.fixture
def database(monkeypatch):
    """A proxy before PostgreSQL. The trainer goes through `database.uri`, and the test does not."""
    with postgres.database() as uri:
        monkeypatch.setenv("MLFLOW_GRADHEALTH_STORE_URI", uri)
        url = sa.make_url(uri)
        proxy = Proxy(url.port)
        proxy.uri = url.set(port=proxy.port).render_as_string(hide_password=False)
        yield proxy
        proxy.down()


@pytest.mark.parametrize("outage", ["down", "hang"])
@pytest.mark.parametrize("first", [0, 20], ids=["at the start", "part-way"])
def test_uploads_go_on_without_the_database_and_it_catches_up_when_it_returns(database, trainer, outage, first):
    process = trainer(
        f"""
        autolog()
        with mlflow.start_run(run_name="a"):
            job.train({first})
            flush()
            pause("before")
            uploader.STORE_SECONDS = 0.5
            job.train({50 - first})
            pause("in the outage")
            until(warned)
            uploader.STORE_SECONDS = 200
            job.train(10)
        tell(state=job.state())
        """,
        MLFLOW_GRADHEALTH_STORE_URI=database.uri,
    )
    process.told("before")
    run_id = only_run().info.run_id
    getattr(database, outage)()
    process.go("before")
    until(lambda: len(charted(run_id)) == 50, "the uploads")
    assert "side store" in process.told("warning")
    assert len(stored(run_id)) == first
    database.up()
    until(lambda: len(stored(run_id)) == 50, "the store to catch up")
    process.go("in the outage")

    process.ends_unharmed(warnings=1)
    assert postgres.PASSWORD not in process.stdout + process.stderr
    assert_every_row_once(run_id)
    assert not spools()


def _without_its_store(trainer, **env):
    process = trainer(
        """
        uploader.STORE_SECONDS = 0.5
        autolog()
        job.train(30)
        flush()
        job.train(30)
        tell(state=job.state())
        """,
        **env,
    ).ends_unharmed(warnings=1)
    assert "gradhealth sync" in process.warnings[0]
    run = only_run()
    assert (run.info.status, run.data.tags["gradhealth.status"]) == ("FINISHED", "unknown")
    assert "yet to be compared" in process.stderr
    assert len(uploaded(run.info.run_id)["step"]) == 60
    assert not spools()
    return run.info.run_id


@pytest.mark.parametrize("outage", ["down", "hang"])
def test_a_run_ends_with_its_verdict_while_the_database_is_away(database, trainer, outage):
    getattr(database, outage)()
    run_id = _without_its_store(trainer, MLFLOW_GRADHEALTH_STORE_URI=database.uri)
    assert stored(run_id).empty
    sync()
    assert_every_row_once(run_id)
    assert only_run().data.tags["gradhealth.status"] == "healthy"


def test_a_locked_sqlite_file(workspace, trainer):
    open_store(mlflow.get_tracking_uri())
    with contextlib.closing(sqlite3.connect(workspace / "gradhealth.db", isolation_level=None)) as other:
        other.execute("BEGIN EXCLUSIVE")
        run_id = _without_its_store(trainer)
    sync()
    assert_every_row_once(run_id)


@pytest.mark.parametrize("kind", ["sqlite", "postgresql"])
def test_sixteen_trainers_on_one_new_store_lose_no_row(server, trainer, monkeypatch, kind):
    with postgres.database() if kind == "postgresql" else contextlib.nullcontext("") as uri:
        monkeypatch.setenv("MLFLOW_GRADHEALTH_STORE_URI", uri)
        source = """
            from mlflow_gradhealth._autolog.live import Live

            Live.delivered = Live.see = Live.finish = lambda *_: None  # no reader may make up for a row that was lost
            writer.FIRST_UPLOAD_SECONDS = 999
            autolog(silent=True)
            pause("ready")
            job.train(60)
            tell(state=job.state())
        """
        processes = [trainer(source) for _ in range(16)]
        for process in processes:
            process.told("ready")
        for process in processes:
            process.go("ready")
        for process in processes:
            process.ends_unharmed()
        assert [run.info.status for run in runs()] == ["FINISHED"] * 16
        for run in runs():
            assert_every_row_once(run.info.run_id)
