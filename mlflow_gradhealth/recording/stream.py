"""The rows of one model under one optimizer in one attempt."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ..errors import warn_once
from ..records import ACTIVATIONS, EVENTS, LAYERS, PARAMETERS, STEPS, WEIGHTS, Event, Record, Row, State, state_of
from .readings import LayerInfo, Plan, StepReading, WeightInfo
from .schedule import Schedule, Sentinel
from .statistics import Statistics

if TYPE_CHECKING:
    from .recording import Recording

RING_STEPS = 32


class Stream:
    """Call `begin` once for each step, and `record` in the same order, at once or some steps later."""

    def __init__(self, recording: "Recording", key: str, first_step: int) -> None:
        self.recording, self.key, self.first_step = recording, key, first_step
        self.next_step = first_step
        self.adaptive = True  # ranks that must agree on detail steps turn this off
        self.checksums: Callable[[], Sequence[int]] = tuple  # of the trained weights as they are now, if still there
        self.entries = 0  # in the trained weights
        self.moved_time = 0.0  # when an update was last seen to move them, or first to break them
        self._options = recording.options
        self._schedule = Schedule(first_step, self._options.log_every_n_steps)
        self._sentinel = Sentinel()
        self._statistics = Statistics()
        self._ring: deque[StepReading] = deque(maxlen=RING_STEPS)
        self._described: dict[tuple[str, str], Row] = {}
        self._unseen: set[str] = set()
        self._events = 0
        self._last_time: float | None = None

    def plan(self) -> Plan:
        """What the coming step will need, without using it up."""
        return self._schedule.plan(self.next_step)

    @property
    def broken(self) -> bool:
        """Whether a NaN or infinity has been recorded."""
        return self._sentinel.broken

    def begin(self, closer: bool = False) -> Plan:
        """With `closer`, the step gets detail whatever the schedule says."""
        plan = self._schedule.take(self.next_step)
        if closer and self.adaptive:
            plan = Plan(plan.step, True, True)
        self.next_step += 1
        self.recording.latest = self
        return plan

    def describe(self, step: int, layers: Sequence[LayerInfo], weights: Sequence[WeightInfo]) -> None:
        """Give the model's layout, layers in execution order. Only what changed is stored."""
        self.entries = sum(math.prod(weight.shape) for weight in weights if weight.trainable)
        for position, layer in enumerate(layers):
            self._put_changed(LAYERS, layer.layer, step, {**vars(layer), "position": position})
        for position, weight in enumerate(weights):
            shape = {"shape": "x".join(map(str, weight.shape)), "size": math.prod(weight.shape)}
            self._put_changed(WEIGHTS, weight.parameter, step, {**vars(weight), **shape, "position": position})

    def note(
        self,
        step: int,
        kind: Event,
        *,
        layer: str | None = None,
        next_layer: str | None = None,
        operation: str | None = None,
        value: float | None = None,
        text: str | None = None,
    ) -> None:
        self._events += 1
        where = {"layer": layer, "next_layer": next_layer, "operation": operation}
        self._put(EVENTS, step, [{"number": self._events, "kind": kind.value, "value": value, "text": text, **where}])

    def unseen(self, what: str) -> None:
        """Say once what cannot be recorded, as a noun phrase. The diagnosis repeats it."""
        if what not in self._unseen:
            self._unseen.add(what)
            self.note(self.first_step, Event.UNSEEN, text=what)
            warn_once(f"not recorded: {what}. The rest is.")

    def record(self, reading: StepReading) -> None:
        step, norms = reading.plan.step, reading.norms
        row = self._step_row(reading)
        # Detail first: a reader that sees the step must find all of it.
        if reading.plan.detail:
            self._put_detail(reading)
        elif norms is not None:
            self._ring.append(reading)
        was_broken = self._sentinel.broken
        idle = norms.count(None) + norms.count(0.0) if norms else 0
        if not reading.skipped and self._sentinel.upset(reading.loss, row["grad_norm"], reading.lr, idle):
            self._store_ring()
            if self.adaptive:
                self._schedule.look_closer(self.next_step)
        if self._sentinel.broken != was_broken:
            self.moved_time = reading.time
        self._put(STEPS, step, [row])
        certain = step == self.first_step or self._sentinel.broken != was_broken
        if certain or (reading.plan.probe and self.recording.acts_on_findings):
            self.recording.review_now()

    def _step_row(self, reading: StepReading) -> Row:
        norm, clipped = total_norm(reading.norms), reading.norm_after_clipping
        if reading.norm_before_clipping is not None:
            norm, clipped = reading.norm_before_clipping, norm
        elapsed = None if self._last_time is None else reading.time - self._last_time
        self._last_time = reading.time
        return {
            "time": reading.time,
            "loss": reading.loss,
            "loss_state": state_of(reading.loss),
            "lr": reading.lr,
            "grad_norm": norm,
            "grad_state": State.UNAVAILABLE.value if reading.norms is None and norm is None else state_of(norm),
            "clipped_grad_norm": clipped,
            "skipped": reading.skipped,
            "input_non_finite": reading.input_non_finite,
            "output_non_finite": reading.output_non_finite,
            "step_time": elapsed,
            "backward_passes": reading.backward_passes,
            "graph_size": reading.graph_size,
            "detail": reading.plan.detail,
        }

    def _put_detail(self, reading: StepReading) -> None:
        step, wants, statistics = reading.plan.step, self._options.wants, self._statistics
        rows = [statistics.parameter(p) for p in reading.parameters if wants(p.layer)]
        if any(0 < (row.get("update_norm") or 0) < math.inf for row in rows):
            self.moved_time = reading.time
        self._put(PARAMETERS, step, rows)
        self._put(ACTIVATIONS, step, [statistics.activation(a) for a in reading.activations if wants(a.layer)])

    def _store_ring(self) -> None:
        while self._ring:
            reading = self._ring.popleft()
            rows = [
                {"parameter": name, "layer": layer, "detail": False, "grad_norm": norm, "grad_state": state_of(norm)}
                for (name, layer), norm in zip(reading.names, reading.norms or (), strict=True)
                if self._options.wants(layer)
            ]
            self._put(PARAMETERS, reading.plan.step, rows)

    def _put_changed(self, record: Record, name: str, step: int, row: Row) -> None:
        if self._described.get((record.name, name)) != row:
            self._described[record.name, name] = row
            self._put(record, step, [dict(row)])

    def _put(self, record: Record, step: int, rows: list[Row]) -> None:
        for row in rows:
            row["stream"], row["step"] = self.key, step
        if rows:
            self.recording.put(record, rows)


def total_norm(norms: list[float | None] | None) -> float | None:
    present = [norm for norm in norms or () if norm is not None]
    if not present:
        return None
    total = math.hypot(*present)
    # `hypot` lets an infinity hide a NaN.
    return math.nan if total == math.inf and any(map(math.isnan, present)) else total
