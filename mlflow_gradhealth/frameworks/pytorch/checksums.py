"""Exact checksums of tensors, the same on every device."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from . import shards, tensors


def of(values: Iterable[Any]) -> list[int]:
    """Of a sharded tensor, this rank's piece is read. Single numbers, and what cannot be read, are left out."""
    return [hash(tuple(parts)) for parts in _on_host(values, _sums)]


def has_nan(values: Iterable[Any]) -> bool:
    # The largest entry is NaN if any is, and finding it takes no memory. PyTorch has no maximum of 8-bit floats.
    wide = (value for value in values if value.element_size() > 1)
    return any(_on_host(wide, lambda tensor: tensor.amax().isnan()))


def _sums(tensor: Tensor) -> Tensor:
    """The bits, added up as whole numbers, which no order of addition rounds."""
    raw = tensor.contiguous().view(-1).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole = len(raw) - len(raw) % 8
    return torch.stack([raw[:whole].view(torch.int64).sum(), raw[whole:].sum()])


def _on_host(values: Iterable[Any], reduce: Callable[[Tensor], Tensor]) -> list[Any]:
    """With one wait for each device."""
    # A lazy device would compile a program for this.
    values = [value for value in values if value.device.type not in ("lazy", "xla")]
    pieces = [piece for value in values for piece in tensors.floating(shards.weight(value), 0) if piece.ndim]
    by_device: dict[torch.device, list[Tensor]] = {}
    with tensors.quiet():
        for piece in pieces:
            by_device.setdefault(piece.device, []).append(reduce(piece.detach()))
        return [value for results in by_device.values() for value in torch.stack(results).tolist()]
