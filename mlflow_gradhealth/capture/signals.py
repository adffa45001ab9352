"""Statistics that are stored as rows of `(step, layer, name, value)`. A new one is a function here, and its test."""

from collections.abc import Callable, Iterable, Iterator
from numbers import Real
from typing import NamedTuple

from ..records import Row
from .readings import Detail

Values = Iterable[tuple[str, object]]  # each with its layer, which is empty for the whole model


class Signal(NamedTuple):
    name: str
    meaning: str
    values: Callable[[Detail], Values]
    on_change: bool  # stored when it differs from the last value, and not at every detail step
    family: bool  # `values` gives the last part of a name where others give a layer


SIGNALS: dict[str, Signal] = {}
# These choose a kernel, or have a column of their own.
_NO_SETTINGS = {"lr", "learning_rate", "foreach", "fused", "capturable", "differentiable"}


def signal(*, on_change: bool = False, family: bool = False) -> Callable[[Callable[[Detail], Values]], Signal]:
    """The function's name and docstring are those of the signal. Values that are no number are left out."""

    def define(values: Callable[[Detail], Values]) -> Signal:
        SIGNALS[values.__name__] = Signal(values.__name__, values.__doc__ or "", values, on_change, family)
        return SIGNALS[values.__name__]

    return define


def rows(detail: Detail, last: dict[tuple[str, str], float]) -> Iterator[Row]:
    """`last` holds the stream's values so far, and is updated."""
    for one in SIGNALS.values():
        for place, value in one.values(detail):
            layer, name = ("", f"{one.name}.{place}") if one.family else (place, one.name)
            if isinstance(value, Real) and not (one.on_change and last.get((layer, name)) == value):
                last[layer, name] = float(value)
                yield {"layer": layer, "name": name, "value": float(value)}


@signal(on_change=True)
def batch_size(detail: Detail) -> Values:
    """Samples in one forward pass of one process: the first dimension of the model's input."""
    yield "", detail.batch_size


@signal(on_change=True)
def processes(detail: Detail) -> Values:
    """Ranks in the distributed job; 1 outside one."""
    yield "", detail.processes


@signal(on_change=True)
def dropout(detail: Detail) -> Values:
    """The layer's dropout rate."""
    return ((layer.layer, layer.dropout) for layer in detail.layers)


@signal(on_change=True, family=True)
def optimizer(detail: Detail) -> Values:
    """Each numeric setting of the first parameter group, by the framework's name: `optimizer.betas.0`."""
    for name, value in detail.settings.items():
        if isinstance(value, (tuple, list)):
            yield from ((f"{name}.{index}", item) for index, item in enumerate(value))
        elif name not in _NO_SETTINGS:
            yield name, value
