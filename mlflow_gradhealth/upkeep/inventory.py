"""What a tracking server holds as a whole, and what it no longer does."""

from collections.abc import Callable, Iterator
from typing import Any

from mlflow.exceptions import MlflowException

from ..errors import GradHealthError
from ..tracking.server import Server


class Inventory(Server):
    def __init__(self, uri: str | None = None) -> None:
        super().__init__(uri)
        self.marked: set[str] = set()  # the listed runs that have a metric or a tag of ours

    def runs(self, experiment_id: str, filter_string: str = "") -> Iterator[Any]:
        for run in super().runs(experiment_id, filter_string):
            if any(key.startswith(("gradhealth/", "gradhealth.")) for key in (*run.data.metrics, *run.data.tags)):
                self.marked.add(run.info.run_id)
            yield run

    def experiment_ids(self) -> list[str]:
        return [experiment.experiment_id for experiment in self.experiments()]


def unless_deleted(fetch: Callable[[str], Any], identifier: str) -> Any:
    """The run or experiment, or None if the server says that it is deleted. Any other failure is raised."""
    try:
        found = fetch(identifier)
    except GradHealthError as error:
        if isinstance(cause := error.__cause__, MlflowException) and cause.error_code == "RESOURCE_DOES_NOT_EXIST":
            return None
        raise
    return found if getattr(found, "info", found).lifecycle_stage == "active" else None
