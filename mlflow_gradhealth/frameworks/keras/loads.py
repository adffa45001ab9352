"""Compares loaded checkpoints with the model that trains. Keras numbers its names anew, so shapes must do."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ...recording import restores
from ...recording.restores import SAMPLE_LIMIT, Sample
from ...recording.session import Session
from . import kinds
from .forward import Arrays
from .layout import Member


class Loads:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._recent: deque[dict[str, Sample]] = deque(maxlen=8)
        self._numbers = itertools.count()
        self._called: dict[int, tuple[weakref.ref[Any], int]] = {}  # models, and the loads before their last call

    def called(self, model: Any) -> None:
        if self._recent:
            key, called = id(model), self._called
            called[key] = (weakref.ref(model, lambda _: called.pop(key, None)), self._session.checkpoints.loads)

    def loaded(
        self, arrays: Arrays, file: Path, values: Iterable[Any], path: Path | None = None, step: int | None = None
    ) -> None:
        checkpoints = self._session.checkpoints
        samples = {f"tensor{next(self._numbers)}": _sample(arrays, value) for value in values if _size(value)}
        if samples:
            self._recent.append(samples)
            since = checkpoints.loads
            checkpoints.loaded(file, samples, path=path, step=step, in_use=lambda: self._in_use(arrays, samples, since))

    def matched(self, arrays: Arrays, members: Sequence[Member]) -> dict[str, Sample]:
        """Samples of the weights, each named after its layer and the loaded tensor that is most like it."""
        members = [member for member in members if _size(member.variable)]
        members = [member for member in members if len(member.variable.shape) > 1] or members
        current = [_sample(arrays, value) for value in arrays.read([member.variable for member in members])]
        named = {}
        for loaded in self._recent:
            twins = [_twin(sample, loaded) for sample in current]
            matrices = sum(len(sample.shape) > 1 for sample in loaded.values()) or len(loaded)
            # One shape in common is chance.
            if 2 * sum(twin is not None for twin in twins) > min(len(current), matrices):
                pairs = zip(members, current, twins, strict=True)
                named |= {f"{member.layer}/{twin[0]}": sample for member, sample, twin in pairs if twin}
        return named

    def _in_use(self, arrays: Arrays, loaded: Mapping[str, Sample], since: int) -> bool:
        """Whether a model that ran after the load holds one of these matrices: a teacher, say."""
        for reference, loads in list(self._called.values()):
            if loads > since and (model := reference()) is not None:
                for value in arrays.read([weight for weight in model.weights if len(weight.shape) > 1][:4]):
                    if _size(value) and (twin := _twin(_sample(arrays, value), loaded)) and twin[1] == 1:
                        return True
        return False


def _size(value: Any) -> int:
    return math.prod(kinds.shape(value))


def _sample(arrays: Arrays, value: Any) -> Sample:
    return Sample(kinds.shape(value), arrays.sample(value, SAMPLE_LIMIT))


def _twin(sample: Sample, loaded: Mapping[str, Sample]) -> tuple[str, float] | None:
    alike = {name: sample for name, other in loaded.items() if other.shape == sample.shape}
    scores = restores.likeness({name: loaded[name] for name in alike}, alike)
    return max(scores.items(), key=lambda pair: pair[1], default=None)
