"""Tells how the process is ending, for the status of a run that we started."""

import dis
import sys
import threading
from types import FrameType
from typing import Any

from ..frameworks.instances import frames
from ..hooks import Around, Hooks

_failed_in: FrameType | None = None  # the script's outermost frame, if `sys.exit` was last called with a failure


def listen(hooks: Hooks) -> None:
    def exiting(_: Any, code: Any = None) -> Around:
        global _failed_in
        if threading.current_thread() is threading.main_thread():
            _failed_in = None if code in (None, 0) else list(frames())[-1]
        yield None

    hooks.wrap(sys, "exit", exiting, "Ending a run as failed after `sys.exit(1)`")


def of_script() -> str:
    """For an `atexit` handler, which Python does not tell."""
    if hasattr(sys, "ps1") or getattr(sys.modules.get("IPython"), "get_ipython", bool)():
        return "FINISHED"  # an interactive session remembers errors that it went on from
    if error := getattr(sys, "last_value", None):
        return "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
    # A script that caught the exit has run on to its last line.
    caught = _failed_in is None or dis.opname[_failed_in.f_code.co_code[_failed_in.f_lasti]].startswith("RETURN")
    return "FINISHED" if caught else "FAILED"


def of_forked_worker() -> str:
    """While `multiprocessing` shuts the worker's threads down, it has the exit code at hand."""
    codes = (frame.f_locals.get("exitcode") for frame in frames() if frame.f_code.co_name == "_bootstrap")
    return "FAILED" if next(codes, 0) else "FINISHED"
