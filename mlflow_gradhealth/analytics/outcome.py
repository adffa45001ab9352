"""Whether a run is worse than its baselines, beyond their spread, at equal steps."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..records import Row
from . import signs
from .training import Training
from .wording import num

FEWEST_STEPS = 10
_ENOUGH_BASELINES = 3  # fewer say little of the spread from seed to seed, so they get wider margins
_LEAST_MARGIN = 0.02  # of the first loss


@dataclass
class Outcome:
    measure: str
    ours: float
    theirs: list[float]
    margin: float
    start: float  # the baselines' first loss

    @property
    def worse(self) -> bool:
        return not self.ours <= max(self.theirs) + self.margin

    @property
    def better(self) -> bool:
        return self.ours < min(self.theirs) - self.margin / 2

    @property
    def ruined(self) -> bool:
        """Next to nothing of what the baselines learnt is there."""
        return not self.ours < self.start - 0.2 * (self.start - float(np.mean(self.theirs)))

    def __str__(self) -> str:
        low, high = num(min(self.theirs)), num(max(self.theirs))
        return f"{self.measure} is {num(self.ours)} against {low if low == high else f'{low} to {high}'}"


def by_validation(run: Row, baselines: Sequence[Row]) -> Outcome | None:
    """By a validation loss that all logged, at the last steps that all have."""
    logged = [json.loads(row["curves"] or "{}") for row in (run, *baselines)]
    for key in sorted(set.intersection(*(set(series) for series in logged))):
        curves = pd.DataFrame({i: dict(map(tuple, series[key])) for i, series in enumerate(logged)}, dtype=float)
        shared = set.intersection(*({step for step, _ in series[key]} for series in logged))
        curves = curves.loc[sorted(shared)]
        ends = [series[key][-1][0] for series in logged if series[key]]
        if not shared or max(shared) < 0.7 * min(ends) or not np.isfinite(curves.iloc[-1, 1:]).all():
            continue
        last = curves.tail(max(1, len(curves) // 4)).mean(skipna=False)
        theirs = last.iloc[1:].tolist()
        start = max(float(curves.iloc[0, 1:].mean()), 2 * float(np.mean(theirs)))
        # Its first value is from after some training, so the loss itself has to be the scale.
        margin = _margin(theirs, abs(float(np.mean(theirs))), _LEAST_MARGIN * abs(start))
        return Outcome(f"validation loss ({key})", float(last.iloc[0]), theirs, margin, start)
    return None


def by_training(t: Training, baselines: Sequence[Training], until: int, rescale: bool) -> Outcome | None:
    """With `rescale`, the losses are of different kinds, and are compared as shares of the first."""
    begin = max(other.first_step for other in (t, *baselines))
    since = until - max((until - begin) // 5, min(FEWEST_STEPS, until - begin) - 1)
    windows = [other.loss.loc[since:until] for other in baselines]
    if any(window.empty for window in windows) or (t.loss.empty and not t.broke):
        return None
    theirs, start = [_level(window) for window in windows], float(np.mean([b.start_loss for b in baselines]))
    own = t.loss.loc[since:until]
    broke = t.broke_at is not None and t.broke_at <= until
    ours = math.nan if broke or own.empty else _level(own) * (start / t.start_loss if rescale else 1.0)
    noise = max(float(np.diff(window).std() / math.sqrt(len(window))) if len(window) > 2 else 0.0 for window in windows)
    scale = min(abs(float(np.mean(theirs))), max(start - float(np.mean(theirs)), 0.1 * abs(start)))
    # While the loss still falls quickly, another seed is simply some steps ahead or behind.
    back = round((until - begin) * (0.25 if len(baselines) < _ENOUGH_BASELINES else 0.1))
    earlier = [other.loss.loc[since - back : until - back] for other in baselines]
    lag = float(np.mean([_level(window) - level for window, level in zip(earlier, theirs, strict=True)]))
    margin = max(_margin(theirs, scale, _LEAST_MARGIN * abs(start)), 2.5 * noise, lag) * (2 if rescale else 1)
    measure = "training loss, scaled to the same start," if rescale else "training loss"
    return Outcome(measure, ours, theirs, margin, start)


def _level(window: pd.Series) -> float:
    """The mean, without the weight of a few hard batches."""
    return float(window.clip(upper=window.quantile(0.9)).mean())


def _margin(theirs: list[float], scale: float, floor: float) -> float:
    """How far above the baselines' losses another seed may end."""
    if len(theirs) < _ENOUGH_BASELINES:
        return max(0.35 * scale, 1.5 * floor, float(np.ptp(theirs)))
    return max(0.15 * scale, floor, min(2 * float(np.std(theirs, ddof=1)), scale))


def parted_at(t: Training, baselines: Sequence[Training], until: int, margin: float) -> int:
    """The step from which the run's loss stays above all of the baselines'."""
    width = int(np.clip((until - t.first_step) // 20, 1, 50))
    ours = signs.smooth(t.loss.loc[:until], width)
    curves = [signs.smooth(other.loss, width) for other in baselines if len(other.loss)]
    if ours.empty or not curves:
        return t.first_step
    ceiling = np.max([np.interp(ours.index, curve.index, curve) for curve in curves], axis=0)
    return signs.since(ours > ceiling + margin / 2)
