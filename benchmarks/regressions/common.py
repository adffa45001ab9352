"""Data, schedules and logging that both frameworks' recipes share."""

import math
from collections.abc import Callable
from typing import NamedTuple

import mlflow
import numpy as np
from sklearn import datasets

BATCH = 32
VALIDATE_EVERY = 50

Schedule = Callable[[int], float]  # from a step to a factor on the learning rate


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_val: np.ndarray
    y_val: np.ndarray


def _split(x: np.ndarray, y: np.ndarray) -> Data:
    order = np.random.default_rng(0).permutation(len(x))
    x, y = (a[order].astype("float32" if a.dtype.kind == "f" else "int64") for a in (x, y))
    return Data(x[400:], y[400:], x[:400], y[:400])


def digits(noise: float = 0.1) -> Data:
    """8x8 digits with Gaussian noise on the pixels."""
    x, y = datasets.load_digits(return_X_y=True)
    return _split(x.reshape(-1, 8, 8) / 16 + np.random.default_rng(1).normal(0, noise, (len(x), 8, 8)), y)


def pretraining_digits() -> Data:
    """The training digits under other noise, with their classes numbered differently."""
    data = digits(0.15)
    return data._replace(y=9 - data.y, y_val=9 - data.y_val)


def friedman(noise: float = 1.0) -> Data:
    """Non-linear regression on 10 features, with a target of about unit variance."""
    x, y = datasets.make_friedman1(4000, noise=noise, random_state=0)
    return _split((x - 0.5) * 12**0.5, (y[:, None] - 14.4) / 5)


def echoes() -> Data:
    """Twelve steps of two noisy channels; the target mixes early and late values."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=(4000, 12, 2))
    y = x[:, :, 0].sum(1) / 5 + np.tanh(x[:, -3, 1]) + 0.4 * x[:, -1, 0] * x[:, -1, 1]
    return _split(x, (y + rng.normal(0, 0.2, len(y)))[:, None])


def draw(data: Data, seed: int, steps: int) -> np.ndarray:
    """The rows of each step's batch."""
    return np.random.default_rng(seed).integers(len(data.x), size=(steps, BATCH))


def constant(step: int) -> float:
    return 1.0


def warm_up(steps: int, total: int) -> Schedule:
    """A linear rise over `steps`, under a linear decay that ends at `total`."""
    return lambda step: min(1.0, (step + 1) / max(steps, 1)) * (1 - step / total)


def jump(onset: int, factor: float) -> Schedule:
    return lambda step: factor if step >= onset else 1.0


def comparable(error: float) -> float:
    """A run that ended in NaN ranks as worse than any other."""
    return math.inf if math.isnan(error) else error


def log_validation(done: int, loss: Callable[[], float]) -> None:
    """Log the validation loss now and then, if a run is active; `done` counts updates."""
    if done % VALIDATE_EVERY == 0 and mlflow.active_run():
        mlflow.log_metric("val_loss", loss(), step=done)
