"""Copies archived runs into a fresh experiment, as if they had been trained there in a given order."""

import tempfile
import time
from pathlib import Path

from mlflow import MlflowClient
from mlflow.entities import Param
from mlflow.utils.mlflow_tags import MLFLOW_PARENT_RUN_ID

from .common import Experiment, Run

CHUNKS = "gradhealth/chunks"


class Replay:
    def __init__(self, archive: MlflowClient, folder: Path) -> None:
        self.tracking_uri = f"sqlite:///{folder}/mlflow.db"
        self._archive, self._client, self._folder = archive, MlflowClient(self.tracking_uri), folder
        self._last_end = 0

    def play(self, name: str, experiment: Experiment, runs: list[Run]) -> None:
        key = self._client.create_experiment(name, str(self._folder / "runs"), dict(experiment.tags))
        parent = self._client.create_run(key, run_name="parent").info.run_id if experiment.nested else None
        for run in runs:
            tags = {MLFLOW_PARENT_RUN_ID: parent} if parent else {}
            run_id = self._client.create_run(key, tags=tags, run_name=run.name).info.run_id
            self._copy(run.archived_id, run_id)
            self._end(run_id)
        if parent:
            self._end(parent)

    def _copy(self, source: str, target: str) -> None:
        """The record, and what the user logged. No tag and no metric of ours, so no earlier verdict."""
        data = self._archive.get_run(source).data
        own = [key for key in data.metrics if key != "error" and not key.startswith("gradhealth/")]
        # Metrics keep their timestamps, which place them among the record's steps.
        metrics = [metric for key in own for metric in self._archive.get_metric_history(source, key)]
        self._client.log_batch(target, metrics, [Param(*item) for item in data.params.items()])
        with tempfile.TemporaryDirectory() as folder:
            self._client.log_artifacts(target, self._archive.download_artifacts(source, CHUNKS, folder), CHUNKS)

    def _end(self, run_id: str) -> None:
        self._last_end = max(self._last_end + 1, time.time_ns() // 10**6)
        self._client.set_terminated(run_id, end_time=self._last_end)
