"""Trainers in processes of their own, and checks on what they leave behind."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import textwrap
import time
from pathlib import Path

import mlflow
import pandas as pd
import pytest
import sqlalchemy as sa

from mlflow_gradhealth import chunks
from mlflow_gradhealth.export import spool
from mlflow_gradhealth.records import RECORDS
from mlflow_gradhealth.store import open_store
from tests.faults.proxy import Proxy
from tests.support import ROOT, gradhealth

STEPS = 60  # of a whole training


def until(condition, what="the condition"):
    deadline = time.monotonic() + 240
    while not (result := condition()):
        assert time.monotonic() < deadline, f"Waited in vain for {what}."
        time.sleep(0.05)
    return result


class Nursery:
    """One for the whole test process. It ends when its standard input closes."""

    shared = None

    def __init__(self, empty_database):
        left_out = ("MLFLOW_TRACKING", "MLFLOW_EXPERIMENT", "MLFLOW_GRADHEALTH_STORE")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(left_out)}
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.faults.nursery", empty_database],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.bare_state = None

    def ask(self, **request):
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


class Trainer:
    """Runs `source` with the globals of `script.py`."""

    def __init__(self, source, env):
        self.folder = Path(tempfile.mkdtemp(prefix="trainer-", dir=Path.cwd()))
        (self.folder / "trainer.py").write_text(textwrap.dedent(source))
        for name in ("stdout", "stderr"):
            (self.folder / name).touch()
        self.pid, self.code = Nursery.shared.ask(folder=str(self.folder), environment=os.environ | env), None

    @property
    def stderr(self):
        return (self.folder / "stderr").read_text()

    @property
    def stdout(self):
        return (self.folder / "stdout").read_text()

    def all(self, name):
        facts = [json.loads(line) for line in self.stdout.splitlines(keepends=True) if line.endswith("}\n")]
        return [fact[name] for fact in facts if name in fact]

    @property
    def warnings(self):
        return self.all("warning")

    def told(self, name):
        """Waits for the script's `tell(name=…)` or `pause(name)`."""
        until(lambda: self.has_ended() or self.all(name), f"{name!r} from the trainer")
        assert self.all(name), f"The trainer ended without {name!r}.\n{self.stdout}\n{self.stderr}"
        return self.all(name)[0]

    def go(self, name):
        (self.folder / f"{name}.go").touch()

    def signal(self, number):
        if not self.has_ended():
            os.kill(self.pid, number)

    def has_ended(self):
        if self.code is None:
            self.code = Nursery.shared.ask(poll=self.pid)
        return self.code is not None

    def ends(self, code=0):
        until(self.has_ended, "the trainer's end")
        assert (self.code, self.all("fault")) == (code, []), self.stderr
        return self

    def ends_unharmed(self, warnings=0):
        """With the weights and random state of a training without us."""
        self.ends()
        nursery = Nursery.shared
        if nursery.bare_state is None:
            nursery.bare_state = Trainer(f"job.train({STEPS}); tell(state=job.state())", {}).ends().told("state")
        assert self.told("state") == nursery.bare_state
        assert len(self.warnings) == warnings, self.warnings
        assert "Traceback" not in self.stderr
        return self


@pytest.fixture
def trainer(workspace, empty_database, monkeypatch):
    """Starts a `Trainer`. Its temporary folder is the test's own, since a spool may go there."""
    Nursery.shared = Nursery.shared or Nursery(empty_database)
    (workspace / "tmp").mkdir()
    spare = workspace / "tmp" / spool.spare_dir().name
    monkeypatch.setattr(spool, "spare_dir", lambda: spare)
    started = []

    def start(source, **env):
        env["TMPDIR"] = spare.parent
        started.append(Trainer(source, {name: str(value) for name, value in env.items()}))
        return started[-1]

    yield start
    for one in started:
        one.signal(signal.SIGKILL)
        until(one.has_ended)


@pytest.fixture
def proxy(server, monkeypatch):
    """Before the tracking server. It is the tracking URI, of the test and of its trainers."""
    proxy = Proxy(int(server.rpartition(":")[2]))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", proxy.url)
    mlflow.set_tracking_uri(proxy.url)
    yield proxy
    mlflow.set_tracking_uri(server)
    proxy.down()


def runs():
    """Of the test's experiment, oldest first."""
    return mlflow.search_runs(output_format="list", order_by=["attributes.start_time ASC"])


def only_run():
    (run,) = runs()
    return run


def chunk_names(run_id):
    return [entry.path for entry in mlflow.MlflowClient().list_artifacts(run_id, chunks.FOLDER)]


def uploaded(run_id):
    """The rows among the run's artifacts, as they are, by kind."""
    with tempfile.TemporaryDirectory() as folder:
        files = [mlflow.MlflowClient().download_artifacts(run_id, name, folder) for name in chunk_names(run_id)]
        tables = chunks.merge(chunks.read(Path(file)) for file in files)
    return {name: tables.get(name, schema.empty_table()).to_pandas() for name, schema in chunks.SCHEMAS.items()}


def stored(run_id, kind="step"):
    """What is in the side store, without a sync."""
    query = sa.text(f"SELECT * FROM gradhealth_{kind}_rows WHERE run_id = :run_id")
    with open_store(mlflow.get_tracking_uri()).engine.connect() as connection:
        return pd.read_sql(query, connection, params={"run_id": run_id})


def charted(run_id, key="gradhealth/grad_norm"):
    return sorted(point.step for point in mlflow.MlflowClient().get_metric_history(run_id, key))


def assert_every_row_once(run_id, steps=STEPS):
    """Among the artifacts, in the metrics and in the side store. The training has 4 parameters."""
    rows = uploaded(run_id)
    assert sorted(rows["step"]["step"]) == charted(run_id) == sorted(stored(run_id)["step"]) == list(range(steps))
    for name, record in RECORDS.items():
        assert name == "stream" or not rows[name].duplicated(list(record.key)).any()
    detail = rows["parameter"][rows["parameter"]["detail"].astype(bool)]
    assert detail.groupby("step").size().to_dict() == dict.fromkeys(rows["step"].query("detail")["step"], 4)
    assert len(stored(run_id, "parameter")) == len(rows["parameter"])
    assert len(stored(run_id, "activation")) == len(rows["activation"]) > 0


def spools():
    return [*Path("cache").glob("*/spool/*/*"), *Path("tmp").glob("mlflow-gradhealth-*/*/*")]


def sync(code=0):
    result = gradhealth("sync", "--experiment", os.environ["MLFLOW_EXPERIMENT_ID"])
    assert result.exit_code == code, result.output
    return result
