"""Signs that several rules look for: is it learning, how far do the weights move, have they been trained before.

What was not recorded is NaN, and no comparison holds for it. So `not x > y` also holds for an unknown `x`, where
`x <= y` does not. The rules rely on that.
"""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from ..records import INPUT, Nonlinearity
from .training import Training

T = TypeVar("T")
PATIENCE = 50  # steps before slow learning counts as harm
DYING, SATURATING = (Nonlinearity.RELU, Nonlinearity.LEAKY), (Nonlinearity.TANH, Nonlinearity.SIGMOID)

_FAINT = 0.03  # of an output's size: with less variation over the samples, it ignores the input
_JUMP = 3  # times the highest rate so far
_WARM_UP = 10  # steps in which a rising rate may multiply that quickly
_LONG_TAIL = 1.5  # standard deviations beyond the largest that a normal draw of that size should have
_MOST_MATRICES = 0.6


def once(sign: Callable[[Training], T]) -> Callable[[Training], T]:
    """Work the sign out once for each training."""
    known: WeakKeyDictionary[Training, T] = WeakKeyDictionary()

    @wraps(sign)
    def remembered(t: Training) -> T:
        if t not in known:
            known[t] = sign(t)
        return known[t]

    return remembered


def median(grid: Any, axis: int = 0) -> pd.Series:
    """As `grid.median(axis)`, which is slow on a grid with gaps."""
    values = np.sort(grid.to_numpy(float) if axis == 0 else grid.to_numpy(float).T, axis=0)
    index = grid.columns if axis == 0 else grid.index
    if not values.size:
        return pd.Series(np.nan, index=index, dtype=float)
    count, columns = (~np.isnan(values)).sum(axis=0), np.arange(values.shape[1])
    return pd.Series((values[(count - 1) // 2, columns] + values[count // 2, columns]) / 2, index=index)


def recent(grid: Any, t: Training, share: float = 0.25) -> Any:
    """The rows of the last part of the run, and at least three."""
    return grid.iloc[min(int(np.searchsorted(grid.index, t.last_step - share * t.length)), max(len(grid) - 3, 0)) :]


def level_now(shares: pd.DataFrame, t: Training) -> pd.Series:
    """By layer: the typical share of its units that are dead, or saturated, near the end."""
    return median(recent(shares, t, 0.15))


def since(holds: pd.Series) -> int:
    """The step from which a condition holds to the end. It must hold at the end."""
    failed = np.flatnonzero(~holds.to_numpy(bool))
    return int(holds.index[min(failed[-1] + 1, len(holds) - 1) if len(failed) else 0])


def smooth(series: pd.Series, width: int) -> pd.Series:
    return series.rolling(max(width, 1), min_periods=1, center=True).median()


@once
def gain(t: Training) -> float:
    """Share of the first loss that is gone. NaN for a loss that can be negative, such as a policy's."""
    if len(t.loss) < 2 or t.start_loss <= 0 or t.loss.min() < 0:
        return math.nan
    return 1 - t.final_loss / t.start_loss


def learnt(t: Training, share: float) -> bool:
    """Whether more than this share of the first loss is known to be gone."""
    return gain(t) > share


def loss_before(t: Training, step: int, steps: int = 20) -> float:
    return float(t.loss.loc[: step - 1].tail(steps).median())


def gradient_stopped(t: Training, steps: int = 3) -> bool:
    """Whether the whole gradient was exactly zero on the last steps. One that was NaN or not seen is not zero."""
    norms = t.finite("grad_norm").tail(steps)
    return len(norms) > 0 and bool(norms.eq(0).all())


def steps_to_wake(t: Training) -> int:
    """Detail steps in which what starts at zero on purpose should have begun to move."""
    return 3 if t.finished else 8


def chance(t: Training) -> float:
    """The cross-entropy of a guess among the model's outputs."""
    return math.log(max(t.first_pass.at[t.output, "units"], 2)) if t.output else math.nan


def at_chance(t: Training, loss: float) -> bool:
    # With one or two outputs it may well be a regression, whose loss is near that only by accident.
    return abs(loss / chance(t) - 1) < (0.12 if chance(t) > 1 else 0.04)


@once
def deaf(t: Training) -> bool:
    """Whether the output hardly depends on the input. The loss may still have fallen, by learning the mean."""
    if t.output is None or not t.lasted(PATIENCE) or t.first_pass.at[t.output, "samples"] < 4:
        return False
    spread, mean, std = (recent(t.activation(name)[t.output].dropna(), t) for name in ("unit_range", "mean", "std"))
    if INPUT in t.first_pass.index and not t.activation("unit_range")[INPUT].max() > 0:
        return False
    error = math.sqrt(t.final_loss) if t.final_loss > 0 else 0.0
    squeezed = t.first_pass.at[t.output, "curve"] in (Nonlinearity.SOFTMAX, Nonlinearity.SIGMOID)
    size = np.hypot(mean, std).median()
    scale = size if squeezed else min(error, 10 * size) or size
    return bool(spread.median() <= _FAINT * scale and not learnt(t, 0.98))


def struggling(t: Training, *, below: float = 0.3) -> bool:
    """Whether it has had time to learn, and has not lost this share of its loss or has learnt only a constant."""
    if not t.lasted(PATIENCE):
        return False
    back_to_guessing = at_chance(t, t.final_loss) and t.start_loss > t.final_loss and _plateau(t)
    return gain(t) < below or deaf(t) or back_to_guessing


def _plateau(t: Training) -> bool:
    """Whether the loss has fallen by less than 5% since the run's third quarter."""
    half = t.loss[t.loss.index > t.first_step + t.length / 2]
    return len(half) > 4 and half.iloc[: len(half) // 2].median() < 1.05 * t.final_loss


def main_weights(t: Training) -> pd.Index:
    """The matrices, or in a model that has none, all that is trained."""
    return t.matrices if len(t.matrices) else t.trained


@once
def updates(t: Training) -> pd.Series:
    """By detail step: the typical size of an update against the weights, over the matrices that got a gradient."""
    names = main_weights(t)
    ratios = t.parameter("update_ratio")[names].where(t.parameter("grad_norm")[names] > 0)
    return median(ratios, axis=1).dropna()


def raised_at(t: Training) -> int | None:
    """The step at which the rate jumped far above all that it had been."""
    rate = t.finite("lr")
    jumps = rate.index[(rate > _JUMP * rate.cummax().shift()) & (rate.index > t.first_step + _WARM_UP)]
    return int(jumps[0]) if len(jumps) else None


@once
def fresh(t: Training) -> pd.Series:
    """By matrix: whether its first weights look drawn at random. Training leaves tails that no initialiser has."""
    rows = t.initial[t.initial["matrix"]]
    reach = (rows["weight_max"] - rows["weight_mean"].abs()) / rows["weight_std"]
    return ~(reach > np.sqrt(2 * np.log(rows["size"].astype(float))) + _LONG_TAIL)


@once
def untouched(t: Training) -> pd.Series:
    """By matrix: whether it surely was never trained. It has an initialiser's hard bounds, or a bias of zeros."""
    rows = t.initial
    reach = rows["weight_max"] / rows["weight_std"]
    bounded = reach < np.where(rows["size"] > 200, 2.0, 1.9)  # a uniform draw reaches 1.73
    bounded |= reach.between(2.1, 2.35) & (rows["size"] > 1000)  # a normal one that is cut at 2 sigma reaches 2.27
    bounded |= rows["weight_max"] * np.sqrt(rows["fan_in"].astype(float)) <= 1.0001  # PyTorch's default
    blank = rows["layer"].isin(rows["layer"][~rows["matrix"] & (rows["weight_norm"] == 0)])
    return ((bounded | blank) & fresh(t).reindex(rows.index, fill_value=False))[rows["matrix"]]


def from_scratch(t: Training) -> bool:
    """Whether it began from random weights. Fine-tuning is expected to move less, and to gain less."""
    if t.resumed:
        return False
    guessing = at_chance(t, t.start_loss) and fresh(t).mean() > _MOST_MATRICES
    return bool(guessing or untouched(t).mean() > _MOST_MATRICES)


def flat_at_first(t: Training) -> pd.Series:
    """By tanh or sigmoid layer: the share of its first outputs that are saturated."""
    return t.first_pass["saturated_fraction"][t.first_pass["curve"].isin(SATURATING)].dropna()


def curved(t: Training, *curves: Nonlinearity) -> pd.Index:
    """The layers that end in one of these curves, and that the gradient is not known to pass by."""
    names = t.activation("std").columns
    names = names[t.layers.loc[names, "curve"].isin(curves).to_numpy()]
    return names[t.activation("grad_state")[names].fillna("none").ne("none").any().to_numpy()]
