"""Rules about units that no longer respond."""

import math
from collections.abc import Iterator

import pandas as pd

from ...records import Nonlinearity
from .. import signs, wording
from ..findings import CRITICAL, WARNING, Finding, Harm
from ..training import Training
from .registry import rule

# Before a unit is called dead, it takes this many samples of it, or this many detail steps.
_FEWEST_SAMPLES, _FEWEST_STEPS = 64, 8
_SYMPTOMS = "zero-gradient vanishing-gradient lr-too-low"
# Shares of a layer's units or outputs.
_MOST_DEAD, _NINE_IN_TEN, _NEARLY_ALL = 0.75, 0.9, 0.97
_MOST_FLAT, _PINNED = 0.7, 0.99
_SOME_DEAD, _SOME_FLAT = 0.2, 0.3  # of the model's outputs
# An output that passes back less of the gradient's norm blocks the loss. A sigmoid passes a quarter at best.
_BLOCKS_BELOW = {Nonlinearity.RELU: 0.6, Nonlinearity.TANH: 0.1, Nonlinearity.SIGMOID: 0.02}


def _unresponsive(t: Training, severity: str, shares: pd.DataFrame, bad: pd.Series, what: str, advice: str) -> Finding:
    """`shares` is by step and layer, and `bad` holds the latest share of each layer at fault."""
    layers, level = list(bad.index), bad.iloc[0]
    course = shares[layers[0]].dropna()
    onset = signs.since(course >= min(0.9 * level, course.iloc[-1]))
    others = f" In all, {wording.count(len(layers), 'layer')} are like this." if len(layers) > 1 else ""
    message = f"{wording.share(level)} of the {what}.{others}{wording.loss_course(t)}"
    return Finding(severity, layers[0], onset, message, advice, layers)


def _passed_back(t: Training, layer: str | None) -> float:
    """Share of the gradient's norm that gets through an activation, of late. NaN where gradients were not seen."""
    norms = t.activation("grad_norm")
    place = norms.columns.get_loc(layer)
    if not place or layer in set(t.weights["layer"]):
        return math.nan
    return float(signs.recent((norms.iloc[:, place - 1] / norms[layer]).dropna(), t).median())


@rule("dead-units", rank=170, explains=_SYMPTOMS, harm=Harm.WEIGHTS)
def dead_units(t: Training) -> Iterator[Finding]:
    """Nearly all of a layer's units are off for every sample over many batches, or a final ReLU blocks the loss.

    Some dead units are usual. Where a tenth still work, it takes poor learning to make a finding.
    """
    dead = t.activation("dead_fraction")[signs.curved(t, *signs.DYING)]
    sampled = t.activation("samples")[dead.columns].iloc[-4:].sum() >= _FEWEST_SAMPLES
    names = dead.columns[sampled.to_numpy() | (len(dead) >= _FEWEST_STEPS)]
    if names.empty:
        return
    level = signs.level_now(dead[names], t)
    # A branch that starts at zero is off until the weights move.
    blank = (t.activation("max").shift(axis=1)[names].iloc[-1] == 0) & (t.length < _FEWEST_STEPS)
    bad = level[(level >= _dead_limits(t, names)) & ~blank]
    if len(bad) and signs.learnt(t, 0.9) and not signs.deaf(t):
        return
    fatal = bad.max() == 1 and _starved(t)
    if len(bad) and (t.lasted(10) or fatal):
        what = f"units in {bad.index[0]} are dead: off for every sample, so no gradient passes them"
        advice = "start the biases before it at zero, lower the learning rate, or use a leaky ReLU or GELU."
        if list(bad.index) == [t.output]:
            advice = "remove the ReLU from the output."
        yield _unresponsive(t, CRITICAL if fatal else WARNING, dead, bad, what, advice)
    elif t.output in names and _final_relu_blocks(t, level[t.output]):
        zeros = signs.recent(t.activation("zero_fraction")[t.output], t).median()
        yield Finding(
            WARNING,
            t.output,
            t.first_step,
            f"The model ends in a ReLU that holds {wording.share(zeros)} of its outputs at zero, where the loss "
            f"wants other values and its gradient cannot pass.{wording.loss_course(t)}",
            "remove the ReLU from the output.",
        )


def _dead_limits(t: Training, names: pd.Index) -> pd.Series:
    """By layer: the share of dead units that makes a finding. The worse the learning, the lower it is."""
    stalled = signs.struggling(t)
    relu = _MOST_DEAD if stalled else _NINE_IN_TEN if signs.struggling(t, below=0.8) else _NEARLY_ALL
    leaky = _NEARLY_ALL if stalled else math.inf  # they still pass some gradient
    return pd.Series(relu, names).where((t.layers.loc[names, "curve"] == Nonlinearity.RELU).to_numpy(), leaky)


def _final_relu_blocks(t: Training, dead: float) -> bool:
    """Outputs that should be zero are no loss; those that the loss keeps pushing on are."""
    if t.layers.at[t.output, "curve"] != Nonlinearity.RELU or not t.lasted(signs.PATIENCE) or signs.learnt(t, 0.97):
        return False
    if math.isnan(passed := _passed_back(t, t.output)):
        return dead >= _SOME_DEAD and signs.struggling(t, below=0.8)
    return passed < _BLOCKS_BELOW[Nonlinearity.RELU]


def _starved(t: Training) -> bool:
    """Whether the first weights get no gradient at all."""
    return bool(t.parameter("grad_norm")[t.matrices[:1]].iloc[-1:].eq(0).any().any())


@rule("saturated-units", rank=180, explains=_SYMPTOMS, harm=Harm.WEIGHTS)
def saturated_units(t: Training) -> Iterator[Finding]:
    """Most outputs of a tanh or sigmoid sit on its flat part over many batches, and learning has stalled.

    Confident outputs with a low loss are no fault.
    """
    flat = t.activation("saturated_fraction")[signs.curved(t, *signs.SATURATING)]
    level = signs.level_now(flat, t)
    pinned = (level >= _PINNED) & (signs.gradient_stopped(t) and not signs.learnt(t, 0.6))
    # A rare class keeps a sound output near 0, so there it takes more.
    limits = [_NEARLY_ALL if name == t.output else _MOST_FLAT for name in level.index]
    stalling = (level >= limits) & signs.struggling(t, below=0.5)
    blocking = t.output in level.index and _final_bound_blocks(t, level[t.output])
    bad = level[pinned | stalling | (level.index.isin([t.output]) & blocking)]
    if bad.empty:
        return
    layer = bad.index[0]
    what = f"outputs of {layer} sit on the flat part of its {t.layers.at[layer, 'curve']}"
    advice = "normalise what goes into it, lower the learning rate, or use an activation with no bound."
    if list(bad.index) == [t.output]:
        advice = "remove it from the output, or scale the targets into its range."
    severity = CRITICAL if pinned.any() else WARNING
    yield _unresponsive(t, severity, flat, bad, f"{what}, where next to no gradient passes", advice)


def _final_bound_blocks(t: Training, flat: float) -> bool:
    """Whether the loss pushes on outputs that are already at their bound."""
    if not (flat >= _SOME_FLAT and t.lasted(signs.PATIENCE)) or signs.learnt(t, 0.9):
        return False
    return _passed_back(t, t.output) < _BLOCKS_BELOW[t.layers.at[t.output, "curve"]]
