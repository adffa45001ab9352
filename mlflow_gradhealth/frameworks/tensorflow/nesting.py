"""An update inside a graph's loop or inner function cannot return its numbers, so it calls back with them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function.atomic_function import partitioned_call_op

from ...errors import guarded
from ...hooks import register
from ...recording.recording import Recording
from ..keras.loop import Loop
from ..keras.trainee import Trainee
from . import definitions, notes
from .stations import Station, Visit
from .tensors import SAFE_HIGH, SAFE_LOW


class Nest:
    """Stands in for the inner function. The callbacks run on TensorFlow's threads, while the caller waits."""

    def __init__(self, name: str, definition: Any, stations: Sequence[Station], specs: Sequence[Any]) -> None:
        self._stations = stations
        self._place: tuple[Loop, Recording] | None = None
        self._visits: dict[Station, Visit | None] = {}
        self._stepped: dict[Trainee, None] = {}
        self._forward = {station: station.forward() for station in stations}
        self._xla = definition.attr[definitions.XLA] if definitions.compiled(definition) else None
        types = [tf.as_dtype(output.type) for output in definition.signature.output_arg]
        self._function = notes.traced_apart(partial(self._stand_in, name, types), specs)
        self.name: str = self._function.name.decode()

    @guarded
    def open(self, loop: Loop) -> None:
        """On the training thread, which alone knows the active run."""
        recording = loop.session.recording()
        self._place = (loop, recording) if recording else None

    def close(self) -> list[Trainee]:
        stepped, self._stepped, self._place = self._stepped, {}, None
        return list(stepped)

    def _stand_in(self, name: str, types: list[Any], *arguments: Any) -> list[Any]:
        plans = [_flags(partial(self._begin, station), [], 2) for station in self._stations]
        peeks = [
            tf.cond(wanted, partial(self._peek, station, arguments), partial(tf.constant, False))
            for station, (_, wanted) in zip(self._stations, plans, strict=True)
        ]
        with tf.control_dependencies(peeks):
            outputs = self._call(name, arguments, types)
        at = count = len(types) - sum(station.results for station in self._stations)
        done = [outputs[0].op]
        for station, (detail, _) in zip(self._stations, plans, strict=True):
            results, at = outputs[at : at + station.results], at + station.results
            halves = results[0][: sum(station.site.present)]
            odd = ~tf.reduce_all((halves > SAFE_LOW**2 / 2) & (halves < SAFE_HIGH**2 / 2))
            report = partial(self._report, partial(self._finish, station))
            with tf.control_dependencies(done):
                done = [tf.cond(detail | odd, partial(report, results), partial(report, results[:1]))]
        with tf.control_dependencies(done):
            return [tf.identity(output) for output in outputs[:count]]

    def _call(self, name: str, arguments: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        config = context.context().function_call_options.as_attrs()["config_proto"]
        enums = [dtype.as_datatype_enum for dtype in types]
        return list(partitioned_call_op(name, arguments, True, enums, config, None, self._xla).outputs)

    def _peek(self, station: Station, arguments: Sequence[Any]) -> Any:
        name, given = self._forward[station]
        values = self._call(name, arguments, [tensor.dtype for tensor in given]) if name else []
        return self._report(partial(self._see, station), values)

    @staticmethod
    def _report(receive: Any, values: Sequence[Any]) -> Any:
        return _flags(lambda *arrays: receive([np.asarray(array) for array in arrays]), values, 1)[0]

    def _begin(self, station: Station) -> tuple[bool, bool]:
        """Whether the step needs its gradients, and whether its activations."""
        visit = self._visits[station] = station.begin(*self._place) if self._place else None
        detail = bool(visit and visit.detail)
        return detail, bool(detail and visit and visit.loop.session.options.log_activations)

    def _see(self, station: Station, values: Sequence[Any]) -> None:
        if visit := self._visits.get(station):
            station.see(visit, values)

    def _finish(self, station: Station, results: Sequence[Any]) -> None:
        if visit := self._visits.pop(station, None):
            station.finish(visit, results)
            if visit.step:
                self._stepped[visit.trainee] = None


def _flags(callback: Callable[..., Any], values: Sequence[Any], count: int) -> list[Any]:
    """Calls back from the graph, for `count` flags. They are false if the callback gives none, as when it fails."""

    def shell(safe: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *arrays: np.array(safe(*arrays) or [False] * count)

    return list(
        tf.unstack(tf.reshape(register(tf.numpy_function, callback, list(values), tf.bool, shell=shell), [count]))
    )
