"""Tells where a checkpoint can be had now: on this machine's disk, on another's, or in MLflow."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import GradHealthError
from ..fingerprints import DELETED, OVERWRITTEN, PRESENT, Finder
from ..records import Row
from ..tracking.server import Gone, Server


class Place(NamedTuple):
    uri: str
    state: str
    verified: bool  # it was seen to be so


class Places:
    """`saves` are rows of `SAVES` in order of time. Without `server`, those in MLflow are unverified."""

    def __init__(self, saves: Sequence[Row], server: Server | None) -> None:
        self._server, self._finder = server, Finder(saves)
        self._listings: dict[tuple[str, str], dict[str, int | None] | None] = {}
        self._latest = {(row["host"], row["file"]): row for row in saves if row["action"] == "saved"}
        self._latest |= {(None, row["uri"]): row for row in saves if row["action"] == "uploaded"}

    def best(self, rows: Sequence[Row]) -> Place:
        """Of the places that one checkpoint's rows name, the latest that still has it, those in MLflow first."""
        places = [Place(row["uri"], *self._in_mlflow(row)) for row in reversed(rows) if row["uri"]]
        places += [self._on_disk(row) for row in reversed(rows) if row["path"] and row["action"] != "uploaded"]
        return next((place for place in places if place.state == PRESENT), places[0])

    def _replaced(self, row: Row, place: tuple[str | None, str]) -> bool:
        last = self._latest.get(place, row)
        differs = any(last[name] != row[name] for name in ("fingerprint", "step"))
        differs |= bool(last["sha256"] and row["sha256"] and last["sha256"] != row["sha256"])
        return bool(last["time"] > row["time"] and differs)

    def _on_disk(self, row: Row) -> Place:
        replaced = self._replaced(row, (row["host"], row["file"]))
        if row["host"] == socket.gethostname():
            found = self._finder.find(row, replaced)
            return Place(found["path"], found["state"], True)
        state = OVERWRITTEN if replaced else row.get("state", PRESENT)
        return Place(row["path"], state, state != PRESENT)

    def _in_mlflow(self, row: Row) -> tuple[str, bool]:
        if self._replaced(row, (None, row["uri"])):
            return OVERWRITTEN, True
        scheme, _, rest = row["uri"].partition(":/")
        owner, _, path = rest.partition("/")
        if self._server is None:
            return PRESENT, False
        if scheme == "models":
            exists = self._server.has_model(owner)
            return DELETED if exists is False else PRESENT, exists is not None
        folder, _, name = path.rpartition("/")
        if (listing := self._listing(self._server, owner, folder)) is None:
            return PRESENT, False
        if name not in listing:
            return DELETED, True
        resized = None not in (listing[name], row["size"]) and listing[name] != row["size"]
        return OVERWRITTEN if resized and row["path"] in (None, row["file"]) else PRESENT, True

    def _listing(self, server: Server, run_id: str, folder: str) -> dict[str, int | None] | None:
        if (run_id, folder) not in self._listings:
            try:
                self._listings[run_id, folder] = server.files(run_id, folder)
            except GradHealthError as error:
                self._listings[run_id, folder] = {} if isinstance(error, Gone) else None
        return self._listings[run_id, folder]
