"""Healthy recipes and changes to them, on which comparison with a baseline is scored. Labels are model-labelled."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, replace

LR = frozenset({"lr-regression"})
INIT = frozenset({"init-regression"})
CONFIG = frozenset({"config-regression"})
GRADIENT = frozenset({"gradient-regression"})
HARMLESS: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Change:
    name: str
    train: Callable[[int], float]  # takes a seed, returns the final validation error
    verdict: frozenset[str]  # the rules that should warn; none for a harmless change
    held_out: bool = False  # never tune on these
    onset: int | None = None  # the first step affected, for a change that begins part-way


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Subject:
    name: str
    framework: str
    baseline: Callable[[int], float]
    changes: list[Change]
    prepare: Callable[[], object] = _nothing  # call before recording starts: it may train


def load(framework: str) -> list[Subject]:
    """The subjects of one framework, `torch` or `tf`, each with its held-out changes last."""
    if framework not in ("torch", "tf"):
        raise ValueError(f"framework must be 'torch' or 'tf', not {framework!r}")
    subjects = importlib.import_module(f"{__name__}.{framework}_changes").SUBJECTS
    held_out = importlib.import_module(f"{__name__}.{framework}_held_out").CHANGES
    return [
        replace(subject, changes=[*subject.changes, *(replace(c, held_out=True) for c in held_out[subject.name])])
        for subject in subjects
    ]
