"""Tells whether the weights that a script loaded are the ones that it goes on to train."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .statistics import correlation

SAMPLE_LIMIT = 256
_SAME = 0.98  # correlation; leaves room for a cast to half precision
_UNRELATED = 0.5


class Sample(NamedTuple):
    """`values` is `flat[:: sample_stride(size, SAMPLE_LIMIT)]`."""

    shape: tuple[int, ...]
    values: np.ndarray


@dataclass
class Load:
    number: int
    fingerprint: str
    samples: Mapping[str, Sample]
    step: int | None
    run_id: str | None  # of the run that saved it
    in_use: Callable[[], bool]  # whether another model, such as a teacher, has run with these weights
    applied: bool = False
    resumed_attempt: int | None = None


@dataclass
class Outcome:
    restored: Load | None = None
    lost: str | None = None  # fingerprint of a checkpoint that fits the model and is not in it
    share: float | None = None
    layer: str | None = None


def likeness(loaded: Mapping[str, Sample], current: Mapping[str, Sample]) -> dict[str, float]:
    """Correlation of each current matrix with the loaded one of the same shape and name, prefixes aside."""
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for name, sample in loaded.items():
        by_shape.setdefault(sample.shape, []).append(name)
    matrices = {name: sample for name, sample in current.items() if len(sample.shape) > 1} or current
    result = {}
    for name, sample in matrices.items():
        twins = [loaded[other] for other in by_shape.get(sample.shape, ()) if _same_name(name, other)]
        if twins:
            result[name] = max(_similarity(twin.values, sample.values) for twin in twins)
    return result


def _same_name(a: str, b: str) -> bool:
    return a == b or a.endswith((f".{b}", f"/{b}")) or b.endswith((f".{a}", f"/{a}"))


def _similarity(a: np.ndarray, b: np.ndarray) -> float:
    if np.array_equal(a, b, equal_nan=True):
        return 1.0
    with np.errstate(all="ignore"):
        return correlation(a, b) or 0.0


def examine(loads: list[Load], current: Mapping[str, Sample]) -> Outcome:
    outcome = Outcome()
    for load in reversed(loads):
        scores = likeness(load.samples, current)
        kept = sum(score > _SAME for score in scores.values())
        gone = [name for name, score in scores.items() if score < _UNRELATED]
        # A new head on a loaded body is ordinary fine-tuning.
        if scores and kept >= len(scores) / 2:
            load.applied = True
            return Outcome(restored=load)
        if gone and len(gone) > len(scores) / 2 and not (outcome.lost or load.applied or load.in_use()):
            layer = gone[0].rpartition("/" if "/" in gone[0] else ".")[0] or gone[0]
            outcome = Outcome(lost=load.fingerprint, share=len(gone) / len(scores), layer=layer)
    return outcome
