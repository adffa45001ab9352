"""The figures of a training against the band of its baselines."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from ...analytics.comparison import BaselineComparison
from ...records import Row
from .extract import STATISTICS
from .marks import Mark, Series, marks_of, series_of
from .run import CURVES, first_onset, mark_onsets
from .sheet import BLUE, GREY, Figure, Panel, Sheet, category_axis, empty, labels, numbers, scale, short, step_axis

RUN, BASELINES = "This run", "Baselines"
_BY_LAYER = ("grad_norm", "update_ratio")
_STRETCHES = 300
_DEPTH = 1000


def curves(sheet: Sheet, comparison: BaselineComparison, findings: Sequence[Row]) -> None:
    """Three panels: loss, learning rate and gradient norm."""
    steps = comparison.history.steps
    for place, (column, title) in enumerate(CURVES.items()):
        ours, panel = series_of(steps, column).thinned(_STRETCHES), sheet.panel(title)
        theirs = pd.concat([other.taken[column].astype(float) for other in comparison.baselines])
        _over_time(panel, ours, theirs, _STRETCHES // 3)
        mark_onsets(panel, findings, steps["step"].iloc[[0, -1]].tolist(), named=not place)


def through_depth(sheet: Sheet, comparison: BaselineComparison, findings: Sequence[Row]) -> None:
    """Three panels, by layer: initial weights side by side, and the typical gradient and update after the onset."""
    names = comparison.history.main_parameters
    x, h = np.array(labels(names), dtype=object), comparison.history
    parameters = list(names.values())
    ours = h.initial["weight_std"].reindex(parameters).to_numpy(float)
    theirs = comparison.their_initial("weight_std").reindex(parameters).astype(float)
    panel = sheet.panel("Initial weight std")
    panel.x |= category_axis(x.tolist(), 12)
    panel.y |= scale(ours, theirs)
    hover = "%{x}: %{y}<extra>%{fullData.name}</extra>"
    for name, values, colour in ((BASELINES, theirs.mean(axis=1), GREY), (RUN, ours, BLUE)):
        panel.add("bar", name, x=x.tolist(), y=numbers(values), marker={"color": colour}, hovertemplate=hover)
    panel.edge(Series(x, ours, marks_of(ours, h.initial["weight_state"].reindex(parameters))))

    onset = first_onset(findings) or 0
    since = max(onset, comparison.since) if onset <= comparison.until else comparison.since
    for column in _BY_LAYER:
        grid = _within(h.parameter(column), since, comparison.until)[parameters]
        states = _within(h.parameter("grad_state"), since, comparison.until)[parameters]
        ours = grid.median().to_numpy(float)
        marks = marks_of(ours, states.iloc[-1] if len(states) else None)
        typical = [_within(other, since, comparison.until)[parameters].median() for other in comparison.theirs(column)]
        theirs = pd.concat(typical, axis=1).astype(float)
        panel = sheet.panel(f"{STATISTICS[column].label}, median from step {since:,}")
        panel.x |= category_axis(x.tolist(), 12)
        panel.y |= scale(ours, theirs)
        panel.band(x.tolist(), theirs.min(axis=1), theirs.max(axis=1), BASELINES, dots=len(x) <= 60)
        panel.line(Series(x, ours, marks), RUN, dots=len(x) <= 60)


def one_layer(sheet: Sheet, comparison: BaselineComparison, findings: Sequence[Row], layer: str) -> None:
    """Three panels, by step: a layer's weights, gradient and update."""
    parameter, h = comparison.history.main_parameters[layer], comparison.history
    for column in ("weight_std", *_BY_LAYER):
        statistic, ours = STATISTICS[column], h.parameter(column)[parameter]
        values = ours.to_numpy(float)
        series = Series(ours.index.to_numpy(), values, marks_of(values, h.parameter(statistic.state)[parameter]))
        # Baselines have detail steps of their own, so each is read off at the steps of all.
        theirs = pd.concat([other[parameter].astype(float) for other in comparison.theirs(column)], axis=1).sort_index()
        theirs = theirs.interpolate("index", limit_area="inside") if len(theirs) else theirs
        panel = sheet.panel(f"{statistic.label} of {short(parameter, 24)}")
        _over_time(panel, series, pd.concat([one for _, one in theirs.items()]), _STRETCHES)
        mark_onsets(panel, findings, [h.first_step, h.last_step])


def telling_layer(comparison: BaselineComparison, findings: Sequence[Row]) -> str | None:
    """The layer that a finding names, else the first."""
    layers = comparison.history.main_parameters
    return next((row["layer"] for row in findings if row["layer"] in layers), next(iter(layers), None))


def figure(name: str, comparison: BaselineComparison, findings: Sequence[Row], layer: str | None = None) -> Figure:
    """One row of panels: `curves`, `depth` or `layer`."""
    sheet = Sheet(1, 3, height=210)
    layer = layer if layer in comparison.history.main_parameters else telling_layer(comparison, findings)
    if name == "curves":
        curves(sheet, comparison, findings)
    elif layer is None:
        return empty("No layer with weights was recorded.")
    elif name == "depth":
        through_depth(sheet, comparison, findings)
    else:
        one_layer(sheet, comparison, findings, layer)
    return sheet.figure()


def _within(grid: pd.DataFrame, since: int, until: int) -> pd.DataFrame:
    """The rows of these steps, or else the last before them."""
    rows = grid.loc[since:until]
    return rows if len(rows) else grid.loc[:until].tail(1)


def _over_time(panel: Panel, ours: Series, theirs: pd.Series, stretches: int) -> None:
    """`theirs` holds the values of all the baselines, by step."""
    theirs = theirs[np.isfinite(theirs)]
    panel.x |= step_axis() | {"nticks": 5}
    panel.y |= scale(ours.values[ours.marks == Mark.FINITE], theirs)
    if panel.y["type"] == "log":
        theirs, finite = theirs[theirs > 0], ours.values[ours.marks == Mark.FINITE]
        # A few dips through thirty decades would flatten all the rest. A double click shows them whole.
        if len(theirs) and len(finite) and finite.min() < (floor := theirs.min() / _DEPTH) < np.median(finite):
            top = 2 * max(finite.max(), theirs.max())
            panel.y |= scale([floor, top]) | {"range": np.log10([floor, top]).tolist()}
    if len(theirs):
        steps = theirs.index.to_numpy(np.int64)
        width = int(np.ptp(steps)) // stretches + 1 if len(np.unique(steps)) > stretches else 1
        spread = theirs.groupby((steps - steps.min()) // width * width + steps.min()).agg(["min", "max"])
        panel.band(spread.index.tolist(), spread["min"], spread["max"], BASELINES)
    panel.line(ours, RUN)
