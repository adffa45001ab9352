"""The numbers of one step, from the moment they are asked for until they reach the host."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...capture.readings import Detail, Norms, Numbers, total_norm
from . import shards, tensors
from .passes import BackwardPass, Clip
from .peers import Expected
from .shards import Part
from .transfer import RING_STEPS, Ring

_UNSEEN_SHARDS = "the sharded parameters and their gradients, which need autolog() on every rank"
_UNSEEN_KINDS = "gradients that are flattened, quantised or without values"
_SHARDED_LAG = 2000


class Measurement:
    """Its row of the ring has the norms of the gradients, their norms before each clip, and then single numbers."""

    lag = RING_STEPS
    detail: Detail | None = None
    split: dict[int, shards.Holders]  # positions in `detail.parameters` that hold only this rank's piece
    _expected: Expected | None = None  # if other ranks hold the rest of the parameters

    def __init__(
        self,
        ring: Ring,
        grads: list[Any],
        ids: list[int],
        passes: Sequence[BackwardPass],
        clips: Sequence[Clip],
        optimizer: Any,
    ) -> None:
        self._ids, self._present = ids, [grad is not None for grad in grads]
        given = grads if all(self._present) else [grad for grad in grads if grad is not None]
        self._available = all(map(tensors.readable, given))
        self.known = known = Numbers(passes=len(passes))  # what the host has already
        losses = [one.loss for one in passes]
        known.loss = sum(losses) if losses and None not in losses else None  # type: ignore[arg-type]
        singles = {"loss_scale": passes[-1].scale} if passes else {}
        if optimizer is not None:
            found = vars(optimizer)  # a loss scaler leaves unscaling and skipping to a fused optimizer
            singles["scale"], singles["overflow"] = found.get("grad_scale"), found.get("found_inf")
            if isinstance(lr := optimizer.param_groups[0].get("lr"), Tensor):
                singles["lr"] = lr
            elif lr is not None:
                known.lr = float(lr)
        parts = [tensors.norms(given), *(clip.norms for clip in clips)] if given and self._available else []
        self._clips = [(clip.ids, id(optimizer) in clip.unscaled) for clip in clips] if parts else []
        self._singles = [name for name, value in singles.items() if value is not None]
        if self._singles or len(parts) > 1:
            parts = [_joined(parts, [singles[name] for name in self._singles])]
        self._slot = ring.put(parts[0]) if parts else None

    def expect(self, expected: Expected) -> None:
        self._expected, self.lag = expected, _SHARDED_LAG

    def ready(self) -> bool:
        return (not self._slot or self._slot.ready()) and (not self._expected or self._expected.ready())

    def own(self) -> tuple[Numbers, dict[str, float]]:
        """This rank's numbers, and the single ones by name. Waits for the device."""
        values = self._slot.values() if self._slot else []
        known, count = self.known, len(self._singles)
        singles = dict(zip(self._singles, values[-count:], strict=True)) if count else {}
        loss_scale, scale = singles.get("loss_scale", 1.0), singles.get("scale", 1.0)
        numbers = Numbers(None, None if known.loss is None else known.loss / loss_scale, singles.get("lr", known.lr))
        numbers.skipped = known.skipped or bool(singles.get("overflow"))
        numbers.passes, numbers.graph_size = known.passes, known.graph_size
        numbers.input_non_finite, numbers.output_non_finite = known.input_non_finite, known.output_non_finite
        if self._available:
            rest = iter(values)
            norms = numbers.norms = [next(rest) / scale if there else None for there in self._present]
            before: dict[int, float] = {}
            for ids, unscaled in self._clips:
                before = {key: next(rest) / (1.0 if unscaled else loss_scale) for key in ids} | before
            if before:
                numbers.unclipped = [before.get(key, norm) for key, norm in zip(self._ids, norms, strict=True)]
        return numbers, singles

    def part(self) -> Part:
        """Waits for the device."""
        numbers, readings = self.own()[0], self.detail.parameters if self.detail else []
        return Part(numbers.norms, numbers.unclipped, {reading.parameter: reading for reading in readings})

    def numbers(self) -> Numbers:
        numbers = self.own()[0]
        if expected := self._expected:
            parts = expected.parts(self.part())
            numbers.norms = shards.join_norms({rank: part.norms for rank, part in parts.items()}, expected.holders)
            numbers.unclipped = shards.join_norms({rank: p.unclipped for rank, p in parts.items()}, expected.holders)
            for index, holders in self.split.items() if self.detail else ():
                readings = self.detail.parameters  # type: ignore[union-attr]
                readings[index] = shards.join_reading(readings[index], parts, holders)
        if numbers.norms is None:
            numbers.unseen = _UNSEEN_SHARDS if expected else _UNSEEN_KINDS
        if numbers.unclipped:
            numbers.before_clipping = total_norm(numbers.unclipped)
        return numbers

    @property
    def loss_is_broken(self) -> bool:
        return self.known.loss is not None and not math.isfinite(self.known.loss)

    def gradient_is_broken(self) -> bool:
        """Waits for the device."""
        numbers = self.own()[0]
        return not numbers.skipped and not math.isfinite(_sum(numbers.norms))


def _sum(norms: Norms | None) -> float:
    return sum(filter(None, norms or ()))


def _joined(vectors: list[Tensor], singles: list[Any]) -> Tensor:
    with tensors.quiet():
        parts = vectors + [single.reshape(1) for single in singles]
        return torch.cat([part.to(parts[0].device, non_blocking=not parts[0].is_cpu) for part in parts])
