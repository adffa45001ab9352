"""The rule for steps that are too small, judged by the real updates and the loss and never by the rate's number."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .. import features, wording
from ..findings import WARNING, Evidence, Finding, Stage
from ..history import History
from ..wording import num
from .registry import rule

# Sizes of an update against the weights.
_USUAL, _SMALL, _TINY, _MINUTE, _STILL = 2e-3, 1e-3, 3e-4, 3e-5, 1e-6
_COLLAPSE = 100  # times below its peak, a rate has as good as ended


@rule("lr-too-low", Stage.SYMPTOM, Evidence.BY_EXCLUSION)
def lr_too_low(h: History) -> Iterator[Finding]:
    """The weights hardly move and the loss hardly falls, or a schedule ends the learning long before the run ends.

    Fine-tuning trained weights at a low rate, a warm-up and a decay at the end are no fault.
    """
    rates, moved = h.finite("lr"), features.updates(h)
    if moved.empty or not h.lasted(30):
        return
    if collapse := _collapsed(h, rates):
        yield collapse
        return
    size = _usual_update(h, moved)
    warming = len(rates) > 2 and rates.iloc[-1] > 1.05 * rates.iloc[len(rates) * 3 // 4]
    stopped = size < _STILL and moved.max() < 10 * _STILL and features.gain(h) < 0.1
    if not warming and (stopped or (features.from_scratch(h) and _too_slow(h, size))):
        rate = f"At a learning rate of {num(rates.max())}, a" if len(rates) else "A"
        yield Finding(
            WARNING,
            None,
            h.first_step,
            f"{rate} step changes the weights by only {num(size)} of their size, where 0.001 to 0.01 is usual."
            f"{wording.loss_course(h)}",
            f"raise the learning rate, about {wording.times(min(_USUAL / size, 1e4))}." if size else "raise the rate.",
        )


def _usual_update(h: History, moved: pd.Series) -> float:
    """Read off at even steps, since detail steps crowd at the start."""
    size = float(np.median(np.interp(np.linspace(h.first_step, h.last_step, 25), moved.index, moved)))
    return max(size, float(moved.iloc[:8].median()) / 10)  # updates that began well were slowed by something else


def _too_slow(h: History, size: float) -> bool:
    """The smaller the updates, the less patience and the less harm it takes."""
    gain = features.gain(h)
    if size < _MINUTE and gain < 0.5:
        return True
    if size < _TINY and h.lasted(features.PATIENCE) and gain < 0.25:
        return True
    # Beside another model that trains, a level loss is usual.
    level, hardly_travelled = -0.05 < gain < 0.1 and not h.others, size * h.length < 0.3
    return size < _SMALL and h.lasted(3 * features.PATIENCE) and level and hardly_travelled


def _collapsed(h: History, rates: pd.Series) -> Finding | None:
    if rates.empty or not rates.iloc[-1] < rates.max() / _COLLAPSE:
        return None
    step, fading = features.since(rates < rates.max() / _COLLAPSE), features.since(rates < rates.max() / 2)
    early = step - h.first_step <= h.length * (0.5 if h.finished else 0.2)
    if not (early and features.gain(h) < 0.85) or _decay_had_reason(h, h.loss.loc[:fading]):
        return None
    return Finding(
        WARNING,
        None,
        fading,
        f"The learning rate fell from {num(rates.max())} to under 1% of that by step {step}, and is now "
        f"{num(rates.iloc[-1])}. Learning stopped with it.{wording.loss_course(h)}",
        "check the schedule's unit: one meant for epochs may be stepped after each batch.",
        stage=Stage.OPTIMIZER,
    )


def _decay_had_reason(h: History, loss: pd.Series) -> bool:
    """`loss` is from before the rate fell. It had stopped falling, or a fine-tuning has had its few steps."""
    earlier, later = loss.iloc[len(loss) // 2 : len(loss) * 3 // 4], loss.iloc[len(loss) * 3 // 4 :]
    noise = 2 * later.std() / np.sqrt(max(len(later), 1))
    plateau = len(loss) >= 60 and not earlier.mean() - later.mean() > noise
    return plateau or (len(loss) >= 20 and not features.from_scratch(h))
