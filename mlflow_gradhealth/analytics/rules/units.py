"""Rules about units that no longer respond."""

from collections.abc import Iterator

import pandas as pd

from ...records import Curve
from .. import signs, wording
from ..findings import CRITICAL, WARNING, Finding
from ..training import Training
from .registry import rule

_FEWEST_SAMPLES = 64  # of each unit, before it is called dead


def _onset(shares: pd.Series, level: float) -> int:
    shares = shares.dropna()
    return signs.since(shares >= min(0.9 * level, shares.iloc[-1]))


def _passed_back(t: Training, layer: str | None) -> float:
    """Share of the gradient's norm that gets through an activation, of late. NaN where gradients were not seen."""
    norms = t.activation("grad_norm")
    place = norms.columns.get_loc(layer)
    if not place or layer in set(t.weights["layer"]):
        return float("nan")
    return float(signs.recent((norms.iloc[:, place - 1] / norms[layer]).dropna(), t).median())


@rule("dead-units", rank=170, explains="zero-gradient vanishing-gradient lr-too-low")
def dead_units(t: Training) -> Iterator[Finding]:
    """Nearly all of a layer's units are off for every sample over many batches, or a final ReLU blocks the loss.

    Some dead units are usual. Where a tenth still work, it takes poor learning to make a finding.
    """
    names = signs.curved(t, Curve.RELU, Curve.LEAKY)
    dead = t.activation("dead_fraction")[names]
    names = names[(t.activation("samples")[names].iloc[-4:].sum() >= _FEWEST_SAMPLES).to_numpy() | (len(dead) >= 8)]
    if names.empty:
        return
    level = signs.median(signs.recent(dead[names], t, 0.15))
    hard = (t.layers.loc[names, "curve"] == Curve.RELU).to_numpy()
    # A branch that starts at zero is off until the weights move.
    blank = (t.activation("max").shift(axis=1)[names].iloc[-1] == 0) & (t.length < 8)
    limit = 0.75 if signs.struggling(t) else 0.9 if signs.struggling(t, 0.8) else 0.97
    soft_limit = 0.97 if signs.struggling(t) else 2.0  # they still pass some gradient
    bad = level[(level >= pd.Series(limit, names).where(hard, soft_limit)) & ~blank]
    if len(bad) and signs.gain(t) > 0.9 and not signs.deaf(t):
        return
    if len(bad) and (t.lasted(10) or (bad.max() == 1 and t.taken["grad_state"].notna().any() and _starved(t))):
        layers = list(bad.index)
        where = f" In all, {wording.count(len(layers), 'layer')} are like this." if len(layers) > 1 else ""
        yield Finding(
            CRITICAL if bad.max() == 1 and _starved(t) else WARNING,
            layers[0],
            _onset(dead[layers[0]], bad.iloc[0]),
            f"{wording.share(bad.iloc[0])} of the units in {layers[0]} are dead: off for every sample, so no gradient "
            f"passes them.{where}{wording.loss_course(t)}",
            "remove the ReLU from the output."
            if layers == [t.output]
            else "start the biases before it at zero, lower the learning rate, or use a leaky ReLU or GELU.",
            layers,
        )
    elif t.output in names[hard] and t.lasted(signs.PATIENCE) and not signs.gain(t) > 0.97:
        passed, zeros = _passed_back(t, t.output), signs.recent(t.activation("zero_fraction")[t.output], t).median()
        # Outputs that should be zero are no loss; those that the loss keeps pushing on are.
        if passed < 0.6 or (pd.isna(passed) and level[t.output] >= 0.2 and signs.struggling(t, 0.8)):
            yield Finding(
                WARNING,
                t.output,
                t.first_step,
                f"The model ends in a ReLU that holds {wording.share(zeros)} of its outputs at zero, where the loss "
                f"wants other values and its gradient cannot pass.{wording.loss_course(t)}",
                "remove the ReLU from the output.",
            )


def _starved(t: Training) -> bool:
    """Whether the first weights get no gradient at all."""
    return bool(t.parameter("grad_norm")[t.matrices[:1]].iloc[-1:].eq(0).any().any())


@rule("saturated-units", rank=180, explains="zero-gradient vanishing-gradient lr-too-low")
def saturated_units(t: Training) -> Iterator[Finding]:
    """Most outputs of a tanh or sigmoid sit on its flat part over many batches, and learning has stalled.

    Confident outputs with a low loss are no fault.
    """
    names = signs.curved(t, Curve.TANH, Curve.SIGMOID)
    flat = t.activation("saturated_fraction")[names]
    level = signs.median(signs.recent(flat, t, 0.15))
    pinned = level >= 0.99 if t.finite("grad_norm").tail(3).eq(0).all() and not signs.gain(t) > 0.6 else level > 1
    # A rare class keeps a sound output near 0, so there it takes more.
    limit = [0.97 if name == t.output else 0.7 for name in names]
    bad = level[pinned | ((level >= limit) & signs.struggling(t, 0.5))]
    if t.output in names and level[t.output] >= 0.3 and t.lasted(signs.PATIENCE) and not signs.gain(t) > 0.9:
        # The loss pushes on outputs that are already at their bound. A sigmoid passes a quarter at best.
        blocked = _passed_back(t, t.output) < (0.1 if t.layers.at[t.output, "curve"] == Curve.TANH else 0.02)
        bad = level[level.index.isin(bad.index) | ((level.index == t.output) & blocked)]
    if bad.empty:
        return
    layers = list(bad.index)
    where = f" In all, {wording.count(len(layers), 'layer')} are like this." if len(layers) > 1 else ""
    yield Finding(
        CRITICAL if pinned.any() else WARNING,
        layers[0],
        _onset(flat[layers[0]], bad.iloc[0]),
        f"{wording.share(bad.iloc[0])} of the outputs of {layers[0]} sit on the flat part of its "
        f"{t.layers.at[layers[0], 'curve']}, where next to no gradient passes.{where}{wording.loss_course(t)}",
        "remove it from the output, or scale the targets into its range."
        if layers == [t.output]
        else "normalise what goes into it, lower the learning rate, or use an activation with no bound.",
        layers,
    )
