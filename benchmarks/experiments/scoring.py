"""Records each experiment once, replays it in each order, and sets the verdicts beside the labels."""

import math
import os
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from pathlib import Path

import mlflow

import mlflow_gradhealth

from ..recording import RESULTS, Archive
from . import CATALOGUE, labels, load
from .common import Experiment, Run, recipe_of
from .replay import Replay

os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
_LAST_STEPS = 100  # over which a final training loss is averaged


def rows_of(framework: str, names: Collection[str]) -> list[dict]:
    """A row of the kind `run` for each run in each order, and one of the kind `ranking` for each order."""
    if not (names := [name for name in names if CATALOGUE[name][0] == framework]):
        return []
    archive, client, rows = Archive(RESULTS / f"experiments-{framework}"), mlflow.MlflowClient(), []
    experiments = {name: load(name)(partial(_record, archive, client)) for name in names}
    with tempfile.TemporaryDirectory() as folder:
        replay = Replay(client, Path(folder))
        mlflow.set_tracking_uri(replay.tracking_uri)
        for name, experiment in experiments.items():
            for order, runs in experiment.orders.items():
                title = f"{name}, {order}"
                replay.play(title, experiment, runs)
                found = [*_verdicts(title, experiment, runs), *_ranking(title, experiment, runs)]
                rows += [{"experiment": name, "order": order} | row for row in found]
    return rows


def _record(
    archive: Archive,
    client: mlflow.MlflowClient,
    name: str,
    train: Callable[..., float],
    settings: Mapping[str, object],
    **draw: int,
) -> Run:
    def logged() -> float:
        mlflow.log_params({**settings, **draw})
        return train(**settings, **draw)

    run_id = archive.run_id(name, logged)
    data = client.get_run(run_id).data
    error = data.metrics["error"]  # MLflow keeps infinity as the largest float
    # From the archive, since another release of a sampler may suggest other settings than were trained.
    recipe = recipe_of({key: data.params[key] for key in settings})
    return Run(name, run_id, recipe, error if error < 1e300 else math.inf)


def _verdicts(title: str, experiment: Experiment, runs: list[Run]) -> Iterator[dict]:
    table = mlflow_gradhealth.scan(title)[["run_name", "status", "finding", "message"]].astype(object).fillna("")
    scanned = {row["run_name"]: row for row in table.to_dict("records")}
    for run, label in zip(runs, labels.label(experiment, runs), strict=True):
        said = scanned.get(run.name, {"status": "missing", "finding": "", "message": ""})
        flagged = said["status"] in ("warning", "critical")
        right = {labels.FLAGGED: flagged, labels.HEALTHY: said["status"] == "healthy", labels.EITHER: True}
        yield {
            "kind": "run",
            "run": run.name,
            "wanted": label.wanted,
            "said": f"{said['status']} {said['finding']}".strip(),
            "message": said["message"],
            "flagged": flagged,
            "right": right[label.wanted],
            "wrong_blame": flagged and not label.allows(said["finding"]),
            "blames": sorted(label.blames),
            "error": run.error,
            "best": label.best_before,
        }


def _ranking(title: str, experiment: Experiment, runs: list[Run]) -> Iterator[dict]:
    """Whether `sweep` puts the best recipe first, where there are recipes to rank on the same data."""
    if experiment.only_training_loss:
        ids = mlflow_gradhealth.scan(title).set_index("run_name")["run_id"]
        losses = (mlflow_gradhealth.history(ids[run.name])["loss"].tail(_LAST_STEPS).fillna(math.inf) for run in runs)
        runs = [run._replace(error=float(loss.mean())) for run, loss in zip(runs, losses, strict=True)]
    means = labels.mean_errors(runs)
    if len(means) < 2 or not experiment.same_data:
        return
    best = min(runs, key=lambda run: (means[run.recipe], run.error))
    said = next(iter(mlflow_gradhealth.sweep(title)["best_run_name"]), None)
    first = next((run.recipe for run in runs if run.name == said), None)
    yield {
        "kind": "ranking",
        "wanted": best.name,
        "said": str(said),
        "right": first == best.recipe,
        "error": means.get(first),
        "best": means[best.recipe],
    }
