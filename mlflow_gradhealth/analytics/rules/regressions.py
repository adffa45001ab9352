"""Rules that compare a run with its baselines. A warning needs a change and a worse run; a change alone is `info`."""

import math
from collections.abc import Iterator

import numpy as np

from .. import outcome, signs, wording
from ..contrast import Contrast
from ..findings import CRITICAL, INFO, TOGETHER, WARNING, Finding, Harm
from ..init_changes import InitChange
from ..step_changes import StepChange
from .registry import rule

_STRONG = 2.6  # a factor by which a change stands out as a cause beside another
_OWN_CAUSES = ("disconnected", "not-updated", "stale-gradient", "input-scale", "squashed-logits", "gradient-bottleneck")
_DEPARTS, _EARLY = math.log(2.5), 16  # a factor, and a number of detail steps
_DEPARTS_LATER = 2.6 * _DEPARTS  # once the losses part, the gradients do too, whatever the cause
_IF_MEANT = "nothing, if the change was meant."


def _severity(c: Contrast, blamed: bool) -> str:
    if not (blamed and c.outcome and c.outcome.worse):
        return INFO
    return CRITICAL if c.outcome.ruined or any(row["severity"] == CRITICAL for row in c.own) else WARNING


def _result(c: Contrast, severity: str) -> str:
    if c.outcome is None:
        return "Too few steps are shared to say whether that does harm."
    if severity != INFO:
        return f"At equal steps the {c.outcome}."
    if c.outcome.worse:
        return f"The {c.outcome}, but something else explains that better."
    return f"The run is {'better' if c.outcome.better else 'no worse'} for it: the {c.outcome}."


def _has_other_cause(c: Contrast) -> bool:
    return any(row["rule"] in _OWN_CAUSES for row in c.own)


def _stands(c: Contrast, change: StepChange | InitChange, rival: StepChange | InitChange | None) -> bool:
    """A strong change is blamed in any case, and a weak one if there is nothing better."""
    return change.strength >= _STRONG or not ((rival and rival.strength >= _STRONG) or _has_other_cause(c))


def _step_is_blamed(c: Contrast) -> bool:
    change, init = c.step_change, c.init_change
    if change is None or (change.effective and _has_other_cause(c)):
        return False
    if change.step > c.since + TOGETHER and _worse_by(c, change.step) and (init or _has_other_cause(c)):
        return change.strength >= 2 * _STRONG  # the run was already worse, and something else may be why
    return _stands(c, change, init)


def _init_is_blamed(c: Contrast) -> bool:
    change, step = c.init_change, c.step_change
    if change is None:
        return False
    if step and step.step > c.since + TOGETHER and not _worse_by(c, step.step):
        return False  # it kept up until its rate changed
    return _stands(c, change, step)


def _worse_by(c: Contrast, step: int) -> bool:
    before = outcome.by_training(c.training, c.baselines, min(step - 1, c.until), c.other_loss)
    return bool(before and before.worse)


@rule("lr-regression", rank=32, compares=True)
def lr_regression(c: Contrast) -> Iterator[Finding]:
    """The size of the steps differs from the baselines', and the run is worse.

    That covers a rate that is too high or too low, a lost warm-up, a schedule that goes wrong part-way, one parameter
    group, and the same rate with another real step, as when a loss is summed and not averaged under SGD.
    """
    if change := c.step_change:
        severity = _severity(c, _step_is_blamed(c))
        message = f"{change.text} {_result(c, severity)}"
        advice = change.advice if severity != INFO else _IF_MEANT
        layers = c.training.layers_of(c.training.weights.index)
        yield Finding(severity, change.layer, change.step, message, advice, () if change.layer else layers)


@rule("init-regression", rank=33, compares=True, harm=Harm.WEIGHTS)
def init_regression(c: Contrast) -> Iterator[Finding]:
    """The initial weights differ from the baselines' in scale or distribution, and the run is worse.

    That includes pretrained weights that were not loaded.
    """
    if change := c.init_change:
        severity = _severity(c, _init_is_blamed(c))
        advice = change.advice if severity != INFO else _IF_MEANT
        message = f"{change.text} {_result(c, severity)}"
        yield Finding(severity, change.layers[0], c.training.first_step, message, advice, change.layers)


@rule("gradient-regression", rank=230, compares=True, harm=Harm.WEIGHTS)
def gradient_regression(c: Contrast) -> Iterator[Finding]:
    """The run is worse, the gradients of some layers depart from the baselines', and neither the steps nor the
    initial weights explain it.

    Other data, another loss function or more regularisation move all layers together. A higher loss from those is
    `info`.
    """
    if not (c.outcome and c.outcome.worse) or _step_is_blamed(c) or _init_is_blamed(c):
        return
    t = c.training
    if departure := _departure(c, c.outcome.margin):
        layer, step, text = departure
    elif c.own:
        layer, step, text = c.own[0]["layer"], c.own[0]["step"], f"The baselines show no {c.own[0]['rule']}."
    elif c.outcome.ours <= max(c.outcome.theirs) + 2 * c.outcome.margin:
        return  # with nothing else to show for it, this may be an unlucky seed
    else:
        yield Finding(
            INFO,
            None,
            outcome.parted_at(t, c.baselines, c.until, c.outcome.margin),
            f"The {c.outcome}, but the steps, the initial weights and the gradient's flow are like the baselines'. "
            "Other data, another loss or more regularisation would do that.",
            "nothing, if such a change was meant. Else look at the data.",
        )
        return
    yield Finding(
        _severity(c, True),
        layer,
        step,
        f"{text} The steps and the initial weights do not explain it. At equal steps the {c.outcome}.",
        "look at what changed in the model or the loop around that layer, beginning with the differing parameters.",
    )


def _departure(c: Contrast, margin: float) -> tuple[str, int, str] | None:
    """The first layer and step at which the gradient departs, apart from a factor that all layers share."""
    t = c.training
    names = t.matrices
    logs = np.log(c.ratio("grad_norm")[names].clip(lower=1e-9)).replace(np.inf, np.nan).dropna(axis=1, how="all")
    if logs.shape[1] < 2 or logs.empty:
        return None
    decay = c.their_initial("weight_decay").max(axis=None)
    regularised = t.weights["weight_decay"].max() > 1.5 * np.nan_to_num(decay)
    # The last layer's gradient follows the loss alone, so it is the measure of the others.
    relative = logs.sub(logs.iloc[:, -1], axis=0)
    parted = outcome.parted_at(t, c.baselines, c.until, margin)
    windows = [(t.first_step, relative.iloc[:_EARLY], _DEPARTS)]
    if not regularised:
        windows.append((parted, relative.loc[parted:], _DEPARTS_LATER))
    for start, rows, limit in windows:
        typical = signs.median(rows).dropna()
        if len(rows) and len(typical) and typical.abs().max() > limit:
            name = typical.index[typical.abs() > limit][0]
            off = relative[name].loc[start:].abs() > limit
            step = start if start == t.first_step and len(rows) <= _EARLY else int(off.idxmax())
            text = (
                f"Against that of the last layer, the gradient of {name} is "
                f"{wording.against(math.exp(typical[name]) if typical[name] > -15 else 0.0)} the baselines'."
            )
            return t.layer_of(name), step, text
    return None
