"""Tells which step the weights in a checkpoint are from. A script may save weights that it kept, or went back to.

The trained weights get a checksum whenever the script saves or copies them, and a checkpoint's tensors are held
against those.
"""

import time
from array import array
from collections import deque
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..records import Row
from .recording import Recording

_REMEMBERED = 2000
# A running average copies the weights on every step. Those of a large model are not read that often.
_LARGE, _APART = 1_000_000, 8  # entries; steps


class Contents(NamedTuple):
    """Of a checkpoint. Without checksums, it is taken to hold the weights as they are now."""

    checksums: frozenset[int] = frozenset()
    has_nan: bool | None = None

    def joined(self, other: "Contents") -> "Contents":
        return Contents(self.checksums | other.checksums, self.has_nan or other.has_nan)


@dataclass(slots=True)
class _Version:
    checksums: array
    position: Row
    streams: int  # that the run had by then


class Versions:
    def __init__(self) -> None:
        self._trained: WeakKeyDictionary[Recording, deque[_Version]] = WeakKeyDictionary()
        self._loaded: deque[tuple[frozenset[int], Row]] = deque(maxlen=8)
        self._saved: WeakKeyDictionary[Recording, _Version] = WeakKeyDictionary()  # since the last step
        self._copied_at: tuple[str, int] = ("", 0)

    def copied(self, recording: Recording) -> None:
        """The script has taken the weights, perhaps to keep them as the best so far."""
        if (stream := recording.latest) is None:
            return
        (key, step), self._copied_at = self._copied_at, (stream.key, stream.next_step)
        if key != stream.key or stream.next_step - step >= (_APART if stream.entries > _LARGE else 1):
            self._note(recording)

    def loaded(self, contents: Contents, position: Row) -> None:
        self._loaded.append((contents.checksums, position))

    def position(self, recording: Recording | None, contents: Contents) -> Row:
        """The `stream`, `step` and `weights_time` of these weights."""
        saved = contents.checksums
        now = self._note(recording) if recording else None
        if recording and now:
            self._saved[recording] = now
        for version in reversed(list(self._trained.get(recording, ()))) if recording and saved else ():
            # One from before another optimizer began may cover only weights that have been frozen since.
            comparable = version.streams == len(recording.streams if recording else ())
            comparable |= now is not None and len(now.checksums) == len(version.checksums)
            if comparable and saved.issuperset(version.checksums):
                return version.position
        untrained = not (recording and recording.latest)
        for loaded, position in reversed(list(self._loaded)) if saved else ():
            if saved <= loaded or (untrained and loaded and loaded <= saved):
                return position
        return now.position if now else _now(recording)

    def changed_since_saved(self, recording: Recording) -> bool:
        """Before a step. True at most once for each save."""
        saved = self._saved.pop(recording, None) if self._saved else None
        return saved is not None and saved.checksums != _checksums(recording)

    def _note(self, recording: Recording) -> _Version | None:
        if (latest := recording.latest) is None or not (checksums := _checksums(recording)):
            return None
        version = _Version(checksums, _now(recording), len(recording.streams))
        versions = self._trained.setdefault(recording, deque(maxlen=_REMEMBERED))
        twin = next((other for other in reversed(list(versions)) if other.checksums == version.checksums), None)
        # Weights that never left that version are stuck, and have not been restored.
        if twin and (twin is not versions[-1] or latest.moved_time > twin.position["weights_time"]):
            version.position = twin.position
        versions.append(version)
        return version


def _checksums(recording: Recording) -> array:
    """Of all that its optimizers train. Empty if the one that stepped last is gone."""
    by_source = {stream.checksums: stream for stream in list(recording.streams)}  # an optimizer's attempts share one
    found = {stream: checksums() for checksums, stream in by_source.items()}
    return array("q", chain(*found.values()) if recording.latest and found.get(recording.latest) else ())


def _now(recording: Recording | None) -> Row:
    stream = recording.latest if recording else None
    return {"stream": stream and stream.key, "step": stream.next_step if stream else 0, "weights_time": time.time()}
