"""Whole experiments, judged with default options and no baseline given. Labels are model-labelled."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # it imports MLflow, which must wait until `recording` has turned its telemetry off
    from .common import Experiment, Record

# By name: the framework, and the module and function that train it.
CATALOGUE = {
    "transformer-sweep": ("torch", "characters", "sweep"),
    "cnn-sweep": ("torch", "digits", "sweep"),
    "keras-sweep": ("tf", "keras_tables", "sweep"),
    "search": ("torch", "search", "trials"),
    "folds": ("torch", "folds", "separate"),
    "nested-folds": ("tf", "keras_tables", "nested_folds"),
    "weekly": ("torch", "weekly", "job"),
    "ppo": ("torch", "agents", "ppo"),
    "sac": ("torch", "agents", "sac"),
    "dqn": ("torch", "agents", "dqn"),
    "ppo-return": ("torch", "agents", "ppo_by_return"),
}


def load(name: str) -> "Callable[[Record], Experiment]":
    """Imports only what this experiment needs."""
    _, module, function = CATALOGUE[name]
    return getattr(importlib.import_module(f"{__name__}.{module}"), function)
