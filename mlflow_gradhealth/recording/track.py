"""One model under one optimizer, followed across runs and resumes. The entry point for a framework."""

from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary

from ..records import Event
from .readings import Plan
from .recording import Recording
from .restores import Outcome, Sample
from .session import Session
from .stream import Stream

_FIRST = Plan(0, True, True)


class Track:
    def __init__(
        self,
        session: Session,
        framework: str,
        model: tuple[str, object],
        optimizer: str,
        *,
        samples: Callable[[], Mapping[str, Sample]],
        count: Callable[[], int | None],
        checksums: Callable[[], Sequence[int]],
        resumed: Callable[[], bool] = bool,
    ) -> None:
        """
        `model` is a name, and a hashable that tells the model from others without keeping it alive.
        `optimizer` is a name, empty if there is none.
        `samples()` samples the current weights by name, and `count()` gives the optimizer's own number of
        updates. They are called before the first step, and before the step that follows a load.
        `checksums()` gives one for each trained tensor, or none once they are gone. It must keep nothing alive.
        `resumed()` says whether the optimizer's state was loaded, which matters for one that keeps no count.
        """
        self._session, self._framework, self._model, self._optimizer = session, framework, model, optimizer
        self._samples, self._count, self._checksums, self._resumed = samples, count, checksums, resumed
        self._streams: WeakKeyDictionary[Recording, str] = WeakKeyDictionary()
        self._current: Stream | None = None
        self._loads_seen = 0

    def plan(self) -> Plan:
        """What the coming step needs. It starts no run, so it may be called before the forward pass."""
        stream = self._find(self._session.existing())
        return stream.plan() if stream and self._loads_seen == self._session.checkpoints.loads else _FIRST

    def stream(self, recording: Recording | None = None) -> Stream | None:
        """Where the coming step goes; call it before the update. None if there can be no run."""
        recording = recording or self._session.existing() or self._first_recording()
        if recording is None:
            return None
        stream, checkpoints = self._find(recording), self._session.checkpoints
        if stream is None or self._loads_seen != checkpoints.loads:
            checkpoints.training_begins(recording, in_our_run=False)
            outcome = checkpoints.examine(self._samples, self._loads_seen, recording)
            self._loads_seen = checkpoints.loads
            stream = self._resume(recording, stream, outcome)
            if lost := outcome.lost:
                checkpoints.mattered(lost, recording)
                stream.note(
                    stream.next_step, Event.RESET, value=outcome.share, text=lost.fingerprint, layer=outcome.layer
                )
        self._current = stream
        checkpoints.before_step(stream)
        return stream

    def _first_recording(self) -> Recording | None:
        no_run = self._session.runs.active_id() is None
        if recording := self._session.recording():
            self._session.checkpoints.training_begins(recording, in_our_run=no_run)
        return recording

    def _find(self, recording: Recording | None) -> Stream | None:
        if self._current is not None and self._current.recording is recording:
            return self._current
        if recording is None or recording not in self._streams:
            return None
        return next(stream for stream in recording.streams if stream.key == self._streams[recording])

    def _resume(self, recording: Recording, stream: Stream | None, outcome: Outcome) -> Stream:
        restored = outcome.restored
        # Weights that merely resemble a checkpoint did not go back to it: a copy was loaded, to be evaluated.
        if stream and not outcome.exact:
            return stream
        # An optimizer that we saw step in another run starts this one at 0, whatever it has counted.
        count = (self._count() or 0) if outcome.exact or self._current is None else 0
        step = count
        # Loaded weights with a new optimizer in a new run are fine-tuning, which counts from 0.
        continues = count or self._resumed() or (restored and restored.run_id == recording.address.run_id)
        if restored and restored.step is not None and continues and (outcome.exact or not count):
            step = restored.step
        if stream and (step == stream.next_step or (restored and restored.step is None and not count)):
            return stream
        if restored:
            self._session.checkpoints.mattered(restored, recording)
            if (stream or step) and restored.resumed_attempt != recording.attempt:
                recording.begin_attempt()
                restored.resumed_attempt = recording.attempt
        origin = restored.fingerprint if restored else None
        stream = recording.open_stream(self._framework, self._model, self._optimizer, step, origin)
        self._streams[recording], stream.checksums = stream.key, self._checksums
        return stream
