"""Files among a run's chunks that are truncated, foreign, oversized or absurd."""

import json
import math
import os
import sqlite3
from pathlib import Path

import mlflow
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import mlflow_gradhealth
from mlflow_gradhealth import chunks, errors
from mlflow_gradhealth.records import RECORDS, SAVES
from tests.faults.support import stored, sync
from tests.store.support import make_run, tables, training, upload
from tests.support import gradhealth

MARK = {"gradhealth.format": "1"}


def _rows():
    """Steps 30 to 39 of the runs that `make_run` makes."""
    rows = training(range(30, 40), began=1e9)
    save = {"save": "a", "stream": "s", "step": 35, "time": 1e9, "action": "saved", "fingerprint": "f", "size": 1}
    return rows | {"save": [save | {"host": "elsewhere", "path": "/a.pt", "file": "/a.pt"}]}


def _with(kind, **values):
    def write(path):
        rows = _rows()
        rows[kind][0] |= values
        chunks.write(tables(**rows), path)

    return write


def _rewritten(change, **options):
    def write(path):
        chunks.write(tables(**_rows()), path)
        pq.write_table(change(pq.read_table(path)), path, **options)

    return write


def _truncated(path):
    chunks.write(tables(**_rows()), path)
    os.truncate(path, path.stat().st_size // 2)


def _repeated_text(path):
    """A few kilobytes that stand for 100 GB."""
    text = pa.DictionaryArray.from_arrays(pa.repeat(pa.scalar(0, pa.int32()), 100_000), ["x" * 2**20])
    wide = pa.table({"record": pa.repeat("event", 100_000), "text": text})
    with pq.ParquetWriter(path, wide.schema, compression="zstd", store_schema=False) as writer:
        writer.write_table(wide)
        writer.add_key_value_metadata(MARK)


def _parquet(metadata=None, **columns):
    return lambda path: pq.write_table(pa.table(columns, metadata=metadata), path, compression="zstd")


BAD = {
    "empty": (Path.touch, "is damaged"),
    "text": (lambda path: path.write_text("step,loss\n0,1.0\n"), "is damaged"),
    "truncated": (_truncated, "is damaged"),
    "foreign": (_parquet(price=[1.0]), "was not written by mlflow-gradhealth"),
    "later": (_parquet({"gradhealth.format": "2"}, record=["step"]), "Upgrade mlflow-gradhealth"),
    "no-kinds": (_parquet(MARK, step=[1]), "is damaged"),
    "many-rows": (_parquet(MARK, record=pa.repeat("step", chunks.MAX_ROWS + 1)), "is too large: the limits are 256"),
    "repeated-text": (_repeated_text, "is too large"),
    "lists": (_parquet(MARK, record=["step"], loss=[[0.0] * 1000]), "its column loss holds list"),
    "prefixes": (
        _rewritten(lambda wide: wide, use_dictionary=False, column_encoding={"layer": "DELTA_BYTE_ARRAY"}),
        "an encoding that the format does not use",
    ),
    "options": (_with("stream", options="{not json"), "is damaged"),
    "deep-options": (_with("stream", options="[" * 100_000), "is damaged"),
    "options-of-a-list": (_with("stream", options="[]"), "options are malformed"),
    "ignore": (_with("stream", options=json.dumps({"ignore": 5, "baseline": []})), "options are malformed"),
    "metric": (_with("stream", options=json.dumps({"ignore": [], "baseline": [], "metric": 5})), "metric must be"),
    "no-stream": (_with("step", stream=None), "has no stream"),
    "other-stream": (_with("parameter", stream="t"), "belongs to no stream"),
    "step": (_with("step", step=-1), "a step is out of range"),
    "time": (_with("step", time=math.nan), "a time is out of range"),
    "shape": (_with("weight", shape="3xa"), "a shape is malformed"),
    "histogram": (_with("activation", histogram="<script>"), "a histogram is malformed"),
    "nowhere": (_with("save", path=None), "a checkpoint has no place"),
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_chunk_is_refused_by_name_and_with_the_reason(name):
    write, reason = BAD[name]
    write(path := Path(f"{name}.parquet"))
    with pytest.raises(chunks.BadChunk, match=f"Chunk {name}.parquet .*{reason}|Chunk {name}.parquet {reason}"):
        chunks.read(path)


def test_the_rest_of_the_run_and_the_other_runs_still_sync(server, workspace, caplog):
    first, second = (make_run(name, experiment=workspace.name) for name in ("first", "second"))
    sync()  # the runs are whole now, and `sync --run` must look all the same
    Path("bad/folder.parquet").mkdir(parents=True)
    Path("bad/folder.parquet/file").touch()
    for name, (write, _) in BAD.items():
        write(Path("bad", f"{name}.parquet"))
    mlflow.MlflowClient().log_artifacts(first, "bad", chunks.FOLDER)
    for run_id in (first, second):
        upload(run_id, "zzz", _rows())

    result = gradhealth("sync", "--run", first, "--run", second)
    output = result.output
    assert result.exit_code == 2, output
    assert [name for name in (*BAD, "folder") if f"Chunk {name}.parquet" not in output] == []
    assert len(stored(first)) == len(stored(second)) == 40
    assert mlflow_gradhealth.diagnose(first).attrs["status"] == "unknown"
    assert "Chunk truncated.parquet is damaged" in caplog.text
    assert list(mlflow_gradhealth.scan(workspace.name)["steps"]) == [40, 40]


def test_a_run_whose_artifacts_cannot_be_reached_does_not_stop_a_scan(workspace, caplog):
    make_run("fine")
    run_id = make_run("elsewhere", age=30)
    with sqlite3.connect(workspace / "mlflow.db") as database:
        database.execute("UPDATE runs SET artifact_uri = 'unheard-of://bucket' WHERE name = 'elsewhere'")
    assert list(mlflow_gradhealth.scan("test")["status"]) == ["healthy", "unknown"]
    assert f"The chunks of run {run_id} cannot be listed" in caplog.text


def test_an_oversized_chunk_is_not_even_fetched(proxy, workspace, monkeypatch, caplog):
    run_id = make_run("run", experiment=workspace.name)
    monkeypatch.setattr(chunks, "MAX_BYTES", 2**20)
    Path("large.parquet").write_bytes(bytes(2**20 + 1))
    mlflow.MlflowClient().log_artifact(run_id, "large.parquet", chunks.FOLDER)
    assert len(mlflow_gradhealth.history(run_id)) == 30
    assert "Chunk large.parquet is too large: the limits are 1 MiB" in caplog.text
    assert [request.split()[0] for request in proxy.requests if "large" in request] == ["PUT"]


def test_a_chunk_adds_rows_only_to_the_run_that_it_came_from():
    victim, source = make_run("victim"), make_run("source")
    _rewritten(lambda wide: wide.append_column("run_id", pa.repeat(victim, len(wide))))(Path("claims.parquet"))
    mlflow.MlflowClient().log_artifact(source, "claims.parquet", chunks.FOLDER)
    sync()
    assert (len(stored(victim)), len(stored(source))) == (30, 40)


def test_columns_and_kinds_of_other_versions_are_passed_over():
    def change(wide):
        kinds = pa.array(["novelty" if kind == "save" else kind for kind in wide["record"].to_pylist()])
        wide = wide.drop_columns(["step_time", "record"]).append_column("record", kinds)
        return wide.append_column("novel", pa.repeat(1, len(wide)))

    _rewritten(change)(Path("other.parquet"))
    rows = chunks.read(Path("other.parquet"))
    assert set(rows) == set(RECORDS) - {"save", "file"}
    assert rows["step"].schema == chunks.SCHEMAS["step"]
    assert rows["step"]["step_time"].null_count == len(rows["step"]) == 10


def test_a_path_that_is_not_utf8_does_not_cost_its_row():
    row = {"save": "a", "path": os.fsdecode(b"/caf\xe9.pt")}
    assert chunks.table(SAVES, [row])["path"].to_pylist() == ["/caf\\udce9.pt"]


ABSURD = {str: [None, "?\0"], int: [None, -(2**63), 2**63 - 1], float: [None, -math.inf, 1e308], bool: [None]}


@pytest.mark.parametrize("kind", RECORDS)
def test_whatever_values_pass_the_checks_can_be_judged(kind, monkeypatch):
    """Every column of a kind is made absurd at once, as far as the checks let it."""
    monkeypatch.delenv("MLFLOW_GRADHEALTH_STRICT")  # a rule may trip over them, and then says so itself
    make_run("baseline", age=100)
    for choice in range(3):
        rows = training(range(30), began=1e9, nan_at=20) | {"save": [_rows()["save"][0] | {"checkpoint": "c"}]}
        rows["file"] = [{"checkpoint": "c", "time": 2e9, "state": "present", "path": "/b.pt", "file": "/b.pt"}]
        for field in RECORDS[kind].fields:
            value = ABSURD[field.type][choice % len(ABSURD[field.type])]
            changed = rows | {kind: [row | {field.name: value} for row in rows[kind]]}
            chunks.write(tables(**changed), Path("absurd.parquet"))
            try:
                chunks.read(Path("absurd.parquet"))
            except errors.GradHealthError:
                continue
            rows = changed
        run_id = make_run("absurd", steps=0)
        upload(run_id, "absurd", rows)
        assert mlflow_gradhealth.diagnose(run_id).attrs["status"]
        assert len(mlflow_gradhealth.checkpoints(run_id)) == 1
        assert len(mlflow_gradhealth.history(run_id, "parameters"))
    assert len(mlflow_gradhealth.scan("test")) == 4
