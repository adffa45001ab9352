"""The charts that a run's page and its report offer, and the choices that go with each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..analytics.findings import INFO
from ..analytics.rows import Stream
from ..analytics.verdict import Verdict
from ..errors import OptionError
from ..records import INPUT
from ..store import Store
from .figures import findings_of, run
from .figures.extract import STATISTICS, Extract
from .figures.sheet import Figure

FLOWS = {"grad_norm": "At the weights", "activation_grad_norm": "At the outputs"}
_DRAFT_FROM, _DRAFT_STEPS = 80_000, 32  # rows, steps
# The statistic in which a rule's fault shows best.
_SHOWS = {
    "dead-units": "dead_fraction",
    "saturated-units": "saturated_fraction",
    "gradient-bottleneck": "grad_zero_fraction",
    "input-scale": "activation_std",
    "weight-collapse": "weight_std",
    "weights-reset": "weight_std",
    **dict.fromkeys(("lr-too-high", "lr-too-low", "not-updated", "over-clipped"), "update_ratio"),
}


@dataclass(frozen=True)
class Resolution:
    stretches: int = 600  # of a curve
    rows: int = 600  # of the heat map
    columns: int = 160
    histogram_steps: int = 80


def stream_of(verdict: Verdict, key: str | None) -> Stream:
    """The stream with this key, else the one that the run is flagged for, else its longest."""
    profile = verdict.profile
    by_key = {stream["stream"]: stream for stream in profile.streams}
    if key is not None and key not in by_key:
        raise OptionError("The run has no such model or attempt. Open its page again without that choice.")
    key = key or (verdict.first["stream"] if verdict.first else None)
    return by_key[key] if key else max(profile.final_streams, key=lambda stream: stream["steps"])


class Charts:
    """Of one stream of a run."""

    def __init__(self, store: Store, verdict: Verdict, stream: Stream, resolution: Resolution | None = None) -> None:
        self.stream, self._fine = stream, resolution or Resolution()
        self._extract = Extract(store, verdict.run["run_id"], stream["stream"])
        self._findings = findings_of(verdict, stream["stream"])
        self._onsets = [finding["step"] for finding in run.onsets_of(self._findings)]
        self._checkpoints = [row for row in verdict.checkpoints if row["stream"] in (stream["stream"], None)]

    @property
    def layers(self) -> list[str]:
        return self._extract.layers

    @property
    def first_statistic(self) -> str:
        rule = next((finding["rule"] for finding in self._findings if finding["severity"] != INFO), "")
        return _SHOWS.get(rule, "grad_norm")

    @property
    def first_layer(self) -> str:
        named = [finding["layer"] for finding in self._findings if finding["layer"] in self.layers]
        weighted = [layer for layer in self.layers if layer in self._extract.main_parameters]
        return str([*named, *weighted, *self.layers, INPUT][0])

    def some_layers(self, count: int) -> list[str]:
        """Those that findings name, and an even spread of the others."""
        layers = self.layers
        spread = [layers[at] for at in np.linspace(0, len(layers) - 1, min(count, len(layers))).round().astype(int)]
        chosen = {self.first_layer, *(finding["layer"] for finding in self._findings[:count]), *spread}
        return [layer for layer in layers if layer in chosen]

    def figure(self, name: str, choice: str | None, quick: bool = False) -> Figure:
        """If it must be `quick`, a large heat map comes as a draft from a few steps, and says so."""
        if name == "timeline":
            return self._timeline()
        if name == "heatmap":
            statistic, steps = _among(choice, STATISTICS, self.first_statistic), None
            if quick and self._extract.rows > _DRAFT_FROM:
                steps = self._extract.telling_steps(_DRAFT_STEPS, self._onsets)
            figure = dict(self._heat_maps([statistic], steps))[statistic]
            figure["layout"]["meta"]["draft"] = steps is not None
            return figure
        if name == "flow":
            return dict(self._flows([_among(choice, FLOWS, "grad_norm")])).popitem()[1]
        if name == "histograms":
            layer = _among(choice, dict.fromkeys(self.layers), self.first_layer)
            return dict(self._histograms([layer])).popitem()[1]
        raise OptionError("There is no such chart. A run has timeline, heatmap, flow and histograms.")

    def every_figure(self, layers: list[str]) -> dict[str, dict[str, Figure]]:
        """By chart and choice, with histograms for these layers."""
        return {
            "timeline": {"": self._timeline()},
            "heatmap": dict(self._heat_maps(list(STATISTICS))),
            "flow": dict(self._flows(list(FLOWS))),
            "histograms": dict(self._histograms(layers)),
        }

    def _timeline(self) -> Figure:
        return run.timeline(self._extract.curves, self._findings, self._checkpoints, self._fine.stretches)

    def _heat_maps(self, names: list[str], steps: list[int] | None = None) -> Iterator[tuple[str, Figure]]:
        for name, grid in self._extract.grids(names, steps).items():
            detail, fine = self._extract.detail_steps, self._fine
            yield name, run.heat_map(grid, STATISTICS[name], self._findings, detail, fine.rows, fine.columns)

    def _flows(self, names: list[str]) -> Iterator[tuple[str, Figure]]:
        steps = run.flow_steps(self._extract.detail_steps, self._findings)
        for name, grid in self._extract.grids(names, steps).items():
            yield name, run.flow(grid, self._findings, self._fine.rows)

    def _histograms(self, layers: list[str]) -> Iterator[tuple[str, Figure]]:
        for layer, tensors in self._extract.histograms(layers, self._fine.histogram_steps, self._onsets).items():
            yield layer, run.histograms(tensors, self._findings)


def _among(choice: str | None, choices: Mapping[str, object], default: str) -> str:
    if choice is not None and choice not in choices:
        raise OptionError("This chart has no such choice. Pick one from its list.")
    return default if choice is None else choice
