"""Takes sealed chunks from a spool to their three places: the side store, the run's artifacts, MLflow metrics.

Every part can be repeated without doubling anything, so after a failure or a crash it is just done again.
"""

import contextlib
from collections.abc import Callable, Iterator

from .. import chunks
from ..errors import Unreachable, redact, warn_once
from ..store import Store
from ..tracking import metrics
from ..tracking.server import Missing, RunDeleted, Server, in_workspace
from .spool import ATTACHMENTS, Spool

DROPPED_TAG = "gradhealth.dropped_rows"
KEPT_DAYS = 7  # for a run that the server does not know or will not make: another server may be at the same address


class Delivery:
    """`store` and `send` may run at the same time, on two threads."""

    def __init__(self, spool: Spool, server: Server) -> None:
        self.spool, self._server = spool, server
        self._stored: set[str] = set()
        self._charted: set[str] = set()

    def store(self, open_store: Callable[[], Store], progress: Callable[[], object] = lambda: None) -> None:
        spool, store = self.spool, None
        if spool.address.pending:
            return
        names = spool.chunk_names()
        self._stored.intersection_update(names)
        for name in names:
            if name not in self._stored and (rows := spool.load(name)) is not None:
                store = store or open_store()
                progress()
                store.ingest(spool.address.run_id, name, rows)
                progress()
            self._stored.add(name)
            spool.remove_if_sent(name)

    def send(self, interrupted: Callable[[], bool] = bool) -> None:
        """Raises if the server fails. Returns early, between two chunks, once it is `interrupted`."""
        spool, server, refusal = self.spool, self._server, None
        spool.address.open(server)
        self._save_note()
        run_id = spool.address.run_id
        if spool.sealed() or spool.attached():
            server.live_run(run_id)  # an artifact store would take files for a deleted run
        for path in spool.sealed():
            if interrupted():
                return
            if (refusal and path.name in self._charted) or (rows := spool.load(path.name)) is None:
                continue
            try:
                if not refusal:
                    server.upload(run_id, path, chunks.FOLDER)
            except Unreachable:
                raise
            except Exception as error:
                refusal = error  # of the artifact store alone, so the charts can still be drawn
            summary = [] if path.name in self._charted else metrics.of_chunk(rows, spool.charted)
            self._save_note()
            server.log_metrics(run_id, summary, {} if refusal else {chunks.LATEST_TAG: path.name})
            self._charted.add(path.name)
            if not refusal:
                spool.mark_sent(path)
                self._charted.discard(path.name)
        if refusal:
            raise refusal
        for path in spool.attached():
            server.upload(run_id, path, ATTACHMENTS)
            path.unlink(missing_ok=True)

    def _save_note(self) -> None:
        with contextlib.suppress(OSError):  # a full disk is emptied by sending
            self.spool.save_note()


def deliver_abandoned(server: Server, interrupted: Callable[[], bool] = bool) -> Iterator[str]:
    """Send what trainers on this machine left behind when they died or gave up. Gives what went wrong."""
    for spool in Spool.on_disk(server.uri):
        if interrupted():
            return
        if not spool.claim():
            continue
        try:
            if trouble := _finish(spool, server, interrupted):
                yield trouble
        finally:
            spool.release()


def _finish(spool: Spool, server: Server, interrupted: Callable[[], bool]) -> str | None:
    address = spool.address
    try:
        spool.seal()
        with in_workspace(spool.workspace):
            Delivery(spool, server).send(interrupted)
            if spool.sealed() and interrupted():
                return None  # the run must not look ended before it has its rows
            if spool.dropped:
                server.set_tags(address.run_id, {DROPPED_TAG: str(spool.dropped)})
            address.report_ending(server)
        spool.save_note()
    except Exception as error:
        homeless = isinstance(error, Missing) or (address.pending and not isinstance(error, Unreachable))
        if isinstance(error, RunDeleted) or (homeless and spool.idle_seconds() > KEPT_DAYS * 86400):
            spool.discard()  # with nothing left to do about it, this is no failure of the sync
            warn_once(f"{error} The rows that were left for it on this machine are discarded.")
            return None
        kept = f" They are kept for {KEPT_DAYS} days." if homeless else ""
        return f"The rows left in {spool.folder} cannot be sent to run {address.run_id}. {redact(error)}{kept}"
    return None


def store_abandoned(spool: Spool, store: Store) -> bool:
    """Read what a trainer left behind into the store. Returns whether any of it is still to be sent."""
    if not spool.claim():
        return False
    try:
        spool.seal()
        known = store.chunk_names(spool.address.run_id)
        for name in spool.chunk_names():
            if name not in known and (rows := spool.load(name)) is not None:
                store.ingest(spool.address.run_id, name, rows)
        return bool(spool.unsent())
    finally:
        spool.release()
