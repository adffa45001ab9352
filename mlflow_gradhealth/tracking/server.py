"""A tracking server, or a local tracking database, as far as we use it."""

import importlib
import os
import random
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import mlflow
import requests
from mlflow.entities import Metric, RunTag
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

from ..errors import GradHealthError, Unreachable, redact

_thread = threading.local()


class RunAddress(NamedTuple):
    tracking_uri: str
    run_id: str


def current_tracking_uri() -> str:
    """With a relative path made absolute, since the script may change its folder later."""
    uri = str(mlflow.get_tracking_uri())
    if re.match(r"sqlite:///(?![/:]|\w:)", uri):
        return f"sqlite:///{os.path.abspath(uri.removeprefix('sqlite:///'))}"
    return uri


def on_our_thread() -> bool:
    return hasattr(_thread, "generator")


class _ThreadAwareRandom:
    def __getattr__(self, name: str) -> Any:
        return getattr(getattr(_thread, "generator", random), name)


def keep_off_global_random() -> None:
    """HTTP retries draw their jitter from `random`. On this thread they must not use up the training's numbers."""
    _thread.generator = random.Random()
    for name in ("urllib3.util.retry", "mlflow.utils.request_utils", "mlflow.utils.rest_utils"):
        module = importlib.import_module(name)
        if getattr(module, "random", None) is random:
            vars(module)["random"] = _ThreadAwareRandom()


class Server:
    def __init__(self, uri: str | None = None) -> None:
        self.uri = uri or current_tracking_uri()
        self._artifact_uris: dict[str, str] = {}

    @cached_property
    def client(self) -> Any:
        return mlflow.MlflowClient(self.uri)

    def check_reachable(self) -> None:
        """Fail within seconds, where MLflow's client would retry for minutes."""
        if self.uri.startswith(("http://", "https://")):
            try:
                requests.get(f"{self.uri.rstrip('/')}/health", timeout=5, allow_redirects=False)
            except requests.exceptions.SSLError:
                return  # it answers; certificates are the business of MLflow's client
            except requests.RequestException as error:
                raise Unreachable(f"The tracking server {redact(self.uri)} does not answer.") from error
        elif self.uri.startswith("sqlite:///"):
            path = self.uri.removeprefix("sqlite:///").partition("?")[0]
            if path != ":memory:" and not os.path.exists(path):  # MLflow would create an empty one
                raise GradHealthError(f"There is no MLflow database at {path}. Set MLFLOW_TRACKING_URI.")

    def run(self, run_id: str) -> Any:
        with self._asking(f"There is no run {run_id!r} at {redact(self.uri)}."):
            run = self.client.get_run(run_id)
        self._artifact_uris[run_id] = run.info.artifact_uri
        return run

    def experiment(self, name_or_id: str) -> Any:
        missing = f"There is no experiment with the name or id {name_or_id!r} at {redact(self.uri)}."
        with self._asking(missing):
            return self.client.get_experiment_by_name(name_or_id) or self.client.get_experiment(name_or_id)

    def experiment_by_id(self, experiment_id: str) -> Any:
        with self._asking(f"There is no experiment {experiment_id!r} at {redact(self.uri)}."):
            return self.client.get_experiment(experiment_id)

    def runs(self, experiment_id: str, filter_string: str = "") -> Iterator[Any]:
        """The experiment's runs that are not deleted, newest first."""
        token = None
        while True:
            with self._asking(f"There is no experiment {experiment_id!r}."):
                page = self.client.search_runs([experiment_id], filter_string, max_results=1000, page_token=token)
            self._artifact_uris.update((run.info.run_id, run.info.artifact_uri) for run in page)
            yield from page
            if not (token := page.token):
                return

    def metric_history(self, run_id: str, key: str) -> list[tuple[int, float]]:
        with self._asking(f"There is no run {run_id!r}."):
            points = self.client.get_metric_history(run_id, key)
        return [(point.step, point.value) for point in sorted(points, key=lambda p: (p.step, p.timestamp))]

    def model_versions(self) -> Iterator[Any]:
        token = None
        while True:
            try:
                page = self.client.search_model_versions(page_token=token)
            except MlflowException:
                return  # no registry, or no right to read it
            yield from page
            if not (token := page.token):
                return

    def has_model(self, model_id: str) -> bool | None:
        """Whether a logged model exists. None if the server does not say."""
        try:
            self.client.get_logged_model(model_id)
        except MlflowException as error:
            return False if error.error_code == "RESOURCE_DOES_NOT_EXIST" else None
        return True

    def files(self, run_id: str, folder: str) -> dict[str, int | None]:
        """Names and sizes of the artifacts in a folder."""
        with self._asking(f"There is no run {run_id!r}."):
            listing = self.repository(run_id).list_artifacts(folder or None)
        return {entry.path.rpartition("/")[2]: entry.file_size for entry in listing}

    def download(self, run_id: str, path: str, target: Path) -> None:
        repository = self.repository(run_id)
        with self._asking(f"Run {run_id} has no artifact {path}."):
            # The public call draws progress bars, and needs a thread pool that is gone at interpreter exit.
            if hasattr(repository, "_download_file"):
                repository._download_file(path, str(target))
            else:
                os.replace(repository.download_artifacts(path, str(target.parent)), target)

    def upload(self, run_id: str, file: Path, folder: str) -> None:
        self.repository(run_id).log_artifact(str(file), folder)

    def log_metrics(self, run_id: str, metrics: Sequence[Metric]) -> None:
        if metrics:
            self.client.log_batch(run_id, metrics=metrics, synchronous=True)

    def set_tags(self, run_id: str, tags: Mapping[str, str]) -> None:
        self.client.log_batch(run_id, tags=[RunTag(key, value) for key, value in tags.items()], synchronous=True)

    def repository(self, run_id: str) -> Any:
        if run_id not in self._artifact_uris:
            self.run(run_id)
        return get_artifact_repository(self._artifact_uris[run_id], tracking_uri=self.uri)

    @contextmanager
    def _asking(self, if_missing: str) -> Iterator[None]:
        try:
            yield
        except MlflowException as error:
            if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
                raise GradHealthError(if_missing) from error
            kind = Unreachable if "API request to" in str(error) and "exception" in str(error) else GradHealthError
            raise kind(f"The tracking server {redact(self.uri)} failed: {redact(error)}") from error
        except OSError as error:
            raise GradHealthError(f"The tracking server {redact(self.uri)} failed: {redact(error)}") from error
