"""What the commands share: formats for programs, progress, and the gate."""

from collections.abc import Iterable, Sequence

import click
import pandas as pd
from rich.progress import track

from ..analytics.findings import HEALTHY, UNKNOWN
from ..config import SEVERITIES, at_least
from ..errors import GradHealthError
from ..records import Row
from ..tabular import to_csv, to_json
from ..views.console import terminal

format_option = click.option(
    "--format", "form", type=click.Choice(["table", "json", "csv"]), default="table", help="For people or for programs."
)
fail_on_option = click.option(
    "--fail-on", type=click.Choice(SEVERITIES), help="Exit with 1 on a finding of this severity or above."
)


def emit(frame: pd.DataFrame, form: str) -> None:
    click.echo((f"{to_json(frame)}\n" if form == "json" else to_csv(frame)).encode(), nl=False)


def progress(runs: list[Row]) -> Iterable[Row]:
    out = terminal(stderr=True)
    return track(runs, "Reading runs", console=out, transient=True, disable=not out.is_terminal)


def gate(fail_on: str | None, severities: Sequence[str], blind: str | None) -> None:
    """`severities` may hold statuses too. `blind` says why the gate cannot see, if it cannot."""
    if fail_on is None:
        return
    if any(at_least(level, fail_on) for level in severities if level not in (HEALTHY, UNKNOWN)):
        raise SystemExit(1)
    if blind:
        raise GradHealthError(f"--fail-on cannot pass: {blind}.")
