"""Follows a script through its MLflow runs, with one `Recording` for each."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ..config import Options
from ..errors import TrainingStopped, guarded, warn_once
from ..hooks import Hooks
from ..tracking.fluent import FluentRuns
from ..tracking.own_run import OwnRun
from ..tracking.server import RunAddress
from .checkpoints import Checkpoints
from .observer import Observer
from .recording import Recording
from .spool import Spool


class _Claims(threading.local):
    count = 0


class Session:
    """What `autolog()` turned on. Frameworks reach it through a `Track` for each model and optimizer."""

    def __init__(self, options: Options, observe: Callable[[Recording], Observer]) -> None:
        self.options, self._observe = options, observe
        self.hooks = Hooks()
        self.checkpoints = Checkpoints(self)
        self.runs = FluentRuns(self.hooks, self.end, self.checkpoints.uploaded, _leave_ending)
        # Frameworks add to these lists.
        self.on_flush: list[Callable[[], object]] = []  # hand over readings that are still held back
        self.on_fork: list[Callable[[], object]] = []  # forget what belongs to the parent
        self.watchers: list[Callable[[object, object], bool]] = []  # serve `watch()`; False for a foreign model
        self._recordings: dict[str, Recording] = {}  # by the first id of the run
        self._lock = threading.RLock()
        self._claims = _Claims()

    def configure(self, options: Options) -> None:
        """What is recorded changes with the next run; what is done about findings changes now."""
        self.options = options
        reactions = ("on_finding", "stop_on", "save_on_failure", "silent")
        for recording in self.open_recordings():
            recording.options = replace(recording.options, **{name: getattr(options, name) for name in reactions})

    def claimed(self) -> bool:
        """Whether this thread is inside `claim`."""
        return self._claims.count > 0

    @contextmanager
    def claim(self) -> Iterator[None]:
        """For a framework that runs on another one: the lower one records nothing meanwhile."""
        self._claims.count += 1
        try:
            yield
        finally:
            self._claims.count -= 1

    def existing(self) -> Recording | None:
        """The recording of the active run, if it has one. Does no I/O."""
        run_id = self.runs.active_id()
        return self._find(run_id) if run_id else None

    def recording(self, start: bool = True) -> Recording | None:
        """The recording of the active run. With `start`, a script that has no run gets one."""
        if recording := self.existing():
            return recording
        with self._lock:
            address = self.runs.active() or (self.runs.start() if start else None)
            return self.recording_for(address) if address else None

    def recording_for(self, address: RunAddress) -> Recording:
        with self._lock:
            if not (recording := self._find(address.first_id)):
                recording = self._recordings[address.first_id] = Recording(address, self.options, self._observe)
            return recording

    def _find(self, run_id: str) -> Recording | None:
        if recording := self._recordings.get(run_id):
            return recording
        for recording in self.open_recordings():
            if recording.address.matches(run_id):
                return recording
        return None

    def open_recordings(self) -> list[Recording]:
        return list(self._recordings.values())

    def flush(self) -> None:
        self._collect()
        for recording in self.open_recordings():
            recording.flush()

    def end(self, run_id: str) -> None:
        self._collect()
        if (recording := self._find(run_id)) and self._recordings.pop(recording.address.first_id, None):
            recording.close()

    def end_all(self) -> None:
        self._collect()
        for run_id in list(self._recordings):
            guarded(self.end)(run_id)

    def forked(self) -> None:
        """The parent's threads did not come along, and its runs are not ours to write or end."""
        self._recordings, self._lock = {}, threading.RLock()
        self.runs.forget()
        self.checkpoints.forked()
        for forget in self.on_fork:
            forget()

    def _collect(self) -> None:
        for hand_over in (*self.on_flush, self.checkpoints.settle):
            with suppress(TrainingStopped):  # it is raised in the training loop, not where a run ends
                guarded(hand_over)()


def _leave_ending(run: OwnRun) -> None:
    """In a spool of its own, for `gradhealth sync`."""
    others = any(spool.address.matches(run.first_id) for spool in Spool.on_disk(run.tracking_uri))
    for spare in (False, True):
        with suppress(OSError):
            Spool.create(run, spare).release()
            break
    if not others:  # else the user has just been told to sync
        warn_once(f"the end of run {run.run_id} is still to be sent. Run `gradhealth sync` on this machine later.")
