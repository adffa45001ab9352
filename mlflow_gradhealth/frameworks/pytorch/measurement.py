"""The numbers of one step, from the moment they are asked for until they reach the host."""

import math
import time
from collections.abc import Sequence

from torch import Tensor

from ...recording.readings import Plan, StepReading
from ...recording.stream import Stream
from . import tensors
from .detail import Detail
from .passes import Passes
from .tensors import Number
from .transfer import Transfer


class Measurement:
    def __init__(
        self, held: Sequence[Tensor], passes: Passes, extras: dict[str, Sequence[Number]], skipped: bool
    ) -> None:
        """`extras` has `inputs` and `outputs`, and may have `lr` and a fused optimizer's `scale` and `overflow`."""
        grads = [parameter.grad for parameter in held]
        self._present = [index for index, grad in enumerate(grads) if grad is not None]
        self._ids = list(map(id, held)) if passes.clips else []
        self.available = all(tensors.readable(grads[index]) for index in self._present)
        norms = tensors.norms([grads[index] for index in self._present]) if self.available else []
        numbers = {"norms": norms, "losses": passes.losses, "loss_scale": [passes.scale], **extras}
        for index, clip in enumerate(passes.clips):
            numbers[f"clip{index}"] = clip.norms if clip.factor is None else [clip.factor]
        self._transfer = Transfer(numbers)
        self._clips, self._backward_passes = list(passes.clips), passes.count
        self._graph_size = passes.inspections[0].graph_size if passes.inspections else None
        self._time, self._skipped = time.time(), skipped
        self.known_broken = passes.broken or not all(math.isfinite(n) for n in norms if type(n) is float)
        self.plan = Plan(0, False, False)
        self.names: Sequence[tuple[str, str]] = ()
        self.detail: Detail | None = None

    def ready(self) -> bool:
        return self._transfer.ready()

    def skipped(self) -> bool:
        """Waits for the device."""
        return self._skipped or any(self._transfer.floats().get("overflow", ()))

    def broken(self) -> bool:
        """Waits for the device."""
        return not math.isfinite(sum(self._transfer.floats()["norms"]))

    def record(self, stream: Stream) -> None:
        numbers = self._transfer.floats()
        scale = numbers.get("scale", [1.0])[0]
        norms: list[float | None] = [None] * len(self.names)
        for index, norm in zip(self._present, numbers["norms"], strict=False):
            norms[index] = norm / scale
        reading = StepReading(self.plan, self._time, self.names, norms if self.available else None)
        reading.loss = sum(numbers["losses"]) / numbers["loss_scale"][0] if numbers["losses"] else None
        reading.lr = numbers.get("lr", [None])[0]
        reading.norm_before_clipping = self._before_clipping(norms, numbers, scale) if self._clips else None
        reading.skipped = self.skipped()
        reading.input_non_finite = _non_finite(numbers["inputs"])
        reading.output_non_finite = _non_finite(numbers["outputs"])
        reading.backward_passes, reading.graph_size = self._backward_passes, self._graph_size
        if self.detail:
            self.detail.tell(stream, self.plan.step)
            reading.parameters, reading.activations = self.detail.parameters, self.detail.activations
        stream.record(reading)

    def _before_clipping(
        self, norms: list[float | None], numbers: dict[str, list[float]], scale: float
    ) -> float | None:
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
        return math.hypot(*before.values()) if touched else None


def _non_finite(totals: list[float]) -> bool | None:
    return not math.isfinite(sum(totals)) if totals else None
