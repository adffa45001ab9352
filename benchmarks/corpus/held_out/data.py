"""Bundled and synthetic data sets, as arrays that either framework can take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from sklearn import datasets


class Data(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    x_val: np.ndarray
    y_val: np.ndarray


def split(x: np.ndarray, y: np.ndarray) -> Data:
    order = np.random.default_rng(7).permutation(len(x))
    x, y = (a[order].astype("float32" if a.dtype.kind == "f" else "int64") for a in (x, y))
    cut = len(x) * 4 // 5
    return Data(x[:cut], y[:cut], x[cut:], y[cut:])


def standardise(a: np.ndarray) -> np.ndarray:
    return (a - a.mean(0)) / a.std(0)


def digits(*shape: int) -> Data:
    x, y = datasets.load_digits(return_X_y=True)
    return split(x.reshape(-1, *(shape or (64,))) / 16, y)


def tumours() -> Data:
    """30 measurements and a 0/1 column."""
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return split(standardise(x), y[:, None].astype(float))


def friedman() -> Data:
    """Non-linear regression on 10 features; the target has unit variance."""
    x, y = datasets.make_friedman1(2000, noise=0.5, random_state=1)
    return split(standardise(x), standardise(y)[:, None])


def clusters() -> Data:
    """Five classes of two clusters each in 20 dimensions."""
    x, y = datasets.make_classification(2500, n_informative=10, n_classes=5, class_sep=2.0, flip_y=0, random_state=2)
    return split(standardise(x), y)


def waves(length: int = 16) -> Data:
    """Noisy sine waves of shape (length, 1), and their value three steps on."""
    rng = np.random.default_rng(3)
    clean = 1.4 * np.sin(rng.uniform(0.2, 0.9, (1500, 1)) * np.arange(length + 3) + rng.uniform(0, 6.3, (1500, 1)))
    return split((clean[:, :length] + rng.normal(0, 0.1, (1500, length)))[..., None], clean[:, -1:])


def documents(vocabulary: int = 200, length: int = 12) -> Data:
    """Token ids on four topics; about half of a document's words belong to its topic."""
    rng = np.random.default_rng(4)
    topic = rng.integers(4, size=2500)
    words = rng.integers(vocabulary, size=(2500, length))
    on_topic = words // 4 * 4 + topic[:, None]
    return split(np.where(rng.random(words.shape) < 0.55, on_topic, words), topic)


def batches(data: Data, seed: int, steps: int, size: int = 32) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for rows in np.random.default_rng(seed).integers(len(data.x), size=(steps, size)):
        yield data.x[rows], data.y[rows]


def score(output: np.ndarray, target: np.ndarray) -> float:
    """Error rate for class ids, else mean squared error; infinite where the output is not finite."""
    if not np.isfinite(output).all():
        return math.inf
    if target.dtype.kind == "i":
        return float((output.argmax(-1) != target).mean())
    return float(np.square(output.astype(float) - target).mean())
