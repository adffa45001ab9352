"""The rule for steps that are too small, judged by the real updates and the loss and never by the rate's number."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from .. import signs, wording
from ..findings import WARNING, Finding
from ..training import Training
from ..wording import num
from .registry import rule

# Sizes of an update against the weights.
_USUAL, _SMALL, _TINY, _MINUTE, _STILL = 2e-3, 1e-3, 3e-4, 3e-5, 1e-6
_COLLAPSE = 100  # times below its peak, a rate has as good as ended


@rule("lr-too-low", rank=210)
def lr_too_low(t: Training) -> Iterator[Finding]:
    """The weights hardly move and the loss hardly falls, or a schedule ends the learning long before the run ends.

    Fine-tuning trained weights at a low rate, a warm-up and a decay at the end are no fault.
    """
    rates, moved = t.finite("lr"), signs.updates(t)
    if moved.empty or not t.lasted(30):
        return
    if collapse := _collapsed(t, rates):
        yield collapse
        return
    size = _usual_update(t, moved)
    warming = len(rates) > 2 and rates.iloc[-1] > 1.05 * rates.iloc[len(rates) * 3 // 4]
    stopped = size < _STILL and moved.max() < 10 * _STILL and signs.gain(t) < 0.1
    if not warming and (stopped or (signs.from_scratch(t) and _too_slow(t, size))):
        rate = f"At a learning rate of {num(rates.max())}, a" if len(rates) else "A"
        yield Finding(
            WARNING,
            None,
            t.first_step,
            f"{rate} step changes the weights by only {num(size)} of their size, where 0.001 to 0.01 is usual."
            f"{wording.loss_course(t)}",
            f"raise the learning rate, about {wording.times(min(_USUAL / size, 1e4))}." if size else "raise the rate.",
        )


def _usual_update(t: Training, moved: pd.Series) -> float:
    """Read off at even steps, since detail steps crowd at the start."""
    size = float(np.median(np.interp(np.linspace(t.first_step, t.last_step, 25), moved.index, moved)))
    return max(size, float(moved.iloc[:8].median()) / 10)  # updates that began well were slowed by something else


def _too_slow(t: Training, size: float) -> bool:
    """The smaller the updates, the less patience and the less harm it takes."""
    gain = signs.gain(t)
    if size < _MINUTE and gain < 0.5:
        return True
    if size < _TINY and t.lasted(signs.PATIENCE) and gain < 0.25:
        return True
    # Beside another model, as in a GAN, a level loss is usual.
    level, hardly_travelled = -0.05 < gain < 0.1 and not t.others, size * t.length < 0.3
    return size < _SMALL and t.lasted(3 * signs.PATIENCE) and level and hardly_travelled


def _collapsed(t: Training, rates: pd.Series) -> Finding | None:
    if rates.empty or not rates.iloc[-1] < rates.max() / _COLLAPSE:
        return None
    step, fading = signs.since(rates < rates.max() / _COLLAPSE), signs.since(rates < rates.max() / 2)
    early = step - t.first_step <= t.length * (0.5 if t.finished else 0.2)
    if not (early and signs.gain(t) < 0.85) or _decay_had_reason(t, t.loss.loc[:fading]):
        return None
    return Finding(
        WARNING,
        None,
        fading,
        f"The learning rate fell from {num(rates.max())} to under 1% of that by step {step}, and is now "
        f"{num(rates.iloc[-1])}. Learning stopped with it.{wording.loss_course(t)}",
        "check the schedule's unit: one meant for epochs may be stepped after each batch.",
    )


def _decay_had_reason(t: Training, loss: pd.Series) -> bool:
    """`loss` is from before the rate fell. It had stopped falling, or a fine-tuning has had its few steps."""
    earlier, later = loss.iloc[len(loss) // 2 : len(loss) * 3 // 4], loss.iloc[len(loss) * 3 // 4 :]
    noise = 2 * later.std() / np.sqrt(max(len(later), 1))
    plateau = len(loss) >= 60 and not earlier.mean() - later.mean() > noise
    return plateau or (len(loss) >= 20 and not signs.from_scratch(t))
