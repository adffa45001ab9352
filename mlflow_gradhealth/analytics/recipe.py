"""What the user chose for one model and its optimizer, as recorded. Runs of one recipe differ by seed, fold or data."""

import math
import operator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..records import Event, Role
from .history import History
from .wording import num

BATCH, DECAY, DROPOUT, FROZEN = "batch size", "weight decay", "dropout", "frozen share of the weights"
_OPTIMIZER = "optimizer."
# Schedulers keep these in the optimizer, and the weight decay is read from every group.
_NO_CHOICES = ("initial_lr", "max_lr", "min_lr", "swa_lr", "weight_decay", "decoupled_weight_decay")
_AVERAGES = ("momentum", "beta", "alpha", "rho")  # these act through their distance from 1
_STRETCHES, _SCALES = 8, 12  # into which the schedule and the weight matrices are divided
_SAME_NUMBER, _SAME_RATE, _SAME_BATCH, _SAME_SCALE = 1.01, 1.05, 1.3, 1.15  # ratios
_SAME_SHAPE = 0.12  # of the peak rate


class Recipe(NamedTuple):
    optimizer: str
    settings: dict[str, float]  # empty in a record that is older than its signals
    layers: list[str] | None  # its nonlinearities, and whether it has norm layers
    peak: float | None  # of the learning rate
    groups: list[float]  # the parameter groups' rates over the first one's
    stretches: list[float]  # the mean rate in each part of the run, over the peak
    at_steps: list[float]  # the same at steps 0, 1, 3, 7 and so on
    scales: list[float]  # of the initial weights, by stretch of layers, as logarithms
    chance: float  # by how much those vary from seed to seed

    def same_as(self, other: "Recipe") -> bool:
        return self.same_rate(other) and self.same_init(other) and not changes(self, other)

    def same_rate(self, other: "Recipe") -> bool:
        if self.peak is None or other.peak is None:
            return True
        if (self.peak, self.groups) == (other.peak, other.groups):
            return self.same_schedule(other)
        ours, theirs = [self.peak, *self.groups], [other.peak, *other.groups]
        return len(ours) == len(theirs) and max(map(_ratio, ours, theirs)) < _SAME_RATE and self.same_schedule(other)

    def same_schedule(self, other: "Recipe") -> bool:
        """It may be stretched over another length of run, or end sooner."""
        if not (self.at_steps and other.at_steps):
            return True
        if _apart(self.at_steps[:1], other.at_steps[:1]) > _SAME_SHAPE:
            return False
        if len(self.at_steps) != len(other.at_steps) and _apart(self.at_steps, other.at_steps) < _SAME_SHAPE:
            return True
        return _apart(self.stretches, other.stretches) < _SAME_SHAPE

    def same_init(self, other: "Recipe") -> bool:
        if len(self.scales) != len(other.scales):
            return True  # then the architecture differs, and that is the change
        return _apart(self.scales, other.scales) < math.log(_SAME_SCALE) + self.chance

    @property
    def scale(self) -> float | None:
        """The typical initial weight."""
        return math.exp(sum(self.scales) / len(self.scales)) if self.scales else None

    def __str__(self) -> str:
        named = [f"{name} {num(self.settings[name])}" for name in (BATCH, DECAY, DROPOUT) if self.settings.get(name)]
        rate = [] if self.peak is None else [f"peak learning rate {num(self.peak)}"]
        return ", ".join([self.optimizer or "no optimizer", *rate, *named])


class Change(NamedTuple):
    name: str
    ours: str
    theirs: str
    strength: float  # a factor: 1 is no change, and infinity one that has no size
    regularises: bool = False  # it raises the training loss on purpose

    def __str__(self) -> str:
        return f"the {self.name} from {self.theirs} to {self.ours}"


def changes(ours: Recipe, theirs: Recipe) -> list[Change]:
    """Apart from the learning rate and the initial weights."""
    found = []
    if other_optimizer := ours.optimizer != theirs.optimizer:
        # The two differ only in how they decay the weights.
        slight = {ours.optimizer, theirs.optimizer} == {"Adam", "AdamW"}
        found.append(
            Change("optimizer", ours.optimizer or "none", theirs.optimizer or "none", 1 if slight else math.inf)
        )
    if ours.layers is not None and theirs.layers is not None and ours.layers != theirs.layers:
        here, there = (" and ".join(one.layers or ["linear"]) for one in (ours, theirs))
        found.append(Change("kinds of layer", here, there, math.inf))
    if ours.settings == theirs.settings or not (ours.settings and theirs.settings):
        return found
    for name in dict.fromkeys([*ours.settings, *theirs.settings]):
        in_both = name in ours.settings and name in theirs.settings
        if in_both or not (name in (BATCH, DROPOUT) or (other_optimizer and name.startswith(_OPTIMIZER))):
            found += _changed(name, ours.settings.get(name, 0.0), theirs.settings.get(name, 0.0))
    return found


def _changed(name: str, ours: float, theirs: float) -> list[Change]:
    if name in (DROPOUT, FROZEN):
        strength = 1 + 10 * abs(ours - theirs)
    elif any(word in name for word in _AVERAGES):
        strength = _ratio(1 - ours, 1 - theirs)
    else:
        strength = _ratio(ours, theirs)
    if strength < (_SAME_BATCH if name == BATCH else _SAME_NUMBER):
        return []
    label = name.replace(_OPTIMIZER, "optimizer's ")
    return [Change(label, num(ours), num(theirs), strength, name in (DECAY, DROPOUT) and ours > theirs)]


def _ratio(a: float, b: float) -> float:
    return 1.0 if a == b else max(a / b, b / a) if a * b > 0 else math.inf


def _apart(ours: list[float], theirs: list[float]) -> float:
    return 0.0 if ours == theirs else max(map(abs, map(operator.sub, ours, theirs)), default=0.0)


def planned_rates(h: History) -> pd.Series:
    """By step: the first group's learning rate, without the cuts of a plateau scheduler, which follow from the run."""
    rates = h.finite("lr")
    return rates.cummax() if h.events_of(Event.PLATEAU) else rates


def recipe_of(h: History) -> Recipe:
    rates, peak, groups = planned_rates(h), None, []
    stretches = at_steps = np.array([])
    if len(rates) and rates.max() > 0:
        peak, every = float(rates.max()), np.linspace(h.first_step, h.last_step, 32 * _STRETCHES)
        stretches = np.interp(every, rates.index, rates).reshape(_STRETCHES, -1).mean(axis=1) / peak
        at_steps = np.interp(h.first_step + 2 ** np.arange(h.length.bit_length()) - 1, rates.index, rates) / peak
        groups = _groups(h)
    layers = None
    if len(h.activations):
        layers = sorted({*h.layers["curve"].dropna(), *(["norm"] if (h.layers["role"] == Role.NORM).any() else [])})
    optimizer = h.stream["optimizer"].partition("#")[0]
    return Recipe(optimizer, _settings(h), layers, peak, groups, short(stretches), short(at_steps), *_scales(h))


def short(values: np.ndarray | list[float], digits: int = 3) -> list[float]:
    """So that a summary fits into a tag."""
    return [float(f"{value:.{digits}g}") for value in values]


def _groups(h: History) -> list[float]:
    by_parameter = h.parameter("lr")[h.trained].dropna(how="all")
    first = h.finite("lr").reindex(by_parameter.index)
    if not first.max() > 0:
        return []
    factors = sorted(set(short(by_parameter.loc[first.idxmax()].dropna().to_numpy() / first.max(), 2)))
    return sorted({factors[0], factors[-1]} - {1.0}) if factors else []


def _settings(h: History) -> dict[str, float]:
    signals = h.signals.dropna(subset="value").sort_values("step", kind="stable")
    if signals.empty:
        return {}
    first = signals.drop_duplicates(["layer", "name"])
    values = dict(zip(first["name"], first["value"], strict=True))
    settings = {}
    if "batch_size" in values:  # the largest, since an epoch's last batch is smaller
        samples = signals["value"][signals["name"] == "batch_size"].max() * values.get("processes", 1)
        settings[BATCH] = samples * max(np.nan_to_num(h.finite("backward_passes").median()), 1)
        settings[DROPOUT] = np.nan_to_num(first["value"][first["name"] == "dropout"].mean())
    weights = h.weights
    settings[DECAY] = np.nan_to_num(weights.loc[h.trained, "weight_decay"].astype(float).max())
    settings[FROZEN] = weights["size"][weights["trainable"].eq(False)].sum() / max(weights["size"].sum(), 1)
    for event in h.events_of(Event.PLATEAU)[:1]:
        settings |= {"plateau scheduler's factor": event.value, "plateau scheduler's patience": float(event.text)}
    for name, value in values.items():
        if value and name.startswith(_OPTIMIZER) and name.removeprefix(_OPTIMIZER) not in _NO_CHOICES:
            settings[name] = value
    return dict(zip(settings, short(list(settings.values()), 6), strict=True))


def _scales(h: History) -> tuple[list[float], float]:
    rows = h.initial[h.initial["matrix"]].sort_values("position").dropna(subset="weight_std")
    if rows.empty or h.first_step:
        return [], 0.0
    logs = np.log(np.hypot(rows["weight_std"], rows["weight_mean"].fillna(0)).clip(1e-9, 1e9).to_numpy(float))
    means = [part.mean() for part in np.array_split(logs, min(len(logs), _SCALES))]
    return short(means), round(3 / math.sqrt(rows["size"].min()), 3)
