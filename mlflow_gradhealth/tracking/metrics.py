"""The summary of a chunk that goes to MLflow metrics, where each value is dear and each key draws a chart."""

import hashlib
import itertools
import json
import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from mlflow.entities import Metric

from ..chunks import Tables
from ..records import ACTIVATIONS, INPUT, NON_FINITE, PARAMETERS, STEPS, STREAMS

MAX_LAYERS = 12  # for each statistic of a stream
MAX_STREAMS, MAX_LAYERED_STREAMS = 16, 2
SUMMARY = ("grad_norm", "loss", "lr")
_FIRST_POINTS, _POINTS_PER_SECOND = 200, 2.0
_YOUNG_STEPS = 2000  # these share as many points again, so that a short and fast run has a chart too
_MOST_SECONDS = 50  # a chunk that spans more gets no more points, so a long run is charted ever more coarsely
_PLAIN = re.compile(r"[A-Za-z0-9_-]+(\.[A-Za-z0-9_-]+)*")
_MAX_PART = 90

Charted = dict[str, dict[str, list[str]]]  # the layers that have a key, by metric prefix and statistic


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
    best = [start + int(np.argmax(values[start:end])) for start, end in itertools.pairwise(edges)]
    return np.unique([0, *best, len(values) - 1])


def of_chunk(tables: Tables, charted: Charted) -> list[Metric]:
    """The same each time, so that sending a chunk again adds nothing.

    `charted` bounds the keys over all of a writer's chunks. It is updated here, and only ever grows.
    """
    found: list[Metric] = []
    for stream in tables[STREAMS.name].to_pylist() if STREAMS.name in tables else ():
        prefix = stream["metric_prefix"]
        if prefix in charted or len(charted) < MAX_STREAMS:
            layers = charted.setdefault(prefix, {})
            found += _of_stream(tables, stream, layers if prefix in list(charted)[:MAX_LAYERED_STREAMS] else None)
    return found


def _rows(tables: Tables, name: str, stream: str, columns: list[str]) -> pd.DataFrame:
    if name not in tables:
        return pd.DataFrame(columns=["step", *columns])
    frame = tables[name].select(["stream", "step", *columns]).to_pandas(use_threads=False)
    return frame[frame["stream"] == stream]


def _of_stream(tables: Tables, stream: dict, layers: dict[str, list[str]] | None) -> Iterator[Metric]:
    key, prefix = stream["stream"], stream["metric_prefix"]
    steps = _rows(tables, STEPS.name, key, ["time", *SUMMARY, "loss_state", "grad_state", "skipped"])
    if steps.empty:
        return
    steps = steps.set_index("step")
    stamps = (steps["time"] * 1000).astype("int64")
    seconds = min(steps["time"].max() - steps["time"].min(), _MOST_SECONDS)
    ages = steps.index - stream["first_step"]
    young = ((ages >= _FIRST_POINTS) & (ages < _YOUNG_STEPS)).sum() / (_YOUNG_STEPS - _FIRST_POINTS)
    count = ((ages[0] < _FIRST_POINTS) + young) * _FIRST_POINTS + seconds * _POINTS_PER_SECOND
    every = json.loads(stream["options"])["log_every_n_steps"]

    def series(name: str, values: pd.Series, count: float) -> Iterator[Metric]:
        keep = peaks(values.to_numpy(float), int(count))
        if every:
            keep = np.union1d(keep, np.flatnonzero(values.index % every == 0))
        values = values.iloc[keep]
        times = stamps.reindex(values.index, fill_value=stamps.iloc[0])
        for step, stamp, value in zip(values.index.tolist(), times.tolist(), values.tolist(), strict=True):
            yield Metric(f"{prefix}/{name}", float(value), stamp, step)

    taken = steps[~steps["skipped"].astype(bool)]
    yield from series("grad_norm", taken["grad_norm"][~taken["grad_state"].isin(["none", "unavailable"])], count)
    yield from series("loss", steps["loss"][steps["loss_state"] != "none"], count)
    yield from series("lr", steps["lr"].dropna(), count / 2)
    # Charts show NaN and infinity as gaps, so they get a series of their own.
    broken = taken["loss_state"].isin(NON_FINITE) | taken["grad_state"].isin(NON_FINITE)
    yield from series("non_finite", broken.astype(float), count / 10)

    if layers is None:
        return
    parameters = _rows(tables, PARAMETERS.name, key, ["layer", "detail", "grad_norm", "grad_state"])
    parameters = parameters[parameters["detail"].astype(bool) & (parameters["grad_state"] != "frozen")]
    for layer, rows in _charted(parameters, layers.setdefault("layer_grad_norm", [])):
        rows = rows[~rows["grad_state"].isin(["none", "unavailable"])]
        norms = rows.groupby("step")["grad_norm"].agg(lambda values: np.hypot.reduce(values.to_numpy(float)))
        yield from series(f"layer_grad_norm/{safe_key(layer)}", norms, count / 10)
    activations = _rows(tables, ACTIVATIONS.name, key, ["layer", "std"])
    for layer, rows in _charted(activations, layers.setdefault("activation_std", [])):
        name = "model input" if layer == INPUT else safe_key(layer)  # no layer's key has a space and no hash
        yield from series(f"activation_std/{name}", rows.set_index("step")["std"], count / 10)


def _charted(rows: pd.DataFrame, chosen: list[str]) -> Iterator[tuple[str, pd.DataFrame]]:
    """Fills `chosen` up to `MAX_LAYERS` with layers spread evenly through the depth, and gives their rows."""
    new = [layer for layer in rows["layer"].unique() if layer not in chosen]
    places = np.linspace(0, len(new) - 1, min(MAX_LAYERS - len(chosen), len(new))).round().astype(int)
    chosen += [new[place] for place in places]
    for layer in chosen:
        if len(own := rows[rows["layer"] == layer]):
            yield layer, own
