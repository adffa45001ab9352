"""The numbers of one step, from the moment they are asked for until they reach the host."""

import math
import time
from collections.abc import Sequence

from torch import Tensor

from ...recording.readings import Plan, StepReading
from ...recording.stream import Stream, total_norm
from . import shards, tensors
from .detail import Detail
from .passes import Passes
from .peers import Expected
from .shards import Norms, Part
from .tensors import Number
from .transfer import Transfer

Extras = dict[str, Sequence[Number]]

_UNSEEN_SHARDS = "the sharded parameters and their gradients, which need autolog() on every rank"
_UNSEEN_KINDS = "gradients that are flattened, quantised or without values"


class Measurement:
    def __init__(
        self, grads: Sequence[Tensor | None], ids: list[int], passes: Passes, extras: Extras, skipped: bool
    ) -> None:
        """`extras` has `inputs` and `outputs`, and may have `lr` and a fused optimizer's `scale` and `overflow`."""
        self._present = [index for index, grad in enumerate(grads) if grad is not None]
        self._ids = ids
        given = [grads[index] for index in self._present]
        quick = tensors.ordinary_norms(given)
        self.available = quick is not None or all(map(tensors.readable, given))
        norms = quick or (tensors.norms(given) if self.available else [])
        numbers = {"norms": norms, "losses": [*passes.losses], "loss_scale": [passes.scale], **extras}
        for index, clip in enumerate(passes.clips):
            numbers[f"clip{index}"] = clip.norms if clip.factor is None else [clip.factor]
        self._transfer = Transfer(numbers)
        self._clips, self._backward_passes = list(passes.clips), passes.count
        self._graph_size = passes.inspections[0].graph_size if passes.inspections else None
        self._time, self._skipped = time.time(), skipped
        self.known_broken = passes.broken or not math.isfinite(sum(quick or [n for n in norms if type(n) is float]))
        self.plan = Plan(0, False, False)
        self.names: Sequence[tuple[str, str]] = ()
        self.detail: Detail | None = None
        self.expected: Expected | None = None  # if other ranks hold the rest of the parameters

    def ready(self) -> bool:
        return self._transfer.ready() and (self.expected is None or self.expected.ready())

    def skipped(self) -> bool:
        """Waits for the device."""
        return self._skipped or any(self._transfer.floats().get("overflow", ()))

    def broken(self) -> bool:
        """Waits for the device."""
        return not math.isfinite(sum(self._transfer.floats()["norms"]))

    def part(self) -> Part:
        """Waits for the device."""
        readings = {reading.parameter: reading for reading in self.detail.parameters} if self.detail else {}
        return Part(*self._norms(self._transfer.floats()), readings)

    def record(self, stream: Stream) -> None:
        numbers = self._transfer.floats()
        norms, before = self._norms(numbers)
        parts = self.expected.parts(self.part()) if self.expected else {}
        if self.expected:
            norms = shards.join_norms({rank: part.norms for rank, part in parts.items()}, self.expected.holders)
            before = shards.join_norms({r: part.before_clipping for r, part in parts.items()}, self.expected.holders)
        if norms is None:
            stream.unseen(_UNSEEN_SHARDS if self.expected else _UNSEEN_KINDS)
        reading = StepReading(self.plan, self._time, self.names, norms)
        reading.loss = sum(numbers["losses"]) / numbers["loss_scale"][0] if numbers["losses"] else None
        reading.lr = numbers.get("lr", [None])[0]
        reading.norm_before_clipping = None if before is None else total_norm(before)
        reading.skipped = self.skipped()
        reading.input_non_finite = _non_finite(numbers["inputs"])
        reading.output_non_finite = _non_finite(numbers["outputs"])
        reading.backward_passes, reading.graph_size = self._backward_passes, self._graph_size
        if detail := self.detail:
            detail.tell(stream, self.plan.step)
            reading.activations = detail.activations
            reading.parameters = [
                shards.join_reading(own, parts, detail.split[index]) if index in detail.split else own
                for index, own in enumerate(detail.parameters)
            ]
        stream.record(reading)

    def _norms(self, numbers: dict[str, list[float]]) -> tuple[Norms | None, Norms | None]:
        """Of each gradient: as the optimizer got it, and before clipping if there was any."""
        if not self.available:
            return None, None
        scale = numbers.get("scale", [1.0])[0]
        norms: Norms = [None] * len(self._ids)
        for index, norm in zip(self._present, numbers["norms"], strict=True):
            norms[index] = norm / scale
        return norms, self._before_clipping(norms, numbers, scale) if self._clips else None

    def _before_clipping(self, norms: Norms, numbers: dict[str, list[float]], scale: float) -> Norms | None:
        before = {key: norm for key, norm in zip(self._ids, norms, strict=True) if norm is not None}
        touched = False
        for index, clip in reversed(list(enumerate(self._clips))):
            values = numbers[f"clip{index}"]
            for position, key in enumerate(clip.ids):
                if key in before:
                    touched = True
                    if clip.factor is None:
                        before[key] = values[position] / scale
                    else:  # a factor of 0 comes from an infinite norm
                        before[key] = before[key] / values[0] if values[0] else math.inf
        return [before.get(key) for key in self._ids] if touched else None


def _non_finite(totals: list[float]) -> bool | None:
    return not math.isfinite(sum(totals)) if totals else None
