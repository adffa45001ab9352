"""The addresses that pages link to."""

from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from ..records import Row
from ..tracking import links


@dataclass(frozen=True)
class Addresses:
    """`home` is the MLflow UI's address without the last slash. Empty, it gives links from within that UI."""

    home: str
    workspace: str | None = None

    def mlflow_run(self, run: Row) -> str:
        return self._scoped(links.run_url(self.home, run["experiment_id"], run["run_id"]))

    def mlflow_experiment(self, experiment_id: str) -> str:
        return self._scoped(f"{self.home}/#/experiments/{quote(experiment_id)}/runs")

    def checkpoint(self, run: Row, uri: str | None) -> str | None:
        url = links.artifact_url(self.home, run["experiment_id"], uri) if uri else None
        return url and self._scoped(url)

    def page(self, name: str, baselines: Sequence[Row] = (), **query: str) -> str:
        """One of our pages, as seen from another."""
        pairs = [*query.items(), *(("baseline", run["run_id"]) for run in baselines)]
        pairs += [("workspace", self.workspace)] if self.workspace else []
        return f"{name}?{urlencode(pairs)}" if pairs else name

    def _scoped(self, url: str) -> str:
        url = url if self.home else url.removeprefix("/")
        return f"{url}?workspace={quote(self.workspace)}" if self.workspace and "?workspace=" not in url else url
