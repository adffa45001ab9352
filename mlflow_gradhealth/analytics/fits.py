"""Divides a run into fits: one model's training, or that of several models that train together.

Folds that train one after another in a run are a fit each, and each is compared by itself.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ..records import Row
from . import features, scores
from .architecture import Architecture, architecture_of
from .fetching import Point
from .history import History
from .recipe import BATCH, Recipe, recipe_of, short
from .scores import Score

_MOST_RECIPES = 4  # of one fit; an ensemble's others are much the same
_BACK_AT_THE_START = 0.9  # of the first loss
_CLOCK_POINTS = 33
_FLOW_STEPS, _FLOW_LAYERS = 16, 10  # the first detail steps, and how many weight matrices stand for all


class Fit(NamedTuple):
    streams: list[str]  # the one that gives its steps and its loss comes first
    architecture: Architecture
    recipes: list[Recipe]
    first_step: int
    steps: int  # updates that its final weights have had
    source: str | None  # the stream whose checkpoint it started from
    flow: list[float]  # by layer: the logarithm of the early gradient over that of the last layer
    loss: Score | None
    metrics: dict[str, Score]

    @classmethod
    def parse(cls, fields: Sequence[Any]) -> "Fit":
        """From JSON, in which it is nested lists."""
        streams, (shapes, *ends), recipes, first_step, steps, source, flow, loss, metrics = fields
        architecture = Architecture(tuple(map(tuple, shapes)), *ends)
        recipes, metrics = [Recipe(*one) for one in recipes], {key: Score(*one) for key, one in metrics.items()}
        return cls(streams, architecture, recipes, first_step, steps, source, flow, loss and Score(*loss), metrics)

    @property
    def batch_size(self) -> float | None:
        return self.recipes[0].settings.get(BATCH)

    def same_recipe(self, other: "Fit") -> bool:
        same_models = self.architecture.shapes == other.architecture.shapes and len(self.recipes) == len(other.recipes)
        return same_models and all(map(Recipe.same_as, self.recipes, other.recipes))


class Clock(NamedTuple):
    """Places the points of a metric among a fit's steps. What a script calls a step may be an epoch, or always 0."""

    began: float
    times: list[float]
    steps: list[int]
    abandoned: list[tuple[float, float]]  # stretches of time whose steps did not lead to the final weights


def grouped(histories: Sequence[History]) -> list[list[History]]:
    """The histories of each fit, in order of time."""
    groups: list[list[History]] = []
    until = -math.inf
    for history in sorted(histories, key=lambda history: history.attempts[-1]["time"]):
        if not groups or not (history.attempts[-1]["time"] < until or _goes_on(history, groups[-1])):
            groups.append([])
        groups[-1].append(history)
        until = max(until, history.stream["last_time"])
    return groups


def _goes_on(history: History, group: Sequence[History]) -> bool:
    """A new optimizer on the same model is its next stage, unless the loss is back where it began."""
    name = history.stream["attempt"], history.stream["model"]
    before = next((one for one in group if (one.stream["attempt"], one.stream["model"]) == name), None)
    if before is None:
        return False
    return not (
        features.learnt(before, features.PARTLY_LEARNT) and history.start_loss > _BACK_AT_THE_START * before.start_loss
    )


def fit_of(group: Sequence[History], saves: Sequence[Row]) -> tuple[Fit, Clock]:
    last = max(group, key=lambda history: history.stream["last_time"])
    since = min(last.attempts[-1]["time"], last.stream["last_time"])  # a clock may be set back
    at_the_end = [history for history in group if history.stream["last_time"] >= since]
    main = max(at_the_end, key=lambda history: history.length)
    loaded = group[0].stream["resumed_from"]
    source = next((row["stream"] for row in saves if loaded and row["fingerprint"] == loaded and row["stream"]), None)
    fit = Fit(
        streams=[history.stream["stream"] for history in sorted(group, key=lambda history: history is not main)],
        architecture=architecture_of(group),
        recipes=[recipe_of(history) for history in group[:_MOST_RECIPES]],
        first_step=main.first_step,
        steps=main.last_step + 1,
        source=source,
        flow=_flow(main),
        loss=scores.of_loss(main),
        metrics={},
    )
    steps = np.unique(np.linspace(main.first_step, main.last_step, _CLOCK_POINTS).astype(int)).tolist()
    abandoned = [(_abandoned_from(main, earlier, later), later["time"]) for earlier, later in pairwise(main.attempts)]
    began = min(history.attempts[0]["time"] for history in group)
    return fit, Clock(began, [main.time_of(step) for step in steps], [step + 1 for step in steps], abandoned)


def _abandoned_from(history: History, earlier: Any, later: Any) -> float:
    went_further = earlier["first_step"] + earlier["steps"] > later["first_step"]
    return history.time_of(later["first_step"] - 1) if went_further else later["time"]


def _flow(h: History) -> list[float]:
    norms = features.median(h.parameter("grad_norm")[h.matrices].iloc[:_FLOW_STEPS]).fillna(0).to_numpy()
    if len(norms) < 2 or not 0 < norms[-1] < math.inf:
        return []
    places = np.unique(np.linspace(0, len(norms) - 2, _FLOW_LAYERS).astype(int))
    return short(np.log(np.clip(norms[places] / norms[-1], 1e-9, 1e9)), 2)


def scored(fits: Sequence[Fit], clocks: Sequence[Clock], key: str, points: Sequence[Point], is_loss: bool) -> list[Fit]:
    """The fits, each with the score of those points of a metric that were logged in its time."""
    result, left = [], sorted(points, key=lambda point: point[:2])
    for at, (fit, clock) in enumerate(zip(fits, clocks, strict=True)):
        end = _end_of(left, clock, clocks[at + 1]) if at + 1 < len(clocks) else len(left)
        own, left = left[:end], left[end:]
        own = [point for point in own if not any(since < point[0] < until for since, until in clock.abandoned)]
        if own:
            steps = np.interp([point[0] for point in own], clock.times, clock.steps).round().astype(int).tolist()
            score = scores.of_metric(steps, [point[2] for point in own], fit.loss, is_loss)
            fit = fit._replace(metrics=fit.metrics | {key: score})
        result.append(fit)
    return result


def _end_of(points: Sequence[Point], clock: Clock, following: Clock) -> int:
    """The next fit may be evaluated before its first step. Then the script's count of steps goes back."""
    for at, (time, step, _) in enumerate(points):
        if time >= following.began or (at and time > clock.times[-1] and step < points[at - 1][1]):
            return at
    return len(points)
