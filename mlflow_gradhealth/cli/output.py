"""How the commands answer: formats for programs, complaints, progress, and the gate."""

from collections.abc import Iterable, Sequence

import click
import pandas as pd
from rich.progress import track

from ..analytics.rows import Run
from ..config import at_least
from ..errors import GradHealthError
from ..tabular import to_csv, to_json
from ..views.console import plain, terminal


def emit(frame: pd.DataFrame, form: str) -> None:
    click.echo((f"{to_json(frame)}\n" if form == "json" else to_csv(frame)).encode(), nl=False)


def complain(problems: Iterable[str]) -> None:
    for problem in problems:
        click.echo(f"gradhealth: {plain(problem)}", err=True)


def progress(runs: list[Run]) -> Iterable[Run]:
    out = terminal(stderr=True)
    return track(runs, "Reading runs", console=out, transient=True, disable=not out.is_terminal)


def gate(fail_on: str | None, severities: Sequence[str], blind: str | None) -> None:
    """`blind` says why the gate cannot see, if it cannot."""
    if fail_on is None:
        return
    if any(at_least(level, fail_on) for level in severities):
        raise SystemExit(1)
    if blind:
        raise GradHealthError(f"--fail-on cannot pass: {blind}.")
