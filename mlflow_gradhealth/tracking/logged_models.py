"""Hears when a model of any flavour is logged to MLflow."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlflow

from ..hooks import Hooks


def listen(hooks: Hooks, on_model: Callable[[str, Path], None]) -> None:
    """`on_model` gets the model's URI and the local folder that was uploaded, while that still exists."""

    def uploaded(_: None, client: Any, model_id: str, local_dir: Any, *args: Any, **kwargs: Any) -> None:
        on_model(f"models:/{model_id}", Path(local_dir))

    hooks.after(mlflow.MlflowClient, "log_model_artifacts", uploaded, "Listing logged models")
