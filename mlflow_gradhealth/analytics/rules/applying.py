"""Rules about the gradient that the optimizer is given: an old one, or one that clipping has cut too far."""

from collections.abc import Iterator

import pandas as pd

from .. import features, wording
from ..features import HALF_LEARNT
from ..findings import CRITICAL, WARNING, Evidence, Finding, Stage
from ..history import History
from ..wording import num
from .registry import rule

_REPEATS = 5  # steps with the very same gradient, where backward passes cannot be counted
_FEWEST_STEPS = 3  # to show a gradient that repeats
_TRAVELLED = 0.01  # of their size: weights that have moved this far would have another gradient
_WHOLE_MODEL = 0.8  # share of the parameters, above which a finding names no layer
_CUT, _CUT_TO_NOTHING = 0.2, 0.01  # shares of the gradient's norm that clipping leaves
_SMALL, _TINY = 1e-3, 1e-4  # updates against the weights, where 0.001 to 0.01 is usual


@rule("stale-gradient", Stage.GRAPH, Evidence.CERTAIN)
def stale_gradient(h: History) -> Iterator[Finding]:
    """The optimizer is given an old gradient: it is never cleared, or it is computed once and never again."""
    if finding := _never_cleared(h) or _never_recomputed(h):
        yield finding


def _never_cleared(h: History) -> Finding | None:
    carried = h.parameter("carried_grad_norm")[h.trained].dropna(how="all")
    if carried.empty or not h.stream["optimizer"] or h.taken["backward_passes"].iloc[1:].eq(0).all():
        return None
    if (names := carried.columns[(carried > 0).all()]).empty:
        return None
    layers, norm = h.layers_of(names), h.finite("grad_norm")
    everything = len(names) >= (carried > 0).any().sum() > _WHOLE_MODEL * carried.shape[1]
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


def _never_recomputed(h: History) -> Finding | None:
    norm = h.finite("grad_norm")
    same = (norm == norm.shift()) & (norm > 0)
    if len(norm) < _FEWEST_STEPS or not same.iloc[-1]:
        return None
    onset = features.since(same)
    passes = h.taken.loc[onset:, "backward_passes"]
    if passes.eq(0).all() or _looks_replayed(h, onset, passes):
        return Finding(
            CRITICAL,
            None,
            onset,
            f"The same gradient, of norm {num(norm.iloc[-1])}, has been applied {len(passes) + 1:,} times in a row "
            "while the weights moved on. It is not being computed again.",
            "move the forward and the backward pass inside the loop that applies the gradient.",
        )
    return None


def _looks_replayed(h: History, onset: int, passes: pd.Series) -> bool:
    """Where the count of backward passes proves nothing: the weights have moved on, and the loss has not fallen."""
    loss = h.loss.loc[onset:]
    uncounted = not passes.gt(0).any() or (len(loss) > 1 and loss.nunique() == 1)
    # A loss that is linear in the weights has a constant gradient too, but it falls.
    improving = len(loss) > 1 and loss.iloc[-1] < loss.iloc[0]
    travelled = features.updates(h).loc[onset:].median() * len(passes)
    return uncounted and len(passes) >= _REPEATS and not improving and travelled > _TRAVELLED


@rule("over-clipped", Stage.OPTIMIZER)
def over_clipped(h: History) -> Iterator[Finding]:
    """Clipping cuts the gradient so far that the weights hardly move, and the loss shows it.

    Clipping on every step is no fault while the updates keep their size, as they do under Adam.
    """
    kept = (h.finite("clipped_grad_norm") / h.finite("grad_norm")).dropna()
    update = features.updates(h).median()
    if len(kept) < len(h.taken) / 2 or not kept.median() < _CUT:
        return
    starved = update < _SMALL and update / kept.median() > _TINY  # unclipped, they would have been of a usual size
    harmed = starved and features.struggling(h, below=HALF_LEARNT)
    if harmed and (features.from_scratch(h) or kept.median() < _CUT_TO_NOTHING):
        yield Finding(
            WARNING,
            None,
            kept.index[kept < _CUT][0],
            f"Clipping cuts the gradient's norm from {num(h.finite('grad_norm').median())} to "
            f"{num(h.finite('clipped_grad_norm').median())}, so a step moves the weights by only {num(update)} of "
            f"their size.{wording.loss_course(h)}",
            "raise the clipping threshold. With a loss scaler, call scaler.unscale_(optimizer) before clipping.",
        )
