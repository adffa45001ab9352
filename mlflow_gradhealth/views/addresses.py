"""The addresses that pages link to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from urllib.parse import quote, urlencode

from ..records import Row
from ..tracking import links

# MLflow's UI does not decode an artifact's path, so a name that needs encoding leads only as far as its folder.
_ADDRESSABLE = re.compile(r"[A-Za-z0-9_.=,+@:~-]+")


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
        if uri and uri.startswith("runs:/"):
            owner, *parts = uri.removeprefix("runs:/").split("/")
            path = "/".join(takewhile(_ADDRESSABLE.fullmatch, parts))
            return self._scoped(f"{links.run_url(self.home, run['experiment_id'], quote(owner))}/artifacts/{path}")
        url = links.artifact_url(self.home, run["experiment_id"], uri) if uri else None
        return url and self._scoped(url)

    def page(self, name: str, baselines: Sequence[Row] = (), **query: str) -> str:
        """One of our pages, as seen from another."""
        pairs = [*query.items(), *(("baseline", run["run_id"]) for run in baselines)]
        pairs += [("workspace", self.workspace)] if self.workspace else []
        return f"{name}?{urlencode(pairs)}" if pairs else name

    def _scoped(self, url: str) -> str:
        if not self.home:  # MLflow opens `#…` in place, where its artifact browser stays on the file that it shows
            url = f"?{url.removeprefix('/')}"
        return f"{url}?workspace={quote(self.workspace)}" if self.workspace and "?workspace=" not in url else url
