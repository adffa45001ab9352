"""Runs whose record is hand-built and lies among their artifacts, for testing verdicts without training."""

import json
import math
import tempfile
import uuid
from pathlib import Path

import mlflow
import numpy as np
from mlflow.entities import Metric

from mlflow_gradhealth import chunks
from mlflow_gradhealth.records import PARAMETERS, SIGNALS, STEPS, STREAMS, Event
from tests.diagnosis.histories import GUESS, network

EPOCH = 1_700_000_000  # when the first run begins. A step takes a second.


def falling(final, steps):
    """A loss that has all but reached `final` at the end."""
    return lambda step: final + (GUESS - final) * np.exp(-8 * step / steps)


def record(loss=0.3, *, lr=0.01, scale=1.0, steps=60, pace=None, batch=32, dropout=0.0, began=0.0, **shape):
    """`pace` is the number of steps that the loss takes to fall, if the run has another length."""
    run = network(steps, began=EPOCH + began, model=uuid.uuid4().hex[:12], **shape).with_stream(model="Net")
    run = run.alter(STEPS, loss=falling(loss, pace or steps), lr=lr).alter(PARAMETERS, lr=lr)
    std = run.frames[PARAMETERS]["weight_std"] * scale
    run = run.alter(PARAMETERS, weight_std=std, weight_max=std * math.sqrt(3))
    signals = run.frames[SIGNALS].reindex(range(2))
    signals = signals.assign(
        stream=run.stream["stream"], step=0, layer="", name=["batch_size", "dropout"], value=[batch, dropout]
    )
    run.frames[SIGNALS] = signals
    return run.event(Event.ENDED, steps)


def upload(run_id, *records, **options):
    """Each record as a process of its own would write it. `options` are those of `autolog()`."""
    for one in records:
        stream = one.stream | {"attempt_started": int(one.stream["time"] * 1e6), "metric_prefix": "gradhealth"}
        stream["options"] = json.dumps({"ignore": [], "baseline": []} | options)
        rows = {STREAMS: [stream]}
        rows |= {
            kind: frame.astype(object).where(frame.notna(), None).to_dict("records")
            for kind, frame in one.frames.items()
        }
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, f"{one.stream['stream']}.parquet")
            chunks.write({kind.name: chunks.table(kind, given) for kind, given in rows.items() if given}, file)
            mlflow.MlflowClient().log_artifact(run_id, str(file), chunks.FOLDER)
        mlflow.MlflowClient().set_tag(run_id, f"{chunks.LATEST_TAG}.{one.stream['stream']}", file.name)


class Experiment:
    """Its runs end in the order in which they are added."""

    def __init__(self, name="test", **tags):
        self.name, self.client, self.now = name, mlflow.MlflowClient(), 0.0
        found = self.client.get_experiment_by_name(name)
        self.id = found.experiment_id if found else self.client.create_experiment(name)
        for key, value in tags.items():
            self.client.set_experiment_tag(self.id, f"gradhealth.{key}", value)

    def add(self, loss=0.3, *, name=None, metrics=None, tags=None, options=None, state="FINISHED", early=0, **how):
        """`metrics` holds the values of each key, at even steps. It begins `early` seconds before the last ends."""
        began, steps = self.now - early, how.get("steps", 60)
        run_id = self.begin(name, began, tags)
        upload(run_id, record(loss, began=began, **how), **(options or {}))
        for key, values in (metrics or {}).items():
            times = EPOCH + began + np.linspace(0, steps, len(values) + 1)[1:]
            points = [
                Metric(key, value, int(time * 1000), at)
                for at, (value, time) in enumerate(zip(values, times, strict=True))
            ]
            self.client.log_batch(run_id, points)
        return self.end(run_id, steps, state)

    def begin(self, name=None, began=None, tags=None):
        start = int((EPOCH + (self.now if began is None else began)) * 1000)
        return self.client.create_run(self.id, start, tags, name).info.run_id

    def end(self, run_id, seconds, state="FINISHED"):
        self.now += seconds + 1
        self.client.set_terminated(run_id, state, int((EPOCH + self.now) * 1000))
        return run_id
