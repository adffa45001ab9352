"""Keeps track of a script's models and optimizers without keeping them alive.

The heap is never scanned for them: holding what `gc` lists breaks a tuple that another thread is building.
"""

import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def script_globals() -> Iterator[tuple[str, Any]]:
    """Of the code that is running. Not locals: reading them leaves a copy on the frame, which keeps them alive."""
    for namespace in {id(frame.f_globals): frame.f_globals for frame in frames()}.values():
        yield from namespace.copy().items()


class Instances:
    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # not all can be hashed

    def add(self, instance: Any) -> None:
        if id(instance) not in self._known:
            self._known[id(instance)] = instance

    def __contains__(self, instance: Any) -> bool:
        return id(instance) in self._known

    def of(self, kind: type | tuple[type, ...]) -> list[Any]:
        """Those that were added, and those that global variables hold, which may be older than `autolog()`."""
        found = [reference() for reference in self._known.valuerefs()] + [value for _, value in script_globals()]
        # `isinstance` would ask each object for its class, which wakes lazy proxies.
        return list({id(instance): instance for instance in found if issubclass(type(instance), kind)}.values())
