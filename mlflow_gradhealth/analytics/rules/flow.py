"""Rules about where the gradient does not get to."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ...records import INPUT, Curve, Event, Role
from .. import signs, wording
from ..findings import CRITICAL, INFO, WARNING, Finding
from ..training import Training
from .registry import rule

_FLAT_OPERATIONS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floor_divide", "rint")


def _lasting(t: Training, holds: pd.DataFrame, fewest: int) -> tuple[pd.Index, int]:
    """The columns for which a condition has always held, or else for long of late, and since which step."""
    if len(holds) >= fewest and holds.all().any():
        return holds.columns[holds.all()], int(holds.index[0])
    # Routing and stochastic depth leave a layer out for some steps by chance.
    late = signs.recent(holds, t, 0.1)
    late = holds.iloc[-max(len(late), 6) :]
    names = holds.columns[late.all()] if len(holds) > 6 else holds.columns[:0]
    return names, signs.since(holds[names].all(axis=1)) if len(names) else 0


def _on_the_trunk(t: Training, names: pd.Index) -> bool:
    """Whether these parameters are the model's main path, and not a side branch such as a pooler or an idle expert."""
    trained = t.weights[t.weights["trained"] & t.weights["ran"].ne(0)]
    placed = trained[trained["depth"].notna() | trained["matrix"]]
    if placed.empty:
        return len(names) == len(trained)
    hit = placed.index.isin(names)
    first = placed["layer"] == placed["layer"].iloc[0]
    return bool(hit[first].all() or placed["size"][hit].sum() > placed["size"].sum() / 2)


def _boundary(t: Training, last: str, reached: pd.Series) -> str:
    """Where the gradient stops on its way back. `reached` says of each activation whether it got there."""
    order = list(t.layers.index[~t.layers["idle"]])
    if last not in order:
        return f"after {last}"
    later = order[order.index(last) + 1 :]
    weighted = set(t.weights["layer"][(t.parameter("grad_norm").iloc[-1] > 0).to_numpy()])
    beyond = next((name for name in later if reached.get(name, False) or name in weighted), None)
    before = ([last, *later])[later.index(beyond) if beyond else len(later)]
    if reached.get(last, False):
        return f"inside {last}"
    return f"between {before} and {beyond}, or inside {beyond}" if beyond else f"between {before} and the loss"


@rule("disconnected", rank=31, explains="lr-too-low vanishing-gradient dead-units")
def disconnected(t: Training) -> Iterator[Finding]:
    """A trainable layer runs and gets no gradient: it is detached, wrapped in a new tensor, or not differentiable.

    The finding names the boundary. A layer that never runs, or a small side branch that does not feed the loss, is
    `info`.
    """
    # Weights that the model has let go of, and a gradient that the script cleared, are for `not-updated`.
    trained = t.weights.index[t.weights["trained"] & (t.weights["registered"].eq(True) | t.weights["depth"].notna())]
    missing = t.parameter("grad_state")[trained] == "none"
    cleared = (missing & (t.parameter("backward_grad_norm")[trained] > 0)).any()
    names, onset = _lasting(t, missing.loc[:, ~cleared], 1)
    if names.empty or t.taken["backward_passes"].eq(0).all():
        return
    rows = t.weights.loc[names]
    rows = rows.assign(ran=rows["ran"].mask(rows["layer"].map(t.ran_last) == 0, 0.0))  # an expert that fell out of use
    everything = len(names) == len(trained)
    running = names if everything else names[(rows["ran"] == 1) | (rows["ran"].isna() & rows["matrix"])]
    seen = everything or bool(t.weights.loc[running, "ran"].eq(1).any())
    whole = [n for n in t.layers_of(running) if t.weights.index[t.weights["layer"] == n].isin(names).all()]
    torn = running[t.weights.loc[running, "matrix"] & t.weights.loc[running, "role"].ne(Role.OTHER)]
    torn = torn[~t.weights.loc[torn, "layer"].isin(whole)]
    weight = rows.loc[running, "size"].sum() / t.weights.loc[trained, "size"].sum()
    harmful = _on_the_trunk(t, running) or len(torn) or (len(whole) > 1 and weight > 0.3)
    harmful = harmful or (weight > 0.1 and signs.struggling(t))
    if len(running) and harmful and (seen or signs.struggling(t, 0.7) or _leading(t, running)):
        layers = t.layers_of(running)
        reached = t.activation("grad_state").isin(["finite", "zero"]).iloc[-1:].any()
        yield Finding(
            CRITICAL if everything else WARNING,
            layers[-1],
            onset,
            f"No gradient reaches {wording.layers(layers)}, though {'they run' if len(layers) > 1 else 'it runs'} and "
            f"should be trained. The path from the loss is cut {_boundary(t, layers[-1], reached)}.",
            "look there for detach(), stop_gradient, no_grad, .item(), .numpy(), argmax, a comparison, a value wrapped "
            "in a new tensor, or re-entrant checkpointing. If these weights should stay fixed, freeze them.",
            layers,
        )
    else:
        layers = t.layers_of(names)
        idle = "They are never called" if onset == t.first_step else "They are no longer called"
        why = "Nothing uses their output" if len(running) else idle
        message = f"No gradient reaches the weights of {wording.layers(layers)}. {why}, which may be meant."
        yield Finding(INFO, layers[0], onset, message, "remove or freeze them, if they are not needed.", layers)


def _leading(t: Training, names: pd.Index) -> bool:
    """Without sight of the forward pass: whether they are the first of the model's weights."""
    return len(t.matrices) > 0 and t.matrices[0] in names


@rule("zero-gradient", rank=190, explains="lr-too-low vanishing-gradient")
def zero_gradient(t: Training) -> Iterator[Finding]:
    """The gradient arrives, and is exactly zero from some operation back: a rounding, a step, a norm over one feature.

    The finding names the operation where it was seen. A loss that has reached zero is no fault, and nor is a factor
    that starts at zero and moves.
    """
    norms = t.parameter("grad_norm")[t.weights.index[t.weights["trained"]]].dropna(axis=1, how="all")
    norms = norms.loc[:, ~(t.parameter("backward_grad_norm")[norms.columns].where(norms == 0) > 0).any()]
    loss, rate = t.loss.reindex(norms.index), t.taken["lr"].reindex(norms.index)
    norms = norms[~(loss.abs() <= 0.02 * abs(t.start_loss)) & ~(rate == 0)]
    events = t.events_of(Event.ZERO_GRADIENT)
    certain = any(event.operation in _FLAT_OPERATIONS for event in events)
    few = 3 if t.finished else 8
    # A recurrent matrix has no gradient while the state is zero, so one step proves it only for the whole model.
    if (
        t.finished
        and t.length < few
        and 2 * (norms == 0).to_numpy().sum() >= norms.size
        and not (t.initial["weight_norm"][t.initial["matrix"]] == 0).any()
    ):
        few = 1
    # Rounding leaves a trace where the mathematics gives zero.
    flat = _flattened(t)
    behind = t.weights.loc[norms.columns, "depth"] < (t.layers.index.get_loc(flat) if flat else -1)
    trace = behind & (signs.median(norms) < 1e-3 * norms.max(axis=1).median())
    names, onset = _lasting(t, (norms == 0) | trace, 1 if certain or trace.any() else few)
    if names.empty or not (_on_the_trunk(t, names) or (certain and t.weights.loc[names, "matrix"].any())):
        return
    if onset > t.first_step and signs.gain(t) > 0.9:
        return
    layers = t.layers_of(names)
    event = _blocker(t, events, layers[-1], onset)
    reached = (t.activation("grad_norm") > 0).iloc[-1:].any()
    if event:
        after = f" after {event.layer}" if event.layer else ""
        where = f"The operation {event.operation}{after} takes a gradient and passes back zero."
    elif flat:
        where = f"The output of {flat} is the same whatever its input."
    else:
        where = f"It becomes zero {_boundary(t, layers[-1], reached)}."
    yield Finding(
        CRITICAL if t.matrices.isin(names).all() else WARNING,
        layers[-1],
        onset,
        f"The gradient is zero in {wording.layers(layers)}, so nothing is learnt there. {where}",
        "replace that operation with a smooth one, or pass the gradient around it: x + (f(x) - x).detach(). A norm "
        "needs more than one feature.",
        layers,
    )


def _flattened(t: Training) -> str | None:
    """A norm layer that turns an input which varies into an output which does not."""
    rows = t.first_pass[t.first_pass["samples"] > 1]
    spread = rows["unit_range"]
    flat = (rows["role"] == Role.NORM) & (rows["units"] == 1) & (spread < 1e-3 * spread.shift())
    return next(iter(rows.index[flat]), None)


def _blocker(t: Training, events: list[Any], last: str, onset: int) -> Any:
    depth = {name: place for place, name in enumerate(t.layers.index)}
    near = [e for e in events if e.step >= onset and depth.get(e.next_layer, len(depth)) >= depth.get(last, 0)]
    latest = [event for event in near if event.step == near[-1].step]
    return next((e for e in latest if e.operation in _FLAT_OPERATIONS), latest[0] if latest else None)


@rule("gradient-bottleneck", rank=60, explains="vanishing-gradient lr-too-low dead-units")
def gradient_bottleneck(t: Training) -> Iterator[Finding]:
    """Nearly all of a wide layer's units get no gradient on each step, because of what follows it.

    The usual cause is a max over the channels where one over positions was meant. Ordinary pooling, dead units, a
    router among experts and an output layer of which few entries are used do not count.
    """
    dense = t.matrices[t.weights.loc[t.matrices, "role"].isin([Role.DENSE, Role.CONV])]
    idle = t.parameter("grad_zero_units")[dense].where(t.parameter("grad_norm")[dense] > 0)
    typical, at_first = signs.median(idle), signs.median(idle.iloc[:3])
    order = list(t.layers.index.drop(INPUT, errors="ignore"))
    selections = {event.layer: event for event in t.events_of(Event.SELECTION) if (event.value or 0) <= 1 / 16}
    dead = t.activation("dead_fraction")[signs.curved(t, Curve.RELU)].max()
    weighted, found = set(t.weights["layer"]), {}
    for name in typical.index[(typical >= 0.6) & (at_first >= 0.5)]:
        layer = t.layer_of(name)
        onward = order[order.index(layer) + 1 :] if layer in order else []
        until = next((place for place, other in enumerate(onward) if other in weighted), None)
        block = [layer, *onward[:until]]
        event = next((selections[other] for other in block if other in selections), None)
        switched_off = dead.reindex(block).max() > 0.5 * typical[name]
        if not switched_off and (event or (until is not None and typical[name] >= 0.9 and at_first[name] >= 0.9)):
            found[name] = event
    if not found:
        return
    name, event = next(iter(found.items()))
    layers, size = t.layers_of(list(found)), t.weights.at[name, "size"]
    alive = round(size * (1 - t.parameter("grad_zero_fraction")[name].loc[idle[name].first_valid_index()]))
    cause = f"The {event.operation} after it passes" if event else "What follows it, such as a max or a slice, passes"
    yield Finding(
        WARNING,
        layers[0],
        idle[name].first_valid_index(),
        f"On each step {wording.share(typical[name])} of the units of {wording.layers(layers)} get no gradient: "
        f"{alive:,} of the {size:,} entries for {name} are non-zero. {cause} the gradient to the few units it picks.",
        "check the axis. Pool over positions or time and keep the channels, or take the mean.",
        layers,
    )
