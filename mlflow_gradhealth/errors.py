"""Our exceptions, and the guards that turn a fault of ours into one warning instead of a failed training."""

import functools
import logging
import os
import re
import time
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

logger = logging.getLogger("mlflow_gradhealth")
swallowed: list[Exception] = []  # filled in strict mode only, so that tests see faults on our own threads
_warned: set[str] = set()
last_fault: tuple[str, float] = ("", 0.0)  # where, and when


class GradHealthError(Exception):
    """Wrong use or input. The message names the cause."""


class TrainingStopped(GradHealthError):
    """Raised in the training loop when a finding reaches the severity given as `stop_on`.

    `finding` is that finding, as a row of `diagnose()`. It is None if your own code raised this.
    """

    finding: Any = None


class OptionError(GradHealthError, ValueError):
    """An argument has a value that we cannot use."""


class Unreachable(GradHealthError):
    """The tracking server did not answer."""


def redact(text: object) -> str:
    """The first line of `text`, without the credentials of any URI in it."""
    text = getattr(text, "orig", None) or text  # SQLAlchemy wraps the driver's error, and adds the statement
    return without_secrets(next(iter(str(text).strip().splitlines()), ""))


def without_secrets(text: str) -> str:
    text = re.sub(r"(://[^/:@\s]*):\S*@", r"\1:***@", text)
    text = re.sub(r"(?i)(https?://)[^/\s]*@", r"\1***@", text)  # a token may be given as the user's name
    return re.sub(r"(?i)\b(password|pwd|token|secret)=[^&\s]+", r"\1=***", text)


def warn_once(message: str, key: str | None = None) -> None:
    # Logged, not `warnings.warn`: under `-W error` that would end the training.
    key = key or message
    if key not in _warned:
        _warned.add(key)
        logger.warning("gradhealth: %s", redact(message))


def forget_warnings() -> None:
    _warned.clear()


def report_fault(where: str, error: Exception) -> None:
    global last_fault
    if isinstance(error, TrainingStopped):  # the user asked for it
        raise error
    last_fault = (where, time.time())
    if os.environ.get("MLFLOW_GRADHEALTH_STRICT"):
        swallowed.append(error)
        raise error
    logger.debug("gradhealth: fault in %s", where, exc_info=error)
    warn_once(
        f"internal error in {where} ({type(error).__name__}: {redact(error)}). "
        "Training goes on; the record may have gaps.",
        key="fault",
    )


def guarded(function: Callable[P, R], where: str = "") -> Callable[P, R | None]:
    """Wrap code of ours that runs inside the user's training. It returns None if it failed."""

    @functools.wraps(function)
    def guard(*args: P.args, **kwargs: P.kwargs) -> R | None:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            report_fault(where or getattr(function, "__qualname__", "a hook"), error)
            return None

    return guard
