"""Finds the run that a script is logging to, gives it one if it has none, and hears when a run ends."""

import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import mlflow
from mlflow.tracking import fluent

from ..errors import guarded, redact, warn_once
from ..hooks import Hooks
from .server import RunAddress, Server, current_tracking_uri, on_our_thread


class FluentRuns:
    def __init__(
        self, hooks: Hooks, on_end: Callable[[str], None], on_upload: Callable[[str, Path, str], None]
    ) -> None:
        self._on_end, self._on_upload = on_end, on_upload
        self._chosen = threading.local()
        self.forget()
        client = mlflow.MlflowClient
        hooks.wrap(client, "set_terminated", self._set_terminated, "Flushing when a run ends")
        hooks.after(client, "log_artifact", self._logged_file, "Linking uploaded checkpoints")
        hooks.after(client, "log_artifacts", self._logged_folder, "Linking uploaded checkpoints")
        # `start_run` calls this first, so we hear of it even if it was imported by name before `autolog()`.
        hooks.wrap(fluent, "_validate_experiment_id_type", self._starting, "Making way for `start_run()`")

    def forget(self) -> None:
        self._ours: RunAddress | None = None
        self._resumed_id: str | None = None
        self._refused = False

    @contextmanager
    def directed_to(self, address: RunAddress) -> Iterator[None]:
        """Record into a run that the fluent API does not know, such as that of Lightning's logger."""
        before, self._chosen.address = getattr(self._chosen, "address", None), address
        try:
            yield
        finally:
            self._chosen.address = before

    def active_id(self) -> str | None:
        if chosen := getattr(self._chosen, "address", None):
            return str(chosen.run_id)
        run = mlflow.active_run()
        if run is None and threading.current_thread() is not threading.main_thread():
            run = getattr(fluent, "_get_latest_active_run", lambda: None)()  # the active run is per thread
        return str(run.info.run_id) if run else None

    def active(self) -> RunAddress | None:
        if chosen := getattr(self._chosen, "address", None):
            return chosen
        run_id = self.active_id()
        return RunAddress(current_tracking_uri(), run_id) if run_id else None

    def start(self) -> RunAddress | None:
        if self._refused:
            return None
        resumed_id, state = os.environ.get("MLFLOW_RUN_ID"), random.getstate()
        try:
            # Left to itself MLflow draws a name, from the generator that the training uses.
            run = mlflow.start_run(run_name=None if resumed_id else _script_name())
        except Exception as error:
            self._refused = True
            warn_once(f"no MLflow run could be started ({redact(error)}). Nothing is recorded until one is active.")
            return None
        finally:
            random.setstate(state)
        self._ours, self._resumed_id = RunAddress(current_tracking_uri(), run.info.run_id), resumed_id
        return self._ours

    @guarded
    def end_ours(self, status: str = "FINISHED") -> None:
        ours, self._ours = self._ours, None
        if ours is None:
            return
        if self._resumed_id:
            os.environ["MLFLOW_RUN_ID"] = self._resumed_id  # the script's own `start_run()` expects it
        # Not `end_run()`: the tracking URI may have changed, or the run may be another thread's.
        for stack in fluent._active_run_stack.get_all_thread_values().values():
            stack[:] = [run for run in stack if run.info.run_id != ours.run_id]
        fluent._last_active_run_id.set(ours.run_id)
        if monitor := fluent.run_id_to_system_metrics_monitor.pop(ours.run_id, None):
            monitor.finish()
        Server(ours.tracking_uri).client.set_terminated(ours.run_id, status)

    def _starting(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._ours and (run := mlflow.active_run()) and run.info.run_id == self._ours.run_id:
            self.end_ours()
        return original(*args, **kwargs)

    def _set_terminated(self, original: Any, client: Any, /, run_id: str, *args: Any, **kwargs: Any) -> Any:
        if self._ours and self._ours.run_id == run_id:
            self._ours = None
        try:
            self._on_end(run_id)
        finally:
            result = original(client, run_id, *args, **kwargs)
        return result

    def _logged_file(
        self, _: None, client: Any, run_id: str, local_path: Any, artifact_path: str | None = None, **__: Any
    ) -> None:
        if not on_our_thread():
            local = Path(local_path)
            self._on_upload(run_id, local, str(PurePosixPath(artifact_path or "", local.resolve().name)))

    def _logged_folder(
        self, _: None, client: Any, run_id: str, local_dir: Any, artifact_path: str | None = None, **__: Any
    ) -> None:
        self._on_upload(run_id, Path(local_dir), artifact_path or "")


def _script_name() -> str:
    name = Path(sys.argv[0]).stem if sys.argv else ""
    return name if name and not name.startswith(("-", "__", "ipykernel")) else "training"
