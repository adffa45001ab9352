"""Turns one stream's steps into rows, off the training thread."""

import math
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from ..config import Options
from ..records import ACTIVATIONS, LAYERS, PARAMETERS, SIGNALS, STEPS, WEIGHTS, Record, Row, State, state_of
from . import signals
from .readings import Detail, Numbers, Step
from .statistics import Statistics

STEPS_BEFORE_ANOMALY = 32


class RowBuilder:
    def __init__(self, key: str, options: Options, put: Callable[[Record, list[Row]], None]) -> None:
        self._key, self._wants, self._write = key, options.wants, put
        self._statistics = Statistics()
        self._recent: deque[tuple[Step, Numbers]] = deque(maxlen=STEPS_BEFORE_ANOMALY)  # ordinary steps
        self._described: dict[tuple[str, str], tuple] = {}
        self._signals: dict[tuple[str, str], float] = {}
        self._last_time: float | None = None

    def add(self, steps: list[tuple[Step, Numbers, bool]]) -> None:
        """Each step comes with whether it is an anomaly."""
        # Detail first: a reader that sees the step must find all of it.
        for step, numbers, anomaly in steps:
            if step.detail:
                self._describe(step.plan.step, step.detail)
                self._put_detail(step, step.detail, numbers)
            elif numbers.norms is not None:
                self._recent.append((step, numbers))
            while anomaly and self._recent:
                self._put_norms(*self._recent.popleft())
        self._write(STEPS, [self._step_row(step, numbers) for step, numbers, _ in steps])

    def _step_row(self, step: Step, numbers: Numbers) -> Row:
        norm = numbers.grad_norm
        elapsed = None if self._last_time is None else step.time - self._last_time
        self._last_time = step.time
        return {
            "stream": self._key,
            "step": step.plan.step,
            "time": step.time,
            "loss": numbers.loss,
            "loss_state": state_of(numbers.loss),
            "lr": numbers.lr,
            "grad_norm": norm,
            "grad_state": State.UNAVAILABLE.value if numbers.norms is None and norm is None else state_of(norm),
            "clipped_grad_norm": numbers.clipped_grad_norm,
            "skipped": numbers.skipped,
            "input_non_finite": numbers.input_non_finite,
            "output_non_finite": numbers.output_non_finite,
            "step_time": elapsed,
            "backward_passes": numbers.passes,
            "graph_size": numbers.graph_size,
            "detail": step.detail is not None,
        }

    def _describe(self, step: int, detail: Detail) -> None:
        """Only what changed is stored. A step that saw no layer run says nothing new about them."""
        ordered = not self._described or any(layer.ran for layer in detail.layers)
        layout: dict[Record, Sequence[Any]] = {LAYERS: detail.layers if ordered else [], WEIGHTS: detail.weights}
        for record, infos in layout.items():
            for position, info in enumerate(infos):
                if self._described.get((record.name, info[0])) != (position, info):
                    self._described[record.name, info[0]] = (position, info)
                    row = info._asdict() | {"position": position}
                    if record is WEIGHTS:
                        row |= {"shape": "x".join(map(str, row["shape"])), "size": math.prod(row["shape"])}
                    self._put(record, step, [row])

    def _put_detail(self, step: Step, detail: Detail, numbers: Numbers) -> None:
        number, wants = step.plan.step, self._wants
        rows = [self._statistics.parameter(p) for p in detail.parameters if wants(p.layer)]
        self._put(PARAMETERS, number, _with_unclipped(rows, step, numbers))
        self._put(ACTIVATIONS, number, [self._statistics.activation(a) for a in detail.activations if wants(a.layer)])
        rows = [row for row in signals.rows(detail, self._signals) if not row["layer"] or wants(row["layer"])]
        self._put(SIGNALS, number, rows)

    def _put_norms(self, step: Step, numbers: Numbers) -> None:
        rows = [
            {"parameter": name, "layer": layer, "detail": False, "grad_norm": norm, "grad_state": state_of(norm)}
            for (name, layer), norm in zip(step.names, numbers.norms or (), strict=True)
            if self._wants(layer)
        ]
        self._put(PARAMETERS, step.plan.step, _with_unclipped(rows, step, numbers))

    def _put(self, record: Record, step: int, rows: list[Row]) -> None:
        for row in rows:
            row["stream"], row["step"] = self._key, step
        if rows:
            self._write(record, rows)


def _with_unclipped(rows: list[Row], step: Step, numbers: Numbers) -> list[Row]:
    """Clipping by the total norm spreads a NaN to every parameter, so only the norms from before it show its birth."""
    if numbers.unclipped and numbers.broken:
        unclipped = {name: norm for (name, _), norm in zip(step.names, numbers.unclipped, strict=True)}
        for row in rows:
            row["backward_grad_norm"] = unclipped.get(row["parameter"])
    return rows
