"""Addresses in the MLflow UI."""

import os
from urllib.parse import quote

from ..config import without_credentials

_LOCAL_UI = "http://127.0.0.1:5000"  # where `mlflow server` and `gradhealth ui` listen by default


def ui_base(tracking_uri: str) -> str:
    if address := os.environ.get("MLFLOW_GRADHEALTH_UI_URL"):
        return address.rstrip("/")
    is_server = tracking_uri.startswith(("http://", "https://"))
    return without_credentials(tracking_uri).rstrip("/") if is_server else _LOCAL_UI


def run_url(base: str, experiment_id: str, run_id: str) -> str:
    return f"{base}/#/experiments/{experiment_id}/runs/{run_id}"


def artifact_url(base: str, experiment_id: str, uri: str) -> str | None:
    """The page for a `runs:/` or `models:/` URI."""
    scheme, _, rest = uri.partition(":/")
    owner, _, path = rest.partition("/")
    if scheme == "runs":
        # The UI does not decode the path, so what a URL may hold stays as it is, as in `epoch=0-step=4.ckpt`.
        return f"{run_url(base, experiment_id, owner)}/artifacts/{quote(path, safe='/=,+@:')}"
    return f"{base}/#/experiments/{experiment_id}/models/{quote(owner)}" if scheme == "models" else None
