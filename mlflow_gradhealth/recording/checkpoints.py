"""Notes the checkpoints that a script saves, loads and uploads. Frameworks say when; we never open one as a model."""

import contextlib
import json
import os
import socket
import time
import uuid
import zlib
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO

from ..config import cache_dir
from ..fingerprints import fingerprint
from ..records import SAVES, Row
from ..tracking import logged_models
from . import restores
from .recording import Recording
from .spool import ATTACHMENTS
from .stream import Stream

if TYPE_CHECKING:
    from .session import Session

_REMEMBERED = 1000
Moment = tuple[Recording, Row]


class Checkpoints:
    def __init__(self, session: "Session") -> None:
        self._session = session
        self._saved: OrderedDict[tuple[str, str | None], Row] = OrderedDict()  # by fingerprint and file
        self._early: deque[Row] | None = deque(maxlen=8)  # saved before the first step, with no run
        self._loads: deque[restores.Load] = deque(maxlen=8)
        self.loads = 0
        logged_models.listen(session.hooks, self._model_logged)

    def moment(self, recording: Recording | None = None) -> Moment | None:
        """Where training is now, for a checkpoint that is written in the background."""
        recording = recording or self._session.recording(start=False)
        return None if recording is None else (recording, _position(recording))

    def saved(
        self,
        file: Path | BinaryIO,
        path: Path | None = None,
        recording: Recording | None = None,
        *,
        at: Moment | None = None,
    ) -> None:
        """Weights were just written to `file`. `path` is the folder or prefix that users load, if not the file.

        An open file without a name is listed only if it is uploaded later.
        """
        if self._session.claimed():
            return
        if at := at or self.moment(recording):
            self._list(at[0], _describe(file, path) | at[1] | {"time": time.time()})
        elif self._early is not None:
            self._early.append(_describe(file, path) | {"stream": None, "step": 0})

    def training_begins(self, recording: Recording, in_our_run: bool) -> None:
        """A script with no run gets one only now, and what it has saved so far belongs to that run."""
        early, self._early = self._early, None
        for row in early if early and in_our_run else ():
            self._list(recording, row)

    def _list(self, recording: Recording, row: Row) -> None:
        key = (row["fingerprint"], row["file"])
        self._saved[key] = row
        self._saved.move_to_end(key)
        if len(self._saved) > _REMEMBERED:
            self._saved.popitem(last=False)
        _remember(row, recording.address.run_id)
        if row["path"]:
            _put(recording, "saved", row)

    def rescue(self, stream: Stream, suffix: str, write: Callable[[Path], object], intact: bool = False) -> None:
        """For `save_on_failure`, after `stream.begin()`: `write` saves the weights, and the sender uploads them.

        `intact` says that all of them are finite.
        """
        recording, step = stream.recording, stream.next_step - 1
        name = f"step-{step}.{suffix}"
        uri = f"runs:/{recording.address.run_id}/{ATTACHMENTS}/{name}"
        row = {"stream": stream.key, "step": step, "time": time.time(), "uri": uri, "fingerprint": uri}

        def write_and_mark(file: Path) -> None:
            write(file)
            if file.is_file():
                row["fingerprint"] = fingerprint(file)[0]

        with self._session.claim():
            recording.writer.attach(name, write_and_mark)
        if row["fingerprint"] != uri:
            _remember(row, recording.address.run_id)
        _put(recording, "rescued" if intact else "uploaded", row)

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
        run_id, known_step, row["uri"] = _recall(row)
        row["step"] = step if known_step is None else known_step
        self.loads += 1
        load = restores.Load(self.loads, row["fingerprint"], samples, row["step"], run_id, in_use, row)
        if (recording := self._session.existing()) and recording.streams:
            load.meant_for = recording.address.first_id
        self._loads.append(load)

    def examine(
        self, current: Callable[[], Mapping[str, restores.Sample]], after: int, recording: Recording
    ) -> restores.Outcome:
        """What became of the loads since the one numbered `after`, in the model that is about to train."""
        loads, run = [load for load in list(self._loads) if load.number > after], recording.address.first_id
        for load in loads:
            # Any later run may start from it, but only the first that trains can have lost it.
            load.meant_for = load.meant_for or run
            load.settled |= load.meant_for != run
        outcome = restores.examine(loads, current()) if loads else restores.Outcome()
        if outcome.lost:
            outcome.lost.settled = True
        return outcome

    def mattered(self, load: restores.Load, recording: Recording) -> None:
        """List a checkpoint that training began from, or should have. Several optimizers may say so of one."""
        if load.listed_in != recording.address.first_id:
            load.listed_in = recording.address.first_id
            _put(recording, "loaded", load.row)

    def logged(self, uri: str, step: int | None = None, recording: Recording | None = None) -> None:
        """A model went straight to MLflow, as `uri`."""
        if recording := recording or self._session.existing():
            row = _position(recording) | {"uri": uri, "fingerprint": uri}
            _put(recording, "uploaded", row if step is None else row | {"step": step})

    def _model_logged(self, uri: str, folder: Path) -> None:
        recording = self._session.existing()
        if known := next(self._recognised(folder), None):
            self._link(known[1], uri, recording.address.run_id if recording else None)
        else:
            self.logged(uri)

    def uploaded(self, run_id: str, local: Path, artifact_path: str) -> None:
        """`local`, a file or a folder, became the artifact `artifact_path` of a run."""
        for file, row in self._recognised(local):
            target = _entry(PurePosixPath(artifact_path, file.relative_to(local).as_posix()), row)
            self._link(row, f"runs:/{run_id}/{target}", run_id)

    def _recognised(self, local: Path) -> Iterator[tuple[Path, Row]]:
        """The files in `local` that are checkpoints seen saved, or copies of one."""
        by_content = {row["fingerprint"]: row for row in list(self._saved.values())}
        if not by_content or not self._session.open_recordings():
            return
        sizes = {row["size"] for row in by_content.values()}
        for file in sorted(local.rglob("*")) if local.is_dir() else [local]:
            if file.is_file() and file.stat().st_size in sizes and (digest := fingerprint(file)[0]) in by_content:
                yield file, self._saved.get((digest, os.path.abspath(file)), by_content[digest])

    def _link(self, row: Row, uri: str, run_id: str | None) -> None:
        recordings = self._session.open_recordings()
        owners = [r for r in recordings if any(stream.key == row["stream"] for stream in r.streams)]
        for recording in owners or [r for r in recordings if r.address.run_id == run_id]:
            linked = row | {"uri": uri, "time": time.time()}
            _put(recording, "uploaded", linked)
            _remember(linked, recording.address.run_id)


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


def _notes(row: Row) -> list[Path]:
    """The note on this very file, then that on its content: weights that hardly move may share a fingerprint."""
    place = zlib.crc32(os.fsencode(row.get("file") or ""))
    return [cache_dir() / "checkpoints" / name for name in (f"{row['fingerprint']}-{place:x}", row["fingerprint"])]


def _remember(row: Row, run_id: str) -> None:
    # A local note, so that a later process can resume at the right step without waiting on a server.
    with contextlib.suppress(OSError):
        for note in _notes(row):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps([run_id, row["step"], row.get("uri")]))


def _recall(row: Row) -> tuple[str | None, int | None, str | None]:
    for note in _notes(row):
        with contextlib.suppress(OSError, ValueError):
            run_id, step, uri = json.loads(note.read_text())
            return run_id, step, uri
    return None, None, None
