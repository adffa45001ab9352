"""Takes sealed chunks from a spool to their three places: the side store, the run's artifacts, MLflow metrics."""

from .. import chunks
from ..errors import redact, warn_once
from ..store import open_store
from ..tracking import metrics
from ..tracking.server import Server
from .spool import ATTACHMENTS, Spool


class Delivery:
    def __init__(self, spool: Spool, server: Server, store_uri: str | None) -> None:
        self._spool, self._server, self._store_uri = spool, server, store_uri
        self._stored: set[str] = set()

    def send(self) -> None:
        """Raises if the server fails. Every part can be repeated, so the caller just tries again later."""
        self._spool.seal()
        run_id = self._spool.run_id
        for path in self._spool.sealed():
            if path.name not in self._stored:
                self._store(path.name, chunks.read(path))
        for path in self._spool.attached():
            self._server.upload(run_id, path, ATTACHMENTS)
            path.unlink()
        for path in self._spool.sealed():
            self._server.upload(run_id, path, chunks.FOLDER)
            self._server.log_metrics(run_id, metrics.of_chunk(chunks.read(path)))
            path.unlink()
            self._stored.discard(path.name)

    def _store(self, name: str, rows: chunks.Tables) -> None:
        # A failure here loses nothing: every reader fills the store from the uploaded chunks.
        try:
            open_store(self._server.uri, self._store_uri).ingest(self._spool.run_id, name, rows)
            self._stored.add(name)
        except Exception as error:
            warn_once(
                f"the side store cannot be written ({redact(error)}). The record still goes to the run's artifacts, "
                "and `gradhealth sync` fills the store from there.",
                key="store",
            )


def deliver_abandoned(server: Server, store_uri: str | None) -> None:
    """Send what trainers on this machine left behind when they died or gave up."""
    for spool in Spool.abandoned(server.uri):
        try:
            Delivery(spool, server, store_uri).send()
        except Exception as error:
            warn_once(f"the rows left in {spool.folder} cannot be sent to run {spool.run_id} ({redact(error)}).")
        else:
            spool.release()
