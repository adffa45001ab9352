"""The run that we give a script that has none. While the server is away it is pending: a plan, under a made-up id."""

import os
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

from mlflow.tracking import fluent
from mlflow.tracking.context.registry import resolve_tags
from mlflow.tracking.default_experiment.registry import get_experiment_id

from ..errors import GradHealthError, Unreachable
from ..origins import in_workspace
from .server import RunAddress, RunDeleted, Server

# Finds the run again if the answer to its creation was lost. MLflow's UI hides tags that begin so.
_PLAN_TAG = "mlflow.gradhealth.plan"


class OwnRun(RunAddress):
    """`run_id` changes once, when the server has made the run."""

    def __init__(self, tracking_uri: str, plan: dict[str, Any], run_id: str | None = None) -> None:
        super().__init__(tracking_uri, run_id or plan["id"])
        self.plan, self.first_id = plan, plan["id"]
        self.ending: tuple[str, int] | None = None  # the status and time that the server is still to hear
        self.on_open: Callable[[Any], object] = lambda run: None
        self._opened = run_id is not None
        self._may_exist = False
        self._opening = threading.Lock()

    @classmethod
    def planned(cls, tracking_uri: str, name: str) -> "OwnRun":
        """What `mlflow.start_run()` would ask for now. Does not use the server."""
        resumed = os.environ.get("MLFLOW_RUN_ID")
        chosen = getattr(fluent, "_active_experiment_id", None)
        plan = {
            "id": resumed or f"pending-{uuid.uuid4().hex}",
            "resumed": bool(resumed),
            "name": name,
            "start_time": time.time_ns() // 1_000_000,
            "experiment_name": None if chosen else os.environ.get("MLFLOW_EXPERIMENT_NAME"),
            "experiment_id": chosen or os.environ.get("MLFLOW_EXPERIMENT_ID") or get_experiment_id(),
            "tags": {} if resumed else {key: str(value) for key, value in resolve_tags().items()},
        }
        return cls(tracking_uri, plan)

    @property
    def pending(self) -> bool:
        return self.run_id == self.first_id and not self.plan["resumed"]

    def as_note(self) -> dict[str, Any]:
        return {"run_id": self.run_id if self._opened else None, "plan": self.plan, "ending": self.ending}

    def open(self, server: Server) -> None:
        with self._opening, in_workspace(self.workspace):
            if not self._opened:
                run = self._resume(server) if self.plan["resumed"] else self._create(server)
                self.run_id, self._opened = run.info.run_id, True
                self.on_open(run)

    def report_ending(self, server: Server) -> None:
        if ending := self.ending:
            with in_workspace(self.workspace):
                self._report(server, ending)

    def _report(self, server: Server, ending: tuple[str, int]) -> None:
        try:
            self.open(server)
            server.set_status(self.run_id, *ending)
        except RunDeleted:
            pass
        except GradHealthError as error:
            if (
                isinstance(error, Unreachable)
                or self.pending
                or server.run(self.run_id).info.lifecycle_stage == "active"
            ):
                raise
        self.ending = None

    def _resume(self, server: Server) -> Any:
        run = server.live_run(self.run_id)
        if not self._may_exist:  # else the script is long over, and the run's status is not ours to change
            server.set_status(self.run_id, "RUNNING", run.info.end_time)
        return run

    def _create(self, server: Server) -> Any:
        # A read comes first, so that the request that creates goes only to a server that has just answered.
        plan, experiment_id = self.plan, self._experiment_id(server)
        if self._may_exist:
            for run in server.runs(experiment_id, f"tags.`{_PLAN_TAG}` = '{self.first_id}'"):
                return run
        self._may_exist = True
        with server.asking():
            tags = plan["tags"] | {_PLAN_TAG: self.first_id}
            return server.client.create_run(experiment_id, plan["start_time"], tags, plan["name"])

    def _experiment_id(self, server: Server) -> str:
        if not (name := self.plan["experiment_name"]):
            return str(server.experiment_by_id(self.plan["experiment_id"]).experiment_id)
        with server.asking():
            if not (found := server.client.get_experiment_by_name(name)):
                try:
                    return str(server.client.create_experiment(name))
                except Exception:
                    if not (found := server.client.get_experiment_by_name(name)):  # else another trainer was first
                        raise
            return str(found.experiment_id)


def from_note(tracking_uri: str, note: dict[str, Any]) -> RunAddress:
    """The address that `as_note` described."""
    if not note.get("plan"):
        return RunAddress(tracking_uri, note["run_id"])
    address = OwnRun(tracking_uri, note["plan"], note["run_id"])
    address.ending, address._may_exist = note["ending"], True
    return address
