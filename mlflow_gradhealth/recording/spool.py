"""A folder that holds one writer's rows until they are delivered, so that they outlive a crash or an outage.

`*.segment` files are small and frequent. `seal` joins them into a chunk, which is deleted once it is delivered.
"""

import contextlib
import json
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from .. import chunks
from ..config import server_key, spool_dir
from ..errors import warn_once
from ..records import STREAMS
from ..tracking.server import RunAddress

ATTACHMENTS = "gradhealth/checkpoints"  # where attached files go among the artifacts
_CHUNK_ROWS = 200_000


class Spool:
    def __init__(self, folder: Path, run_id: str) -> None:
        self.folder, self.run_id = folder, run_id
        self._segments = 0
        self._in_use = FileLock(folder / "lock", thread_local=False)
        self._sealing = threading.Lock()

    @classmethod
    def create(cls, address: RunAddress, root: Path | None = None) -> "Spool":
        writer = f"{int(time.time()):x}{uuid.uuid4().hex[:8]}"
        spool = cls((root or spool_dir()) / server_key(address.tracking_uri) / writer, address.run_id)
        spool.folder.mkdir(parents=True, mode=0o700)
        spool._in_use.acquire()
        (spool.folder / "run.json").write_text(json.dumps({"run_id": address.run_id}))
        return spool

    @classmethod
    def abandoned(cls, tracking_uri: str) -> Iterator["Spool"]:
        """The spools for this server whose process is gone. Each is locked while the caller has it."""
        for note in sorted((spool_dir() / server_key(tracking_uri)).glob("*/run.json")):
            try:
                spool = cls(note.parent, json.loads(note.read_text())["run_id"])
                spool._in_use.acquire(timeout=0)
            except (Timeout, OSError, ValueError, KeyError):
                continue
            try:
                yield spool
            finally:
                spool._in_use.release()

    def append(self, rows: chunks.Tables) -> None:
        self._segments += 1
        chunks.write(rows, self.folder / f"{self._segments:08d}.segment")

    def attach(self, name: str, write: Callable[[Path], object]) -> None:
        draft, ready = self.folder / "draft", self.folder / "attached"
        for folder in (draft, ready):
            folder.mkdir(exist_ok=True)
        write(draft / name)
        (draft / name).rename(ready / name)

    def attached(self) -> list[Path]:
        return sorted(self.folder.glob("attached/*"))

    def seal(self) -> None:
        with self._sealing:
            batch: dict[Path, chunks.Tables] = {}
            for segment in sorted(self.folder.glob("*.segment")):
                try:
                    batch[segment] = chunks.read(segment)
                except chunks.BadChunk as error:  # only a power cut leaves one
                    warn_once(str(error))
                    segment.unlink()
                if sum(len(rows) for part in batch.values() for rows in part.values()) >= _CHUNK_ROWS:
                    self._join(batch)
            self._join(batch)

    def _join(self, batch: dict[Path, chunks.Tables]) -> None:
        if not batch:
            return
        rows = chunks.merge(batch.values())
        if STREAMS.name in rows:
            unique = {row["stream"]: row for row in rows[STREAMS.name].to_pylist()}
            rows[STREAMS.name] = chunks.table(STREAMS, list(unique.values()))
        first, last = min(batch).stem, max(batch).stem
        chunks.write(rows, self.folder / f"{self.folder.name}-{first}-{last}.parquet")
        for segment in batch:
            segment.unlink()
        batch.clear()

    def sealed(self) -> list[Path]:
        return sorted(self.folder.glob("*.parquet"))

    def is_empty(self) -> bool:
        return not (self.sealed() or self.attached() or any(self.folder.glob("*.segment")))

    def release(self) -> None:
        """Remove the folder if all is delivered, else leave it for `gradhealth sync`."""
        with contextlib.suppress(OSError):
            if self.is_empty():
                shutil.rmtree(self.folder, ignore_errors=True)
            self._in_use.release()
