"""How the initial weights differ from the baselines', by the record alone."""

import math
from dataclasses import dataclass

import numpy as np

from . import features, wording
from .alignment import Alignment
from .wording import num

_NOTICED = 1.4  # a ratio of scales, beyond what chance gives a matrix of that size
# The largest weight, in standard deviations. A uniform draw reaches 1.73; a normal one of many entries goes beyond.
_BOUNDED, _TAILED, _MANY_ENTRIES = 1.9, 2.3, 200
_NOT_LOADED_STRENGTH, _REDRAWN_STRENGTH = 10.0, 2.0  # neither is a factor, but the first is by far the graver


@dataclass
class InitChange:
    layers: list[str]
    strength: float  # a factor: 1 is no change
    text: str
    advice: str

    @property
    def brief(self) -> str:
        return f"the initial weights of {wording.layers(self.layers)}"


def of_init(c: Alignment) -> InitChange | None:
    h = c.history
    if any(other.first_step for other in (h, *c.baselines)):
        return None
    return _not_loaded(c) or _rescaled(c) or _redrawn(c)


def _rescaled(c: Alignment) -> InitChange | None:
    h, rows = c.history, c.history.initial
    stds, means = c.their_initial("weight_std"), c.their_initial("weight_mean")
    size, sizes = np.hypot(rows["weight_std"], rows["weight_mean"]), np.hypot(stds, means)
    usual, chance = sizes.mean(axis=1), np.exp(3 / np.sqrt(rows["size"].astype(float)))
    outside = (size > _NOTICED * chance * sizes.max(axis=1)) | (size * _NOTICED * chance < sizes.min(axis=1))
    constant = (rows["weight_std"] == 0) & (stds.min(axis=1) > 0)
    # A bias or a norm's scale counts by its distance, since zero is as usual there as a small random value.
    distance = np.maximum((size - usual).abs(), (rows["weight_mean"] - means.mean(axis=1)).abs())
    bias_noise = np.where(rows["size"] < 8, 1.0, 0.4)
    moved = rows.index[np.where(rows["matrix"], outside | constant, distance > bias_noise)]
    if moved.empty:
        return None
    factors = (size / usual)[moved].where(rows["matrix"], 1 + 3 * distance).where(~constant | ~rows["matrix"], 0.0)
    strengths = np.abs(np.log(factors.clip(1e-6, 1e6)))
    worst, layers = strengths.idxmax(), h.layers_of(moved)
    if rows.at[worst, "matrix"] and not constant[worst]:
        how = (
            f"{worst} has a standard deviation of {num(rows.at[worst, 'weight_std'])}, "
            f"{wording.against(factors[worst])} the baselines' {num(stds.loc[worst].mean())}"
        )
    else:
        how = (
            f"{worst} has a mean of {num(rows.at[worst, 'weight_mean'])} and a standard deviation of "
            f"{num(rows.at[worst, 'weight_std'])}, against {num(means.loc[worst].mean())} and "
            f"{num(stds.loc[worst].mean())}"
        )
    strength = math.exp(max(strengths.max(), min(strengths[rows["matrix"]].sum() / 2, 10)))
    text = f"The weights of {wording.layers(layers)} start at another scale: {how}."
    return InitChange(layers, strength, text, "restore the baselines' initialisation of these layers.")


def _not_loaded(c: Alignment) -> InitChange | None:
    """Random draws in a quarter or more of the matrices, where the baselines had trained weights."""
    h = c.history
    drawn = features.fresh(h)
    trained = (c.renamed([~features.fresh(other) for other in c.baselines]) == 1).all(axis=1).reindex(drawn.index)
    touched = (c.renamed([~features.untouched(other) for other in c.baselines]) == 1).all(axis=1).reindex(drawn.index)
    stds = c.their_initial("weight_std").reindex(drawn.index)
    # With other seeds, only loaded weights are the same in every baseline.
    shared = (stds.nunique(axis=1) == 1) & (len(c.baselines) > 1)
    loaded = all(other.stream["resumed_from"] for other in c.baselines) and not h.stream["resumed_from"]
    differs = (h.initial["weight_std"].reindex(drawn.index) != stds[0]) & stds[0].notna()
    head_start = not h.start_loss < 2 * max(other.start_loss for other in c.baselines)
    # That their weights merely may have been trained takes a second sign.
    suspected = (
        features.untouched(h).reindex(drawn.index) & touched & (loaded or head_start or (shared & ~shared.all()))
    )
    names = drawn.index[differs & ((drawn & (trained | loaded)) | suspected)]
    if len(names) < max(1, len(drawn) / 4):
        return None
    layers = h.layers_of(names)
    text = (
        f"The weights of {wording.layers(layers)} start as random draws, where the baselines started from trained "
        "weights: it looks as if pretrained weights were not loaded."
    )
    advice = "check that the checkpoint is loaded, and what `strict=False` leaves out."
    return InitChange(layers, _NOT_LOADED_STRENGTH, text, advice)


def _redrawn(c: Alignment) -> InitChange | None:
    """The same scale with other tails: a uniform draw for a normal one, or for trained weights."""
    rows = c.history.initial
    reach = rows["weight_max"] / rows["weight_std"]
    theirs = c.their_initial("weight_max") / c.their_initial("weight_std")
    bounded, were_bounded = reach < _BOUNDED, theirs.max(axis=1) < _BOUNDED
    unlike = (bounded & (theirs.min(axis=1) > _TAILED)) | (were_bounded & (reach > _TAILED))
    names = rows.index[unlike & rows["matrix"] & (rows["size"] >= _MANY_ENTRIES)]
    if names.empty:
        return None
    layers, name = c.history.layers_of(names), names[0]
    text = (
        f"The weights of {wording.layers(layers)} start from another distribution: {name} reaches {num(reach[name])} "
        f"standard deviations, against {num(theirs.loc[name].mean())}."
    )
    advice = "restore the initialisation, or load the weights that the baselines loaded."
    return InitChange(layers, _REDRAWN_STRENGTH, text, advice)
