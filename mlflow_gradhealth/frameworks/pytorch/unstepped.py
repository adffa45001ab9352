"""Backward passes that no optimizer step has followed: hand-written updates, or a forgotten `step()`.

They look the same as gradient accumulation at first. So their readings are held back, and are thrown away if an
optimizer steps after all.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from ...recording.readings import Plan
from ...recording.stream import Stream
from .measurement import Measurement
from .passes import Passes
from .trainee import Trainee

if TYPE_CHECKING:
    from .loop import Loop

_PATIENCE = 600  # backward passes; more than anyone accumulates
_HELD_BACK_DETAIL = (0, 1, 4, 16, 64, 256)


class Unstepped(Trainee):
    def __init__(self, loop: "Loop", leaves: Sequence[Tensor]) -> None:
        super().__init__(loop, None, leaves)
        self._held_back: list[Measurement] = []
        self._last: Measurement | None = None
        self._recording = loop.session.recording(start=False)
        self.certain = False

    def plan(self) -> Plan:
        if self.certain:
            return super().plan()
        step = len(self._held_back)
        return Plan(step, step in _HELD_BACK_DETAIL, step in _HELD_BACK_DETAIL)

    def refresh(self) -> None:
        super().refresh()
        self.detail |= not self.certain and len(self._held_back) < 2

    def after_backward(self, passes: Passes) -> None:
        if self.certain:
            self.before_update(passes)
            return
        self.track(passes)
        self._last = self.measure(passes)
        self.complete(self._last, self.plan(), passes, not self._held_back)
        self._held_back.append(self._last)

    def before_backward(self) -> None:
        """Any update that the script makes by hand has happened by now."""
        self.after_update()
        if self._close_last() or len(self._held_back) >= _PATIENCE:
            self.commit()

    def commit(self) -> None:
        self.after_update()
        self.hand_over()
        self._close_last()
        held_back, self._held_back = self._held_back, []
        if held_back and (stream := self._stream()):
            self.certain = True
            self._described.add(stream)
            for measurement in held_back:
                stream.begin()
                measurement.record(stream)

    def _stream(self) -> Stream | None:
        recording = self._recording if self._recording and not self._recording.closed else None
        return self._track.stream(recording) if self._track and self._loop.job.writes() else None

    def _close_last(self) -> bool:
        last, self._last = self._last, None
        if last is None or last.detail is None:
            return False
        last.detail.after_update()
        return last.detail.moved()
