"""An optimizer applies gradients: measured at once in eager code, and noted for later in a traced function."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from ...capture.readings import Numbers
from ...errors import guarded, warn_once
from ...hooks import Around
from ..keras import kinds, optimizers
from ..keras.forward import Look
from ..keras.loop import Loop
from ..keras.recorder import OpenStep, Recorder
from . import metadata, summary, tapes, tensors
from .metadata import Site, metadata_of
from .summary import Summary, Taps
from .tensors import ARRAYS


class _PerThread(threading.local):
    rate: Any = None  # as the optimizer last worked it out


thread = _PerThread()


class Updates:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._wrapped: list[int] = []  # ids of optimizers that a loss scaler is calling now, on any replica's thread
        self._applied: weakref.WeakKeyDictionary[Recorder, list[int | None]] = weakref.WeakKeyDictionary()

    def apply(self, optimizer: Any, gradients: Any, variables: Sequence[Any], run: Callable[[], Any]) -> Around:
        """`run` makes the update. The hook has used up any iterators, so nothing here may fail before it is yielded."""
        finish = self._prepare(optimizer, gradients, variables)
        inner = [id(optimizers.inner(optimizer))] if finish and optimizers.scales_loss(optimizer) else []
        self._wrapped += inner
        try:
            yield run
        finally:
            for key in inner:
                self._wrapped.remove(key)
        if finish:
            finish()

    @guarded
    def _prepare(self, optimizer: Any, gradients: Any, variables: Sequence[Any]) -> Callable[[], object] | None:
        """Gives what is to be done after the update."""
        if id(optimizer) in self._wrapped or not len(gradients) or len(gradients) != len(variables):
            return None
        eager = tf.executing_eagerly()
        begun = (self._begin if eager else self._note)(optimizer, list(gradients), list(variables))
        return lambda: begun and (self._finish if eager else self._noted)(*begun)

    @guarded
    def _begin(self, optimizer: Any, gradients: list[Any], variables: list[Any]) -> tuple[Any, ...] | None:
        if tf.distribute.has_strategy():
            warn_once("a step under a distribution strategy is recorded only inside a tf.function.")
            return None
        keys = [kinds.key(variable) for variable in variables]
        recorder = self._loop.recorder(optimizer, keys)
        given = tensors.ids(gradients)
        gradients = _converted(gradients, variables)
        if not gradients:
            return None
        with tensors.untaped():
            own_rate = kinds.is_a(optimizer, "BaseOptimizer")
            found = summary.summarize(optimizer, variables, Taps([gradients]), rate=not own_rate)
            present = [gradient is not None for gradient in found.gradients]
            numbers = summary.read(optimizer, found.vector._numpy(), found.names, present, lambda: found.gradients)
            look = self._loop.take_passes(keys, numbers, given)
            if numbers.passes is None and None not in given and given == self._applied.get(recorder):
                numbers.passes = 0
            self._applied[recorder], tapes.thread.last = given, None
            step = recorder.begin(ARRAYS, variables, keys, look, broken=numbers.broken)
        return (recorder, step, numbers, found, look) if step else None

    @guarded
    def _finish(self, recorder: Recorder, step: OpenStep, numbers: Numbers, found: Summary, look: Look | None) -> None:
        with tensors.untaped():
            if numbers.lr is None and kinds.is_a(recorder.optimizer(), "BaseOptimizer") and thread.rate is not None:
                rate = kinds.raw(thread.rate)
                numbers.lr = None if tf.is_symbolic_tensor(rate) else float(tensors.host(rate).reshape(-1)[0])
            recorder.end(step, numbers, lambda: found.gradients, look)
        self._loop.stepped(recorder)

    @guarded
    def _note(self, optimizer: Any, gradients: list[Any], variables: list[Any]) -> tuple[Any, ...] | None:
        graph, strategy = tf.compat.v1.get_default_graph(), tf.distribute.get_strategy()
        if not graph.building_function or not tf.compat.v1.executing_eagerly_outside_functions():
            return None
        replicas = strategy.num_replicas_in_sync
        if replicas > 1 and not isinstance(strategy, tf.distribute.MirroredStrategy):
            warn_once(f"training under {type(strategy).__name__} is not recorded.")
            return None
        noted, replica = metadata_of(graph), metadata.replica_number()
        earlier = [site for site in noted.sites if site.optimizer and site.optimizer() is optimizer]
        turn = noted.applies[id(optimizer), replica]
        noted.applies[id(optimizer), replica] += 1
        site = earlier[turn] if turn < len(earlier) else Site(graph, optimizer, variables)
        if site not in earlier:
            noted.sites.append(site)
            for other in (*earlier, site):
                other.repeated = bool(earlier)
        leaves = tf.nest.flatten(gradients, expand_composites=True)
        # A gradient from an enclosing graph is captured by the optimizer in a moment anyway.
        leaves = [graph.capture(leaf) if tf.is_symbolic_tensor(leaf) else leaf for leaf in leaves]
        site.constant = not any(tf.is_symbolic_tensor(leaf) and leaf.op.type != "Const" for leaf in leaves)
        site.replicas.append(tf.nest.pack_sequence_as(gradients, leaves, expand_composites=True))
        keys = set(site.keys)
        for one in noted.passes:
            if one.replica == replica and not keys.isdisjoint(one.variables.keys() - one.applied):
                one.applied |= keys
                site.passes.append(one)
        self._loop.recorder(optimizer, keys)
        return graph, site, replicas

    @guarded
    def _noted(self, graph: Any, site: Site, replicas: int) -> None:
        site.finished += 1
        if site.finished == replicas:
            site.prepare(graph)


def _converted(gradients: list[Any], variables: list[Any]) -> list[Any]:
    """Empty if the optimizer is about to refuse them: that error is its own to raise."""
    try:
        return [
            g if g is None or isinstance(g, (tf.Tensor, tf.IndexedSlices)) else tf.convert_to_tensor(g, v.dtype)
            for g, v in zip(gradients, variables, strict=True)
        ]
    except (TypeError, ValueError):
        return []
