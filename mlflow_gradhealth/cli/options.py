"""Options that several commands take."""

from typing import Any

import click

from ..config import SEVERITIES
from ..maintenance.times import moment

format_option = click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv"]), default="table", help="For people or for programs."
)
fail_on_option = click.option(
    "--fail-on", type=click.Choice(SEVERITIES), help="Exit with 1 on a finding of this severity or above."
)


class Moment(click.ParamType):
    name = "when"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            return moment(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)
