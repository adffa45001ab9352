"""An optimizer on a rank that does not write. It reads its shards, if it has any, and stops when the writer does."""

from torch import Tensor

from ...capture.readings import Plan, Step
from .passes import BackwardPass, Clip
from .recorder import Recorder

_IDLE = Plan(0, False, False)


class NonZeroRank(Recorder):
    _stepped = False

    def plan(self) -> Plan:
        return _IDLE

    def before_update(
        self, held: list[Tensor], passes: list[BackwardPass], clips: list[Clip], count: int, skipped: bool = False
    ) -> None:
        if self.peers is None:
            return
        plan = self.peers.advance()
        if self.peers.sharded:
            self.open(Step(plan, 0.0, self.names), self.measure(held, passes, clips), passes, not self._stepped, False)
        self._stepped = True

    def after_update(self) -> None:
        self.replan()
        if self.peers is None:
            return
        if opened := self.close():
            self.peers.send(opened[1].part)
        if self.autologger.options.stop_on and (stop := self.peers.stopping.follow(self.peers.step)):
            raise stop
