"""Rules about the loop: which gradient is applied, to which weights, and what else is done to them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from ...records import Event
from .. import signs, wording
from ..findings import CRITICAL, INFO, WARNING, Finding
from ..training import Training
from ..wording import num
from .registry import rule

_HALF_PRECISION = ("bfloat16", "float16")
_TURNS = 25  # steps in which every optimizer that is used has had a turn


@rule("not-updated", rank=30, explains="lr-too-low disconnected zero-gradient vanishing-gradient over-clipped")
def not_updated(t: Training) -> Iterator[Finding]:
    """Weights have a gradient and do not move.

    The finding says why: they are in no optimizer, the model does not register them, their optimizer never steps,
    the gradient is cleared before the step, or the update is rounded away. Trained weights that are in no optimizer
    while the rest learns are `info`, since that is one way to freeze them.
    """
    if not t.stream["optimizer"]:
        yield from _never_stepped(t)
        return
    yield from _cleared(t)
    yield from _left_out(t)
    yield from _rounded_away(t)


def _never_stepped(t: Training) -> Iterator[Finding]:
    moved, graded = t.parameter("update_norm"), (t.parameter("grad_norm") > 0).any()
    if not graded.any() or moved.isna().all().all() or (moved > 0).any().any():
        return
    # A few backward passes alone are a saliency map or a check of the gradients.
    has_optimizer = (t.weights["holder"] == "other").any()
    stepped = any(other.stream["optimizer"] and other.stream["model"] == t.stream["model"] for other in t.others)
    if stepped or t.length < (2 if has_optimizer else 10) or t.resumed:
        return
    yield Finding(
        CRITICAL if has_optimizer or signs.from_scratch(t) else INFO,
        None,
        t.first_step,
        f"In {wording.count(t.length, 'backward pass').replace('passs', 'passes')} the weights got a gradient, but no "
        "optimizer stepped and nothing moved them.",
        "call optimizer.step(), with its parentheses, after the backward pass.",
    )


def _cleared(t: Training) -> Iterator[Finding]:
    names = t.weights.index[t.weights["trained"]]
    made = t.parameter("backward_grad_norm")[names] > 0
    gone = made & ((t.parameter("grad_norm")[names] == 0) | (t.parameter("grad_state")[names] == "none"))
    names = names[(made.any() & (gone == made).all()).to_numpy()]
    if names.empty:
        return
    layers, everything = t.layers_of(names), len(names) == made.any().sum()
    yield Finding(
        CRITICAL if everything else INFO,  # clearing some is a way to freeze them
        layers[0],
        gone.index[gone.any(axis=1)][0],
        f"The backward pass gives {'the weights' if everything else wording.layers(layers)} a gradient, and it is gone "
        "by the time that the optimizer steps.",
        "call zero_grad() before the backward pass or after the step, not between them.",
        layers,
    )


def _left_out(t: Training) -> Iterator[Finding]:
    rows, norms = t.weights, t.parameter("grad_norm")
    # Keras computes no gradient for weights that were frozen when the model was compiled.
    graded = (norms.iloc[-1:] > 0).any() | (t.stream["framework"] != "pytorch" and rows["ran"].ne(0))
    waiting = (rows["holder"] == "other") & (t.length >= _TURNS) & (not any(o.stream["optimizer"] for o in t.others))
    moved = t.parameter("weight_norm").iloc[-3:].nunique() > 1  # by hand, or as a running mean
    rows = rows[rows["trainable"].eq(True) & graded & ((rows["holder"] == "none") | waiting) & ~moved]
    if rows.empty or len(norms) < 2:
        return
    layers = t.layers_of(rows.index)
    orphans = t.weights[t.weights["trained"] & ~t.weights["registered"].eq(True)]
    fix = "give them to the optimizer. If they should stay fixed, freeze them, which also saves their gradients' cost."
    if (rows["holder"] == "other").all():
        why, fix = "their optimizer never steps", "call step() on each optimizer."
    elif len(orphans) and t.parameter("grad_state")[orphans.index].iloc[-1].eq("none").all():
        why = "the optimizer holds the weights of a layer that they replaced"
        fix = "build the optimizer after the last change to the model."
    elif not rows["registered"].eq(True).any():
        why = "they are not among the parameters of the model that the optimizer was given"
        fix = "register them (nn.Parameter, nn.ModuleList or nn.ModuleDict, not a plain list), or add them to it."
    elif t.stream["framework"] == "keras":
        why = "the training step does not apply one to them"
        fix = "compile the model again after changing `trainable`, and pass all trainable weights to the optimizer."
    else:
        why = "they are in no optimizer"
    # Weights that were trained before may be fixed on purpose: a backbone, a teacher, a perceptual loss.
    matrices = rows.index[rows["matrix"]]
    random = bool(signs.untouched(t).reindex(matrices).mean() > 0.5) and not t.resumed
    slip = len(orphans) or (rows["holder"] == "other").any() or t.stream["framework"] == "keras"
    stray = (~rows["registered"].eq(True) & rows["ran"].isna()).any()
    harmful = random or slip or stray or (len(matrices) and signs.from_scratch(t) and signs.struggling(t, 0.5))
    message = f"The weights of {wording.layers(layers)} are trainable and feed the loss, but do not move: {why}."
    yield Finding(WARNING if harmful else INFO, layers[0], _unheld_since(t, rows.index), message, fix, layers)


def _unheld_since(t: Training, names: pd.Index) -> int:
    return int(t.weights.loc[names, "step"].min())


def _rounded_away(t: Training) -> Iterator[Finding]:
    names = t.matrices[t.weights.loc[t.matrices, "dtype"].isin(_HALF_PRECISION)]
    rate = t.taken["lr"].astype(float)
    stalled = t.parameter("stalled_fraction")[names]
    stalled = stalled[~(rate.reindex(stalled.index) < rate.max() / 2)]
    if names.empty or len(stalled) < 5 or not t.lasted(20):
        return
    sizes = t.weights.loc[names, "size"]
    overall = (stalled * sizes).sum(axis=1) / (stalled.notna() * sizes).sum(axis=1)
    # Updates also shrink below the resolution as a run converges; that is no fault.
    early = overall[overall.index <= t.first_step + t.length / 4]
    if early.median() > 0.75 and not signs.gain(t) > 0.9:
        layers = t.layers_of(names)
        yield Finding(
            WARNING,
            layers[0],
            overall.index[overall > 0.75][0],
            f"On each step {wording.share(overall.median())} of the weights that have a gradient do not move: the "
            f"update is smaller than {t.weights.at[names[0], 'dtype']} can hold.{wording.loss_course(t)}",
            "keep the weights in float32 and use autocast or a mixed-precision policy, or raise the learning rate.",
            layers,
        )


@rule(
    "stale-gradient",
    rank=20,
    explains="lr-too-high exploding-gradient gradient-spike dead-units saturated-units zero-gradient lr-regression "
    "gradient-regression",
)
def stale_gradient(t: Training) -> Iterator[Finding]:
    """The optimizer is given an old gradient: it is never cleared, or it is computed once and never again."""
    carried = t.parameter("carried_grad_norm")[t.weights.index[t.weights["trained"]]].dropna(how="all")
    names = carried.columns[(carried > 0).all()] if len(carried) and t.stream["optimizer"] else []
    norm = t.finite("grad_norm")
    if len(names) and not t.taken["backward_passes"].iloc[1:].eq(0).all():
        layers = t.layers_of(names)
        course = f"Their norm went from {num(norm.iloc[0])} to {num(norm.iloc[-1])}." if len(norm) else ""
        whose = "The gradients" if len(names) >= (carried > 0).any().sum() > 0.8 * carried.shape[1] else None
        yield Finding(
            WARNING,
            None if whose else layers[0],
            carried.index[0],
            f"{whose or f'The gradients of {wording.layers(layers)}'} are never cleared, so each step applies the sum "
            f"of all those before it. {course}",
            "call optimizer.zero_grad() once for each step.",
            layers,
        )
        return
    same = (norm == norm.shift()) & (norm > 0)
    if len(norm) < 3 or not same.iloc[-1]:
        return
    onset = signs.since(same)
    passes, loss = t.taken.loc[onset:, "backward_passes"], t.loss.loc[onset:]
    # A loss that is linear in the weights has a constant gradient too, but it falls.
    improving = len(loss) > 1 and loss.iloc[-1] < loss.iloc[0]
    travelled = signs.updates(t).loc[onset:].median() * len(passes)
    unknown = not passes.gt(0).any() or (len(loss) > 1 and loss.nunique() == 1)
    if passes.eq(0).all() or (unknown and len(passes) >= 5 and not improving and travelled > 0.01):
        yield Finding(
            CRITICAL,
            None,
            onset,
            f"The same gradient, of norm {num(norm.iloc[-1])}, has been applied {len(passes) + 1:,} times in a row "
            "while the weights moved on. It is not being computed again.",
            "move the forward and the backward pass inside the loop that applies the gradient.",
        )


@rule("over-clipped", rank=100, explains="lr-too-low vanishing-gradient")
def over_clipped(t: Training) -> Iterator[Finding]:
    """Clipping cuts the gradient so far that the weights hardly move, and the loss shows it.

    Clipping on every step is no fault while the updates keep their size, as they do under Adam.
    """
    kept = (t.finite("clipped_grad_norm") / t.finite("grad_norm")).dropna()
    update = signs.updates(t).median()
    # Unclipped, the updates would have been of a usual size.
    if len(kept) < len(t.taken) / 2 or not (kept.median() < 0.2 and update < 1e-3 and update / kept.median() > 1e-4):
        return
    if signs.struggling(t, 0.5) and (signs.from_scratch(t) or kept.median() < 0.01):
        yield Finding(
            WARNING,
            None,
            kept.index[kept < 0.2][0],
            f"Clipping cuts the gradient's norm from {num(t.finite('grad_norm').median())} to "
            f"{num(t.finite('clipped_grad_norm').median())}, so a step moves the weights by only {num(update)} of "
            f"their size.{wording.loss_course(t)}",
            "raise the clipping threshold. With a loss scaler, call scaler.unscale_(optimizer) before clipping.",
        )


@rule(
    "weight-collapse",
    rank=110,
    explains="vanishing-gradient dead-units zero-gradient lr-too-low lr-too-high gradient-regression",
)
def weight_collapse(t: Training) -> Iterator[Finding]:
    """Weight decay or a penalty drives the weights towards zero, and the model does not learn."""
    norms = t.parameter("weight_norm")[t.matrices]
    if len(norms) < 5:
        return
    left = norms / norms.iloc[0].replace(0, np.nan)
    typical, last = signs.median(left, axis=1), signs.median(signs.recent(left, t, 0.1))
    # Under a penalty the loss falls with the weights, so its fall proves nothing.
    harmed = signs.struggling(t, 0.5 if last.median() < 0.4 else 0.25)
    if not (last.median() < 0.7 and harmed) and not (last.median() < 0.03 and not signs.gain(t) > 0.7):
        return
    layers, decay = t.layers_of(last.index[last < 0.7]), t.weights.loc[t.matrices, "weight_decay"].max()
    cause = f"a weight decay of {num(decay)}" if decay > 0 else "a decay or a penalty in the loss"
    yield Finding(
        WARNING,
        layers[0],
        typical.index[typical < 0.9][0] if (typical < 0.9).any() else t.first_step,
        f"The weights of {wording.layers(layers)} have shrunk to {wording.share(last.median())} of their size: {cause} "
        f"outweighs the gradient.{wording.loss_course(t)}",
        "lower the weight decay or the penalty, tenfold to begin with.",
        layers,
    )


@rule("weights-reset", rank=10, explains="gradient-spike lr-too-high init-regression gradient-regression")
def weights_reset(t: Training) -> Iterator[Finding]:
    """Weights that were restored or trained have been initialised again.

    Either a checkpoint that fits the model was loaded and is not in it at the first step, or the weights lose all
    likeness to themselves between two steps. The last good checkpoint is the one that was loaded.
    """
    for event in t.events_of(Event.RESET)[:1]:
        yield Finding(
            WARNING,
            event.layer,
            event.step,
            f"A checkpoint was loaded, but {wording.share(event.value)} of its weight matrices are not in the model "
            "that trains. They were initialised again, or loaded into another model.",
            "initialise first and restore last, and restore into the very model that is trained.",
        )
        return
    names = t.matrices[t.weights.loc[t.matrices, "size"] >= 64]
    likeness, moved = t.parameter("weight_similarity")[names], signs.updates(t)
    lost = (likeness.abs() < 0.35) & (likeness.shift() > 0.9)
    resets = lost.index[lost.sum(axis=1) >= max(1, len(names) / 2)]
    for step in resets:
        earlier = int(likeness.index[likeness.index.get_loc(step) - 1])
        rate, loss = t.taken["lr"].loc[earlier:step], t.loss.loc[earlier:step]
        # Large updates scramble the weights too, but leave them larger than they began.
        size = signs.median((t.parameter("weight_norm")[names] / t.parameter("weight_norm")[names].cummax().shift()).T)
        if moved.loc[earlier:step].max() > 0.2 or rate.max() > 2 * rate.min() or size[step] > 1.3:
            continue
        onset = int(loss.diff().idxmax()) if len(loss) > 1 else step
        before, after = t.loss.loc[: onset - 1].tail(10).median(), t.loss.loc[onset:].head(3).median()
        layers = t.layers_of(names[lost.loc[step]])
        yield Finding(
            INFO if after <= 1.3 * before and len(resets) == 1 else WARNING,
            layers[0],
            onset,
            f"The weights of {wording.layers(layers)} were replaced by unrelated ones, and the loss went from "
            f"{num(before)} to {num(after)}.",
            "look for an initialiser, reset_parameters() or a model that is built again inside the loop.",
            layers,
        )
        return
