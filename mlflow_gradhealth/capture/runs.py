"""Follows a script through its MLflow runs, with one `RunRecorder` for each."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from ..config import Options
from ..errors import TrainingStopped, guarded, warn_once
from ..export.observer import Observer
from ..export.spool import Spool
from ..hooks import Hooks
from ..tracking import background
from ..tracking.fluent import FluentRuns
from ..tracking.own_run import OwnRun
from ..tracking.server import RunAddress
from .run import RunRecorder


class _Claims(threading.local):
    count = 0


class Runs:
    def __init__(self, options: Options, observe: Callable[[RunRecorder], Observer]) -> None:
        self.options, self._observe = options, observe
        self.hooks = Hooks()
        background.install(self.hooks)
        self.fluent = FluentRuns(self.hooks, self.end, self.changed, _leave_ending)
        # Adapters add to these lists.
        self.on_flush: list[Callable[[], object]] = []  # hand over steps that are still held back
        self.on_fork: list[Callable[[], object]] = []  # forget what belongs to the parent
        self.on_change: list[Callable[[], object]] = []  # the next step may be the first of a stream
        self.on_other_end: list[Callable[[str], object]] = []  # a run has ended in which nothing was recorded
        self._runs: dict[str, RunRecorder] = {}  # by the first id of the run
        self._found: RunRecorder | None = None  # by the last `active_run`
        self._lock = threading.RLock()
        self._claims = _Claims()

    def configure(self, options: Options) -> None:
        """What is recorded changes with the next run; what is done about findings changes now."""
        self.options = options
        reactions = ("on_finding", "stop_on", "save_on_failure", "silent")
        for run in self.open_runs():
            run.options = replace(run.options, **{name: getattr(options, name) for name in reactions})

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

    def active_run(self) -> RunRecorder | None:
        """The recorder of the active run, if it has one. Does no I/O."""
        run_id, run = self.fluent.active_id(), self._found
        if run is None or run.closed or run.address.run_id != run_id:
            run = self._found = self._find(run_id) if run_id else None
        return run

    def open_run(self, start: bool = True) -> RunRecorder | None:
        """The recorder of the active run. With `start`, a script that has no run gets one."""
        if run := self.active_run():
            return run
        with self._lock:
            address = self.fluent.active() or (self.fluent.start() if start else None)
            return self.run_at(address) if address else None

    def run_at(self, address: RunAddress) -> RunRecorder:
        with self._lock:
            if not (run := self._find(address.first_id)):
                run = self._runs[address.first_id] = RunRecorder(address, self.options, self._observe)
            return run

    def _find(self, run_id: str) -> RunRecorder | None:
        if run := self._runs.get(run_id):
            return run
        for run in self.open_runs():
            if run.address.matches(run_id):
                return run
        return None

    def open_runs(self) -> list[RunRecorder]:
        return list(self._runs.values())

    def flush(self) -> None:
        self._collect()
        for run in self.open_runs():
            run.flush()

    def end(self, run_id: str) -> None:
        self._collect()
        if (run := self._find(run_id)) and self._runs.pop(run.address.first_id, None):
            self._found = None
            run.close()
        else:
            for listener in self.on_other_end:
                listener(run_id)
        self.changed()

    def changed(self) -> None:
        """A run begins or ends, or a checkpoint was loaded."""
        for listener in self.on_change:
            listener()

    def end_all(self) -> None:
        self._collect()
        for run_id in list(self._runs):
            guarded(self.end)(run_id)

    def forked(self) -> None:
        """The parent's threads did not come along, and its runs are not ours to write or end."""
        self._runs, self._found, self._lock = {}, None, threading.RLock()
        self.fluent.forget()
        for forget in self.on_fork:
            forget()
        self.changed()

    def _collect(self) -> None:
        for hand_over in self.on_flush:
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
