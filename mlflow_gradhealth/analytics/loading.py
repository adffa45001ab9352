"""Builds `Training`s from a run's rows. A long run is thinned to the steps that the rules need."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ..records import ACTIVATIONS, EVENTS, LAYERS, NON_FINITE, PARAMETERS, STEPS, STREAMS, WEIGHTS, Record, Row
from ..store import Store
from .training import Training

ROW_BUDGET = 60_000  # parameter rows of one stream
_FEWEST_STEPS, _MOST_STEPS = 60, 400
_JUMPS, _JUMP = 3, 3  # how many count as upsets, and by what factor the loss or the gradient rises in one


def without_histograms(record: Record) -> list[str]:
    return [name for name in record.columns if not name.endswith("histogram")]


def numbered(streams: Sequence[Row]) -> list[Row]:
    """Rows of `STREAMS` in order of time, each with its `attempt`."""
    starts = sorted({row["attempt_started"] for row in streams})
    ordered = sorted(streams, key=lambda row: (row["attempt_started"], row["time"], row["stream"]))
    return [row | {"attempt": starts.index(row["attempt_started"])} for row in ordered]


def streams_of(store: Store, run_id: str) -> list[Row]:
    return numbered(store.rows(STREAMS, [run_id]))


def load(store: Store, run_id: str, stream: Row, ended: bool = False) -> Training:
    """`ended` says that the run is over, even if its trainer never said so."""
    key = stream["stream"]
    steps, layers, weights, events = (store.frame(r, run_id, stream=key) for r in (STEPS, LAYERS, WEIGHTS, EVENTS))
    steps = steps.sort_values("step", ignore_index=True)
    chosen = telling_steps(steps, weights["parameter"].nunique())
    parameters, activations = (
        store.frame(record, run_id, columns=without_histograms(record), stream=key, steps=chosen)
        for record in (PARAMETERS, ACTIVATIONS)
    )
    return Training(stream, steps, parameters, activations, layers, weights, events, ended)


def telling_steps(steps: pd.DataFrame, parameter_count: int) -> list[int]:
    """The start, the end, the steps around each upset, and an even spread of the other detail steps."""
    numbers = steps["step"].to_numpy()
    detail = numbers[steps["detail"].to_numpy(bool)]
    upsets = _upsets(steps)
    chosen = {step + offset for step in upsets for offset in (-1, 0, 1)}
    limit = int(np.clip(ROW_BUDGET // max(parameter_count, 1), _FEWEST_STEPS, _MOST_STEPS))
    if len(detail) > limit:
        early = np.geomspace(1, len(detail), limit // 3) - 1
        places = [*range(8), *early, *np.linspace(0, len(detail) - 1, limit // 3), *range(-3, 0)]
        places += [at + offset for at in np.searchsorted(detail, upsets) for offset in range(-1, 3)]
        detail = detail[np.minimum(np.array(places, dtype=int), len(detail) - 1)]
    return sorted(chosen.union(detail.tolist()))


def _upsets(steps: pd.DataFrame) -> list[int]:
    taken = steps[~steps["skipped"].to_numpy(bool)]
    broken = taken["loss_state"].isin(NON_FINITE) | taken["grad_state"].isin(NON_FINITE)
    found = taken["step"][broken].head(1).tolist()
    for column in ("grad_norm", "loss"):
        values = taken[column].abs()
        rise = (values / values.rolling(20, min_periods=1).median().shift()).replace(np.inf, np.nan)
        found += taken["step"][rise[rise > _JUMP].nlargest(_JUMPS).index].tolist()
    return found
