"""Exact checksums of tensors, the same on every device."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import kernels, shards, tensors


def of(values: Iterable[Any]) -> list[int]:
    """Of a sharded tensor, this rank's piece is read. Single numbers, and what cannot be read, are left out."""
    return [hash(tuple(parts)) for parts in _on_host(_pieces(values), _sums)]


def has_nan(values: Iterable[Any]) -> bool:
    """Or plus infinity. Minus infinity is usual in a mask."""
    # The largest entry is NaN if any is, and finding it takes no memory. PyTorch has no maximum of 8-bit floats.
    wide = [piece for piece in _pieces(values) if piece.element_size() > 1]
    return not all(_on_host(wide, lambda tensor: tensor.amax() < math.inf))


def _pieces(values: Iterable[Any]) -> list[Tensor]:
    # A lazy device would compile a program for this.
    here = (value for value in values if value.device.type not in kernels.TRACED)
    return [piece for value in here for piece in tensors.floating(shards.weight(value), 0) if piece.ndim]


def _sums(tensor: Tensor) -> Tensor:
    """The bits, added up as whole numbers, which no order of addition rounds."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = len(raw) - len(raw) % 8
    return torch.stack([raw[:whole].view(torch.int64).sum(), raw[whole:].sum()])


def _on_host(pieces: list[Tensor], reduce: Callable[[Tensor], Tensor]) -> list[Any]:
    """With one wait for each device."""
    by_device: dict[torch.device, list[Tensor]] = {}
    with tensors.quiet():
        for piece in pieces:
            by_device.setdefault(piece.device, []).append(reduce(piece.detach()))
        return [value for results in by_device.values() for value in torch.stack(results).tolist()]
