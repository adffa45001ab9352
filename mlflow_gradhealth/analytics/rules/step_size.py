"""Rules about the size of the steps, judged by the real updates and the loss and never by the rate's number."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...records import Curve
from .. import signs, wording
from ..findings import CRITICAL, WARNING, Finding
from ..training import Training
from ..wording import num
from .registry import rule


def _largest_updates(t: Training) -> pd.Series:
    """By detail step. A matrix that starts near zero is left out, since any step is large against it."""
    names = t.matrices if len(t.matrices) else t.weights.index[t.weights["trained"]]
    rows = t.initial.loc[names]
    sized = ~(rows["weight_std"] * np.sqrt(rows["fan_in"].astype(float)) < 0.1) & (rows["weight_norm"] > 0)
    ratios = t.parameter("update_ratio")[names[sized.to_numpy()] if sized.any() else names]
    return ratios.max(axis=1).dropna()


def _wrecked(t: Training, typical: pd.Series) -> tuple[int, str] | None:
    """Units that worked at first and are dead or saturated now: since when, and in words."""
    for column, curves, state in (
        ("saturated_fraction", (Curve.TANH, Curve.SIGMOID), "saturated"),
        ("dead_fraction", (Curve.RELU, Curve.LEAKY), "dead"),
    ):
        shares = t.activation(column)[signs.curved(t, *curves)]
        level = signs.median(signs.recent(shares, t, 0.15))
        level = level[(level > 0.75) & (level > shares.min() + 0.3)]
        # Targets beyond an output's range pin it at any rate.
        level = level if typical.max() > 0.5 else level[level.index != t.output]
        if len(level):
            layer = level.idxmax()
            step = int(shares.index[shares[layer] > (level[layer] + shares[layer].min()) / 2][0])
            return step, f" Since then {wording.share(level[layer])} of the units in {layer} are {state}."
    return None


def _never_recovered(t: Training, step: int) -> bool:
    before = t.loss.loc[: step - 1].tail(20).median()
    waited = t.last_step - step >= (20 if t.finished else 100)
    return waited and before > 0 and t.final_loss > max(1.4 * before, before + 0.1 * t.start_loss)


@rule("lr-too-high", rank=120, explains="zero-gradient vanishing-gradient lr-too-low gradient-bottleneck")
def lr_too_high(t: Training) -> Iterator[Finding]:
    """The updates are large against the weights, and the loss diverges, falls back or never gets down.

    A NaN, dead units or saturated units that follow are told after it.
    """
    typical, largest, loss = signs.updates(t), _largest_updates(t), t.loss
    if largest.empty:
        return
    raised, wrecked = signs.raised_at(t), _wrecked(t, typical)
    level = signs.smooth(loss, int(np.clip(len(loss) // 20, 1, 25)))
    best = level.cummin().clip(upper=t.start_loss)
    scale = abs(t.start_loss)
    last = loss.iloc[-1] if t.broke_at is not None and len(loss) else t.final_loss
    diverged = last > 30 * scale > 0 and loss.min() >= 0 and (t.broke_at is not None or t.length >= 10)
    fell_back = t.lasted(20) and t.final_loss > max(2.5 * best.min(), 0.3 * scale) and best.min() > 0
    flattened = t.finite("grad_norm").tail(3).eq(0).all() and t.length > 1 and not signs.gain(t) > 0.5
    upset = loss.iloc[:30].max() > 3 * scale > 0  # by the first steps
    if diverged and largest.max() > 0.1:
        onset = signs.since(loss > 2 * best.clip(lower=0.1 * scale)) - 1
    elif t.broke_at is not None and typical.max() > 1 and np.isfinite(typical).all():
        onset = int(typical.index[typical > 1][0])
    elif fell_back and (raised is not None or largest.loc[level.idxmin() :].max() > 0.3):
        onset = signs.since(level > 2 * best) - 1
    elif raised is not None and _never_recovered(t, raised) and largest.loc[raised:].max() > 0.05:
        onset = raised
    elif wrecked and largest.loc[: wrecked[0]].max() > 0.25 and (flattened or signs.struggling(t, 0.8)):
        onset = int(largest.index[largest > 0.25][0])
    elif upset and largest.iloc[:10].max() > 1 and signs.struggling(t, 0.7):
        onset = t.first_step
    elif signs.struggling(t) and (typical.max() > 0.4 or typical.median() > 0.04) and len(t.matrices):
        onset = int(typical.index[typical > 0.04][0])
    else:
        return
    onset = max(t.first_step, raised if raised is not None and raised <= onset + 25 else onset)
    if onset <= t.first_step + 10:
        onset = t.first_step
    rates = t.finite("lr")
    if onset == raised:
        cause = f"The learning rate rose from {num(rates.loc[: onset - 1].iloc[-1])} to {num(rates[onset])}, and a"
    else:
        cause = f"At a learning rate of {num(rates.loc[onset : onset + 25].max())}, a" if len(rates) else "A"
    near = t.parameter("update_ratio").reindex(
        largest.loc[onset:].index[:4] if onset <= largest.index[-1] else largest.index[-1:]
    )
    size = largest.loc[near.index].max()
    layer = t.layer_of((near == size).any().idxmax())
    before = t.start_loss if onset == t.first_step else loss.loc[: onset - 1].tail(20).median()
    effect = f" The loss went from {num(before)} to {num(last)}." if len(loss) > 1 else ""
    amount = f"{wording.share(size)} of" if size < 2 else wording.times(size)
    yield Finding(
        CRITICAL if diverged or flattened or t.broke_at is not None or signs.deaf(t) else WARNING,
        layer,
        onset,
        f"{cause} step changes the weights of {layer} by {amount} their size.{effect}{wrecked[1] if wrecked else ''}",
        "restore the earlier rate, and resume from the last good checkpoint."
        if onset == raised
        else "lower the learning rate tenfold, or warm it up. Updates of 0.1% to 1% are usual.",
        t.layers_of(t.weights.index[t.weights["trained"]]),
    )


@rule("lr-too-low", rank=210)
def lr_too_low(t: Training) -> Iterator[Finding]:
    """The weights hardly move and the loss hardly falls, or a schedule ends the learning long before the run ends.

    Fine-tuning trained weights at a low rate, a warm-up and a decay at the end are no fault.
    """
    rates, moved = t.finite("lr"), signs.updates(t)
    if moved.empty or not t.lasted(30):
        return
    if collapse := _collapsed(t, rates):
        yield collapse
        return
    warming = len(rates) > 2 and rates.iloc[-1] > 1.05 * rates.iloc[len(rates) * 3 // 4]
    size = float(np.median(np.interp(np.linspace(t.first_step, t.last_step, 25), moved.index, moved)))
    size = max(size, float(moved.iloc[:8].median()) / 10)  # updates that began well were slowed by something else
    stopped = size < 1e-6 and moved.max() < 1e-5
    gain = signs.gain(t)
    # The smaller the updates, the less patience and the less harm it takes.
    slow = signs.from_scratch(t) and (
        (size < 3e-5 and gain < 0.5)
        or (size < 3e-4 and t.lasted(signs.PATIENCE) and gain < 0.25)
        or (size < 1e-3 and t.lasted(150) and -0.05 < gain < 0.1 and size * t.length < 0.3 and not t.others)
    )
    if not warming and (slow or (stopped and signs.gain(t) < 0.1)):
        rate = f"At a learning rate of {num(rates.max())}, a" if len(rates) else "A"
        yield Finding(
            WARNING,
            None,
            t.first_step,
            f"{rate} step changes the weights by only {num(size)} of their size, where 0.001 to 0.01 is usual."
            f"{wording.loss_course(t)}",
            f"raise the learning rate, about {wording.times(min(2e-3 / size, 1e4))}." if size else "raise the rate.",
        )


def _collapsed(t: Training, rates: pd.Series) -> Finding | None:
    if rates.empty or not rates.iloc[-1] < rates.max() / 100:
        return None
    step = signs.since(rates < rates.max() / 100)
    if step - t.first_step > t.length * (0.5 if t.finished else 0.2) or not signs.gain(t) < 0.85:
        return None
    # A schedule that waits for a plateau has a reason: the loss had stopped falling before the rate did.
    fading = signs.since(rates < rates.max() / 2)
    loss = t.loss.loc[:fading]
    earlier, later = loss.iloc[len(loss) // 2 : len(loss) * 3 // 4], loss.iloc[len(loss) * 3 // 4 :]
    noise = 2 * later.std() / np.sqrt(max(len(later), 1))
    if (len(loss) >= 60 and not earlier.mean() - later.mean() > noise) or (
        not signs.from_scratch(t) and len(loss) >= 20
    ):
        return None
    return Finding(
        WARNING,
        None,
        fading,
        f"The learning rate fell from {num(rates.max())} to under 1% of that by step {step}, and is now "
        f"{num(rates.iloc[-1])}. Learning stopped with it.{wording.loss_course(t)}",
        "check the schedule's unit: one meant for epochs may be stepped after each batch.",
    )
