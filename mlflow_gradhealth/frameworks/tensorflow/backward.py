"""Listens to the operations of a tape's backward pass."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import backprop

from ...errors import guarded

# Takes the operation's type, those of its inputs and outputs that the tape kept, the gradients that it took and
# those that it gives. Returns the last.
Listener = Callable[[str, Sequence[Any], Sequence[Any], Sequence[Any], Any], Any]

_listeners: dict[int, Listener] = {}  # by thread
_lock = threading.Lock()


def _gradient_function(kind: Any, attrs: Any, count: int, inputs: Any, outputs: Any, taken: Any, *rest: Any) -> Any:
    given = backprop._gradient_function(kind, attrs, count, inputs, outputs, taken, *rest)
    listener = _listeners.get(threading.get_ident())
    heard = listener(tf.compat.as_str(kind), inputs or (), outputs or (), taken, given) if listener else None
    return given if heard is None else heard


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    thread = threading.get_ident()
    with _lock:
        earlier, _listeners[thread] = _listeners.get(thread), guarded(listener)
        pywrap_tfe.TFE_Py_RegisterGradientFunction(_gradient_function)
    try:
        yield
    finally:
        with _lock:
            _listeners.pop(thread)
            _listeners.update({thread: earlier} if earlier else {})
            if not _listeners:
                pywrap_tfe.TFE_Py_RegisterGradientFunction(backprop._gradient_function)


def distinct(kind: str, inputs: Any, outputs: Any, taken: Sequence[Any], given: Any) -> Any:
    """A new object for each gradient that is merely passed on: a tape never frees one that it returns twice."""
    if not isinstance(given, (list, tuple)):
        return distinct(kind, inputs, outputs, taken, [given])[0]
    return [tf.identity(g) if g is not None and any(g is other for other in taken) else g for g in given]
