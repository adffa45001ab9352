"""The summary of a chunk that goes to MLflow metrics, where each value is dear and each key draws a chart."""

import hashlib
import json
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from mlflow.entities import Metric

from ..chunks import Tables
from ..records import ACTIVATIONS, NON_FINITE, PARAMETERS, STEPS, STREAMS

MAX_LAYERS = 12
SUMMARY = ("grad_norm", "loss", "lr")
_FIRST_POINTS, _POINTS_PER_SECOND = 200, 2.0
_FIRST_LAYER_POINTS, _LAYER_POINTS_PER_SECOND = 20, 0.1
_PLAIN = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_MAX_PART = 90


def safe_key(name: str) -> str:
    """`name` as one part of a metric key. A name that had to change ends in a hash after a space, which no
    unchanged name has, so two names never share a key."""
    if _PLAIN.fullmatch(name) and len(name) <= _MAX_PART:
        return name
    readable = ".".join(re.findall(r"[A-Za-z0-9_-]+", name))[-_MAX_PART:].strip(".") or "layer"
    return f"{readable} {hashlib.sha256(name.encode(errors='surrogatepass')).hexdigest()[:10]}"


def peaks(values: np.ndarray, count: int) -> np.ndarray:
    """Positions of about `count` values: the first, the last, and the largest of each stretch. NaN is largest."""
    if len(values) <= count:
        return np.arange(len(values))
    edges = np.linspace(0, len(values), max(count, 1) + 1).astype(int)
    best = [start + int(np.argmax(values[start:end])) for start, end in zip(edges, edges[1:], strict=False)]
    return np.unique([0, *best, len(values) - 1])


def of_chunk(tables: Tables) -> list[Metric]:
    """A pure function of the chunk, so that sending it again adds nothing."""
    if STEPS.name not in tables:
        return []
    return [metric for stream in tables[STREAMS.name].to_pylist() for metric in _of_stream(tables, stream)]


def _rows(tables: Tables, name: str, stream: str, columns: list[str]) -> pd.DataFrame:
    if name not in tables:
        return pd.DataFrame(columns=["step", *columns])
    frame = tables[name].select(["stream", "step", *columns]).to_pandas(use_threads=False)
    return frame[frame["stream"] == stream]


def _of_stream(tables: Tables, stream: dict) -> Iterator[Metric]:
    key, prefix = stream["stream"], stream["metric_prefix"]
    steps = _rows(tables, STEPS.name, key, ["time", *SUMMARY, "loss_state", "grad_state", "skipped"])
    if steps.empty:
        return
    steps = steps.set_index("step")
    stamps = (steps["time"] * 1000).astype("int64")
    seconds, first = steps["time"].max() - steps["time"].min(), steps.index[0] == stream["first_step"]
    every = json.loads(stream["options"])["log_every_n_steps"]

    def series(name: str, values: pd.Series, count: float) -> Iterator[Metric]:
        keep = peaks(values.to_numpy(float), int(count))
        if every:
            keep = np.union1d(keep, np.flatnonzero(values.index % every == 0))
        values = values.iloc[keep]
        times = stamps.reindex(values.index, fill_value=stamps.iloc[0])
        for step, stamp, value in zip(values.index.tolist(), times.tolist(), values.tolist(), strict=True):
            yield Metric(f"{prefix}/{name}", float(value), stamp, step)

    count = first * _FIRST_POINTS + seconds * _POINTS_PER_SECOND
    taken = steps[~steps["skipped"].astype(bool)]
    yield from series("grad_norm", taken["grad_norm"][~taken["grad_state"].isin(["none", "unavailable"])], count)
    yield from series("loss", steps["loss"][steps["loss_state"] != "none"], count)
    yield from series("lr", steps["lr"].dropna(), count / 2)
    # Charts show NaN and infinity as gaps, so they get a series of their own.
    broken = taken["loss_state"].isin(NON_FINITE) | taken["grad_state"].isin(NON_FINITE)
    yield from series("non_finite", broken.astype(float), count / 10)

    count = first * _FIRST_LAYER_POINTS + seconds * _LAYER_POINTS_PER_SECOND
    parameters = _rows(tables, PARAMETERS.name, key, ["layer", "detail", "grad_norm", "grad_state"])
    parameters = parameters[parameters["detail"].astype(bool) & (parameters["grad_state"] != "frozen")]
    for layer, rows in _charted(parameters):
        rows = rows[~rows["grad_state"].isin(["none", "unavailable"])]
        norms = rows.groupby("step")["grad_norm"].agg(lambda values: np.hypot.reduce(values.to_numpy(float)))
        yield from series(f"layer_grad_norm/{safe_key(layer)}", norms, count)
    for layer, rows in _charted(_rows(tables, ACTIVATIONS.name, key, ["layer", "std"])):
        yield from series(f"activation_std/{safe_key(layer)}", rows.set_index("step")["std"], count)


def _charted(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    """At most `MAX_LAYERS` layers, spread evenly through the depth."""
    layers = rows["layer"].unique()
    for position in np.unique(np.linspace(0, len(layers) - 1, min(MAX_LAYERS, len(layers))).round().astype(int)):
        yield layers[position], rows[rows["layer"] == layers[position]]
