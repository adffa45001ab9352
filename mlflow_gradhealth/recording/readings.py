"""What a framework hands to a `Stream`: host numbers only, never its tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..records import Curve, Role, State
from .digest import Digest


class Plan(NamedTuple):
    """What to measure at a step."""

    step: int
    detail: bool  # digests of parameters and activations
    probe: bool  # also the dearer look at the backward graph, which gives events


@dataclass(frozen=True)
class LayerInfo:
    """A row of `records.LAYERS`."""

    layer: str
    kind: str
    role: Role = Role.OTHER
    curve: Curve | None = None
    ran: bool | None = None


@dataclass(frozen=True)
class WeightInfo:
    """A row of `records.WEIGHTS`."""

    parameter: str
    layer: str
    shape: tuple[int, ...]
    dtype: str
    fan_in: int | None = None
    trainable: bool = True
    holder: str = "this"
    registered: bool = True
    weight_decay: float | None = None


@dataclass(slots=True)
class ParameterReading:
    parameter: str
    layer: str
    weight: Digest | State  # before the update; a state where there is no digest
    grad: Digest | State
    after: np.ndarray | None = None  # the weights after the update, at the positions of `weight.sample`
    lr: float | None = None
    backward_grad_norm: float | None = None
    carried_grad_norm: float | None = None


@dataclass(slots=True)
class ActivationReading:
    layer: str
    output: Digest
    curve: Curve | None = None
    grad_norm: float | State = State.UNAVAILABLE  # `State.NONE` if no gradient arrived


@dataclass(slots=True)
class StepReading:
    plan: Plan
    time: float
    names: Sequence[tuple[str, str]]  # (parameter, layer); pass the same object while it does not change
    norms: list[float | None] | None  # of each gradient in `names`; None for the list if they are unavailable
    loss: float | None = None
    lr: float | None = None
    norm_before_clipping: float | None = None  # if `norms` were taken after clipping
    norm_after_clipping: float | None = None  # if they were taken before
    skipped: bool = False
    input_non_finite: bool | None = None
    output_non_finite: bool | None = None
    backward_passes: int | None = None
    graph_size: int | None = None
    parameters: Sequence[ParameterReading] = ()
    activations: Sequence[ActivationReading] = ()
