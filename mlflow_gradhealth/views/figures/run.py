"""The figures of one training."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from ...analytics.findings import INFO
from ...analytics.wording import num
from ...records import BINS_PER_DECADE, HISTOGRAM_BINS, HISTOGRAM_LOW, Row
from .extract import Histograms, Statistic
from .marks import Grid, Mark, Series, series_of
from .sheet import (
    GREY,
    MARKS,
    STATUS_COLOURS,
    Figure,
    Panel,
    Sheet,
    category_axis,
    cells,
    empty,
    labels,
    scale,
    short,
    step_axis,
    text,
)

CURVES = {"loss": "Loss", "lr": "Learning rate", "grad_norm": "Gradient norm"}
_MOST_ONSETS, _MOST_CHECKPOINTS = 6, 150
_THROUGH_TIME = ("#9ccbee", "#62a9df", "#3b8fd0", "#2b6fb0")
_AFTER_ONSET = ("#f0a04b", "#e0455e")
_DENSITY = [[0, "rgba(59,143,208,0.08)"], [0.35, "rgba(59,143,208,0.75)"], [1, "#7a4fd6"]]
_NO_DETAIL = "No layer has this recorded. Activations need log_activations=True, and layers that include= lets in."


def onsets_of(findings: Sequence[Row]) -> list[Row]:
    """One finding for each step at which something begins, the likeliest cause first."""
    by_step: dict[int, Row] = {}
    for finding in findings:
        by_step.setdefault(finding["step"], finding)
    return list(by_step.values())[:_MOST_ONSETS]


def mark_onsets(panel: Panel, findings: Sequence[Row], steps: Sequence[int], named: bool = False) -> None:
    for place, finding in enumerate(onsets_of(findings)):
        label = f"{finding['rule']}, step {finding['step']:,}" if named and not place else ""
        late = finding["step"] > (steps[0] + steps[-1]) / 2
        panel.rule(finding["step"], STATUS_COLOURS[finding["severity"]], label, leftwards=late)


def timeline(steps: pd.DataFrame, findings: Sequence[Row], checkpoints: Sequence[Row], stretches: int) -> Figure:
    """Loss, learning rate and gradient norm, with onsets and checkpoints marked."""
    if steps.empty:
        return empty("No step has been recorded yet.")
    curves = {column: series_of(steps, column).thinned(stretches) for column in CURVES}
    curves = {column: series for column, series in curves.items() if series.marks.any()}
    sheet, ends = Sheet(len(curves), height=104, gap=28), steps["step"].iloc[[0, -1]].tolist()
    clipped = series_of(steps, "clipped_grad_norm").thinned(stretches)
    for place, (column, series) in enumerate(curves.items()):
        panel = sheet.panel(CURVES[column])
        panel.x |= step_axis() | ({"matches": "x"} if place else {})
        if place < len(curves) - 1:
            panel.x |= {"title": {"text": ""}, "showticklabels": False}
        panel.y |= scale(series.values, clipped.values if column == "grad_norm" else [])
        panel.line(series)
        if column == "grad_norm":
            clipped.marks[clipped.marks != Mark.FINITE] = Mark.ABSENT
            panel.line(clipped, "After clipping", GREY)
        mark_onsets(panel, findings, ends, named=not place)
        if not place:
            _checkpoints(panel, checkpoints, findings)
    return sheet.figure()


def _checkpoints(panel: Panel, checkpoints: Sequence[Row], findings: Sequence[Row]) -> None:
    named = {finding[f"{side}_checkpoint"] for finding in findings for side in ("last_good", "first_bad")}
    stride = math.ceil(len(checkpoints) / _MOST_CHECKPOINTS) or 1
    shown = [row for at, row in enumerate(checkpoints) if at % stride == 0 or row["uri"] in named]
    for status, colour in (("good", STATUS_COLOURS["healthy"]), ("bad", STATUS_COLOURS["critical"])):
        if rows := [row for row in shown if row["status"] == status and row["step"] is not None]:
            panel.pinned(
                f"{status.capitalize()} checkpoint",
                [row["step"] for row in rows],
                0.04,
                text=[text(short(row["uri"].rpartition("/")[2])) for row in rows],
                marker={"color": colour, "symbol": "triangle-up" if status == "good" else "triangle-down", "size": 9},
                hovertemplate="%{text}, step %{x}<extra></extra>",
            )


def heat_map(
    grid: Grid, statistic: Statistic, findings: Sequence[Row], detail: np.ndarray, rows: int, columns: int
) -> Figure:
    """Layers against steps, with one column for each recorded step or stretch of them."""
    if not grid.layers:
        return empty("No layer has such units." if statistic.column.endswith("ed_fraction") else _NO_DETAIL)
    grid = grid.pooled(rows, columns, [finding["step"] for finding in onsets_of(findings)], detail)
    x = [f"{first:,}" if first == last else f"{first:,} to {last:,}" for first, last in grid.steps]
    y = labels(first if first == last else f"{short(first, 22)} to {short(last, 22)}" for first, last in grid.layers)
    sheet = Sheet(height=int(np.clip(16 * len(y), min(60 + 70 * len(y), 380), 560)))
    panel = sheet.panel()
    panel.x |= _columns_axis(x, [first for first, _ in grid.steps], 12)
    panel.y |= category_axis(y, 36) | {"autorange": "reversed"}
    finite = grid.marks == Mark.FINITE
    values = np.where(finite, grid.values, np.nan)
    if finite.any():
        look: Figure
        bar = {"thickness": 10, "outlinewidth": 0, "xpad": 8, "ypad": 0}
        if statistic.share:
            look = {"z": cells(values, 2), "zmin": 0, "zmax": 1, "colorbar": bar | {"tickformat": ".0%"}}
            look["hovertemplate"] = "%{y}<br>step %{x}: %{z:.0%}<extra></extra>"
        else:
            # The page works out `customdata` from `z`, which halves a report's size.
            look = _log_colours(np.log10(values), bar) | {"meta": {"log": True}}
            look["hovertemplate"] = "%{y}<br>step %{x}: %{customdata:.2~g}<extra></extra>"
        panel.add("heatmap", x=x, y=y, colorscale="Viridis", hoverongaps=False, ygap=int(len(y) <= 40), **look)
    _mark_cells(panel, x, y, grid.marks)
    _mark_columns(panel, findings, [first for first, _ in grid.steps], named=True)
    sheet.layout["meta"] = {"layers": [first for first, _ in grid.layers]}
    sheet.layout["margin"]["t"], sheet.layout["legend"]["y"] = 28, 1
    return sheet.figure()


def _log_colours(logs: np.ndarray, bar: Figure) -> Figure:
    low, high = math.floor(np.nanmin(logs)), math.ceil(np.nanmax(logs))
    high = max(high, low + 1)
    ticks = list(range(low, high + 1, math.ceil((high - low) / 6)))
    names = [num(10.0**tick) if abs(tick) < 4 else f"1e{tick}" for tick in ticks]
    return {"z": cells(logs, 2), "zmin": low, "zmax": high, "colorbar": bar | {"tickvals": ticks, "ticktext": names}}


def _columns_axis(x: list[str], steps: Sequence[int], most: int) -> Figure:
    stride = math.ceil(len(x) / most)
    ticks = {"tickmode": "array", "tickvals": x[::stride], "ticktext": [f"{step:,}" for step in steps[::stride]]}
    return category_axis(x) | ticks | {"title": {"text": "Step (as recorded: denser at the start and after anomalies)"}}


def _mark_cells(panel: Panel, x: list[str], y: list[str], marks: np.ndarray) -> None:
    for mark, (name, colour, _, _) in MARKS.items():
        if (here := marks == mark).any():
            z = np.where(here, 1, None).tolist()  # type: ignore[call-overload]
            look = {"colorscale": [[0, colour], [1, colour]], "showscale": False, "ygap": int(len(y) <= 40)}
            hover = {"hoverongaps": False, "hovertemplate": f"%{{y}}<br>step %{{x}}: {name}<extra></extra>"}
            panel.add("heatmap", name, x=x, y=y, z=z, **look, **hover)


def _mark_columns(panel: Panel, findings: Sequence[Row], steps: Sequence[int], named: bool = False) -> None:
    for place, finding in enumerate(onsets_of(findings)):
        column = int(np.searchsorted(steps, finding["step"]))
        label = f"step {finding['step']:,}" if named and not place else ""
        panel.rule(column - 0.5, STATUS_COLOURS[finding["severity"]], label, leftwards=column > len(steps) / 2)


def flow_steps(detail: np.ndarray, findings: Sequence[Row]) -> list[int]:
    """The first step and the last, and between them either side of the onset, or an even spread."""
    if not len(detail):
        return []
    places = [0, len(detail) - 1, *np.searchsorted(detail, np.linspace(detail[0], detail[-1], 4)[1:-1])]
    if (onset := first_onset(findings)) is not None and onset > detail[0]:
        places[2:] = [int(np.searchsorted(detail, onset)) + offset for offset in (-1, 1)]
    return sorted(set(detail[np.clip(places, 0, len(detail) - 1)].tolist()))


def first_onset(findings: Sequence[Row]) -> int | None:
    """That of the likeliest cause."""
    return next((finding["step"] for finding in findings if finding["severity"] != INFO), None)


def flow(grid: Grid, findings: Sequence[Row], most_layers: int) -> Figure:
    """The gradient through the depth of the model, with one line for each of a few steps."""
    if not grid.layers:
        return empty(_NO_DETAIL)
    grid = grid.pooled(most_layers, len(grid.steps))
    x = np.array(labels(first for first, _ in grid.layers), dtype=object)
    sheet, onset = Sheet(height=230), first_onset(findings)
    panel = sheet.panel()
    panel.x |= category_axis(x.tolist(), 16) | {"title": {"text": "Layer, from input to output", "standoff": 4}}
    panel.y |= scale(grid.values)
    for place, (step, _) in enumerate(grid.steps):
        last = place == len(grid.steps) - 1
        colour = _AFTER_ONSET[last] if onset and step >= onset else _THROUGH_TIME[place]
        series = Series(x, grid.values[:, place], grid.marks[:, place])
        panel.line(series, f"Step {step:,}", colour, dots=len(x) <= 60)
    sheet.layout["margin"]["t"], sheet.layout["legend"]["y"] = 28, 1
    return sheet.figure()


def histograms(tensors: Sequence[Histograms], findings: Sequence[Row]) -> Figure:
    """For each tensor of a layer, the share of its entries at each magnitude, by step."""
    if not tensors:
        return empty("Nothing was recorded for this layer. Choose another.")
    sheet = Sheet(1, len(tensors), height=250)
    for tensor in tensors:
        used = np.flatnonzero(tensor.shares.any(axis=0))
        bins = np.arange(used[0], used[-1] + 1) if len(used) else used
        x, y = [f"{step:,}" for step in tensor.steps.tolist()], ["zero", *map(_bin_name, bins.tolist())]
        odd = np.where(np.isin(tensor.marks, (Mark.FINITE, Mark.ZERO)), Mark.ABSENT, tensor.marks)
        y += ["no number"] if odd.any() else []
        panel = sheet.panel(tensor.title)
        panel.x |= _columns_axis(x, tensor.steps.tolist(), 6) | {"title": {"text": "Step", "standoff": 4}}
        decades = [at for at in bins.tolist() if at % BINS_PER_DECADE == 1]
        decades = decades[:: math.ceil(len(decades) / 8) or 1]
        ticks = {"tickvals": ["zero", *map(_bin_name, decades)], "ticktext": ["zero", *map(_edge, decades)]}
        panel.y |= category_axis(y) | ticks | {"tickmode": "array"}
        shares, marks = np.zeros((len(y), len(x))), np.zeros((len(y), len(x)), np.int8)
        shares[0], shares[1 : 1 + len(bins)], marks[-1] = tensor.zeros, tensor.shares[:, bins].T, odd
        panel.add(
            "heatmap",
            x=x,
            y=y,
            z=cells(np.where(shares > 0, shares, np.nan), 3),
            zmin=0,
            zmax=1,
            colorscale=_DENSITY,
            showscale=False,
            hoverongaps=False,
            hovertemplate="step %{x}: %{z:.1%} are %{y}<extra></extra>",
        )
        _mark_cells(panel, x, y, marks)
        _mark_columns(panel, findings, tensor.steps.tolist())
    return sheet.figure()


def _edge(number: int) -> str:
    return num(float(f"{10 ** (HISTOGRAM_LOW + (number - 1) / BINS_PER_DECADE):.1g}"))


def _bin_name(number: int) -> str:
    if number in (0, HISTOGRAM_BINS - 1):
        return f"over {_edge(number)}" if number else f"under {_edge(1)}"
    return f"{_edge(number)} to {_edge(number + 1)}"
