"""Tells whether two models are the same one, by the shapes of their weights: names and wrappers do not count."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..records import Role
from .history import History
from .wording import share

_ALIKE = 0.7  # share of the weight matrices, so that one more layer is still the same model
# A few more features, or a vocabulary that grew, leave the task as it was.
_SAME_INPUTS, _SAME_OUTPUTS = 0.8, 0.92


class Architecture(NamedTuple):
    shapes: tuple[tuple[str, int], ...]  # of the weight matrices, each with its count
    inputs: int | None  # features, where the first layer is a dense one
    outputs: int | None

    @property
    def key(self) -> str:
        return hashlib.sha256(repr(self.shapes).encode()).hexdigest()[:12]

    @property
    def size(self) -> int:
        return sum(count * math.prod(map(int, filter(None, shape.split("x")))) for shape, count in self.shapes)


def architecture_of(histories: Sequence[History]) -> Architecture:
    """Of the models that these train. One that has several optimizers counts once."""
    by_model: dict[str, Counter[str]] = defaultdict(Counter)
    for history in histories:
        weights = history.weights
        shapes = weights["shape"][weights["matrix"]] if weights["matrix"].any() else weights["shape"]
        by_model[history.stream["model"]] |= Counter(shapes)
    weights, inputs, outputs = histories[0].weights, None, None
    if len(matrices := weights[weights["matrix"] & weights["ran"].ne(0)]):
        first, last = matrices.iloc[0], matrices.iloc[-1]
        inputs = int(first["fan_in"]) if first["role"] == Role.DENSE and first["fan_in"] > 0 else None
        outputs = int(last["size"] // last["fan_in"]) if last["fan_in"] > 0 else None
    return Architecture(tuple(sorted(sum(by_model.values(), Counter()).items())), inputs, outputs)


def likeness(ours: Architecture, theirs: Architecture) -> float:
    """Share of the weight matrices that they have in common."""
    counts = dict(theirs.shapes)
    common = sum(min(count, counts.get(shape, 0)) for shape, count in ours.shapes)
    return 2 * common / max(sum(count for _, count in ours.shapes) + sum(counts.values()), 1)


def other_task(ours: Architecture, theirs: Architecture) -> str | None:
    """How their inputs or outputs differ, if they do."""
    if ours.shapes == theirs.shapes:
        return None
    for name, limit in (("outputs", _SAME_OUTPUTS), ("inputs", _SAME_INPUTS)):
        here, there = getattr(ours, name), getattr(theirs, name)
        if here and there and min(here, there) < limit * max(here, there):
            return f"it has {there:,} {name}, and this run's model has {here:,}"
    return None


@lru_cache(maxsize=4096)
def difference(ours: Architecture, theirs: Architecture) -> str | None:
    """Why a run of `theirs` is no baseline for one of `ours`. None if they can be compared."""
    if ours.shapes != theirs.shapes and (alike := likeness(ours, theirs)) < _ALIKE:
        return f"only {share(alike)} of its weight matrices have the shapes of this run's, where {_ALIKE:.0%} must"
    return other_task(ours, theirs)
