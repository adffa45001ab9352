"""Our own threads. On them, MLflow's client gives up soon, and draws nothing from the `random` that training uses."""

import contextvars
import functools
import inspect
import os
import random
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import requests
from mlflow.utils import rest_utils

REQUEST_SECONDS = 20.0  # of silence, plus a second for each megabyte sent
RETRY_PAUSES = (0.2, 1.0)

# These draw the jitter of their retries from `random`.
_DRAWING = (
    "urllib3.util.retry",
    "mlflow.utils.request_utils",
    "mlflow.utils.rest_utils",
    "mlflow.store.tracking.sqlalchemy_store",
    "botocore.retryhandler",
    "google.api_core.retry.retry_base",
)

_thread = threading.local()


def on_our_thread() -> bool:
    return hasattr(_thread, "generator")


def start(name: str, job: Callable[[], object]) -> None:
    """Run `job` on a daemon thread, in the caller's MLflow workspace."""
    context = contextvars.copy_context()
    threading.Thread(target=context.run, args=(_as_ours, job), name=f"gradhealth-{name}", daemon=True).start()


def call(name: str, job: Callable[[], object]) -> Future:
    """Run `job` once, so that the caller can choose how long to wait for it."""
    done: Future = Future()

    def run() -> None:
        try:
            done.set_result(job())
        except Exception as error:
            done.set_exception(error)

    try:
        start(name, run)
    except RuntimeError:  # from Python 3.12, no thread starts at exit; the limits on requests still hold
        _as_ours(run)
    return done


def _as_ours(job: Callable[[], object]) -> None:
    _thread.generator = random.Random()
    try:
        keep_off_global_random()
        _shorten_requests()
        job()
    finally:
        vars(_thread).pop("generator", None)


class _ThreadAwareRandom:
    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_thread, "generator", random), name)


def keep_off_global_random() -> None:
    """Covers the libraries that are loaded by now. Other threads see no change."""
    for name in _DRAWING:
        _replace_random(name, _ThreadAwareRandom())
    _replace_random("mlflow.telemetry.client", random.Random())  # our first call may start its thread, which draws


def _replace_random(module: str, generator: object) -> None:
    if getattr(sys.modules.get(module), "random", None) is random:
        vars(sys.modules[module])["random"] = generator


@functools.cache
def _shorten_requests() -> None:
    """MLflow would try a dead server for minutes. We try again later ourselves, with the rows safe on disk."""
    original = getattr(rest_utils, "_get_http_response_with_retries", None)
    if original is None or list(inspect.signature(original).parameters)[:3] != ["method", "url", "max_retries"]:
        return  # our threads are then as patient as MLflow; nobody waits for them without a limit

    @functools.wraps(original)
    def request(method: str, url: str, max_retries: int, *args: Any, **kwargs: Any) -> Any:
        if not on_our_thread():
            return original(method, url, max_retries, *args, **kwargs)
        body: Any = kwargs.get("data")
        is_file = hasattr(body, "seek")
        if "MLFLOW_HTTP_REQUEST_TIMEOUT" not in os.environ:
            limit = REQUEST_SECONDS + (requests.utils.super_len(body) / 1e6 if is_file else 0)
            kwargs["timeout"] = min(kwargs.get("timeout") or limit, limit)
        for pause in () if url.endswith("/runs/create") else RETRY_PAUSES[:max_retries]:  # that would make two runs
            began = time.monotonic()
            try:
                return original(method, url, 0, *args, **kwargs)
            except requests.RequestException:
                if time.monotonic() - began > REQUEST_SECONDS / 2:  # only a quick failure is worth another try now
                    raise
            time.sleep(pause)
            if is_file:
                body.seek(0)
        return original(method, url, 0, *args, **kwargs)

    rest_utils._get_http_response_with_retries = request
