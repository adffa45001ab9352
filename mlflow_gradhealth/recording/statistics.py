"""Computes the statistics that `records` defines for parameters and activations."""

import math
from collections import deque

import numpy as np

from ..records import BINS_PER_DECADE, HISTOGRAM_BINS, HISTOGRAM_LOW, Curve, Row, State, state_of
from .digest import Digest, dot, sample_stride, vector_norm
from .readings import ActivationReading, ParameterReading

_HISTOGRAM_SAMPLE = 2048
_SIMILARITY_SAMPLE = 512
_DEAD_MEMORY = 4  # detail steps
_FLAT = 0.02  # slope, against the curve's steepest, below which it counts as flat


def histogram(digest: Digest) -> str:
    sample = digest.sample[:: sample_stride(digest.sample.size, _HISTOGRAM_SAMPLE)]
    sample = sample[np.isfinite(sample) & (sample != 0)] if digest.zeros or digest.non_finite else sample
    bins = np.log10(np.abs(sample)) * BINS_PER_DECADE + (1 - HISTOGRAM_LOW * BINS_PER_DECADE)
    bins = np.minimum(np.maximum(bins, 0), HISTOGRAM_BINS - 1).astype(np.intp)
    return str(np.bincount(bins, minlength=HISTOGRAM_BINS).tolist()).replace(" ", "")


def moments(digest: Digest) -> tuple[float, float, float]:
    """Mean, standard deviation and largest magnitude."""
    low, high = float(digest.unit_min.min()), float(digest.unit_max.max())
    mean, rms = digest.total / digest.size, digest.norm / math.sqrt(digest.size)
    if digest.non_finite:
        return mean, math.nan, digest.norm
    if low == high:
        return low, 0.0, abs(low)
    spread = 1 - (mean / rms) ** 2
    # Where the mean dwarfs the spread, the difference above is rounding noise.
    std = rms * math.sqrt(spread) if spread > 1e-3 else float(digest.sample.std(dtype=np.float64))
    return mean, std, max(-low, high)


def correlation(a: np.ndarray, b: np.ndarray) -> float | None:
    a, b = a.astype(np.float64), b.astype(np.float64)
    a, b = a - a.sum() / a.size, b - b.sum() / b.size
    scale = math.sqrt(dot(a, a) * dot(b, b))
    return dot(a, b) / scale if 0 < scale < math.inf else None


def _gradient(grad: Digest | State) -> Row:
    if isinstance(grad, State):
        return {"grad_state": grad.value}
    mean, std, peak = moments(grad)
    idle = np.count_nonzero((grad.unit_min == 0) & (grad.unit_max == 0)) if grad.zeros else 0
    return {
        "grad_state": state_of(grad.norm),
        "grad_norm": grad.norm,
        "grad_mean": mean,
        "grad_std": std,
        "grad_max": peak,
        "grad_zero_fraction": grad.zeros / grad.size,
        "grad_non_finite": grad.non_finite,
        "grad_zero_units": idle / grad.unit_max.size,
        "grad_histogram": histogram(grad),
    }


def _unit_spread(weight: Digest) -> float | None:
    if weight.unit_max.size < 2 or weight.non_finite:
        return None
    if not weight.norm:
        return 0.0
    spread = float(np.ptp(weight.unit_max) + np.ptp(weight.unit_min))
    return spread / (weight.norm / math.sqrt(weight.size))


def _update(weight: Digest, grad: Digest | State, after: np.ndarray) -> Row:
    before = weight.sample.astype(np.float64)
    change = after - before
    norm = vector_norm(change) * math.sqrt(weight.size / before.size)
    row: Row = {"update_norm": norm}
    if power := dot(before, before):
        row["update_shrink"] = -dot(change, before) / power
    if weight.norm:
        row["update_ratio"] = norm / weight.norm
    if isinstance(grad, Digest) and grad.sample.size == before.size:
        pushed = grad.sample != 0
        if count := np.count_nonzero(pushed):
            row["stalled_fraction"] = np.count_nonzero(pushed & (change == 0)) / count
    return row


def _saturated(output: Digest, curve: Curve | None) -> float | None:
    values = output.sample
    if curve == Curve.TANH:
        slope = 1 - values * values
    elif curve in (Curve.SIGMOID, Curve.SOFTMAX):
        slope = 4 * values * (1 - values)
    else:
        return None
    return float(np.count_nonzero(slope < _FLAT) / values.size)


class Statistics:
    """Builds detail rows for one stream, remembering the little that compares a step with earlier ones."""

    def __init__(self) -> None:
        self._weights: dict[str, np.ndarray] = {}
        self._off: dict[str, deque[np.ndarray]] = {}

    def parameter(self, reading: ParameterReading) -> Row:
        row: Row = {
            "parameter": reading.parameter,
            "layer": reading.layer,
            "detail": True,
            "lr": reading.lr,
            "backward_grad_norm": reading.backward_grad_norm,
            "carried_grad_norm": reading.carried_grad_norm,
        }
        with np.errstate(all="ignore"):
            row |= _gradient(reading.grad)
            row |= self._weight(reading.parameter, reading.weight)
            if isinstance(reading.weight, Digest) and reading.after is not None:
                row |= _update(reading.weight, reading.grad, reading.after)
        return row

    def activation(self, reading: ActivationReading) -> Row:
        output, grad = reading.output, reading.grad_norm
        with np.errstate(all="ignore"):
            mean, std, peak = moments(output)
            return {
                "layer": reading.layer,
                "state": state_of(output.norm),
                "mean": mean,
                "std": std,
                "max": peak,
                "zero_fraction": output.zeros / output.size,
                "non_finite": output.non_finite,
                "units": output.unit_max.size,
                "samples": output.size // output.unit_max.size,
                "unit_range": float((output.unit_max - output.unit_min).mean()),
                "dead_fraction": self._dead(reading),
                "saturated_fraction": _saturated(output, reading.curve),
                "histogram": histogram(output),
                "grad_state": grad.value if isinstance(grad, State) else state_of(grad),
                "grad_norm": None if isinstance(grad, State) else grad,
            }

    def _weight(self, name: str, weight: Digest | State) -> Row:
        if isinstance(weight, State):
            return {"weight_state": weight.value}
        mean, std, peak = moments(weight)
        sample = weight.sample[:: sample_stride(weight.sample.size, _SIMILARITY_SAMPLE)].copy()
        earlier, self._weights[name] = self._weights.get(name), sample
        comparable = earlier is not None and earlier.size == sample.size
        return {
            "weight_state": state_of(weight.norm),
            "weight_norm": weight.norm,
            "weight_mean": mean,
            "weight_std": std,
            "weight_max": peak,
            "weight_unit_spread": _unit_spread(weight),
            "weight_similarity": correlation(earlier, sample) if earlier is not None and comparable else None,
            "weight_histogram": histogram(weight),
        }

    def _dead(self, reading: ActivationReading) -> float:
        output = reading.output
        off = output.unit_max <= 0
        if reading.curve not in (Curve.RELU, Curve.LEAKY):
            off &= output.unit_min >= 0
        recent = self._off.setdefault(reading.layer, deque(maxlen=_DEAD_MEMORY))
        if recent and recent[0].size != off.size:
            recent.clear()
        recent.append(off)
        return float(np.count_nonzero(np.logical_and.reduce(recent)) / off.size)
