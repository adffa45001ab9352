"""How far a training got by one measure, in few enough numbers to fit into a tag."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from . import features
from .history import History
from .recipe import short

_POINTS = (0.02, 0.05, 0.1, 0.2, 0.3, 0.45, 0.6, 0.7, 0.8, 0.9, 1.0)  # shares of the run
_WINDOW, _FEWEST_BATCHES = 0.15, 10  # the share of the steps so far, and the least number, that a loss is averaged over
_NOISY_FROM, _METRIC_WINDOW = 30, 0.1  # a metric with this many points is averaged likewise
_DIGITS = 5
_FEWEST_POINTS = 6  # that show a metric's noise
_NORMAL_QUARTILE = 0.32  # of the magnitude of a standard normal number
_SAME_KIND = (0.3, 2.0)  # bounds on a validation loss, against the training loss at that time and at the start
_MOST_BEFORE = 0.9  # share of a metric's progress that may be taken to lie before its first point
_STILL_IMPROVING = 0.75  # share of the run, after which its best point lies


class Score(NamedTuple):
    steps: list[int]  # updates so far
    values: list[float]
    start: float | None  # before any training, if that can be told
    noise: float  # standard error of the last value

    @property
    def final(self) -> float:
        return self.values[-1]

    def at(self, step: float) -> float:
        steps, values = self.steps, self.values
        if (at := bisect_right(steps, step)) == len(steps):
            return values[-1]
        first = values[0] if self.start is None else self.start
        before, earlier = (steps[at - 1], values[at - 1]) if at else (0, first)
        return earlier + (values[at] - earlier) * (step - before) / (steps[at] - before)

    def levelled_off(self, sign: int) -> bool:
        """Whether it had stopped improving, as where training is stopped early. `sign` is -1 if more is better."""
        best = min(range(len(self.values)), key=lambda at: sign * self.values[at])
        return 0 < best < len(self.values) - 2 and self.steps[best] <= _STILL_IMPROVING * self.steps[-1]


def of_loss(h: History) -> Score | None:
    """The training loss, where that measures progress."""
    if not features.loss_is_progress(h) or (h.loss.empty and not h.broke):
        return None
    if h.loss.empty:
        return Score([h.last_step + 1], [math.nan], None, 0.0)
    steps, losses = h.loss.index.to_numpy(), h.loss.to_numpy()
    ends = sorted({max(round(share * len(losses)), 1) for share in _POINTS})
    windows = [losses[max(end - max(round(_WINDOW * end), _FEWEST_BATCHES), end // 2) : end] for end in ends]
    # The mean, without the weight of a few hard batches.
    values = [np.minimum(window, np.quantile(window, 0.9)).mean() for window in windows]
    noise = float(np.diff(windows[-1]).std() / math.sqrt(len(windows[-1]))) if len(windows[-1]) > 2 else 0.0
    if losses.min() < 0 and not h.broke and values[-1] > min(h.start_loss, values[len(values) // 2]) - 3 * noise:
        return None  # around zero, and going nowhere: such is a policy's loss
    if h.broke:
        values[-1] = math.nan
    start, noise = short([h.start_loss, noise], _DIGITS)
    return Score([int(steps[end - 1]) + 1 for end in ends], short(values, _DIGITS), start, noise)


def of_metric(steps: Sequence[int], logged: Sequence[float], loss: Score | None, is_loss: bool) -> Score:
    """`is_loss` says that the metric is a validation loss, so that it began where the training loss did."""
    values, count = np.array(logged, float), len(logged)
    width = math.ceil(_METRIC_WINDOW * count) if count >= _NOISY_FROM else 1
    ends = sorted({1, *(max(round(share * count), 1) for share in _POINTS)})
    by_step = {steps[end - 1]: values[max(end - width, end // 2) : end].mean() for end in ends}
    noise = 0.0
    if count >= _FEWEST_POINTS and np.isfinite(late := values[-max(count // 2, _FEWEST_POINTS) :]).all():
        # Second differences are blind to the trend, and their lower quartile to the odd spike.
        quartile = np.quantile(np.abs(np.diff(late, 2)), 0.25)
        noise = float(quartile / (_NORMAL_QUARTILE * math.sqrt(6 * width)))
    score = Score(list(by_step), short(list(by_step.values()), _DIGITS), None, short([noise])[0])
    start = _start(float(values[0]), steps[0], score.final, count, loss, is_loss)
    return score._replace(start=None if start is None else short([start], _DIGITS)[0])


def _start(first: float, step: int, final: float, count: int, loss: Score | None, is_loss: bool) -> float | None:
    """A metric's first point mostly comes after an epoch, so the training loss has to tell what came before."""
    if loss is None or loss.start is None or not loss.start > loss.final:
        return first if count > 1 else None
    if is_loss and _SAME_KIND[0] * loss.at(step) <= first <= _SAME_KIND[1] * loss.start:
        return max(loss.start, first)
    if count == 1:
        return None
    before = min(max((loss.start - loss.at(step)) / (loss.start - loss.final), 0.0), _MOST_BEFORE)
    start = final - (final - first) / (1 - before)
    return max(start, 0.0) if first >= 0 else start
