"""Brings a step's numbers to the host in one copy for each device, without waiting for it."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import torch

from .tensors import Number, quiet


class Transfer:
    def __init__(self, groups: Mapping[str, Sequence[Number]]) -> None:
        self._groups: dict[str, Any] = dict(groups)
        self._copies: list[tuple[list[tuple[str, int]], torch.Tensor, Any]] = []
        if set(map(type, chain.from_iterable(groups.values()))) <= {float}:
            return
        self._groups = {name: list(values) for name, values in groups.items()}
        places: dict[torch.device, list[tuple[str, int]]] = {}
        for name, values in self._groups.items():
            for index, value in enumerate(values):
                if type(value) is not float:
                    places.setdefault(value.device, []).append((name, index))
        for device, where in places.items():
            with quiet():
                packed = torch.stack([self._groups[name][index] for name, index in where])
            self._copies.append((where, *_start_copy(packed, device)))

    def ready(self) -> bool:
        return not self._copies or all(done is None or done.query() for _, _, done in self._copies)

    def floats(self) -> dict[str, list[float]]:
        for where, packed, done in self._copies:
            if done is not None:
                done.synchronize()
            for (name, index), value in zip(where, packed.tolist(), strict=True):
                self._groups[name][index] = value
        return self._groups


def _start_copy(packed: torch.Tensor, device: torch.device) -> tuple[torch.Tensor, Any]:
    if device.type != "cuda":
        return packed, None  # read later, when the device has long finished
    host = torch.empty(packed.shape, dtype=packed.dtype, device="cpu", pin_memory=True)
    host.copy_(packed, non_blocking=True)
    done = torch.cuda.Event()
    done.record(torch.cuda.current_stream(device))
    return host, done
