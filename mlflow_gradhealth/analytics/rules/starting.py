"""Rules about how the training is set up: its inputs, its initial weights, and what feeds its loss."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...records import INPUT, Curve, Event, Role
from .. import signs, wording
from ..findings import CRITICAL, WARNING, Finding
from ..training import Training
from ..wording import num
from .registry import rule

_SYMPTOMS = "vanishing-gradient zero-gradient dead-units saturated-units lr-too-low gradient-bottleneck"
_OF_EXCESS = f"{_SYMPTOMS} lr-too-high exploding-gradient gradient-spike weight-collapse"
_USUAL_GAIN = 1.5  # He's initialisation has 1.41


def gains(t: Training) -> pd.Series:
    """By matrix: the factor by which its first weights scale a signal."""
    rows = t.initial[t.initial["matrix"] & t.initial["ran"].ne(0)]
    return (np.hypot(rows["weight_std"], rows["weight_mean"]) * np.sqrt(rows["fan_in"].astype(float))).dropna()


def _flat_at_first(t: Training) -> pd.Series:
    """By tanh or sigmoid layer: the share of its first outputs that are saturated."""
    rows = t.first_pass
    return rows["saturated_fraction"][rows["curve"].isin([Curve.TANH, Curve.SIGMOID])].dropna()


@rule("input-scale", rank=25, explains=f"{_OF_EXCESS} init-too-large init-too-small")
def input_scale(t: Training) -> Iterator[Finding]:
    """The inputs are far too large, next to nothing, or all the same.

    Large inputs are no fault where the model rescales or normalises them itself.
    """
    if INPUT not in t.first_pass.index:
        return
    mean, std, peak, zeros = (t.activation(name)[INPUT].dropna() for name in ("mean", "std", "max", "zero_fraction"))
    size = np.hypot(mean, std).median()
    if std.empty:
        return
    constant = (std == 0).all() and t.first_pass.at[INPUT, "samples"] * t.first_pass.at[INPUT, "units"] > 1
    # A model may be fed a constant on purpose, and then it learns all the same.
    if constant and (peak.max() == 0 or t.lasted(10)) and not signs.gain(t) > 0.9 and _repeats(t):
        message = f"Every value of the input is {num(mean.iloc[0])}, so there is nothing to learn from."
        advice = "print a batch. Integer division, or a cast to integers after scaling, leaves zeros."
        yield Finding(CRITICAL, INPUT, std.index[0], message, advice)
    elif (size < 0.02 or zeros.median() > 0.98) and std.median() < 0.05 and _too_faint(t):
        message = (
            f"The inputs are next to nothing: their standard deviation is {num(std.median())}, and "
            f"{wording.share(zeros.median())} are zero.{wording.loss_course(t)}"
        )
        yield Finding(WARNING, INPUT, std.index[0], message, "check that they are scaled once, in floating point.")
    elif size > 15 and (effect := _swamped(t, size)):
        message = f"The inputs reach {num(peak.max())}, with a mean of {num(mean.median())}. {effect}"
        advice = "scale them to about unit size: divide pixels by 255, and standardise other features."
        yield Finding(WARNING, INPUT, std.index[0], message, advice)


def _repeats(t: Training) -> bool:
    """Whether the output is the same for all samples too: else the model has another input."""
    return t.output is None or not t.first_pass.at[t.output, "unit_range"] > 1e-5 or signs.struggling(t, 0.1)


def _too_faint(t: Training) -> bool:
    rows = t.first_pass.drop(index=INPUT)
    return signs.struggling(t, 0.5) and not (rows["role"].iloc[:3] == Role.NORM).any() and signs.from_scratch(t)


def _swamped(t: Training, size: float) -> str | None:
    rows, flat = t.first_pass.drop(index=INPUT), _flat_at_first(t)
    first = rows[rows.index.isin(t.weights["layer"][t.weights["matrix"]])].head(1)
    if first.empty or (rows["role"].loc[: first.index[0]] == Role.NORM).any():
        return None
    name, large = first.index[0], first["rms"].iloc[0] > size / 12
    if (rows["rms"].loc[:name].iloc[:-1] < 5).any():  # a layer has rescaled them
        return None
    if len(flat) and flat.iloc[0] > 0.5 and (large or flat.index[0] == name):
        return f"That saturates {wording.share(flat.iloc[0])} of the outputs of {flat.index[0]}."
    if first["role"].iloc[0] == Role.RECURRENT and signs.struggling(t, 0.8):
        return f"That holds the gates of {name} open or shut.{wording.loss_course(t)}"
    after = rows.loc[name:].iloc[1:4]
    if large and not (after["role"] == Role.NORM).any():
        return f"The outputs of {name} are of size {num(first['rms'].iloc[0])}, where about 1 is usual."
    return None


@rule("init-symmetric", rank=35, explains=f"{_OF_EXCESS} init-too-small init-too-large")
def init_symmetric(t: Training) -> Iterator[Finding]:
    """Weights start at zero or at one constant, and stay stuck: they get no gradient, or all units get the same.

    A factor, a residual scale or a linear model that starts at zero and then moves is no fault.
    """
    rows = t.initial[t.initial["trained"] & (t.initial["grad_state"] != "none")]
    rows = rows[rows["matrix"]] if len(t.matrices) else rows
    names = rows.index[(rows["weight_std"] == 0) | (rows["weight_norm"] == 0)]
    grads = t.parameter("grad_norm")
    if names.empty or grads.empty or t.resumed or t.start_loss == 0:
        return
    # With no gradient in any matrix, no later step can differ.
    frozen = (grads[rows.index] == 0).all().all() and (len(names) > 1 or len(rows) == 1)
    rates = t.taken["lr"].reindex(grads.index)
    moving = grads.index[~(rates == 0)][:12]
    if not frozen and len(moving) < (3 if t.finished else 8):
        return
    spread, size = t.parameter("weight_unit_spread").loc[moving, names], t.parameter("weight_norm").loc[moving, names]
    alike, blank = (spread < 1e-3).all() & (size > 0).any(), (size == 0).all()
    # Zero-initialised layers wake one after another, from the loss back.
    woken = len(moving) < len(names) + 2 and blank.any() and not blank.all() and not alike.any()
    stuck = names if frozen else names[(alike | blank).to_numpy()]
    # Dropout or a cell's gates make the units differ a little, which does not make up for it.
    constants = names[rows.loc[names, "weight_norm"] > 0]
    lagging = stuck.empty and len(constants) > max(1, len(rows) / 2) and signs.struggling(t, 0.5)
    stuck = constants if lagging else stuck
    if stuck.empty or (woken and not frozen):
        return
    if not frozen and not alike.any() and len(stuck) < len(rows) / 2 and not signs.struggling(t, 0.5):
        return
    layers, value = t.layers_of(stuck), rows.at[stuck[0], "weight_mean"]
    if lagging:
        effect = f"Their units begin as copies of each other, and are slow to differ.{wording.loss_course(t)}"
    elif alike.any() and not frozen:
        effect = "Their units get the same gradient and stay copies of each other, so each layer acts as one unit."
    else:
        entries = t.weights.loc[stuck, "size"].sum()
        effect = f"Each gradient is a product with other zeros: 0 of its {entries:,} entries are non-zero."
    yield Finding(
        CRITICAL if frozen else WARNING,
        layers[0],
        t.first_step,
        f"Every weight of {wording.layers(layers)} starts at {num(value)}. {effect}",
        "draw them at random, as the framework does by default. Of two factors, only one may start at zero.",
        layers,
    )


@rule("init-too-large", rank=70, explains=_OF_EXCESS)
def init_too_large(t: Training) -> Iterator[Finding]:
    """The initial weights are too large for their fan-in, and the activations bear it out: they grow or saturate.

    Pretrained weights are not judged by their scale.
    """
    gain = gains(t)
    large = gain[(gain > 1.15 * _USUAL_GAIN) & signs.fresh(t).reindex(gain.index)]
    if large.empty or t.resumed or np.log(large / _USUAL_GAIN).sum() < math.log(3) or signs.fresh(t).mean() < 0.7:
        return
    flat, sizes = _flat_at_first(t), t.first_pass["rms"].dropna()
    guess = signs.chance(t) if t.output else 2.0
    if len(flat) and flat.max() > 0.3:
        effect = f"At the first step {wording.share(flat.max())} of the outputs of {flat.idxmax()} are saturated."
    elif not t.start_loss < max(2.5 * guess, 4) and len(sizes) > 1 and sizes.max() > max(5, 5 * sizes.iloc[0]):
        effect = (
            f"The activations grow layer by layer, from {num(sizes.iloc[0])} at {sizes.index[0]} to "
            f"{num(sizes.max())} at {sizes.idxmax()}, and the first loss is {num(t.taken['loss'].iloc[:1].max())}."
        )
    elif large.median() > 3.5 and len(large) >= len(gain) / 2 and signs.struggling(t, 0.9 if sizes.max() > 4 else 0.5):
        effect = wording.loss_course(t).strip()
    elif len(sizes) < 2 and t.start_loss > 50:
        effect = f"The first loss is {num(t.start_loss)}."
    else:
        return
    yield _badly_scaled(t, large.index, large.idxmax(), "large", 2, effect)


@rule("init-too-small", rank=80, explains=f"{_SYMPTOMS} weight-collapse lr-too-high")
def init_too_small(t: Training) -> Iterator[Finding]:
    """The initial weights are too small for their fan-in: the signal fades on its way, and learning does not start.

    Small weights are no fault behind norm layers or residual connections, or where the optimizer soon grows them.
    """
    gain = gains(t)
    small = gain[(gain < 0.33) & (gain > 0)]
    if len(small) < 2 or len(small) < len(gain) / 2 or t.resumed or not t.lasted(signs.PATIENCE):
        return
    rows = t.first_pass[t.first_pass["curve"] != Curve.SOFTMAX]
    signal = rows["unit_range"][rows["samples"] > 1] if (rows["samples"] > 1).any() else rows["std"]
    fade = signal.iloc[-1] / signal.iloc[0] if len(signal) > 1 else np.exp(np.log(small).sum())
    # A late escape still wastes the run.
    first_half = t.until(t.first_step + min(t.length // 2, 500))
    if not (fade < 0.005 and (signs.struggling(t, 0.5) or signs.struggling(first_half, 0.05))):
        return
    effect = f"Only {num(fade)} of the input's variation reaches the output.{wording.loss_course(t)}"
    yield _badly_scaled(t, small.index, small.idxmin(), "small", 1, effect)


def _badly_scaled(t: Training, names: pd.Index, worst: str, how: str, variance: int, effect: str) -> Finding:
    """`variance` is the advised one, times the fan-in."""
    layers, row = t.layers_of(names), t.initial.loc[worst]
    return Finding(
        WARNING,
        layers[0],
        t.first_step,
        f"The weights of {wording.layers(layers)} start too {how}: {worst} has a standard deviation of "
        f"{num(row['weight_std'])}, where its fan-in of {row['fan_in']:,.0f} calls for about "
        f"{num(math.sqrt(variance / row['fan_in']))}. {effect}",
        "scale the initial weights by the fan-in (He or Glorot), or keep the framework's default.",
        layers,
    )


@rule("squashed-logits", rank=130, explains="lr-too-low vanishing-gradient zero-gradient")
def squashed_logits(t: Training) -> Iterator[Finding]:
    """A softmax or sigmoid feeds a loss that applies one again, or a softmax is taken over a single unit."""
    last = set(t.layers.index[~t.layers["idle"]][-1:])
    for event in t.events_of(Event.ONE_UNIT_SOFTMAX):
        # Attention over a single position does that too, and does no harm.
        if event.next_layer is None or event.next_layer in last or t.finite("grad_norm").eq(0).all():
            yield Finding(
                CRITICAL,
                event.next_layer or event.layer,
                event.step,
                "A softmax is taken over one unit, so it is 1 for every input and passes back no gradient.",
                "use a sigmoid for one unit, or give the layer a unit for each class. Check the softmax's axis.",
            )
            return
    for event in t.events_of(Event.SQUASHED)[:1]:
        yield Finding(
            WARNING,
            event.next_layer or event.layer,
            event.step,
            f"The model ends in a {event.operation}, and the loss ({event.text}) takes that for logits and squashes it "
            f"again. The model can never be confident, and its gradient is weak.{wording.loss_course(t)}",
            f"remove the {event.operation} and give the loss raw logits, or use a loss that takes probabilities.",
        )
