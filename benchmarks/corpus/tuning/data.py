"""Small data sets, as NumPy arrays, that need no download."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from sklearn.datasets import load_digits


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    test_x: np.ndarray
    test_y: np.ndarray

    def with_inputs(self, change: Callable[[np.ndarray], np.ndarray]) -> "Data":
        return self._replace(x=change(self.x), test_x=change(self.test_x))

    def with_targets(self, change: Callable[[np.ndarray], np.ndarray]) -> "Data":
        return self._replace(y=change(self.y), test_y=change(self.test_y))

    def batches(self, seed: int, steps: int, size: int = 32) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(seed)
        for _ in range(steps):
            rows = rng.integers(len(self.x), size=size)
            yield self.x[rows], self.y[rows]


def _split(x: np.ndarray, y: np.ndarray) -> Data:
    # 1,472 is a whole number of batches, so Keras traces its step once.
    train, test = np.split(np.random.default_rng(0).permutation(len(x)), [1472])
    x, y = (a.astype(np.float32) if a.dtype.kind == "f" else a for a in (x, y))
    return Data(x[train], y[train], x[test], y[test])


def digits(*shape: int) -> Data:
    """Handwritten digits with pixels in [0, 1], flat unless a shape is given."""
    x, y = load_digits(return_X_y=True)
    return _split((x / 16).reshape(len(x), *(shape or (64,))), y)


def pixels() -> Data:
    """Digits that are their own targets, for autoencoders."""
    data = digits()
    return data._replace(y=data.x, test_y=data.test_x)


def surface(noise: float = 0.05) -> Data:
    """Regression on a smooth function of 8 normal features; the target's variance is about 1."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(1800, 8))
    y = np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] * x[:, 2] + 0.5 * x[:, 3] + noise * rng.normal(size=len(x))
    return _split(x, y[:, None])


def volumes() -> Data:
    """Noisy 4x4x4 volumes, channels last, each with one rod; the class is the rod's axis."""
    rng = np.random.default_rng(2)
    x, y = 0.2 * rng.normal(size=(1600, 4, 4, 4)), rng.integers(3, size=1600)
    for volume, axis in zip(x, y, strict=True):
        np.moveaxis(volume, axis, 0)[:, rng.integers(4), rng.integers(4)] += 1.5
    return _split(x[..., None], y)


def topics(vocabulary: int = 40) -> Data:
    """Texts of 10 tokens in 4 classes; most tokens come from the class's own quarter of the vocabulary."""
    rng = np.random.default_rng(3)
    y = rng.integers(4, size=1800)
    own = 4 * rng.integers(vocabulary // 4, size=(1800, 10)) + y[:, None]
    return _split(np.where(rng.random(own.shape) < 0.7, own, rng.integers(vocabulary, size=own.shape)), y)


def blurred() -> Data:
    """Single-channel 6x6 noise images and their images under one 3x3 blur."""
    x = np.random.default_rng(4).normal(size=(1600, 6, 6))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((0, 0), (1, 1), (1, 1))), (3, 3), axis=(1, 2))
    return _split(x, (windows * np.outer([1, 2, 1], [1, 2, 1]) / 6).sum((-1, -2)))


def score(outputs: np.ndarray, targets: np.ndarray) -> float:
    """Error rate for integer targets, mean squared error otherwise; infinite if an output is not finite."""
    if not np.isfinite(outputs).all():
        return float("inf")
    if targets.dtype.kind == "i":
        return float((outputs.argmax(-1) != targets).mean())
    return float(((outputs.astype(np.float64) - targets) ** 2).mean())
