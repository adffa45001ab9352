"""The rule for steps that are too large, judged by the real updates and the loss and never by the rate's number."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .. import signs, wording
from ..findings import CRITICAL, TOGETHER, WARNING, Finding
from ..training import Training
from ..wording import num
from .registry import rule

# How large an update must be against the weights to take the blame, where 0.001 to 0.01 is usual. Each harm has its
# own bound: the more other causes it has, the higher that is.
_AFTER_A_RAISE, _DIVERGING, _WRECKING, _FALLING_BACK, _OVERWRITING = 0.05, 0.1, 0.25, 0.3, 1
_STEADILY, _ONCE = 0.04, 0.4  # in the typical matrix of a run that merely does not learn
_NEAR_ZERO = 0.1  # of the initial scale that a matrix's fan-in calls for
_DIVERGED = 30  # times the first loss
_START = 10  # steps within which an onset counts as the first step


@rule("lr-too-high", rank=120, explains="zero-gradient vanishing-gradient lr-too-low gradient-bottleneck")
def lr_too_high(t: Training) -> Iterator[Finding]:
    """The updates are large against the weights, and the loss diverges, falls back or never gets down.

    A NaN, dead units or saturated units that follow are told after it.
    """
    if (largest := _largest_updates(t)).empty:
        return
    raised, (wrecked_at, wreckage) = signs.raised_at(t), _wrecked(t)
    if (onset := _harmed_at(t, largest, raised, wrecked_at)) is None:
        return
    if raised is not None and raised <= onset + TOGETHER:
        onset = raised
    if onset <= t.first_step + _START:
        onset = t.first_step
    rates = t.finite("lr")
    if onset == raised:
        cause = f"The learning rate rose from {num(rates.loc[: onset - 1].iloc[-1])} to {num(rates[onset])}, and a"
        advice = f"restore the earlier rate{wording.RESUME}"
    else:
        cause = f"At a learning rate of {num(rates.loc[onset : onset + TOGETHER].max())}, a" if len(rates) else "A"
        advice = "lower the learning rate tenfold, or warm it up. Updates of 0.1% to 1% are usual."
    layer, size = _most_moved(t, largest, onset)
    before = t.start_loss if onset == t.first_step else signs.loss_before(t, onset)
    effect = f" The loss went from {num(before)} to {num(_last_loss(t))}." if len(t.loss) > 1 else ""
    amount = f"{wording.share(size)} of" if size < 2 else wording.times(size)
    yield Finding(
        CRITICAL if t.broke or _diverged(t) or _flattened(t) or signs.deaf(t) else WARNING,
        layer,
        onset,
        f"{cause} step changes the weights of {layer} by {amount} their size.{effect}{wreckage}",
        advice,
        t.layers_of(t.trained),
    )


def _harmed_at(t: Training, largest: pd.Series, raised: int | None, wrecked_at: int | None) -> int | None:
    """The onset of the first kind of harm that the updates are large enough to explain."""
    typical, loss, scale = signs.updates(t), t.loss, abs(t.start_loss)
    level = signs.smooth(loss, int(np.clip(len(loss) // 20, 1, 25)))
    best = level.cummin().clip(upper=t.start_loss)
    if _diverged(t) and largest.max() > _DIVERGING:
        return signs.since(loss > 2 * best.clip(lower=0.1 * scale)) - 1
    if t.broke and typical.max() > _OVERWRITING and np.isfinite(typical).all():
        return int(typical.index[typical > _OVERWRITING][0])
    if _fell_back(t, best.min()) and (raised is not None or largest.loc[level.idxmin() :].max() > _FALLING_BACK):
        return signs.since(level > 2 * best) - 1
    if raised is not None and _never_recovered(t, raised) and largest.loc[raised:].max() > _AFTER_A_RAISE:
        return raised
    wrecked = wrecked_at is not None and largest.loc[:wrecked_at].max() > _WRECKING
    if wrecked and (_flattened(t) or signs.struggling(t, below=0.8)):
        return int(largest.index[largest > _WRECKING][0])
    upset_at_once = loss.iloc[:30].max() > 3 * scale > 0 and largest.iloc[:_START].max() > _OVERWRITING
    if upset_at_once and signs.struggling(t, below=0.7):
        return t.first_step
    if signs.struggling(t) and (typical.max() > _ONCE or typical.median() > _STEADILY) and len(t.matrices):
        return int(typical.index[typical > _STEADILY][0])
    return None


def _largest_updates(t: Training) -> pd.Series:
    """By detail step. A matrix that starts near zero is left out, since any step is large against it."""
    names = signs.main_weights(t)
    rows = t.initial.loc[names]
    sized = ~(rows["weight_std"] * np.sqrt(rows["fan_in"].astype(float)) < _NEAR_ZERO) & (rows["weight_norm"] > 0)
    ratios = t.parameter("update_ratio")[names[sized.to_numpy()] if sized.any() else names]
    return ratios.max(axis=1).dropna()


def _most_moved(t: Training, largest: pd.Series, onset: int) -> tuple[str, float]:
    """The layer with the largest update on the first detail steps from the onset, and that update's size."""
    steps = largest.loc[onset:].index[:4] if onset <= largest.index[-1] else largest.index[-1:]
    size = largest.loc[steps].max()
    return t.layer_of((t.parameter("update_ratio").reindex(steps) == size).any().idxmax()), size


def _last_loss(t: Training) -> float:
    return t.loss.iloc[-1] if t.broke and len(t.loss) else t.final_loss


def _diverged(t: Training) -> bool:
    return _last_loss(t) > _DIVERGED * abs(t.start_loss) > 0 and t.loss.min() >= 0 and (t.broke or t.length >= _START)


def _fell_back(t: Training, best: float) -> bool:
    """Whether the loss has left its best level far behind, and by enough to matter against the first loss."""
    return t.lasted(20) and best > 0 and t.final_loss > max(2.5 * best, 0.3 * abs(t.start_loss))


def _never_recovered(t: Training, step: int) -> bool:
    before = signs.loss_before(t, step)
    waited = t.last_step - step >= (20 if t.finished else 100)
    return waited and before > 0 and t.final_loss > max(1.4 * before, before + 0.1 * t.start_loss)


def _flattened(t: Training) -> bool:
    """Whether the gradient has gone before the model has learnt."""
    return signs.gradient_stopped(t) and t.length > 1 and not signs.learnt(t, 0.5)


def _wrecked(t: Training) -> tuple[int | None, str]:
    """Units that worked at first and are mostly dead or saturated now: since when, and a sentence."""
    for column, curves, state in (
        ("saturated_fraction", signs.SATURATING, "saturated"),
        ("dead_fraction", signs.DYING, "dead"),
    ):
        shares = t.activation(column)[signs.curved(t, *curves)]
        level = signs.level_now(shares, t)
        level = level[(level > 0.75) & (level > shares.min() + 0.3)]
        # Targets beyond an output's range pin it at any rate.
        level = level if signs.updates(t).max() > 0.5 else level[level.index != t.output]
        if len(level):
            layer = level.idxmax()
            step = int(shares.index[shares[layer] > (level[layer] + shares[layer].min()) / 2][0])
            return step, f" Since then {wording.share(level[layer])} of the units in {layer} are {state}."
    return None, ""
