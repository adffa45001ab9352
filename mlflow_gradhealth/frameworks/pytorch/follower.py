"""An optimizer on a rank that does not write. It reads its shards, if it has any, and stops when the writer does."""

from ...errors import TrainingStopped
from ...recording.readings import Plan
from .measurement import Measurement
from .passes import Passes
from .trainee import Trainee

_IDLE = Plan(0, False, False)


class Follower(Trainee):
    _measured: Measurement | None = None
    _stepped = False

    def plan(self) -> Plan:
        return self.peers.plan() if self.peers and self.peers.sharded else _IDLE

    def before_update(self, passes: Passes, skipped: bool = False) -> None:
        self.track(passes)
        if self.peers is None:
            return
        plan = self.peers.advance()
        if self.peers.sharded:
            self._measured = self.measure(passes, skipped)
            self.complete(self._measured, plan, passes, not self._stepped, layers=False)
        self._stepped = True

    def after_update(self) -> None:
        measured, self._measured = self._measured, None
        if self.peers is None:
            return
        if measured:
            if measured.detail:
                measured.detail.after_update()
            self.peers.send(measured.part)
        if self._loop.session.options.stop_on and (reason := self.peers.stopping.follow(self.peers.step)):
            raise TrainingStopped(reason)
