"""One model under one optimizer: turns the numbers of its steps into readings."""

import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

from ...recording.readings import Plan, StepReading
from ...recording.recording import Recording
from ...recording.restores import Sample
from ...recording.stream import Stream
from ...recording.track import Track
from . import checksums, kinds, optimizers, rescuing
from .detail import Detail
from .forward import Arrays, Look
from .layout import Layout

if TYPE_CHECKING:
    from .loop import Loop

_KEPT_ENTRIES = 1 << 24  # weights that may be held through a detail step, to look into it afterwards
_MAX_LAG = 4  # steps whose numbers may still be on their way from an accelerator
_PATIENCE = 600  # backward passes with no update; more than anyone accumulates
_HELD_BACK_DETAIL = (0, 1, 4, 16, 64, 256)


@dataclass
class Numbers:
    """What a step, or a backward pass that is part of one, came to."""

    norms: list[float | None] = field(default_factory=list)  # one for each variable
    loss: float | None = None
    lr: float | None = None
    before_clipping: float | None = None  # by the script
    after_clipping: float | None = None  # by the optimizer
    skipped: bool = False
    updates: bool = True  # False while the optimizer only accumulates
    input_non_finite: bool | None = None
    output_non_finite: bool | None = None
    passes: int | None = None
    graph_size: int | None = None

    @property
    def broken(self) -> bool:
        return not self.skipped and not math.isfinite(sum(filter(None, self.norms)) + (self.loss or 0.0))

    def absorb(self, other: "Numbers") -> None:
        """Count another backward pass as part of this step."""
        if other.loss is not None:
            self.loss = (self.loss or 0.0) + other.loss
        if other.passes is not None:
            self.passes = (self.passes or 0) + other.passes
        if other.input_non_finite is not None:
            self.input_non_finite = self.input_non_finite or other.input_non_finite
        if other.output_non_finite is not None:
            self.output_non_finite = self.output_non_finite or other.output_non_finite


@dataclass(slots=True)
class Step:
    """From just before an update until its numbers are known."""

    stream: Stream | None  # None while it is not known whether an optimizer will step
    plan: Plan
    arrays: Arrays
    keys: Sequence[int]
    names: list[tuple[str, str]]
    time: float
    counted: bool = False
    detail: Detail | None = None
    weights: dict[int, tuple[Any, Any]] | None = None  # each variable with its value before the update


class Trainee:
    """Call `begin` before each update and `finish` after it. Without an optimizer, a backward pass is a step."""

    def __init__(self, loop: "Loop", optimizer: Any) -> None:
        self.loop, self._session = loop, loop.session
        self.optimizer = weakref.ref(optimizer) if optimizer is not None else lambda: None
        self._kind = type(optimizers.inner(optimizer)).__name__ if optimizer is not None else ""
        self.layout = Layout(loop.watched, loop.models)
        self.held: set[int] = set()
        self._keys: Sequence[int] = ()
        self._names: list[tuple[str, str]] = []
        self._track: Track | None = None
        self._arrays: Arrays | None = None
        self._described: weakref.WeakSet[Stream] = weakref.WeakSet()
        self._averages: dict[int, tuple[Any, Any]] = {}
        self._accumulated: list[Numbers] = []
        self._lagging: deque[tuple[Step, Callable[[], Numbers]]] = deque()
        # Passes that no optimizer follows look like accumulation at first, so their readings wait here.
        self.certain = optimizer is not None
        self._held_back: list[tuple[StepReading, Detail | None]] = []
        self._unplaced = 0  # steps that have no stream yet
        self._held_for: Recording | None = None
        self.count: Callable[[], int | None] = lambda: None
        self.stream: Stream | None = None

    def plan(self) -> Plan:
        if not self.certain:
            step = self._unplaced
            return Plan(step, step in _HELD_BACK_DETAIL, step in _HELD_BACK_DETAIL)
        return self._track.plan() if self._track else Plan(0, True, True)

    def begin(
        self,
        arrays: Arrays,
        variables: Sequence[Any],
        keys: Sequence[int],
        look: Look | None,
        recording: Recording | None = None,
        broken: bool | None = None,
    ) -> Step | None:
        """None if there can be no run. `broken` is None if the forward pass is yet to run, and else its verdict."""
        self._arrays = arrays
        if keys is not self._keys and keys != self._keys:
            self._adopt(variables, keys, look)
        assert self._track
        stream = None
        if not self.certain:
            self._held_for = self._held_for or recording or self._session.recording(start=False)
        elif (stream := self._track.stream(recording)) is None:
            return None
        self.stream = stream
        step = Step(stream, stream.plan() if stream else self.plan(), arrays, keys, self._names, time.time())
        options = stream.recording.options if stream else self._session.options
        if step.plan.detail or (broken and stream and not stream.broken):
            self.open_detail(step)
        if options.save_on_failure and stream:
            everything = rescuing.variables(self.layout, self.optimizer())
            step.weights = {kinds.key(v): (v, x) for v, x in zip(everything, arrays.read(everything), strict=True)}
            # A bad batch is in the moving averages by now. The step before saw them last without it.
            earlier, self._averages = self._averages, rescuing.averages(self.layout, step.weights)
            step.weights |= earlier if broken else {}
        return step

    def open_detail(self, step: Step) -> None:
        """Read the weights before the update, or, after it, from those that the step kept."""
        options = step.stream.recording.options if step.stream else self._session.options
        holders = dict.fromkeys(self.loop.held_elsewhere(self), "other") | dict.fromkeys(self.held, "this")
        decay = optimizers.weight_decay(self.optimizer(), {k: self.layout.members[k].variable for k in step.keys})
        step.detail = Detail(self.layout, options, holders, decay)
        wanted = step.detail.wanted(include_frozen=step.stream not in self._described)
        if step.weights is not None:
            step.detail.read_weights(step.arrays, {key: step.weights[key][1] for key in wanted})
            return
        values = dict(zip(wanted, step.arrays.read(list(wanted.values())), strict=True))
        step.detail.read_weights(step.arrays, values)
        whole = all(key in values for key in step.keys)
        if whole and sum(math.prod(kinds.shape(variable)) for variable in wanted.values()) <= _KEPT_ENTRIES:
            step.weights = {key: (wanted[key], value) for key, value in values.items()}

    def count_step(self, step: Step) -> None:
        """Give the step its number. `finish` does that, if nobody has."""
        if step.counted:
            return
        if step.stream:
            step.plan = step.stream.begin(closer=bool(step.detail) and not step.plan.detail)
        else:
            self._unplaced += 1
        step.counted, step.plan = True, step.plan._replace(detail=bool(step.detail))

    def finish_later(self, step: Step, numbers: Callable[[], Numbers]) -> None:
        """For an ordinary step whose numbers are still on an accelerator."""
        self.count_step(step)
        self._lagging.append((step, numbers))
        self.hand_over(keep=_MAX_LAG)

    def hand_over(self, keep: int = 0) -> None:
        while len(self._lagging) > keep:
            step, numbers = self._lagging.popleft()
            assert step.stream
            step.stream.record(_reading(step, numbers()))

    def finish(
        self,
        step: Step,
        numbers: Numbers,
        gradients: Callable[[], Sequence[Any]],
        look: Look | None,
        updated: bool = True,
    ) -> None:
        """`updated` says that the weights are now as this very step left them."""
        self.hand_over()
        if not numbers.updates and not numbers.skipped:
            self._accumulated.append(numbers)
            return
        if self._accumulated and not numbers.skipped:
            parts, self._accumulated = self._accumulated, []
            for part in parts:
                numbers.absorb(part)
            # Keras averages the gradients that it accumulates.
            numbers.loss = None if numbers.loss is None else numbers.loss / (len(parts) + 1)
        stream, detail = step.stream, step.detail
        self.count_step(step)
        reading = _reading(step, numbers)
        if detail:
            detail.read_gradients(step.arrays, dict(zip(step.keys, gradients(), strict=True)))
            if updated:
                detail.read_updates(step.arrays)
            detail.read_layers(look)
            for key in step.keys:
                if key in detail.parameters:
                    detail.parameters[key].lr = numbers.lr
            reading.parameters, reading.activations = list(detail.parameters.values()), detail.activations
        if stream is None:
            self._held_back.append((reading, detail))
            if (detail and detail.moved()) or len(self._held_back) >= _PATIENCE:
                self.commit()
            return
        if step.weights and stream.recording.rescue_due(lambda: numbers.broken):
            rescuing.rescue(self._session, stream, self.layout, step.arrays, step.weights)
        self._record(stream, reading, detail)

    def commit(self) -> None:
        """No optimizer is going to step, so the readings that were held back stand."""
        held_back, self._held_back = self._held_back, []
        recording = self._held_for if self._held_for and not self._held_for.closed else None
        if held_back and self._track and (stream := self._track.stream(recording)):
            self.certain = True
            for reading, detail in held_back:
                reading.plan = reading.plan._replace(step=stream.begin().step)
                self._record(stream, reading, detail)

    def _record(self, stream: Stream, reading: StepReading, detail: Detail | None) -> None:
        if detail:
            detail.tell(stream, reading.plan.step, first=stream not in self._described)
            self._described.add(stream)
        stream.record(reading)

    def _adopt(self, variables: Sequence[Any], keys: Sequence[int], look: Look | None) -> None:
        self.layout.learn(variables, look)
        members = self.layout.members
        self._keys, self._names = keys, [(members[key].name, members[key].layer) for key in keys]
        self.held |= set(keys)
        if self._track is None:
            me = weakref.proxy(self)
            self._track = Track(
                self._session,
                "keras" if self.layout.roots() else "tensorflow",
                (self.layout.name, self.layout.identity),
                self._kind,
                samples=lambda: me._samples(),
                count=lambda: me.count(),
                checksums=partial(_checksums, weakref.ref(self)),
            )

    def _samples(self) -> dict[str, Sample]:
        assert self._arrays
        return self.loop.loads.matched(self._arrays, list(self.layout.members.values()), self.stream is None)


def _checksums(reference: "weakref.ref[Trainee]") -> list[int]:
    if (trainee := reference()) is None or trainee._arrays is None:
        return []
    variables = [trainee.layout.members[key].variable for key in trainee._keys]
    # A v1 graph's variables have values only in a session, which may be closed by now.
    if any(getattr(kinds.raw(variable), "_in_graph_mode", not hasattr(variable, "numpy")) for variable in variables):
        return []
    return checksums.of(trainee._arrays, variables)


def _reading(step: Step, numbers: Numbers) -> StepReading:
    reading = StepReading(step.plan, step.time, step.names, numbers.norms, numbers.loss, numbers.lr)
    reading.norm_after_clipping, reading.skipped = numbers.after_clipping, numbers.skipped
    reading.norm_before_clipping = numbers.before_clipping
    reading.input_non_finite, reading.output_non_finite = numbers.input_non_finite, numbers.output_non_finite
    reading.backward_passes, reading.graph_size = numbers.passes, numbers.graph_size
    return reading
