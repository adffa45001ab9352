"""The rule for a gradient that jumps."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .. import features
from ..findings import INFO, WARNING, Finding, Stage
from ..history import History
from ..wording import num, times
from .registry import rule

_MEMORY = 200  # steps before it, whose largest gradient a spike must dwarf
_SPIKE = 10  # times that
_ABOVE_START = 3  # times the first gradients: those of a converged run are so small that any hard batch dwarfs them
_LARGE_UPDATE = 0.025  # against the weights, where 0.001 to 0.01 is usual
_FATAL_WITHIN = 50  # steps from a spike to a NaN that is put down to it
_STALLED = 0.02  # share of their earlier size that the updates have kept


@rule("gradient-spike", Stage.OPTIMIZER)
def gradient_spike(h: History) -> Iterator[Finding]:
    """The gradient jumps far above anything before it, in one step. It is `info` if the run recovers."""
    if (step := _first_spike(h)) is None:
        return
    norm, (severity, effect) = h.finite("grad_norm"), _aftermath(h, step)
    rows = h.parameters[h.parameters["step"] == step].dropna(subset="grad_norm")
    yield Finding(
        severity,
        rows.at[rows["grad_norm"].idxmax(), "layer"] if len(rows) else None,
        step,
        f"The gradient's norm jumped from about {num(norm.loc[: step - 1].tail(20).median())} to {num(norm[step])} in "
        f"one step. {effect}",
        "look at that step's batch for a corrupt sample, and clip the gradient's norm.",
    )


def _first_spike(h: History) -> int | None:
    """A step whose gradient is far above all before it, out of calm."""
    norm = h.finite("grad_norm")
    usual = norm.shift().rolling(_MEMORY, min_periods=10).max()
    jumps = norm.index[(norm > _SPIKE * usual) & (norm > _ABOVE_START * norm.iloc[:10].median()) & (usual > 0)]
    return next((int(step) for step in jumps[:3] if not _built_up(h, norm, step)), None)


def _built_up(h: History, norm: pd.Series, step: int) -> bool:
    """Too large a step leads up to its jump: the gradient climbs, the rate changes, or the updates are large."""
    earlier, rate = norm.loc[: step - 1].tail(_MEMORY), h.finite("lr").loc[:step].tail(20)
    climbing = earlier.tail(4).min() > earlier.iloc[:-4].quantile(0.9)
    large_updates = features.updates(h).loc[: step - 1].tail(2).min() > _LARGE_UPDATE
    return bool(climbing or rate.max() > 2 * rate.min() or large_updates)


def _aftermath(h: History, step: int) -> tuple[str, str]:
    """The spike's severity, and a sentence on what came of it."""
    before, final = features.loss_before(h, step), h.final_loss
    waited = len(h.loss.loc[step + 1 :]) >= (20 if h.finished else 200)
    if not (features.loss_is_progress(h) or h.broke):
        return INFO, "This kind of loss does not show whether it did harm."
    set_back = final > 1.5 * before and final > 0.1 * h.start_loss
    if waited and set_back:
        return WARNING, f"The loss was {num(before)} before it, and has only come back to {num(final)}."
    stuck_with_more_to_learn = final > 0.5 * before > 0.025 * h.start_loss
    if waited and stuck_with_more_to_learn and (kept := _pace_kept(h, step)) < _STALLED:
        return WARNING, f"Since then the updates are {times(1 / kept)} smaller, and the loss is still {num(final)}."
    if h.broke_at is not None and h.broke_at - step < _FATAL_WITHIN:
        return WARNING, "The run did not survive it."
    return INFO, "The run recovered." if waited else "It is too soon to tell whether it did harm."


def _pace_kept(h: History, step: int) -> float:
    """Late updates over those before the spike, at equal rates. Adam remembers a spike for thousands of steps."""
    moved = features.updates(h)
    rate = h.taken["lr"].reindex(moved.index).astype(float).fillna(1.0)
    pace = (moved / rate).replace(np.inf, np.nan)
    return features.recent(pace.loc[step + 1 :], h).median() / pace.loc[: step - 1].tail(5).median()
