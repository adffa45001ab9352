"""The few numbers that a framework reduces a tensor to. Every statistic is derived from them, on the host."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

SAFE_LOW, SAFE_HIGH = 1e-15, 1e18  # outside this range of norms, float32 squares vanish or overflow
ACTIVATION_SAMPLE = 8192
_SAMPLE_BUDGET = 400_000  # entries for all of a model's parameters, which bounds our memory
_BLOCK = 262_144  # entries that get a temporary at one time
_ONE_THREAD = 10_000  # entries up to which BLAS stays on the caller's thread


def sample_limit(parameter_count: int) -> int:
    """How many entries of each parameter are sampled. Smaller parameters are read whole."""
    return min(65_536, max(2048, _SAMPLE_BUDGET // max(parameter_count, 1)))


@lru_cache(maxsize=4096)
def sample_stride(size: int, limit: int) -> int:
    """A sample is `flat[::stride]`. The stride shares no factor with the size, so it visits all rows and columns."""
    stride = max(1, math.ceil(size / limit))
    while stride > 1 and math.gcd(stride, size) > 1:
        stride += 1
    return stride


@lru_cache(maxsize=64)
def other_axes(dimensions: int, unit_axis: int) -> tuple[int, ...]:
    return tuple(axis for axis in range(dimensions) if axis != unit_axis % dimensions)


def count_zeros(flat: np.ndarray) -> int:
    if flat.size <= _BLOCK:
        return int(np.count_nonzero(flat == 0))  # several times faster than counting the floats themselves
    return sum(count_zeros(flat[at : at + _BLOCK]) for at in range(0, flat.size, _BLOCK))


@dataclass(slots=True)
class Digest:
    """Exact reductions over a non-empty real tensor, and a fixed sample of it."""

    size: int
    total: float
    norm: float  # NaN if any entry is NaN; infinite only if an entry is
    zeros: int
    non_finite: int
    unit_min: np.ndarray  # one entry for each feature or channel
    unit_max: np.ndarray
    sample: np.ndarray  # a copy: it must outlive changes to the tensor

    @classmethod
    def of(cls, array: np.ndarray, unit_axis: int, limit: int) -> "Digest":
        """Reduce an array on the host. A framework does the same on the device for large tensors."""
        values = np.array(array, dtype=np.float64, ndmin=1)
        flat, low, high = values.ravel(), values, values
        if others := other_axes(values.ndim, unit_axis):
            low, high = np.minimum.reduce(values, others), np.maximum.reduce(values, others)
        with np.errstate(all="ignore"):
            total, norm = float(np.add.reduce(flat)), vector_norm(flat)
        non_finite = 0 if math.isfinite(norm) else flat.size - int(np.isfinite(flat).sum())
        sample = flat[:: sample_stride(flat.size, limit)].astype(np.promote_types(array.dtype, np.float32))
        return cls(flat.size, total, norm, count_zeros(flat), non_finite, low, high, sample)

    @classmethod
    def of_rows(cls, stored: "Digest | None", rows: np.ndarray, shape: tuple[int, ...]) -> "Digest":
        """Of a sparse tensor as if it were dense, but for the sample. `stored` has a unit for each of `rows`."""
        size, low, high = math.prod(shape), np.zeros(shape[0]), np.zeros(shape[0])
        if stored is None:
            return cls(size, 0.0, 0.0, size, 0, low, high, np.zeros(1))
        np.minimum.at(low, rows, stored.unit_min)
        np.maximum.at(high, rows, stored.unit_max)
        zeros = size - stored.size + stored.zeros
        return cls(size, stored.total, stored.norm, zeros, stored.non_finite, low, high, stored.sample)

    def divided(self, scale: float) -> "Digest":
        """The digest of the tensor over a loss scaler's positive `scale`."""
        if scale == 1:
            return self
        low, high, sample = (values / scale for values in (self.unit_min, self.unit_max, self.sample))
        return Digest(self.size, self.total / scale, self.norm / scale, self.zeros, self.non_finite, low, high, sample)


def dot(a: np.ndarray, b: np.ndarray) -> float:
    # For more, BLAS would wake a thread pool that competes with the framework's.
    return float(a.dot(b) if a.size <= _ONE_THREAD else np.einsum("i,i->", a, b))


def vector_norm(flat: np.ndarray) -> float:
    """L2 norm of float64 values, also where their squares overflow or vanish."""
    norm = math.sqrt(dot(flat, flat))
    if not 1e-140 < norm < 1e140 and 0 < (peak := float(np.abs(flat).max())) < math.inf:
        return peak * math.sqrt(dot(flat / peak, flat / peak))
    return norm
