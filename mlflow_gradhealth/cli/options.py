"""Options that several commands take."""

from collections.abc import Callable
from typing import Any

import click

from ..config import SEVERITIES
from ..criterion import MODES
from ..maintenance.times import moment

format_option = click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv"]), default="table", help="For people or for programs."
)
fail_on_option = click.option(
    "--fail-on", type=click.Choice(SEVERITIES), help="Exit with 1 on a finding of this severity or above."
)


def metric_options(command: Callable) -> Callable:
    """Adds `metric`, `mode` and `tolerance`."""
    for option in (
        click.option("--tolerance", type=float, help="The margin, in the metric's units."),
        click.option("--mode", type=click.Choice(MODES), help="Whether less or more of the metric is better."),
        click.option("--metric", metavar="KEY", help="The MLflow metric that says which run is better."),
    ):
        command = option(command)
    return command


class Moment(click.ParamType):
    name = "when"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return moment(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
