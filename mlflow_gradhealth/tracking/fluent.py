"""Finds the run that a script is logging to, gives it one if it has none, and hears when a run ends."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import mlflow
from mlflow.environment_variables import MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING
from mlflow.tracking import fluent

from ..errors import GradHealthError, Unreachable, guarded
from ..hooks import Around, Hooks
from . import background
from .own_run import OwnRun
from .server import RunAddress, Server, current_tracking_uri

START_SECONDS, END_SECONDS = 20.0, 10.0  # the longest waits for a server that is slow, but does answer
START_PROBE_SECONDS = 3.0


class _Chosen(threading.local):
    address: RunAddress | None = None


class FluentRuns:
    def __init__(
        self,
        hooks: Hooks,
        on_end: Callable[[str], None],
        on_start: Callable[[], None],
        on_unreported: Callable[[OwnRun], None],
    ) -> None:
        """`on_unreported` is given a run of ours whose end the server could not be told."""
        self._on_end, self._on_start, self._on_unreported = on_end, on_start, on_unreported
        self._chosen = _Chosen()
        self._uri = ("", "")  # as the script gave it, and what it meant when the last run started
        self.forget()
        hooks.wrap(mlflow.MlflowClient, "set_terminated", self._set_terminated, "Flushing when a run ends")
        # The public functions call these, so we hear of them even if they were imported by name before `autolog()`.
        hooks.wrap(fluent, "_validate_experiment_id_type", self._starting, "Making way for `start_run()`")
        hooks.wrap(fluent, "_get_or_start_run", self._get_or_start, "Sharing our run with the script's other threads")

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._ours: OwnRun | None = None
        self._our_entry: Any = None  # what MLflow takes for the active run, once the server has made it
        self._our_stack: list[Any] = []  # the active runs of the thread that took the first step
        self._our_thread = threading.current_thread()

    @contextmanager
    def directed_to(self, address: RunAddress) -> Iterator[None]:
        """Record into a run that the fluent API does not know, such as that of Lightning's logger."""
        before, self._chosen.address = self._chosen.address, address
        self._on_start()
        try:
            yield
        finally:
            self._chosen.address = before

    def active_id(self) -> str | None:
        if chosen := self._chosen.address:
            return str(chosen.run_id)
        run = mlflow.active_run()
        if run is None and threading.current_thread() is not threading.main_thread():
            run = getattr(fluent, "_get_latest_active_run", lambda: None)()  # the active run is per thread
        if run is None:
            return ours.run_id if (ours := self._ours) else None
        return str(run.info.run_id)

    def active(self) -> RunAddress | None:
        if chosen := self._chosen.address:
            return chosen
        if not (run_id := self.active_id()):
            return None
        if (ours := self._ours) and ours.matches(run_id):
            return ours
        given, meant = self._uri
        return RunAddress(meant if given == mlflow.get_tracking_uri() else current_tracking_uri(), run_id)

    def start(self) -> RunAddress:
        """If the server does not make the run at once, training goes on, and the sender asks again."""
        self._note_uri()
        ours = OwnRun.planned(self._uri[1], _script_name())
        ours.on_open = partial(self._opened, ours)
        with self._lock:
            self._ours, self._our_entry = ours, None
            self._our_stack, self._our_thread = fluent._active_run_stack.get(), threading.current_thread()
        server = Server(ours.tracking_uri)
        server.wait_for(background.call("starter", partial(ours.open, server)), START_SECONDS, START_PROBE_SECONDS)
        return ours

    @guarded
    def end_ours(self, status: str = "FINISHED") -> None:
        if (ours := self._ours) is None:
            return
        end_time = time.time_ns() // 1_000_000
        self._let_go()
        try:
            self._on_end(ours.run_id)
        finally:
            # Not `end_run()`: it waits for minutes on a dead server, and the run may be another thread's.
            ours.ending, server = (status, end_time), Server(ours.tracking_uri)
            server.wait_for(background.call("ender", partial(ours.report_ending, server)), END_SECONDS)
            if not ours.pending:
                fluent._last_active_run_id.set(ours.run_id)
            if ours.ending:
                self._on_unreported(ours)
            if monitor := fluent.run_id_to_system_metrics_monitor.pop(ours.run_id, None):
                server.wait_for(background.call("ender", monitor.finish), END_SECONDS)

    def _note_uri(self) -> None:
        self._uri = (mlflow.get_tracking_uri(), current_tracking_uri())

    def _opened(self, ours: OwnRun, run: Any) -> None:
        with self._lock:
            if self._ours is not ours:
                return
            self._our_entry = fluent.ActiveRun(run)
            self._our_stack.insert(0, self._our_entry)
        if MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING.get():
            with contextlib.suppress(Exception):  # it needs psutil
                from mlflow.system_metrics.system_metrics_monitor import SystemMetricsMonitor

                monitor = SystemMetricsMonitor(ours.run_id, resume_logging=ours.plan["resumed"])
                fluent.run_id_to_system_metrics_monitor[ours.run_id] = monitor
                monitor.start()

    def _let_go(self) -> None:
        with self._lock:
            self._our_stack[:] = [run for run in self._our_stack if run is not self._our_entry]
            self._ours = self._our_entry = None

    def _starting(self, *args: Any, **kwargs: Any) -> Around:
        # A helper thread that starts a run of its own leaves ours to the thread that trains.
        current = threading.current_thread()
        if current in (self._our_thread, threading.main_thread()) or not self._our_thread.is_alive():
            self.end_ours()
        self._note_uri()
        self._on_start()
        yield None

    def _get_or_start(self, *args: Any, **kwargs: Any) -> Around:
        """The script logs something without naming a run."""
        ours, run = self._ours, mlflow.active_run()
        if ours is None or (run is not None and run is not self._our_entry):
            return
        try:
            if mlflow.get_tracking_uri() != self._uri[0]:
                raise GradHealthError("Our run is not on the server that the script logs to now.")
            ours.open(Server(ours.tracking_uri))
        except Unreachable as error:
            yield partial(_raise, error.__cause__ or error)  # what the call would have raised without us
        except GradHealthError:
            self.end_ours()
        if entry := self._our_entry:
            yield lambda: entry

    def _set_terminated(self, original: Any, client: Any, /, run_id: str, *args: Any, **kwargs: Any) -> Around:
        if background.on_our_thread():
            return
        if (ours := self._ours) and ours.matches(run_id):
            self._let_go()

        def flush_and_end() -> Any:
            try:
                guarded(self._on_end)(run_id)
            finally:  # the run ends even if Ctrl-C breaks into our wait
                result = original(client, run_id, *args, **kwargs)
            return result

        yield flush_and_end


def listen_for_uploads(hooks: Hooks, uploaded: Callable[[str, Path, str], None]) -> None:
    """`uploaded` is given the run, the local file or folder, and the artifact that the script made of it."""

    def file(_: None, client: Any, run_id: str, local_path: Any, artifact_path: str | None = None, **__: Any) -> None:
        if not background.on_our_thread():
            local = Path(local_path)
            uploaded(run_id, local, str(PurePosixPath(artifact_path or "", local.resolve().name)))

    def folder(_: None, client: Any, run_id: str, local_dir: Any, artifact_path: str | None = None, **__: Any) -> None:
        uploaded(run_id, Path(local_dir), artifact_path or "")

    hooks.after(mlflow.MlflowClient, "log_artifact", file, "Linking uploaded checkpoints")
    hooks.after(mlflow.MlflowClient, "log_artifacts", folder, "Linking uploaded checkpoints")


def _raise(error: BaseException) -> None:
    raise error from None


def _script_name() -> str:
    name = Path(sys.argv[0]).stem if sys.argv else ""
    return name if name and not name.startswith(("-", "__", "ipykernel")) else "training"
