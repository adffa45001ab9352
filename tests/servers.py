"""Real servers on loopback."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests


def need(found, what, how):
    """Outside CI, skip where a program is absent. In CI that is a failure."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{what} is not installed. Install it with: {how}")
    return found


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def server_environment(folder, **extra):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    return inherited | {
        "PATH": str(Path(sys.executable).parent),  # with Docker on it, MLflow would try its socket
        "XDG_CACHE_HOME": str(folder / "cache"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
        **extra,
    }


@contextlib.contextmanager
def mlflow_server(folder, *arguments, port=None, prefix="", backend=None, workers=1, env=None):
    """`mlflow server` over `folder/mlflow.db`, with proxied artifacts. Gives its address."""
    port = port or free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--workers", str(workers), "--backend-store-uri", backend or f"sqlite:///{folder}/mlflow.db"]
    command += ["--artifacts-destination", str(folder / "served"), *arguments]
    command += ["--static-prefix", prefix] if prefix else []
    log, url = folder / "server.log", f"http://127.0.0.1:{port}{prefix}"
    with log.open("ab") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env=server_environment(folder, **(env or {})),
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        wait_for(f"{url}/health", process, log)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for(url, process, log):
    deadline = time.monotonic() + 240
    while process.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(requests.RequestException):
            if requests.get(url, timeout=5).ok:
                return
        time.sleep(0.2)
    raise RuntimeError(f"The server did not start:\n{log.read_text()[-3000:]}")
