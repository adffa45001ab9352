"""`stop_on` in a distributed job: all ranks raise after the same step, or none does.

The writing rank asks, the others answer, and it names the step. Nobody waits for a message: no rank can finish a step
before the others have begun it, so what one posts after a step, all see after the next.
"""

import pickle
import time
import uuid

from ...errors import TrainingStopped, warn_once
from .job import Job

_FLUSH_SECONDS = 60.0
_ANSWER_STEPS = 2


class Stopping:
    def __init__(self, job: Job, name: str) -> None:
        """`name` stands for one optimizer, on every rank."""
        self._job, self._name = job, name
        self._others = [rank for rank in range(job.size) if rank != job.rank]
        self._token: str | None = None  # new for each question, so that an old message is never taken for an answer
        self._asked_at = 0
        self._order: tuple[int, TrainingStopped] | None = None
        self._possible: bool | None = None

    def lead(self, step: int, reason: TrainingStopped | None) -> TrainingStopped | None:
        """On the writing rank, after `step` updates: the reason to stop, if all ranks do so now."""
        job = self._job
        if not self._others:
            return reason
        if self._order:
            return self._order[1]
        if self._possible is None and not job.recording(self._others):
            self._give_up()
        self._possible = self._possible is not False
        if not (reason and self._possible):
            return None
        if self._token is None:
            self._token, self._asked_at = uuid.uuid4().hex, step
            job.post(self._keys(f"ask/{self._name}"), self._token)
        elif job.has(self._keys(f"answer/{self._token}")):
            self._order = (step + 1, reason)
            job.post(self._keys(f"stop/{self._token}"), pickle.dumps(self._order).hex())
        elif step >= self._asked_at + _ANSWER_STEPS:
            self._give_up()
        return None

    def flushed(self) -> None:
        """The writer's record is safe, so the launcher may end it as soon as another rank exits."""
        if self._order:
            self._job.post(self._keys(f"flushed/{self._token}"))
            self._order = self._token = None

    def follow(self, step: int) -> TrainingStopped | None:
        """The same as `lead`, on another rank."""
        job = self._job
        if token := job.take(f"ask/{self._name}/{job.rank}"):
            self._token = token
            job.post([f"answer/{token}/{job.rank}"])
        if self._token and (order := job.take(f"stop/{self._token}/{job.rank}")):
            self._order = pickle.loads(bytes.fromhex(order))  # the ranks of a job trust each other
        if self._order is None or step < self._order[0]:
            return None
        reason, flushed = self._order[1], f"flushed/{self._token}/{job.rank}"
        self._order = self._token = None
        deadline = time.monotonic() + _FLUSH_SECONDS
        while not job.take(flushed) and job.recording([job.writer]) and time.monotonic() < deadline:
            time.sleep(0.05)
        return reason

    def _give_up(self) -> None:
        self._possible = False
        warn_once("stop_on is off: some rank does not train this model under autolog(stop_on=...).")

    def _keys(self, topic: str) -> list[str]:
        return [f"{topic}/{rank}" for rank in self._others]
