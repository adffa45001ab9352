"""What the script of a trainer process can use without importing it."""

import contextlib
import hashlib
import importlib
import json
import logging
import os
import random
import shutil
import tempfile
import threading
import time
from pathlib import Path

import mlflow
import numpy as np
import torch

import mlflow_gradhealth
from mlflow_gradhealth import errors
from mlflow_gradhealth.export import uploader, writer
from mlflow_gradhealth.tracking import background, fluent, server


class Job:
    """A healthy training, which draws from all three random generators."""

    def __init__(self):
        random.seed(0)
        np.random.seed(0)
        torch.manual_seed(0)
        self.inputs = torch.randn(256, 8)
        self.targets = self.inputs[:, :3].argmax(1)
        self.model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 3))
        self.optimizer = torch.optim.Adam(self.model.parameters(), 0.01)

    def train(self, steps):
        for _ in range(steps):
            rows = random.sample(range(256), 32)
            x = self.inputs[rows] + 0.01 * np.random.rand() * torch.randn(32, 8)
            self.optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(x), self.targets[rows]).backward()
            self.optimizer.step()

    def state(self):
        weights = [parameter.tolist() for parameter in self.model.parameters()]
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return hashlib.sha256(repr((weights, generators)).encode()).hexdigest()


def tell(**facts):
    os.write(1, json.dumps(facts).encode() + b"\n")


def pause(name):
    """Until the test says to go on."""
    tell(**{name: True})
    until(Path(f"{name}.go").exists)


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def warned():
    return bool(_warnings)


def spooled():
    """Until the writer has had a whole round with the rows so far. It is not asked to."""
    rounds = len(_rounds)
    until(lambda: len(_rounds) >= rounds + 2)


_warnings, _rounds = [], []


class _Teller(logging.Handler):
    def emit(self, record):
        _warnings.append(record)
        with contextlib.suppress(OSError):
            tell(warning=record.getMessage())


def warm_up(database):
    """Record a run, so that all is imported that a trainer would import late."""
    torch.set_num_threads(1)
    for name in ("mlflow_gradhealth.cli.training", "psycopg", "sqlalchemy.dialects.postgresql.psycopg"):
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(database, folder)
        os.environ.update(MLFLOW_TRACKING_URI=f"sqlite:///{folder}/mlflow.db", XDG_CACHE_HOME=folder)
        mlflow_gradhealth.autolog(silent=True)
        with mlflow.start_run(experiment_id=mlflow.create_experiment("warm-up", folder)):
            Job().train(5)
        mlflow_gradhealth.autolog(disable=True)
        until(lambda: not any(thread.name.startswith("gradhealth") for thread in threading.enumerate()))


def prepare():
    """Short pauses, and limits that a loaded machine does not reach. Gives the script's globals."""
    writer.SPOOL_SECONDS, writer.FIRST_UPLOAD_SECONDS, uploader.RETRY_SECONDS = 0.1, 0.5, 0.3
    background.RETRY_PAUSES = (0.01,)
    uploader.WAIT_SECONDS = uploader.STORE_SECONDS = server.PROBE_SECONDS = background.REQUEST_SECONDS = 200
    fluent.START_SECONDS = fluent.START_PROBE_SECONDS = fluent.END_SECONDS = 200
    tempfile.tempdir = None
    logging.getLogger().addHandler(_Teller(logging.WARNING))  # of any library
    write = writer.Writer._write
    writer.Writer._write = lambda self, last: (write(self, last), _rounds.append(None))
    errors.swallowed = _Faults()
    return {name: value for name, value in globals().items() if not name.startswith("_")} | {
        "job": Job(),
        "autolog": mlflow_gradhealth.autolog,
        "flush": mlflow_gradhealth.flush,
        "mlflow": mlflow,
        "uploader": uploader,
    }


class _Faults(list):
    def append(self, error):
        tell(fault=repr(error))
