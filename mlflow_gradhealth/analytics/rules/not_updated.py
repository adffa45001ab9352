"""The rule for weights that have a gradient and do not move."""

from collections.abc import Iterator

import pandas as pd

from .. import signs, wording
from ..findings import CRITICAL, INFO, WARNING, Finding
from ..training import Training
from .registry import rule

_HALF_PRECISION = ("bfloat16", "float16")
_TURNS = 25  # steps in which every optimizer that is used has had a turn
_STALLED = 0.75  # share of the weights whose update is rounded away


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
        f"In {wording.count(t.length, 'backward pass')} the weights got a gradient, but no "
        "optimizer stepped and nothing moved them.",
        "call optimizer.step(), with its parentheses, after the backward pass.",
    )


def _cleared(t: Training) -> Iterator[Finding]:
    names = t.trained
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
    rows = _unheld(t)
    if rows.empty or len(t.parameter("grad_norm")) < 2:
        return
    layers, (why, fix) = t.layers_of(rows.index), _why_left_out(t, rows)
    message = f"The weights of {wording.layers(layers)} are trainable and feed the loss, but do not move: {why}."
    yield Finding(WARNING if _by_mistake(t, rows) else INFO, layers[0], int(rows["step"].min()), message, fix, layers)


def _unheld(t: Training) -> pd.DataFrame:
    """The rows of `weights` that feed the loss, and that no optimizer which steps holds."""
    rows = t.weights
    # Keras computes no gradient for weights that were frozen when the model was compiled.
    graded = (t.parameter("grad_norm").iloc[-1:] > 0).any() | (t.stream["framework"] != "pytorch" and rows["ran"].ne(0))
    others_step = any(other.stream["optimizer"] for other in t.others)
    waiting = (rows["holder"] == "other") & (t.length >= _TURNS and not others_step)
    moved = t.parameter("weight_norm").iloc[-3:].nunique() > 1  # by hand, or as a running mean
    return rows[rows["trainable"].eq(True) & graded & ((rows["holder"] == "none") | waiting) & ~moved]


def _orphans(t: Training) -> pd.Index:
    """The weights that the optimizer holds and the model does not list."""
    return t.weights.index[t.weights["trained"] & ~t.weights["registered"].eq(True)]


def _why_left_out(t: Training, rows: pd.DataFrame) -> tuple[str, str]:
    """The cause, and the advice."""
    if (rows["holder"] == "other").all():
        return "their optimizer never steps", "call step() on each optimizer."
    if len(orphans := _orphans(t)) and t.parameter("grad_state")[orphans].iloc[-1].eq("none").all():
        return (
            "the optimizer holds the weights of a layer that they replaced",
            "build the optimizer after the last change to the model.",
        )
    if not rows["registered"].eq(True).any():
        return (
            "they are not among the parameters of the model that the optimizer was given",
            "register them (nn.Parameter, nn.ModuleList or nn.ModuleDict, not a plain list), or add them to it.",
        )
    if t.stream["framework"] == "keras":
        return (
            "the training step does not apply one to them",
            "compile the model again after changing `trainable`, and pass all trainable weights to the optimizer.",
        )
    return (
        "they are in no optimizer",
        "give them to the optimizer. If they should stay fixed, freeze them, which also saves their gradients' cost.",
    )


def _by_mistake(t: Training, rows: pd.DataFrame) -> bool:
    """Weights that were trained before may be fixed on purpose: a backbone, a teacher, a perceptual loss."""
    matrices = rows.index[rows["matrix"]]
    random = signs.untouched(t).reindex(matrices).mean() > 0.5 and not t.resumed
    slip = len(_orphans(t)) or (rows["holder"] == "other").any() or t.stream["framework"] == "keras"
    stray = (~rows["registered"].eq(True) & rows["ran"].isna()).any()
    harmed = len(matrices) and signs.from_scratch(t) and signs.struggling(t, below=0.5)
    return bool(random or slip or stray or harmed)


def _rounded_away(t: Training) -> Iterator[Finding]:
    names = t.matrices_where("dtype", *_HALF_PRECISION)
    rate = t.taken["lr"].astype(float)
    stalled = t.parameter("stalled_fraction")[names]
    stalled = stalled[~(rate.reindex(stalled.index) < rate.max() / 2)]  # not in a warm-up or a decay
    if names.empty or len(stalled) < 5 or not t.lasted(20):
        return
    sizes = t.weights.loc[names, "size"]
    overall = (stalled * sizes).sum(axis=1) / (stalled.notna() * sizes).sum(axis=1)
    # Updates also shrink below the resolution as a run converges; that is no fault.
    early = overall[overall.index <= t.first_step + t.length / 4]
    if early.median() > _STALLED and not signs.learnt(t, 0.9):
        layers = t.layers_of(names)
        yield Finding(
            WARNING,
            layers[0],
            overall.index[overall > _STALLED][0],
            f"On each step {wording.share(overall.median())} of the weights that have a gradient do not move: the "
            f"update is smaller than {t.weights.at[names[0], 'dtype']} can hold.{wording.loss_course(t)}",
            "keep the weights in float32 and use autocast or a mixed-precision policy, or raise the learning rate.",
            layers,
        )
