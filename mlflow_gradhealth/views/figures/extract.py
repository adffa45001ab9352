"""Reads what the figures of one stream need, and no more, from the side store."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import sqlalchemy as sa

from ...analytics.history import in_execution_order
from ...records import ACTIVATIONS, HISTOGRAM_BINS, LAYERS, PARAMETERS, STEPS, WEIGHTS, Record
from ...store import Store
from ...store.tables import TABLES
from .marks import Grid, Mark, marks_of, series_of

_ROW_BUDGET = 500_000  # beyond it, only the detail steps at which the whole model peaks are read
_CURVES = ["step", "loss", "loss_state", "lr", "grad_norm", "grad_state", "clipped_grad_norm", "skipped"]
# Over the parameters of one layer, one gradient that arrives outweighs those that do not.
_WITHIN_LAYER = np.array(
    [Mark.ABSENT, Mark.FROZEN, Mark.UNAVAILABLE, Mark.NONE, Mark.ZERO, Mark.FINITE, Mark.INF, Mark.NAN], np.int8
)
_RANK = np.zeros(len(Mark), np.int8)
_RANK[_WITHIN_LAYER] = np.arange(len(_WITHIN_LAYER))


@dataclass(frozen=True)
class Statistic:
    label: str
    record: Record
    column: str
    state: str
    share: bool = False  # from 0 to 1; the others are drawn on a log scale


STATISTICS = {
    "grad_norm": Statistic("Gradient norm", PARAMETERS, "grad_norm", "grad_state"),
    "update_ratio": Statistic("Update / weights", PARAMETERS, "update_ratio", "grad_state"),
    "weight_std": Statistic("Weight std", PARAMETERS, "weight_std", "weight_state"),
    "grad_zero_fraction": Statistic("Zeros in the gradient", PARAMETERS, "grad_zero_fraction", "grad_state", True),
    "activation_std": Statistic("Activation std", ACTIVATIONS, "std", "state"),
    "activation_grad_norm": Statistic("Gradient at the output", ACTIVATIONS, "grad_norm", "grad_state"),
    "dead_fraction": Statistic("Dead units", ACTIVATIONS, "dead_fraction", "state", True),
    "saturated_fraction": Statistic("Saturated units", ACTIVATIONS, "saturated_fraction", "state", True),
}
# Title, histogram, state, and share of zeros.
_HISTOGRAMS = {
    PARAMETERS: (
        ("Gradient", "grad_histogram", "grad_state", "grad_zero_fraction"),
        ("Weights", "weight_histogram", "weight_state", None),
    ),
    ACTIVATIONS: (("Output", "histogram", "state", "zero_fraction"),),
}


@dataclass
class Histograms:
    """Of one tensor. `shares` is by step and bin, and with `zeros` it adds up to 1 at each step."""

    title: str
    steps: np.ndarray
    shares: np.ndarray
    zeros: np.ndarray
    marks: np.ndarray


class Extract:
    def __init__(self, store: Store, run_id: str, stream: str) -> None:
        self._store, self._run_id, self._stream = store, run_id, stream

    @cached_property
    def curves(self) -> pd.DataFrame:
        return self._read(STEPS, _CURVES).sort_values("step", ignore_index=True)

    @cached_property
    def detail_steps(self) -> np.ndarray:
        return self._steps_where("detail")

    @property
    def rows(self) -> int:
        """About how many a whole heat map reads."""
        return len(self.detail_steps) * max(len(self._weights), len(self.layers))

    @cached_property
    def layers(self) -> list[str]:
        """In execution order, then those that were not seen to run."""
        ordered = in_execution_order(self._read(LAYERS, ["layer", "step", "position", "ran"]))
        return list(dict.fromkeys([*ordered.index, *self._weights["layer"]]))

    @cached_property
    def main_parameters(self) -> dict[str, str]:
        """By layer: its largest parameter, a trainable one if it has any."""
        rows = self._weights.sort_values(["trainable", "size"], ascending=False, kind="stable").drop_duplicates("layer")
        return dict(zip(rows["layer"], rows["parameter"], strict=True))

    def grids(self, names: Sequence[str], steps: Collection[int] | None = None) -> dict[str, Grid]:
        """Statistics by name, at the given steps or at all. Each table is read once."""
        found = {}
        for record in (PARAMETERS, ACTIVATIONS):
            wanted = {name: STATISTICS[name] for name in names if STATISTICS[name].record is record}
            if not wanted:
                continue
            columns = ["step", "layer", *(column for one in wanted.values() for column in (one.column, one.state))]
            if record is PARAMETERS and set(wanted) != {"grad_norm"}:
                columns += ["parameter", "detail"]
            rows = self._read(record, columns, steps=self._affordable if steps is None else steps)
            main = self._main(rows) if "parameter" in rows else rows
            for name, statistic in wanted.items():
                found[name] = self._grid(rows if name == "grad_norm" else main, statistic)
        return {name: found[name] for name in names}

    def histograms(self, layers: Sequence[str], count: int, onsets: Collection[int]) -> dict[str, list[Histograms]]:
        """By layer, at about `count` steps."""
        found: dict[str, list[Histograms]] = {layer: [] for layer in layers}
        steps = self.telling_steps(count, onsets)
        for record, kinds in _HISTOGRAMS.items():
            columns = ["step", "layer", *(name for kind in kinds for name in kind[1:] if name)]
            columns += ["parameter", "detail"] if record is PARAMETERS else []
            rows = self._read(record, columns, steps=steps, layers=layers)
            rows = (self._main(rows) if record is PARAMETERS else rows).sort_values("step")
            cells = {name: rows[name].to_numpy() for name in columns}
            for layer in layers:
                if (own := cells["layer"] == layer).any():
                    found[layer] += [_histograms({k: v[own] for k, v in cells.items()}, *kind) for kind in kinds]
        return found

    def telling_steps(self, count: int, onsets: Collection[int] = ()) -> list[int]:
        """About `count` detail steps: those at which the gradient peaks, dips or breaks, and those at each onset."""
        detail = self.detail_steps
        if len(detail) <= count:
            return list(detail.tolist())
        rows = self._read(STEPS, ["step", "grad_norm", "grad_state", "skipped"], steps=_few(detail))
        series = series_of(rows[rows["step"].isin(detail)].sort_values("step"), "grad_norm")
        near = np.searchsorted(detail, list(onsets)).astype(int)
        around = detail[np.clip(np.concatenate([near - 1, near]), 0, len(detail) - 1)]
        return list(np.union1d(series.thinned(max(count // 2, 1)).x, around).tolist())

    def _steps_where(self, flag: str) -> np.ndarray:
        steps = TABLES[STEPS.name].c
        query = sa.select(steps.step).where(steps.run_id == self._run_id, steps.stream == self._stream, steps[flag])
        with self._store.engine.connect() as connection:
            return np.sort(np.array(connection.scalars(query).all(), dtype=np.int64))

    @cached_property
    def _weights(self) -> pd.DataFrame:
        rows = self._read(WEIGHTS, ["parameter", "step", "layer", "position", "size", "trainable"])
        return rows.sort_values("step").drop_duplicates("parameter", keep="last").sort_values("position")

    @cached_property
    def _affordable(self) -> list[int] | None:
        if self.rows <= _ROW_BUDGET:
            return None
        return self.telling_steps(int(np.clip(len(self.detail_steps) * _ROW_BUDGET // (2 * self.rows), 20, 2000)))

    def _read(
        self,
        record: Record,
        columns: Sequence[str],
        steps: Collection[int] | None = None,
        layers: Collection[str] | None = None,
    ) -> pd.DataFrame:
        names = list(dict.fromkeys(columns))
        return self._store.frame(record, self._run_id, columns=names, stream=self._stream, steps=steps, layers=layers)

    def _main(self, rows: pd.DataFrame) -> pd.DataFrame:
        return rows[rows["detail"].to_numpy(bool) & rows["parameter"].isin(list(self.main_parameters.values()))]

    def _carry_frozen(self, layers: list[str], marks: np.ndarray) -> None:
        """A frozen layer is recorded once, and then left out."""
        trainable = set(self._weights["layer"][self._weights["trainable"].eq(True)])
        latest = np.maximum.accumulate(np.where(marks != Mark.ABSENT, np.arange(marks.shape[1]), 0), axis=1)
        frozen = np.take_along_axis(marks, latest, axis=1) == Mark.FROZEN
        frozen[[layer not in trainable for layer in layers]] = True
        marks[frozen & (marks == Mark.ABSENT)] = Mark.FROZEN

    def _grid(self, rows: pd.DataFrame, statistic: Statistic) -> Grid:
        values = rows[statistic.column].to_numpy(float)
        marks = marks_of(values, rows[statistic.state])
        if statistic.share:
            marks[marks == Mark.ZERO] = Mark.FINITE
            marks[np.isnan(values) & (statistic.record is ACTIVATIONS)] = Mark.ABSENT  # this layer has no such units
        if rows.empty:
            return Grid([], [], np.empty((0, 0)), np.empty((0, 0), np.int8))
        places, names = pd.factorize(rows["layer"])
        seen = set(names[np.unique(places[marks != Mark.ABSENT])])
        layers = [layer for layer in dict.fromkeys([*self.layers, *names]) if layer in seen]
        down = pd.Index(layers, dtype=object).get_indexer(list(names))[places]
        steps, across = np.unique(rows["step"].to_numpy(), return_inverse=True)
        at = (down[down >= 0], across[down >= 0])
        cells, ranks = np.zeros((len(layers), len(steps))), np.zeros((len(layers), len(steps)), np.int8)
        np.hypot.at(cells, at, np.where(marks == Mark.FINITE, values, 0)[down >= 0])
        np.maximum.at(ranks, at, _RANK[marks][down >= 0])
        shown = _WITHIN_LAYER[ranks]
        if statistic.record is PARAMETERS:
            self._carry_frozen(layers, shown)
        if statistic.state == "grad_state" and (shown > Mark.FINITE).any():
            shown[np.isin(steps, self._steps_where("skipped")) & (shown > Mark.FINITE)] = Mark.SKIPPED
        cells[~np.isin(shown, (Mark.FINITE, Mark.ZERO))] = np.nan
        return Grid([(name, name) for name in layers], [(step, step) for step in steps.tolist()], cells, shown)


def _few(steps: np.ndarray) -> list[int] | None:
    return steps.tolist() if len(steps) <= 5000 else None


def _histograms(rows: dict[str, np.ndarray], title: str, column: str, state: str, zero: str | None) -> Histograms:
    counts = np.array([_counts(text) for text in rows[column]], dtype=float)
    totals = counts.sum(axis=1)
    marks = marks_of(np.where(totals > 0, totals, np.nan), rows[state])
    zeros = np.nan_to_num(rows[zero].astype(float)) if zero else np.zeros(len(totals))
    zeros[rows[state] == "zero"] = 1
    shares = counts / np.maximum(totals, 1)[:, None] * (1 - zeros)[:, None]
    return Histograms(title, rows["step"], shares, zeros, marks)


def _counts(text: object) -> list[int]:
    counts = json.loads(text) if isinstance(text, str) else None
    return counts if isinstance(counts, list) and len(counts) == HISTOGRAM_BINS else [0] * HISTOGRAM_BINS
