"""`explain()` in eager code."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import record

from ...errors import GradHealthError
from .. import answers
from ..answers import Answer
from ..keras import kinds
from . import backward, tensors
from .operations import Op

_SELECTIONS = {"Max", "Min", "TopKV2"}
_LATER = (
    "This source was made after the target, so the target cannot depend on it. If it is a slice or a copy of another "
    "tensor, ask for the gradient of that whole tensor, and slice the gradient."
)


class _Blame:
    """Follows a backward pass, and remembers of each gradient which operation made it what it is."""

    def __init__(self) -> None:
        self._by_gradient: dict[int, tuple[Any, str, str | None]] = {}
        self._latest: dict[str, str | None] = {}

    def __call__(self, kind: str, inputs: Any, outputs: Any, taken: Any, given: Any) -> Any:
        name = Op(0, kind, (), ()).name
        taken = [gradient for gradient in taken if gradient is not None]
        states = [_measure(gradient)[0] for gradient in taken]
        results = [gradient for gradient in tf.nest.flatten(given) if gradient is not None]
        if not results and set(states) != {"zero"}:
            self._latest.setdefault("none", name)
        for result in results:
            state = _measure(result)[0]
            inherited = state in states if state != "zero" else set(states) == {"zero"}
            blamed = self.of(taken[states.index(state)], state) if inherited else name
            if state == "sparse" and not inherited and kind not in _SELECTIONS:
                blamed = next((self.of(g, "sparse") for g in taken if id(g) in self._by_gradient), None)
            self._by_gradient[id(result)] = (result, state, blamed)
            self._latest[state] = blamed
        return given

    def of(self, gradient: Any, state: str) -> str | None:
        # A sum of several gradients is a tensor that we have not seen.
        _, seen_as, blamed = self._by_gradient.get(id(gradient), (None, state, self._latest.get(state)))
        return blamed if seen_as == state else None


def _measure(gradient: Any) -> tuple[str, float, int, int]:
    values = gradient
    if isinstance(gradient, tf.IndexedSlices):
        values, size = tensors.rows(gradient, ()).values, int(np.prod(gradient.dense_shape))
    elif not isinstance(gradient, tf.Tensor) or not (gradient.dtype.is_floating or gradient.dtype.is_complex):
        return "fine", 1.0, 1, 1
    else:
        size = math.prod(gradient.shape)
    norm, non_zero = tensors.norm(values), int(np.count_nonzero(values.numpy()))
    return answers.kind_of(norm, non_zero, size), norm, non_zero, size


class _Replay:
    """Stands in for `gradient` on a tape that could be used once, with what that one use gave."""

    def __init__(self, target: Any, sources: Sequence[Any], gradients: Sequence[Any], blame: _Blame) -> None:
        self.target, self.blame = target, blame
        self._known = {id(source): (source, gradient) for source, gradient in zip(sources, gradients, strict=True)}
        self.taped: dict[int, bool] = {}

    def __call__(
        self, target: Any, sources: Any, output_gradients: Any = None, unconnected_gradients: Any = None
    ) -> Any:
        targets, flat = tf.nest.flatten(target), [kinds.raw(source) for source in tf.nest.flatten(sources)]
        known = all(id(source) in self._known or isinstance(source, tf.Variable) for source in flat)
        if len(targets) != 1 or targets[0] is not self.target or output_gradients is not None or not known:
            raise GradHealthError(
                "explain() has run this tape, which now gives only the gradient of the same target for variables and "
                "for the sources that were explained. For others, use tf.GradientTape(persistent=True)."
            )
        zeros = str(unconnected_gradients).lower().endswith("zero")
        found = [self._known.get(id(source), (None, None))[1] for source in flat]
        found = [tf.zeros_like(s) if g is None and zeros else g for s, g in zip(flat, found, strict=True)]
        return tf.nest.pack_sequence_as(sources, found)


def explain(target: Any, named: Sequence[tuple[str, Any]], tape: Any) -> list[Answer]:
    sources, replay = [source for _, source in named], vars(tape).get("gradient")
    if tape._tape is None and not isinstance(replay, _Replay):
        raise GradHealthError("The tape has been used up. Call explain() before tape.gradient().")
    watched = list(tape.watched_variables())
    if not isinstance(replay, _Replay):
        replay = _run(target, [*sources, *watched], tape)
    with tensors.untaped():
        gradients = replay(target, sources)
        return [
            _answer(*pair, gradient, replay, watched, tape) for pair, gradient in zip(named, gradients, strict=True)
        ]


def _run(target: Any, sources: list[Any], tape: Any) -> _Replay:
    sources, blame = list({id(source): source for source in sources}.values()), _Blame()
    with tape._ensure_recording():
        taped = {id(t): record.should_record_backprop([t]) for t in (target, *sources) if isinstance(t, tf.Tensor)}
    if tape._recording and not tape._persistent:
        tape._pop_tape()
    recording, tape._recording = tape._recording, False  # it records nothing now, and need not warn that it does
    try:
        with tensors.untaped(), backward.listening(blame):
            # Past our own hook: this is no training step.
            gradients = inspect.unwrap(tf.GradientTape.gradient)(tape, target, sources)
    finally:
        tape._recording = recording
    replay = _Replay(target, sources, gradients, blame)
    replay.taped = taped
    if not tape._persistent:
        tape.gradient = replay
    return replay


def _answer(name: str, source: Any, gradient: Any, replay: _Replay, watched: list[Any], tape: Any) -> Answer:
    if gradient is None:
        return _why_none(name, source, replay, watched, tape)
    state, norm, non_zero, size = _measure(gradient)
    operation, remark = replay.blame.of(gradient, state), ""
    if state == "non-finite" and not math.isfinite(tensors.norm(tf.convert_to_tensor(replay.target))):
        operation, remark = None, "The target itself is not finite, so that was in the forward pass."
    elif state == "zero" and not np.any(source.numpy()):
        remark = "This source is all zeros itself: where it is applied twice, each factor cancels the other's."
    return answers.present(name, norm, non_zero, size, operation, remark=remark)


def _why_none(name: str, source: Any, replay: _Replay, watched: list[Any], tape: Any) -> Answer:
    target = replay.target
    if isinstance(source, tf.Variable):
        if not any(source is variable for variable in watched):
            if not source.trainable:
                return answers.missing(name, f"{answers.NEEDS_NO_GRADIENT} Its trainable is False.")
            if not tape._watch_accessed_variables:
                return answers.missing(name, answers.NOT_WATCHED)
    else:
        # A tape does not say what a tensor was made from; its age and its values do.
        later = source._id > getattr(target, "_id", math.inf)
        if later and _part_of(source, target):
            return answers.missing(name, answers.DOWNSTREAM)
        if any(_part_of(source, variable) for variable in watched):
            return answers.missing(name, answers.TAKEN_APART.format(operation="a slice or a copy"))
        if later:
            return answers.missing(name, _LATER)
        if not replay.taped.get(id(source), True):
            return answers.missing(name, answers.NOT_WATCHED)
    if not replay.taped.get(id(target), True):
        return answers.missing(name, answers.NO_GRAPH)
    cut = replay.blame.of(None, "none")
    return answers.missing(name, answers.UNCONNECTED + (f" The operation {cut} has no gradient." if cut else ""), cut)


def _part_of(part: Any, whole: Any) -> bool:
    values, others = part.numpy(), whole.numpy()
    return bool(part.dtype == whole.dtype and np.size(values) <= np.size(others) and np.isin(values, others).all())
