"""Rules about the gradient's size, through the depth of the model and through time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from ...records import INPUT, Curve, Event, Role
from .. import signs, wording
from ..findings import INFO, WARNING, Finding
from ..training import Training
from ..wording import num, times
from .registry import rule


def _by_depth(t: Training, until: float) -> pd.Series:
    """By layer: the typical gradient of its matrices against their size, up to a step."""
    names = t.matrices[t.weights.loc[t.matrices, "role"] != Role.EMBEDDING]
    norms = (t.parameter("grad_norm")[names] / t.parameter("weight_norm")[names]).loc[:until]
    typical = signs.median(norms.where((norms > 0) & np.isfinite(norms))).dropna()
    return typical.groupby(t.weights.loc[typical.index, "layer"], sort=False).max()


def _slope(profile: pd.Series) -> float:
    """First layer over last, if the change is gradual. One jump is a layer that starts small on purpose."""
    if len(profile) < 4:
        return 1.0
    logs = np.log(profile.to_numpy())
    total = logs[0] - logs[-1]
    return float(np.exp(total)) if np.abs(np.diff(logs)).max() < 0.7 * abs(total) else 1.0


@rule("vanishing-gradient", rank=200, explains="lr-too-low")
def vanishing_gradient(t: Training) -> Iterator[Finding]:
    """The gradient shrinks on its way back, through the layers or along a sequence, and the model does not learn."""
    if not t.lasted(signs.PATIENCE):
        return
    profile = _by_depth(t, t.first_step + 3)
    ratio = _slope(profile)
    first_half = t.until(t.first_step + t.length // 2)
    harmed = signs.struggling(t, 0.5 if ratio < 1e-3 else 0.15) or (ratio < 1e-3 and signs.struggling(first_half, 0.1))
    if ratio < 0.03 and harmed and (ratio < 1e-3 or _still(t, profile)):
        sigmoids = (t.layers["curve"] == Curve.SIGMOID).sum()
        yield Finding(
            WARNING,
            profile.index[0],
            t.first_step,
            f"The gradient fades on its way back through {len(profile)} layers: against the weights' size it is "
            f"{times(1 / ratio)} smaller in {profile.index[0]} than in {profile.index[-1]}.{wording.loss_course(t)}",
            ("replace the sigmoids with ReLU, GELU or tanh, " if sigmoids > 1 else "use He initialisation, ")
            + "or add norm layers or residual connections.",
            list(profile.index[profile < 0.1 * profile.iloc[-1]]),
        )
    elif (chain := _recurrence(t)) and chain.value < 1e-5 and signs.struggling(t, 0.05) and _still(t, profile):
        yield Finding(
            WARNING,
            chain.next_layer or chain.layer,
            t.first_step,
            f"The gradient fades along the sequence: the first of its {chain.text} positions gets {num(chain.value)} "
            f"of what the last one gets.{wording.loss_course(t)}",
            "use a gated cell or attention, start the recurrent matrix orthogonal, or shorten the sequence.",
        )


def _recurrence(t: Training) -> Any:
    """The typical sighting of a gradient that passes one matrix many times."""
    chains = sorted(
        (event for event in t.events_of(Event.RECURRENCE) if event.value is not None), key=lambda e: e.value
    )
    return chains[len(chains) // 2] if chains else None


def _still(t: Training, profile: pd.Series) -> bool:
    """Whether the fade is what holds learning up: the last layer takes steps of a usual size."""
    last = t.matrices[t.weights.loc[t.matrices, "layer"].isin(profile.index[-1:])]
    return bool(t.parameter("update_ratio")[last].max(axis=1).median() > 1e-4)


@rule("exploding-gradient", rank=115, explains="lr-too-high gradient-spike dead-units saturated-units zero-gradient")
def exploding_gradient(t: Training) -> Iterator[Finding]:
    """The gradient grows through the depth or along a sequence, enough to harm learning.

    This is about the model. Where too large a step sets it off, the finding is `lr-too-high`.
    """
    norm = t.finite("grad_norm")
    if norm.empty:
        return
    advice = "add norm layers, use a gated or tanh cell in place of a ReLU one, or clip the gradient's norm."
    sizes = t.first_pass["rms"].replace(np.inf, np.nan).dropna()
    start = max(sizes.get(INPUT, 1.0), 1.0)
    if len(sizes) and sizes.max() > 100 * start and t.start_loss > 30 and signs.fresh(t).mean() > 0.5:
        layer = sizes.index[sizes > 10 * start][0]
        message = (
            f"At the first step the activations grow to {num(sizes.max())}, beginning in {layer}, and the gradient's "
            f"norm is {num(norm.iloc[0])}.{wording.loss_course(t)}"
        )
        yield Finding(WARNING, layer, t.first_step, message, advice)
        return
    profile = _by_depth(t, t.first_step + 3)
    if (ratio := _slope(profile)) > 100 and (signs.struggling(t, 0.5) or t.broke_at is not None):
        message = (
            f"The gradient grows on its way back through {len(profile)} layers: against the weights' size it is "
            f"{times(ratio)} larger in {profile.index[0]} than in {profile.index[-1]}.{wording.loss_course(t)}"
        )
        yield Finding(
            WARNING, profile.index[0], t.first_step, message, "add residual connections, or use fewer layers."
        )
        return
    yield from _along_the_sequence(t, norm, advice)


def _along_the_sequence(t: Training, norm: pd.Series, advice: str) -> Iterator[Finding]:
    names = t.matrices[t.weights.loc[t.matrices, "role"] == Role.RECURRENT]
    if not (signs.struggling(t, 0.5) or t.broke_at is not None):
        return
    first = next(
        (e for e in t.events_of(Event.RECURRENCE) if e.step <= t.first_step + 1 and (e.value or 0) > 100), None
    )
    if first:
        message = (
            f"The gradient grows along the sequence: the first of its {first.text} positions gets {times(first.value)} "
            f"what the last one gets.{wording.loss_course(t)}"
        )
        yield Finding(WARNING, first.next_layer or first.layer, t.first_step, message, advice)
    if first or names.empty:
        return
    inside = t.parameter("grad_norm")[names].max(axis=1)
    outside = t.parameter("grad_norm")[t.matrices.difference(names)].max(axis=1)
    unbounded = t.activation("max").reindex(columns=t.layers_of(names)).max(axis=1).reindex(inside.index) > 100
    wild = inside.index[(inside > 100 * outside) & (inside > 10) | unbounded & (inside > 30 * norm.iloc[:5].median())]
    # Under steps this large any model would blow up.
    if len(wild) and not signs.updates(t).loc[: wild[0] - 1].median() > 0.05 and signs.raised_at(t) is None:
        layer = t.layer_of(t.parameter("grad_norm")[names].loc[wild[0]].idxmax())
        course = wording.loss_course(t) if t.broke_at is None else ""
        message = f"The gradient grows along the sequence in {layer}: its norm reaches {num(norm.max())}.{course}"
        yield Finding(WARNING, layer, wild[0], message, advice)


def _first_spike(t: Training) -> int | None:
    """A step whose gradient is far above all before it, out of calm. Too large a step builds up to one instead."""
    norm = t.finite("grad_norm")
    usual = norm.shift().rolling(200, min_periods=10).max()
    for step in norm.index[(norm > 10 * usual) & (norm > 3 * norm.iloc[:10].median()) & (usual > 0)][:3]:
        earlier, rate = norm.loc[: step - 1].tail(200), t.finite("lr").loc[:step].tail(20)
        restless = earlier.tail(4).min() > earlier.iloc[:-4].quantile(0.9) or rate.max() > 2 * rate.min()
        if not (restless or signs.updates(t).loc[: step - 1].tail(2).min() > 0.025):
            return int(step)
    return None


@rule("gradient-spike", rank=112, explains="lr-too-high lr-too-low dead-units saturated-units zero-gradient")
def gradient_spike(t: Training) -> Iterator[Finding]:
    """The gradient jumps far above anything before it, in one step. It is `info` if the run recovers."""
    if (step := _first_spike(t)) is None:
        return
    norm, loss = t.finite("grad_norm"), t.loss
    before, after = loss.loc[: step - 1].tail(20).median(), loss.loc[step + 1 :]
    moved = signs.updates(t)
    # Adam remembers the spike, and takes tiny steps for thousands more.
    rate = t.taken["lr"].reindex(moved.index).astype(float).fillna(1.0)
    pace = (moved / rate).replace(np.inf, np.nan)
    slowed = signs.recent(pace.loc[step + 1 :], t).median() / pace.loc[: step - 1].tail(5).median()
    waited = len(after) >= (20 if t.finished else 200)
    if waited and t.final_loss > 1.5 * before and t.final_loss > 0.1 * t.start_loss:
        severity, effect = (
            WARNING,
            f"The loss was {num(before)} before it, and has only come back to {num(t.final_loss)}.",
        )
    elif waited and slowed < 0.02 and t.final_loss > 0.5 * before > 0.025 * t.start_loss:
        severity = WARNING
        effect = f"Since then the updates are {times(1 / slowed)} smaller, and the loss is still {num(t.final_loss)}."
    elif t.broke_at is not None and t.broke_at - step < 50:
        severity, effect = WARNING, "The run did not survive it."
    else:
        severity, effect = INFO, "The run recovered." if waited else "It is too soon to tell whether it did harm."
    rows = t.parameters[t.parameters["step"] == step].dropna(subset="grad_norm")
    yield Finding(
        severity,
        rows.at[rows["grad_norm"].idxmax(), "layer"] if len(rows) else None,
        step,
        f"The gradient's norm jumped from about {num(norm.loc[: step - 1].tail(20).median())} to {num(norm[step])} in "
        f"one step. {effect}",
        "look at that step's batch for a corrupt sample, and clip the gradient's norm.",
    )
