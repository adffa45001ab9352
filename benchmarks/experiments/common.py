"""What an experiment is made of."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import mlflow

Recipe = tuple[tuple[str, str], ...]  # the settings that the user chose, sorted by name


def recipe_of(settings: Mapping[str, object]) -> Recipe:
    return tuple(sorted((name, str(value)) for name, value in settings.items()))


class Run(NamedTuple):
    name: str
    archived_id: str
    recipe: Recipe
    error: float  # the final metric, signed so that lower is better; infinite after a NaN


class Record(Protocol):
    def __call__(self, name: str, train: Callable[..., float], settings: Mapping[str, object], **draw: int) -> Run:
        """The run of `train(**settings, **draw)`. `draw` is what is no part of the recipe: a seed, fold or week."""


class Task(NamedTuple):
    """Two fixed errors, between which progress is measured."""

    trivial: float  # of the best guess that ignores the input, or of a random policy
    good: float  # of a tuned recipe


@dataclass(frozen=True)
class Experiment:
    orders: Mapping[str, list[Run]]  # the same runs, in each order in which they are to end
    task: Task | None  # None if every run is at settings known to work
    nested: bool = False  # the runs are children of one parent
    same_data: bool = True  # so that any two errors can be compared
    only_training_loss: bool = False  # it logs no metric, so that is the final metric to rank by
    usual: Recipe | None = None  # what a sweep varies, to tell what changed in a run that has nothing before it
    tags: Mapping[str, str] = field(default_factory=dict)


def log(key: str, value: float, step: int) -> None:
    """Without a run, as when a training is tried by itself, MLflow would start one."""
    if mlflow.active_run():
        mlflow.log_metric(key, value, step=step)
