"""What happened on one thread between two optimizer steps."""

from dataclasses import dataclass, field

from .inspection import Inspection
from .tensors import Number


@dataclass(slots=True)
class Clip:
    """Gradients of the parameters with these ids were multiplied by one factor, or had these norms before."""

    ids: list[int]
    factor: Number | None = None
    norms: list[Number] = field(default_factory=list)


@dataclass(slots=True, eq=False)
class Passes:
    count: int = 0
    losses: list[Number] = field(default_factory=list)
    scale: Number = 1.0  # of a loss scaler
    broken: bool = False  # a NaN or infinity is already known
    inspections: list[Inspection] = field(default_factory=list)
    backward_norms: dict[int, Number] = field(default_factory=dict)  # by parameter id
    clips: list[Clip] = field(default_factory=list)
    readers: set[int] = field(default_factory=set)  # one backward pass may serve several optimizers
