"""Brings numbers to the host: those of every step through a ring, and those of a detail step in one copy."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import kernels
from .tensors import quiet

RING_STEPS = 16
_NOT_YET = -1.0  # no norm, scale or learning rate is negative


class Slot:
    """One step's row of the ring. It has arrived once every entry is overwritten, so no thread need ask the device."""

    __slots__ = ("_device", "_row", "_values")

    def __init__(self, row: Any, device: Any, values: list[float] | None = None) -> None:
        self._row, self._device, self._values = row, device, values

    def ready(self) -> bool:
        if self._values is None and _NOT_YET not in (values := self._row.tolist()):
            self._values = self._values or values
        return self._values is not None

    def values(self) -> list[float]:
        """Waits for the device."""
        if self._values is None and not self.ready():
            torch.accelerator.synchronize(self._device)
            self._values = self._row.tolist()
        return self._values or []


class Ring:
    """Rows of host memory that a device writes into while the host goes on."""

    def __init__(self) -> None:
        self._rings: dict[tuple[Any, ...], list[tuple[Tensor, np.ndarray]]] = {}
        self._slots: list[Slot | None] = [None] * RING_STEPS
        self._next = 0

    def put(self, vector: Tensor) -> Slot:
        if kernels.on_host(vector) or vector.device.type in kernels.TRACED:  # neither has a copy that does not wait
            return Slot(None, None, (vector if vector.is_cpu else vector.cpu()).tolist())
        at = self._next = (self._next + 1) % RING_STEPS
        if earlier := self._slots[at]:
            earlier.values()
        kind = (vector.device, len(vector), vector.dtype)
        with quiet():
            tensor, row = (self._rings.get(kind) or self._allocate(*kind))[at]
            row.fill(_NOT_YET)
            tensor.copy_(vector, non_blocking=True)
        slot = self._slots[at] = Slot(row, kind[0])
        return slot

    def _allocate(self, device: torch.device, width: int, dtype: torch.dtype) -> list[tuple[Tensor, np.ndarray]]:
        if len(self._rings) > 8:  # the parameters that get a gradient may differ from step to step
            self._rings.clear()
        with torch.inference_mode(False):
            host = torch.empty(RING_STEPS, width, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
            rows = self._rings[device, width, dtype] = list(zip(host.unbind(), host.numpy(), strict=True))
        return rows


class OnDevice:
    """Scalars and vectors that are wanted on the host later. `fetch` gives them their `values`."""

    __slots__ = ("parts", "values")

    def __init__(self, *parts: Tensor | float) -> None:
        self.parts = parts
        self.values: list[Any] = [*parts]  # an array for each vector, and a number for each scalar


class Batch:
    """Gathers many `OnDevice` into a few tensors, and those into one copy for each device."""

    def __init__(self) -> None:
        self._gathered: dict[torch.device, list[tuple[Tensor, list[tuple[OnDevice, int, int | None]]]]] = {}

    def add(self, items: Iterable[object]) -> "Batch":
        """Takes the values as they are now. What is no `OnDevice` is passed over."""
        groups: dict[tuple, tuple[list[Tensor], list[tuple[OnDevice, int, int | None]]]] = {}
        for item in items:
            if isinstance(item, OnDevice):
                for at, part in enumerate(item.parts):
                    if not isinstance(part, (float, int)):
                        tensors, places = groups.setdefault((part.device, part.dtype, ndim := part.ndim), ([], []))
                        tensors.append(part)
                        places.append((item, at, part.numel() if ndim else None))
                        item.values[at] = None
                item.parts = ()
        with quiet():
            for (device, _, ndim), (tensors, places) in groups.items():
                self._gathered.setdefault(device, []).append(((torch.cat if ndim else torch.stack)(tensors), places))
        return self

    def fetch(self) -> None:
        """Waits for the device."""
        gathered, self._gathered = self._gathered, {}
        for groups in gathered.values():
            wide = any(tensor.dtype is torch.float64 for tensor, _ in groups)
            with quiet():
                joined = torch.cat([tensor.to(torch.float64 if wide else torch.float32) for tensor, _ in groups])
                array = joined.cpu().numpy()
            places = [place for _, some in groups for place in some]
            ends = accumulate(1 if size is None else size for _, _, size in places)
            for (item, at, size), end in zip(places, ends, strict=True):
                item.values[at] = float(array[end - 1]) if size is None else array[end - size : end]
