"""The factories behind `mlflow server --app-name gradhealth` and `gradhealth-auth`."""

from typing import Any


def create_app() -> Any:
    """MLflow's server with our views."""
    from . import host  # `mlflow server` imports this module in its supervisor too, which needs none of it

    return host.open_app()


def create_auth_app() -> Any:
    """MLflow's server with its basic auth and our views."""
    from . import host

    return host.guarded_app()
