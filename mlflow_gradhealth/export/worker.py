"""A background thread that does one job again and again."""

import contextlib
import queue
import time
from collections.abc import Callable
from concurrent import futures

from ..errors import guarded
from ..tracking import background


class Worker:
    """`job` is told whether this is its last round. It runs when asked, and after `pause()` seconds unless None."""

    def __init__(
        self, name: str, job: Callable[[bool], object], pause: Callable[[], float | None] = lambda: None
    ) -> None:
        self._job, self._pause = guarded(job), pause
        # This queue takes no lock that a signal handler could find taken by the code that it interrupted.
        self._requests: queue.SimpleQueue[tuple[futures.Future, bool]] = queue.SimpleQueue()
        self._last: futures.Future | None = None
        self._busy_since: float | None = None
        background.start(name, self._loop)

    def ask(self, last: bool = False) -> futures.Future:
        """Done when a round that began after this call is, or the last round."""
        if self._last:
            return self._last
        done: futures.Future = futures.Future()
        if last:
            self._last = done
        self._requests.put((done, last))
        return done

    @property
    def is_asked(self) -> bool:
        return not self._requests.empty()

    def made_progress(self) -> None:
        self._busy_since = time.monotonic()

    def wait_for(self, done: futures.Future, stall_seconds: float, seconds: float) -> bool:
        """Wait for `seconds` at most, and no longer once the job has made no progress for `stall_seconds`."""
        deadline = time.monotonic() + seconds
        while not done.done():
            now = time.monotonic()
            if (left := min(deadline, (self._busy_since or now) + stall_seconds) - now) <= 0:
                return False
            futures.wait([done], left)
        return True

    def _loop(self) -> None:
        last = False
        while not last:
            asked = []
            with contextlib.suppress(queue.Empty):
                asked.append(self._requests.get(timeout=self._pause()))
                while True:
                    asked.append(self._requests.get_nowait())
            last = any(is_last for _, is_last in asked)
            self.made_progress()
            with contextlib.suppress(Exception):  # the guard has reported it, and raises it again only in tests
                self._job(last)
            self._busy_since = None
            for done, _ in asked:
                done.set_result(None)
