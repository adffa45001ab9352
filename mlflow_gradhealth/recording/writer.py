"""Two background threads. The writer spools rows and never waits on a network; the sender delivers the spool."""

import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from .. import chunks
from ..config import Options
from ..errors import guarded, redact, warn_once
from ..records import EVENTS, RECORDS, STREAMS, Event, Record, Row
from ..tracking.server import RunAddress, Server, keep_off_global_random
from .delivery import Delivery
from .observer import Observer
from .spool import Spool

SPOOL_SECONDS = 2.0
FIRST_UPLOAD_SECONDS, LAST_UPLOAD_SECONDS = 10.0, 300.0
MAX_QUEUED_ROWS = 500_000
WAIT_SECONDS = 30.0  # for a flush, and for the end of a run


class _Worker:
    """A daemon thread that does one job again and again: after a pause, or at once when asked."""

    def __init__(self, name: str, job: Callable[[bool], object], pause: Callable[[], float]) -> None:
        self._job, self._pause = guarded(job), pause
        self._wake = threading.Event()
        self._waiting: deque[tuple[threading.Event, bool]] = deque()
        threading.Thread(target=self._loop, name=f"gradhealth-{name}", daemon=True).start()

    def ask(self, last: bool = False) -> threading.Event:
        """The event is set when a round that began after this call is done."""
        done = threading.Event()
        self._waiting.append((done, last))
        self._wake.set()
        return done

    def _loop(self) -> None:
        keep_off_global_random()
        last = False
        while not last:
            self._wake.wait(self._pause())
            self._wake.clear()
            asked = [self._waiting.popleft() for _ in range(len(self._waiting))]
            last = any(is_last for _, is_last in asked)
            try:
                self._job(last)
            finally:
                for done, _ in asked:
                    done.set()


class Writer:
    def __init__(self, address: RunAddress, options: Options, observer: Observer) -> None:
        self._address, self._options, self._observer = address, options, observer
        self._queue: deque[tuple[Record, list[Row]]] = deque()
        self._rows_in = self._rows_out = 0
        self._dropped: dict[str, int] = {}
        self._streams: list[Row] = []
        self._urgent = False
        self._spool: Spool | None = None
        self._delivery: Delivery | None = None
        self._started = time.monotonic()
        self._writer = _Worker("writer", self._write, lambda: SPOOL_SECONDS)
        self._sender = _Worker("sender", self._send, self._upload_pause)

    def put(self, record: Record, rows: list[Row]) -> None:
        if self._rows_in - self._rows_out > MAX_QUEUED_ROWS and record is not STREAMS:
            self._drop(len(rows), "the queue was full")
            return
        self._rows_in += len(rows)
        self._queue.append((record, rows))

    def attach(self, name: str, write: Callable[[Path], object]) -> None:
        """Have `write` make a file now, which the sender uploads with the record."""
        self._writer.ask().wait(WAIT_SECONDS)  # the writer opens the spool
        self._open_spool().attach(name, write)
        self._sender.ask()

    def review(self, wait: bool) -> None:
        self._urgent = True
        done = self._writer.ask()
        if wait:
            done.wait(WAIT_SECONDS)

    def flush(self, last: bool = False) -> None:
        deadline = time.monotonic() + WAIT_SECONDS
        self._writer.ask(last).wait(WAIT_SECONDS)
        self._sender.ask(last).wait(max(0.0, deadline - time.monotonic()))

    def close(self) -> None:
        self.flush(last=True)
        if self._spool and not self._spool.is_empty():
            warn_once(
                f"part of the record of run {self._address.run_id} is still to be sent. It is kept in "
                f"{self._spool.folder}; run `gradhealth sync` on this machine when the server answers.",
                key=f"unsent {self._address.run_id}",
            )

    def _write(self, last: bool) -> None:
        urgent, self._urgent = self._urgent, False
        batches: dict[str, list[Row]] = {}
        for _ in range(len(self._queue)):
            record, rows = self._queue.popleft()
            self._rows_out += len(rows)
            batches.setdefault(record.name, []).extend(rows)
        self._streams += batches.pop(STREAMS.name, [])
        dropped = self._dropped.copy() if self._streams else {}
        for reason, count in dropped.items():
            key = {"stream": self._streams[-1]["stream"], "step": 0, "number": time.time_ns()}
            batches.setdefault(EVENTS.name, []).append({**key, "kind": Event.DROPPED, "value": count, "text": reason})
        if not batches:
            return
        # Each chunk repeats the streams, so that it can be read alone.
        batches[STREAMS.name] = self._streams
        tables = {name: chunks.table(RECORDS[name], rows) for name, rows in batches.items()}
        try:
            self._open_spool().append(tables)
        except OSError as error:
            lost = sum(map(len, batches.values())) - len(self._streams) - len(dropped)
            self._drop(lost, f"the spool could not be written ({error.strerror})")
        else:
            for reason, count in dropped.items():
                self._dropped[reason] -= count
                if not self._dropped[reason]:
                    del self._dropped[reason]
        if self._observer.see(tables, urgent):
            self._sender.ask()

    def _open_spool(self) -> Spool:
        if self._spool is None:
            try:
                self._spool = Spool.create(self._address)
            except OSError as error:
                self._spool = Spool.create(self._address, Path(tempfile.mkdtemp(prefix="gradhealth-")))
                warn_once(f"the spool folder cannot be used ({error}), so {self._spool.folder} is.", key="spool")
        return self._spool

    def _drop(self, count: int, reason: str) -> None:
        self._dropped[reason] = self._dropped.get(reason, 0) + count
        warn_once(f"rows are being dropped: {reason}. Training goes on.", key="dropped")

    def _upload_pause(self) -> float:
        return min(max(FIRST_UPLOAD_SECONDS, (time.monotonic() - self._started) / 12), LAST_UPLOAD_SECONDS)

    def _send(self, last: bool) -> None:
        if self._spool is None:
            return
        try:
            if self._delivery is None:
                self._delivery = Delivery(self._spool, Server(self._address.tracking_uri), self._options.store_uri)
            self._delivery.send()
        except Exception as error:
            warn_once(
                f"the record cannot be sent to run {self._address.run_id} ({redact(error)}). It is kept in "
                f"{self._spool.folder} and tried again; after the run, `gradhealth sync` sends what is left.",
                key=f"unsent {self._address.run_id}",
            )
        else:
            self._observer.delivered(last)
        finally:
            if last:
                self._spool.release()
