"""What differs from the baselines, by the record alone: the size of the steps, and the initial weights."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from ..records import Role
from . import signs, wording
from .training import Training
from .wording import num

if TYPE_CHECKING:
    from .contrast import Contrast

_NOTICED = 1.4  # a ratio of rates, or of initial scales


@dataclass
class StepChange:
    step: int
    ratio: float
    text: str
    advice: str
    layer: str | None = None
    effective: bool = False  # the rate itself is as it was

    @property
    def strength(self) -> float:
        return max(self.ratio, 1 / self.ratio) if self.ratio else math.inf


@dataclass
class InitChange:
    layers: list[str]
    strength: float  # a factor: 1 is no change
    text: str
    advice: str


def _rates(t: Training, parameter: str | None, steps: np.ndarray) -> np.ndarray:
    """The rate of a parameter's group at any steps. Only the first group's is recorded at every step."""
    first = t.finite("lr")
    if first.empty:
        return np.full(len(steps), np.nan)
    rates = np.interp(steps, first.index, first)
    own = t.parameter("lr")[parameter].dropna() if parameter else first[:0]
    factors = (own / first.reindex(own.index)).replace(np.inf, np.nan).dropna()
    if len(factors) and np.ptp(factors) <= 1e-3 * factors.max():
        return rates * factors.iloc[0]
    return np.interp(steps, own.index, own) if len(own) else rates


def _groups(c: "Contrast") -> list[list[str]]:
    """Our parameters that share their rate with each other, both here and in the baselines."""
    t = c.training
    keys = pd.concat([grid.mean() for grid in (t.parameter("lr"), *c.theirs("lr"))], axis=1).dropna()
    groups: dict[tuple, list[str]] = {}
    for name, key in zip(keys.index, keys.to_numpy().tolist(), strict=True):
        groups.setdefault(tuple(f"{rate:.3g}" for rate in key), []).append(name)
    return list(groups.values())


def of_rate(c: "Contrast") -> StepChange | None:
    if c.until < c.since:
        return None
    groups: list = _groups(c) or [[None]]
    found = [(group, change) for group in groups if (change := _of_group(c, group[0]))]
    if not found:
        return None
    group, change = max(found, key=lambda entry: entry[1].strength)
    if len(found) < len(groups) or change.strength > 2 * min(other.strength for _, other in found):
        layers = c.training.layers_of(group)
        change.layer = layers[0]
        change.text = f"In the parameter group of {wording.layers(layers)}, t{change.text[1:]}"
    return change


def _of_group(c: "Contrast", name: str | None) -> StepChange | None:
    t = c.training
    steps = np.arange(c.since, t.last_step + 1)
    ours = _rates(t, name, steps)
    theirs = []
    for other, pairs in zip(c.baselines, c.pairs, strict=True):
        twin = pairs.get(name) if name else None
        theirs.append(_rates(other, twin, steps))
        # A schedule stretched over another length of run is the same schedule.
        if t.finished and t.broke_at is None and abs(other.last_step - t.last_step) > 2:
            stretched = _rates(other, twin, steps * (other.last_step + 1) / (t.last_step + 1))
            theirs += [stretched, np.where(steps > other.last_step, np.nanmax(theirs[-1]), stretched)]
        elif t.last_step > other.last_step:
            theirs.append(np.where(steps > other.last_step, np.nanmax(theirs[-1]), theirs[-1]))
    low, high, usual = np.min(theirs, axis=0), np.max(theirs, axis=0), theirs[0]
    # Rates near the bottom of a schedule differ by large factors and move nothing.
    slack = 0.03 * np.nanmax(high, initial=0.0)
    above, below = ours > _NOTICED * high + slack, ours * _NOTICED + slack < low
    off = above if (ours - high)[above].sum() >= (low - ours)[below].sum() else below
    if not off.any() or (off.sum() < 3 and not (ours > 10 * high + slack).any()):
        return None
    first = int(np.argmax(off))
    # The slack hides the start of a warm-up, where the rates already differ.
    differing = (ours > _NOTICED * high) | (ours * _NOTICED < low) | (ours + high == 0)
    first = 0 if differing[: first + 1].all() else first
    reference = np.maximum((high if off is above else low)[off], slack)
    ratio = float(np.quantile(ours[off] / reference, 0.75 if off is above else 0.5))
    at = int(np.flatnonzero(off)[np.argmin(np.abs(ours[off] / reference - ratio))])
    count = wording.count(len(c.baselines), "baseline run")
    warm_up = int(np.argmax(usual >= 0.99 * usual.max()))
    if off is above and first <= 2 and warm_up > 2 and ours.max() < _NOTICED * usual.max():
        text = (
            f"The warm-up is lost: the learning rate is {num(ours[first])} at the start, where {count} rose to "
            f"{num(usual.max())} over {warm_up:,} steps. Early steps are about {wording.times(ratio)} as large."
        )
        return StepChange(int(steps[first]), ratio, text, "restore the warm-up.")
    ratio = float(ours[at] / usual[at]) if usual[at] else ratio
    verb = (
        "is" if first == 0 else "rose to" if ours[at] > ours[first - 1] else "fell to" if off is below else "stays at"
    )
    text = f"The learning rate {verb} {num(ours[at])}, {wording.against(ratio)} the {num(usual[at])} that {count} used."
    advice = "restore the schedule, and resume from the last good checkpoint."
    return StepChange(int(steps[first]), ratio, text, advice if first else f"go back to a rate of {num(usual.max())}.")


def _shared_factor(ratios: pd.DataFrame) -> float:
    """The factor that all layers have in common. 1 if they disagree."""
    logs = np.log(signs.median(ratios.where((ratios > 0) & np.isfinite(ratios))).dropna())
    agree = len(logs) >= max(ratios.shape[1] / 2, 1) and np.ptp(logs) < max(0.5 * abs(logs.median()), 0.7)
    return float(np.exp(logs.median())) if agree else 1.0


def of_effective_step(c: "Contrast") -> StepChange | None:
    """The same rate, and yet every layer takes larger or smaller steps from the start."""
    t = c.training
    names = t.matrices if len(t.matrices) else t.weights.index
    needed = 3.3 if t.weights["size"].sum() > 500 else 10.0  # a few weights differ that much by chance
    if c.init_change:
        # New weights change every gradient but that of the last bias, as long as the outputs are small.
        names = t.weights[t.weights["trained"] & ~t.weights["matrix"] & (t.weights["role"] == Role.DENSE)].index[-1:]
        needed = math.inf if t.output is None or t.first_pass["rms"].iloc[-2:].max() > 2 else 2 * needed

    def large(ratio: float) -> bool:
        return not 1 / needed < ratio < needed

    updates, gradients = c.ratio("update_norm")[names], c.ratio("grad_norm")[names]
    # Momentum takes some steps to show.
    first, soon, pushed = (_shared_factor(rows) for rows in (updates[:1], updates.iloc[3:12], gradients.iloc[3:12]))
    loss = np.divide(t.start_loss, np.mean([other.start_loss for other in c.baselines]))
    optimizers = {other.stream["optimizer"] for other in c.baselines}
    if large(first) and 0.5 < loss / first < 2:
        slip = "summed and not averaged" if first > 1 else "divided twice"
        ratio, cause = first, f" So is the first loss, as when a loss is {slip}."
        advice = "restore the loss's reduction, or change the learning rate by the inverse factor."
    elif t.stream["optimizer"] not in optimizers and (large(first) or large(soon)):
        ratio, advice = first if large(first) else soon, "tune the rate for it."
        cause = f" The optimizer is {t.stream['optimizer']}, not {min(optimizers)}."
    elif not c.init_change and ((large(soon) and (large(first) or large(soon / pushed))) or large(first**0.5)):
        ratio, cause = first if large(first) else soon, ""
        advice = "check the optimizer's momentum and epsilon, the clipping, and any factor on the loss."
    else:
        return None
    text = f"The learning rate is as in the baselines, but the real updates are {wording.against(ratio)} theirs.{cause}"
    return StepChange(t.first_step, ratio, text, advice, effective=True)


def of_init(c: "Contrast") -> InitChange | None:
    t = c.training
    if any(other.first_step for other in (t, *c.baselines)):
        return None
    rows = t.initial
    size = np.hypot(rows["weight_std"], rows["weight_mean"])
    sizes = np.hypot(c.their_initial("weight_std"), c.their_initial("weight_mean"))
    usual, chance = sizes.mean(axis=1), np.exp(3 / np.sqrt(rows["size"].astype(float)))
    outside = (size > _NOTICED * chance * sizes.max(axis=1)) | (size * _NOTICED * chance < sizes.min(axis=1))
    constant = (rows["weight_std"] == 0) & (c.their_initial("weight_std").min(axis=1) > 0)
    # A bias or a norm's scale counts by its distance, since zero is as usual there as a small random value.
    distance = np.maximum(
        (size - usual).abs(), (rows["weight_mean"] - c.their_initial("weight_mean").mean(axis=1)).abs()
    )
    bias_noise = np.where(rows["size"] < 8, 1.0, 0.4)
    moved = rows.index[np.where(rows["matrix"], outside | constant, distance > bias_noise)]
    if unloaded := _not_loaded(c):
        return unloaded
    if moved.empty:
        return _redrawn(c)
    factors = (size / usual)[moved].where(rows["matrix"], 1 + 3 * distance).where(~constant | ~rows["matrix"], 0.0)
    strengths = np.abs(np.log(factors.clip(1e-6, 1e6)))
    worst, layers = strengths.idxmax(), t.layers_of(moved)
    if rows.at[worst, "matrix"] and not constant[worst]:
        how = (
            f"{worst} has a standard deviation of {num(rows.at[worst, 'weight_std'])}, "
            f"{wording.against(factors[worst])} the baselines' {num(c.their_initial('weight_std').loc[worst].mean())}"
        )
    else:
        how = (
            f"{worst} has a mean of {num(rows.at[worst, 'weight_mean'])} and a standard deviation of "
            f"{num(rows.at[worst, 'weight_std'])}, against {num(c.their_initial('weight_mean').loc[worst].mean())} and "
            f"{num(c.their_initial('weight_std').loc[worst].mean())}"
        )
    strength = math.exp(max(strengths.max(), min(strengths[rows["matrix"]].sum() / 2, 10)))
    text = f"The weights of {wording.layers(layers)} start at another scale: {how}."
    return InitChange(layers, strength, text, "restore the baselines' initialisation of these layers.")


def _not_loaded(c: "Contrast") -> InitChange | None:
    t = c.training
    drawn = signs.fresh(t)
    trained = (c.renamed([~signs.fresh(other) for other in c.baselines]) == 1).all(axis=1).reindex(drawn.index)
    touched = (c.renamed([~signs.untouched(other) for other in c.baselines]) == 1).all(axis=1).reindex(drawn.index)
    stds = c.their_initial("weight_std").reindex(drawn.index)
    # With other seeds, only loaded weights are the same in every baseline.
    shared = (stds.nunique(axis=1) == 1) & (len(c.baselines) > 1)
    loaded = all(other.stream["resumed_from"] for other in c.baselines) and not t.stream["resumed_from"]
    differs = (t.initial["weight_std"].reindex(drawn.index) != stds[0]) & stds[0].notna()
    head_start = not c.training.start_loss < 2 * max(other.start_loss for other in c.baselines)
    untouched = signs.untouched(t).reindex(drawn.index)
    signs_of_it = (drawn & trained) | (untouched & touched & (loaded or head_start or (shared & ~shared.all())))
    names = drawn.index[differs & (signs_of_it | (loaded & drawn))]
    if len(names) < max(1, len(drawn) / 4):
        return None
    layers = t.layers_of(names)
    text = (
        f"The weights of {wording.layers(layers)} start as random draws, where the baselines started from trained "
        "weights: it looks as if pretrained weights were not loaded."
    )
    return InitChange(layers, 10.0, text, "check that the checkpoint is loaded, and what `strict=False` leaves out.")


def _redrawn(c: "Contrast") -> InitChange | None:
    """The same scale with other tails: a uniform draw for a normal one, or for trained weights."""
    rows = c.training.initial
    reach = rows["weight_max"] / rows["weight_std"]
    theirs = c.their_initial("weight_max") / c.their_initial("weight_std")
    bounded, were_bounded = reach < 1.9, theirs.max(axis=1) < 1.9
    unlike = (bounded & (theirs.min(axis=1) > 2.3)) | (were_bounded & (reach > 2.3))
    names = rows.index[unlike & rows["matrix"] & (rows["size"] >= 200)]
    if names.empty:
        return None
    layers, name = c.training.layers_of(names), names[0]
    text = (
        f"The weights of {wording.layers(layers)} start from another distribution: {name} reaches {num(reach[name])} "
        f"standard deviations, against {num(theirs.loc[name].mean())}."
    )
    return InitChange(layers, 2.0, text, "restore the initialisation, or load the weights that the baselines loaded.")
