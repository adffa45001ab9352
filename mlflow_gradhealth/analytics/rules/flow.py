"""Rules about a gradient that stops on its way back: it is missing, or it is exactly zero."""

from collections.abc import Iterator
from typing import Any

import pandas as pd

from ...records import Event, Role
from .. import signs, wording
from ..findings import CRITICAL, INFO, WARNING, Finding, Harm
from ..training import Training
from .registry import rule

_FLAT_OPERATIONS = ("round", "floor", "ceil", "trunc", "sign", "sgn", "heaviside", "floor_divide", "rint")
_BY_CHANCE = 6  # detail steps in a row for which routing or stochastic depth may leave a layer out
_SOME, _MUCH = 0.1, 0.3  # shares of the trained weights that are cut off
_SOLVED = 0.02  # share of the first loss, below which a gradient may well be zero
_ROUNDING = 1e-3  # of a usual size: the trace that rounding leaves where the mathematics gives zero


def _lasting(t: Training, holds: pd.DataFrame, fewest: int) -> tuple[pd.Index, int]:
    """The columns for which a condition has always held, or else for long of late, and since which step."""
    if len(holds) >= fewest and holds.all().any():
        return holds.columns[holds.all()], int(holds.index[0])
    late = signs.recent(holds, t, 0.1)
    late = holds.iloc[-max(len(late), _BY_CHANCE) :]
    names = holds.columns[late.all()] if len(holds) > _BY_CHANCE else holds.columns[:0]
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
    order = t.running_layers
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
    if len(running) and _cut_matters(t, running, names, trained) and (everything or _surely_runs(t, running)):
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


def _cut_matters(t: Training, cut: pd.Index, missed: pd.Index, trained: pd.Index) -> bool:
    """Whether `cut` is more than a small side branch. `missed` are all that get no gradient, running or not."""
    rows = t.weights.loc[cut]
    whole = [layer for layer in t.layers_of(cut) if t.weights.index[t.weights["layer"] == layer].isin(missed).all()]
    # A standard layer whose other parameters get a gradient is in use, so its matrix should get one too.
    torn = (rows["matrix"] & rows["role"].ne(Role.OTHER) & ~rows["layer"].isin(whole)).any()
    share = rows["size"].sum() / t.weights.loc[trained, "size"].sum()
    if torn or _on_the_trunk(t, cut):
        return True
    return bool((share > _MUCH and len(whole) > 1) or (share > _SOME and signs.struggling(t)))


def _surely_runs(t: Training, cut: pd.Index) -> bool:
    """Without sight of the forward pass, it takes poor learning, or that they are the first of the model's weights."""
    seen = t.weights.loc[cut, "ran"].eq(1).any()
    return bool(seen or signs.struggling(t, below=0.7) or (len(t.matrices) and t.matrices[0] in cut))


@rule("zero-gradient", rank=190, explains="lr-too-low vanishing-gradient", harm=Harm.WEIGHTS)
def zero_gradient(t: Training) -> Iterator[Finding]:
    """The gradient arrives, and is exactly zero from some operation back: a rounding, a step, a norm over one feature.

    The finding names the operation where it was seen. A loss that has reached zero is no fault, and nor is a factor
    that starts at zero and moves.
    """
    norms, events, flat = _telling_norms(t), t.events_of(Event.ZERO_GRADIENT), _flattened(t)
    certain = any(event.operation in _FLAT_OPERATIONS for event in events)
    behind = t.weights.loc[norms.columns, "depth"] < (t.layers.index.get_loc(flat) if flat else -1)
    trace = behind & (signs.median(norms) < _ROUNDING * norms.max(axis=1).median())
    names, onset = _lasting(t, (norms == 0) | trace, 1 if certain or trace.any() else _steps_to_prove(t, norms))
    if names.empty or not (_on_the_trunk(t, names) or (certain and t.weights.loc[names, "matrix"].any())):
        return
    if onset > t.first_step and signs.learnt(t, 0.9):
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


def _telling_norms(t: Training) -> pd.DataFrame:
    """Gradient norms, without the parameters and steps for which a zero has another cause."""
    norms = t.parameter("grad_norm")[t.trained].dropna(axis=1, how="all")
    cleared = (t.parameter("backward_grad_norm")[norms.columns].where(norms == 0) > 0).any()
    solved = t.loss.reindex(norms.index).abs() <= _SOLVED * abs(t.start_loss)
    paused = t.taken["lr"].reindex(norms.index) == 0
    return norms.loc[:, ~cleared][~solved & ~paused]


def _steps_to_prove(t: Training, norms: pd.DataFrame) -> int:
    """A recurrent matrix has no gradient while the state is zero, so one step proves it only for most of a model."""
    steps = signs.steps_to_wake(t)
    if not t.finished or t.length >= steps:
        return steps
    mostly_zero = 2 * (norms == 0).to_numpy().sum() >= norms.size
    starts_at_zero = (t.initial["weight_norm"][t.initial["matrix"]] == 0).any()
    return 1 if mostly_zero and not starts_at_zero else steps


def _flattened(t: Training) -> str | None:
    """A norm layer that turns an input which varies into an output which does not."""
    rows = t.first_pass[t.first_pass["samples"] > 1]
    spread = rows["unit_range"]
    flat = (rows["role"] == Role.NORM) & (rows["units"] == 1) & (spread < _ROUNDING * spread.shift())
    return next(iter(rows.index[flat]), None)


def _blocker(t: Training, events: list[Any], last: str, onset: int) -> Any:
    """The latest sighting of an operation that passed back zero, no earlier in the model than the layer `last`."""
    depth = {name: place for place, name in enumerate(t.layers.index)}
    near = [e for e in events if e.step >= onset and depth.get(e.next_layer, len(depth)) >= depth.get(last, 0)]
    latest = [event for event in near if event.step == near[-1].step]
    return next((e for e in latest if e.operation in _FLAT_OPERATIONS), latest[0] if latest else None)
