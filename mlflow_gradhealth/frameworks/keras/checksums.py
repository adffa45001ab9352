"""Exact checksums of variables."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ...capture.versions import Contents
from .forward import Arrays


def of(arrays: Arrays, variables: Iterable[Any]) -> list[int]:
    return [zlib.crc32(values.data) for values in _on_host(arrays, variables)]


def contents(arrays: Arrays, variables: Iterable[Any]) -> Contents:
    found = [(zlib.crc32(values.data), not values.max() < np.inf) for values in _on_host(arrays, variables)]
    return Contents(frozenset(checksum for checksum, _ in found), any(has_nan for _, has_nan in found))


def _on_host(arrays: Arrays, variables: Iterable[Any]) -> Iterator[np.ndarray]:
    """One at a time, which bounds the memory."""
    for variable in variables:
        if "float" in str(variable.dtype) and len(variable.shape) and all(variable.shape):
            yield np.ascontiguousarray(arrays.host(arrays.read([variable])[0]))
