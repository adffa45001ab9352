"""What a rule reports, and what a list of findings says about a run."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum

import pandas as pd

from ..config import SEVERITIES
from ..records import Row
from ..store.tables import FINDINGS

INFO, WARNING, CRITICAL = SEVERITIES
HEALTHY, UNKNOWN = "healthy", "unknown"
COLUMNS = ["run_id", *FINDINGS.columns[1:]]
TOGETHER = 25  # steps within which onsets count as the same


class Harm(StrEnum):
    """What a fault does to the weights. It decides which checkpoints are bad."""

    UPDATE = "update"  # the update at the onset is the first harmful one, so the weights before it are good
    WEIGHTS = "weights"  # the weights that the step at the onset ran on were already at fault
    NONE = "none"


@dataclass
class Finding:
    severity: str
    layer: str | None
    step: int
    message: str
    advice: str
    layers: Sequence[str] = ()  # all that it is about, if more than `layer`: `ignore` must match each
    rule: str = ""  # filled in from the rule that made it
    harm: Harm | None = None  # likewise, unless this finding differs from the rule's others


def status_of(findings: Iterable[Row], enough: bool) -> str:
    """`enough` is whether the record is whole, and long enough to call a run healthy."""
    worst = max((row["severity"] for row in findings), key=SEVERITIES.index, default=INFO)
    return worst if worst != INFO else HEALTHY if enough else UNKNOWN


def as_frame(run_id: str, findings: Sequence[Row]) -> pd.DataFrame:
    rows = [[run_id, *(row.get(name) for name in COLUMNS[1:])] for row in findings]
    return pd.DataFrame(rows, columns=COLUMNS, dtype=object).astype({"step": "int64", "attempt": "int64"})
