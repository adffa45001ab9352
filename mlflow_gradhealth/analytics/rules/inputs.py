"""The rule for the model's input."""

from collections.abc import Iterator

import numpy as np

from ...records import INPUT, Role
from .. import signs, wording
from ..findings import CRITICAL, WARNING, Finding
from ..training import Training
from ..wording import num
from .initial import OF_EXCESS
from .registry import rule

_FAINT, _FAINT_SPREAD, _LARGE = 0.02, 0.05, 15  # sizes of inputs, where about 1 is usual
_RESCALED = 5  # a size of outputs, below which a layer has dealt with large inputs
_NEARBY = 3  # layers within which a norm makes up for the scale


@rule("input-scale", rank=25, explains=f"{OF_EXCESS} init-too-large init-too-small")
def input_scale(t: Training) -> Iterator[Finding]:
    """The inputs are far too large, next to nothing, or all the same.

    Large inputs are no fault where the model rescales or normalises them itself.
    """
    if INPUT not in t.first_pass.index:
        return
    mean, std, peak, zeros = (t.activation(name)[INPUT].dropna() for name in ("mean", "std", "max", "zero_fraction"))
    size = np.hypot(mean, std).median()
    if std.empty:
        return
    constant = (std == 0).all() and t.first_pass.at[INPUT, "samples"] * t.first_pass.at[INPUT, "units"] > 1
    faint = (size < _FAINT or zeros.median() > 0.98) and std.median() < _FAINT_SPREAD
    if constant and (peak.max() == 0 or t.lasted(10)) and _constant_harms(t):
        message = f"Every value of the input is {num(mean.iloc[0])}, so there is nothing to learn from."
        advice = "print a batch. Integer division, or a cast to integers after scaling, leaves zeros."
        yield Finding(CRITICAL, INPUT, std.index[0], message, advice)
    elif faint and _faintness_harms(t):
        message = (
            f"The inputs are next to nothing: their standard deviation is {num(std.median())}, and "
            f"{wording.share(zeros.median())} are zero.{wording.loss_course(t)}"
        )
        yield Finding(WARNING, INPUT, std.index[0], message, "check that they are scaled once, in floating point.")
    elif size > _LARGE and (effect := _swamped(t, size)):
        message = f"The inputs reach {num(peak.max())}, with a mean of {num(mean.median())}. {effect}"
        advice = "scale them to about unit size: divide pixels by 255, and standardise other features."
        yield Finding(WARNING, INPUT, std.index[0], message, advice)


def _constant_harms(t: Training) -> bool:
    """A model may be fed a constant on purpose. Then it learns all the same, or has another input that varies."""
    output_varies = t.output is not None and t.first_pass.at[t.output, "unit_range"] > 1e-5
    return not signs.learnt(t, 0.9) and (not output_varies or signs.struggling(t, below=0.1))


def _faintness_harms(t: Training) -> bool:
    normalised = (t.first_pass.drop(index=INPUT)["role"].iloc[:_NEARBY] == Role.NORM).any()
    return not normalised and signs.struggling(t, below=0.5) and signs.from_scratch(t)


def _swamped(t: Training, size: float) -> str | None:
    """A sentence on what inputs of this size do to the first layer with a matrix, if they do harm."""
    rows, flat = t.first_pass.drop(index=INPUT), signs.flat_at_first(t)
    first = rows[rows.index.isin(t.weights["layer"][t.weights["matrix"]])].head(1)
    if first.empty or (rows["role"].loc[: first.index[0]] == Role.NORM).any():
        return None
    name, large = first.index[0], first["rms"].iloc[0] > size / 12
    if (rows["rms"].loc[:name].iloc[:-1] < _RESCALED).any():
        return None
    if len(flat) and flat.iloc[0] > 0.5 and (large or flat.index[0] == name):
        return f"That saturates {wording.share(flat.iloc[0])} of the outputs of {flat.index[0]}."
    if first["role"].iloc[0] == Role.RECURRENT and signs.struggling(t, below=0.8):
        return f"That holds the gates of {name} open or shut.{wording.loss_course(t)}"
    after = rows.loc[name:].iloc[1 : 1 + _NEARBY]
    if large and not (after["role"] == Role.NORM).any():
        return f"The outputs of {name} are of size {num(first['rms'].iloc[0])}, where about 1 is usual."
    return None
