"""Tells which step the weights in a checkpoint are from. A script may save weights that it kept, or went back to.

The trained weights get a checksum whenever the script saves or copies them, and a checkpoint's tensors are held
against those.
"""

import json
import time
from array import array
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from ..records import Row
from .run import RunRecorder
from .stream import Stream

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
    """One optimizer's weights at one time."""

    checksums: array
    position: Row
    restored: bool = False


Source = Callable[[], Sequence[int]]  # a stream's `checksums`, which all attempts of one optimizer share


class Versions:
    def __init__(self) -> None:
        self._trained: WeakKeyDictionary[RunRecorder, dict[Source, deque[_Version]]] = WeakKeyDictionary()
        self._loaded: deque[tuple[float, frozenset[int], Row]] = deque(maxlen=8)
        self._saved: WeakKeyDictionary[RunRecorder, dict[Source, _Version]] = WeakKeyDictionary()  # since the last step
        self._copied_at: tuple[str, int] = ("", 0)

    def copied(self, run: RunRecorder) -> None:
        """The script has taken the weights, perhaps to keep them as the best so far."""
        if (stream := run.latest) is None:
            return
        (key, step), self._copied_at = self._copied_at, (stream.key, stream.next_step)
        if key != stream.key or stream.next_step - step >= (_APART if stream.entries > _LARGE else 1):
            self._note(run)

    def loaded(self, contents: Contents, position: Row) -> None:
        self._loaded.append((time.time(), contents.checksums, position))

    def position(self, run: RunRecorder | None, contents: Contents) -> Row:
        """The `stream`, `step` and `weights_time` of these weights, and the models that it `holds`."""
        saved, latest = contents.checksums, run.latest if run else None
        if run and latest:
            live = self._saved[run] = self._note(run)
            found = self._held_in(saved, run) if saved else live
            # Another optimizer's weights prove nothing alone, if they have been frozen since before this one began.
            if latest.checksums in found or any(_side_by_side(run, source, latest) for source in found):
                positions = [version.position for version in found.values()]
                holds = json.dumps({position["stream"]: position["step"] for position in positions}) if saved else None
                return max(
                    positions, key=lambda position: (position["weights_time"], position["stream"] == latest.key)
                ) | {"holds": holds}
        for when, loaded, position in reversed(list(self._loaded)) if saved else ():
            if run and latest and when < run.began:
                break
            # Before any training, a checkpoint may add the optimizer's state to what was loaded.
            if saved <= loaded or (not latest and loaded and loaded <= saved):
                return position
        return _now(run)  # a running average or a cast may hold all the harm so far

    def changed_since_saved(self, run: RunRecorder, stream: Stream) -> bool:
        """Before a step. True at most once for each save."""
        saved = self._saved.get(run, {}).pop(stream.checksums, None) if self._saved else None
        return saved is not None and saved.checksums != array("q", stream.checksums())

    def _held_in(self, saved: frozenset[int], run: RunRecorder) -> dict[Source, _Version]:
        """For each optimizer whose weights a checkpoint holds, the latest version that they match."""
        history = list(self._trained[run].items())
        return {source: v for source, versions in history for v in list(versions) if saved.issuperset(v.checksums)}

    def _note(self, run: RunRecorder) -> dict[Source, _Version]:
        live, history, now = {}, self._trained.setdefault(run, {}), _now(run)
        for source, stream in {stream.checksums: stream for stream in list(run.streams)}.items():
            if not (checksums := array("q", source())):
                continue
            version = live[source] = _Version(checksums, now | {"stream": stream.key, "step": stream.next_step})
            versions = history.setdefault(source, deque(maxlen=_REMEMBERED))
            if twin := next((other for other in reversed(list(versions)) if other.checksums == checksums), None):
                # Weights that never left that version are stuck, and have not been restored.
                left = twin is not versions[-1] or stream.moved_time > twin.position["weights_time"]
                if left or twin.restored:
                    version.position, version.restored = twin.position, True
            versions.append(version)
        return live


def _side_by_side(run: RunRecorder, source: Source, latest: Stream) -> bool:
    return any(stream.checksums is source and stream.moved_time > latest.began for stream in list(run.streams))


def _now(run: RunRecorder | None) -> Row:
    stream = run.latest if run else None
    return {"stream": stream and stream.key, "step": stream.next_step if stream else 0, "weights_time": time.time()}
