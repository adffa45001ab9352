"""Both kinds of store as a fixture, and runs whose record is written by hand, with no framework."""

import json
import math
import tempfile
import time
from pathlib import Path

import mlflow
import pytest
import sqlalchemy as sa

from mlflow_gradhealth import chunks
from mlflow_gradhealth.records import RECORDS
from mlflow_gradhealth.store import open_store
from mlflow_gradhealth.store.tables import metadata
from mlflow_gradhealth.views import publishing
from tests import postgres

VIEWS = [
    f"gradhealth_{name}"
    for name in ("runs", "steps", "parameters", "activations", "signals", "findings", "checkpoints")
]
DAY = 86400


@pytest.fixture(params=["sqlite", "postgresql"])
def store_uri(request, workspace, monkeypatch):
    """An empty store, which the commands use."""
    if request.param == "sqlite":
        monkeypatch.setenv("MLFLOW_GRADHEALTH_STORE_URI", uri := f"sqlite:///{workspace}/side store/gradhealth.db")
        yield uri
    else:
        with postgres.database() as uri:
            monkeypatch.setenv("MLFLOW_GRADHEALTH_STORE_URI", uri)
            yield uri


@pytest.fixture
def store(store_uri):
    return open_store(mlflow.get_tracking_uri())


@pytest.fixture(autouse=True)
def published(monkeypatch):
    """The ids of the runs whose report was made. A blank page stands in, since drawing takes seconds."""

    def publish(reader, verdict):
        run_ids.append(verdict.run["run_id"])
        reader.server.client.log_text(run_ids[-1], "", "gradhealth/report.html")

    run_ids = []
    monkeypatch.setattr(publishing, "publish", publish)
    return run_ids


def select(sql, **values):
    with open_store(mlflow.get_tracking_uri()).engine.connect() as connection:
        return [tuple(row) for row in connection.execute(sa.text(sql), values)]


def run_names():
    return {name for (name,) in select("SELECT run_name FROM gradhealth_runs")}


def contents(names=VIEWS):
    return {name: sorted(select(f"SELECT * FROM {name}"), key=repr) for name in names}


def everything():
    return contents(metadata.tables)


def tables(**rows):
    return {name: chunks.table(RECORDS[name], given) for name, given in rows.items()}


def training(steps, *, began, nan_at=None, lr=0.01, layer="dense", ended=True):
    """The rows of one layer that learns well, until its input holds NaN from `nan_at`."""
    options = json.dumps({"ignore": [], "baseline": [], "log_every_n_steps": 1})
    stream = {"attempt_started": int(began * 1e6), "time": began, "model": "Net", "optimizer": "SGD", "first_step": 0}
    named = {"layer": layer, "parameter": f"{layer}.weight"}
    shape = {"shape": "10x64", "size": 640, "fan_in": 64, "dtype": "float32", "holder": "this", "weight_decay": 0.0}
    rows = {
        "stream": [stream | {"framework": "pytorch", "metric_prefix": "gradhealth/", "options": options}],
        "layer": [{"layer": layer, "step": 0, "position": 0, "kind": "Linear", "role": "dense", "ran": True}],
        "weight": [named | shape | {"step": 0, "position": 0, "trainable": True, "registered": True}],
        "event": [{"step": steps[-1], "number": 0, "kind": "ended"}] if ended else [],
        "signal": [{"step": steps[0], "layer": "", "name": "batch_size", "value": 32.0}],
        "step": [],
        "parameter": [],
        "activation": [],
    }
    for step in steps:
        broken = nan_at is not None and step >= nan_at
        norm, state = (math.nan, "nan") if broken else (1 + 0.1 * math.sin(step), "finite")
        common = {"step": step, "detail": True, "lr": lr, "grad_norm": norm, "grad_state": state}
        loss = {"loss": math.nan if broken else 0.1 + 2 * 0.9**step, "loss_state": state, "backward_passes": 1}
        flags = {"skipped": False, "input_non_finite": broken, "output_non_finite": broken}
        rows["step"].append(common | loss | flags | {"time": began + step / 100, "step_time": 0.01})
        weights = {"weight_state": "finite", "weight_norm": 2.0, "weight_std": 0.08, "weight_unit_spread": 1.0}
        rows["parameter"].append(common | named | weights | {"update_norm": 0.01 * norm, "update_ratio": 0.005 * norm})
        output = {"state": state, "mean": 0.0, "std": norm, "max": 3 * norm, "unit_range": 2 * norm, "units": 10}
        rows["activation"].append(common | output | {"layer": layer, "zero_fraction": 0.0, "dead_fraction": 0.0})
    return {name: [row | {"stream": "s"} for row in given] for name, given in rows.items() if given}


def upload(run_id, name, rows):
    with tempfile.TemporaryDirectory() as folder:
        chunks.write(tables(**rows), Path(folder, f"{name}.parquet"))
        mlflow.MlflowClient().log_artifact(run_id, f"{folder}/{name}.parquet", chunks.FOLDER)


def make_run(name, *, experiment="test", age=60, steps=30, ended=True, state="FINISHED", saves=(), **options):
    """A run that began `age` seconds ago, with its record among its artifacts and in no store."""
    client, began = mlflow.MlflowClient(), time.time() - age
    found = client.get_experiment_by_name(experiment)
    experiment_id = found.experiment_id if found else client.create_experiment(experiment)
    run_id = client.create_run(experiment_id, int(began * 1000), run_name=name).info.run_id
    if steps:
        rows = training(range(steps), began=began, ended=ended, **options)
        for step in saves:
            client.log_text(run_id, "weights", f"checkpoints/step-{step}.pt")
            save = {"save": str(step), "stream": "s", "step": step, "time": began + step / 100, "action": "uploaded"}
            place = {"fingerprint": str(step), "size": 7, "uri": f"runs:/{run_id}/checkpoints/step-{step}.pt"}
            rows.setdefault("save", []).append(save | place)
        upload(run_id, "0001", rows)
    if ended:
        client.set_terminated(run_id, state, end_time=int((began + 1) * 1000))
    return run_id
