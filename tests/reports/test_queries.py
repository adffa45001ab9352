"""A report's SQL reads, within its limits, and does nothing else."""

import json
from pathlib import Path

import pytest

from mlflow_gradhealth.errors import GradHealthError
from mlflow_gradhealth.store import readonly
from tests.reports.support import HOSTILE, configure
from tests.store.support import everything, tables, training
from tests.support import gradhealth

COUNTING = "WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"
WRITES = [
    "DELETE FROM gradhealth_step_rows",
    "UPDATE gradhealth_step_rows SET loss = 0 RETURNING step",
    "DROP VIEW gradhealth_steps",
    "CREATE TEMPORARY TABLE copy AS SELECT 1",
    "SELECT 1; COMMIT; DELETE FROM gradhealth_step_rows; COMMIT",
    "WITH gone AS (DELETE FROM gradhealth_step_rows RETURNING step) SELECT * FROM gone",
    "WITH one AS (SELECT 1) DELETE FROM gradhealth_step_rows",
    "SELECT * INTO copy FROM gradhealth_steps",
    "SELECT wipe()",
    "SELECT set_config('transaction_read_only', 'off', true), wipe()",
    "PRAGMA query_only = OFF",
    "ATTACH 'other.db' AS other",
    "VACUUM INTO 'other.db'",
    "COMMIT",
    "-- nothing",
]


def ask(store, sql, **values):
    return readonly.query(store, sql, values, max_rows=100, seconds=60)


def test_a_query_cannot_write(store):
    store.ingest("run", "chunk", tables(**training(range(5), began=0)))
    if store.engine.dialect.name == "postgresql":
        with store.engine.begin() as connection:
            body = "DELETE FROM gradhealth_step_rows; SELECT 1"
            connection.exec_driver_sql(f"CREATE FUNCTION wipe() RETURNS integer LANGUAGE sql AS '{body}'")
    before = everything()
    for sql in WRITES:
        with pytest.raises(GradHealthError, match="The query"):
            ask(store, sql)
    assert everything() == before and not Path("other.db").exists()
    with pytest.raises(GradHealthError, match="cannot write"):
        ask(store, WRITES[0])
    store.ingest("other", "chunk", tables(**training(range(5), began=0)))  # our own connections still can
    assert ask(store, "SELECT COUNT(*) FROM gradhealth_steps").rows == [(10,)]


def test_words_that_write_are_fine_as_text(store):
    sql = """-- don't DELETE :this
        SELECT 'DROP TABLE x; :no 100%' AS "update :x", /* :nor */ 'it''s ?' AS created;
    """
    assert readonly.parameter_names(sql) == set()
    assert ask(store, sql)[:2] == (["update :x", "created"], [("DROP TABLE x; :no 100%", "it's ?")])


def test_parameters_are_bound(store):
    sql = "SELECT :text, :text IS NULL, :nothing IS NULL, :days * 86400, :big, :rate, :flag, SUM(CAST(:days AS BIGINT))"
    values = {"text": HOSTILE, "nothing": None, "days": 7, "big": 2**40, "rate": 1e-3, "flag": True, "unused": 1}
    (row,) = ask(store, sql, **values).rows
    assert row == (HOSTILE, False, True, 604800, 2**40, 1e-3, True, 7) and type(row[-1]) is int
    assert readonly.parameter_names("SELECT :since::text, x::int, a[1:n], $$ :no $$") == {"since"}


def test_the_limits_are_told(store):
    configure(
        {"name": "long", "sql": f"{COUNTING} SELECT i FROM n", "max_rows": 3, "formats": ["html", "markdown", "csv"]}
        | {"destinations": [{"folder": "out"}]},
        {"name": "exact", "sql": f"{COUNTING} SELECT i FROM n LIMIT 3", "max_rows": 3},
        {"name": "slow", "sql": f"{COUNTING} SELECT COUNT(*) FROM n", "timeout_seconds": 0.2},
        {"name": "wrong", "sql": "SELECT colour FROM gradhealth_runs"},
    )
    result = gradhealth("report", "run", "long", "--format", "json")
    assert json.loads(result.stdout) == [{"i": 1}, {"i": 2}, {"i": 3}] and "row limit" in result.stderr
    assert "row limit" in gradhealth("report", "run", "long").stdout
    files = sorted(Path("out").glob("long-*-first-3-rows.*"))
    assert ["row limit" in file.read_text() for file in files] == [False, True, True]
    assert "row limit" not in gradhealth("report", "run", "exact").output
    for name, cause in (("slow", "time limit of 0.2 s"), ("wrong", "colour")):
        result = gradhealth("report", "run", name)
        assert result.exit_code == 2 and cause in result.stderr and result.stderr.count("\n") == 1
