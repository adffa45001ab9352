"""Tells how the process is ending, for the status of a run that we started."""

import contextlib
import dis
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..frameworks.instances import frames
from ..hooks import Around, Hooks, register

_failed_in: FrameType | None = None  # the script's outermost frame, if `sys.exit` was last called with a failure


def listen(hooks: Hooks) -> None:
    def exiting(_: Any, code: Any = None) -> Around:
        global _failed_in
        if threading.current_thread() is threading.main_thread():
            _failed_in = None if code in (None, 0) else list(frames())[-1]
        yield None

    hooks.wrap(sys, "exit", exiting, "Ending a run as failed after `sys.exit(1)`")


def in_pool_worker(hooks: Hooks, end: Callable[[str], object]) -> None:
    """A `multiprocessing.Pool` ends its workers with SIGTERM, also when all has gone well."""
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL or _pool_task(list(frames())) is None:
        return

    def restore() -> None:
        if threading.current_thread() is threading.main_thread() and signal.getsignal(signal.SIGTERM) is handler:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def terminated(_: int, frame: FrameType) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if (task := _pool_task(list(frames(frame)))) is None:
            return  # it has left its loop, and is ending its run already
        try:
            end("FINISHED" if task.f_code.co_name in ("worker", "get", "put") else "KILLED")
        finally:
            signal.raise_signal(signal.SIGTERM)

    register(lambda safe: signal.signal(signal.SIGTERM, safe), terminated)
    handler = signal.getsignal(signal.SIGTERM)
    hooks.on_remove(restore)


def _pool_task(stack: list[FrameType]) -> FrameType | None:
    """What a pool's worker is doing: the frame that its loop has called. None outside a worker process."""
    for at, frame in enumerate(stack if threading.current_thread() is threading.main_thread() else ()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("multiprocessing.pool", "worker"):
            return stack[max(at - 1, 0)]
    return None


def of_script() -> str:
    """For an `atexit` handler, which Python does not tell."""
    if hasattr(sys, "ps1") or getattr(sys.modules.get("IPython"), "get_ipython", bool)():
        return "FINISHED"  # an interactive session remembers errors that it went on from
    if error := getattr(sys, "last_value", None):
        return "KILLED" if isinstance(error, KeyboardInterrupt) else "FAILED"
    # A script that caught the exit has run on to its last line.
    caught = _failed_in is None or dis.opname[_failed_in.f_code.co_code[_failed_in.f_lasti]].startswith("RETURN")
    return "FINISHED" if caught else "FAILED"


def keep_interrupt() -> None:
    """After Ctrl-C, Python ends by SIGINT, which stops a shell's loop. It forgets to whenever source text is run,
    as when an import defines a named tuple, and remembers again when such text raises."""
    if of_script() == "KILLED":
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")


def of_forked_worker() -> str:
    """While `multiprocessing` shuts the worker's threads down, it has the exit code at hand."""
    codes = (frame.f_locals.get("exitcode") for frame in frames() if frame.f_code.co_name == "_bootstrap")
    return "FAILED" if next(codes, 0) else "FINISHED"
