"""The numbers of one step, from the moment they are asked for until they reach the host."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...capture.readings import Detail, Numbers, total_norm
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
        vector = tensors.plain_norms(given)
        self._available = vector is not None or all(map(tensors.readable, given))
        if vector is None and given and self._available:
            vector = tensors.norms(given)
        self.known = known = Numbers(passes=len(passes))  # what the host has already
        losses = [one.loss for one in passes]
        known.loss = sum(losses) if losses and None not in losses else None  # type: ignore[arg-type]
        lr = optimizer.param_groups[0].get("lr") if optimizer is not None else None
        singles = {"loss_scale": passes[-1].scale} if passes and passes[-1].scale is not None else {}
        if (overflow := getattr(optimizer, "found_inf", None)) is not None:
            # A loss scaler leaves unscaling and skipping to a fused optimizer.
            singles |= {"overflow": overflow} | (
                {} if optimizer.grad_scale is None else {"scale": optimizer.grad_scale}
            )
        if isinstance(lr, Tensor):
            singles["lr"] = lr
        elif lr is not None:
            known.lr = float(lr)
        self._singles, self._clips = list(singles), []
        if singles or (clips and vector is not None):
            self._clips = [(clip.ids, id(optimizer) in clip.unscaled) for clip in clips if vector is not None]
            vector = _joined([] if vector is None else [vector, *(clip.norms for clip in clips)], [*singles.values()])
        self._slot = None if vector is None else ring.put(vector)

    def expect(self, expected: Expected) -> None:
        self._expected, self.lag = expected, _SHARDED_LAG

    def ready(self) -> bool:
        return (not self._slot or self._slot.ready()) and (not self._expected or self._expected.ready())

    def own(self) -> tuple[Numbers, dict[str, float]]:
        """This rank's numbers, and the single ones by name. Waits for the device."""
        values = self._slot.values() if self._slot else []
        numbers = known = self.known
        count = len(self._singles)
        singles = dict(zip(self._singles, values[-count:], strict=True)) if count else {}
        loss_scale, scale = singles.get("loss_scale", 1.0), singles.get("scale", 1.0)
        if singles:
            loss, skipped = known.loss and known.loss / loss_scale, known.skipped or bool(singles.get("overflow"))
            numbers = replace(known, loss=loss, lr=singles.get("lr", known.lr), skipped=skipped)
        if len(values) == len(self._ids) and not (singles or self._clips):
            numbers.norms = [*values]
        elif self._available:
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
        return not numbers.skipped and not math.isfinite(sum(filter(None, numbers.norms or ())))


def _joined(vectors: list[Tensor], singles: list[Any]) -> Tensor:
    with tensors.quiet():
        parts = vectors + [single.reshape(1) for single in singles]
        return torch.cat([part.to(parts[0].device, non_blocking=not parts[0].is_cpu) for part in parts])
