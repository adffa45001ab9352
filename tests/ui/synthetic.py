"""The record of a run that would take hours to train, written as a trainer would write it."""

import json
import tempfile
from pathlib import Path

import mlflow
import numpy as np
import pyarrow as pa

from mlflow_gradhealth import chunks
from mlflow_gradhealth.records import ACTIVATIONS, EVENTS, HISTOGRAM_BINS, LAYERS, PARAMETERS, STEPS, STREAMS, WEIGHTS


def table(record, size, /, **columns):
    schema = chunks.SCHEMAS[record.name]
    values = {"stream": "s"} | columns
    arrays = [
        pa.array(value, field.type)
        if isinstance(value := values.get(field.name), (np.ndarray, list))
        else pa.repeat(pa.scalar(value, field.type), size)
        for field in schema
    ]
    return pa.Table.from_arrays(arrays, schema=schema)


def long_run(layers, steps, details, change=None, parts=("weight",)):
    """Noise, which compresses worst. `change(curves, gradients)` may alter the arrays: by step, and by detail step
    and layer. Gives the run's id and its detail steps."""
    random = np.random.default_rng(0)
    names = [f"block.{number}" for number in range(layers)]
    detail = np.unique(np.linspace(0, steps - 1, details).astype(int))
    curves = {
        "loss": (0.1 + 2 * np.exp(-5 * np.arange(steps) / steps)) * random.lognormal(0, 0.05, steps),
        "grad_norm": random.lognormal(0, 0.1, steps),
    }
    gradients = random.lognormal(-3, 0.3, (len(detail), layers))
    if change:
        change(curves, gradients)

    def states(values):
        return np.select([np.isnan(values), values == 0], ["nan", "zero"], "finite")

    size = gradients.size
    histograms = [json.dumps(random.integers(0, 99, HISTOGRAM_BINS).tolist()).replace(" ", "") for _ in range(499)]
    histogram = np.resize(np.array(histograms, dtype=object), size)
    place = {"step": np.repeat(detail, layers), "layer": np.tile(np.array(names, dtype=object), len(detail))}
    gradient = {"grad_norm": gradients.ravel(), "grad_state": states(gradients.ravel())}

    def noise(scale):
        return scale * random.lognormal(0, 0.3, size)

    tables = {
        STREAMS: [table(STREAMS, 1, attempt_started=1, time=0.0, model="Net", optimizer="Adam", first_step=0,
                        framework="pytorch", metric_prefix="gradhealth",
                        options='{"ignore": [], "baseline": [], "log_every_n_steps": null}')],
        STEPS: [table(STEPS, steps, step=np.arange(steps), time=np.arange(steps) / 10, lr=0.001, skipped=False,
                      loss_state=states(curves["loss"]), grad_state=states(curves["grad_norm"]), step_time=0.1,
                      detail=np.isin(np.arange(steps), detail), **curves)],
        LAYERS: [table(LAYERS, layers, layer=names, step=0, position=np.arange(layers), kind="Linear", role="dense",
                       ran=True)],
        WEIGHTS: [table(WEIGHTS, layers, parameter=[f"{name}.{part}" for name in names], step=0, layer=names,
                        position=np.arange(layers), shape="64" if at else "64x64", size=64 if at else 4096,
                        fan_in=None if at else 64, dtype="float32", trainable=True, holder="this", registered=True)
                  for at, part in enumerate(parts)],
        PARAMETERS: [table(PARAMETERS, size, parameter=place["layer"] + f".{part}", detail=True, lr=0.001,
                           grad_zero_fraction=noise(0.1), grad_histogram=histogram, weight_histogram=histogram,
                           weight_state="finite", weight_std=noise(0.1), weight_norm=noise(6), update_norm=noise(0.006),
                           weight_unit_spread=1.0, update_ratio=noise(0.001), **place, **gradient)
                     for part in parts],
        ACTIVATIONS: [table(ACTIVATIONS, size, state="finite", mean=0.0, std=noise(1), zero_fraction=noise(0.1),
                            dead_fraction=noise(0.1), saturated_fraction=noise(0.1), histogram=histogram, units=64,
                            samples=32, unit_range=1.0, **place, **gradient)],
        EVENTS: [table(EVENTS, 1, step=steps - 1, number=0, kind="ended")],
    }  # fmt: skip
    with mlflow.start_run(run_name="long") as run, tempfile.TemporaryDirectory() as folder:
        chunks.write(
            {record.name: pa.concat_tables(rows) for record, rows in tables.items()}, Path(folder, "0.parquet")
        )
        mlflow.log_artifacts(folder, chunks.FOLDER)
    return run.info.run_id, detail
