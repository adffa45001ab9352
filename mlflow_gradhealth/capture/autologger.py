"""What `autolog()` turned on."""

import threading
from collections.abc import Callable

from ..config import Options
from ..export.observer import Observer
from .checkpoints import Checkpoints
from .run import RunRecorder
from .runs import Runs


class _Logged(threading.local):
    loss: float | None = None
    lent: float | None = None  # to backward passes that an optimizer may yet apply


class Autologger(Runs):
    """Adapters reach it through a `StepRecorder` for each model and optimizer."""

    def __init__(self, options: Options, observe: Callable[[RunRecorder], Observer]) -> None:
        super().__init__(options, observe)
        self.checkpoints = Checkpoints(self)
        self.watchers: list[Callable[[object], bool]] = []  # serve `watch()`; False for another framework's model
        self._logged = _Logged()
        self.on_change.append(self._forget_loss)

    def log_loss(self, value: float) -> None:
        self._logged.loss = (self._logged.loss or 0.0) + value

    def take_loss(self, certain: bool) -> float | None:
        """What this thread has logged since its last step. An optimizer may yet step if not `certain`."""
        logged = self._logged
        loss, logged.loss = logged.loss, None
        if loss is not None or logged.lent is not None:
            total = (loss or 0.0) + (logged.lent or 0.0)
            loss, logged.lent = (total, None) if certain else (loss, total)
        return loss

    def forget_lent_loss(self) -> None:
        self._logged.lent = None

    def _forget_loss(self) -> None:
        self._logged.loss = self._logged.lent = None
