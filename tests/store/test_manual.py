"""The manual's reference is current, and its SQL gives what the text says."""

import re
import uuid

import duckdb
import mlflow
import psycopg
import pytest

from mlflow_gradhealth.store import readonly
from tests import postgres
from tests.store import reference
from tests.store.support import VIEWS, make_run, select, training, upload
from tests.support import ROOT, gradhealth


def examples(page):
    """By the heading above each."""
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    return dict(re.findall(r"^##+ ([^\n]+)\n(?:(?!^##).)*?```sql\n(.*?)```", text, re.DOTALL | re.MULTILINE))


def test_the_reference_is_current(store):
    written = reference.PAGE.read_text(encoding="utf-8").partition(reference.MARK)[2]
    assert written == reference.reference(store.engine), "Run: python -m tests.store.reference"


def test_the_example_queries(store):
    make_run("fine", age=200)
    run_id = make_run("broken", nan_at=15, saves=[5, 10, 20])
    mlflow.MlflowClient().log_param(run_id, "batch_size", 64)
    gradhealth("sync")
    queries = examples("sql.md")
    del queries["DuckDB, straight over the chunks"]
    found = {name: readonly.query(store, sql, {}, max_rows=99, seconds=60).rows for name, sql in queries.items()}
    assert found == {
        "Flagged runs and their likeliest cause": [("broken", "critical", "non-finite", "(input)", 15)],
        "The last good checkpoint of each run": [("broken", 10, f"runs:/{run_id}/checkpoints/step-10.pt")],
        "The first NaN or infinity of each run": [("broken", 0, 15)],
        "The layers that move least": [("fine", "dense.weight", pytest.approx(0.005, rel=0.05))],
        "Health by an MLflow parameter": [(True, "critical", 1), (False, "healthy", 1)],
    }


def test_the_duckdb_example_agrees_with_the_store(workspace, monkeypatch):
    run_id = make_run("broken", nan_at=15)
    upload(run_id, "again", training(range(10, 20), began=0, nan_at=15))  # rows may come twice
    gradhealth("sync")
    monkeypatch.chdir(mlflow.artifacts.download_artifacts(run_id=run_id, dst_path=str(workspace / "download")))
    with duckdb.connect(config={"autoinstall_known_extensions": False, "threads": 1}) as duck:
        found = duck.sql(examples("sql.md")["DuckDB, straight over the chunks"]).fetchall()
    ((highest,),) = select("SELECT MAX(grad_norm) FROM gradhealth_parameters")
    assert found == [("dense.weight", 30, highest, 15)]


def test_an_analyst_sees_the_views_and_nothing_else(monkeypatch):
    server, role = postgres.shared(), f"analyst_{uuid.uuid4().hex}"
    server.execute(f"CREATE ROLE {role} LOGIN PASSWORD '{postgres.PASSWORD}'")
    with postgres.database() as uri:
        monkeypatch.setenv("MLFLOW_GRADHEALTH_STORE_URI", uri)
        make_run("broken", nan_at=15, saves=[10])
        gradhealth("sync")
        with psycopg.connect(uri) as owner:
            owner.execute(examples("team.md")["Permissions"].replace("analyst", role))
        with psycopg.connect(server.uri(uri.rpartition("/")[2], role)) as analyst:
            assert all(analyst.execute(f"SELECT * FROM {view}").fetchall() for view in VIEWS)
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                analyst.execute("DELETE FROM gradhealth_step_rows")
