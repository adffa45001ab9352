"""Decides which change of recipe a worse run is put down to."""

from enum import Enum

from . import outcome
from .comparison import BaselineComparison
from .findings import TOGETHER, Stage

_STRONG = 2.6  # a factor by which a change stands out as a cause beside another
_FAR_OFF = 20  # a factor in the learning rate


class Cause(Enum):
    RATE = "rate"
    INIT = "init"
    CONFIG = "config"  # something else, or several things
    NO_CHANGE = "no change"


def causes(c: BaselineComparison) -> set[Cause]:
    """Empty if the run is no worse, or if being worse is no fault of its."""
    if not (c.outcome and c.outcome.worse):
        return set()
    strengths = _suspects(c)
    if c.in_search:  # most of its trials are meant to lose
        lone = len(strengths) == 1 and not c.config_changes and not (c.step_change and c.init_change)
        return set(strengths) if lone else set()
    if not strengths:
        return {Cause.NO_CHANGE}
    if len(strengths) > 1 and (singled_out := _singled_out(c, strengths)):
        strengths = {cause: strengths[cause] for cause in singled_out}
    elif len(strengths) > 1:
        strengths = {Cause.CONFIG: 0.0}
    if Cause.CONFIG in strengths and _only_regularised(c):
        return set()
    return set(strengths)


def rate_is_graver(c: BaselineComparison) -> bool:
    """Where both changed: the learning rate is far off, and the run's own record finds no fault with its weights."""
    far_off = c.step_change is not None and c.step_change.strength >= _FAR_OFF
    return far_off and not any(row["stage"] == Stage.INITIALISATION for row in c.own)


def _suspects(c: BaselineComparison) -> dict[Cause, float]:
    """The changes that may be why, each with its strength."""
    step, init = c.step_change, c.init_change
    found = {Cause.CONFIG: max(change.strength for change in c.config_changes)} if c.config_changes else {}
    found |= {Cause.INIT: init.strength} if init else {}
    if step and step.step > c.since + TOGETHER:
        if not _was_worse_by(c, step.step):
            return {Cause.RATE: step.strength}  # it kept up until its rate changed
        step = step if step.ratio > 2 * _STRONG else None
    if any(row["stage"] < Stage.INITIALISATION for row in c.own):  # a fault of its own is the better explanation
        found = {cause: strength for cause, strength in found.items() if strength >= _STRONG}
        step = step if step and not step.effective and step.strength >= _STRONG else None
    return found | ({Cause.RATE: step.strength} if step else {})


def _was_worse_by(c: BaselineComparison, step: int) -> bool:
    key = outcome.measure_of([c.fit, *c.their_fits], c.criterion)
    score = outcome.score_of(c.fit, key) if key else None
    until = max((known for known in (score.steps if score else ()) if known <= step), default=None)
    before = outcome.of(c.fit, c.their_fits, c.criterion, until) if until else None
    return bool(before and before.worse)


def _singled_out(c: BaselineComparison, strengths: dict[Cause, float]) -> set[Cause]:
    """Of several changes, those that dwarf the others, or whose harm the run's own record shows."""
    strong = {cause for cause, strength in strengths.items() if strength >= _STRONG}
    slight = max((strength for strength in strengths.values() if strength < _STRONG), default=1.0)
    if strong and Cause.CONFIG not in strong and min(strengths[cause] for cause in strong) >= slight**2:
        return strong
    first = c.own[0]["rule"] if c.own else ""
    if c.step_change and first == ("lr-too-high" if c.step_change.ratio > 1 else "lr-too-low"):
        return strong & {Cause.RATE}
    return strong & {Cause.INIT} if first.startswith("init-") else set()


def _only_regularised(c: BaselineComparison) -> bool:
    """More dropout or weight decay is meant to raise the training loss."""
    assert c.outcome
    if not c.outcome.measure.startswith(outcome.TRAINING_LOSS) or c.outcome.ruined:
        return False
    others = [change for change in (c.step_change, c.init_change) if change]
    others += [change for change in c.config_changes if not change.regularises]  # type: ignore[misc]
    return any(change.regularises for change in c.config_changes) and all(one.strength < _STRONG for one in others)
