"""Rules about the gradient that the optimizer is given: an old one, or one that clipping has cut too far."""

from collections.abc import Iterator

import pandas as pd

from .. import signs, wording
from ..findings import CRITICAL, WARNING, Finding
from ..training import Training
from ..wording import num
from .registry import rule

_REPEATS = 5  # steps with the very same gradient, where backward passes cannot be counted
_CUT, _CUT_TO_NOTHING = 0.2, 0.01  # shares of the gradient's norm that clipping leaves
_SMALL, _TINY = 1e-3, 1e-4  # updates against the weights, where 0.001 to 0.01 is usual


@rule(
    "stale-gradient",
    rank=20,
    explains="lr-too-high exploding-gradient gradient-spike dead-units saturated-units zero-gradient lr-regression "
    "gradient-regression",
)
def stale_gradient(t: Training) -> Iterator[Finding]:
    """The optimizer is given an old gradient: it is never cleared, or it is computed once and never again."""
    if finding := _never_cleared(t) or _never_recomputed(t):
        yield finding


def _never_cleared(t: Training) -> Finding | None:
    carried = t.parameter("carried_grad_norm")[t.trained].dropna(how="all")
    if carried.empty or not t.stream["optimizer"] or t.taken["backward_passes"].iloc[1:].eq(0).all():
        return None
    if (names := carried.columns[(carried > 0).all()]).empty:
        return None
    layers, norm = t.layers_of(names), t.finite("grad_norm")
    everything = len(names) >= (carried > 0).any().sum() > 0.8 * carried.shape[1]
    whose = "The gradients" if everything else f"The gradients of {wording.layers(layers)}"
    course = f" Their norm went from {num(norm.iloc[0])} to {num(norm.iloc[-1])}." if len(norm) else ""
    return Finding(
        WARNING,
        None if everything else layers[0],
        carried.index[0],
        f"{whose} are never cleared, so each step applies the sum of all those before it.{course}",
        "call optimizer.zero_grad() once for each step.",
        layers,
    )


def _never_recomputed(t: Training) -> Finding | None:
    norm = t.finite("grad_norm")
    same = (norm == norm.shift()) & (norm > 0)
    if len(norm) < 3 or not same.iloc[-1]:
        return None
    onset = signs.since(same)
    passes = t.taken.loc[onset:, "backward_passes"]
    if passes.eq(0).all() or _looks_replayed(t, onset, passes):
        return Finding(
            CRITICAL,
            None,
            onset,
            f"The same gradient, of norm {num(norm.iloc[-1])}, has been applied {len(passes) + 1:,} times in a row "
            "while the weights moved on. It is not being computed again.",
            "move the forward and the backward pass inside the loop that applies the gradient.",
        )
    return None


def _looks_replayed(t: Training, onset: int, passes: pd.Series) -> bool:
    """Where the count of backward passes proves nothing: the weights have moved on, and the loss has not fallen."""
    loss = t.loss.loc[onset:]
    uncounted = not passes.gt(0).any() or (len(loss) > 1 and loss.nunique() == 1)
    # A loss that is linear in the weights has a constant gradient too, but it falls.
    improving = len(loss) > 1 and loss.iloc[-1] < loss.iloc[0]
    travelled = signs.updates(t).loc[onset:].median() * len(passes)
    return uncounted and len(passes) >= _REPEATS and not improving and travelled > 0.01


@rule("over-clipped", rank=100, explains="lr-too-low vanishing-gradient")
def over_clipped(t: Training) -> Iterator[Finding]:
    """Clipping cuts the gradient so far that the weights hardly move, and the loss shows it.

    Clipping on every step is no fault while the updates keep their size, as they do under Adam.
    """
    kept = (t.finite("clipped_grad_norm") / t.finite("grad_norm")).dropna()
    update = signs.updates(t).median()
    if len(kept) < len(t.taken) / 2 or not kept.median() < _CUT:
        return
    starved = update < _SMALL and update / kept.median() > _TINY  # unclipped, they would have been of a usual size
    if starved and signs.struggling(t, below=0.5) and (signs.from_scratch(t) or kept.median() < _CUT_TO_NOTHING):
        yield Finding(
            WARNING,
            None,
            kept.index[kept < _CUT][0],
            f"Clipping cuts the gradient's norm from {num(t.finite('grad_norm').median())} to "
            f"{num(t.finite('clipped_grad_norm').median())}, so a step moves the weights by only {num(update)} of "
            f"their size.{wording.loss_course(t)}",
            "raise the clipping threshold. With a loss scaler, call scaler.unscale_(optimizer) before clipping.",
        )
