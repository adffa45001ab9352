"""The figure builders that serve the pages, the report and `.plot()`. They make plain dicts, so they need no Plotly."""

from collections.abc import Sequence
from typing import Any

from ...analytics.contrast import Contrast
from ...analytics.verdict import Verdict
from ...records import Row
from . import contrast as contrasting
from .sheet import Sheet, short, text


def findings_of(verdict: Verdict, stream: str) -> list[Row]:
    return [finding for finding in verdict.findings if finding["stream"] == stream]


def comparison(contrasts: Sequence[Contrast], verdict: Verdict) -> Any:
    """One Plotly figure, with three rows of panels for each of the run's models."""
    from plotly.graph_objects import Figure  # slow to import

    sheet = Sheet(3 * len(contrasts), 3, height=180, gap=110)
    for contrast in contrasts:
        findings = findings_of(verdict, contrast.training.stream["stream"])
        contrasting.curves(sheet, contrast, findings)
        if (layer := contrasting.telling_layer(contrast, findings)) is not None:
            contrasting.through_depth(sheet, contrast, findings)
            contrasting.one_layer(sheet, contrast, findings, layer)
    found = f", {verdict.first['rule']} from step {verdict.first['step']:,}" if verdict.first else ""
    title = f"{short(verdict.run['run_name'] or verdict.run['run_id'])}: {verdict.status}{found}"
    sheet.layout |= {"title": {"text": text(title)}, "template": "plotly_white", "font": {"size": 11}}
    sheet.layout["margin"]["t"] = 90
    return Figure(sheet.figure())
