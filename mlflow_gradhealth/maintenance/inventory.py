"""What a tracking server holds as a whole, and what it no longer does."""

from collections.abc import Callable
from typing import Any

from ..tracking.server import Gone, Server


class Inventory(Server):
    def experiment_ids(self) -> list[str]:
        return [experiment.experiment_id for experiment in self.experiments()]


def unless_deleted(fetch: Callable[[str], Any], identifier: str) -> Any:
    """The run or experiment, or None if the server says that it is deleted. Any other failure is raised."""
    try:
        found = fetch(identifier)
    except Gone:
        return None
    return found if getattr(found, "info", found).lifecycle_stage == "active" else None
