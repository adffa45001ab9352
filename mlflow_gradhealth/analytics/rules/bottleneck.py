"""The rule for a gradient that reaches only a few of a layer's units."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ...records import INPUT, Event, Nonlinearity, Role
from .. import features, wording
from ..findings import WARNING, Finding, Stage
from ..history import History
from .registry import rule

_NARROW = 1 / 16  # share of its inputs that a max or top-k picks. Pooling over 2x2 or 3x3 picks more.
# Shares of a layer's units that get no gradient on a step.
_IDLE, _IDLE_AT_FIRST = 0.6, 0.5  # where a narrow selection is seen after it
_NEARLY_ALL = 0.9  # where none is
_DUE_TO_DEAD = 0.5  # share of the idle units: with more of them dead, that is why they are idle
_FIRST_STEPS = 3  # detail steps that show how it began


@rule("gradient-bottleneck", Stage.GRAPH)
def gradient_bottleneck(h: History) -> Iterator[Finding]:
    """Nearly all of a wide layer's units get no gradient on each step, because of what follows it.

    The usual cause is a max over the channels where one over positions was meant. Ordinary pooling, dead units, a
    router among experts and an output layer of which few entries are used do not count.
    """
    dense = h.matrices_where("role", Role.DENSE, Role.CONV)
    idle = h.parameter("grad_zero_units")[dense].where(h.parameter("grad_norm")[dense] > 0)
    typical = features.median(idle)
    if not (found := _choked(h, typical, features.median(idle.iloc[:_FIRST_STEPS]))):
        return
    name, event = next(iter(found.items()))
    layers, size = h.layers_of(list(found)), h.weights.at[name, "size"]
    alive = round(size * (1 - h.parameter("grad_zero_fraction")[name].loc[idle[name].first_valid_index()]))
    cause = f"The {event.operation} after it passes" if event else "What follows it, such as a max or a slice, passes"
    yield Finding(
        WARNING,
        layers[0],
        idle[name].first_valid_index(),
        f"On each step {wording.share(typical[name])} of the units of {wording.layers(layers)} get no gradient: "
        f"{alive:,} of the {size:,} entries for {name} are non-zero. {cause} the gradient to the few units it picks.",
        "check the axis. Pool over positions or time and keep the channels, or take the mean.",
        layers,
        reach=h.running_layers[: h.running_layers.index(layers[-1]) + 2] if layers[-1] in h.running_layers else layers,
    )


def _choked(h: History, typical: pd.Series, at_first: pd.Series) -> dict[str, Any]:
    """The weight matrices whose idle units are due to what follows them, each with the selection, if that was seen."""
    selections = {event.layer: event for event in h.events_of(Event.SELECTION) if (event.value or 0) <= _NARROW}
    dead = h.activation("dead_fraction")[features.ending_in(h, Nonlinearity.RELU)].max()
    found = {}
    for name in typical.index[(typical >= _IDLE) & (at_first >= _IDLE_AT_FIRST)]:
        block, hidden = _block(h, h.layer_of(name))
        event = next((selections[layer] for layer in block if layer in selections), None)
        switched_off = dead.reindex(block).max() > _DUE_TO_DEAD * typical[name]
        nearly_all = typical[name] >= _NEARLY_ALL and at_first[name] >= _NEARLY_ALL
        if not switched_off and (event or (hidden and nearly_all)):
            found[name] = event
    return found


def _block(h: History, layer: str) -> tuple[list[str], bool]:
    """The layer and those after it, short of the next that has weights; and whether there is such a next one."""
    order, weighted = list(h.layers.index.drop(INPUT, errors="ignore")), set(h.weights["layer"])
    onward = order[order.index(layer) + 1 :] if layer in order else []
    until = next((place for place, other in enumerate(onward) if other in weighted), None)
    return [layer, *onward[:until]], until is not None
