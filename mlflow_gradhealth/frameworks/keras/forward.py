"""What is known of one forward pass: the layers that ran, their outputs, and what its operations gave away."""

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from ...capture.digest import ACTIVATION_SAMPLE, Digest
from ...records import INPUT, Event, Nonlinearity, Role, State
from . import kinds

LOGITS = "logits"


class Arrays(Protocol):
    """How a backend's variables and tensors are read."""

    def read(self, variables: Sequence[Any]) -> list[Any]:
        """Their values now, which a later update does not change."""

    def host(self, value: Any) -> np.ndarray: ...

    def digest(self, value: Any, unit_axis: int, limit: int) -> Digest | State: ...

    def sample(self, value: Any, limit: int) -> np.ndarray: ...


class Call(NamedTuple):
    layer: Any
    number: int  # of the last operation before it returned
    output: Any
    inputs: Any  # None, unless no other layer made the call


class Trail:
    """The calls of Keras layers, in the order in which they return."""

    def __init__(self, depth: int, clock: Callable[[], int] = int) -> None:
        self.calls: list[Call] = []
        self.depth, self.clock = depth, clock
        self.room = math.inf  # entries of outputs that it may still hold

    def add(self, layer: Any, output: Any, inputs: Any) -> None:
        if self.room < math.inf and inputs is None:
            self.room -= entries(output)
            output = output if self.room >= 0 else None
        self.calls.append(Call(layer, self.clock(), output, inputs))


@dataclass
class Point:
    """A layer's output, or a tensor named after a layer."""

    owner: int  # the id of a Keras layer, or the key of a bare variable
    number: int
    tensor: Any = None
    part: str = ""  # `INPUT`, `LOGITS`, or an activation function that follows a bare variable
    curve: Nonlinearity | None = None
    unit_axis: int = -1
    output: Digest | None = None
    grad: float | State = State.UNAVAILABLE


class Sighting(NamedTuple):
    """An event at the operation `number`."""

    kind: Event
    operation: str | None
    number: int
    value: float | None = None
    text: str | None = None


class Group(NamedTuple):
    """Bare variables that act as one layer: a kernel and the bias that is added to its result."""

    keys: list[int]
    kind: str
    role: Role
    scope: str  # the name scope of its operations


@dataclass
class Look:
    roots: list[weakref.ref[Any]] = field(default_factory=list)  # layers that no other layer called
    points: list[Point] = field(default_factory=list)
    groups: list[Group] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)
    batch_size: int | None = None
    opaque: bool = False  # it called a compiled function, so layers may have run unseen

    def digested(self, arrays: Arrays, values: Sequence[Any]) -> "Look":
        """A copy with digests in place of tensors. `values` has one entry for each point, or None."""
        points = []
        for point, value in zip(self.points, values, strict=True):
            found = None if value is None else arrays.digest(value, point.unit_axis, ACTIVATION_SAMPLE)
            points.append(replace(point, tensor=None, output=found if isinstance(found, Digest) else None))
        sizes = (int(value.shape[0]) for value in values if value is not None and len(value.shape))
        lists = {"sightings": list(self.sightings), "unseen": list(self.unseen)}
        return replace(self, points=points, batch_size=next(sizes, None), **lists)  # type: ignore[arg-type]


def entries(value: Any) -> int:
    """The size of a tensor that has its values; 0 for anything else."""
    shape = value._shape_tuple() if hasattr(value, "_numpy") else None
    return 0 if shape is None else math.prod(shape)


def first(value: Any, usable: Callable[[Any], bool]) -> Any:
    return next(iter(tensors_in(value, usable)), None)


def tensors_in(value: Any, usable: Callable[[Any], bool], depth: int = 3) -> list[Any]:
    if isinstance(value, (tuple, list, dict)):
        items = list(value.values()) if isinstance(value, dict) else value[:16]
        return [found for item in items for found in tensors_in(item, usable, depth - 1)] if depth else []
    return [value] if usable(value) else []


def edges(trail: Trail, usable: Callable[[Any], bool]) -> tuple[list[Any], list[Any]]:
    """The model's inputs and outputs."""
    outer = [call for call in trail.calls if call.inputs is not None]
    if not outer:
        return [], []
    return tensors_in(outer[0].inputs, usable), tensors_in(outer[-1].output, usable)


def look_at(trail: Trail, usable: Callable[[Any], bool]) -> Look:
    """Only a layer's first call keeps its tensor; the others serve to place events."""
    look, done, leading = Look(), set[tuple[int, str]](), False

    def add(layer: Any, number: int, tensor: Any, part: str = "") -> None:
        if tensor is not None and ((id(layer), part) in done or not len(tensor.shape)):
            tensor = None
        if tensor is not None:
            done.add((id(layer), part))
        axis = 1 if leading and tensor is not None and len(tensor.shape) > 2 else -1
        look.points.append(Point(id(layer), number, tensor, part, None if part else kinds.curve(layer), axis))

    for call in trail.calls:
        layer = call.layer
        if call.inputs is not None and not any(root() is layer for root in look.roots):
            look.roots.append(weakref.ref(layer))
            add(layer, 0, first(call.inputs, usable), INPUT)
        layout = kinds.channels_first(layer)
        leading = leading if layout is None else layout
        output = first(call.output, usable)
        if kinds.role(layer) in (Role.DENSE, Role.CONV) and usable(logits := getattr(output, "_keras_logits", None)):
            add(layer, call.number - 1, logits, LOGITS)
        if kinds.is_whole(layer) or layer._trainable_variables:
            add(layer, call.number, output)
    # Logits are of interest at the end of the model only.
    last = next((point.owner for point in reversed(look.points) if point.part != INPUT), None)
    look.points = [point for point in look.points if point.part != LOGITS or point.owner == last]
    return look
