"""Hashes large checkpoints, and looks for those that are gone, off the training thread."""

import contextlib
import io
import os
import time
from collections.abc import Callable
from concurrent import futures
from pathlib import Path
from typing import BinaryIO

from ..errors import guarded
from ..fingerprints import PRESENT, Finder, sha256
from ..records import FILES, Row
from ..tracking import background
from .run import RunRecorder

WAIT_SECONDS = 10.0  # at a flush or the end of a run
_BACKLOG = 8  # files held open. A checkpoint beyond them gets no hash, so a copy of it is not recognised.


class CheckpointFiles:
    def __init__(self) -> None:
        self._jobs: list[futures.Future] = []
        self._present: dict[str, tuple[RunRecorder, Row]] = {}  # by checkpoint

    def hash(self, source: Path | BinaryIO, row: Row, then: Callable[[], object]) -> None:
        """Fill in `row["sha256"]` in the background, and call `then`. The script may delete the file meanwhile."""
        # Windows lets nobody rename or delete a file that is open.
        if row["sha256"] or row["shard"] or os.name == "nt" or sum(not job.done() for job in self._jobs) >= _BACKLOG:
            return
        # `getvalue` makes no copy until the script writes to its buffer again.
        file: BinaryIO = source.open("rb") if isinstance(source, Path) else io.BytesIO(source.getvalue())  # type: ignore[attr-defined]

        def job() -> None:
            with file, contextlib.suppress(OSError):
                whole = sha256(file)
                if row["modified"] is None or os.fstat(file.fileno()).st_mtime_ns == row["modified"]:
                    row["sha256"] = whole
                    then()

        self._in_turn(job)

    def follow(self, run: RunRecorder, row: Row) -> None:
        """Tell the record if this checkpoint is renamed, overwritten or deleted: other machines cannot look."""
        self._present[row["checkpoint"]] = (run, row)

    def tell(self, run: RunRecorder, row: Row) -> None:
        if row["path"] and not run.closed:
            run.writer.put(FILES, [{"state": PRESENT, **row, "time": time.time()}])

    def look(self) -> None:
        if self._present and sum(not job.done() for job in self._jobs) < 2 * _BACKLOG:
            self._in_turn(self._look)

    def settle(self) -> None:
        self.look()
        futures.wait(self._jobs, WAIT_SECONDS)

    def _look(self) -> None:
        followed = list(self._present.values())
        finder = Finder(row for _, row in followed)
        for run, row in followed:
            found = {} if run.closed else finder.find(row)
            if found and found["state"] != PRESENT:  # the script may have renamed it while we looked
                found = Finder(other for _, other in followed).find(row)
            if found.get("state") != PRESENT:
                self._present.pop(row["checkpoint"], None)
            if found and (found["state"], found["file"]) != (PRESENT, row["file"]):
                row.update(found)
                self.tell(run, row)

    def _in_turn(self, job: Callable[[], object]) -> None:
        earlier = [one for one in self._jobs if not one.done()]
        self._jobs = [*earlier, background.call("hasher", lambda: (futures.wait(earlier), guarded(job)()))]
