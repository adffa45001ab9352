"""The commands that train."""

import os
import runpy
import sys
from pathlib import Path
from typing import Any

import click

from .. import _autolog
from ..errors import OptionError
from .options import metric_options


@click.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("script", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
@metric_options
def run(script: str, args: tuple[str, ...], **options: Any) -> None:
    """Run a Python script with autolog() on. Our options come before SCRIPT, and ARGS go to the script."""
    try:
        _autolog.autolog(**options)
    except OptionError as error:
        raise click.UsageError(str(error)) from None
    sys.argv = [script, *args]
    sys.path[0] = os.path.dirname(os.path.realpath(script))  # as `python SCRIPT` does
    runpy.run_path(os.path.abspath(script), run_name="__main__")


@click.command()
@click.option(
    "--folder",
    type=click.Path(file_okay=False, path_type=Path),
    default="gradhealth-demo",
    show_default=True,
    help="Where the MLflow database goes, unless MLFLOW_TRACKING_URI is set.",
)
def demo(folder: Path) -> None:
    """Train a few small networks on handwritten digits, some of them broken, and show the verdicts."""
    from ..demo import main  # needs the `demo` extra

    main(folder)
