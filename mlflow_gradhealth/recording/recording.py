"""Everything that this process records into one MLflow run."""

import json
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable

from .. import errors
from ..config import Options
from ..errors import TrainingStopped
from ..records import STREAMS, Event, Record, Row
from ..tracking.metrics import safe_key
from ..tracking.server import RunAddress
from .observer import Observer
from .stream import Stream
from .writer import Writer


class Recording:
    def __init__(self, address: RunAddress, options: Options, observe: Callable[["Recording"], Observer]) -> None:
        self.address, self.options = address, options
        self.streams: list[Stream] = []
        self.latest: Stream | None = None  # the one that stepped last
        self.closed = self.stopped = self._rescued = False
        self.attempt = time.time_ns() // 1000
        self.began = time.time()
        self._names: dict[tuple[str, object], str] = {}
        self._taken: Counter[str] = Counter()
        self._prefixes: list[str] = []
        self._naming = threading.Lock()  # several threads may train in one run
        self.observer = observe(self)
        self.writer = Writer(address, options, self.observer)
        self.put: Callable[[Record, list[Row]], None] = self.writer.put

    def begin_attempt(self) -> None:
        """Training went back to a checkpoint, so steps will repeat."""
        if self._prefixes:
            self.attempt = max(time.time_ns() // 1000, self.attempt + 1)
            self._names.clear()
            self._taken.clear()
            self._prefixes.clear()

    def open_stream(
        self, framework: str, model: tuple[str, object], optimizer: str, first_step: int, resumed_from: str | None
    ) -> Stream:
        """`model` is a name and something that tells this model from others of that name."""
        with self._naming:
            if model not in self._names:
                self._names[model] = self._numbered(model[0], model[0])
            model_name = self._names[model]
            optimizer_name = self._numbered(optimizer, f"{model_name}\0{optimizer}")
            label = safe_key(f"{model_name}-{optimizer_name}".replace("#", "."))
            prefix = f"gradhealth/{label}" if self._prefixes else "gradhealth"
            self._prefixes.append(prefix)
        stream = Stream(self, uuid.uuid4().hex[:12], first_step)
        options = {name: getattr(self.options, name) for name in ("ignore", "baseline", "log_every_n_steps")}
        row = {
            "stream": stream.key,
            "attempt_started": self.attempt,
            "time": time.time(),
            "model": model_name,
            "optimizer": optimizer_name,
            "framework": framework,
            "first_step": first_step,
            "resumed_from": resumed_from,
            "metric_prefix": prefix,
            "options": json.dumps(options),
        }
        self.put(STREAMS, [row])
        self.streams.append(stream)
        return stream

    def rescue_due(self, gradient_is_broken: Callable[[], bool]) -> bool:
        """Whether `save_on_failure` should save now, before the coming update. True once at most."""
        if not self.options.save_on_failure or self._rescued:
            return False
        self._rescued = self.observer.critical or gradient_is_broken()
        return self._rescued

    @property
    def acts_on_findings(self) -> bool:
        return bool(self.options.on_finding or self.options.stop_on or self.options.save_on_failure)

    def review_now(self) -> None:
        """Something may be certain now. Wait for the verdict only if the user acts on findings."""
        self.writer.review(wait=self.acts_on_findings)

    def between_steps(self, agree: Callable[[str | None], str | None] | None = None) -> None:
        """Frameworks call this after each update. It raises `TrainingStopped` if the user asked for that.

        In a job of several ranks, `agree` is told why training should end, and returns that once all of them can.
        """
        self.observer.between_steps()
        # `save_on_failure` saves at the start of a step, so let that step come first.
        unsaved = self.options.save_on_failure and self.observer.critical and not self._rescued
        reason = None if unsaved else self.observer.stop
        if reason := agree(reason) if agree else reason:
            self.observer.stop, self.stopped = None, True
            self.flush()
            raise TrainingStopped(reason)

    def flush(self) -> None:
        self.writer.flush()

    def close(self) -> None:
        self.closed = True
        where, when = errors.last_fault
        for stream in self.streams:
            if when >= self.began:
                stream.note(stream.next_step, Event.FAULT, text=where)
            stream.note(stream.next_step, Event.ENDED)
        self.writer.close()
        self.observer.finish()

    def _numbered(self, name: str, scope: str) -> str:
        self._taken[scope] += 1
        return name if self._taken[scope] == 1 else f"{name}#{self._taken[scope]}"
