"""Backward passes that no optimizer step has followed: hand-written updates, or a forgotten `step()`."""

from collections.abc import Sequence

from torch import Tensor

from ...capture.autologger import Autologger
from . import shards
from .forward import ForwardWatch
from .job import Job
from .passes import BackwardPass, Clip
from .recorder import Recorder
from .registry import alive

_CLIPS_FOLLOWED = 4  # of a script that clips one parameter at a time; its last one is followed too


class Unstepped(Recorder):
    """Its step is open from the end of one backward pass until the start of the next."""

    def __init__(self, autologger: Autologger, forward: ForwardWatch, job: Job, leaves: Sequence[Tensor]) -> None:
        super().__init__(autologger, forward, job, None)
        self._leaves, self.ids = forward.registry.references(leaves), set(map(id, leaves))
        self._pass: list[BackwardPass] = []
        self._first = True

    def held(self) -> list[Tensor]:
        return alive(self._leaves)

    def after_backward(self, one: BackwardPass) -> None:
        self._pass, self._first = [one], self.first
        if list(map(id, held := self.held())) != self.order:
            self.follow(held, self._pass)
        self.before_update(held, self._pass, [], 1)
        self.plan_ahead()

    def clipped(self, clips: Sequence[Clip]) -> None:
        """The update will use the gradients as they are now, so they are measured again."""
        if self._open and (len(clips) <= _CLIPS_FOLLOWED or sum(len(clip.ids) for clip in clips) == len(self.ids)):
            earlier, measurement = self._open[1], self.measure(self.held(), self._pass, clips)
            measurement.known, self._open = earlier.known, (self._open[0], measurement)
            if self._reader:
                self._reader[0].read_parameters(self._layout(), self._first, shards.Placement(0))

    def end(self) -> None:
        """No backward pass may follow."""
        if opened := self.close():
            self.finish(*opened)
        if self._job.writes():
            self.commit()
