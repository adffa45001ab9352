"""What the Keras and TensorFlow hooks of one session share: its trainees, and backward passes yet to be applied."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...errors import guarded
from ...recording.session import Session
from ..instances import Instances
from . import kinds, optimizers
from .forward import Arrays, Look, Trail
from .loads import Loads
from .trainee import Numbers, Trainee

_WAITING_PASSES = 4096


@dataclass(eq=False)
class Pass:
    """A backward pass that has been run, for the optimizer that will apply it."""

    waiting: set[int]  # keys of the variables whose gradients have not been applied
    numbers: Numbers
    look: Look | None


@dataclass
class _Unstepped:
    trainee: Trainee
    finish: list[Callable[[], object]] = field(default_factory=list)  # its last step, which may yet move weights


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.trails: list[Trail] = []  # of the tapes that are recording
        self.depth = 0  # of layer calls


class Loop:
    arrays: Arrays  # of Keras's backend

    def __init__(self, session: Session) -> None:
        self.session, self.loads = session, Loads(session)
        self._watched: list[weakref.ref[Any]] = []
        self.models = Instances()  # Keras layers and `tf.Module`s
        self._forget()
        session.on_flush.append(self._hand_over)
        session.on_fork.append(self._forget)

    def _forget(self) -> None:
        self.thread = _PerThread()
        self._trainees: weakref.WeakValueDictionary[int, Trainee] = weakref.WeakValueDictionary()  # by optimizer
        self._kept: dict[int, Trainee] = {}  # while the optimizer lives
        self._unstepped: dict[frozenset[int], _Unstepped] = {}
        self._passes: deque[Pass] = deque(maxlen=_WAITING_PASSES)
        self.recent: deque[weakref.ref[Trainee]] = deque(maxlen=4)  # those that stepped last

    def met(self, _: Any, model: Any, /, *args: Any, **kwargs: Any) -> None:
        self.models.add(model)

    def watch(self, model: object) -> bool:
        self._watched = [weakref.ref(other) for other in (model, *self.watched())]
        return True

    def watched(self) -> list[Any]:
        return [model for reference in self._watched if (model := reference()) is not None]

    def trainee(self, optimizer: Any, keys: Collection[int] = (), keep: bool = True) -> Trainee:
        """`keys` are variables that it is known to train. Without `keep`, the caller keeps the trainee alive."""
        trainee = self._trainees.get(id(optimizer))
        if trainee is None:
            trainee = self._trainees[id(optimizer)] = Trainee(self, optimizer)
            if keep:
                self._kept[id(optimizer)] = trainee
                weakref.finalize(optimizer, self._retire, id(optimizer)).atexit = False
            if kinds.is_a(optimizer, "BaseOptimizer"):
                reference = trainee.optimizer
                trainee.count = lambda: optimizers.updates_done(reference())
        trainee.held.update(keys)
        for group in [group for group in self._unstepped if not group.isdisjoint(keys)]:
            entry = self._unstepped.pop(group)
            if entry.trainee.certain:
                _close(entry)
        return trainee

    def _retire(self, key: int) -> None:
        self._trainees.pop(key, None)
        if trainee := self._kept.pop(key, None):
            guarded(trainee.hand_over)()

    def owner(self, keys: Collection[int]) -> Trainee | None:
        """The newest trainee with an optimizer for any of these variables."""
        return next((t for t in reversed(list(self._trainees.values())) if not t.held.isdisjoint(keys)), None)

    def held_elsewhere(self, trainee: Trainee) -> set[int]:
        """Variables of the optimizers that take turns with this one; one that it replaced does not count."""
        others = [other for other in list(self._trainees.values()) if other is not trainee]
        return {key for other in others if other.held.isdisjoint(trainee.held) for key in other.held}

    def unstepped(self, keys: Collection[int]) -> Trainee:
        """The trainee for backward passes that no optimizer follows. Any update by hand has happened by now."""
        if (entry := self._unstepped.get(frozenset(keys))) is None:
            entry = self._unstepped[frozenset(keys)] = _Unstepped(Trainee(self, None))
        _close(entry)
        if entry.trainee.certain:
            self._passes = deque((p for p in self._passes if p.waiting.isdisjoint(keys)), _WAITING_PASSES)
        return entry.trainee

    def finish_later(self, keys: Collection[int], finish: Callable[[], object]) -> None:
        self._unstepped[frozenset(keys)].finish.append(finish)

    def add_pass(self, keys: Collection[int], numbers: Numbers, look: Look | None) -> None:
        self._passes.append(Pass(set(keys), numbers, look))

    def waiting_look(self, keys: Sequence[int]) -> Look | None:
        return next((one.look for one in self._passes if one.look and not one.waiting.isdisjoint(keys)), None)

    def take_passes(self, keys: Sequence[int], into: Numbers) -> Look | None:
        """Add the passes that gave these variables their gradients to a step, and give the fullest look at one."""
        looks = []
        for waiting in list(self._passes):
            if not waiting.waiting.isdisjoint(keys):
                waiting.waiting.difference_update(keys)
                into.absorb(waiting.numbers)
                into.before_clipping = waiting.numbers.before_clipping if into.passes == 1 else None
                looks += [waiting.look] if waiting.look else []
                if not waiting.waiting:
                    self._passes.remove(waiting)
        return max(looks, key=lambda look: len(look.sightings), default=None)

    @guarded
    def stepped(self, trainee: Trainee) -> None:
        """On the training thread, after an update. It raises `TrainingStopped` if the user asked for that."""
        self.recent.append(weakref.ref(trainee))
        if trainee.stream:
            trainee.stream.recording.between_steps()

    def _hand_over(self) -> None:
        for trainee in list(self._trainees.values()):
            trainee.hand_over()
        for entry in list(self._unstepped.values()):
            _close(entry)
            entry.trainee.commit()
        if self.session.existing() is None:  # the run is ending: let go of its variables
            self._unstepped.clear()
            self._passes.clear()


def _close(entry: _Unstepped) -> None:
    while entry.finish:
        guarded(entry.finish.pop())()


_loops: weakref.WeakKeyDictionary[Session, weakref.ref[Loop]] = weakref.WeakKeyDictionary()


def loop_of(session: Session) -> Loop:
    loop = _loops[session]() if session in _loops else None
    if loop is None:
        loop = Loop(session)  # the session's own lists keep it alive
        _loops[session] = weakref.ref(loop)
    return loop
