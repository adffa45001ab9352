"""What MLflow says of a run, as columns of `RUNS`."""

import json
import re
from typing import Any

from .. import chunks
from ..records import Row
from ..tracking import links

STATUS_TAG, FINDING_TAG, BASELINE_TAG = "gradhealth.status", "gradhealth.finding", "gradhealth.baseline"
_VALIDATION_LOSS = re.compile(
    r"(val|valid|validation|eval|dev)[_/. -]?loss(_epoch)?|loss[_/. -](val|valid|validation|eval)", re.I
)


def is_baseline(run: Any) -> bool:
    return bool(run.data.tags.get(BASELINE_TAG, "").strip().lower() == "true")


def start_time(run: Any) -> float:
    return float((run.info.start_time or 0) / 1000)


def end_time(run: Any) -> float | None:
    """A run that was resumed keeps its earlier end time in MLflow."""
    return run.info.end_time / 1000 if run.info.end_time and run.info.status != "RUNNING" else None


def validation_keys(row: Row) -> list[str]:
    return list(json.loads(row["metrics"]))


def describe(run: Any, experiment_name: str, ui_base: str) -> Row:
    info, tags = run.info, run.data.tags
    latest = {key: repr(value) for key, value in run.data.metrics.items() if _VALIDATION_LOSS.fullmatch(key)}
    expected = sorted(name for key, name in tags.items() if key.startswith(chunks.LATEST_TAG))
    recorded = expected or STATUS_TAG in tags or any(key.startswith("gradhealth/") for key in run.data.metrics)
    return {
        "run_id": info.run_id,
        "run_name": info.run_name,
        "experiment_id": info.experiment_id,
        "experiment_name": experiment_name,
        "run_state": info.status,
        "start_time": start_time(run),
        "end_time": end_time(run),
        "url": links.run_url(ui_base, info.experiment_id, info.run_id),
        "deleted": info.lifecycle_stage != "active",
        "is_baseline": is_baseline(run),
        "tagged_status": tags.get(STATUS_TAG),
        "tagged_finding": tags.get(FINDING_TAG),
        "params": json.dumps(run.data.params, sort_keys=True),
        "source_commit": tags.get("mlflow.source.git.commit"),
        "metrics": json.dumps(latest, sort_keys=True),
        "expected_chunks": json.dumps(expected) if recorded else None,
    }
