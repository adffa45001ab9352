"""What goes into the store comes out the same, on both databases."""

import math
import random

import pandas as pd
import pytest
import sqlalchemy as sa

from mlflow_gradhealth.records import EVENTS, PARAMETERS, RECORDS, STEPS
from tests.store.support import contents, select, tables, training

AWKWARD = {
    float: [None, math.nan, math.inf, -math.inf, 0.0, 5e-324, 1.7976931348623157e308, 0.1, -1 / 3],
    int: [None, 0, -1, 2**62 + 1],
    bool: [None, True, False],
    str: [None, "", "NULL", "\\.", "\\N", 'a,"b"\r\nc', "'); DROP TABLE x; --", "%s :x ?", "层\U0001f600", "a\0b", " "],
}


def expected(value):
    return None if value != value else value.replace("\0", "\ufffd") if isinstance(value, str) else value


@pytest.mark.parametrize("count", [40, 400], ids=["inserted", "copied"])
def test_every_value_survives(store, count):
    chance, given = random.Random(0), {}
    for name, record in RECORDS.items():
        rows = [{field.name: chance.choice(AWKWARD[field.type]) for field in record.fields} for _ in range(count)]
        keys = [field for field in record.fields if field.name in record.key]
        given[name] = [row | {key.name: key.type(1000 + i) for key in keys} for i, row in enumerate(rows)]
    store.ingest("run", "chunk", tables(**given))
    for name, rows in given.items():
        wanted = [{"run_id": "run"} | {column: expected(value) for column, value in row.items()} for row in rows]
        assert store.rows(RECORDS[name], ["run"]) == wanted


def test_every_value_comes_back_in_a_frame(store):
    chance, kinds = random.Random(0), AWKWARD | {int: [None, 0, -1, 2**53]}
    rows = [{field.name: chance.choice(kinds[field.type]) for field in STEPS.fields} for _ in range(4500)]
    rows = [row | {"stream": "s", "step": step, "detail": step % 2 == 0} for step, row in enumerate(rows)]
    store.ingest("run", "chunk", tables(step=rows))
    if store.engine.dialect.name == "postgresql":
        sa.event.listen(store.engine, "engine_connect", lambda c: c.exec_driver_sql("SET extra_float_digits = 0"))
    frame = store.frame(STEPS, "run").sort_values("step")
    found = frame.astype(object).where(frame.notna(), None).to_dict("records")
    assert found == [{column: expected(value) for column, value in row.items()} for row in rows]
    for some in (frame, store.frame(STEPS, "none")):
        assert some.dtypes[["step", "loss", "detail"]].tolist() == ["int64", "float64", "bool"]


@pytest.mark.parametrize("count", [40, 400], ids=["inserted", "copied"])
def test_a_row_that_comes_twice_is_kept_once(store, count):
    def steps(numbers, loss):
        return [{"stream": "s", "step": step, "loss": loss} for step in numbers]

    store.ingest("run", "a", tables(step=steps(range(count), 1.0) + steps([3], 9.0)))
    store.ingest("run", "a", tables(step=steps([10_000], 9.0)))
    store.ingest("run", "b", tables(step=steps(range(count // 2, 2 * count), 2.0)))
    store.ingest("other", "a", tables(step=steps([0], 9.0)))
    assert [row["loss"] for row in store.rows(STEPS, ["run"])] == [1.0] * count + [2.0] * count
    assert store.chunk_names("run") == {"a", "b"}


def test_a_chunk_goes_in_whole_or_not_at_all(store):
    rows = tables(**training(range(200), began=0))
    broken = rows | {"event": rows["event"].rename_columns({"text": "no_such_column", "kind": "nor_this"})}
    with pytest.raises(sa.exc.DBAPIError):
        store.ingest("run", "chunk", {"step": rows["step"], "event": broken["event"]})
    assert store.rows(STEPS, ["run"]) == [] and store.chunk_names("run") == set()
    store.ingest("run", "chunk", rows)
    assert len(store.rows(STEPS, ["run"])) == 200


def test_frames_choose_steps_and_layers(store):
    store.ingest("run", "chunk", tables(**training(range(30), began=0, nan_at=20)))
    for steps in ([3, 7, 99], range(5, 20, 4), range(9, 2, -3), range(0), []):
        frame = store.frame(PARAMETERS, "run", steps=steps)
        assert sorted(frame["step"]) == sorted(set(steps) & set(range(30)))
        assert list(frame.columns) == PARAMETERS.columns
    assert store.frame(PARAMETERS, "run", layers=["other"]).empty and store.frame(EVENTS, "none", steps=[1]).empty
    frame = store.frame(STEPS, "run", stream="s").sort_values("step", ignore_index=True)
    pd.testing.assert_series_equal(frame["grad_norm"].isna(), frame["input_non_finite"], check_names=False)


def test_chosen_steps_are_found_by_the_primary_key(store):
    rows = [{"stream": "s", "step": step, "parameter": str(i)} for step in range(2000) for i in range(11)]
    store.ingest("run", "chunk", tables(stream=[{"stream": "s"}], parameter=rows))
    asked = []
    sa.event.listen(store.engine, "before_cursor_execute", lambda *call: asked.append(call[2:4]))
    on_sqlite = store.engine.dialect.name == "sqlite"
    for choice in ({"steps": [5, 1999]}, {"steps": range(5, 7)}, {"steps": [5, 9], "stream": "s"}):
        assert len(store.frame(PARAMETERS, "run", **choice)) == 22
        statement, values = asked[-1]
        with store.engine.connect() as connection:
            if not on_sqlite:
                connection.exec_driver_sql("ANALYZE gradhealth_parameter_rows")
            plan = connection.exec_driver_sql(f"EXPLAIN {'QUERY PLAN' * on_sqlite} {statement}", values).all()
        lookups = [line[-1] for line in plan if "USING INDEX" in line[-1] or "Index Cond" in line[-1]]
        assert len(lookups) == 1 and "step" in lookups[0], plan


def test_views_number_attempts_and_hide_deleted_runs(store):
    first, second = training(range(3), began=100), training(range(2, 5), began=200)
    second = {name: [row | {"stream": "a-later-one"} for row in rows] for name, rows in second.items()}
    store.ingest("run", "2", tables(**second))
    store.ingest("run", "1", tables(**first))
    store.update_runs([{"run_id": "run", "run_name": "name", "deleted": False, "start_time": 99.0}])
    found = select("SELECT run_name, attempt, step FROM gradhealth_steps ORDER BY attempt, step")
    assert found == [("name", *pair) for pair in [(0, 0), (0, 1), (0, 2), (1, 2), (1, 3), (1, 4)]]
    assert select("SELECT last_time FROM gradhealth_runs") == [(200.04,)]
    store.update_runs([{"run_id": "run", "deleted": True}])
    assert not any(contents().values())
