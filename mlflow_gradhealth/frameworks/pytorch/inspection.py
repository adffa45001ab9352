"""The close look at one backward pass that detail steps get."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...records import Curve
from . import graph, kinds, tensors
from .forward import Call, ForwardWatch, Seen

_MAX_FUNCTIONS = 512


@dataclass
class Placed:
    sighting: graph.Sighting
    after: Seen | None
    before: Seen | None


@dataclass
class Function:
    """An activation that was called as a function, so that no module shows it."""

    operation: str
    curve: Curve
    after: Seen
    call: Call


class Inspection:
    """Create it before the backward pass, and call `finish` after."""

    def __init__(self, roots: Sequence[Tensor], forward: ForwardWatch) -> None:
        self._nodes, self.leaves = graph.walk(roots)
        self.graph_size = len(self._nodes)
        self.compiled = any(graph.name(node) == "compiled_function" for node in self._nodes)
        self.events: list[Placed] = []
        self.functions: list[Function] = []
        self._trail = list(forward.thread.trail)
        self._marks = [mark for mark, _ in self._trail]
        self.gathered = forward.gathers(self.leaves)
        self._first_after: dict[Seen, Seen] = {}  # the layer that each one first followed
        self._tracer: graph.Tracer | None = None

    def read_functions(self) -> None:
        done: set[tuple[Seen, str]] = set()
        start = bisect_right(self._marks, self._start()) if self._nodes else 0
        for index in range(max(start, 1), len(self._trail)):
            self._first_after.setdefault(self._trail[index][1], self._trail[index - 1][1])
        for node in self._nodes:
            operation, number = graph.name(node), node._sequence_nr()
            if operation not in kinds.CURVE_OF_OPERATION or len(done) >= _MAX_FUNCTIONS:
                continue
            after = self._layer_before(number)
            # Only one that takes a layer's output directly: others are gates, or parts of a formula or a loss.
            if after is None or (after, operation) in done or not self._follows(node, after, number):
                continue
            done.add((after, operation))
            if (result := graph.saved(node, "result")) is not None and result.ndim and after.calls:
                source = after.calls[-1]
                axis = source.unit_axis if source.unit_axis < result.ndim else -1
                if digest := tensors.activation_digest(result, axis):
                    call = Call(source.order, source.mode, source.backwards, output=digest)
                    call.await_gradient(node, 0)
                    self.functions.append(Function(operation, kinds.CURVE_OF_OPERATION[operation], after, call))

    def _follows(self, node: Any, after: Seen, number: int) -> bool:
        index = bisect_right(self._marks, number)
        if index < len(self._marks) and self._marks[index] == number + 1:
            module = self._trail[index][1].module()
            if module is None or kinds.curve(module) is None:
                return False  # the last operation inside some other layer, whose output is recorded
            if self._first_after.get(self._trail[index][1]) is after:
                return False  # an activation module; only its first place in the model is recorded under its name
        source = node.next_functions[0][0]
        return source is not None and source._sequence_nr() + 1 == self._marks[index - 1]

    def _start(self) -> int:
        return int(self._nodes[0]._sequence_nr())

    def probe(self, loss_is_broken: bool) -> None:
        found = list(graph.squashings(self._nodes))
        if loss_is_broken and (birth := graph.first_non_finite(self._nodes)):
            found.append(birth)
        self.events += map(self._place, found)
        self._tracer = graph.Tracer(self._nodes)

    def finish(self) -> None:
        if self._tracer:
            self.events += (self._place(sighting) for _, sighting in self._tracer.sightings())
        self._nodes, self._trail, self._tracer = [], [], None

    def _layer_before(self, number: int) -> Seen | None:
        """The last layer of this pass that had ended when node `number` was made."""
        index = bisect_right(self._marks, number)
        return self._trail[index - 1][1] if index and self._marks[index - 1] > self._start() else None

    def _place(self, sighting: graph.Sighting) -> Placed:
        index = bisect_left(self._marks, sighting.end + 1)
        before = self._trail[index][1] if index < len(self._marks) else None
        return Placed(sighting, self._layer_before(sighting.start + 1), before)
