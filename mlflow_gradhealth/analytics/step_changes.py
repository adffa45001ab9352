"""How the size of the steps differs from the baselines', by the record alone."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from ..records import Event, Role
from . import features, wording
from .alignment import Alignment
from .history import History
from .init_changes import InitChange
from .recipe import planned_rates
from .wording import num

_NOTICED = 1.4  # a ratio of rates
_SLACK = 0.03  # of the peak rate. Rates near the bottom of a schedule differ by large factors and move nothing.
_AT_ONCE = 2  # steps
_FEWEST_STEPS, _GLARING = 3, 10  # a rate must be off for this many steps, or else be too high by this factor
# Factors by which the updates must differ. Those of a few weights differ more by chance.
_EFFECTIVE, _EFFECTIVE_IF_FEW, _FEW_WEIGHTS = 3.3, 10.0, 500


@dataclass
class StepChange:
    step: int
    ratio: float
    text: str
    advice: str
    brief: str  # as one of several changes
    layer: str | None = None
    effective: bool = False  # the rate itself is as it was

    @property
    def strength(self) -> float:
        return max(self.ratio, 1 / self.ratio) if self.ratio else math.inf


def _rates(h: History, parameter: str | None, steps: np.ndarray, planned: bool = True) -> np.ndarray:
    """The learning rate of a parameter's group at any steps. Only the first group's is recorded at every step."""
    first = h.finite("lr")
    if first.empty:
        return np.full(len(steps), np.nan)
    rates = np.interp(steps, first.index, planned_rates(h) if planned else first)
    own = h.parameter("lr")[parameter].dropna() if parameter else first[:0]
    factors = (own / first.reindex(own.index)).replace(np.inf, np.nan).dropna()
    if len(factors) and (np.ptp(factors) <= 1e-3 * factors.max() or h.events_of(Event.PLATEAU)):
        return rates * factors.iloc[0]
    return np.interp(steps, own.index, own) if len(own) else rates


def _groups(c: Alignment) -> list[list[str]]:
    """Our parameters that share their rate with each other, both here and in the baselines."""
    h = c.history
    keys = pd.concat([grid.max() for grid in (h.parameter("lr"), *c.theirs("lr"))], axis=1).dropna()
    groups: dict[tuple, list[str]] = {}
    for name, key in zip(keys.index, keys.to_numpy().tolist(), strict=True):
        groups.setdefault(tuple(f"{rate:.3g}" for rate in key), []).append(name)
    return list(groups.values())


def of_rate(c: Alignment) -> StepChange | None:
    if c.until < c.since:
        return None
    groups: list = _groups(c) or [[None]]
    found = [(group, change) for group in groups if (change := _of_group(c, group[0]))]
    if not found:
        return None
    group, change = max(found, key=lambda entry: entry[1].strength)
    if len(found) < len(groups) or change.strength > 2 * min(other.strength for _, other in found):
        layers = c.history.layers_of(group)
        change.layer = layers[0]
        change.text = f"In the parameter group of {wording.layers(layers)}, t{change.text[1:]}"
    return change


def _their_rates(c: Alignment, name: str | None, steps: np.ndarray) -> list[np.ndarray]:
    """Every course of a parameter's rate that agrees with some baseline. The first is the last baseline's own."""
    h, courses = c.history, []
    for other, pairs in zip(c.baselines[::-1], c.pairs[::-1], strict=True):
        twin = pairs.get(name) if name else None
        rates, beyond = _rates(other, twin, steps), steps > other.last_step
        courses += [rates, _rates(other, twin, steps, planned=False)]
        # A schedule stretched over another length of run is the same schedule.
        if h.finished and not h.broke and abs(other.last_step - h.last_step) > 2:
            stretched = _rates(other, twin, steps * (other.last_step + 1) / (h.last_step + 1))
            courses += [stretched, np.where(beyond, np.nanmax(rates), stretched)]
        elif h.last_step > other.last_step:
            courses.append(np.where(beyond, np.nanmax(rates), rates))
    return courses


def _of_group(c: Alignment, name: str | None) -> StepChange | None:
    steps = np.arange(c.since, c.history.last_step + 1)
    ours, theirs = _rates(c.history, name, steps), _their_rates(c, name, steps)
    low, high, usual = np.min(theirs, axis=0), np.max(theirs, axis=0), theirs[0]
    slack = _SLACK * np.nanmax(high, initial=0.0)
    above, below = ours > _NOTICED * high + slack, ours * _NOTICED + slack < low
    too_high = (ours - high)[above].sum() >= (low - ours)[below].sum()
    off = above if too_high else below
    if not off.any() or (off.sum() < _FEWEST_STEPS and not (ours > _GLARING * high + slack).any()):
        return None
    first = int(np.argmax(off))
    # The slack hides the start of a warm-up, where the rates already differ.
    differing = (ours > _NOTICED * high) | (ours * _NOTICED < low) | (ours + high == 0)
    first = 0 if differing[: first + 1].all() else first
    reference = np.maximum((high if too_high else low)[off], slack)
    ratio = float(np.quantile(ours[off] / reference, 0.75 if too_high else 0.5))
    at = int(np.flatnonzero(off)[np.argmin(np.abs(ours[off] / reference - ratio).round(6))])
    return _told(c, name, int(steps[first]), ratio, at, ours, usual)


def _told(
    c: Alignment, name: str | None, onset: int, ratio: float, at: int, ours: np.ndarray, usual: np.ndarray
) -> StepChange:
    """`ours` and `usual` are rates by step, and `at` is a place in them where they differ by about `ratio`."""
    peaks = [
        float(
            np.nanmax(
                _rates(other, pairs.get(name) if name else None, np.arange(other.first_step, other.last_step + 1))
            )
        )
        for other, pairs in zip(c.baselines, c.pairs, strict=True)
    ]
    peak, from_the_start = float(ours.max()), onset <= c.since + _AT_ONCE
    nearest = min(peaks, key=lambda other: abs(other - peak))
    warm_up = int(np.argmax(usual >= 0.99 * usual.max()))
    if from_the_start and nearest and not nearest / _NOTICED <= peak <= nearest * _NOTICED:
        theirs = wording.listed(list(dict.fromkeys(map(num, sorted(peaks)))))
        way, back = ("higher", "lower") if peak > nearest else ("lower", "raise")
        factor = f", {wording.times(max(peak, nearest) / min(peak, nearest))} {way} than" if peak else ", not"
        text = f"The peak learning rate is {num(peak)}{factor} the baselines' {theirs}."
        brief = f"the peak learning rate from {num(nearest)} to {num(peak)}"
        return StepChange(onset, peak / nearest, text, f"{back} the peak learning rate to {num(nearest)}.", brief)
    if from_the_start and ratio > 1 and warm_up > _AT_ONCE:
        text = (
            f"The warm-up is lost: the learning rate is {num(ours[0])} at the start, where the baselines' rose to "
            f"{num(nearest)} over {warm_up:,} steps. Early steps are about {wording.times(ratio)} as large."
        )
        return StepChange(onset, ratio, text, "restore the warm-up.", "the warm-up")
    before, step = float(ours[max(onset - c.since - 1, 0)]), c.since + at
    if ratio > 1 and before and ours[at] > _NOTICED * before:
        course = f"rose from {num(before)} to {num(ours[at])} ({wording.times(ours[at] / before)})"
    else:
        course = (
            f"fell from {num(before)} to {num(ours[at])}" if ours[at] * _NOTICED < before else f"is {num(ours[at])}"
        )
    text = f"The learning rate {course} at step {step:,}, where the baselines' was {num(usual[at])}."
    advice = "restore the schedule." if from_the_start else f"restore the schedule{wording.RESUME}"
    return StepChange(onset, ratio, text, advice, "the learning rate's schedule")


def _shared_factor(ratios: pd.DataFrame) -> float:
    """The factor that all layers have in common. 1 if they disagree."""
    logs = np.log(features.median(ratios.where((ratios > 0) & np.isfinite(ratios))).dropna())
    agree = len(logs) >= max(ratios.shape[1] / 2, 1) and np.ptp(logs) < max(0.5 * abs(logs.median()), 0.7)
    return float(np.exp(logs.median())) if agree else 1.0


def _witnesses(c: Alignment, init_change: InitChange | None) -> tuple[pd.Index, float]:
    """The parameters whose updates can be compared, and the factor by which they must differ."""
    h, weights = c.history, c.history.weights
    needed = _EFFECTIVE if weights["size"].sum() > _FEW_WEIGHTS else _EFFECTIVE_IF_FEW
    if not init_change:
        return h.matrices if len(h.matrices) else weights.index, needed
    # New weights change every gradient but that of the last bias, as long as the outputs are small.
    last_bias = weights.index[weights["trained"] & ~weights["matrix"] & (weights["role"] == Role.DENSE)][-1:]
    large_outputs = h.output is None or h.first_pass["rms"].iloc[-2:].max() > 2
    return last_bias, math.inf if large_outputs else 2 * needed


def of_effective_step(c: Alignment, init_change: InitChange | None) -> StepChange | None:
    """The same rate, and yet every layer takes larger or smaller steps from the start."""
    h = c.history
    names, needed = _witnesses(c, init_change)

    def large(ratio: float) -> bool:
        return not 1 / needed < ratio < needed

    updates, gradients = c.ratio("update_norm")[names], c.ratio("grad_norm")[names]
    # Momentum takes some steps to show.
    first, soon, pushed = (_shared_factor(rows) for rows in (updates[:1], updates.iloc[3:12], gradients.iloc[3:12]))
    loss = np.divide(h.start_loss, np.mean([other.start_loss for other in c.baselines]))
    lasting = large(soon) and (large(first) or large(soon / pushed))  # and not just because the gradients have parted
    if large(first) and 0.5 < loss / first < 2:
        slip = "summed and not averaged" if first > 1 else "divided twice"
        ratio, cause = first, f" So is the first loss, as when a loss is {slip}."
        advice = "restore the loss's reduction, or change the learning rate by the inverse factor."
    elif not init_change and (lasting or large(first**0.5)):
        ratio, cause = first if large(first) else soon, ""
        advice = "check the optimizer's momentum and epsilon, the clipping, and any factor on the loss."
    else:
        return None
    text = f"The learning rate is as in the baselines, but the real updates are {wording.against(ratio)} theirs.{cause}"
    return StepChange(h.first_step, ratio, text, advice, "the size of the updates", effective=True)
