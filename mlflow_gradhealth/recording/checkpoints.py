"""Notes the checkpoints that a script saves, loads and uploads. Frameworks say when; we never open one as a model."""

import contextlib
import json
import os
import socket
import time
import uuid
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO

from ..config import cache_dir
from ..fingerprints import fingerprint
from ..records import SAVES, Row
from . import restores
from .recording import Recording
from .spool import ATTACHMENTS
from .stream import Stream

if TYPE_CHECKING:
    from .session import Session

_REMEMBERED = 1000


class Checkpoints:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._saved: OrderedDict[str, Row] = OrderedDict()  # by fingerprint
        self._loads: deque[tuple[restores.Load, Row]] = deque(maxlen=8)
        self.loads = 0

    def saved(self, file: Path | BinaryIO, path: Path | None = None, recording: Recording | None = None) -> None:
        """Weights were just written to `file`. `path` is the folder or prefix that users load, if not the file.

        An open file without a name is listed only if it is uploaded later.
        """
        recording = recording or self._session.existing() or self._session.recording(start=False)
        if recording is None or self._session.claimed():
            return
        row = _describe(file, path) | _position(recording)
        self._saved[row["fingerprint"]] = row
        if len(self._saved) > _REMEMBERED:
            self._saved.popitem(last=False)
        _remember(row["fingerprint"], recording.address.run_id, row["step"])
        if row["path"]:
            _put(recording, "saved", row)

    def rescue(self, stream: Stream, suffix: str, write: Callable[[Path], object]) -> None:
        """For `save_on_failure`, after `stream.begin()`: `write` saves the weights, and the sender uploads them."""
        recording, step = stream.recording, stream.next_step - 1
        name = f"step-{step}.{suffix}"
        with self._session.claim():
            recording.writer.attach(name, write)
        uri = f"runs:/{recording.address.run_id}/{ATTACHMENTS}/{name}"
        _put(recording, "uploaded", _position(recording) | {"step": step, "uri": uri, "fingerprint": uri})

    def loaded(
        self,
        file: Path | BinaryIO,
        samples: Mapping[str, restores.Sample],
        *,
        path: Path | None = None,
        step: int | None = None,
        in_use: Callable[[], bool] = bool,
    ) -> None:
        """Weights were read from `file`. `step` is what the checkpoint itself says, if anything."""
        row = _describe(file, path)
        run_id, known_step, row["uri"] = _recall(row["fingerprint"])
        row["step"] = step if known_step is None else known_step
        self.loads += 1
        self._loads.append((restores.Load(self.loads, row["fingerprint"], samples, row["step"], run_id, in_use), row))

    def examine(
        self, current: Callable[[], Mapping[str, restores.Sample]], after: int, recording: Recording
    ) -> restores.Outcome:
        """What became of the loads since the one numbered `after`, in the model that is about to train."""
        loads = [(load, row) for load, row in self._loads if load.number > after]
        if not loads:
            return restores.Outcome()
        outcome = restores.examine([load for load, _ in loads], current())
        for load, row in loads:
            if load is outcome.restored or load.fingerprint == outcome.lost:
                _put(recording, "loaded", row)
                break
        return outcome

    def logged(self, uri: str, step: int | None = None, recording: Recording | None = None) -> None:
        """A model went straight to MLflow, as `uri`."""
        if recording := recording or self._session.existing():
            row = _position(recording) | {"uri": uri, "fingerprint": uri}
            _put(recording, "uploaded", row if step is None else row | {"step": step})

    def uploaded(self, run_id: str, local: Path, artifact_path: str) -> None:
        """`local`, a file or a folder, became the artifact `artifact_path` of a run."""
        recordings = self._session.open_recordings()
        if not self._saved or not recordings:
            return
        sizes = {row["size"] for row in self._saved.values()}
        for file in sorted(local.rglob("*")) if local.is_dir() else [local]:
            if not (file.is_file() and file.stat().st_size in sizes):
                continue
            if row := self._saved.get(fingerprint(file)[0]):
                target = _entry(PurePosixPath(artifact_path, file.relative_to(local).as_posix()), row)
                owners = [r for r in recordings if any(stream.key == row["stream"] for stream in r.streams)]
                uri = f"runs:/{run_id}/{target}"
                for recording in owners or [r for r in recordings if r.address.run_id == run_id]:
                    _put(recording, "uploaded", row | {"uri": uri, "time": time.time()})
                    _remember(row["fingerprint"], recording.address.run_id, row["step"], uri)


def _entry(artifact: PurePosixPath, row: Row) -> PurePosixPath:
    """The artifact that stands for the checkpoint, given the one that holds its weights."""
    if row["path"] and row["path"] != row["file"] and len(artifact.parents) > 1:
        inside = Path(row["file"]).is_relative_to(row["path"])
        depth = len(Path(row["file"]).relative_to(row["path"]).parts) if inside else 1
        return artifact.parents[min(depth, len(artifact.parents) - 1) - 1]
    return artifact


def _describe(file: Path | BinaryIO, path: Path | None) -> Row:
    digest, size = fingerprint(file)
    name = os.path.abspath(file) if isinstance(file, Path) else None
    return {
        "fingerprint": digest,
        "size": size,
        "host": socket.gethostname(),
        "file": name,
        "path": os.path.abspath(path) if path else name,
        "time": time.time(),
    }


def _position(recording: Recording) -> Row:
    stream = recording.latest
    return {"stream": stream.key if stream else None, "step": stream.next_step if stream else 0, "time": time.time()}


def _put(recording: Recording, action: str, row: Row) -> None:
    recording.put(SAVES, [{**row, "save": uuid.uuid4().hex, "action": action}])


def _note_path(digest: str) -> Path:
    return cache_dir() / "checkpoints" / digest


def _remember(digest: str, run_id: str, step: int, uri: str | None = None) -> None:
    # A local note, so that a later process can resume at the right step without waiting on a server.
    with contextlib.suppress(OSError):
        _note_path(digest).parent.mkdir(parents=True, exist_ok=True)
        _note_path(digest).write_text(json.dumps([run_id, step, uri]))


def _recall(digest: str) -> tuple[str | None, int | None, str | None]:
    try:
        run_id, step, uri = json.loads(_note_path(digest).read_text())
    except (OSError, ValueError):
        return None, None, None
    return run_id, step, uri
