"""Whether a fit is worse than its baselines, by more than another seed would be."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from ..criterion import Criterion
from .description import is_validation_loss
from .fits import Fit
from .scores import Score
from .wording import num

FEWEST_STEPS = 10
TRAINING_LOSS = "training loss"
_ENOUGH_BASELINES = 3  # fewer say little of the spread between seeds, so their margins are the wider of each pair
_OF_PROGRESS = (0.04, 0.07)  # shares of the baselines' progress
_LEAST_OF_PROGRESS = 0.025  # likewise, for a loss that has come close to zero
_BEHIND = (0.1, 0.2)  # shares of the run by which another seed may lag
_OF_VALUE = {1: 0.3, -1: 0.05}  # of an error, and of a score, that was logged once, so that no progress is known
_SPREADS, _STANDARD_ERRORS = 2, 2.5
_MOST_SPREAD = 0.25  # of the progress: baselines that differ by more are not mere seeds
_SHORTER = 0.9  # share of a baseline's steps and samples
_OTHER_LOSS = 3  # a ratio of first losses that no other seed gives
_EARLY, _BEFORE_THAT = 0.05, 2  # a share of the run, and how many times the progress after it counts in all
_RUINED = 0.1  # share of the baselines' progress


@dataclass
class Outcome:
    """Its numbers are signed so that less is better."""

    measure: str
    sign: int
    ours: float
    theirs: list[float]
    margin: float
    progress: float | None  # of the baselines
    at_equal_steps: bool = False

    @property
    def worse(self) -> bool:
        return not self.ours <= max(self.theirs) + self.margin

    @property
    def better(self) -> bool:
        return self.ours < min(self.theirs) - self.margin / 2

    @property
    def gap(self) -> float:
        return self.ours - sum(self.theirs) / len(self.theirs)

    @property
    def ruined(self) -> bool:
        """Next to nothing of what the baselines learnt is there."""
        return not self.gap < ((1 - _RUINED) * self.progress if self.progress else math.inf)

    def __str__(self) -> str:
        low, high = (num(value) for value in sorted((self.sign * min(self.theirs), self.sign * max(self.theirs))))
        when, theirs = " at equal steps" * self.at_equal_steps, low if low == high else f"{low} to {high}"
        return f"{self.measure}{when} is {num(self.sign * self.ours)}, against {theirs}"


def measure_of(fits: Sequence[Fit], criterion: Criterion) -> str | None:
    """The user's metric, else a validation loss that all have, else the training loss. None if they share none."""
    if criterion.metric:
        return criterion.metric if all(criterion.metric in fit.metrics for fit in fits) else None
    shared = (key for key in sorted(fits[0].metrics) if all(key in fit.metrics for fit in fits))
    default = TRAINING_LOSS if all(fit.loss for fit in fits) else None
    return next(filter(is_validation_loss, shared), default)


def score_of(fit: Fit, key: str) -> Score | None:
    return fit.loss if key == TRAINING_LOSS else fit.metrics.get(key)


def name_of(key: str) -> str:
    return key if key == TRAINING_LOSS else f"validation loss ({key})" if is_validation_loss(key) else f"metric {key}"


def of(ours: Fit, baselines: Sequence[Fit], criterion: Criterion, until: int | None = None) -> Outcome | None:
    """At their ends. If ours ended sooner and was still improving, or `until` a step, it is at equal steps."""
    if (key := measure_of([ours, *baselines], criterion)) is None:
        return None
    sign, own = criterion.sign, score_of(ours, key)
    assert own
    value = own.final if until is None else own.at(until)
    broke = until is None and ours.loss is not None and math.isnan(ours.loss.final)
    complete = until is None and (broke or (key != TRAINING_LOSS and own.levelled_off(sign)))
    places = []
    for fit in baselines:
        score, step = score_of(fit, key), (until or ours.steps) * _more_samples(ours, fit)
        assert score
        step = fit.steps if complete or (until is None and step >= _SHORTER * fit.steps) else step
        if math.isfinite(score.at(step)) and step >= FEWEST_STEPS:
            places.append((score, step, step < fit.steps))
    if not places:
        return None
    theirs = [sign * score.at(step) for score, step, _ in places]
    starts = [sign * score.start for score, _, _ in places if score.start is not None]
    progress = max(_mean(starts) - _mean(theirs), 0.0) if starts else None
    if progress and (key == TRAINING_LOSS or is_validation_loss(key)):
        progress = _past_the_first_drop(progress, _mean(theirs), baselines)
    margin = _margin(sign, theirs, progress, [place[:2] for place in places], key == TRAINING_LOSS or sign > 0)
    measure = name_of(key)
    if key == TRAINING_LOSS and starts and _is_another_loss(ours, baselines[-1], own.start, starts):
        assert own.start
        value, margin, measure = value * _mean(starts) / own.start, 2 * margin, f"{key}, scaled to the same start,"
    margin = margin if criterion.tolerance is None else criterion.tolerance
    value = math.nan if broke else sign * value
    return Outcome(measure, sign, value, theirs, margin, progress, any(place[2] for place in places))


def _more_samples(ours: Fit, theirs: Fit) -> float:
    """With larger batches a run makes fewer steps in the same epochs, and is no shorter for that."""
    return max(ours.batch_size / theirs.batch_size, 1.0) if ours.batch_size and theirs.batch_size else 1.0


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def _past_the_first_drop(progress: float, level: float, baselines: Sequence[Fit]) -> float:
    """Large weights, or targets far from zero, give a first loss that any run soon loses. That is no yardstick."""
    early = [fit.loss.at(fit.first_step + _EARLY * (fit.steps - fit.first_step)) for fit in baselines if fit.loss]
    early = list(filter(math.isfinite, early))
    return min(progress, max(_BEFORE_THAT * (_mean(early) - level), abs(level))) if early else progress


def _margin(
    sign: int, theirs: list[float], progress: float | None, places: Sequence[tuple[Score, float]], has_floor: bool
) -> float:
    """How far beyond the worst baseline another seed may end."""
    few, level = len(theirs) < _ENOUGH_BASELINES, _mean(theirs)
    spread = math.sqrt(sum((value - level) ** 2 for value in theirs) / max(len(theirs) - 1, 1))
    if not progress:
        return max(_SPREADS * spread, _OF_VALUE[sign] * abs(level) / (1 if few else 2))
    share = _OF_PROGRESS[few] * progress
    if has_floor and level >= 0:  # close to zero, a loss may double within a small share of the progress
        share = min(share, max(level, _LEAST_OF_PROGRESS * progress))
    # While the metric still improves quickly, another seed is simply some steps ahead or behind.
    lag = _mean([sign * (score.at((1 - _BEHIND[few]) * step) - score.at(step)) for score, step in places])
    noise = _STANDARD_ERRORS * statistics.median_low(score.noise for score, _ in places)
    return max(share, lag, noise, min(_SPREADS * spread, _MOST_SPREAD * progress))


def _is_another_loss(ours: Fit, theirs: Fit, start: float | None, starts: list[float]) -> bool:
    """The same initial weights give quite another first loss: it is another function, or of other data."""
    if ours.first_step or ours.source or min(starts) <= 0 or start is None or not 0 < start < math.inf:
        return False
    same_init = ours.recipes[0].same_init(theirs.recipes[0])
    return same_init and not min(starts) / _OTHER_LOSS < start < _OTHER_LOSS * max(starts)
